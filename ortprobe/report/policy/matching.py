"""Matches present findings with earlier ones, one to one and the most alike first, in n log n time."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, product

from ortprobe.report.data import Finding
from ortprobe.report.policy.fingerprint import site, stable_function


@dataclass(eq=False)
class _Entry:
    """`below` and `above` are its unmatched neighbours in a row that is sorted by amount."""

    index: int
    finding: Finding
    present: bool
    names: tuple[str, ...]
    matched: bool = False
    below: _Entry | None = None
    above: _Entry | None = None

    @property
    def known(self) -> tuple[bool, ...]:
        return tuple(part is not None for part in site(self.finding))


def match(
    present: Sequence[Finding], earlier: Sequence[Finding], is_worse: Callable[[int, int], bool]
) -> dict[int, int]:
    """Indices in `present` to indices in `earlier`. `is_worse` takes one of each."""
    entries = [
        _Entry(index, finding, now, tuple(stable_function(frame) or "" for frame in finding.stack))
        for now, side in ((True, present), (False, earlier))
        for index, finding in enumerate(side)
    ]
    return dict(pair for group in _groups(entries) for pair in _neighbours(group, is_worse))


def _groups(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    """Entries that can be the same code: with the same stack, then with fewer and fewer callers in common."""
    yield from _split((entry for entry in entries if entry.finding.stack), lambda entry: entry.finding.stack)
    same_site = list(_by_site([entry for entry in entries if not entry.matched]))
    for depth in range(max(len(entry.names) for entry in entries), -1, -1):
        for group in same_site:
            deep = (entry for entry in group if len(entry.names) >= depth)
            yield from _split(deep, lambda entry: entry.names[:depth])  # noqa: B023


def _by_site(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    """What either build does not know of the innermost frame is not compared."""
    kinds: dict[tuple[bool, tuple[bool, ...]], list[_Entry]] = defaultdict(list)
    for entry in entries:
        kinds[entry.present, entry.known].append(entry)
    for now, then in product(product((True, False), repeat=2), repeat=2):
        both = [a and b for a, b in zip(now, then, strict=True)]
        group = kinds[True, now] + kinds[False, then]
        yield from _split(group, lambda entry: tuple(compress(site(entry.finding), both)))  # noqa: B023


def _split(entries: Iterable[_Entry], key: Callable[[_Entry], Hashable]) -> list[list[_Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        if not entry.matched:
            groups[key(entry)].append(entry)
    return [group for group in groups.values() if group[0].present and not group[-1].present]


def _neighbours(group: list[_Entry], is_worse: Callable[[int, int], bool]) -> Iterator[tuple[int, int]]:
    """In a sorted row the closest two are neighbours, so no others need comparing."""
    offers: list[tuple[tuple[int, ...], int, int, _Entry, _Entry]] = []

    def link(below: _Entry | None, above: _Entry | None) -> None:
        if below:
            below.above = above
        if above:
            above.below = below
        if below and above and below.present != above.present:
            now, then = (below, above) if below.present else (above, below)
            distance = (is_worse(now.index, then.index), *_distance(now.finding, then.finding))
            heapq.heappush(offers, (distance, now.index, then.index, below, above))

    row = sorted(group, key=lambda entry: _position(entry.finding))
    for neighbours in zip([None, *row], [*row, None], strict=True):
        link(*neighbours)
    while offers:
        _, now, then, below, above = heapq.heappop(offers)
        if not (below.matched or above.matched):
            below.matched = above.matched = True
            link(below.below, above.above)
            yield now, then


def _position(finding: Finding) -> tuple[float, float, list[int]]:
    amount = finding.per_iteration or finding
    return amount.bytes or 0, amount.count, [frame.line or frame.offset or 0 for frame in finding.stack]


def _distance(now: Finding, then: Finding) -> tuple[bool, int, int]:
    frames = list(zip(now.stack, then.stack, strict=False))
    return (
        now.per_iteration != then.per_iteration,
        -sum(a.line == b.line and (a.line is not None or a.offset == b.offset) for a, b in frames),
        abs((frames[0][0].line or 0) - (frames[0][1].line or 0)) if frames else 0,
    )
