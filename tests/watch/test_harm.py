"""A watched program is left as it was. How much memory and time the watch takes is in the benchmark."""

import fcntl
import json
import os
import platform
import shutil
import signal
import sys
from contextlib import suppress

import numpy
import psutil
import pytest
from support.cli import run_ortprobe
from support.processes import wait_until
from support.serving import ORTPROBE, attaching, serving
from support.watching import assert_clean, faults, linked, only_fault, watch

from ortprobe.ledger import layout
from ortprobe.ledger.file import LedgerFile
from ortprobe.ledger.folder import ledger_of
from ortprobe.ledger.requests import snapshot
from ortprobe.system.tracer_library import KEEPER

pytestmark = pytest.mark.slow


def program(scenario, twin="fixed", *more):
    return [linked("harm.c", "-Wl,-z,now"), scenario, twin, *more]


def watcher_of(server):
    """The process that judges, which is a fork of `ortprobe watch`; or None."""
    supervisor = psutil.Process(server.process.pid)
    for child in supervisor.children():
        with suppress(psutil.Error):
            if child.cmdline() == supervisor.cmdline():
                return child
    return None


@pytest.mark.parametrize("ending", ["return", "_exit", "exec"])
def test_the_lock_and_the_executable_are_free_when_the_parent_sees_the_end(tmp_path, ending):
    copy = shutil.copy(linked("harm.c", "-Wl,-z,now"), tmp_path)
    script = 'for i in 1 2 3; do "$0" lock faulty "$1" && cp "$2" "$0" || exit; done'
    done = watch("sh", "-c", script, copy, ending, linked("harm.c", "-Wl,-z,now"))
    assert all(result["error"] is None for result in done.results), done.output
    assert [(finding["evidence"], finding["count"]) for finding in done.failing] == [("lost", 100)] * 3


def test_after_a_signal_the_lock_does_not_wait_for_the_scan():
    with serving(program("lock", "faulty", "wait"), watch=[]) as server:
        (watcher := watcher_of(server)).suspend()
        os.kill(server.pid, signal.SIGTERM)
        with open(server.folder / "store.db") as store:
            wait_until(lambda: is_free(store))
        watcher.resume()
        assert server.finish() == 1
        assert "lost: nothing points to it" in server.errors


def is_free(file):
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def test_looking_needs_no_ptrace_and_interrupts_no_system_call():
    flags = ["--interval", 0.05, "--metrics", "m.prom"]
    with serving(
        program("sandboxed", "fixed", *ORTPROBE, "watch", *flags, "--", *program("waits", "faulty"))
    ) as server:
        wait_until(lambda: server.errors.count("leak: 100 OrtValue") > 2)
        only_fault(server.snapshot(), evidence="lost", count=100)
        assert server.finish() == 1
        assert server.process.stdout.read() == "done\n"


def test_a_server_under_a_filter_survives_its_runs_and_only_touched_pages_count():
    script = """
import numpy, onnxruntime
kept = numpy.empty(80_000_000, numpy.uint8)
kept[:30_000_000] = 1
session = onnxruntime.InferenceSession("batched.onnx")
(given,) = session.get_inputs()
session.run(None, {given.name: numpy.ones((4096, given.shape[1]), numpy.float32)})
"""
    assert_clean(done := watch(*program("sandboxed", "fixed", sys.executable, "-c", script)))
    causes = {each["cause"]: each["bytes"] for each in done.results[-1]["memory"]["causes"]}
    assert 25e6 < causes["application"] < 45e6


def test_a_child_survives_a_parent_whose_ledger_grows_during_the_fork():
    assert_clean(watch(linked("harm.c", "-DEARLY_HANDLER"), "slow-child", "fixed"))


def test_a_programs_own_stacks_do_not_fill_the_ledger():
    with serving(program("many-stacks"), watch=[]) as server:
        with open(ledger_of(server.pid), "rb") as file:
            header = numpy.fromfile(file, layout.LEDGER_HEADER, 1)[0]
        assert int(header["log_used"]) * layout.LOG_UNIT - layout.LEDGER_HEADER.itemsize < 4e6
        assert server.finish() == 0


def test_a_signal_does_not_wait_for_the_watcher():
    with serving(program("waits"), watch=[]) as server:
        (watcher := watcher_of(server)).suspend()
        server.process.terminate()
        wait_until(lambda: not psutil.pid_exists(server.pid))
        watcher.resume()
        assert server.finish() == 0


def test_an_exit_does_not_wait_for_ever_for_a_watcher_that_is_stuck():
    with serving(program("waits", "faulty"), watch=[]) as server:
        (watcher := watcher_of(server)).suspend()
        server.process.stdin.close()
        wait_until(lambda: not psutil.pid_exists(server.pid))
        watcher.resume()
        assert server.finish() == 1


@pytest.mark.parametrize(("twin", "deaths", "status"), [("faulty", 1, 1), ("fixed", 2, 3)])
def test_the_program_runs_on_when_judging_is_killed(twin, deaths, status):
    with serving(program("waits", twin), watch=[]) as server:
        for death in range(1, deaths + 1):
            wait_until(lambda: watcher_of(server))
            watcher_of(server).kill()
            wait_until(lambda death=death: server.errors.count("The program runs on") == death)
        assert server.finish() == status
        assert server.process.stdout.read() == "done\n"
        assert "the process that judges was killed by SIGKILL, so what it had found" in server.errors


def test_a_million_blocks_are_sampled_and_a_loss_among_them_is_an_estimate():
    with serving(program("many-blocks", "faulty"), watch=[]) as server:
        assert sum(map(len, LedgerFile(ledger_of(server.pid)).records("blocks"))) < 50_000
        finding = only_fault(server.snapshot(), evidence="lost", resource="heap", estimated=True)
        assert finding["count"] == pytest.approx(1_000_000, rel=0.15)
    with serving(program("many-blocks"), watch=[]) as server:
        assert server.snapshot().returncode == 0
        assert server.finish() == 0


def test_pointers_far_out_in_a_reserved_terabyte_are_found():
    with serving(program("reserves"), watch=[]) as server:
        assert [finding for finding in server.snapshot().findings if finding["evidence"] == "lost"] == []
    with serving(program("reserves", "faulty"), watch=[]) as server:
        only_fault(server.snapshot(), evidence="lost", resource="OrtValue")


def test_a_snapshot_covers_all_workers_and_leaves_their_pages_shared():
    with serving(program("preloads"), watch=[]) as server:
        pids = {server.pid, *(int(server.process.stdout.readline().split()[1]) for _ in range(4))}
        assert {result.pid for result in snapshot(server.process.pid)} == pids
        for pid in pids:
            assert [result.pid for result in snapshot(pid)] == [pid]
            assert psutil.Process(pid).memory_full_info().uss < 32 << 20
        assert server.finish() == 0


def test_no_keeper_is_left_once_a_child_has_been_reaped():
    script = '"$@" > /dev/null; echo ready $$; read -r line'
    with serving(
        ["sh", "-c", script + "; true", "sh", *program("lock", "fixed", "return")], watch=[]
    ) as server:
        for child in psutil.Process(server.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                assert child.name() != KEEPER or child.status() == psutil.STATUS_ZOMBIE


@pytest.mark.downloads
def test_an_attach_spares_a_small_stack_and_interrupts_no_wait():
    with serving(program("small-stack")) as server:
        with attaching(server.pid, "--duration", 0.5) as attachment:
            assert faults(attachment.finish(None)) == []
        assert server.finish() == (0 if platform.machine() == "x86_64" else 70)


@pytest.mark.downloads
def test_an_attach_that_saw_no_call_says_that_calls_can_go_unseen():
    with serving(program("copied-pointer")) as server, attaching(server.pid, "--duration", 0.3) as attachment:
        result = attachment.finish(None)
    assert result["verdict"] == "inconclusive" and "calls went unseen" in result["error"]


def test_an_attach_to_a_process_with_its_own_seccomp_filter_is_refused():
    with serving(program("sandboxed")) as server:
        done = run_ortprobe("watch", "--pid", server.pid)
        assert done.returncode == 2 and "seccomp filter" in done.stderr
        assert server.finish() == 0


def test_no_report_has_an_arguments_value_and_suppressions_still_match(tmp_path):
    command = program("lock", "faulty", "return", "--token=s3cret", "postgres://me:s3cret@db")
    files = [word for name in ("junit", "html") for word in (f"--{name}", tmp_path / name)]
    done = watch(*command, options=[*files, "-v", "--print-suppressions"])
    texts = [done.output, json.dumps(done.report), *(file.read_text() for file in files[1::2])]
    assert done.returncode == 1 and not any("s3cret" in text for text in texts)

    (tmp_path / "printed.toml").write_text(done.stderr[done.stderr.index("[[suppress]]") :])
    (tmp_path / "own.toml").write_text('[[suppress]]\nprobe = "*harm lock faulty*"\nreason = "known"\n')
    for name in ("printed.toml", "own.toml"):
        assert watch(*command, options=["--suppress", tmp_path / name]).returncode == 0
    assert watch(*command, options=["--keep-arguments"]).results[0]["name"].endswith("me:s3cret@db")


def test_the_healthy_twin_is_clean():
    assert_clean(watch(*program("lock", "fixed", "exec")))
