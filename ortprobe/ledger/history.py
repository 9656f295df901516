"""The series of a watched program, from the samples in its ledger."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortprobe.judge.growth import WARM_UP
from ortprobe.judge.snapshot import Key, Series, Snapshot
from ortprobe.ledger import layout
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.tables import SITE_MASK, is_applications

_WRAP = 1 << 32


def _rows(ledger: Ledger) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[Any]]:
    """The samples' times; then all their rows, oldest first, each with the index of its time."""
    parts = list(ledger.log.samples(int(ledger.header["last_sample"])))[::-1]
    parts.insert(0, (0, np.zeros(0, layout.SAMPLE_ROW)))
    times, indices = np.unique(np.array([calls for calls, _ in parts], np.int64), return_inverse=True)
    return (
        times,
        np.repeat(indices, [len(rows) for _, rows in parts]),
        np.concatenate([rows for _, rows in parts]),
    )


def amounts_at(ledger: Ledger, calls: int) -> Snapshot:
    """What was live at the sample that was taken after so many calls."""
    times, indices, rows = _rows(ledger)
    rows = rows[times[indices] <= calls][::-1]
    sites, newest = np.unique(rows["site"], return_index=True)
    numbers, sizes = (rows[name][newest].astype(np.int64) for name in ("count", "bytes"))
    return Snapshot(sites.astype(np.int64), numbers, sizes)


def read_series(ledger: Ledger, live: Snapshot) -> dict[Key, Series]:
    """A series for each group that changed more than once, and for heap that first came after warm-up.

    Such heap may be the latest step of a buffer. A series ends with `live`, unless the ledger is full.
    """
    times, indices, rows = _rows(ledger)
    last = int(times[-1])
    now = last + (ledger.ticks([int(ledger.header["any_call"])])[0] - last) % _WRAP + 1
    # The tracer counts by site. Where flags split a site, its series goes to the largest part.
    keys = {key & SITE_MASK: key for key in live.keys[np.argsort(live.numbers)].tolist()}
    order = np.argsort(rows["site"], kind="stable")
    indices, rows = indices[order], rows[order]
    sites, starts, lengths = np.unique(rows["site"], return_index=True, return_counts=True)
    is_heap = ledger.traits(sites.astype(np.int64)).is_heap
    wanted = (lengths > 1) | (is_heap & (times[indices[starts]] >= WARM_UP * now))
    found = {}
    for site, start, length in zip(
        *(column[wanted].tolist() for column in (sites, starts, lengths)), strict=True
    ):
        key, own = keys.get(site, site), slice(start, start + length)
        latest = indices[own].searchsorted(np.arange(len(times)), "right")
        numbers, sizes = (
            np.append(0, rows[name][own].astype(np.int64))[latest] for name in ("count", "bytes")
        )
        series = Series(times, numbers, sizes)
        if not ledger.full:
            series = Series(*map(np.append, series, (now, *live.amount(key))))
        if ledger.log.identity(site).kind in (layout.SITE_FD, layout.SITE_MAPPING):
            series = _of_files(ledger, key, series, live)
        found[key] = series
    return found


def _of_files(ledger: Ledger, key: Key, series: Series, live: Snapshot) -> Series:
    site = ledger.log.site(key)
    if is_applications(site) and key in live:
        # The samples count every file from that place, and `live` only the commonest.
        series = Series(series.times, *map(np.minimum, series[1:], live.amount(key)))
    refused_at = int(ledger.header["out_of_descriptors_at"])
    if site.resource == "fd" and refused_at:
        # What stops rising because the process has run out has not levelled off.
        end = series.times.searchsorted(refused_at, "right")
        if end < len(series.times) and series.numbers[end:].min() >= series.numbers[end - 1]:
            return Series(*(values[:end] for values in series))
    return series
