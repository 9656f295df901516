"""`ortprobe snapshot`, and `report --since` on what it saves."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest
from support.cli import run_ortprobe
from support.serving import native, serving
from support.watching import assert_clean, faults, only_fault

from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.ledger.requests import snapshot
from ortprobe.system.tracer_library import KEEPER


def functions(finding):
    return [frame["function"] for frame in finding["stack"]]


def test_a_server_that_drops_tensors_is_reported_and_goes_on():
    with serving(native("faulty", 4), watch=[]) as server:
        server.tell("serve 4000")
        done = server.snapshot()
        server.tell("serve 10")
    found = only_fault(done, kind="leak", evidence="lost", resource="OrtValue")
    assert "drop_a_tensor" in functions(found)
    (result,) = done.results
    assert (done.returncode, result["pid"], result["running"]) == (1, server.pid, True)
    assert sum(result["memory"]["end"]["parts"].values()) == result["memory"]["end"]["rss"]


@pytest.fixture(scope="module")
def behind_a_shell():
    with serving(["sh", "-c", '"$@"; true', "sh", *native("fixed", 8)], watch=[]) as server:
        server.tell("serve 600")
        yield server


def test_a_healthy_server_is_clean_with_requests_in_flight(behind_a_shell):
    assert_clean(behind_a_shell.snapshot())


def test_any_id_of_the_watch_leads_to_the_server(behind_a_shell):
    server = psutil.Process(behind_a_shell.pid)
    watch = psutil.Process(behind_a_shell.process.pid)
    (keeper,) = (child for child in watch.children() if child.name() == KEEPER)
    for pid in (watch.pid, keeper.pid, server.ppid(), server.threads()[-1].id):
        assert [result.pid for result in snapshot(pid)] == [server.pid]


def test_a_process_that_is_not_watched_or_is_gone_is_refused():
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other,
        pytest.raises(UsageError, match=f"not being watched\n.*watch --pid {other.pid}"),
    ):
        snapshot(other.pid)
    done = run_ortprobe("snapshot", other.pid)
    assert (done.returncode, done.stderr.splitlines()[0]) == (2, f"error: there is no process {other.pid}")


def test_a_program_that_has_not_used_the_runtime_yet_is_inconclusive():
    with serving(["sh", "-c", "echo ready $$; read line"], watch=[]) as server:
        for pid in (server.pid, server.process.pid):
            with pytest.raises(InconclusiveError, match="has not used ONNX Runtime"):
                snapshot(pid)


@pytest.mark.slow
def test_a_worker_that_has_outlived_its_watch_is_refused():
    with serving(["sh", "-c", '"$@"; true', "sh", *native("fixed")], watch=[]) as server:
        server.process.kill()
        server.process.wait()
        try:
            with pytest.raises(UsageError, match=r"`ortprobe watch` of process .* has ended"):
                snapshot(server.pid)
            server.tell("serve 10")
        finally:
            os.kill(server.pid, signal.SIGKILL)


@pytest.mark.slow
def test_since_gives_the_increase_by_site_and_by_part(tmp_path, behind_a_shell):
    with serving(native("fixed"), watch=[]) as server:
        server.tell("drop 20")
        server.tell("keep 3")
        server.snapshot(name="old.json")
        server.tell("drop 7")
        server.tell("keep 100")
        new = server.snapshot(name="new.json")
        for name in ("old.json", "new.json"):
            shutil.copy(server.folder / name, tmp_path)
    done = run_ortprobe("report", "new.json", "--since", "old.json", "--json", "added.json", cwd=tmp_path)
    (whole,), (added,) = ([f for f in faults(run) if f["evidence"] == "lost"] for run in (new, done))
    assert (whole["count"], added["count"], added["bytes"] * 27) == (27, 7, whole["bytes"] * 7)
    assert [f["count"] for f in done.findings if functions(f)[1:2] == ["obey"]] == [100]
    assert "OrtSession" not in [finding["resource"] for finding in done.findings]
    memory = done.results[0]["memory"]
    assert 26e6 < memory["end"]["parts"]["ort-heap"] - memory["start"]["parts"]["ort-heap"] < 27e6
    assert (done.returncode, memory["cause"]) == (1, "outputs-kept")
    assert "change" in done.stdout

    behind_a_shell.snapshot(name="other.json")
    other = run_ortprobe("report", behind_a_shell.folder / "other.json", "--since", "old.json", cwd=tmp_path)
    assert other.returncode == 2
    assert "are reports of different processes" in other.stderr
