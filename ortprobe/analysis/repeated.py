"""Verdicts on a window, and on a step that was repeated under ortprobe's control."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from ortprobe.analysis.causes import fold
from ortprobe.analysis.holdings import Holding
from ortprobe.analysis.trend import Series, Trend, trend
from ortprobe.model.report import Rate
from ortprobe.model.snapshot import Amount, Group, Key, Recording, Snapshot

Groups = Callable[[Key], Group]


def _holding(key: Key, group: Group, snapshot: Snapshot) -> Holding:
    kind = "leak" if group.site.is_handle else None
    detail = snapshot.details.get(key)
    return Holding(group.site, kind, snapshot.amount(key), returned=group.returned, detail=detail)  # type: ignore[arg-type]


def in_window(made: Snapshot, groups: Groups) -> list[Holding]:
    """Handles are leaks. One pass cannot tell leaked memory from a cache."""
    return [_holding(key, groups(key), made) for key in made]


def _trends(recording: Recording) -> dict[Key, tuple[Rate, bool]]:
    """The rate of each group that keeps growing, and whether it is steady."""
    trends = {key: trend(series, lost=key in recording.lost) for key, series in recording.series.items()}
    stride = recording.stride
    return {
        key: (Rate(found.rate.count / stride, (found.rate.bytes or 0) / stride), found.steady)
        for key, found in trends.items()
        if found.rate
    }


def while_running(recording: Recording, groups: Groups) -> list[Holding]:
    """What the iterations added, where the process goes on and nothing is known of its end."""
    rising, holdings = _trends(recording), []
    for key in recording.last.changed_since(recording.first):
        before, after = recording.first.amount(key), recording.last.amount(key)
        added = Amount(max(after.number - before.number, 0), max(after.bytes - before.bytes, 0))
        if not any(added):
            continue
        group, (rate, steady) = groups(key), rising.get(key, (None, False))
        if group.site.is_handle and not added.number:
            continue
        amount = Amount(max(added.number, 1), added.bytes)
        detail = recording.last.details.get(key)
        if group.site.is_handle:
            holdings.append(Holding(group.site, "leak", amount, rate, steady, returned=group.returned))
        else:
            holdings.append(
                Holding(group.site, "growth" if rate else None, amount, rate, steady, detail=detail)
            )
    return holdings


def after_exit(
    recording: Recording, left: Snapshot, left_from_run: Snapshot, kept: Snapshot, groups: Groups
) -> list[Holding]:
    """`left` has survived the exit handlers, and `left_from_run` is the part of it made after warm-up.
    `kept` is what only the exit handlers gave back."""
    rising, holdings = _trends(recording), []
    for key in sorted({*left, *rising, *kept}):
        group, (rate, steady) = groups(key), rising.get(key, (None, False))
        site, detail = group.site, left.details.get(key) or recording.last.details.get(key)
        grown = sum(recording.last.amount(key)) - sum(recording.first.amount(key))
        stays = key in left and (site.is_handle or 2 * sum(left_from_run.amount(key)) >= grown)
        if stays and (site.is_handle or (rate and site.resource != "arena")):
            holding = Holding(
                site, "leak", left.amount(key), rate, steady, None, False, group.returned, detail
            )
        elif rate:
            freed_by = group.batch.freed_by if group.batch else None
            until = freed_by or ("exit" if key in recording.torn_down else "teardown")
            piled = recording.last.amount(key)
            holding = Holding(site, "growth", piled, rate, steady, until, not stays, group.returned, detail)
        elif site.is_handle:
            continue
        else:
            amount = (left if key in left else kept).amount(key)
            holding = Holding(site, None, amount, given_back=key not in left, detail=detail)
        holdings.append(holding)
    return holdings


def unsettled(series: Mapping[Key, Series], samples: int) -> dict[Key, Trend]:
    trends = {key: trend(values) for key, values in series.items()}
    return {key: found for key, found in trends.items() if not found.settled(samples)}


def doubtful(rising: Mapping[Key, Trend], now: Snapshot, lost: Collection[Key], groups: Groups) -> set[Key]:
    """The groups on which more iterations could change the verdict.

    Memory that grows evenly may be a cache that will fill, unless it is lost or a handle keeps it.
    """
    keys: dict[Holding, Key] = {}
    for key, found in rising.items():
        site = groups(key).site
        kind = "leak" if site.is_handle or key in lost else "growth"
        keys[Holding(site, kind, now.amount(key), found.rate or Rate(0), found.steady)] = key  # type: ignore[arg-type]
    causes, _ = fold(keys)
    # Beside a certain leak, a single step elsewhere is not worth waiting for.
    if any(cause.head.kind == "leak" and cause.head.steady for cause in causes):
        causes = [cause for cause in causes if len(rising[keys[cause.head]].rises) > 1]
    return {
        keys[holding]
        for cause in causes
        if not cause.head.steady
        or (cause.head.kind == "growth" and cause.head.site.resource in ("heap", "arena"))
        for holding in (cause.head, *cause.parts)
    }
