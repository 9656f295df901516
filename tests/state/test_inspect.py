"""`ortprobe inspect` and `ortprobe.memory()` on programs that were never traced."""

import os
import re
import signal
import struct
import subprocess
import sys
from contextlib import closing
from xml.etree import ElementTree

import psutil
import pytest
from support.cli import run_ortprobe
from support.inspecting import (
    DENSE_BYTES,
    FIXTURES,
    LAYERS_BYTES,
    MATRIX_BYTES,
    assert_grown,
    causes,
    inspect,
    inspected,
    model_folder,
    native,
    near,
    python,
    sessions,
)
from support.serving import serving
from support.watching import installed_runtime

from ortprobe import Report
from ortprobe.judge.account import account
from ortprobe.judge.state import holdings
from ortprobe.state import read_state
from ortprobe.system.process import ProcessMemory

pytestmark = pytest.mark.slow


def test_a_python_service_that_has_grown():
    with serving([*python("grown"), "--token=secret", "hunter2"]) as server:
        page, xml = server.folder / "page.html", server.folder / "junit.xml"
        done = inspect(server.pid, "--html", page, "--junit", xml, folder=server.folder)
        rss = psutil.Process(server.pid).memory_info().rss
        again = run_ortprobe("report", server.folder / "inspected.json")
        report, page, xml = (
            Report.load(server.folder / "inspected.json"),
            page.read_text(),
            ElementTree.parse(xml),
        )
    (result,) = done.results
    memory = result["memory"]
    assert_grown(memory)
    assert memory["end"]["rss"] == near(rss, 0.01) and memory["end"]["parts"]["other"] == 0
    assert result["name"] == f"{os.path.basename(sys.executable)} service.py"
    assert not any(secret in str(done.report) + page for secret in ("secret", "hunter2"))
    assert (memory["cause"], memory["causes"][1]["settings"]) == ("larger-input", ["shrinkage"])
    assert "add_run_config_entry" in memory["advice"][0]
    for text in (done.stdout, page):
        assert (
            "105 MB is in 100 live tensors, float32 [4096, 64], from negate.onnx" in text
            and "clean<" not in text
        )
    assert (again.returncode, again.stdout, f"{report}\n") == (0, done.stdout, done.stdout)
    assert [each.tag for each in xml.find(".//testcase")][:1] == ["skipped"] and xml.getroot().get(
        "errors"
    ) == "0"


def test_its_twin_in_c_and_one_that_keeps_nothing():
    memory = inspected(native("grown"))
    assert_grown(memory)
    assert "AddRunConfigEntry" in memory["advice"][0]
    tidy = inspected(native("tidy"))
    assert causes(tidy).keys() - {"freed-not-returned"} == {"weights"}
    assert [each["tensors"] for each in tidy["sessions"]] == [[], [], []]


def test_preloaded_workers_share_their_weights():
    with serving(python("preloaded")) as server:
        family = [master := psutil.Process(server.pid), *master.children()]
        before = [each.memory_full_info() for each in family]
        done = inspect(server.pid, "--children", folder=server.folder)
        after = [each.memory_full_info() for each in family]
        os.killpg(server.pid, signal.SIGKILL)
    service = done.report["service"]
    assert [sessions(result["memory"])["dense.onnx"]["weights"] for result in done.results] == [
        near(DENSE_BYTES)
    ] * 5
    assert service["pss"] == sum(service["parts"].values()) == near(sum(each.pss for each in after), 0.1)
    assert service["parts"]["weights"] == near(DENSE_BYTES)
    assert 4 * 20e6 < service["parts"]["application"] < 4 * 20e6 + 40e6
    # The workers are shown as one. Their parent is apart if loading left more free than it has of its own.
    assert "5 processes: " in done.stdout and done.stdout.count("is the weights of dense.onnx") in (1, 2)
    # Reading has ended the sharing of no page.
    assert [each.data for each in after] == [each.data for each in before]
    assert all(new.uss < old.uss + 35e6 for new, old in zip(after, before, strict=True))


def test_weights_from_bytes_from_a_mapped_file_and_in_subgraphs():
    memory = inspected(python("others"))
    found = sessions(memory)
    assert found[None]["weights"] == near(LAYERS_BYTES, 0.05)
    assert found["mapped.onnx"]["weights"] == near(MATRIX_BYTES)
    assert found["branch.onnx"]["weights"] >= 2 * MATRIX_BYTES
    assert [each["tensors"] for each in found.values()] == [[], [], []]
    assert causes(memory)["shared-memory"]["bytes"] == near(50e6)
    assert causes(memory)["application"]["bytes"] > 5 * (1_500_000 + MATRIX_BYTES)
    # The only run of mapped.onnx is in its arena's first region, which shrinkage never frees.
    assert "shrinkage" not in causes(memory)["larger-input"]["settings"]


def test_outputs_keep_the_arena_of_a_released_session():
    memory = inspected(native("released"))
    assert [(each["model"], each["count"]) for each in memory["sessions"]] == [
        ("attention.onnx", 1),
        (None, 0),
    ]
    assert memory["sessions"][1]["tensors"][0]["count"] == 100
    assert memory["end"]["parts"]["weights"] == 0


def test_without_an_arena():
    found = sessions(inspected(native("no-arena")))
    assert [(each["arena_peak"], each["arena_free"]) for each in found.values()] == [(None, 0)] * 3
    assert (found["dense.onnx"]["weights"], found["negate.onnx"]["tensors"][0]["count"]) == (
        near(DENSE_BYTES),
        100,
    )


def test_a_shared_arena_counts_once():
    memory = inspected(native("shared-arena"))
    assert sessions(memory)["dense.onnx"]["weights"] == memory["end"]["parts"]["weights"] == near(DENSE_BYTES)
    assert "the arena that 3 sessions share" in causes(memory)["larger-input"]["explanation"][0]
    assert "from the 3 sessions that share an arena" in causes(memory)["outputs-kept"]["explanation"][0]


@pytest.mark.parametrize(
    ("case", "cause", "words"),
    [
        ("sessions", "sessions-kept", "40 sessions of layers.onnx"),
        ("pools", "threads", "41 sessions of negate.onnx, with 287 threads"),
        ("new-shapes", "new-shapes", "memory patterns of chain.onnx"),
        ("profiled", "ort-heap", "the profile of negate.onnx"),
        ("small-outputs", "outputs-kept", "100,000 live tensors from negate.onnx"),
    ],
)
def test_further_causes(case, cause, words):
    assert words in causes(inspected(native(case)))[cause]["explanation"][0]


def test_a_busy_server_is_not_disturbed_and_its_runs_are_not_called_kept():
    with serving(native("busy")) as server, closing(ProcessMemory(server.pid)) as memory:
        states = []
        while len(states) < 10 or not any(session.runs for state in states for session in state.sessions):
            states.append(read_state(memory))
        assert server.tell("count") > 0 and server.finish() == 0
    for state in states:
        assert {"attention.onnx", "negate.onnx"} <= {session.path for session in state.sessions}
        assert not [
            each
            for each in account(holdings(state))
            if each.cause == "outputs-kept" and each.example.model.alive
        ]


def test_an_arena_that_fails_its_check_is_other_with_a_note():
    with serving(native("grown")) as server:
        with closing(ProcessMemory(server.pid)) as memory:
            (session,) = (each for each in read_state(memory).sessions if each.path == "attention.onnx")
            start, size = max(session.arenas[0].regions, key=lambda region: region[1])
            record = struct.pack("=3q", start, size, start + size)
            (heap,) = (each for each in memory.mappings() if each.path == "[heap]")
            data = memory.read(heap.start, heap.end - heap.start)
        with open(f"/proc/{server.pid}/mem", "r+b", buffering=0) as file:
            for found in re.finditer(re.escape(record), data):
                os.pwrite(file.fileno(), bytes(8), heap.start + found.start() + 16)
        memory = inspect(server.pid, folder=server.folder).results[0]["memory"]
    parts = memory["end"]["parts"]
    assert parts["other"] > 125e6 and parts["application"] == 0 and parts["weights"] == near(DENSE_BYTES)
    assert memory["notes"][0].startswith("an arena was not laid out") and "larger-input" not in causes(memory)


def test_a_process_that_ends_as_it_is_read(monkeypatch, capsys):
    from ortprobe.commands import main
    from ortprobe.state.inventory import Inventory

    with serving(native("sessions")) as server:
        monkeypatch.setattr(Inventory, "_find_runs", lambda inventory: server.finish())
        assert main(["inspect", str(server.pid)]) == 2
    assert f"process {server.pid} ended" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["99999999"], "there is no process 99999999"),
        (["1", "--root", "/"], "--root needs a core file"),
        (["core", "--children"], "--children needs a process id"),
        (["no-such-core"], "cannot read no-such-core"),
        ([sys.executable], "not a core file"),
        ([__file__], "not a core file"),
    ],
)
def test_bad_targets(arguments, words):
    done = run_ortprobe("inspect", *arguments)
    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr


def test_a_launcher_without_the_runtime_points_to_its_children():
    with serving(["sh", "-c", '"$@"; exit', "sh", *native("sessions")]) as server:
        done = run_ortprobe("inspect", server.process.pid)
        assert done.returncode == 2 and "--children" in done.stderr
        done = inspect(server.process.pid, "--children", folder=server.folder)
    assert [len(result["memory"]["sessions"]) for result in done.results] == [0, 3]


@pytest.mark.parametrize("deleted", [False, True])
def test_a_library_that_exists_only_in_another_mount_namespace(deleted):
    program, *arguments = native("grown")
    script = 'mount -t tmpfs none /mnt && cp "$0" /mnt/renamed.so && LD_PRELOAD=/mnt/renamed.so exec "$@"'
    with serving(["unshare", "-rm", "sh", "-c", script, installed_runtime(), program, *arguments]) as server:
        assert "/mnt/renamed.so" in [each.path for each in psutil.Process(server.pid).memory_maps()]
        assert not os.path.exists("/mnt/renamed.so")
        if deleted:
            os.remove(f"/proc/{server.pid}/root/mnt/renamed.so")
        assert_grown(inspect(server.pid, folder=server.folder).results[0]["memory"])


@pytest.mark.parametrize("kind", ["value", "frame"])
def test_what_a_reading_leaves_in_the_heap_changes_no_count(kind):
    command = [sys.executable, FIXTURES / "stray.py", model_folder() / "negate.onnx", kind]
    assert subprocess.check_output(command, text=True) == "10\n"


def test_a_process_reads_itself_twice():
    done = subprocess.run([*python("grown"), "itself"], input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line in (
        "105 MB is in 100 live tensors, float32 [4096, 64], from negate.onnx",
        "134 MB is the weights",
    ):
        assert done.stdout.count(f"\n  {line}") == done.stdout.count(f">{line}") == 2, done.stdout
