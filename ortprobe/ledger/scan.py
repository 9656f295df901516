"""The scan for pointers: reads all of a process's memory once, and notes what points to each live resource.

A process may scan itself, and an address in the scanner's own arrays would then count as a pointer. So
every address here is disguised by adding a constant.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from ortprobe.judge.evidence import Ids, Mask, among, distinct
from ortprobe.judge.reachability import Graph, Nodes
from ortprobe.ledger import layout
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.tables import Live
from ortprobe.system.glibc_heap import GlibcHeap, Range, in_plain_thread_cache
from ortprobe.system.process import Mapping, ProcessMemory

_DISGUISE = (1 << 56) + (1 << 46)
# A large odd number, which keeps an address and a tick apart in one word.
_SPREAD = 0x5851F42D4C957F2D
# Programs keep tags in the bits above these.
_ADDRESS_BITS = (1 << 48) - 1
# A smaller handle may be kept in 32 bits, where the scan would not find it.
_LOWEST_VENDOR_ADDRESS = 1 << 32
# The search's arrays are some ten times this size.
_CHUNK = 256 << 10
# Code may keep data this far below the stack pointer.
_RED_ZONE = 128
# A Python int has digits of 30 bits. The word before them counts them, times 8 from Python 3.12.
_DIGIT_BITS = 30
# glibc keeps freed blocks of up to this size in a cache for each thread.
_LARGEST_CACHED = 1032
# Each costs a read, and this many take some tens of milliseconds.
_MOST_SUSPECTS = 4096


class ScanError(Exception):
    """Why the memory could not be scanned."""


class _Ranges:
    """Ranges of disguised addresses that do not overlap, each with a number."""

    def __init__(self, starts: Ids, sizes: Ids, numbers: Ids) -> None:
        order = np.argsort(starts)
        self._starts = np.append(0, starts[order])
        self._ends = np.append(0, (starts + np.maximum(sizes, 1))[order])
        self._numbers = np.append(-1, numbers[order])

    def find(self, addresses: Ids) -> Ids:
        """The number of the range that holds each address, or -1."""
        index = self._starts.searchsorted(addresses, "right") - 1
        return np.where(addresses < self._ends[index], self._numbers[index], -1)


def _ranges(spans: Sequence[Range] | Ids) -> _Ranges:
    starts, ends = np.array(spans, np.int64).reshape(-1, 2).T + _DISGUISE
    return _Ranges(starts, ends - starts, np.zeros(len(starts), np.int64))


def _joined(parts: Iterable[Live]) -> Live:
    empty = [np.zeros(0, kind) for kind in (np.int64, np.int64, np.uint32, np.uint64, np.uint32, np.uint8)]
    return Live(*map(np.concatenate, zip(empty, *parts, strict=True)))


def _disguised(live: Live) -> Ids:
    return _DISGUISE - 1 - live.inverted.view(np.int64)


def _rows(live: Live, chosen: Mask) -> Live:
    return Live(*(column[chosen] for column in live))  # type: ignore[arg-type]


def _indexed(live: Live, first: int = 0) -> _Ranges:
    return _Ranges(_disguised(live), live.sizes, first + np.arange(len(live.keys)))


def _untagged(handles: Live) -> Live:
    """The handles with their plain values for addresses."""
    return handles._replace(
        inverted=handles.inverted | np.uint64((1 << 64) - (1 << layout.VENDOR_HANDLE_BITS))
    )


class _Blocks:
    """The nodes and their addresses.

    An arena's buffers lie inside its regions, which are heap blocks or vendors' blocks. Those, such as device
    memory, may lie in a mapping that the driver has reserved. A pointer to one then reaches both.
    """

    def __init__(self, ledger: Ledger) -> None:
        tables = ledger.tables
        outer = _joined([*tables.blocks("blocks"), *tables.ranges(layout.SITE_MAPPING)])
        self._outer = _indexed(outer)
        handles = _joined(tables.handles())
        vendors = self._vendors_blocks(ledger, handles, outer)
        self._vendors = _indexed(vendors, len(outer.keys))
        regions = _indexed(_joined(tables.ranges(layout.SITE_ARENA)))
        buffers = _joined(tables.blocks("buffers"))
        # The others are a plug-in's, and may be no addresses at all.
        starts = _disguised(buffers)
        buffers = _rows(buffers, (regions.find(starts) >= 0) | (self._vendors.find(starts) >= 0))
        self._inner = _indexed(buffers, len(outer.keys) + len(vendors.keys))

        self.live = _joined([outer, vendors, buffers])
        self.starts = _disguised(self.live)
        # One more element, for the -1 that stands for no node.
        traits = np.append(ledger.column("traits", self.live.keys), 0)
        self.of_arena, self.is_region = traits & layout.TRAIT_ARENA != 0, traits & layout.TRAIT_REGION != 0
        ticks = self.live.ticks.astype(np.int64)
        homes = self._handles(handles)
        self.vendors = len(outer.keys) + np.arange(len(vendors.keys))
        homes[self.vendors] = vendors.keys
        # A driver notes each block that it hands out, which does not let the program free it.
        for_block = ledger.column("traits", ledger.column("call", self.live.keys)) & layout.TRAIT_ADDRESS != 0
        self.is_drivers = np.append(for_block & (homes == 0), False)
        self.nodes = Nodes(self.live.keys, homes, ticks, self.starts * _SPREAD + ticks)

    def _vendors_blocks(self, ledger: Ledger, handles: Live, outer: Live) -> Live:
        """The handles that are addresses of blocks, other than those of heap blocks."""
        blocks = _untagged(_rows(handles, ledger.column("traits", handles.keys) & layout.TRAIT_ADDRESS != 0))
        starts, is_heap = _disguised(blocks), ledger.column("kind", outer.keys) == layout.SITE_HEAP
        is_address = (starts >= _DISGUISE + _LOWEST_VENDOR_ADDRESS) & (starts % 2 == 0)
        return _rows(blocks, is_address & ~among(starts, _disguised(outer)[is_heap]))

    def find_vendors(self, addresses: Ids) -> Ids:
        return self._vendors.find(addresses)

    def find(self, addresses: Ids, skip_buffers: Mask | bool = False) -> Ids:
        inner = self._inner.find(addresses)
        return np.where((inner < 0) | skip_buffers, self._outer.find(addresses), inner)

    def _handles(self, handles: Live) -> Ids:
        tags = ~handles.inverted >> np.uint64(62)
        vendors = tags == layout.KEY_VENDOR >> 62
        addresses = _disguised(_untagged(handles))
        nodes = self.find(addresses, vendors)
        # ORT's allocators have a vtable pointer ahead of the struct that callers see.
        offsets = addresses - np.append(self.starts, 0)[nodes]
        placed = (
            (nodes >= 0)
            & ~self.is_region[nodes]
            & ~(vendors & (self._vendors.find(addresses) >= 0))
            & np.where(vendors, offsets == 0, (tags == 0) & (offsets <= 8))
        )
        found = np.zeros(len(self.starts), np.int64)
        found[nodes[placed]] = handles.keys[placed]
        return found

    def coarse_filter(self) -> Mask:
        """For each 4 GB of address space, whether a node lies there."""
        near = np.zeros(1 << 16, bool)
        firsts, lasts = ((ends - _DISGUISE) >> 32 for ends in (self.starts, self.starts + self.live.sizes))
        for span in distinct(firsts << 16 | lasts).tolist():
            near[span >> 16 : (span & 0xFFFF) + 1] = True
        return near


def _pointers(words: Ids, near: Mask) -> tuple[Ids, Ids]:
    """The words that may stand for an address: their indices, and the disguised addresses."""
    halves = words.view(np.uint16)
    plain = np.flatnonzero(near[halves[2::4]] & (words != 0))
    addresses = words[plain]
    addresses &= _ADDRESS_BITS
    addresses += _DISGUISE
    # An address that went out through an FFI may be held as a Python int, or as Ruby's 2n + 1.
    small = np.flatnonzero((words > 0) & (words <= 2 * _ADDRESS_BITS))
    values = words[small]
    tagged = small[(values & 1 == 1) & near[values >> 33]]
    counts = small[(values <= 16) & (small < len(words) - 1)]
    one, two = (counts[np.isin(words[counts], (digits, 8 * digits))] + 1 for digits in (1, 2))
    values[:] = 0
    low = (1 << _DIGIT_BITS) - 1
    decoded = [
        (words[tagged] + 2 * _DISGUISE) >> 1,
        (words[one] & low) + _DISGUISE,
        (words[two] & low) + _DISGUISE + ((words[two] >> 32 & low) << _DIGIT_BITS),
    ]
    return np.concatenate([plain, tagged, one, two]), np.concatenate([addresses, *decoded])


def _is_searched(mapping: Mapping) -> bool:
    """Whether a mapping may hold the program's pointers. Reading a device's memory can have effects."""
    device = mapping.path.startswith("/dev/") and not mapping.path.startswith(("/dev/zero", "/dev/shm/"))
    return not device and ".ledger" not in mapping.path


def _dead_stack(mappings: list[Mapping], stack_pointer: int) -> list[Range]:
    """The part of the main stack that lies below the pointer.

    Any other mapping may hold many fibers' stacks.
    """
    stacks = (mapping for mapping in mappings if mapping.path == "[stack]")
    return [
        (stack.start, stack_pointer - _RED_ZONE)
        for stack in stacks
        if stack.start <= stack_pointer < stack.end
    ]


def _globals(mappings: list[Mapping]) -> Iterator[Range]:
    """A library's writable data, and the zeroed part that follows it."""
    for before, mapping in pairwise(mappings):
        zeroed = not mapping.path and before.access == "rw-p" and before.end == mapping.start
        if mapping.access == "rw-p" and (before if zeroed else mapping).path.startswith("/"):
            yield mapping.start, mapping.end


def _in_flight(ledger: Ledger, blocks: _Blocks) -> Mask:
    """What each thread made last may have been only in its registers, or in the kernel."""
    threads = ledger.header["threads"]
    making = threads["making"][threads["taken"] != 0]
    latest = among(blocks.live.ticks.astype(np.int64), making[making != 0].astype(np.int64))
    in_calls = ledger.column("call", blocks.live.keys) != 0
    return np.asarray((latest & in_calls) | _newest_outside(ledger, blocks))


def _newest_outside(ledger: Ledger, blocks: _Blocks) -> Mask:
    """What was made outside any call since its thread's latest one, unless the process has exited."""
    threads = ledger.header["threads"]
    clocks = threads["clock"][threads["taken"] != 0].astype(np.int64)
    slotless = int(ledger.log.state(int(ledger.header["any_call"]))["ticks"]) % (1 << layout.TICK_BITS)
    newest = among(blocks.live.ticks.astype(np.int64), np.append(clocks, slotless))
    return np.asarray(
        newest & (ledger.column("call", blocks.live.keys) == 0) & (not ledger.header["exit_stack"])
    )


class Scan:
    """Builds the graph of pointers. Feed it memory with `search`, then ask for the `graph`."""

    def __init__(self, ledger: Ledger) -> None:
        self._blocks = _Blocks(ledger)
        self._near = self._blocks.coarse_filter()
        self._roots = _in_flight(ledger, self._blocks)
        self._exact_roots, self._globals = np.zeros_like(self._roots), np.zeros_like(self._roots)
        self._edges = [(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, bool))]
        self._unused = self._global_ranges = self._loader = self._files = _ranges([])

    def describe(self, mappings: list[Mapping], unused: Ids) -> None:
        """Notes the process's layout. `unused` ranges hold nothing but stale pointers, and malloc's own."""
        self._unused, self._global_ranges = _ranges(unused), _ranges(list(_globals(mappings)))
        # The loader keeps pointers into files that it has unmapped, and a later file takes their place.
        self._loader = _ranges([(m.start, m.end) for m in mappings if "/ld-linux" in m.path])
        self._files = _ranges([(m.start, m.end) for m in mappings if m.path.startswith("/")])
        # Managed memory is not read, and programs link structures in it. So it may point to any such block.
        vendors = self._blocks.vendors.astype(np.int32)
        unread = _ranges([(m.start, m.end) for m in mappings if m.access[0] == "r" and not _is_searched(m)])
        managed = vendors[unread.find(self._blocks.starts[vendors]) >= 0]
        if len(managed):
            sources = np.concatenate([managed, np.full_like(vendors, managed[0])])
            targets = np.concatenate([np.full_like(managed, managed[0]), vendors])
            self._edges.append((sources, targets, np.zeros(len(sources), bool)))

    def search(self, address: int, data: memoryview) -> None:
        """Notes the pointers in the memory at this address."""
        blocks = self._blocks
        indices, pointers = _pointers(np.frombuffer(data, np.int64), self._near)
        targets, vendors = blocks.find(pointers), blocks.find_vendors(pointers)
        hit = (targets >= 0) | (vendors >= 0)
        if not hit.any():
            return
        if self._loader.find(np.array([_DISGUISE + address]))[0] >= 0:
            hit &= self._files.find(pointers) < 0
        places, pointers = _DISGUISE + address + 8 * indices[hit], pointers[hit]
        targets, vendors, sources = targets[hit], vendors[hit], blocks.find(places)
        # An arena's tables point to every buffer in it, which keeps the region but none of the buffers.
        drivers = blocks.is_drivers[sources] & (blocks.find_vendors(places) < 0)
        own = blocks.of_arena[sources] | drivers
        targets[own] = blocks.find(pointers[own], True)
        vendors[drivers] = -1
        for found in (targets, vendors):
            if (hit := found >= 0).any():
                self._note(places[hit], sources[hit], pointers[hit], found[hit])

    def _note(self, places: Ids, sources: Ids, pointers: Ids, targets: Ids) -> None:
        blocks = self._blocks
        exact = pointers == blocks.starts[targets]
        root = (sources < 0) & (self._unused.find(places) < 0)
        self._roots[targets[root]] = True
        self._exact_roots[targets[root & exact]] = True
        self._globals[targets[root & (self._global_ranges.find(places) >= 0)]] = True
        edge = (sources >= 0) & (sources != targets) & ~blocks.is_region[sources]
        if edge.any():
            self._edges.append((sources[edge].astype(np.int32), targets[edge].astype(np.int32), exact[edge]))

    def search_arenas(self, ledger: Ledger, memory: ProcessMemory) -> None:
        """Older builds keep an arena's lists of free chunks in an array of bytes, so not aligned."""
        regions = ledger.tables.range_records(layout.SITE_ARENA)
        arenas = [records["extra"].astype(np.int64) + _DISGUISE for _, records in regions]
        for node in distinct(np.array([-1]), *map(self._blocks.find, arenas))[1:].tolist():
            start, size = int(self._blocks.starts[node]) - _DISGUISE, int(self._blocks.live.sizes[node])
            data = memoryview(bytearray(min(size, _CHUNK)))
            length = memory.read_into(data, start)
            for shift in range(1, min(8, length)):
                self.search(start + shift, data[shift : shift + (length - shift) // 8 * 8])
            data[:] = bytes(len(data))

    def pardon_freed(self, ledger: Ledger, memory: ProcessMemory, mappings: list[Mapping]) -> None:
        """Takes clients' blocks that malloc holds free for roots.

        They were freed through an unhooked pointer.
        """
        starts, keys = self._blocks.starts, self._blocks.live.keys
        clients = (ledger.column("kind", keys) == layout.SITE_HEAP) & (ledger.column("call", keys) == 0)
        mapped = _ranges([(mapping.start, mapping.end) for mapping in mappings if mapping.access[0] == "r"])
        self._roots |= clients & ((self._unused.find(starts) >= 0) | (mapped.find(starts) < 0))
        suspects = clients & ~self._roots & (self._blocks.live.sizes <= _LARGEST_CACHED)
        suspects[np.concatenate([targets for _, targets, _ in self._edges])] = False
        nodes = np.flatnonzero(suspects)
        _, groups, counts = np.unique(keys[nodes], return_inverse=True, return_counts=True)
        # The caches are small, so a group with very many suspects leaks whatever is in them.
        for node in nodes[np.argsort(counts[groups], kind="stable")[:_MOST_SUSPECTS]].tolist():
            with suppress(OSError):
                address = int(starts[node]) - _DISGUISE
                link, key = memory.words(address, 2)
                # In a thread's cache a block has a key, and a link that is mixed with its own address.
                link ^= address >> 12
                if key and link % 16 == 0 and 0 <= link <= _ADDRESS_BITS:
                    self._roots[node] = not link or mapped.find(np.array([_DISGUISE + link]))[0] >= 0
                self._roots[node] |= in_plain_thread_cache(memory, address)

    def graph(self) -> Graph:
        sources, targets, exact = map(np.concatenate, zip(*self._edges, strict=True))
        return Graph(
            self._blocks.nodes, sources, targets, exact, self._roots, self._exact_roots, self._globals
        )


def scan(ledger: Ledger, memory: ProcessMemory) -> Graph:
    """Reads the memory once.

    In a process that runs meanwhile, a pointer that is being moved can be missed.
    """
    found, heap, mappings = Scan(ledger), GlibcHeap(memory), memory.mappings()
    if not mappings:
        raise ScanError("its memory was gone")
    others = np.array([*heap.states(), *_dead_stack(mappings, int(ledger.header["exit_stack"]))], np.int64)
    found.describe(mappings, np.concatenate([others.reshape(-1, 2), heap.free_ranges()]))
    bytes_read = 0
    with mmap.mmap(-1, _CHUNK) as buffer, memoryview(buffer) as room:
        # A process must not scan this copy of its own memory, and need not scan its ledger.
        own = [np.frombuffer(room, np.uint8).ctypes.data, ledger.address] if memory.is_own else []
        for first, end in memory.written(lambda mapping: _is_searched(mapping) and mapping.start not in own):
            for start in range(first, end, _CHUNK):
                size = memory.read_into(room[: end - start], start)
                found.search(start, room[:size])
                bytes_read += size
    if not (memory.resident()[0] and bytes_read):
        raise ScanError("its memory went while it was read")
    found.search_arenas(ledger, memory)
    found.pardon_freed(ledger, memory, mappings)
    return found.graph()
