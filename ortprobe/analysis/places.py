"""Finds the groups that rise. Those that one place in the code makes are judged together.

One place has several groups when it works on several sessions, or when the compiler has copied it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import takewhile

import numpy as np

from ortprobe.analysis.stacks import Stacks
from ortprobe.analysis.verdict import Observation, Shape, shape_of
from ortprobe.model.arrays import distinct
from ortprobe.model.snapshot import Key, Namer, Series


def _together(keys: list[Key], seen: Observation) -> Shape | None:
    parts = [seen.series[key] for key in keys]
    length = min(len(part.times) for part in parts)
    numbers, sizes = (np.sum([part[column][:length] for part in parts], axis=0) for column in (1, 2))
    series = Series(parts[0].times[:length], numbers, sizes)
    return shape_of(series, [seen.groups.group(key) for key in keys], seen)


def _rising(places: Iterable[list[Key]], seen: Observation) -> dict[Key, Shape]:
    return {key: shape for keys in places if (shape := _together(keys, seen)) for key in keys}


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
    return _rising(by_line.values(), seen)


def rising_memory(keys: list[Key], seen: Observation) -> dict[Key, Shape]:
    """A plug-in's cache is one, whichever calls fill it. But all callers share ORT's own code, so its
    groups are added up only where none of them rises alone."""
    # Most groups only come and go, and are ruled out without reading their stacks.
    keys = [key for key in keys if len(distinct(seen.series[key].numbers + seen.series[key].sizes)) > 2]
    sites = {key: seen.groups.group(key).site for key in keys}
    alone = _rising(([key] for key in keys if sites[key].by_runtime), seen)
    by_place: dict[Hashable, list[Key]] = defaultdict(list)
    for key, site in sites.items():
        own_code = tuple(takewhile(lambda frame: not frame[0].runtime, site.native))
        by_place[site.resource, site.native if site.by_runtime else own_code or key].append(key)
    unjudged = (same for same in by_place.values() if len(same) > 1 or not sites[same[0]].by_runtime)
    return alone | _rising((same for same in unjudged if alone.keys().isdisjoint(same)), seen)
