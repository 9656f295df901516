"""Reads a ledger, whether it is this process's or a file."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortprobe.model.report import RuntimeInfo
from ortprobe.model.snapshot import REGION, Call, Group, Key, Misuse, Site, Snapshot
from ortprobe.tracer import layout
from ortprobe.tracer.log import Log

_SITE_BITS = 24
_RETURNED = 1 << _SITE_BITS
_PATH_SHIFT = _SITE_BITS + 1
_COLUMNS = 512


class _Live(NamedTuple):
    """Live resources, an element each."""

    keys: NDArray[np.int64]
    sizes: NDArray[np.int64]
    ticks: NDArray[np.uint32]


class Ledger:
    """`memory` holds the header and the log. Subclasses fetch the tables."""

    def __init__(self, memory: Any) -> None:
        self.header = np.frombuffer(memory, layout.HEADER, 1)[0]
        self.log = Log(memory, self.header["types"])
        self._words = np.frombuffer(memory, "<u4", len(memory) // 4)
        self._counted: list[int] = []
        self._details: dict[Key, str] = {}

    def records(self, table: str) -> Iterator[NDArray[Any]]:
        """A table's records, in one or more parts."""
        raise NotImplementedError

    def has(self, status: int) -> bool:
        return bool(self.header["status"] & status)

    @property
    def full(self) -> bool:
        return self.has(layout.STATUS_FULL)

    @property
    def finished(self) -> bool:
        """Whether the process has run its exit handlers."""
        return self.has(layout.STATUS_FINISHED)

    @property
    def used(self) -> bool:
        """Whether any ORT was called, or could not be watched."""
        return bool(self.header["runtimes"][:, 2:].any())

    def runtimes(self) -> list[tuple[RuntimeInfo, bool, str | None]]:
        """Each runtime, whether it was called, and why it is not hooked."""
        text = self.log.text
        return [
            (RuntimeInfo(self.log.module(module).path, text(version) or "unknown"), bool(used), text(refusal))
            for module, version, refusal, used in self.header["runtimes"].tolist()
            if module
        ]

    def totals(self) -> tuple[int, int]:
        """Live handles and heap bytes, without reading the tables."""
        young = self.header["young"]["record"]
        sizes = young["packed"][young["key"] != 0] & np.uint64((1 << layout.BLOCK_SIZE_BITS) - 1)
        return int(self.header["handles"]["weight"].sum()), int(
            self.header["blocks"]["weight"].sum() + sizes.sum()
        )

    def call_in_progress(self) -> str | None:
        crashed = self.crashed_in()
        if crashed or (self.header["crash_signal"] and not self.header["threads"]["function"].any()):
            return crashed.outermost.function if crashed else None
        functions = Counter(self.header["threads"]["function"].tolist())
        del functions[0]
        return self.log.text(functions.most_common(1)[0][0]) if functions else None

    def crashed_in(self) -> Call | None:
        return self.log.call(int(self.header["crash_call"])) if self.header["crash_signal"] else None

    def crash_site(self) -> Site:
        frames = self.header["crash_frames"][: self.header["crash_depth"]].tolist()
        return Site("heap", None, call=self.crashed_in(), native=self.log.frames(frames))

    def ticks(self, sites: list[int]) -> list[int]:
        """Each site's count, with what threads have yet to hand in."""
        counts = self._words[np.array(sites, np.int64) * (layout.LOG_UNIT // 4) + layout.ENTRY.size // 4]
        pending = self.header["threads"]["pending"]
        owed: Counter[int] = Counter()
        for site, ticks in pending[pending[..., 1] != 0].tolist():
            owed[site] += ticks
        return [count + owed[site] for site, count in zip(sites, counts.tolist(), strict=True)]

    def calls(self) -> int:
        """How many outermost API calls were made."""
        return self.ticks([int(self.header["any_call"])])[0]

    def counters(self) -> dict[int, int]:
        """How many handles each site has made, and how often each misuse has happened."""
        newer, at = [], int(self.header["last_counted"])
        while at > (self._counted[-1] if self._counted else 0):
            newer.append(at)
            at = min(self.log.state(at).previous, at - 1)
        self._counted = self._counted + newer[::-1]
        counted = self._counted
        return dict(zip(counted, self.ticks(counted), strict=True))

    def activity(self, since: dict[int, int] | None = None) -> tuple[list[tuple[Site, int]], list[Misuse]]:
        """The handles made, by site, and the misuses, since an earlier `counters()`."""
        made, misuses = [], []
        for site, now in self.counters().items():
            count = now - (since or {}).get(site, 0)
            if count > 0 and self.log.identity(site).kind == layout.SITE_HANDLE:
                made.append((self.log.site(site), count))
            elif count > 0 and (misuse := self.log.misuse(site, count)):
                misuses.append(misuse)
        return made, misuses

    def group(self, key: Key) -> Group:
        site = key & (_RETURNED - 1)
        calls = self._words[self.log.state(site).clock * (layout.LOG_UNIT // 4) + layout.ENTRY.size // 4]
        return Group(self.log.site(site), bool(key & _RETURNED), int(calls), self.log.batch(site))

    def exact_calls(self, keys: list[Key]) -> dict[Key, int]:
        """Each group's clock with the calls that threads have yet to hand in, which date no resource."""
        clocks = [self.log.state(key & (_RETURNED - 1)).clock for key in keys]
        return {key: max(calls, 1) for key, calls in zip(keys, self.ticks(clocks), strict=True)}

    def keys_with_batches(self) -> list[Key]:
        """The groups whose late batch was made over several calls, or was one of ever larger ones."""
        return self.log.sites_where(lambda state: state.late_births.bit_count() > 1 or state.late_rises > 0)

    def _blocks(self, epoch: int) -> Iterator[_Live]:
        for part in self.records("blocks"):
            part = part[part["epoch"] >= epoch] if epoch else part
            sites = (part["packed"] >> layout.BLOCK_SITE_SHIFT).astype(np.int64)
            yield _Live(
                sites, part["packed"].astype(np.int64) & (1 << layout.BLOCK_SIZE_BITS) - 1, part["tick"]
            )

    def _handles(self, epoch: int) -> Iterator[_Live]:
        for part in self.records("handles"):
            live = (part["state"] == layout.HANDLE_LIVE) & (part["flags"] & layout.HANDLE_EXCUSED == 0)
            # ORT may free a returned status off the table, which is seen only if its block is.
            unseen = part["flags"] & (layout.HANDLE_RETURNED | layout.HANDLE_BACKED) == layout.HANDLE_RETURNED
            part = part[live & ~unseen & (part["epoch"] >= epoch)]
            keys = part["site"].astype(np.int64) | np.where(
                part["flags"] & layout.HANDLE_RETURNED, _RETURNED, 0
            )
            packed = part["packed"].astype(np.int64)
            holds_address = packed >> layout.HANDLE_SIZE_BITS & layout.TRAIT_DEFERRED
            yield _Live(
                keys, np.where(holds_address, 0, packed & (1 << layout.HANDLE_SIZE_BITS) - 1), part["tick"]
            )

    def _system(self, epoch: int) -> Iterator[_Live]:
        for part in self.records("system"):
            part = part[part["epoch"] >= epoch]
            numbers: dict[bytes, int] = {}
            keys, paths = [], Counter[tuple[Key, bytes]]()
            for site, path in zip(part["site"].tolist(), part["path"].tolist(), strict=True):
                # The application opens all sorts of files from one place; only the same one again counts.
                apart = not self.log.identity(site).call and not any(
                    m.owned for m, _ in self.log.site(site).native
                )
                keys.append(
                    site | numbers.setdefault(path, len(numbers) + 1) << _PATH_SHIFT if apart else site
                )
                paths[keys[-1], path.partition(b"\0")[0]] += 1
            self._details.update(
                {key: os.fsdecode(path) for (key, path), _ in paths.most_common()[::-1] if path}
            )
            is_library = ~part["key"] >> 56 == layout.SITE_LIBRARY
            yield _Live(
                np.array(keys, np.int64), np.where(is_library, 0, part["size"].astype(np.int64)), part["tick"]
            )

    def snapshot(self, epoch: int = 0, *, handles_only: bool = False) -> Snapshot:
        """What is live and was made in `epoch` or later."""
        handles = [_grouped(live) for live in self._handles(epoch)]
        blocks = [] if handles_only else [_binned(live) for live in self._blocks(epoch)]
        system = [] if handles_only else [_grouped(live) for live in self._system(epoch)]
        whole = _joined([*handles, *blocks, *system])
        details = {key: self._details[key] for part in system for key in part if key in self._details}
        return dataclasses.replace(
            whole,
            details=details,
            handles=sum(int(part.numbers.sum()) for part in handles),
            bytes=sum(int(part.sizes.sum()) for part in blocks)
            + sum(whole.amount(key).bytes for key in details),
        )

    def _site_words(self, keys: NDArray[np.int64], offset: int) -> NDArray[np.int64]:
        rows = (keys & _RETURNED - 1) * (layout.LOG_UNIT // 4) + (layout.ENTRY.size + offset) // 4
        return np.asarray(self._words[rows], np.int64)

    def condensed(self, snapshot: Snapshot, apart: Collection[Key] = ()) -> Snapshot:
        """Adds up the heap groups that differ in nothing but their stack, under the largest one's key.

        Groups that are no finding by themselves need no more, and there are thousands of them.
        """
        keys, numbers, sizes = snapshot.keys, snapshot.numbers, snapshot.sizes
        kind, call, owner = (self._site_words(keys, layout.SITE_STATE.size + at) for at in (0, 16, 28))
        sort = call << 32 | owner << 8 | (kind >> 16 & layout.TRAIT_ONCE > 0) << 2
        sort |= (numbers > 1) << 1 | (sizes >= REGION * numbers)
        alone = (kind & 0xFF != layout.SITE_HEAP) | np.isin(keys, list(apart))
        _, rows = np.unique(np.where(alone, -keys, sort), return_inverse=True)
        largest, ascending = np.zeros(len(keys), np.int64), np.argsort(sizes)
        largest[rows[ascending]] = keys[ascending]
        merged = _joined([Snapshot(largest[rows], numbers, sizes)])
        return dataclasses.replace(snapshot, keys=merged.keys, numbers=merged.numbers, sizes=merged.sizes)

    def births(self) -> dict[Key, list[tuple[int, int, int]]]:
        """The ticks at which each group's live resources were made, ascending, with their number and bytes.

        Beyond 256 ticks, neighbours are merged. Groups from the first call alone are left out.
        """
        cells, recent = [], []
        for source in (self._handles, self._blocks, self._system):
            for live in source(0):
                widths = np.maximum(-(-self._site_words(self._site_words(live.keys, 4), 0) // 256), 1)
                columns = np.minimum(-(-live.ticks.astype(np.int64) // widths), _COLUMNS - 1)
                cells.append(_grouped(_Live(live.keys * _COLUMNS + columns, live.sizes, live.ticks)))
                recent.append(np.unique(live.keys[live.ticks > 1]))
        whole, found = _joined(cells), dict[Key, list[tuple[int, int, int]]]()
        keys, columns = np.divmod(whole.keys, _COLUMNS)
        widths = np.maximum(-(-self._site_words(self._site_words(keys, 4), 0) // 256), 1)
        rows = np.isin(keys, np.concatenate([keys[:0], *recent]))
        for key, *birth in np.stack([keys, columns * widths, whole.numbers, whole.sizes], axis=1)[
            rows
        ].tolist():
            found.setdefault(key, []).append(tuple(birth))
        return found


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
    return Snapshot(
        keys[starts], numbers, np.add.reduceat(np.concatenate([p.sizes for p in parts])[order], starts)
    )
