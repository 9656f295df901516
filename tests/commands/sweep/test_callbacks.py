"""The sweep's own plug-in, operator and allocator. test_confirmed.py has what they find."""

import pytest
from support.build import FIXTURES
from support.cli import run_ortprobe

from ortprobe.commands.sweep import callbacks
from ortprobe.commands.sweep.callbacks.device import Struct
from ortprobe.commands.sweep.callbacks.harness import members, status_callbacks


def test_the_plugin_has_every_callback_and_each_can_fail():
    for struct in Struct.__subclasses__():
        assert [name for name in members(struct.C_TYPE) if not hasattr(struct, name)] == []
        assert {f"failing-{name}" for name in status_callbacks(struct.C_TYPE)} <= callbacks.PROBES.keys()


def test_a_status_that_ort_drops_is_orts_leak(ort):
    dropped, freed = "failing-OrtCustomOp.InferOutputShapeFn", "failing-OrtCustomOp.KernelComputeV2"
    done = run_ortprobe("sweep", "--only", dropped, "--only", freed)
    assert (done.result(dropped)["verdict"], done.result(freed)["verdict"]) == ("failed", "clean")
    found = [(each["kind"], each["resource"], each["owner"]) for each in done.failing]
    assert found == [("leak", "OrtStatus", ort.path.name)]


@pytest.mark.downloads
def test_planted_faults_are_found_and_their_twins_are_clean():
    done = run_ortprobe("run", FIXTURES / "callbacks/planted.py")
    assert {result["name"]: result["verdict"] for result in done.results} == {
        "stream-is-released": "clean",
        "stream-is-not-released": "failed",
        "block-is-freed": "clean",
        "block-is-not-freed": "failed",
        "callback-raises": "inconclusive",
        "callback-is-never-called": "skipped",
    }
    assert "ZeroDivisionError" in done.result("callback-raises")["error"]
