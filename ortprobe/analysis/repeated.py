"""Verdicts on a window, and on a step that was repeated under ortprobe's control."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from ortprobe.analysis.causes import fold
from ortprobe.analysis.growth import Series, Trend, trend
from ortprobe.analysis.holdings import Holding
from ortprobe.model.report import Rate
from ortprobe.model.snapshot import Amount, Group, Key, Recording, Site, Snapshot

Groups = Callable[[Key], Group]


def _plain(key: Key, snapshot: Snapshot, groups: Groups) -> Holding:
    """A handle that is there is a leak; memory is no finding until it is seen to grow."""
    group = groups(key)
    return Holding(
        group.site,
        "leak" if group.site.is_handle else None,
        snapshot.amount(key),
        returned=group.returned,
        excused=group.excused,
        detail=snapshot.details.get(key),
    )


def in_window(made: Snapshot, groups: Groups) -> list[Holding]:
    """One pass cannot tell leaked memory from a cache."""
    return [_plain(key, made, groups) for key in made]


def _growing(recording: Recording, groups: Groups) -> dict[Key, Holding]:
    """Each group that keeps growing, as it was after the last iteration."""
    growing = {}
    for key, series in recording.series.items():
        lost = key in recording.lost
        if (found := trend(series, lost=lost)).rate:
            rate = Rate(found.rate.count / recording.stride, (found.rate.bytes or 0) / recording.stride)
            plain = _plain(key, recording.last, groups)
            growing[key] = replace(plain, kind="growth", rate=rate, steady=found.steady, lost=lost)
    return growing


def while_running(recording: Recording, groups: Groups) -> list[Holding]:
    """What the iterations added, where the process goes on and nothing is known of its end."""
    growing, holdings = _growing(recording, groups), []
    for key in recording.last.changed_since(recording.first):
        before, after = recording.first.amount(key), recording.last.amount(key)
        number, size = after.number - before.number, after.bytes - before.bytes
        holding = growing.get(key) or _plain(key, recording.last, groups)
        if number > 0 or (size > 0 and not holding.site.is_handle):
            kind = "leak" if holding.site.is_handle else holding.kind
            holdings.append(replace(holding, kind=kind, amount=Amount(max(number, 1), max(size, 0))))
    return holdings


def after_exit(
    recording: Recording, left: Snapshot, left_from_run: Snapshot, kept: Snapshot, groups: Groups
) -> list[Holding]:
    """`left` has survived the exit handlers, and `left_from_run` is the part of it made after warm-up.
    `kept` is what only the exit handlers gave back."""
    growing = _growing(recording, groups)
    holdings = {key: _plain(key, left, groups) for key in left}
    piles = []
    for key, grown in growing.items():
        added = sum(recording.last.amount(key)) - sum(recording.first.amount(key))
        if key in left and 2 * sum(left_from_run.amount(key)) >= added and grown.site.resource != "arena":
            holdings[key] = replace(grown, kind="leak", amount=left.amount(key))
            continue
        batch = groups(key).batch
        until = (batch and batch.freed_by) or ("exit" if key in recording.torn_down else "teardown")
        piles.append(replace(grown, held_until=until, given_back=True))
    once = (_plain(key, kept, groups) for key in kept if key not in growing)
    return [*holdings.values(), *piles, *(replace(h, given_back=True) for h in once if not h.site.is_handle)]


def too_short(recording: Recording) -> bool:
    """Whether something grew in every iteration, and there were too few to judge it."""
    trends = (trend(series, lost=key in recording.lost) for key, series in recording.series.items())
    return any(len(found.rises) == recording.iterations and not found.sustained for found in trends)


def unsettled(series: Mapping[Key, Series], samples: int) -> dict[Key, Trend]:
    trends = {key: trend(values) for key, values in series.items()}
    return {key: found for key, found in trends.items() if not found.settled(samples)}


def doubtful(rising: Mapping[Key, Trend], now: Snapshot, lost: Collection[Key], groups: Groups) -> set[Key]:
    """The groups on which more iterations could change the verdict.

    Memory that grows evenly may be a cache that will fill, unless it is lost or a handle keeps it.
    """
    keys: dict[Site, Key] = {}
    holdings = []
    for key, found in rising.items():
        plain = _plain(key, now, groups)
        keys[plain.site] = key
        certain = plain.kind == "leak" or key in lost
        plain = replace(plain, rate=found.rate or Rate(0), steady=found.steady, lost=key in lost)
        holdings.append(replace(plain, kind="leak" if certain else "growth"))
    causes, _ = fold(holdings)
    # Beside a certain leak, a single step elsewhere is not worth waiting for.
    if any(cause.head.kind == "leak" and cause.head.steady for cause in causes):
        causes = [cause for cause in causes if len(rising[keys[cause.head.site]].rises) > 1]
    return {
        keys[holding.site]
        for cause in causes
        if not cause.head.steady
        or (cause.head.kind == "growth" and cause.head.site.resource in ("heap", "arena"))
        for holding in (cause.head, *cause.parts)
    }
