"""The memory that glibc's malloc holds free, read from its own lists.

The lists are private to glibc, so each link is checked. Where they look different, nothing is known.
"""

from __future__ import annotations

import errno
import os
import re
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ortprobe.system import tracer_library
from ortprobe.system.process import Mapping, ProcessMemory

# Where `malloc_state` has its members, in words, as in native/reader/free_lists.c.
_BINS, _NEXT, _STATE_WORDS = 14, 270, 275
_BIN_COUNT = 127
# A chunk has two words of header. The first belongs to the block before it while that is in use.
_HEADER = 16
# Far more than malloc makes, which is 8 for each core.
_MOST_ARENAS = 1 << 14
_OTHER_MALLOCS = re.compile(r"lib(jemalloc|tcmalloc|mimalloc)")
_USUAL_CHUNKS = 1 << 16
_FLAGS = 7

# A thread's cache has a count and a list for each size. The counts have 8 bits, or 16 from glibc 2.30.
_CACHE_LISTS = 64
_CACHE_SIZES = (_HEADER + 9 * _CACHE_LISTS, _HEADER + 10 * _CACHE_LISTS)
# Each list holds 7 unless it is tuned.
_MOST_CACHED = 127

Range = tuple[int, int]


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

    def free_ranges(self) -> NDArray[np.int64]:
        """A row of start and end for each chunk.

        Leaves out each thread's small cache, and the rest of a list that is being changed.
        """
        arenas = np.array(self._arenas(self._main), np.int64)
        count = _USUAL_CHUNKS
        while True:
            room = np.empty((2 * count, 2), np.int64)
            count = tracer_library.reader().ortprobe_free_ranges(
                arenas.ctypes.data, len(arenas), self._memory.descriptor, room.ctypes.data, len(room)
            )
            if count < 0:
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
            if count <= len(room):
                return room[:count]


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
