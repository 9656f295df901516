"""The history of a watched program: the series in its ledger's samples, and the ages of what is live."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ortprobe.judge.evidence import Ages, Ids, Items, Key, Series, Snapshot, among, distinct
from ortprobe.judge.rising import WARM_UP
from ortprobe.ledger import layout
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.tables import SITE_MASK, Live, is_applications

_WRAP = 1 << 32
_TICK_MASK = (1 << layout.TICK_BITS) - 1
# So many groups' histories are kept once they have been made.
_MOST_KEPT = 512

_Value = TypeVar("_Value")


class History(NamedTuple):
    """`first_run` is the time at which a session was first run, or 0."""

    series: Mapping[Key, Series]
    ages: Mapping[Key, Ages]
    first_run: int


class _Samples(NamedTuple):
    """The samples' times and epochs; then all their rows, oldest first, each with the index of its time."""

    times: Ids
    epochs: Ids
    indices: Ids
    rows: NDArray[Any]


def _samples(ledger: Ledger) -> _Samples:
    parts = list(ledger.log.samples(int(ledger.header["last_sample"])))[::-1]
    parts.insert(0, (0, 0, np.zeros(0, layout.SAMPLE_ROW)))
    calls, epochs, rows = zip(*parts, strict=True)
    times, firsts, indices = np.unique(np.array(calls, np.int64), return_index=True, return_inverse=True)
    return _Samples(
        times, np.array(epochs)[firsts], np.repeat(indices, list(map(len, rows))), np.concatenate(rows)
    )


def _live_items(ledger: Ledger) -> Iterator[tuple[Live, Ids, NDArray[np.bool_]]]:
    """Everything that was live when the work ended, in parts, with each item's model and `at_shutdown`."""
    tables = ledger.tables
    for live, records in tables.handle_records(with_shutdown=True):
        yield live, records["model"].astype(np.int64), records["state"] != layout.HANDLE_LIVE
    for parts in (tables.blocks("blocks"), tables.blocks("buffers"), tables.system()):
        for live in parts:
            yield live, np.zeros(len(live.keys), np.int64), np.zeros(len(live.keys), bool)


def _released_at_shutdown(ledger: Ledger) -> Iterator[Ids]:
    """The sites of handles that only the shutdown released, in parts. No sample may have seen that."""
    for live, records in ledger.tables.handle_records(with_shutdown=True):
        yield live.keys[records["state"] != layout.HANDLE_LIVE] & SITE_MASK


def _items(ledger: Ledger, sites: Ids, epochs: Ids, times: Ids) -> tuple[Ids, Items]:
    """The items of these sites, in the order of their sites, with the site of each.

    Each is dated to the middle of its epoch, and epochs are evenly spaced.
    """
    clocks = np.append(
        ledger.log.state(int(ledger.header["any_call"]))["ticks"], ledger.header["threads"]["clock"]
    )
    clocks = clocks.astype(np.int64) & _TICK_MASK
    parts = []
    for live, models, at_shutdown in _live_items(ledger):
        own = among(live.keys & SITE_MASK, sites)
        ticks = live.ticks[own].astype(np.int64)
        threads = ticks >> layout.TICK_BITS
        ages = (clocks[threads] - ticks) & _TICK_MASK
        born = np.interp(live.epochs[own] + 0.5, epochs, times).astype(np.int64) + 1
        items = Items(
            born,
            threads,
            ages,
            np.maximum(clocks[threads], ages),
            models[own],
            live.sizes[own],
            at_shutdown[own],
        )
        parts.append((live.keys[own] & SITE_MASK, *items))
    owners, *columns = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(owners, kind="stable")
    return owners[order], Items(*(column[order] for column in columns))


class _OnDemand(Mapping[Key, _Value]):
    """Makes each value when it is asked for. All at once would take 7 kB for each of many thousand groups."""

    def __init__(self, keys: Collection[Key], make: Callable[[Key], _Value]) -> None:
        self._keys, self._make = keys, make

    def __getitem__(self, key: Key) -> _Value:
        return self._make(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def read_history(ledger: Ledger, live: Snapshot) -> History:
    """The history of each group that changed more than once, and of heap that first came after warm-up.

    Such heap may be the latest step of a buffer. A series ends with `live`, unless the ledger is full.
    """
    times, epochs, indices, rows = _samples(ledger)
    header, last, is_full = ledger.header, int(times[-1]), ledger.full
    now = last + (int(ledger.log.state(int(header["any_call"]))["ticks"]) - last) % _WRAP + 1
    order = np.argsort(rows["site"], kind="stable")
    indices, rows = indices[order], rows[order]
    sampled = rows["site"].astype(np.int64)
    sites, starts, lengths = np.unique(sampled, return_index=True, return_counts=True)
    sites = sites[(lengths > 1) | (ledger.traits(sites).is_heap & (times[indices[starts]] >= WARM_UP * now))]
    sites = distinct(sites, *_released_at_shutdown(ledger))
    dates = np.append(epochs, header["epoch"] + 1), np.append(times, now)
    owners, all_items = _items(ledger, sites, *dates)
    # The tracer counts by site. Where flags split a site, its series goes to the largest part.
    largest = {key & SITE_MASK: key for key in live.keys[np.argsort(live.numbers)].tolist()}
    site_of = {largest.get(site, site): site for site in sites.tolist()}

    @lru_cache(_MOST_KEPT)
    def history_of(key: Key) -> tuple[Series, Ages]:
        site = site_of[key]
        own, its_items = (slice(*column.searchsorted([site, site + 1])) for column in (sampled, owners))
        latest = indices[own].searchsorted(np.arange(len(times)), "right")
        numbers, sizes, lives = (
            np.append(0, rows[name][own].astype(np.int64))[latest]
            for name in ("count", "bytes", "longest_life")
        )
        series, items = Series(times, numbers, sizes), Items._make(column[its_items] for column in all_items)
        if not is_full:
            series = Series(*map(np.append, series, (now, *live.amount(key))))
        if ledger.log.identity(site).kind in (layout.SITE_FD, layout.SITE_MAPPING):
            series, items = _of_files(ledger, key, series, items, live)
        return series, Ages(
            items, np.append(lives[: len(series.times) - 1], ledger.log.state(site)["longest_life"])
        )

    return History(
        _OnDemand(site_of, lambda key: history_of(key)[0]),
        _OnDemand(site_of, lambda key: history_of(key)[1]),
        int(np.interp(header["first_run"] - 1, *dates)) if header["first_run"] else 0,
    )


def _of_files(ledger: Ledger, key: Key, series: Series, items: Items, live: Snapshot) -> tuple[Series, Items]:
    """The history of descriptors or mappings, as far as it says anything about a leak."""
    site = ledger.log.site(key)
    if is_applications(site) and key in live:
        # The samples count every file from that place, and `live` only the commonest.
        series = Series(series.times, *map(np.minimum, series[1:], live.amount(key)))
    refused_at = int(ledger.header["out_of_descriptors_at"])
    if site.resource == "fd" and refused_at:
        # What stops rising because the process has run out has not levelled off.
        end = series.times.searchsorted(refused_at, "right")
        if end < len(series.times) and series.numbers[end:].min() >= series.numbers[end - 1]:
            since = items.ages.min() if len(items.ages) else 0
            items = items._replace(ages=items.ages - since, thread_calls=items.thread_calls - since)
            return Series(*(values[:end] for values in series)), items
    return series, items
