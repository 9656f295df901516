"""Turns the ledger's tables of live resources into snapshots."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortprobe.judge.evidence import Key, Site, Snapshot, distinct
from ortprobe.ledger import layout
from ortprobe.ledger.sites import Log

# A key is a site, below two of its handles' flags.
SITE_MASK = (1 << 24) - 1
RETURNED = 1 << 24
EXCUSED = 1 << 25

TABLES = {
    "blocks": layout.BLOCK_RECORD,
    "handles": layout.HANDLE_RECORD,
    "buffers": layout.BLOCK_RECORD,
    "system": layout.SYSTEM_RECORD,
    "sessions": layout.SESSION_RECORD,
    "application": layout.BLOCK_RECORD,
}

Records = Callable[[str], Iterator[NDArray[Any]]]


class Live(NamedTuple):
    """Live resources, an element each. Addresses are `inverted`, as in the ledger.

    One that was sampled stands for 2 to the power of its level.
    """

    keys: NDArray[np.int64]
    sizes: NDArray[np.int64]
    ticks: NDArray[np.uint32]
    inverted: NDArray[np.uint64]
    epochs: NDArray[np.uint32]
    levels: NDArray[np.uint8]


class Tables:
    """Reads the tables. `records` gives a table's records, in one or more parts."""

    def __init__(self, log: Log, records: Records) -> None:
        self._log = log
        self._records = records
        self._details: dict[Key, str] = {}

    def blocks(self, table: str, epoch: int = 0) -> Iterator[Live]:
        """The live blocks of a table: the heap's "blocks", the arenas' "buffers", or the "application"."""
        for part in self._records(table):
            part = part[part["epoch"] >= epoch] if epoch else part
            sites = (part["packed"] >> layout.BLOCK_SITE_SHIFT).astype(np.int64)
            sizes = part["packed"].astype(np.int64) & layout.BLOCK_LARGEST
            levels = np.where(part["packed"] & layout.BLOCK_IS_SAMPLED, sizes >> layout.BLOCK_LEVEL_SHIFT, 0)
            sizes -= levels << layout.BLOCK_LEVEL_SHIFT
            yield _live(part, sites, sizes)._replace(levels=levels.astype(np.uint8))

    def handle_records(
        self, epoch: int = 0, *, with_shutdown: bool = False
    ) -> Iterator[tuple[Live, NDArray[Any]]]:
        """The live handles with their records. `with_shutdown` adds those that the shutdown released."""
        for part in self._records("handles"):
            live = (part["state"] == layout.HANDLE_LIVE) | ((part["at_shutdown"] != 0) & with_shutdown)
            # ORT may free a returned status off the table, which is seen only if its block is.
            unseen = part["flags"] & (layout.HANDLE_RETURNED | layout.HANDLE_BACKED) == layout.HANDLE_RETURNED
            part = part[live & ~unseen & (part["epoch"] >= epoch)]
            returned = np.where(part["flags"] & layout.HANDLE_RETURNED, RETURNED, 0)
            excused = np.where(part["flags"] & layout.HANDLE_EXCUSED, EXCUSED, 0)
            sizes = np.where(part["traits"] & layout.TRAIT_DEFERRED, 0, part["size"].astype(np.int64))
            keys = part["site"].astype(np.int64) | returned | excused
            yield _live(part, keys, sizes), part

    def handles(self, epoch: int = 0) -> Iterator[Live]:
        return (live for live, _ in self.handle_records(epoch))

    def ranges(self, kind: int) -> Iterator[Live]:
        """The mappings, the regions of arenas, or the threads. A thread's starts at its `pthread_t`."""
        return (live for live, _ in self.range_records(kind))

    def range_records(self, kind: int) -> Iterator[tuple[Live, NDArray[Any]]]:
        for part in self._records("system"):
            part = part[_kinds(part) == kind]
            inverted = part["key"] | np.uint64(0xFF << layout.SYSTEM_KIND_SHIFT)
            yield _live(part, part["site"], part["size"])._replace(inverted=inverted), part

    def system(self, epoch: int = 0) -> Iterator[Live]:
        """The mappings, descriptors, threads and libraries."""
        for part in self._records("system"):
            part = part[(part["epoch"] >= epoch) & (_kinds(part) != layout.SITE_ARENA)]
            paths = [path.partition(b"\0")[0] for path in part["path"].tolist()]
            offsets = np.where(_kinds(part) == layout.SITE_MAPPING, part["extra"], 0).tolist()
            named = list(zip(part["site"].tolist(), zip(paths, offsets, strict=True), strict=True))
            commonest = dict(entry for entry, _ in reversed(Counter(named).most_common()))
            self._details.update({key: os.fsdecode(path) for key, (path, _) in commonest.items() if path})
            # The application opens all sorts of files from one place, and maps them piece by piece. Only the
            # same one again counts.
            own = {key for key in commonest if is_applications(self._log.site(key))}
            part = part[np.array([key not in own or commonest[key] == piece for key, piece in named], bool)]
            yield _live(part, part["site"], part["size"])

    def pool_threads(self) -> int:
        """How many threads were started inside API calls, and have not been joined."""
        sites = np.concatenate(
            [part["site"][_kinds(part) == layout.SITE_THREAD] for part in self._records("system")]
        )
        return int(np.count_nonzero(self._log.column("call", sites.astype(np.int64))))

    def made_repeatedly(self) -> bool:
        """Whether any group has live blocks or buffers from more than one repetition of its call."""
        made = [
            distinct(live.keys << 32 | live.ticks)
            for table in ("blocks", "buffers")
            for live in self.blocks(table)
        ]
        sites = distinct(*made) >> 32
        return bool((sites[1:] == sites[:-1]).any())

    def snapshot(self, epoch: int = 0, *, handles_only: bool = False) -> Snapshot:
        """What is live and was made in `epoch` or later."""
        handles = [_grouped(live) for live in self.handles(epoch)]
        blocks, estimated = [], set()
        for live in () if handles_only else self.blocks("blocks", epoch):
            blocks.append(_grouped(live))
            estimated.update(distinct(live.keys[live.levels > 0]).tolist())
        buffers = [] if handles_only else [_grouped(live) for live in self.blocks("buffers", epoch)]
        system = [] if handles_only else [_grouped(live) for live in self.system(epoch)]
        whole = _joined([*handles, *blocks, *buffers, *system])
        details = {key: self._details[key] for part in system for key in part if key in self._details}
        heap = sum(int(part.sizes.sum()) for part in blocks)
        return dataclasses.replace(
            whole,
            details=details,
            estimated=frozenset(estimated),
            handles=sum(int(part.numbers[part.keys & EXCUSED == 0].sum()) for part in handles),
            bytes=heap + sum(whole.amount(key).bytes for key in details),
        )


def _live(records: NDArray[Any], keys: NDArray[Any], sizes: NDArray[Any]) -> Live:
    """Copies the columns, so that the records themselves can go."""
    ticks, inverted, epochs = (records[name].copy() for name in ("tick", "key", "epoch"))
    return Live(
        keys.astype(np.int64), sizes.astype(np.int64), ticks, inverted, epochs, np.zeros(len(keys), np.uint8)
    )


def is_applications(site: Site) -> bool:
    """Whether it is a descriptor or a mapping that ORT and its libraries have no part in."""
    return site.resource in ("fd", "mapping") and not site.call and not any(m.owned for m, _ in site.native)


def _kinds(records: NDArray[Any]) -> NDArray[np.int64]:
    return np.asarray(~records["key"] >> np.uint64(layout.SYSTEM_KIND_SHIFT), np.int64)


def _grouped(live: Live) -> Snapshot:
    weights = 1 << live.levels.astype(np.int64)
    return _joined([Snapshot(live.keys, weights, live.sizes * weights)])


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
