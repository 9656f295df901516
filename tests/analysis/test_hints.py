"""Memory inside ORT gets the hint that its evidence supports, and no other."""

import pytest

from ortprobe.analysis.causes import Cause
from ortprobe.analysis.hints import hint
from ortprobe.analysis.holdings import Holding
from ortprobe.model.report import Rate
from ortprobe.model.snapshot import Amount, Call, Module, Site

ORT = Module("/lib/libonnxruntime.so", runtime=True, owned=True)


def hint_for(block_size, **session):
    site = Site("heap", "new", "delete", Call("Run", origin=1, runtime=ORT, **session), ((ORT, 16),))
    amount, rate = Amount(80, 80 * block_size), Rate(1, block_size)
    return hint(Cause(Holding(site, "growth", amount, rate, steady=True, held_until="ReleaseSession")))


@pytest.mark.parametrize(
    ("session", "word"),
    [({"profiling": True}, "profiling"), ({}, "DisableMemPattern"), ({"mem_pattern": False}, "batch sizes")],
)
def test_small_blocks_are_explained_by_the_sessions_settings(session, word):
    assert word in hint_for(24, **session)


def test_large_blocks_are_not_passed_off_as_timings():
    assert hint_for(8192, mem_pattern=False) is None


@pytest.mark.parametrize(
    ("handles_leak", "lost", "words"),
    [
        (False, False, "report it upstream"),
        (True, True, "report it upstream"),
        (True, False, "handles first"),
    ],
)
def test_nobody_is_sent_upstream_for_what_a_leaked_handle_may_keep(handles_leak, lost, words):
    site = Site("heap", "new", "delete", Call("Run", origin=1, runtime=ORT), ((ORT, 16),))
    leak = Holding(site, "leak", Amount(10, 1000), Rate(1, 100), steady=True, lost=lost)
    assert words in hint(Cause(leak), handles_leak=handles_leak)
