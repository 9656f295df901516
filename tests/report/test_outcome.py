"""The words for a verdict while something grows, and the headline about memory."""

import pytest
from support.reports import domain_leak, flat_memory, heap_leak, kept_outputs, memory, open_session, server

from ortprobe.report import outcome
from ortprobe.report.data import Report

KNOWN_LEAK = domain_leak(evidence="lost", fails=False, baseline="known")
SINGLETON = open_session(kind="leak")
SENTENCES = {
    "flat": (server(open_session(), memory=flat_memory()), "clean"),
    "suppressed": (server(kept_outputs(suppressed=True)), "clean"),
    "a singleton": (server(SINGLETON), "clean"),
    "memory": (server(memory=memory()), "no leak, but memory grew by 478 MB"),
    "a peak": (server(memory=memory(0, 478, 10)), "no leak, but memory peaked at 648 MB"),
    "no start": (server(memory=memory(start=None)), "no leak, but memory grew to 648 MB"),
    "objects": (server(kept_outputs()), "no leak, but output-array grew to 300 (315 MB)"),
    "an old report": (server(heap_leak(kind="growth", fails=False)), "no leak, but heap grew to 65.5 kB"),
    "both": (
        server(kept_outputs(bytes=None), memory=memory()),
        "no leak, but output-array grew to 300 and memory grew by 478 MB",
    ),
    "a known leak": (server(KNOWN_LEAK), "passed, but OrtCustomOpDomain grew to 10 (3.1 kB)"),
    "a singleton and memory": (server(SINGLETON, memory=memory()), "passed, but memory grew by 478 MB"),
}


@pytest.mark.parametrize(("result", "expected"), SENTENCES.values(), ids=SENTENCES)
def test_what_grows_is_not_called_clean_and_still_passes(result, expected):
    report = Report([result])
    assert str(report).splitlines()[0] == expected
    assert report.to_dict()["verdict"] == "clean"


GREW = "memory grew from 170 MB to 648 MB"
HEADLINES = {
    "no leak": (server(memory=memory()), f"no leak, but {GREW}"),
    "only the peak": (
        server(memory=memory(0, 478, 10)),
        "no leak, but memory rose from 170 MB to a peak of 648 MB, then fell back to 180 MB",
    ),
    "a higher peak": (server(memory=memory(0, 600, 478)), f"no leak, but {GREW}, with a peak of 770 MB"),
    "a peak much like the end": (server(memory=memory(0, 500, 478)), f"no leak, but {GREW}"),
    "a leak": (server(domain_leak(), memory=memory(cause="leak")), f"{GREW}; the main cause is a leak"),
    "a leak beside it": (server(domain_leak(), memory=memory()), f"{GREW}; the leak is not the main cause"),
    "a leak that is kept": (
        server(domain_leak(resource="OrtValue"), memory=memory(cause="outputs-kept")),
        GREW,
    ),
    "a leak and no cause": (server(domain_leak(), memory=memory(cause="unknown")), GREW),
    "inconclusive": (server(memory=memory(), error="killed"), GREW),
    "flat": (server(memory=flat_memory()), "memory hardly grew, and ended at 171 MB"),
}


@pytest.mark.parametrize(("result", "expected"), HEADLINES.values(), ids=HEADLINES)
def test_the_headline_claims_only_what_is_known(result, expected):
    assert outcome.memory_headline(result.memory, result, Report([result])) == expected


def test_no_headline_denies_a_leak_that_another_process_has():
    innocent = server(memory=memory())
    assert (
        outcome.memory_headline(innocent.memory, innocent, Report([innocent, server(domain_leak())])) == GREW
    )


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0 B"), (12_440_000, "12.4 MB"), (999_900_000, "1 GB"), (1_254_000_000, "1.25 GB")],
)
def test_sizes_are_rounded(value, text):
    assert outcome.round_size(value) == text
