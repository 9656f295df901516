"""Handles are counted whoever makes them, and by whichever route."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cases import calls
from cases.calls import Scope
from support import build, cli, downloads, models

import ortprobe

pytestmark = pytest.mark.slow


def assert_made_here(finding, marker):
    assert (finding.owner, Path(finding.stack[0].file).name) == ("test_callers.py", "test_callers.py")
    assert finding.stack[0].line == build.line_of(Path(__file__), f"# {marker}")


def test_through_api(ort):
    with ort.track() as tracker:
        domain = ort.api.CreateCustomOpDomain("my.ops")  # api
    ort.api.ReleaseCustomOpDomain(domain)
    assert tracker.outstanding() == {"OrtCustomOpDomain": 1}
    with pytest.raises(ortprobe.LeakError) as caught:
        tracker.report.assert_clean()
    (finding,) = caught.value.report.findings
    assert_made_here(finding, "api")
    assert "leak: 1 OrtCustomOpDomain" in str(caught.value)
    assert f"test_callers.py:{finding.stack[0].line}" in str(caught.value)
    assert "release it with ReleaseCustomOpDomain" in str(caught.value)


def test_through_raw(ort):
    out = ort.ffi.new("OrtRunOptions**")
    with ort.track() as leaky:
        ort.raw.CreateRunOptions(out)  # raw
    ort.raw.ReleaseRunOptions(out[0])
    assert_made_here(*leaky.report.findings, "raw")
    with ort.track() as clean:
        ort.raw.CreateRunOptions(out)
        ort.api.ReleaseRunOptions(out[0])
    assert clean.counts()["OrtRunOptions"].released == 1
    clean.report.assert_clean()


def test_through_ctypes_with_a_table_of_its_own(ort):
    pointer, slots = ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
    get_base = ctypes.CFUNCTYPE(slots)(("OrtGetApiBase", ctypes.CDLL(str(ort.path))))
    table = ctypes.CFUNCTYPE(slots, ctypes.c_uint32)(get_base()[0])(1)
    create, release = ctypes.CFUNCTYPE(pointer, slots)(table[10]), ctypes.CFUNCTYPE(None, pointer)(table[100])
    options = pointer()
    with ort.track() as leaky:
        create(ctypes.byref(options))  # ctypes
    release(options)
    assert leaky.outstanding() == {"OrtSessionOptions": 1}
    assert_made_here(*leaky.report.findings, "ctypes")
    with ort.track() as clean:
        create(ctypes.byref(options))
        release(options)
    clean.report.assert_clean()


def test_made_on_many_threads_and_released_on_another(ort):
    def create(_):
        return ort.api.CreateRunOptions()  # thread

    with ort.track() as tracker, ThreadPoolExecutor(8) as pool:
        made = list(pool.map(create, range(2000)))
        for options in made[7:]:
            ort.api.ReleaseRunOptions(options)
    for options in made[:7]:
        ort.api.ReleaseRunOptions(options)
    counts = tracker.counts()["OrtRunOptions"]
    assert (counts.created, counts.released) == (2000, 1993)
    (finding,) = tracker.report.findings
    assert finding.count == 7
    assert_made_here(finding, "thread")


@pytest.mark.parametrize("fixed", [False, True])
def test_in_a_kernel_written_in_python(ort, fixed):
    kept = []

    def compute(context):
        kept.append(ort.api.KernelContext_GetAllocator(context, cpu))  # kernel
        if fixed:
            ort.api.ReleaseAllocator(kept.pop())
        ort.api.KernelContext_GetOutput(context, 0, [4])

    with (
        Scope(ort) as scope,
        ort.custom_op("test.ops", "Copy", compute),
        ort.session(models.custom_op()) as session,
    ):
        cpu = scope.cpu()
        with ort.track() as tracker:
            session.run({"x": np.zeros(4, np.float32)})
        for allocator in kept:
            ort.api.ReleaseAllocator(allocator)
    assert tracker.outstanding() == ({} if fixed else {"OrtAllocator": 1})
    for finding in tracker.report.findings:
        assert finding.during == "Run"
        assert_made_here(finding, "kernel")


def test_two_lines_are_two_findings(ort):
    with Scope(ort) as scope, ort.track() as tracker:
        for _ in range(3):
            scope.own(ort.api.CreateRunOptions())
        scope.own(ort.api.CreateRunOptions())
    assert sorted(finding.count for finding in tracker.report.findings) == [1, 3]


def test_releasing_an_older_handle_does_not_hide_a_new_one(ort):
    older = ort.api.CreateRunOptions()
    with Scope(ort) as scope, ort.track() as tracker:
        ort.api.ReleaseRunOptions(older)
        scope.own(ort.api.CreateRunOptions())
    assert tracker.outstanding() == {"OrtRunOptions": 1}


def test_references_to_the_environment_are_counted(ort):
    with Scope(ort) as scope:
        scope.env()
        with ort.track() as tracker:
            scope.env()
            scope.env()
            ort.api.ReleaseEnv(ort.api.CreateEnv(calls.FATAL, "third"))
    assert tracker.outstanding() == {"OrtEnv": 2}


def test_nested_trackers(ort):
    with Scope(ort) as scope, ort.track() as outer:
        before = ort.api.CreateRunOptions()
        with ort.track() as inner:
            ort.api.ReleaseRunOptions(before)
            within = ort.api.CreateSessionOptions()
        assert outer.outstanding() == {"OrtSessionOptions": 1}
        ort.api.ReleaseSessionOptions(within)
        scope.cpu()
    assert inner.outstanding() == {"OrtSessionOptions": 1}
    assert outer.outstanding() == {"OrtMemoryInfo": 1}


def test_trackers_that_overlap_on_two_threads(ort):
    opened, may_close, trackers = threading.Event(), threading.Event(), []

    def other():
        with ort.track() as tracker:
            opened.set()
            may_close.wait()
        trackers.append(tracker)

    thread = threading.Thread(target=other, daemon=True)
    with Scope(ort) as scope:
        with ort.track() as first:
            scope.cpu()
            thread.start()
            opened.wait()
            scope.own(ort.api.CreateRunOptions())
        scope.own(ort.api.CreateSessionOptions())
        may_close.set()
        thread.join()
    assert first.outstanding() == {"OrtMemoryInfo": 1, "OrtRunOptions": 1}
    assert trackers[0].outstanding() == {"OrtRunOptions": 1, "OrtSessionOptions": 1}


def test_probe_gives_the_rate_of_a_leak(ort):
    with Scope(ort) as scope:
        report = ort.probe(scope.cpu)
    (finding,) = [finding for finding in report.findings if finding.fails]
    assert (finding.kind, finding.resource, finding.per_iteration.count) == ("leak", "OrtMemoryInfo", 1)
    assert finding.per_iteration.bytes > 0
    assert report.results[0].iterations <= 12


def test_probe_runs_the_iterations_asked_for(ort):
    steps = []
    report = ort.probe(lambda: steps.append(ort.api.ReleaseRunOptions(ort.api.CreateRunOptions())), 20, 3)
    report.assert_clean()
    assert (len(steps), report.results[0].iterations) == (23, 20)


SEVERAL_RUNTIMES = """
import sys, ortprobe
from cases.calls import Scope, address
from support import models
runtimes = [ortprobe.load(path) for path in sys.argv[1:]]
assert len({address(ort, ort.api.CreateEnv(4, "shared")) for ort in runtimes}) == len(runtimes)
with ortprobe.track() as clean:
    for ort in runtimes:
        with Scope(ort) as scope:
            scope.run(scope.session(models.relu()), scope.tensor(4))
clean.report.assert_clean()
assert clean.counts()["OrtSession"].released == len(runtimes)
with ortprobe.track() as leaky:
    for ort in runtimes:
        ort.api.CreateRunOptions()
assert leaky.outstanding() == {"OrtRunOptions": len(runtimes)}
print(*sorted(runtime.version for runtime in leaky.report.results[0].runtimes))
"""


def test_two_copies_of_one_runtime(ort, tmp_path):
    copy = tmp_path / ort.path.name
    copy.write_bytes(ort.path.read_bytes())
    assert cli.run_python(SEVERAL_RUNTIMES, ort.path, copy).split() == [ort.version] * 2


@pytest.mark.downloads
def test_several_versions_at_once():
    versions = ["1.12.1", "1.16.3", "1.23.2", "1.32.0"]
    assert cli.run_python(SEVERAL_RUNTIMES, *map(downloads.runtime, versions)).split() == versions
