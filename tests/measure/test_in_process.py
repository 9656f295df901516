"""`track` and `probe` as a library user meets them."""

import os

import pytest
from support.cli import run_python

import ortprobe


def test_the_public_surface_is_what_was_promised():
    promised = (
        "Finding Frame InconclusiveError LeakError Node OrtError Report Result Runtime Tracker "
        "UnsupportedError UsageError add_pairs load probe track"
    )
    assert set(ortprobe.__all__) >= set(promised.split())
    assert all(getattr(ortprobe, name).__name__ == name for name in ortprobe.__all__)


def test_a_leak_is_named_and_the_report_stays_as_the_window_closed(ort):
    with ort.track() as tracker:
        domain = ort.api.CreateCustomOpDomain("my.ops")
        ort.api.ReleaseSessionOptions(ort.api.CreateSessionOptions())
    ort.api.ReleaseCustomOpDomain(domain)
    assert tracker.outstanding() == {"OrtCustomOpDomain": 1}
    assert {name: (c.created, c.released) for name, c in tracker.counts().items()} == {
        "OrtCustomOpDomain": (1, 0),
        "OrtSessionOptions": (1, 1),
    }
    with pytest.raises(ortprobe.LeakError, match="release it with ReleaseCustomOpDomain") as raised:
        tracker.report.assert_clean()
    assert raised.value.report.findings[0].owner == os.path.basename(__file__)


def test_counts_stay_exact_once_threads_count_in_batches(ort):
    with ort.track() as tracker:
        for _ in range(20_001):
            ort.api.ReleaseRunOptions(ort.api.CreateRunOptions())
    assert tracker.counts()["OrtRunOptions"].created == 20_001


def test_a_wrapper_in_a_reference_cycle_is_collected_before_the_verdict(ort):
    class Options:
        def __init__(self):
            self.handle, self.cycle = ort.api.CreateRunOptions(), self

        def __del__(self):
            ort.api.ReleaseRunOptions(self.handle)

    with ort.track() as tracker:
        Options()
    assert tracker.report.verdict == "clean"


def test_a_handle_replaced_by_each_step_is_no_leak(ort):
    held = []

    def step():
        held.append(ort.api.CreateRunOptions())
        if len(held) > 1:
            ort.api.ReleaseRunOptions(held.pop(0))

    assert ort.probe(step).verdict == "clean"
    ort.api.ReleaseRunOptions(held.pop())


@pytest.mark.slow
@pytest.mark.parametrize("iterations", [1, 5, 256, 1001])
def test_any_number_of_iterations_gives_the_exact_count(ort, iterations):
    held = []
    report = ort.probe(lambda: held.append(ort.api.CreateRunOptions()), iterations=iterations, warmup=1)
    for options in held:
        ort.api.ReleaseRunOptions(options)
    (leak,) = report.findings
    assert (len(held), leak.count, report.results[0].iterations) == (iterations + 1, iterations, iterations)
    assert iterations == 1 or leak.per_iteration.count == 1


@pytest.mark.parametrize(
    "arguments", [{"iterations": 0}, {"iterations": 2.5}, {"warmup": -1}, {"fail_on": "x"}]
)
def test_bad_arguments_are_named(ort, arguments):
    with pytest.raises(ortprobe.UsageError, match=next(iter(arguments)).replace("_", ".")):
        ort.probe(lambda: None, **arguments)


def test_a_step_that_only_hands_back_its_work_is_not_clean(ort):
    def generator():
        yield ort.api.CreateRunOptions()

    async def coroutine():
        ort.api.CreateRunOptions()

    for step, word in ((generator, "generator"), (coroutine, "async"), (lambda: generator, "function")):
        with pytest.raises(ortprobe.InconclusiveError, match=word):
            ort.probe(step)


def test_with_no_runtime_in_the_process_nothing_is_clean():
    code = """
import ortprobe
with ortprobe.track() as tracker:
    pass
print(tracker.report.verdict, ortprobe.probe(int).verdict)
"""
    assert run_python(code) == "inconclusive inconclusive\n"


def test_ctrl_c_is_not_lost_in_the_callback_that_finds_the_line():
    code = """
import signal, ortprobe
ort = ortprobe.load()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(50):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        for _ in range(2_000_000):
            ort.raw.ReleaseValue(ort.ffi.NULL)
        print("lost")
    except KeyboardInterrupt:
        pass
"""
    assert run_python(code) == ""
