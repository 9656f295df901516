"""Verdicts on a program that knows nothing of iterations: the repetitions of each API call stand for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from ortprobe.analysis.causes import BLOCKS_OF_A_SESSION, PYTHON_SESSION, makes_session
from ortprobe.analysis.holdings import Holding, owner_of
from ortprobe.analysis.trend import trend
from ortprobe.model.report import Rate
from ortprobe.model.snapshot import Amount, Batch, Group, Site

Births = Sequence[tuple[int, int, int]]
"""Ascending ticks, with the number and bytes of the survivors made at each."""

# A loop that makes a few inputs and releases them together is no pile.
_PILE = 8
# A buffer that was regrown this often is more than a container finding its size.
_REGROWN = 4
_SAMPLES = 64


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


def _piled(batch: Batch | None, calls: int) -> bool:
    """Whether the batch had been building up from the start until the last call."""
    if not batch or batch.at < calls - calls // 4 or batch.amount.number < _PILE:
        return False
    quarters = [batch.births >> 16 * i & 0xFFFF for i in range(4)]
    return all(quarters[1:]) and batch.births.bit_count() >= min(_PILE, batch.at)


def _regrown(batch: Batch | None, calls: int, live: Births) -> bool:
    """Whether one buffer kept being replaced by a larger one, into the later half."""
    if not batch or batch.rises < _REGROWN:
        return False
    newest = live[-1][0] if live else batch.at * batch.births.bit_length() // 64
    return newest > 0.45 * calls


def _session_mapping(site: Site, detail: str | None) -> bool:
    function = site.call.outermost.function if site.call else ""
    owner = owner_of(site)
    made_with_session = makes_session(function) or function == "InferenceSession.initialize_session"
    return site.resource == "mapping" and bool(detail and owner and owner.runtime) and made_with_session


def _foreign(site: Site) -> bool:
    """A vendor handle that some other framework in the process keeps for itself."""
    owner = owner_of(site)
    outside = bool(site.call and not site.call.runtime and not site.call.outer)
    return outside and bool(owner and not (owner.owned or owner.program or owner.python))


def holding(
    group: Group, live: Amount, births: Births, exact_calls: int, detail: str | None, *, finished: bool
) -> Holding | None:
    """The verdict on one group. `finished`: the exit handlers have run, so what is live stays so."""
    site, batch, calls = group.site, group.batch, group.calls
    rate = _rate(births, calls, exact_calls)
    if site.call is None and not site.is_handle and detail and len(births) >= 3 and not rate:
        # The same file again and again, though not in step with the API calls.
        rate = Rate(live.number / max(exact_calls, 1), live.bytes / max(exact_calls, 1))
    # A ring that is never emptied holds only the newest.
    if rate and batch and batch.batches > 2 and births[0][0] > calls / 4 and not site.is_handle:
        rate = None
    certain = _session_mapping(site, detail) or (site.is_handle and not _foreign(site))
    if live.number and finished and (certain or rate) and site.resource != "arena":
        return Holding(site, "leak", live, rate, bool(rate), returned=group.returned, detail=detail)
    if rate and live.number >= _PILE:
        return Holding(site, "growth", live, rate, True, returned=group.returned, detail=detail)
    piled = _piled(batch, calls)
    if batch and (piled or _regrown(batch, calls, births)):
        amount = batch.amount if piled or not live.number else live
        gone = piled or not live.number
        rate = Rate(amount.number / exact_calls if piled else 0, amount.bytes / exact_calls)
        until = (batch.freed_by or "teardown") if gone else "exit" if finished else None
        return Holding(site, "growth", amount, rate, piled, until, gone, detail=detail)
    return Holding(site, None, live, detail=detail) if live.number and not site.is_handle else None


def spare_living_sessions(holdings: list[Holding]) -> list[Holding]:
    """Python may leave an InferenceSession undestroyed at exit, and then its mappings have outlived nothing.

    Such a session is no handle, but its graph is a great many blocks, where a destroyed one leaves a few.
    """
    blocks = sum(
        h.amount.number
        for h in holdings
        if h.outermost and h.outermost.function == PYTHON_SESSION and not (h.site.once or h.given_back)
    )
    if blocks < BLOCKS_OF_A_SESSION:
        return holdings
    return [
        replace(h, kind=None) if _session_mapping(h.site, h.detail) and not h.rate else h for h in holdings
    ]
