"""Verdicts on a program that knows nothing of iterations: the repetitions of each API call stand for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from ortprobe.analysis.causes import PYTHON_SETUP, makes_session
from ortprobe.analysis.growth import trend
from ortprobe.analysis.holdings import Holding, owner_of
from ortprobe.model.report import Rate
from ortprobe.model.snapshot import Amount, Batch, Group, Key, Site

Births = Sequence[tuple[int, int, int]]
"""Ascending ticks, with the number and bytes of the survivors made at each."""

# A loop that makes a few inputs and releases them together is no pile, and each thread may be in such a loop.
PILE = 8
# A pile made in this many periods of the run is no chance of scheduling, however many threads there are.
_WIDEST = 48
# A buffer that was regrown this often is more than a container finding its size.
_REGROWN = 4
_SAMPLES = 64
# As many calls as a probe makes at most, to see a cache fill.
LONG_LIFE = 256


def _rate(births: Births, calls: int, exact_calls: int) -> Rate | None:
    """The rate per call, if survivors were being added all through the later half."""
    if len(births) < 3:
        return None
    samples = min(calls, _SAMPLES)
    added = [[0, 0] for _ in range(samples + 1)]
    for tick, number, size in births:
        cell = added[min(-(-tick * samples // max(calls, 1)), samples)]
        cell[0] += number
        cell[1] += size
    series = list(accumulate(map(tuple, added), lambda a, b: (a[0] + b[0], a[1] + b[1])))
    found = trend(series)
    if not found.rate or not found.steady:
        return None
    if calls <= _SAMPLES:
        return found.rate
    number, size = series[-1]
    rate = found.rate.count * samples / exact_calls
    # Samples hold unequal numbers of calls, so a rate that the totals bear out is taken from them.
    rate = number / exact_calls if abs(number / exact_calls - rate) < 0.1 * rate else rate
    rate = round(rate) if abs(rate - round(rate)) < 0.002 * rate else rate
    return Rate(rate, rate * size / number)


def is_runtimes_memory(site: Site) -> bool:
    owner = owner_of(site)
    return not site.is_handle and bool(owner and owner.runtime)


def _more_than_in_hand(group: Group, number: int, periods: int) -> bool:
    """Whether so many, made in so many periods of the run, are more than its threads have in hand.

    A thread that is held up still has what it made long ago, and so accounts for a period by itself.
    """
    threads = group.threads
    return min(number, group.calls) >= PILE * threads and periods >= min(PILE + threads - 1, _WIDEST)


def _latest_periods(batch: Batch) -> int:
    """In how many periods in a row, up to the last, some were made. The very last may be missing."""
    return 64 - (~(batch.births | 1 << 63) & (1 << 64) - 1).bit_length()


def _began_late(batch: Batch, threads: int) -> bool:
    """Whether most of the last many calls added to it. Unlike a queue, it let go of few before."""
    periods, number = _latest_periods(batch), batch.amount.number
    calls = periods * batch.at // 64
    long = periods >= PILE and calls >= max(LONG_LIFE, PILE * threads)
    return long and 2 * number >= calls and 8 * batch.number_before <= number


def _piled(batch: Batch, group: Group) -> bool:
    """Whether the batch had been building up until the last call."""
    if batch.at < group.calls - group.calls // 4:
        return False
    quarters = [batch.births >> 16 * i & 0xFFFF for i in range(4)]
    earlier, later = (batch.births & 0xFFFFFFFF).bit_count(), (batch.births >> 32).bit_count()
    # A queue or cache that turns over holds mostly new ones, beside a few that are rarely used or in hand.
    turns_over, periods = batch.number_before > batch.amount.number, earlier + later
    if turns_over and 3 * earlier < later:
        return False
    if turns_over and (latest := _latest_periods(batch)) <= 32:
        periods -= latest - 1
    # ORT's caches fill ever more slowly as inputs repeat.
    filling = is_runtimes_memory(group.site) and 2 * later < earlier
    all_along = all(quarters[1:]) and _more_than_in_hand(group, batch.amount.number, periods)
    return (all_along and not filling) or _began_late(batch, group.threads)


def _piled_by_one(group: Group) -> bool:
    batch = group.batch
    # In a cache that has turned over many times, a few old entries prove little.
    if not batch or batch.number_before > 4 * batch.amount.number:
        return False
    return _piled(replace(batch, births=batch.births_of_one), replace(group, threads=1))


def with_lone_piles(groups: Mapping[Key, Group]) -> dict[Key, Group]:
    """Where one thread's handles are a pile by themselves, what the others have in hand does not matter.

    The same goes for the memory of their call, of which the ledger does not say which thread made it.
    """
    piles = {key for key, group in groups.items() if _piled_by_one(group)}
    calls = {groups[key].site.call for key in piles}
    return {
        key: replace(g, threads=1) if key in piles or (g.site.call in calls and not g.site.is_handle) else g
        for key, g in groups.items()
    }


def _piled_in_each_session(batch: Batch, calls: int) -> bool:
    """Whether sessions that replace one another each add to it with every call of a long life."""
    life = calls // max(batch.batches, 1)
    to_the_end = batch.at == calls and batch.births >> 63 == 1
    return batch.freed_by == "ReleaseSession" and to_the_end and LONG_LIFE <= life <= batch.amount.number


def _regrown(batch: Batch | None, calls: int, live: Births) -> bool:
    """Whether one buffer kept being replaced by a larger one, into the later half."""
    if not batch or batch.rises < _REGROWN:
        return False
    newest = live[-1][0] if live else batch.at * batch.births.bit_length() // 64
    return newest > 0.45 * calls


def _session_mapping(site: Site, detail: str | None) -> bool:
    function = site.call.outermost.function if site.call else ""
    made_with_session = makes_session(function) or function == PYTHON_SETUP
    return site.resource == "mapping" and bool(detail) and is_runtimes_memory(site) and made_with_session


def _foreign(site: Site) -> bool:
    """A vendor handle that some other framework in the process keeps for itself."""
    owner = owner_of(site)
    outside = bool(site.call and not site.call.runtime and not site.call.outer)
    return outside and bool(owner and not (owner.owned or owner.program or owner.python))


def _live(
    group: Group, live: Amount, births: Births, exact_calls: int, detail: str | None, *, finished: bool
) -> Holding:
    site, batch, calls = group.site, group.batch, group.calls
    rate = _rate(births, calls, exact_calls)
    if site.call is None and not site.is_handle and len(births) >= 3 and (detail or rate):
        # Made outside any API call, so each making counts as an iteration.
        rate = Rate(1, live.bytes / live.number)
    # A ring that is never emptied holds only the newest.
    if rate and batch and batch.batches > 2 and births[0][0] > calls / 4 and not site.is_handle:
        rate = None
    found = Holding(
        site, None, live, returned=group.returned, excused=group.excused, detail=detail, calls=exact_calls
    )
    found = replace(
        found,
        often=bool(rate) and len(births) >= PILE,
        piled=bool(rate) and _more_than_in_hand(group, live.number, len(births)),
    )
    certain = _session_mapping(site, detail) or (site.is_handle and not _foreign(site))
    if finished and (certain or rate) and site.resource != "arena":
        return replace(found, kind="leak", rate=rate, steady=bool(rate))
    if found.piled:
        return replace(found, kind="growth", rate=rate, steady=True)
    if _regrown(batch, calls, births):
        return replace(
            found,
            kind="growth",
            rate=Rate(0, live.bytes / exact_calls),
            held_until="exit" if finished else None,
        )
    return found


def holdings(
    group: Group, live: Amount, births: Births, exact_calls: int, detail: str | None, *, finished: bool
) -> Iterator[Holding]:
    """The verdict on what one group still has, and on what it gave back late.

    `finished`: the exit handlers have run, so what is live stays so.
    """
    batch, held = group.batch, None
    if live.number:
        held = _live(group, live, births, exact_calls, detail, finished=finished)
        if held.kind or not group.site.is_handle:
            yield held
    if batch and not (held and held.rate):
        yield from _given_back(
            group, batch, exact_calls, regrown=not held and _regrown(batch, group.calls, births)
        )


def _given_back(group: Group, batch: Batch, calls: int, *, regrown: bool) -> Iterator[Holding]:
    def pile(over: float, *, slight: bool = False) -> Holding:
        rate = Rate(batch.amount.number / over, batch.amount.bytes / over)
        until = batch.freed_by or "teardown"
        found = Holding(group.site, "growth", batch.amount, rate, True, until, given_back=True)
        return replace(found, calls=calls, slight=slight)

    if _piled(batch, group):
        yield pile(calls)
    elif _piled_in_each_session(batch, group.calls):
        yield pile(calls / batch.batches)
    elif regrown:
        yield replace(pile(calls), rate=Rate(0, batch.amount.bytes / calls), steady=False)
    elif calls < PILE and batch.at == calls and batch.amount.number >= calls:
        yield pile(calls, slight=True)
