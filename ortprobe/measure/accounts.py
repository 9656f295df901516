"""Splits a process's resident memory into the named parts. Reads the ledger's counters, not its tables."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ortprobe import contract
from ortprobe.judge.evidence import Snapshot, among
from ortprobe.ledger import layout
from ortprobe.ledger.history import amounts_at
from ortprobe.ledger.reader import Ledger
from ortprobe.measure.reading import Reading, SessionBytes
from ortprobe.report.memory import PARTS, Usage
from ortprobe.system.glibc_heap import GlibcHeap, other_malloc
from ortprobe.system.process import PAGE, ProcessMemory

# What a session takes as it is made is weights from this size on. Its graph comes in far smaller blocks.
_SMALLEST_WEIGHT = 4096
# malloc's header, and its rounding on average.
_OVERHEAD = 16


@dataclass
class _Resident:
    """What the kernel and malloc say. `regions` and `mappings` are by site; None if not measured."""

    rss: int
    files: int
    malloc_free: int | None
    regions: Mapping[int, int] | None = None
    mappings: Mapping[int, int] = field(default_factory=dict)


class Accounts:
    def __init__(self, ledger: Ledger, memory: ProcessMemory) -> None:
        self._ledger, self._memory = ledger, memory
        self._heap = GlibcHeap(memory)
        self._other_malloc = other_malloc(memory.mappings())
        self._device_resources = contract.device_resources()

    @property
    def notes(self) -> list[str]:
        if self._ledger.has(layout.STATUS_SANITIZER):
            return ["under a sanitizer the heap is not recorded, so it is all counted as `other`"]
        if self._other_malloc or not self._heap.known:
            malloc = self._other_malloc or "this malloc"
            return [
                f"what {malloc} keeps free cannot be told from the application's own, so both are `other`"
            ]
        return []

    def read(self, at: float) -> Reading:
        """Raises OSError if the memory has gone."""
        ledger, sites = self._ledger, self._ledger.sites()
        live = Snapshot(sites, ledger.column("live_count", sites), ledger.column("live_bytes", sites))
        free = None if self.notes else self._malloc_free()
        rss, files = self._memory.resident()
        if not rss:
            raise ProcessLookupError
        return self._split(
            live,
            _Resident(rss, files, free, self._by_site(layout.SITE_ARENA), self._by_site(layout.SITE_MAPPING)),
            at,
        )

    def when_ready(self) -> Reading | None:
        """As the tracer noted it, when the first session was ready."""
        calls, rss, files, free = self._ledger.header["ready"].item()
        return (
            self._split(
                amounts_at(self._ledger, calls), _Resident(rss, files, None if self.notes else free), 0
            )
            if rss
            else None
        )

    def _malloc_free(self) -> int:
        """Only a large chunk has whole pages, which malloc may have given back or never used."""
        ranges = self._heap.free_ranges()
        sizes = ranges[:, 1] - ranges[:, 0]
        return int(sizes[sizes < 2 * PAGE].sum()) + sum(
            self._memory.resident_bytes(start, min(end, start + (1 << 36)))
            for start, end in ranges[sizes >= 2 * PAGE].tolist()
        )

    def _by_site(self, kind: int) -> Counter[int]:
        found: Counter[int] = Counter()
        for part in self._ledger.tables.ranges(kind):
            for site, start, size in zip(
                part.keys.tolist(), (~part.inverted).tolist(), part.sizes.tolist(), strict=True
            ):
                if self._ledger.log.site(site).call:
                    found[site] += self._memory.resident_bytes(start, start + size)
        return found

    def _session_of(self, call_id: int) -> tuple[int, bool]:
        """The origin of the session that a call makes or runs, or 0; and whether it makes it."""
        call = (found := self._ledger.call(call_id)) and found.outermost
        if not call:
            return 0, False
        if call.is_run or call.function.endswith("initialize_session"):
            return call.subject or int(self._ledger.header["earlier_sessions"]), not call.is_run
        makes = call.function == "InferenceSession.__init__" or call.function in contract.session_makers()
        return (call.origin, True) if makes else (0, False)

    def _split(self, live: Snapshot, resident: _Resident, at: float) -> Reading:
        ledger, rows = self._ledger, live.numbers > 0
        keys, numbers, sizes = live.keys[rows], live.numbers[rows], live.sizes[rows]
        traits = ledger.traits(keys)
        regions = ledger.column("traits", keys) & layout.TRAIT_REGION != 0
        own = [owner for owner in set(traits.owners.tolist()) if owner and not ledger.log.module(owner).owned]
        heap = traits.is_heap & ~regions & ~((traits.calls == 0) & among(traits.owners, own))
        large = heap & (sizes >= _SMALLEST_WEIGHT * numbers) & ~traits.once & ~traits.of_arena
        heap_bytes = np.where(heap, sizes + _OVERHEAD * numbers, 0)
        in_regions, in_mappings = (np.zeros_like(sizes) for _ in range(2))
        for column, by_site in ((in_regions, resident.regions or {}), (in_mappings, resident.mappings)):
            known = among(keys, list(by_site))
            column[known] = [by_site[key] for key in keys[known].tolist()]

        calls, index = np.unique(traits.calls, return_inverse=True)
        columns = (
            heap_bytes * large,
            heap_bytes * ~large * ~traits.once,
            sizes * traits.is_buffer,
            in_regions,
            in_mappings,
        )
        sums = np.stack([np.bincount(index, column, len(calls)) for column in columns], axis=1).astype(
            np.int64
        )
        sessions: dict[int, SessionBytes] = defaultdict(SessionBytes)
        arenas: Counter[int] = Counter()
        weights_in_arenas: Counter[int] = Counter()
        heap_weights = mapped_weights = 0
        for call, (large_bytes, small_bytes, buffers, region_bytes, mapped) in zip(
            calls.tolist(), sums.tolist(), strict=True
        ):
            origin, makes = self._session_of(call)
            session = sessions[origin]
            arenas[origin] += buffers if resident.regions is None else region_bytes
            if makes:
                session.weights += large_bytes + mapped
                session.setup_heap += small_bytes
                weights_in_arenas[origin] += buffers
                heap_weights, mapped_weights = heap_weights + large_bytes, mapped_weights + mapped
            else:
                session.run_heap += large_bytes + small_bytes
                session.arena_used += buffers

        device = 0
        for key, number, size in zip(
            *(column[traits.is_handle].tolist() for column in (keys, numbers, sizes)), strict=True
        ):
            site = ledger.log.site(key)
            device += size if site.resource in self._device_resources else 0
            if site.is_session and site.call:
                sessions[site.call.origin].count += number
        beyond_host = _fit_into_arenas(sessions, arenas, weights_in_arenas)

        files = max(resident.files - mapped_weights, 0)
        known_parts = {
            "weights": sum(session.weights for session in sessions.values()),
            "arena-used": sum(session.arena_used for session in sessions.values()),
            "arena-free": sum(session.arena_free for session in sessions.values()),
            "allocator-free": resident.malloc_free or 0,
            "ort-heap": int(heap_bytes.sum()) - heap_weights,
        }
        parts = _balanced(
            resident.rss, files, known_parts, rest="other" if resident.malloc_free is None else "application"
        )
        sessions.pop(0, None)
        return Reading(Usage(resident.rss, parts, at), dict(sessions), device, min(beyond_host, device))


def _fit_into_arenas(
    sessions: Mapping[int, SessionBytes], arenas: Counter[int], weights: Counter[int]
) -> int:
    """Only resident pages count. Returns the bytes of the buffers beyond: untouched, or on a device.

    Sessions may share an arena, so what exceeds a session's own regions is taken from the others'.
    """
    room, beyond = sum(arenas.values()), 0
    for origin, session in sessions.items():
        wanted = weights[origin] + session.arena_used
        taken = min(wanted, room)
        session.weights += min(weights[origin], taken)
        session.arena_used = max(taken - weights[origin], 0)
        session.arena_free = max(arenas[origin] - taken, 0)
        room, beyond = room - taken, beyond + wanted - taken
    for session in sessions.values():
        session.arena_free = min(session.arena_free, room)
        room -= session.arena_free
    return beyond


def _balanced(rss: int, files: int, known: Mapping[str, int], rest: str) -> dict[str, int]:
    """A block that was never written to is not resident, so each part gets no more than is left."""
    parts, left = dict.fromkeys(PARTS, 0), rss
    for name, size in {"files": files, **known}.items():
        parts[name] = min(size, left)
        left -= parts[name]
    return parts | {rest: left}
