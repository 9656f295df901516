"""Finds the groups that rise. Those that one place in the code makes are judged together.

One place has several groups when it works on several sessions, or when the compiler has copied it. One
cache is filled from several places when its code has several callers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from functools import cache, cached_property, partial, reduce
from itertools import takewhile

import numpy as np

from ortprobe.judge import rising
from ortprobe.judge.evidence import Ages, Group, Items, Key, Series, distinct
from ortprobe.judge.rising import Shape
from ortprobe.judge.verdict import Observation


def _added(one: Series, other: Series) -> Series:
    length = min(len(one.times), len(other.times))
    return Series(one.times[:length], *(one[column][:length] + other[column][:length] for column in (1, 2)))


def _sum(keys: Collection[Key], seen: Observation) -> Series:
    return reduce(_added, (seen.series[key] for key in keys))


def _ages(keys: Collection[Key], length: int, seen: Observation) -> Ages:
    """The ages of several groups as those of one, for a series of this length."""
    parts, lives = [], np.zeros(length, np.int64)
    for ages in (seen.ages[key] for key in keys):
        parts.append(ages.items)
        lives = np.maximum(lives, ages.lives[:length])
    return Ages(Items(*map(np.concatenate, zip(*parts, strict=True))), lives)


def _goes_only_with_sessions(group: Group, seen: Observation) -> bool:
    """Whether this memory is allocated in Run and freed only by ReleaseSession, of several sessions."""
    in_runs = group.site.in_run and group.freed_by == "ReleaseSession"
    return bool(in_runs and group.freed_with and seen.groups.exact_calls(group.freed_with) > 1)


def _together(keys: list[Key], seen: Observation) -> Shape | None:
    """How these groups rise, taken as one."""
    groups, series = [seen.groups.group(key) for key in keys], _sum(keys, seen)
    before, is_handle = rising.before_teardown(series), groups[0].site.is_handle
    counted = before
    if any(_goes_only_with_sessions(group, seen) for group in groups):
        # Its earlier drops were those of other sessions, and do not show a bound.
        counted = before._replace(numbers=rising.floor(before.numbers))
    if seen.mode == "watch":
        ages, threads = _ages(keys, len(series.times), seen), max(group.threads for group in groups)
        whole = series._replace(numbers=np.append(counted.numbers, series.numbers[len(counted.numbers) :]))
        workers = {"threads": threads, "fibers": max(group.fibers for group in groups)}
        if shape := rising.piles_up(whole, ages, start=seen.first_run, is_handle=is_handle, **workers):
            return shape
    elif rising.level_climbs(counted.times, counted.numbers):
        return "more"
    # A handle that is replaced by a larger one is no buffer, and nor is its memory.
    handles = [seen.groups.group(group.freed_with).site for group in groups if group.freed_with]
    replaced = is_handle or any(not site.is_session for site in handles)
    return "larger" if not replaced and rising.larger_and_larger(before) else None


def _paths(key: Key, seen: Observation) -> list[tuple[Hashable, ...]]:
    """The resource with its innermost frame, then with the two innermost, and so on outwards."""
    site = seen.groups.group(key).site
    frames = (*site.native, *(frame for call in site.chain for frame in (*call.native, *call.python)))
    return [(site.resource, *frames[:depth]) for depth in range(1, len(frames) + 1)]


class _Places:
    """Judges places, each a list of some of `keys`."""

    def __init__(self, keys: list[Key], seen: Observation) -> None:
        self._keys, self._seen = keys, seen
        self._sum = cache(partial(_sum, seen=seen))

    @cached_property
    def _by_path(self) -> dict[Hashable, frozenset[Key]]:
        found = defaultdict(list)
        for key in self._keys:
            for path in _paths(key, self._seen):
                found[path].append(key)
        return {path: frozenset(keys) for path, keys in found.items() if len(keys) > 1}

    def _sharers(self, keys: list[Key]) -> frozenset[Key] | None:
        """These groups and the other callers of their code, if those lose what these gain."""
        own = _sum(keys, self._seen)
        threads = sum(self._seen.groups.group(key).threads for key in keys)
        for path in (path for key in keys for path in reversed(_paths(key, self._seen))):
            whole = self._by_path.get(path, frozenset()).union(keys)
            if len(whole) > len(keys) and rising.moves_within(own, self._sum(whole), in_flight=threads):
                return whole
        return None

    def _shape(self, keys: list[Key]) -> Shape | None:
        shape = _together(keys, self._seen)
        sharers = shape and self._sharers(keys)
        return _together(list(sharers), self._seen) if sharers else shape

    def shapes(self, places: Iterable[list[Key]]) -> dict[Key, Shape]:
        return {key: shape for keys in places if (shape := self._shape(keys)) for key in keys}


def lines(keys: list[Key], seen: Observation) -> list[list[Key]]:
    """Groups of handles, gathered by the line of source that makes them."""
    by_function: dict[Hashable, list[Key]] = defaultdict(list)
    for key in keys:
        site = seen.groups.group(key).site
        by_function[site.resource, site.created_by].append(key)
    # Naming addresses takes time, and most programs have nothing to add up.
    several = [same for same in by_function.values() if len(same) > 1]
    sites = {
        key: seen.groups.group(key).site
        for same in several
        if any(
            key in seen.finalized or (key in seen.series and seen.series[key].numbers.max() > 1)
            for key in same
        )
        for key in same
    }
    seen.stacks.prepare(sites.values())
    by_line: dict[Hashable, list[Key]] = defaultdict(list)
    for function, same in by_function.items():
        for key in same:
            by_line[(function, seen.stacks.source_place(sites[key])) if key in sites else key].append(key)
    return list(by_line.values())


def rising_handles(by_line: list[list[Key]], seen: Observation) -> dict[Key, Shape]:
    """The groups of handles that rise. A line's are added up, and rise together."""
    moving = [[key for key in line if key in seen.series] for line in by_line]
    shapes = _Places([key for line in moving for key in line], seen).shapes(filter(None, moving))
    pairs = zip(by_line, moving, strict=True)
    return {key: shapes[part[0]] for line, part in pairs if part and part[0] in shapes for key in line}


def _may_rise(keys: list[Key], seen: Observation) -> list[Key]:
    """Leaves out those of ORT's own groups that only come and go, without reading their stacks.

    Any other is kept: it may be one step of a buffer that several callers regrow.
    """
    owners = seen.groups.traits(np.array(keys, np.int64)).owners.tolist()
    examples = dict(zip(owners, keys, strict=True))
    orts = {owner for owner, key in examples.items() if seen.groups.group(key).site.by_runtime}
    return [
        key
        for key, owner in zip(keys, owners, strict=True)
        if owner not in orts or len(distinct(seen.series[key].numbers + seen.series[key].sizes)) > 2
    ]


def rising_memory(keys: list[Key], seen: Observation) -> dict[Key, Shape]:
    """The groups of memory that rise.

    A plug-in's cache is one, whichever calls fill it. But all callers share ORT's own code, so its groups are
    added up only where none of them rises alone.
    """
    keys = _may_rise(keys, seen)
    places = _Places(keys, seen)
    sites = {key: seen.groups.group(key).site for key in keys}
    alone = places.shapes([key] for key in keys if sites[key].by_runtime)
    by_place: dict[Hashable, list[Key]] = defaultdict(list)
    for key, site in sites.items():
        own_code = tuple(takewhile(lambda frame: not frame[0].runtime, site.native))
        by_place[site.resource, site.native if site.by_runtime else own_code or key].append(key)
    unjudged = (same for same in by_place.values() if len(same) > 1 or not sites[same[0]].by_runtime)
    return alone | places.shapes(same for same in unjudged if alone.keys().isdisjoint(same))
