"""A cgo program: Go's lines and words, and its endings, which run no exit handlers."""

import platform

import pytest
from support.languages import FIXTURES, go_environment, go_server, marked, newest_go, places
from support.serving import attaching, serving
from support.watching import assert_clean, model_folder, only_fault, watch

pytestmark = pytest.mark.downloads
needs_go_frames = pytest.mark.skipif(platform.machine() != "x86_64", reason="Go's frames are read on x86-64")

CALLERS = [marked("go/server/main.go", "run"), marked("go/server/main.go", "handle")]


@needs_go_frames
@pytest.mark.parametrize("newest", [False, True], ids=["the system's Go", "the newest"])
@pytest.mark.parametrize("flags", [(), ("-ldflags=-s -w",)], ids=["with DWARF", "stripped"])
def test_outputs_that_are_never_destroyed_have_the_go_callers_line(flags, newest):
    done = watch(go_server(*flags, go=newest_go() if newest else "go"), "outputs", "return")
    finding = only_fault(done, kind="leak", resource="OrtValue", count=100, created_by="Run")
    assert places(finding)[-2:] == CALLERS
    assert finding["per_iteration"]["count"] == 1
    assert f"main.go:{CALLERS[0][1]} in main.handle" in done.stderr
    assert "call `Destroy()`" in finding["hint"]
    assert "ReleaseValue" not in done.stderr


@needs_go_frames
def test_a_program_that_go_run_deletes_still_has_its_lines():
    with model_folder() as folder:
        command = [newest_go(), "run", "-C", FIXTURES / "go", "-exec", f"env -C {folder}", "./server"]
        done = watch(*command, "outputs", "return", env=go_environment())
    assert places(only_fault(done, resource="OrtValue", count=100))[-2:] == CALLERS


@needs_go_frames
def test_a_handle_that_the_binding_never_hands_out_is_its_own_fault():
    done = watch(go_server(), "binding", "sigterm")
    finding = only_fault(done, kind="leak", resource="OrtTensorTypeAndShapeInfo", count=100)
    assert finding["hint"].startswith("the fault is in onnxruntime_go")
    assert places(finding)[0][0] == "binding.go"
    assert f"binding.go:{places(finding)[0][1]}" in done.stderr
    assert f"main.go:{CALLERS[0][1]}" in done.stderr


@pytest.mark.parametrize("ending", ["return", "sigterm"])
def test_a_healthy_server_that_ends_with_its_session_open_is_clean(ending):
    done = watch(go_server(), "fixed", ending)
    assert_clean(done)
    assert done.stdout == "done\n"
    left = {finding["resource"]: finding["evidence"] for finding in done.findings if finding["evidence"]}
    assert left == {"OrtSession": "outstanding", "OrtEnv": "outstanding"}


@pytest.mark.parametrize(("fault", "verdict"), [("outputs", "failed"), ("fixed", "clean")])
def test_a_program_whose_threads_are_all_gos_can_be_attached_to(fault, verdict):
    with serving([go_server(), fault, "wait"]) as server:
        with attaching(server.pid) as attachment:
            server.tell("serve")
            assert attachment.finish()["verdict"] == verdict, attachment.output
        assert server.finish() == 0
