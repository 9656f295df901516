"""Asks the kernel and malloc how much of a running process is resident, and of what kind."""

from __future__ import annotations

import os
from bisect import bisect
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from ortprobe.judge.evidence import Ids, among
from ortprobe.judge.remedies import ALWAYS_MAPPED
from ortprobe.ledger import layout
from ortprobe.ledger.reader import Ledger
from ortprobe.state import is_shared_memory
from ortprobe.state.classes import modules
from ortprobe.state.managed import RUNTIMES, ManagedHeap, managed_heap
from ortprobe.system import elf
from ortprobe.system.glibc_heap import GlibcHeap, other_malloc
from ortprobe.system.process import PAGE, Mapping, ProcessMemory

_TABLES = ("blocks", "handles", "buffers", "links", "application", "system", "sessions")
# So many threads' stacks stand for all.
_STACKS_MEASURED = 16


class Region(NamedTuple):
    """An arena's region. Regions with a higher `serial` are later ones."""

    start: int
    size: int
    site: int
    arena: int
    serial: int


@dataclass(frozen=True)
class Residency:
    """`files` includes the `shared_memory`, the `ledger` and the `shared_managed` part of the `managed` heap.

    `scratch` is the tracer's private memory, and `stack` that of one of ORT's threads, on average.
    `malloc_free` is None if it is not known. `sites` has the resident bytes of the sites of regions, of
    mappings and of the application's sample. `shrinkable` and `small_regions` are by the sites of regions.
    A region on a device counts whole.
    """

    rss: int
    files: int
    ledger: int
    malloc_free: int | None
    scratch: int = 0
    stack: int = 0
    shared_memory: int = 0
    managed: int = 0
    shared_managed: int = 0
    sites: Counter[int] = field(default_factory=Counter)
    shrinkable: Counter[int] = field(default_factory=Counter)
    small_regions: Counter[int] = field(default_factory=Counter)


@cache
def _thread_locals(path: str) -> int:
    """What the loader allocates in each thread for a library. The tracer does not see that."""
    with suppress(*elf.UNREADABLE):
        return sum(each.size_in_memory for each in elf.Elf(path).segments if each.type == elf.PT_TLS)
    return 0


class ResidencyReader:
    def __init__(self, ledger: Ledger, memory: ProcessMemory) -> None:
        self._ledger, self._memory = ledger, memory
        self._heap = GlibcHeap(memory)
        self._other_malloc = other_malloc(memory.mappings())
        self.managed: ManagedHeap | None = None
        self._named_shared = 0

    @property
    def notes(self) -> list[str]:
        """Why the application's own memory cannot be told from the rest, if it cannot."""
        if self._ledger.has(layout.STATUS_SANITIZER):
            return ["under a sanitizer the heap is not recorded, so it is all counted as `other`"]
        if self._other_malloc or not self._heap.known:
            malloc = self._other_malloc or "this malloc"
            return [
                f"what {malloc} keeps free cannot be told from the application's own, so both are `other`"
            ]
        return []

    def read(self, busy_calls: Ids, *, has_ended: bool) -> Residency:
        """Raises OSError if the memory has gone. `busy_calls` are the calls that have runs in progress."""
        header, mappings = self._ledger.header, self._memory.mappings()
        free = None if self.notes else self._malloc_free()
        shared, managed = self._special(mappings)
        rss, files = self._memory.resident()
        if not rss:
            raise ProcessLookupError
        # The keeper has let go of the files in /dev/shm by the time that it is read.
        unmapped = self._named_shared if has_ended else 0
        self._named_shared = sum(each.resident for each in shared if not each.path.endswith("(deleted)"))
        unmapped = max(unmapped - self._named_shared, 0)
        pages = sum(int(header[table]["pages"].sum()) for table in _TABLES)
        scratches = header["threads"]["scratch"]
        found = Residency(
            rss + unmapped,
            files + unmapped,
            int(header["log_used"]) * layout.LOG_UNIT + 4096 * pages,
            free,
            sum(
                self._memory.resident_bytes(at, at + layout.SCRATCH_BYTES)
                for at in scratches[scratches > 0].tolist()
            ),
            self._stack(mappings),
            sum(each.resident for each in shared) + unmapped,
            sum(each.resident for each in managed),
            sum(each.resident - each.anonymous for each in managed),
        )
        self._add_mappings(found.sites)
        self._add_application(found.sites, rss, skip_shared=bool(unmapped))
        self._add_regions(found, busy_calls)
        return found

    def _malloc_free(self) -> int:
        """Only a large chunk has whole pages, which malloc may have given back or never used."""
        ranges = self._heap.free_ranges()
        sizes = ranges[:, 1] - ranges[:, 0]
        return int(sizes[sizes < 2 * PAGE].sum()) + sum(
            self._memory.resident_bytes(start, min(end, start + (1 << 36)))
            for start, end in ranges[sizes >= 2 * PAGE].tolist()
        )

    def _special(self, mappings: list[Mapping]) -> tuple[list[Mapping], list[Mapping]]:
        """The measured mappings of shared memory, and those of a garbage-collected heap."""
        if not (self.managed and self.managed.addresses):
            runtimes = [each for each in mappings if os.path.basename(each.path) in RUNTIMES]
            heaps = (
                managed_heap(self._memory, module, mappings) for module in modules(self._memory, runtimes)
            )
            self.managed = next(filter(None, heaps), None)
        if not (self.managed or any(map(is_shared_memory, mappings))):
            return [], []
        measured = self._memory.mappings(measured=True)
        managed = {each for each in measured if self.managed and self.managed.holds(each)}
        return [each for each in measured if is_shared_memory(each) and each not in managed], list(managed)

    def _stack(self, mappings: list[Mapping]) -> int:
        """With its thread-local variables. glibc keeps a thread's descriptor at the top of its stack."""
        tops = [
            at for live in self._ledger.tables.ranges(layout.SITE_THREAD) for at in (~live.inverted).tolist()
        ]
        sizes = []
        for top in tops[:_STACKS_MEASURED]:
            mapping = mappings[bisect(mappings, top, key=lambda each: each.start) - 1]
            if mapping.start <= top < mapping.end:
                sizes.append(self._memory.resident_bytes(max(mapping.start, top - (1 << 26)), top + PAGE))
        if not sizes:
            return 0
        used = (info.path for info, is_used, _ in self._ledger.runtimes() if is_used)
        return sum(sizes) // len(sizes) + max(map(_thread_locals, used), default=0)

    def _add_mappings(self, sites: Counter[int]) -> None:
        for live in self._ledger.tables.ranges(layout.SITE_MAPPING):
            in_calls = self._ledger.column("call", live.keys) != 0
            columns = (live.keys, ~live.inverted, live.sizes)
            for site, start, size in zip(*(each[in_calls].tolist() for each in columns), strict=True):
                sites[site] += self._memory.resident_bytes(start, start + size)

    def _add_application(self, sites: Counter[int], rss: int, *, skip_shared: bool) -> None:
        """With `skip_shared`, shared memory is taken to be resident."""
        for live in self._ledger.tables.blocks("application"):
            sizes = live.sizes << live.levels
            unseen = skip_shared & (self._ledger.column("kind", live.keys) == layout.SITE_SHARED)
            for row in np.flatnonzero((live.sizes >= layout.MEASURED_BLOCK) & ~unseen).tolist():
                start, size = int(~live.inverted[row]), int(sizes[row])
                is_reservation = size > layout.RESERVATION * rss
                sizes[row] = 0 if is_reservation else self._memory.resident_bytes(start, start + size)
            keys, index = np.unique(live.keys, return_inverse=True)
            sites.update(dict(zip(keys.tolist(), map(int, np.bincount(index, sizes)), strict=True)))

    def _add_regions(self, found: Residency, busy_calls: Ids) -> None:
        regions = sorted(
            Region(start, *rest)
            for live, records in self._ledger.tables.range_records(layout.SITE_ARENA)
            for start, rest in zip(
                (~live.inverted).tolist(), records[["size", "site", "extra", "serial"]].tolist(), strict=True
            )
        )
        first: dict[int, float] = defaultdict(lambda: np.inf)
        for region in regions:
            first[region.arena] = min(first[region.arena], region.serial)
        for region, is_in_use in zip(regions, self._in_use(regions, busy_calls), strict=True):
            on_device = self._ledger.log.identity(region.site).traits & layout.TRAIT_DEVICE
            end = region.start + region.size
            resident = region.size if on_device else self._memory.resident_bytes(region.start, end)
            found.sites[region.site] += resident
            if not is_in_use and region.serial != first[region.arena]:
                found.shrinkable[region.site] += resident
                found.small_regions[region.site] += resident * (region.size < ALWAYS_MAPPED)

    def _in_use(self, regions: list[Region], busy_calls: Ids) -> list[bool]:
        """Whether each region has a buffer that will outlast the runs in progress."""
        starts = np.array([region.start for region in regions], np.uint64)
        sizes = np.array([region.size for region in regions], np.uint64)
        in_use = np.zeros(len(regions), bool)
        for live in self._ledger.tables.blocks("buffers") if regions else ():
            lasting = ~among(self._ledger.column("call", live.keys), busy_calls)
            addresses = ~live.inverted[lasting]
            index = starts.searchsorted(addresses, "right") - 1
            in_use[index[addresses - starts[index] < sizes[index]]] = True
        found: list[bool] = in_use.tolist()
        return found
