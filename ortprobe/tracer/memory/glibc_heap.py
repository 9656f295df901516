"""The memory that glibc's malloc holds free, read from its own lists.

The lists are private to glibc, so each link is checked. Where they look different, nothing is known.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from ortprobe.tracer.memory.process import PAGE, Mapping, ProcessMemory

# Where `malloc_state` has its members, in words. It has been like this since glibc 2.27.
_FASTBINS, _TOP, _BINS, _NEXT, _STATE_WORDS = 2, 12, 14, 270, 275
_BIN_COUNT = 127
# A chunk has two words of header. The first belongs to the block before it while that is in use.
_HEADER = 16
_FLAGS = 7
# Far more than malloc makes, which is 8 for each core.
_MOST_ARENAS = 1 << 14
_OTHER_MALLOCS = re.compile(r"lib(jemalloc|tcmalloc|mimalloc)")

# A thread's cache has a count and a list for each size. The counts have 8 bits, or 16 from glibc 2.30.
_CACHE_LISTS = 64
_CACHE_SIZES = (_HEADER + 9 * _CACHE_LISTS, _HEADER + 10 * _CACHE_LISTS)
# Each list holds 7 unless it is tuned.
_MOST_CACHED = 127

_MOST_PAGES = 4096

Range = tuple[int, int]
Reader = Callable[[int, int], Sequence[int]]


def other_malloc(mappings: list[Mapping]) -> str | None:
    """The name of a loaded allocator that takes the place of glibc's."""
    return next(
        (found[1] for m in mappings if (found := _OTHER_MALLOCS.match(os.path.basename(m.path)))), None
    )


class GlibcHeap:
    def __init__(self, memory: ProcessMemory) -> None:
        self._memory = memory
        self._main = self._find_main_arena()

    @property
    def known(self) -> bool:
        return bool(self._main)

    def _find_main_arena(self) -> int:
        """Its last bin is never used, so both of that bin's links lead back to the bin itself."""
        for mapping in self._memory.mappings():
            if mapping.access == "rw-p" and re.match(r"libc[.-]", os.path.basename(mapping.path)):
                with suppress(OSError):
                    words = np.frombuffer(
                        self._memory.read(mapping.start, mapping.end - mapping.start), np.int64
                    )
                    bins = mapping.start + 8 * np.arange(len(words)) - _HEADER
                    for index in np.flatnonzero((words[:-1] == bins[:-1]) & (words[1:] == bins[:-1]))[
                        ::-1
                    ].tolist():
                        arena: int = mapping.start + 8 * (index - _BINS - 2 * (_BIN_COUNT - 1))
                        if self._arenas(arena):
                            return arena
        return 0

    def _arenas(self, main: int) -> list[int]:
        """They form a ring. Empty if they do not."""
        arenas = [main]
        with suppress(OSError):
            while len(arenas) < _MOST_ARENAS:
                (following,) = self._memory.words(arenas[-1] + 8 * _NEXT, 1)
                if following == main:
                    return arenas
                arenas.append(following)
        return []

    def states(self) -> list[Range]:
        """Where malloc keeps the heads of its lists."""
        return [(arena, arena + 8 * _STATE_WORDS) for arena in self._arenas(self._main)]

    def free_ranges(self) -> list[Range]:
        """Leaves out each thread's small cache, and the rest of a list that is being changed."""
        found: dict[int, int] = {}
        # A copy of a page in the process that is being scanned would count as pointers.
        read = self._memory.words if self._memory.is_own else _Pages(self._memory).words
        for arena in self._arenas(self._main):
            with suppress(OSError):
                state = self._memory.words(arena, _STATE_WORDS)
                found[state[_TOP]] = read(state[_TOP], 2)[1] & ~_FLAGS
                for index in range(_BINS, _BINS + 2 * _BIN_COUNT, 2):
                    found.update(_bin(read, arena + 8 * index - _HEADER, state[index]))
                for index, first in enumerate(state[_FASTBINS:_TOP]):
                    found.update(_fastbin(read, first, 32 + 16 * index))
        return [(chunk + _HEADER, chunk + size) for chunk, size in found.items() if size > _HEADER]


class _Pages:
    """Reads each page once. Tens of thousands of small chunks can be free, many to a page."""

    def __init__(self, memory: ProcessMemory) -> None:
        self._memory = memory
        self._pages: dict[int, memoryview] = {}

    def words(self, address: int, count: int) -> Sequence[int]:
        number, offset = divmod(address, PAGE)
        if offset + 8 * count > PAGE or offset % 8:
            return self._memory.words(address, count)
        if number not in self._pages:
            if len(self._pages) == _MOST_PAGES:
                self._pages.clear()
            self._pages[number] = memoryview(self._memory.read(number * PAGE, PAGE)).cast("Q")
        return self._pages[number][offset // 8 : offset // 8 + count]


def _bin(read: Reader, head: int, chunk: int) -> Iterator[Range]:
    """Each chunk with its size."""
    previous, seen = head, {head}
    while chunk not in seen:
        _, size, following, back = read(chunk, 4)
        if back != previous:
            return
        yield chunk, size & ~_FLAGS
        seen.add(chunk)
        previous, chunk = chunk, following


def _fastbin(read: Reader, chunk: int, size: int) -> Iterator[Range]:
    seen = {0}
    with suppress(OSError):
        while chunk not in seen and chunk % 16 == 0:
            _, stored, link = read(chunk, 3)
            if stored & ~_FLAGS != size:
                return
            yield chunk, size
            seen.add(chunk)
            # From glibc 2.32 a link is mixed with its own address.
            chunk = link if _has_size(read, link, size) else link ^ (chunk + _HEADER) >> 12


def _has_size(read: Reader, chunk: int, size: int) -> bool:
    with suppress(OSError):
        return chunk % 16 == 0 and read(chunk, 2)[1] & ~_FLAGS == size
    return False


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
