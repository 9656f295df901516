"""How often a probe repeats its step.

The clock is made up, so that nothing here depends on the machine's speed.
"""

from types import SimpleNamespace

import pytest

from ortprobe.measure import probing

pytestmark = pytest.mark.slow


@pytest.fixture
def taking(monkeypatch):
    """Makes a step that takes so many seconds, and is told its number."""
    clock = SimpleNamespace(now=0.0, steps=0)
    monkeypatch.setattr(probing, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def make(seconds, work=lambda number: None):
        def step():
            clock.now, clock.steps = clock.now + seconds, clock.steps + 1
            work(clock.steps)

        return step

    return make


@pytest.mark.parametrize(("seconds", "iterations"), [(0.0021, 8), (0.0019, 508)])
def test_only_a_cheap_step_is_repeated_500_times_more(ort, taking, seconds, iterations):
    assert ort.probe(taking(seconds)).results[0].iterations == iterations


@pytest.mark.parametrize("faulty", [True, False])
def test_a_loss_of_one_in_a_hundred_is_found(ort, taking, faulty):
    def work(number):
        options = ort.api.CreateRunOptions()
        if number % 100 or not faulty:
            ort.api.ReleaseRunOptions(options)

    report = ort.probe(taking(0.001, work))
    found = [(finding.resource, finding.evidence) for finding in report.findings if finding.fails]
    assert found == [("OrtRunOptions", "lost")] * faulty


def test_set_up_in_the_first_two_steps_is_not_counted_and_that_in_a_third_is(ort, taking):
    kept = []
    report = ort.probe(taking(1, lambda number: number < 4 and kept.append(ort.api.CreateRunOptions())))
    assert report.results[0].counts["OrtRunOptions"].outstanding == 1
    for options in kept:
        ort.api.ReleaseRunOptions(options)


@pytest.mark.parametrize(
    ("seconds", "iterations", "verdict"),
    [(1, 61, "inconclusive"), (0.1, 256, "failed")],
    ids=["slow", "quick"],
)
def test_memory_that_still_rises_is_growth_only_after_256_samples(ort, taking, seconds, iterations, verdict):
    options = ort.api.CreateSessionOptions()
    report = ort.probe(
        taking(seconds, lambda number: ort.api.AddSessionConfigEntry(options, f"key.{number}", "x" * 100))
    )
    ort.api.ReleaseSessionOptions(options)
    assert (report.results[0].iterations, report.verdict) == (iterations, verdict)
    assert ("when the 60 s for a probe ran out" in (report.results[0].error or "")) == (
        verdict == "inconclusive"
    )
