"""A copy of a process's memory, so that the process can go on while the copy is searched."""

from __future__ import annotations

import ctypes
import mmap
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortprobe.ledger.scan import searched
from ortprobe.system.linux import available_memory
from ortprobe.system.process import PAGE, Mapping, ProcessMemory

# The process may grow between the estimate and the pause.
_SPARE_SHARE, _SPARE_BYTES = 1 / 8, 16 << 20
# The copy takes at most this share of the memory that is left, so that it never gets the process killed.
_MOST_OF_FREE_MEMORY = 1 / 2
# Large enough to hide the cost of a call, and small enough to keep every thread busy.
_PIECE = 8 << 20
# Beyond this many threads, the memory bus is the limit.
_MOST_THREADS = 4

_libc = ctypes.CDLL(None)
_libc.process_vm_readv.argtypes = [ctypes.c_long] * 6
_libc.process_vm_readv.restype = ctypes.c_ssize_t


class _Piece(NamedTuple):
    """A range of the process's addresses, and where in the copy it lies."""

    start: int
    end: int
    offset: int


class MemoryCopy(ProcessMemory):
    """Reads the process itself until `take` has succeeded, and the copy from then on."""

    def __init__(self, pid: int) -> None:
        self._room: mmap.mmap | None = None
        self._pieces: list[_Piece] = []
        self._starts: list[int] = []
        self._mappings: list[Mapping] = []
        self._pid = pid
        super().__init__(pid)

    def make_room(self) -> None:
        """Call it before the pause: getting fresh pages takes longer than filling them."""
        used = sum(
            (mapping.resident if mapping.access[3] == "s" else mapping.anonymous) + mapping.swapped
            for mapping in searched(self.mappings(measured=True))
        )
        size = int(used * (1 + _SPARE_SHARE)) + _SPARE_BYTES
        if size <= _MOST_OF_FREE_MEMORY * available_memory():
            with suppress(OSError):
                self._room = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
                with suppress(OSError):
                    self._room.madvise(mmap.MADV_HUGEPAGE)
                np.frombuffer(self._room, np.uint8)[::PAGE] = 0

    def take(self) -> bool:
        """Copies what a scan reads, while the process stands still. False if there is no room for it."""
        if self._room is None:
            return False
        mappings, pieces, used = self.mappings(measured=True), [], 0
        for mapping in searched(mappings):
            for first, last in self.written_ranges(mapping):
                for start in range(first, last, _PIECE):
                    end = min(start + _PIECE, last)
                    pieces.append(_Piece(start, end, used))
                    used += end - start
        if used > len(self._room):
            return False
        threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        largest_first = sorted(pieces, key=lambda piece: piece.start - piece.end)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(self._fill, (largest_first[index::threads] for index in range(threads))))
        self._mappings, self._pieces, self._starts = mappings, pieces, [piece.start for piece in pieces]
        return True

    def _fill(self, pieces: list[_Piece]) -> None:
        assert self._room is not None
        base = np.frombuffer(self._room, np.uint8).ctypes.data
        for start, end, offset in pieces:
            vectors = (ctypes.c_size_t * 4)(base + offset, end - start, start, end - start)
            ours = ctypes.addressof(vectors)
            # It is faster than /proc, but some sandboxes refuse it, and it stops at a protected page.
            done = max(_libc.process_vm_readv(self._pid, ours, 1, ours + 16, 1, 0), 0)
            if done < end - start:
                super().read_into(memoryview(self._room)[offset + done : offset + end - start], start + done)

    def _within(self, start: int, end: int) -> Iterator[_Piece]:
        first = max(bisect_right(self._starts, start) - 1, 0)
        for piece in self._pieces[first : bisect_left(self._starts, end)]:
            if (begin := max(piece.start, start)) < piece.end:
                yield _Piece(begin, min(piece.end, end), piece.offset + begin - piece.start)

    def mappings(self, *, measured: bool = False) -> list[Mapping]:
        return self._mappings or super().mappings(measured=measured)

    def written_ranges(self, mapping: Mapping) -> Iterator[tuple[int, int]]:
        if not self._mappings:
            return super().written_ranges(mapping)
        return ((start, end) for start, end, _ in self._within(mapping.start, mapping.end))

    def source(self) -> tuple[int, NDArray[np.int64]]:
        if self._room is None or not self._mappings:
            return super().source()
        pieces = np.array(self._pieces, np.int64).reshape(-1, 3)
        pieces[:, 2] += np.frombuffer(self._room, np.uint8).ctypes.data
        return -1, pieces

    def read_into(self, buffer: memoryview, address: int) -> int:
        """In the copy, a page that the process never wrote to reads as zeros."""
        if self._room is None or not self._mappings:
            return super().read_into(buffer, address)
        target, source = np.frombuffer(buffer, np.uint8), np.frombuffer(self._room, np.uint8)
        filled = 0
        for start, end, offset in self._within(address, address + len(buffer)):
            target[filled : start - address] = 0
            filled = end - address
            target[start - address : filled] = source[offset : offset + end - start]
        target[filled:] = 0
        return len(buffer)

    def read(self, address: int, size: int) -> bytes:
        if not self._mappings:
            return super().read(address, size)
        if not any(self._within(address, address + size)):
            raise OSError(f"nothing was copied at {address:#x}")
        data = bytearray(size)
        self.read_into(memoryview(data), address)
        return bytes(data)

    def close(self) -> None:
        super().close()
        self._room = None
