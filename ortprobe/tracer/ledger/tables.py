"""Turns the ledger's tables of live resources into snapshots."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortprobe.model.snapshot import REGION, Key, Snapshot
from ortprobe.tracer.ledger import layout
from ortprobe.tracer.ledger.sites import Log

# A key holds, from the bottom: a site, two of its handles' flags, and a path's number.
SITE_MASK = (1 << 24) - 1
RETURNED = 1 << 24
EXCUSED = 1 << 25
_PATH_SHIFT = 26

# Births are told in at most this many periods of a site's clock. A running process may get beyond the last.
_PERIODS = 256
_COLUMNS = 2 * _PERIODS

Records = Callable[[str], Iterator[NDArray[Any]]]


class _Live(NamedTuple):
    """Live resources, an element each."""

    keys: NDArray[np.int64]
    sizes: NDArray[np.int64]
    ticks: NDArray[np.uint32]


class Tables:
    """`records` gives the records of the table that it is asked for, in one or more parts."""

    def __init__(self, log: Log, records: Records) -> None:
        self._log = log
        self._records = records
        self._details: dict[Key, str] = {}

    def _blocks(self, epoch: int) -> Iterator[_Live]:
        for part in self._records("blocks"):
            part = part[part["epoch"] >= epoch] if epoch else part
            sites = (part["packed"] >> layout.BLOCK_SITE_SHIFT).astype(np.int64)
            yield _Live(sites, _low_bits(part["packed"], layout.BLOCK_SIZE_BITS), part["tick"])

    def _handles(self, epoch: int) -> Iterator[_Live]:
        for part in self._records("handles"):
            live = part["state"] == layout.HANDLE_LIVE
            # ORT may free a returned status off the table, which is seen only if its block is.
            unseen = part["flags"] & (layout.HANDLE_RETURNED | layout.HANDLE_BACKED) == layout.HANDLE_RETURNED
            part = part[live & ~unseen & (part["epoch"] >= epoch)]
            returned = np.where(part["flags"] & layout.HANDLE_RETURNED, RETURNED, 0)
            excused = np.where(part["flags"] & layout.HANDLE_EXCUSED, EXCUSED, 0)
            holds_address = part["packed"] >> layout.HANDLE_SIZE_BITS & layout.TRAIT_DEFERRED
            sizes = np.where(holds_address, 0, _low_bits(part["packed"], layout.HANDLE_SIZE_BITS))
            yield _Live(part["site"].astype(np.int64) | returned | excused, sizes, part["tick"])

    def _is_applications(self, site: int) -> bool:
        made = self._log.site(site)
        return not made.call and not any(module.owned for module, _ in made.native)

    def _system(self, epoch: int) -> Iterator[_Live]:
        for part in self._records("system"):
            part = part[part["epoch"] >= epoch]
            numbers: dict[bytes, int] = {}
            keys, paths = [], Counter[tuple[Key, bytes]]()
            for key, path in zip(part["site"].tolist(), part["path"].tolist(), strict=True):
                # The application opens all sorts of files from one place; only the same one again counts.
                if self._is_applications(key):
                    key |= numbers.setdefault(path, len(numbers) + 1) << _PATH_SHIFT
                keys.append(key)
                paths[key, path.partition(b"\0")[0]] += 1
            commonest_last = (entry for entry, _ in reversed(paths.most_common()))
            self._details.update({key: os.fsdecode(path) for key, path in commonest_last if path})
            is_library = ~part["key"] >> layout.SYSTEM_KIND_SHIFT == layout.SITE_LIBRARY
            sizes = np.where(is_library, 0, part["size"].astype(np.int64))
            yield _Live(np.array(keys, np.int64), sizes, part["tick"])

    def snapshot(self, epoch: int = 0, *, handles_only: bool = False) -> Snapshot:
        """What is live and was made in `epoch` or later."""
        handles = [_grouped(live) for live in self._handles(epoch)]
        blocks = [] if handles_only else [_binned(live) for live in self._blocks(epoch)]
        system = [] if handles_only else [_grouped(live) for live in self._system(epoch)]
        whole = _joined([*handles, *blocks, *system])
        details = {key: self._details[key] for part in system for key in part if key in self._details}
        heap = sum(int(part.sizes.sum()) for part in blocks)
        return dataclasses.replace(
            whole,
            details=details,
            handles=sum(int(part.numbers[part.keys & EXCUSED == 0].sum()) for part in handles),
            bytes=heap + sum(whole.amount(key).bytes for key in details),
        )

    def _of_sites(self, field: str, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._log.column(field, keys & SITE_MASK)

    def condensed(self, snapshot: Snapshot, apart: Collection[Key] = ()) -> Snapshot:
        """Adds up the heap groups that differ in nothing but their stack, under the largest one's key.

        Groups that are no finding by themselves need no more, and there are thousands of them.
        """
        keys, numbers, sizes = snapshot.keys, snapshot.numbers, snapshot.sizes
        kind, traits, call, owner = (self._of_sites(f, keys) for f in ("kind", "traits", "call", "owner"))
        once, several, regions = traits & layout.TRAIT_ONCE > 0, numbers > 1, sizes >= REGION * numbers
        likeness = call << 32 | owner << 8 | once << 2 | several << 1 | regions
        alone = (kind != layout.SITE_HEAP) | np.isin(keys, list(apart))
        _, rows = np.unique(np.where(alone, -keys, likeness), return_inverse=True)
        largest, ascending = np.zeros(len(keys), np.int64), np.argsort(sizes)
        largest[rows[ascending]] = keys[ascending]
        merged = _joined([Snapshot(largest[rows], numbers, sizes)])
        return dataclasses.replace(snapshot, keys=merged.keys, numbers=merged.numbers, sizes=merged.sizes)

    def _period(self, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many ticks of each group's clock make one period."""
        ticks = self._of_sites("ticks", self._of_sites("clock", keys))
        return np.asarray(np.maximum(-(-ticks // _PERIODS), 1), np.int64)

    def births(self) -> dict[Key, list[tuple[int, int, int]]]:
        """The ticks at which each group's live resources were made, ascending, with their number and bytes.

        The ticks of one period are merged. Groups from the first call alone are left out.
        """
        cells, recent = [], []
        for source in (self._handles, self._blocks, self._system):
            for live in source(0):
                columns = np.minimum(-(-live.ticks.astype(np.int64) // self._period(live.keys)), _COLUMNS - 1)
                cells.append(_grouped(live._replace(keys=live.keys * _COLUMNS + columns)))
                recent.append(np.unique(live.keys[live.ticks > 1]))
        whole, found = _joined(cells), dict[Key, list[tuple[int, int, int]]]()
        keys, columns = np.divmod(whole.keys, _COLUMNS)
        rows = np.stack([keys, columns * self._period(keys), whole.numbers, whole.sizes], axis=1)
        for key, tick, number, size in rows[np.isin(keys, np.concatenate([keys[:0], *recent]))].tolist():
            found.setdefault(key, []).append((tick, number, size))
        return found


def _low_bits(packed: NDArray[np.uint64], bits: int) -> NDArray[np.int64]:
    return packed.astype(np.int64) & (1 << bits) - 1


def _grouped(live: _Live) -> Snapshot:
    return _joined([Snapshot(live.keys, np.ones(len(live.keys), np.int64), live.sizes)])


def _binned(live: _Live) -> Snapshot:
    """The same without sorting, for keys that are bare sites. Sums below 2**53 are exact as floats."""
    numbers = np.bincount(live.keys)
    keys = np.flatnonzero(numbers != 0)
    return Snapshot(keys, numbers[keys], np.bincount(live.keys, live.sizes)[keys].astype(np.int64))


def _joined(parts: list[Snapshot]) -> Snapshot:
    """Adds up rows with the same key, in whatever order they come."""
    parts = [part for part in parts if len(part.keys)]
    if not parts:
        return Snapshot()
    keys = np.concatenate([part.keys for part in parts])
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    numbers = np.add.reduceat(np.concatenate([part.numbers for part in parts])[order], starts)
    sizes = np.add.reduceat(np.concatenate([part.sizes for part in parts])[order], starts)
    return Snapshot(keys[starts], numbers, sizes)
