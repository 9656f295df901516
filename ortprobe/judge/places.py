"""Finds the groups that rise. Those that one place in the code makes are judged together.

One place has several groups when it works on several sessions, or when the compiler has copied it. One
cache is filled from several places when its code has several callers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from functools import cache, cached_property, partial
from itertools import takewhile

import numpy as np

from ortprobe.judge import growth
from ortprobe.judge.arrays import distinct
from ortprobe.judge.snapshot import Key, Namer, Series
from ortprobe.judge.stacks import Stacks
from ortprobe.judge.verdict import Observation, Shape, shape_of


def _sum(keys: Collection[Key], seen: Observation) -> Series:
    parts = [seen.series[key] for key in keys]
    length = min(len(part.times) for part in parts)
    numbers, sizes = (np.sum([part[column][:length] for part in parts], axis=0) for column in (1, 2))
    return Series(parts[0].times[:length], numbers, sizes)


def _together(keys: list[Key], seen: Observation) -> Shape | None:
    return shape_of(_sum(keys, seen), [seen.groups.group(key) for key in keys], seen)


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
        """The place with the callers that lose what it gains, as when they all fill one cache."""
        own = _sum(keys, self._seen)
        threads = sum(self._seen.groups.group(key).threads for key in keys)
        for path in (path for key in keys for path in reversed(_paths(key, self._seen))):
            whole = self._by_path.get(path, frozenset()).union(keys)
            if len(whole) > len(keys) and growth.moves_within(own, self._sum(whole), in_flight=threads):
                return whole
        return None

    def _shape(self, keys: list[Key]) -> Shape | None:
        shape = _together(keys, self._seen)
        sharers = shape and self._sharers(keys)
        return _together(list(sharers), self._seen) if sharers else shape

    def rising(self, places: Iterable[list[Key]]) -> dict[Key, Shape]:
        return {key: shape for keys in places if (shape := self._shape(keys)) for key in keys}


def rising_handles(keys: list[Key], seen: Observation, namer: Namer) -> dict[Key, Shape]:
    by_function: dict[Hashable, list[Key]] = defaultdict(list)
    for key in keys:
        site = seen.groups.group(key).site
        by_function[site.resource, site.created_by].append(key)
    # Naming addresses takes time, and most programs have nothing to add up.
    several = [same for same in by_function.values() if len(same) > 1]
    sites = {
        key: seen.groups.group(key).site
        for same in several
        if any(seen.series[key].numbers.max() > 1 for key in same)
        for key in same
    }
    stacks = Stacks(sites.values(), namer)
    by_line: dict[Hashable, list[Key]] = defaultdict(list)
    for function, same in by_function.items():
        for key in same:
            by_line[(function, stacks.identity(sites[key])) if key in sites else key].append(key)
    return _Places(keys, seen).rising(by_line.values())


def _may_rise(keys: list[Key], seen: Observation) -> list[Key]:
    """Most of ORT's own groups only come and go, and are ruled out without reading their stacks.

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
    """A plug-in's cache is one, whichever calls fill it. But all callers share ORT's own code, so its
    groups are added up only where none of them rises alone."""
    keys = _may_rise(keys, seen)
    places = _Places(keys, seen)
    sites = {key: seen.groups.group(key).site for key in keys}
    alone = places.rising([key] for key in keys if sites[key].by_runtime)
    by_place: dict[Hashable, list[Key]] = defaultdict(list)
    for key, site in sites.items():
        own_code = tuple(takewhile(lambda frame: not frame[0].runtime, site.native))
        by_place[site.resource, site.native if site.by_runtime else own_code or key].append(key)
    unjudged = (same for same in by_place.values() if len(same) > 1 or not sites[same[0]].by_runtime)
    return alone | places.rising(same for same in unjudged if alone.keys().isdisjoint(same))
