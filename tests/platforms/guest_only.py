"""What needs a kernel of its own: Yama, and real out-of-memory kills. These change the kernel's settings.

Run them with scripts/run_in_guest.py. pytest does not collect this file unless it is named.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from onnx import TensorProto, helper
from support import models
from support.cli import run_ortprobe
from support.serving import ORTPROBE
from support.watching import linked, only_fault, watch

CGROUPS, YAMA = Path("/sys/fs/cgroup"), Path("/proc/sys/kernel/yama/ptrace_scope")
LIMIT = 500 << 20
WITHOUT_CAPABILITY = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
SERVER = """
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("fill.onnx")
for count in (10, 300_000_000):
    session.run(None, {"shape": np.array([count])})
"""


@pytest.fixture(autouse=True)
def guest():
    assert os.environ.get("ORTPROBE_GUEST"), "this changes the kernel's settings: use scripts/run_in_guest.py"


@pytest.fixture
def yama():
    yield lambda scope: YAMA.write_text(str(scope))
    YAMA.write_text("0")


def test_under_yama_watch_scans_as_an_ancestor(yama, monkeypatch):
    yama(1)
    program = linked("evidence.c")
    without_capability(monkeypatch)
    only_fault(watch(program, "late", "faulty", "term"), evidence="lost", count=200)


def test_under_yama_inspect_names_the_setting(yama, monkeypatch):
    yama(1)
    with subprocess.Popen([*WITHOUT_CAPABILITY, "cat"], stdin=subprocess.PIPE) as other:
        without_capability(monkeypatch)
        done = run_ortprobe("inspect", other.pid)
    assert done.returncode == 2 and "kernel.yama.ptrace_scope is 1" in done.stderr, done.output


def without_capability(monkeypatch):
    """From now on commands run as in a default container. With the capability, Yama would not apply."""
    run = subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda command, **more: run([*WITHOUT_CAPABILITY, *command], **more)
    )


def watch_in_cgroup(folder, *flags, kills_group):
    """Watches a server whose second run needs more than the limit. Returns the exit status."""
    (CGROUPS / "cgroup.subtree_control").write_text("+memory")
    (group := CGROUPS / folder.name).mkdir()
    (group / "memory.max").write_text(str(LIMIT))
    (group / "memory.oom.group").write_text(str(int(kills_group)))
    fill = helper.make_node("ConstantOfShape", ["shape"], ["y"], name="fill")
    model = models.serialize(
        [fill], [models.tensor("shape", [1], TensorProto.INT64)], [models.tensor("y", None)]
    )
    models.save(model, folder / "fill.onnx")
    command = [*ORTPROBE, "watch", "--json", "report.json", *flags, "--", sys.executable, "-c", SERVER]
    done = subprocess.run(command, cwd=folder, preexec_fn=lambda: (group / "cgroup.procs").write_text("0"))
    assert "oom_kill 0" not in (group / "memory.events").read_text().splitlines()
    return done.returncode


def assert_names_the_run(result):
    (run,) = result["killed"]["runs"]
    assert (run["model"], run["node"]["name"], result["killed"]["limit"]) == ("fill.onnx", "fill", LIMIT)


def test_a_kill_of_one_process(tmp_path):
    assert watch_in_cgroup(tmp_path, kills_group=False) == 3
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (result["signal"], result["killed"]["out_of_memory"]) == (signal.SIGKILL, True)
    assert_names_the_run(result)


def test_a_kill_of_the_group(tmp_path):
    assert watch_in_cgroup(tmp_path, "--interval", "600", kills_group=True) == -signal.SIGKILL
    done = run_ortprobe("report", tmp_path / "report.json", "--json", tmp_path / "shown.json")
    assert done.returncode == 3, done.output
    assert_names_the_run(done.results[0])
