"""The probes' processes: time-outs, parallel runs, and leaving nothing behind."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import models
from support.cli import run_ortprobe
from support.processes import Background, wait_until, write_script

from ortprobe.system import linux
from ortprobe.system.temporary import workspace
from ortprobe.system.tracer_library import KEEPER

pytestmark = pytest.mark.slow

TIMEOUTS = (2, 10, 50)  # a busy machine needs a longer one to reach the hang

MESSY = """
    import os, pathlib, subprocess, tempfile, time

    def make_a_mess(ort):
        ort.api.ReleaseSessionOptions(ort.api.CreateSessionOptions())
        tempfile.mkdtemp()
        subprocess.Popen(["sleep", "600"])
        subprocess.Popen(["sleep", "600"], start_new_session=True)

    def probe_hangs(ort):
        make_a_mess(ort)
        pathlib.Path(__file__).with_name("hanging").touch()
        time.sleep(600)

    def probe_ends(ort):
        make_a_mess(ort)
        yield lambda: None
"""


@pytest.fixture
def messy(tmp_path):
    return write_script(tmp_path / "messy.py", MESSY)


def test_nothing_is_left_after_a_normal_run(tmp_path, messy):
    with Background(tmp_path, "run", messy, "--only", "ends") as run:
        assert run.finish() == 0, run.stdout + run.stderr
        assert run.leftovers() == []


def test_nothing_is_left_after_a_timeout_and_the_other_probes_go_on(tmp_path, messy):
    for timeout in TIMEOUTS:
        folder = tmp_path / str(timeout)
        folder.mkdir()
        with Background(folder, "run", messy, "--timeout", timeout, "--jobs", 1) as run:
            assert run.finish() == 3
            assert f"timed out after {timeout} s" in run.results[0]["error"]
            assert run.leftovers() == []
        if (tmp_path / "hanging").exists() and run.results[1]["verdict"] == "clean":
            return
    pytest.fail(f"the probes did not get far enough: {run.results}")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_nothing_is_left_after_a_signal(tmp_path, messy, send, number):
    with Background(tmp_path, "run", messy, "--only", "hangs") as run:
        wait_until((tmp_path / "hanging").exists)
        assert len(run.leftovers()) > 4
        send(run.pid, number)
        assert run.finish() == 128 + number
        assert run.stderr == f"stopped by {number.name}, before a verdict\n"
        assert run.leftovers() == []


def test_nothing_is_left_soon_after_ortprobe_is_killed(tmp_path, messy):
    with Background(tmp_path, "run", messy, "--only", "hangs") as run:
        wait_until((tmp_path / "hanging").exists)
        os.killpg(run.pid, signal.SIGKILL)
        wait_until(lambda: not run.leftovers())


def test_the_loss_of_the_launcher_is_inconclusive_and_ends_its_children(tmp_path, messy):
    with Background(tmp_path, "run", messy, "--only", "hangs") as run:
        wait_until((tmp_path / "hanging").exists)
        (launcher,) = [child for child in psutil.Process(run.pid).children() if child.children()]
        (probe,) = [child for child in launcher.children() if linux.name_of(child.pid) != KEEPER]
        launcher.kill()
        assert run.finish() == 3
        assert run.stderr == "inconclusive: the process that starts the probes was killed by SIGKILL\n"
        wait_until(lambda: probe not in run.processes())


def test_a_hang_names_the_call_in_progress(tmp_path):
    models.save(models.custom_op(), tmp_path / "model.onnx")
    script = write_script(
        tmp_path / "hang.py",
        """
        import time

        def probe_hang(ort):
            with ort.custom_op("test.ops", "Copy", lambda _: print("hanging") or time.sleep(600)) as op:
                with ort.session("model.onnx", custom_ops=[op]) as session:
                    yield lambda: session.run(session.example_inputs())
        """,
    )
    for timeout in TIMEOUTS:
        (result,) = run_ortprobe("run", script, "--timeout", timeout, cwd=tmp_path).results
        if "output:\nhanging" in result["notes"]:
            break
    assert result["verdict"] == "inconclusive"
    assert result["error"] == f"timed out after {timeout} s during Run"


MEETING = """
    import os, pathlib, time

    def meet(ort, mine, theirs, patience):
        ort.api.ReleaseSessionOptions(ort.api.CreateSessionOptions())
        pathlib.Path(mine).touch()
        for _ in range(patience):
            if os.path.exists(theirs):
                print("met")
                break
            time.sleep(0.01)
        yield lambda: None

    def probe_first(ort):
        yield from meet(ort, "first", "second", int(os.environ["PATIENCE"]))

    def probe_second(ort):
        yield from meet(ort, "second", "first", 1)
"""


@pytest.mark.parametrize(("jobs", "patience", "met"), [(1, 100, False), (2, 6000, True)])
def test_jobs(tmp_path, jobs, patience, met):
    script = write_script(tmp_path / "meeting.py", MEETING)
    done = run_ortprobe("run", script, "--jobs", jobs, cwd=tmp_path, env={"PATIENCE": patience})
    assert ("output:\nmet" in done.result("first")["notes"]) == met


def test_each_distinct_library_gets_every_probe(tmp_path, ort):
    copy = shutil.copy(ort.path, tmp_path)
    script = write_script(
        tmp_path / "which.py",
        """
        def probe_which(ort):
            print(ort.path)
            yield lambda: ort.api.ReleaseSessionOptions(ort.api.CreateSessionOptions())

        probe_again = probe_which
        """,
    )
    done = run_ortprobe("run", script, "--lib", tmp_path, "--lib", ort.path, "--lib", ort.path.parent)
    assert [(result["runtimes"][0]["path"], result["name"]) for result in done.results] == [
        (str(path), name) for path in (copy, ort.path) for name in ("which", "again")
    ]
    assert all(f"output:\n{result['runtimes'][0]['path']}" in result["notes"] for result in done.results)


def test_the_current_directory_shadows_nothing(tmp_path):
    for name in ("ortprobe/__init__.py", "numpy.py", "psutil.py", "shutil.py"):
        write_script(tmp_path / name, "raise SystemExit('shadowed')")
    program = "import sys; del sys.path[0]; from ortprobe.commands import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "check", "--only", "environment"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_ledgers_follow_tmpdir_or_else_go_to_shared_memory_with_room(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with workspace() as place:
        assert place.ledgers.parent == place.files.parent == tmp_path
    monkeypatch.delenv("TMPDIR")
    for needed, parent in [(0, Path("/dev/shm")), (2**70, tmp_path)]:
        monkeypatch.setattr("ortprobe.system.temporary._AMPLE_BYTES", needed)
        with workspace() as place:
            assert place.ledgers.parent == parent
        assert not place.ledgers.exists() and not place.files.exists()
