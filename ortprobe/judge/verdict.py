"""The verdict on each group of resources: lost, rising, outstanding, or nothing. Every mode comes here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ortprobe.judge import growth
from ortprobe.judge.reachability import Loss, Reach
from ortprobe.judge.snapshot import Amount, Group, Groups, Key, Module, Series, Site, Snapshot
from ortprobe.report.data import Evidence

Kind = Literal["leak", "growth", "retained"]
Shape = Literal["more", "larger"]
"""How a group rises: in number, or as a buffer that is regrown."""


@dataclass(frozen=True)
class Observation:
    """What is known of one process, probe or window.

    `paths` are those of files that are no longer open.
    `watched`: the series count API calls, and were sampled with work in flight.
    Otherwise they count iterations.
    `closed`: every handle should have been released by now. `exited`: the exit handlers have run as well.
    `python_survived`: Python has exited without destroying a session, as it may.
    """

    groups: Groups
    live: Snapshot
    series: Mapping[Key, Series] = field(default_factory=dict)
    reach: Reach = field(default_factory=Reach)
    paths: Mapping[Key, str] = field(default_factory=dict)
    watched: bool = False
    closed: bool = False
    exited: bool = False
    python_survived: bool = False


@dataclass(frozen=True, eq=False)
class SiteVerdict:
    """`given_back`: this is the part of the group that piled up and has been freed since."""

    key: Key
    group: Group
    kind: Kind
    evidence: Evidence | None
    amount: Amount
    shape: Shape | None = None
    given_back: bool = False
    held_until: str | None = None

    @property
    def site(self) -> Site:
        return self.group.site

    @property
    def owner(self) -> Module | None:
        if self.group.returned:
            return next((call.runtime for call in self.site.chain if call.runtime), None)
        return self.site.owner


def _is_one_time_loss(site: Site, loss: Loss) -> bool:
    """ORT and vendors' libraries lose a few blocks as they start, which no user can mend."""
    owner = site.owner
    theirs = (
        not owner
        or owner.runtime
        or (not owner.program and (owner.vendor or (owner.owned and not owner.operators)))
    )
    return theirs and site.resource in ("heap", "arena") and not loss.repeated


def _lost(group: Group, live: Amount, loss: Loss, *, final: bool) -> Amount:
    """The scan proves that a group leaks, but stale pointers hide some of it. So the ledger counts."""
    same_fate = 2 * loss.held <= loss.live and (final or not group.frees)
    if same_fate or (final and group.site.is_handle):
        return live
    number = max(round(live.number * (1 - loss.held / loss.live)), 1)
    return Amount(number, live.bytes * number // live.number)


def _may_stay(site: Site, seen: Observation) -> bool:
    """Whether something that is still alive would have released it."""
    if call := site.outermost:
        return seen.python_survived and call.is_method
    return seen.python_survived and site.by_runtime


def _is_another_frameworks(site: Site) -> bool:
    """A vendor's handle that some other library in the process keeps for itself."""
    owner = site.owner
    outside = bool(site.call and not site.call.runtime and not site.call.outer)
    return outside and bool(owner and not (owner.owned or owner.program or owner.python))


def _peak(key: Key, shape: Shape, seen: Observation) -> Amount:
    """A buffer that is regrown is there twice for a moment, which the samples do not see."""
    series = seen.series[key]
    return (
        seen.groups.group(key).peak
        if shape == "more"
        else Amount(int(series.numbers.max()), int(series.sizes.max()))
    )


def judge(key: Key, shape: Shape | None, seen: Observation) -> Iterator[SiteVerdict]:
    """The verdict on what a group has given back late, and on what it still has."""
    group, live, loss = seen.groups.group(key), seen.live.amount(key), seen.reach.losses.get(key)
    site = group.site
    final = seen.closed and not _may_stay(site, seen) and not site.is_python_object
    found = SiteVerdict(key, group, "retained", None, live, shape)

    if shape and (not seen.closed or seen.exited) and 2 * sum(live) < sum(peak := _peak(key, shape, seen)):
        gone = Amount(max(peak.number - live.number, 1), max(peak.bytes - live.bytes, 0))
        until = group.freed_by or "teardown"
        # Python drops its objects as it goes. Only those that it had until it exited have piled up.
        dropped = site.is_python_object and not (
            seen.exited and 2 * seen.series[key].numbers[-2] >= peak.number
        )
        kind: Kind = "retained" if dropped else "growth"
        yield SiteVerdict(key, group, kind, None if dropped else "rising", gone, shape, True, until)
        found, shape = replace(found, shape=None), None
    if not live.number:
        return
    if loss and not site.is_python_object and not _is_one_time_loss(site, loss):
        yield replace(found, kind="leak", evidence="lost", amount=_lost(group, live, loss, final=final))
    elif shape:
        never_freed = final and (
            site.is_handle
            or (seen.exited and shape == "more" and site.resource != "arena" and not site.is_clients_own)
        )
        held = "exit" if seen.exited and not never_freed else None
        yield replace(found, kind="leak" if never_freed else "growth", evidence="rising", held_until=held)
    elif site.is_handle and not site.is_python_object:
        due = final and not (seen.watched and _is_another_frameworks(site))
        yield replace(found, kind="leak" if due else "retained", evidence="outstanding")
    else:
        yield found


# A thread has at most this many of one kind in flight: a request's inputs, or a small batch.
IN_FLIGHT = 7


def _only_its_session_frees(group: Group, seen: Observation) -> bool:
    """What runs add, and only the end of each of several sessions gives back, has no bound of its own."""
    in_runs = group.site.in_run and group.freed_by == "ReleaseSession"
    return bool(in_runs and group.freed_with and seen.groups.exact_calls(group.freed_with) > 1)


def shape_of(series: Series, groups: list[Group], seen: Observation) -> Shape | None:
    """Whether these groups, whose amounts `series` adds up, are rising."""
    series = growth.before_teardown(series)
    in_flight = IN_FLIGHT * max(group.threads for group in groups) if seen.watched else 0
    calls = sum({group.site.outermost: group.calls for group in groups}.values())
    bounded = not any(_only_its_session_frees(group, seen) for group in groups)
    if calls > in_flight and growth.more_and_more(series, in_flight=in_flight, bounded_by_falls=bounded):
        return "more"
    # A handle that is replaced by a larger one is no buffer, and nor is its memory.
    handles = [seen.groups.group(group.freed_with).site for group in groups if group.freed_with]
    replaced = groups[0].site.is_handle or any(not site.is_session for site in handles)
    return "larger" if not replaced and growth.larger_and_larger(series) else None
