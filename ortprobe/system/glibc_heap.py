"""glibc's heap, read from outside: the chunks that malloc holds free, and the blocks that an object reaches.

Its layout is private to glibc, so each part is checked. Where it looks different, nothing is `known`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ortprobe.system.memory_view import UNIT, AddressSpace, Amount, View, Words, scratch
from ortprobe.system.process import Mapping, ProcessMemory

# An arena's `malloc_state`, in words. Its bins start at 14, or at 3 from glibc 2.43, which has no fastbins.
_BINS_AT = (14, 3)
_FASTBINS = slice(2, 12)
# The other members, counted from the bins.
_TOP, _LAST_BIN, _NEXT, _SYSTEM_BYTES, _END = -2, 252, 256, 259, 261
# A flag of the main arena: `brk` has failed, so it goes on in mappings.
_SCATTERED = 2 << 32
# The other arenas' heaps are aligned to this. Each starts with its arena, the heap before it and its size.
_HEAP_BYTES = 64 << 20
# A chunk has two words of header. The first belongs to the block before it while that is in use.
_HEADER, _SMALLEST, _FLAGS = 16, 32, 7
# Far more than malloc makes, which is 8 for each core.
_MOST_ARENAS = 1 << 14
_OTHER_MALLOCS = re.compile(r"lib(jemalloc|tcmalloc|mimalloc)")
_BATCH = 1 << 14
# As in native/reader/heap.c.
_ROOT = np.dtype([("start", "i8"), ("size", "u4"), ("owner", "u4")])
_QUEUE = 1 << 18

# A thread's cache has a count and a list for each size. The counts have 8 bits, or 16 from glibc 2.30.
_CACHE_LISTS = 64
_CACHE_SIZES = (_HEADER + 9 * _CACHE_LISTS, _HEADER + 10 * _CACHE_LISTS)
# Each list holds 7 unless it is tuned.
_MOST_CACHED = 127

Range = tuple[int, int]


class Owner(NamedTuple):
    """The blocks at `pointers`, and all that those and the words in `ranges` lead to.

    Its blocks of `large` bytes or more are counted apart. It goes up to `deepest` steps from an object of a
    known class. A session's blocks are within 5, and each further step doubles what a stale pointer into
    one of the program's trees would take.
    """

    pointers: Sequence[int] = ()
    ranges: Sequence[Range] = ()
    large: float = np.inf
    deepest: int = 6


def other_malloc(mappings: list[Mapping]) -> str | None:
    """The name of a loaded allocator that takes the place of glibc's."""
    return next(
        (found[1] for m in mappings if (found := _OTHER_MALLOCS.match(os.path.basename(m.path)))), None
    )


def _is_writable(mapping: Mapping) -> bool:
    return mapping.access[:2] == "rw" and mapping.access[3] == "p"


class GlibcHeap:
    def __init__(self, space: AddressSpace) -> None:
        self._space = space
        self._main = self._bins = 0

    @property
    def known(self) -> bool:
        """Looks again until it has found the heap, which malloc sets up only when it is first used."""
        mappings = [] if self._main else self._space.mappings()
        for mapping in mappings:
            if _is_writable(mapping) and re.match(r"libc[.-]", os.path.basename(mapping.path)):
                self._find_main_arena(self._view(mappings), mapping)
        return bool(self._main)

    def _arenas(self, view: View) -> list[int]:
        """Only the main one, if their ring is being changed."""
        return (_ring(view, self._main, self._bins) or [self._main]) if self.known else []

    def _view(self, mappings: list[Mapping]) -> View:
        return View(self._space, ((m.start, m.end, m.end, 1, 1) for m in mappings if _is_writable(m)))

    def _find_main_arena(self, view: View, data: Mapping) -> None:
        """Its last bin is never used, so both of that bin's links lead back to the bin itself."""
        (words,) = view.gather([data.start], (data.end - data.start) // 8)
        bins = data.start + 8 * np.arange(len(words)) - _HEADER
        for index in np.flatnonzero((words[:-1] == bins[:-1]) & (words[1:] == bins[:-1]))[::-1].tolist():
            for bins_at in _BINS_AT:
                main = data.start + 8 * (index - _LAST_BIN - bins_at)
                if _ring(view, main, bins_at):
                    self._main, self._bins = main, bins_at
                    return

    def states(self) -> list[Range]:
        """Where malloc keeps the heads of its lists."""
        arenas = self._arenas(self._view(self._space.mappings()))
        return [(arena, arena + 8 * (self._bins + _END)) for arena in arenas]

    def free_ranges(self) -> Words:
        """A row of start and end for each free chunk. Leaves out each thread's small cache."""
        batches = self.walk(self._view(self._space.mappings()))
        return np.concatenate([np.zeros((0, 2), np.int64), *(batch.copy() for batch in batches)])

    def walk(self, view: View, index: Words | int = 0) -> Iterator[Words]:
        """The free ranges in batches, each valid until the next. `index` is filled for `Blocks`."""
        # An arena may be newer than the view.
        room, whole = scratch((_BATCH, 2)), self._view(self._space.mappings())
        for arena in self._arenas(whole):
            state = whole.words(arena, self._bins + _END)
            top, system_bytes = state[self._bins + _TOP], state[self._bins + _SYSTEM_BYTES]
            end = top + (whole.words(top + 8, 1)[0] & ~_FLAGS)
            if not 0 < end - top <= system_bytes:  # it has no heap yet, or has just changed
                end = top
            for span in self._heaps(whole, arena, state, end):
                rest = np.array(span)
                while rest[0] < rest[1]:
                    yield room[: view.call("ortprobe_walk_heap", rest, index, room, _BATCH)]
            yield np.array([[top + _HEADER, end]])[: int(end > top)]
            for number, head in enumerate(state[_FASTBINS] if self._bins > _FASTBINS.stop else ()):
                chunk, size = np.array([head]), _SMALLEST + 16 * number
                # A list that is being changed may have no end, but it cannot outgrow its arena.
                for _ in range(0, system_bytes if head else 0, _BATCH * size):
                    yield room[: view.call("ortprobe_follow_fastbin", chunk, size, room, _BATCH)]
                    if not chunk[0]:
                        break

    def _heaps(self, view: View, arena: int, state: list[int], end: int) -> Iterator[Range]:
        """The ranges in which an arena's chunks follow each other. Its top chunk ends at `end`."""
        if arena == self._main and state[0] & _SCATTERED:
            anonymous = (m for m in self._space.mappings() if _is_writable(m) and m.path in ("", "[heap]"))
            yield from ((m.start, m.end) for m in anonymous if m.start % _HEAP_BYTES)
        elif arena == self._main:
            yield _aligned(end - state[self._bins + _SYSTEM_BYTES]), end
        else:
            heap, header = (end - 1) & -_HEAP_BYTES, arena % _HEAP_BYTES
            for _ in range(_MOST_ARENAS):
                owner, earlier, size = view.words(heap, 3)
                if owner != arena:
                    break
                yield _aligned(heap + header + (0 if earlier else 8 * len(state))), heap + size
                heap = earlier


def _aligned(address: int) -> int:
    return address + -address % _HEADER


def _ring(view: View, main: int, bins_at: int) -> list[int]:
    """The arenas, which form a ring. Empty if they do not."""
    arenas = [main]
    while arenas[-1] and len(arenas) < _MOST_ARENAS:
        (following,) = view.words(arenas[-1] + 8 * (bins_at + _NEXT), 1)
        if following == main:
            return arenas
        arenas.append(following)
    return []


class Blocks:
    """The blocks in use, for dividing them among owners. `free` is the amount in free chunks.

    It takes 0.5 MB for each GB of the view, and up to 4 MB for each GB in which owners' blocks lie.
    """

    def __init__(self, heap: GlibcHeap, view: View, vtables: Words) -> None:
        """`vtables` ascend, and are those of the owners' classes; plus 1 for a message of protobuf."""
        index, marks = (
            scratch(view.page_count, np.uint16),
            scratch(view.page_count * UNIT // _SMALLEST // 8, np.uint8),
        )
        self._view, self._arrays = view, (index, marks, scratch(_QUEUE, _ROOT), vtables)
        self._search = np.array([0, *(array.ctypes.data for array in self._arrays), len(vtables), 0, 0, 0])
        self.free = np.zeros(2)
        for starts, ends in map(np.transpose, heap.walk(view, index)):
            self.free += view.amount(starts - _HEADER, ends - starts + _HEADER)

    def set_aside(self, pointers: ArrayLike) -> None:
        """No owner gets the blocks at these addresses, nor anything by way of them."""
        addresses = np.ascontiguousarray(pointers, np.int64)
        self._view.call("ortprobe_set_aside", self._search, addresses, len(addresses))

    def divide(self, owners: Sequence[Owner]) -> list[tuple[Amount, Amount]]:
        """The amount in each owner's small blocks, and in its large ones. The nearest owner gets a block."""

        def roots() -> Iterator[tuple[int, int, int]]:
            for number, owner in enumerate(owners):
                yield from ((pointer, 0, number) for pointer in owner.pointers)
                yield from ((start, end - start, number) for start, end in owner.ranges)

        rows, totals = np.fromiter(roots(), _ROOT), np.zeros((len(owners), 6))
        totals[:, :2] = [(owner.large, owner.deepest) for owner in owners]
        self._view.call("ortprobe_reach", self._search, rows, len(rows), totals)
        return [(total[2::2], total[3::2]) for total in totals]


def in_plain_thread_cache(memory: ProcessMemory, block: int) -> bool:
    """Whether a block is free in a thread's cache, before glibc 2.32. Its second word names the cache."""
    with suppress(OSError):
        size, _, cache = memory.words(block - 8, 3)
        cache_size, index = memory.words(cache - 8, 1)[0] & ~_FLAGS, (size & ~_FLAGS) // 16 - 2
        if cache_size not in _CACHE_SIZES or not 0 <= index < _CACHE_LISTS:
            return False
        # The heads of the lists end the cache, and each block's first word links it to the next.
        link = cache + cache_size - _HEADER - 8 * (_CACHE_LISTS - index)
        for _ in range(_MOST_CACHED):
            (link,) = memory.words(link, 1)
            if link in (block, 0):
                return link == block
    return False
