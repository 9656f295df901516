"""The history of a watched program: the series in its ledger's samples, and the ages of what is live."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortprobe.judge.evidence import Ages, Ids, Items, Key, Series, Snapshot, among
from ortprobe.judge.rising import WARM_UP
from ortprobe.ledger import layout
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.tables import SITE_MASK, Live, is_applications

_WRAP = 1 << 32
_TICK_MASK = (1 << layout.TICK_BITS) - 1


class History(NamedTuple):
    """`first_run` is the time at which a session was first run, or 0."""

    series: dict[Key, Series]
    ages: dict[Key, Ages]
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


def amounts_at(ledger: Ledger, calls: int) -> Snapshot:
    """What was live at the sample that was taken after so many calls."""
    times, _, indices, rows = _samples(ledger)
    rows = rows[times[indices] <= calls][::-1]
    sites, newest = np.unique(rows["site"], return_index=True)
    numbers, sizes = (rows[name][newest].astype(np.int64) for name in ("count", "bytes"))
    return Snapshot(sites.astype(np.int64), numbers, sizes)


def _live_items(ledger: Ledger) -> Iterator[tuple[Live, Ids, NDArray[np.bool_]]]:
    """Everything that was live when the work ended, in parts, with each item's model and `at_shutdown`."""
    tables = ledger.tables
    for live, records in tables.handle_records(with_shutdown=True):
        yield live, records["model"].astype(np.int64), records["state"] != layout.HANDLE_LIVE
    for parts in (tables.blocks("blocks"), tables.blocks("buffers"), tables.system()):
        for live in parts:
            yield live, np.zeros(len(live.keys), np.int64), np.zeros(len(live.keys), bool)


def _items(ledger: Ledger, sites: Ids, epochs: Ids, times: Ids) -> dict[int, Items]:
    """The items of these sites. Each is dated to the middle of its epoch, and epochs are evenly spaced."""
    clocks = np.append(
        ledger.log.state(int(ledger.header["any_call"]))["ticks"], ledger.header["threads"]["clock"]
    )
    clocks = clocks.astype(np.int64) & _TICK_MASK
    parts: dict[int, list[Items]] = defaultdict(list)
    for live, models, at_shutdown in _live_items(ledger):
        rows = np.flatnonzero(among(live.keys & SITE_MASK, sites))
        rows = rows[np.argsort(live.keys[rows] & SITE_MASK, kind="stable")]
        owners, starts = np.unique(live.keys[rows] & SITE_MASK, return_index=True)
        for site, own in zip(owners.tolist(), np.split(rows, starts[1:]), strict=False):
            ticks = live.ticks[own].astype(np.int64)
            threads = ticks >> layout.TICK_BITS
            ages = (clocks[threads] - ticks) & _TICK_MASK
            born = np.interp(live.epochs[own] + 0.5, epochs, times).astype(np.int64) + 1
            calls = np.maximum(clocks[threads], ages)
            parts[site].append(
                Items(born, threads, ages, calls, models[own], live.sizes[own], at_shutdown[own])
            )
    nothing = Items(*[np.zeros(0, np.int64)] * 6, np.zeros(0, bool))  # type: ignore[call-arg,arg-type]
    return {
        site: Items(*map(np.concatenate, zip(nothing, *parts[site], strict=True))) for site in sites.tolist()
    }


def read_history(ledger: Ledger, live: Snapshot) -> History:
    """The history of each group that changed more than once, and of heap that first came after warm-up.

    Such heap may be the latest step of a buffer. A series ends with `live`, unless the ledger is full.
    """
    times, epochs, indices, rows = _samples(ledger)
    header, last = ledger.header, int(times[-1])
    now = last + (int(ledger.log.state(int(header["any_call"]))["ticks"]) - last) % _WRAP + 1
    # The tracer counts by site. Where flags split a site, its series goes to the largest part.
    keys = {key & SITE_MASK: key for key in live.keys[np.argsort(live.numbers)].tolist()}
    order = np.argsort(rows["site"], kind="stable")
    indices, rows = indices[order], rows[order]
    sites, starts, lengths = np.unique(rows["site"].astype(np.int64), return_index=True, return_counts=True)
    wanted = (lengths > 1) | (ledger.traits(sites).is_heap & (times[indices[starts]] >= WARM_UP * now))
    dates = np.append(epochs, header["epoch"] + 1), np.append(times, now)
    items = _items(ledger, sites[wanted], *dates)
    history = History({}, {}, int(np.interp(header["first_run"] - 1, *dates)) if header["first_run"] else 0)
    for site, start, length in zip(
        *(column[wanted].tolist() for column in (sites, starts, lengths)), strict=True
    ):
        key, own = keys.get(site, site), slice(start, start + length)
        latest = indices[own].searchsorted(np.arange(len(times)), "right")
        numbers, sizes, lives = (
            np.append(0, rows[name][own].astype(np.int64))[latest]
            for name in ("count", "bytes", "longest_life")
        )
        series = Series(times, numbers, sizes)
        if not ledger.full:
            series = Series(*map(np.append, series, (now, *live.amount(key))))
        if ledger.log.identity(site).kind in (layout.SITE_FD, layout.SITE_MAPPING):
            series, items[site] = _of_files(ledger, key, series, items[site], live)
        lives = np.append(lives[: len(series.times) - 1], ledger.log.state(site)["longest_life"])
        history.series[key], history.ages[key] = series, Ages(items[site], lives)
    return history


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
