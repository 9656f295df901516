"""`ortprobe watch --pid`. What gets as far as gdb is in the downloads tier."""

import http.client
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from support import build, clients
from support.cli import run_ortprobe
from support.processes import wait_until
from support.serving import attaching, native, serving
from support.watching import FIXTURES, assert_clean, faults, marked, only_fault, place

from ortprobe.commands.watch import target
from ortprobe.errors import UsageError
from ortprobe.system.tracer_library import KEEPER


@pytest.fixture(scope="module")
def untouched():
    with serving(native("fixed")) as server:
        yield server
        assert "libortprobe" not in Path(f"/proc/{server.pid}/maps").read_text()
        assert server.finish() == 0


def test_a_missing_gdb_is_named(untouched):
    done = run_ortprobe("watch", "--pid", untouched.pid, env={"PATH": "/nowhere"})
    assert done.returncode == 2
    assert done.stderr.startswith("error: attaching needs gdb, which is not on PATH\n  install it")


def test_another_users_process_is_refused(untouched, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(UsageError, match=r"belongs to another user .*\n  run this as that user"):
        target.inspect(untouched.pid)


def test_another_mount_namespace_is_refused(untouched, monkeypatch):
    real, theirs = os.readlink, f"/proc/{untouched.pid}/ns/mnt"
    monkeypatch.setattr(os, "readlink", lambda path: "mnt:[1]" if path == theirs else real(path))
    with pytest.raises(UsageError, match=r"another mount namespace.*\n.*docker exec"):
        target.inspect(untouched.pid)


def test_a_refusal_by_the_system_has_a_cause_and_a_remedy(untouched, monkeypatch):
    def refuse(pid):
        raise PermissionError

    monkeypatch.setattr(target, "ProcessMemory", refuse)
    with pytest.raises(UsageError, match=r"does not let you attach to process \d+: .+\n  .+"):
        target.inspect(untouched.pid)


def test_a_process_without_the_runtime_or_stopped_or_dead_is_refused():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as other:
        other.stdin.write(b"x")
        other.stdout.read(1)
        with pytest.raises(UsageError, match="has not loaded ONNX Runtime"):
            target.inspect(other.pid)
        for number, state, problem in (
            (signal.SIGSTOP, psutil.STATUS_STOPPED, "is stopped"),
            (signal.SIGKILL, psutil.STATUS_ZOMBIE, "has ended"),
        ):
            other.send_signal(number)
            wait_until(lambda state=state: psutil.Process(other.pid).status() == state)
            with pytest.raises(UsageError, match=problem):
                target.inspect(other.pid)
    with pytest.raises(UsageError, match="there is no process"):
        target.inspect(other.pid)


def test_a_watched_process_is_sent_to_snapshot():
    with serving(native("fixed"), watch=[]) as server, pytest.raises(UsageError, match="ortprobe snapshot"):
        target.inspect(server.pid)


@pytest.mark.downloads
def test_a_server_that_drops_tensors_is_found_and_left_running():
    with serving(native("faulty", 4)) as server:
        with attaching(server.pid) as attachment:
            server.tell("serve 4000")
            only_fault(server.snapshot(pid=attachment.process.pid), evidence="lost")
            keepers = [p for p in psutil.process_iter(["cmdline", "name"]) if p.info["name"] == KEEPER]
            assert [p for p in keepers if p.info["cmdline"] == psutil.Process(server.pid).cmdline()] == []
            result = attachment.finish()
            assert list(attachment.folder.glob("ortprobe-*")) == []
        wait_until(lambda: not server.traces())
        server.tell("serve 10")
        assert server.finish() == 0
    (found,) = faults(result)
    assert (found["kind"], found["stack"][1]["function"]) == ("leak", "drop_a_tensor")
    assert attachment.process.returncode == 1
    assert "what was made earlier, or by calls that were in flight, was not seen" in attachment.output


@pytest.mark.downloads
def test_each_attach_counts_only_what_it_saw():
    with serving(native("fixed", 8, 30), env={"NO_REST": "1"}) as server:
        for dropped in (0, 40, 25, 0):
            server.tell("drop 9")
            server.tell("keep 9")
            with attaching(server.pid) as attachment:
                server.tell(f"drop {dropped}")
                server.tell("serve 500")
                result = attachment.finish()
            # A request's own input may be in flight, but it comes from another stack.
            assert [found["count"] for found in faults(result)] == [dropped] * bool(dropped)
            assert result["verdict"] == ("failed" if dropped else "clean")
            end = result["memory"]["end"]
            assert sum(end["parts"].values()) == end["rss"]
            # In a busy server, an arena may change as it is read. The rest is then `other`.
            assert end["parts"]["application"] + end["parts"]["other"] > 30e6
            (session,) = (
                each for each in result["memory"]["sessions"] if not each["tensors"] or each["count"]
            )
            assert (session["model"], session["count"]) == ("matmul.onnx", 1) and session["largest_input"]
        assert server.finish() == 0


@pytest.mark.downloads
def test_recording_ends_when_ortprobe_is_killed_and_children_are_not_recorded():
    with serving(native("fixed", 0)) as server:
        with attaching(server.pid) as attachment:
            server.tell("fork 3")
            assert len(list(attachment.folder.rglob("*.ledger"))) == 1
            attachment.process.kill()
            wait_until(lambda: not server.traces() and not list(attachment.folder.glob("ortprobe-*")))
        server.tell("fork 3")
        with attaching(server.pid, "--duration", 0.2) as attachment:
            assert "calls went unseen" in attachment.finish(None)["error"]
        assert server.finish() == 0


@pytest.mark.downloads
def test_a_process_that_is_killed_meanwhile_is_inconclusive():
    with serving(native("fixed")) as server, attaching(server.pid) as attachment:
        server.tell("serve 10")
        server.process.kill()
        result = attachment.finish(None)
    assert (faults(result), attachment.process.returncode) == ([], 3)
    assert "ended while it was watched" in result["error"]


def ask(server, path, times):
    port = int((server.folder / "port").read_text())
    for _ in range(times):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET", path)
            assert connection.getresponse().read() == b"(256, 64)"


def check_uvicorn(server):
    ask(server, "/infer", 200)
    assert_clean(server.snapshot())
    ask(server, "/keep", 200)
    found = only_fault(server.snapshot(), resource="output-array", count=200, evidence="rising")
    assert marked("web_app.py", "run") in [place([frame]) for frame in found["stack"]]


@pytest.mark.downloads
def test_uvicorn_under_watch():
    with serving([sys.executable, FIXTURES / "web_app.py"], watch=[]) as server:
        check_uvicorn(server)


@pytest.mark.downloads
def test_uvicorn_by_its_id():
    with serving([sys.executable, FIXTURES / "web_app.py"]) as server:
        ask(server, "/keep", 30)
        with attaching(server.pid) as attachment:
            check_uvicorn(server)
            assert [found["count"] for found in faults(attachment.finish())] == [200]
        ask(server, "/infer", 10)


@pytest.mark.downloads
def test_node_by_its_id():
    with serving([shutil.which("node"), FIXTURES / "server.js"], env=clients.node_modules()) as server:
        with attaching(server.pid) as attachment:
            server.tell("serve 20")
            assert_clean(server.snapshot())
            server.tell("keep 30")
            found = faults(attachment.finish())
        assert [each["count"] for each in found if each["resource"] == "OrtSession"] == [30]
        server.tell("serve 1")


@pytest.mark.downloads
def test_a_slice_of_the_stress_run():
    command = [sys.executable, "-m", "scripts.benchmark", "--sections", "live", "--quick"]
    done = subprocess.run(command, cwd=build.ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "the server went on" in done.stdout
