"""Plain `watch` fails on what a program piles up, however it comes about, and on no healthy look-alike."""

import ctypes
import shutil
import sys

import pytest
from support import build
from support.processes import wait_until
from support.serving import serving
from support.watching import FIXTURES, assert_clean, linked, marked, only_fault, place, watch

from ortprobe.ledger.requests import snapshot

pytestmark = pytest.mark.slow

PYTHON = (sys.executable, FIXTURES / "piles.py")


def play(scenario, twin, options=()):
    return watch(linked("piles.c"), scenario, twin, options=options)


@pytest.mark.parametrize(
    ("scenario", "kind", "evidence", "resource", "count"),
    [
        ("late", "growth", "rising", "OrtValue", 2000),
        ("threads", "growth", "rising", "OrtValue", 384),
        ("reloads", "growth", "rising", "OrtSession", 7),
        ("swinging-load", "growth", "rising", "OrtValue", 2200),
        ("reserve", "leak", "rising", "allocator-block", 100),
        ("freed-list", "leak", "lost", "OrtValue", 200),
        ("daemon", "leak", "outstanding", "OrtValue", 1),
        ("worker", "leak", "outstanding", "OrtValue", 1),
    ],
)
def test_a_fault_fails_and_its_twin_is_clean(scenario, kind, evidence, resource, count):
    done = play(scenario, "faulty")
    only_fault(done, kind=kind, evidence=evidence, resource=resource, count=count, fails=True)
    assert done.returncode == 1
    assert "no leak" not in done.stderr and "clean:" not in done.stderr
    assert_clean(play(scenario, "fixed"))


def test_fail_on_leak_lets_a_pile_pass():
    assert play("late", "faulty", ["--fail-on", "leak"]).returncode == 0


@pytest.mark.parametrize(("scenario", "status"), [("freed-list", 1), ("late", 0)])
def test_a_suppression_of_growth_covers_a_pile_and_no_loss(tmp_path, scenario, status):
    (file := tmp_path / "known.toml").write_text('[[suppress]]\nkind = "growth"\nreason = "a cache"\n')
    assert play(scenario, "faulty", ["--suppress", file]).returncode == status


def test_a_file_that_is_mapped_in_pieces_is_no_leak():
    assert_clean(play("growing-map", "fixed"))


def test_suspended_fibers_keep_their_handles():
    with serving([linked("piles.c"), "fibers", "fixed"], watch=[]) as server:
        assert_clean(server.snapshot())
        assert server.finish() == 0
    with serving([linked("piles.c"), "fibers", "faulty"], watch=[]) as server:
        only_fault(server.snapshot(), evidence="rising", count=8 * 16)


@pytest.mark.parametrize("scenario", ["sessions-until-exit", "cycles"])
def test_python_sessions_fail_if_only_the_shutdown_frees_them(scenario):
    done = watch(*PYTHON, scenario, "faulty")
    finding = only_fault(done, kind="growth", resource="InferenceSession", count=40, fails=True)
    assert (place(finding["stack"]), done.returncode) == (marked("piles.py", "load"), 1)
    assert watch(*PYTHON, scenario, "fixed").returncode == 0


@pytest.mark.parametrize(("twin", "status"), [("faulty", 3), ("fixed", 0)])
def test_a_worker_that_is_out_of_sight_is_named(twin, status):
    with serving([*PYTHON, "own-environment", twin], watch=[]) as server:
        wait_until(lambda: server.pid in [result.pid for result in snapshot(server.process.pid)])
        assert server.finish() == status
        assert (
            f"(pid {server.pid})  it had ONNX Runtime loaded and was not watched" in server.errors
        ) == bool(status)
        assert "s3cret" not in server.errors


def test_a_thousand_tests_with_a_session_each_are_clean_in_a_small_ledger():
    assert_clean(watch(*PYTHON, "many-tests", "fixed", env={"ORTPROBE_LEDGER_MB": 40}))


def test_what_a_static_initialiser_makes_once_is_no_leak():
    program = linked("statics.cc", "-DPROGRAM")
    assert_clean(watch(program))
    only_fault(watch(program, "faulty"), kind="leak", resource="OrtRunOptions", count=1)


@pytest.mark.parametrize(("faulty", "leaks"), [(False, []), (True, [1])])
def test_the_same_goes_for_a_tracked_block_as_in_pytest(ort, tmp_path, faulty, leaks):
    library = ctypes.CDLL(shutil.copy(build.compile_library("watch/statics.cc"), tmp_path))
    pointer = ctypes.POINTER(ctypes.c_void_p)
    get_base = ctypes.CFUNCTYPE(pointer)(("OrtGetApiBase", ctypes.CDLL(str(ort.path))))
    api = ctypes.CFUNCTYPE(pointer, ctypes.c_uint32)(get_base()[0])(14)
    with ort.track() as tracker:
        library.use_statics(api, faulty)
    assert [finding.count for finding in tracker.report.findings if finding.fails] == leaks
