"""The verdict under `watch`, on synthetic births and late batches."""

import pytest

from ortprobe.analysis.causes import fold
from ortprobe.analysis.piles import superseded
from ortprobe.analysis.rss_notes import application_notes
from ortprobe.analysis.watched import holdings, with_lone_piles
from ortprobe.model.report import Rate
from ortprobe.model.snapshot import Amount, Batch, Call, Group, Module, Site

ORT = Module("/lib/libonnxruntime.so", runtime=True, owned=True)
RUN = Call("Run", origin=1, runtime=ORT)
HEAP = Site("heap", "malloc", "free", RUN, ((ORT, 16),))
VALUE = Site("OrtValue", "Run", "ReleaseValue", RUN)
EVERY_PART = 2**64 - 1


def judge(ticks, calls, *, site=HEAP, batch=None, finished=True):
    births = [(tick, 1, 100) for tick in ticks]
    live = Amount(len(births), 100 * len(births))
    group = Group(site, calls=calls, batch=batch)
    return next(holdings(group, live, births, calls, None, finished=finished), None)


@pytest.mark.parametrize("calls", [4, 10, 64, 100, 250])
def test_survivors_from_every_call_are_a_leak_at_the_exact_rate(calls):
    found = judge(range(1, calls + 1), calls)
    assert (found.kind, found.rate) == ("leak", Rate(1, 100))


def test_a_cache_filled_in_the_first_half_is_no_finding():
    assert judge(range(1, 51), 200).kind is None


def test_a_ring_that_is_never_emptied_is_no_leak():
    recycled = Batch(Amount(1, 100), at=200, births=1 << 40, freed_by="Run", batches=130)
    assert judge(range(131, 201), 200, batch=recycled).kind is None


def test_nothing_is_a_leak_before_the_exit_handlers():
    assert judge(range(1, 101), 100, site=VALUE, finished=False).kind == "growth"
    assert judge([1], 100, site=VALUE, finished=False) is None
    assert judge([1], 100, site=VALUE).kind == "leak"


def test_a_pile_given_back_at_the_end_is_growth():
    found = judge([], 100, batch=Batch(Amount(100, 800), 100, EVERY_PART, "ReleaseSession"))
    assert (found.kind, found.held_until, found.rate) == ("growth", "ReleaseSession", Rate(1, 8))


def test_a_queue_drained_at_the_end_is_not():
    assert judge([], 100, batch=Batch(Amount(20, 160), 100, EVERY_PART << 51 & EVERY_PART, "exit")) is None


def test_a_queue_and_what_held_up_threads_have_in_hand_do_not_add_up_to_a_pile():
    queue, in_hand = EVERY_PART << 52 & EVERY_PART, sum(1 << period for period in range(2, 50, 5))
    batch = Batch(
        Amount(200, 0), 1000, queue | in_hand, "ReleaseValue", births_of_one=queue, number_before=800
    )
    (group,) = with_lone_piles({1: Group(VALUE, calls=1000, batch=batch, threads=10)}).values()
    assert list(holdings(group, Amount(0, 0), [], 1000, None, finished=True)) == []


@pytest.mark.parametrize(("turned_over", "kinds"), [(0, ["growth"]), (2000, [])])
def test_the_few_old_entries_of_a_cache_that_turns_over_are_no_pile(turned_over, kinds):
    births = sum(1 << period for period in (20, 28, 36, 44, 50, 54, 58, 60, 62, 63))
    batch = Batch(Amount(30, 0), 2000, births, "ReleaseValue", number_before=turned_over)
    found = holdings(Group(VALUE, calls=2000, batch=batch), Amount(0, 0), [], 2000, None, finished=True)
    assert [holding.kind for holding in found] == kinds


@pytest.mark.parametrize(("gone_before", "kind"), [(0, "growth"), (500, None)])
def test_a_late_pile_is_told_from_a_batch_that_was_emptied_before(gone_before, kind):
    batch = Batch(Amount(1000, 0), 4000, EVERY_PART << 48 & EVERY_PART, "exit", number_before=gone_before)
    found = judge([], 4000, site=VALUE, batch=batch)
    assert (found and found.kind) == kind


@pytest.mark.parametrize(("turned_over", "threads"), [(0, 1), (200, 8)])
def test_one_threads_old_entries_prove_nothing_in_a_cache_that_turned_over_many_times(turned_over, threads):
    births = sum(1 << period for period in range(3, 64, 6))
    batch = Batch(Amount(30, 0), 2000, births, "exit", births_of_one=births, number_before=turned_over)
    (group,) = with_lone_piles({1: Group(VALUE, calls=2000, batch=batch, threads=8)}).values()
    assert group.threads == threads


@pytest.mark.parametrize(("active_at", "replaced"), [(1000, True), (9500, False)])
def test_a_session_that_stays_in_use_is_not_superseded_by_a_busier_one(active_at, replaced):
    others = Site("OrtValue", "Run", "ReleaseValue", Call("Run", origin=RUN.origin, subject=2))
    cycling = Batch(Amount(50, 0), 2700, 0, "ReleaseValue", number_before=2000)
    groups = (
        Group(VALUE, calls=300, active_at=active_at),
        Group(others, calls=2700, batch=cycling, active_at=10_000),
    )
    assert superseded(groups) == ({RUN} if replaced else set())


@pytest.mark.parametrize(("session", "resources"), [(7, ["OrtValue"]), (8, ["OrtValue", "heap"])])
def test_leaked_bound_outputs_take_in_the_memory_of_their_own_session_alone(session, resources):
    fetch = Call("GetBoundOutputValues", origin=2, runtime=ORT, bound_to=frozenset({7}))
    run = Call("RunWithBinding", origin=3, runtime=ORT, subject=session)
    sites = (
        Site("OrtValue", fetch.function, "ReleaseValue", fetch),
        Site("heap", "malloc", "free", run, HEAP.native),
    )
    causes, _ = fold(judge(range(1, 101), 100, site=site) for site in sites)
    assert [cause.head.site.resource for cause in causes] == resources


def test_the_applications_heap_gets_a_note_only_if_it_grows_with_the_calls():
    def samples(own):
        return [(2**i, 10**7 + own(2**i) + 500 * 2**i, 500 * 2**i, 0) for i in range(12)]

    assert "application's own" in application_notes(samples(lambda calls: 1000 * calls))[0]
    assert application_notes(samples(lambda calls: 600 * calls)) == [], "the padding of ORT's 500 B a call"
    assert application_notes(samples(lambda calls: 10**7 * (calls > 1500))) == []
