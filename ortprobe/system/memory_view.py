"""Reads a process's memory or a core file's in bulk, and tells how much of any range is resident."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ortprobe.system import tracer_library
from ortprobe.system.process import Mapping

Words = NDArray[np.int64]
# Resident bytes, then the share of them that is charged to this process: its part of PSS.
Amount = NDArray[np.float64]

# As in native/reader/view.h.
UNIT = 4096
_CACHE_BYTES = 512 * (8 + UNIT)
_PIECE = np.dtype(
    [
        *((name, "i8") for name in ("start", "end", "limit", "offset", "page")),
        ("resident", "f8"),
        ("share", "f8"),
    ]
)
# A piece is read at once, and fits a processor's cache. All its pages count as equally shared.
LARGEST_PIECE = 1 << 19


class AddressSpace(Protocol):
    """A process, or a core file. Its memory is in the file `descriptor`, and its files are under `root`."""

    descriptor: int
    root: str
    is_own: bool

    def offset_of(self, address: int) -> int: ...

    def mappings(self, *, measured: bool = False) -> list[Mapping]: ...

    def written_ranges(self, mapping: Mapping) -> Iterator[tuple[int, int]]: ...

    def share_of(self, mapping: Mapping, start: int, end: int) -> float: ...

    def read(self, address: int, size: int) -> bytes: ...


def scratch(shape: int | tuple[int, ...], dtype: Any = np.int64) -> NDArray[Any]:
    """Zeros that take memory only where they are written, and that leave nothing behind in the heap.

    In a process that reads itself, a copy that was left there would be taken for the real thing.
    """
    count = int(np.prod(shape))
    pages = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), mmap.MAP_PRIVATE)
    return np.frombuffer(pages, dtype, count).reshape(shape)


@functools.cache
def _function(name: str) -> Any:
    function = getattr(tracer_library.reader(), name)
    function.restype = ctypes.c_size_t
    return function


class View:
    """The parts of an address space that may be read. Anything else reads as zeros."""

    def __init__(
        self,
        space: AddressSpace,
        ranges: Iterable[tuple[int, int, int, float, float]],
        *,
        shares: bool = False,
    ) -> None:
        """`ranges` ascend: start, end, the mapping's end, and the fractions that are resident and charged."""
        self.space, self._shares = space, shares
        rows = ((*span, space.offset_of(span[0]), 0, resident, share) for *span, resident, share in ranges)
        self.pieces = pieces = np.fromiter(rows, _PIECE)
        self._starts, self._ends = pieces["start"].copy(), pieces["end"].copy()
        pages = (self._ends - self._starts) // UNIT
        pieces["page"] = np.cumsum(pages) - pages
        self.page_count = int(pages.sum())
        self._cache, self._buffer = scratch(_CACHE_BYTES, np.uint8), scratch(LARGEST_PIECE // 8)
        self._view = np.array([space.descriptor, pieces.ctypes.data, len(pieces), self._cache.ctypes.data])
        read = _function("ortprobe_read")
        read.argtypes = [ctypes.c_ssize_t] * 4
        self._read = functools.partial(read, self._view.ctypes.data, self._buffer.ctypes.data)

    @classmethod
    def of_written(cls, space: AddressSpace, mappings: Iterable[Mapping], *, shares: bool) -> View:
        """Only the pages that hold something, so that cost follows memory and not address space.

        Without `shares`, every resident page is charged to this process in full.
        """

        def ranges() -> Iterator[tuple[int, int, int, float, float]]:
            for mapping in mappings:
                written = np.fromiter(space.written_ranges(mapping), (np.int64, 2))
                held = mapping.resident if mapping.access[3] == "s" else mapping.anonymous
                # The rest is swapped out, or is the kernel's page of zeros.
                resident = min(held / max(int(np.diff(written).sum()), 1), 1)
                for first, last in written:
                    for start in range(first, last, LARGEST_PIECE):
                        end = min(start + LARGEST_PIECE, int(last))
                        share = space.share_of(mapping, start, end) if shares else 1
                        yield start, end, mapping.end, resident, resident * share

        return cls(space, ranges(), shares=shares)

    def call(self, name: str, *arguments: NDArray[Any] | int) -> int:
        """Calls a function of native/reader/. An array is passed by its address."""
        words = (each if isinstance(each, int) else each.ctypes.data for each in (self._view, *arguments))
        return int(_function(name)(*map(ctypes.c_size_t, words)))

    def gather(self, addresses: ArrayLike, width: int) -> Words:
        """A row of `width` words from each address."""
        starts = np.ascontiguousarray(addresses, np.int64)
        rows: Words = scratch((len(starts), width))
        self.call("ortprobe_gather", starts, len(starts), width, rows)
        return rows

    def words(self, address: int, count: int) -> list[int]:
        """A session takes hundreds of these, so it has a short way into the library."""
        self._read(address, count)
        words: list[int] = self._buffer[:count].tolist()
        return words

    def contents(self, piece: int) -> Words:
        """The words of a piece, until the next read. There are fewer where it has been unmapped."""
        start, end, _, offset, *_ = self.pieces[piece].item()
        try:
            size = os.preadv(self.space.descriptor, [self._buffer[: (end - start) // 8].data], offset)
        except OSError:
            size = 0
        return self._buffer[: size // 8]

    @functools.cached_property
    def _totals(self) -> tuple[Amount, Amount]:
        """Each piece's two fractions, and the amount in all the pieces before it."""
        fractions = np.stack([self.pieces["resident"], self.pieces["share"]], axis=1)
        amounts = fractions * (self._ends - self._starts)[:, None]
        return fractions, np.cumsum(amounts, axis=0) - amounts

    def amounts(self, starts: ArrayLike, sizes: ArrayLike) -> Amount:
        """A row with the amount of each range."""
        fractions, before = self._totals

        def below(addresses: Words) -> Amount:
            piece = np.maximum(self._starts.searchsorted(addresses, "right") - 1, 0)
            inside = np.clip(addresses, self._starts[piece], self._ends[piece]) - self._starts[piece]
            return np.asarray(before[piece] + fractions[piece] * inside[:, None])

        first = np.asarray(starts, np.int64)
        return below(first + np.asarray(sizes, np.int64)) - below(first)

    def amount(self, starts: ArrayLike, sizes: ArrayLike) -> Amount:
        return np.asarray(self.amounts(starts, sizes).sum(axis=0))

    def amount_in(self, mappings: Iterable[Mapping]) -> Amount:
        """As the kernel counts it, whether or not they are in the view."""
        rows = [(each.resident, each.proportional if self._shares else each.resident) for each in mappings]
        return np.asarray(np.reshape(rows, (-1, 2)).sum(axis=0, dtype=float))

    def amount_of_files(self, mappings: Iterable[Mapping]) -> Amount:
        """Without the pages that the process has changed in its private mapping, and which are its own."""
        rows = (self.amount_in([m]) * (1 - m.anonymous / m.resident) for m in mappings if m.resident)
        return sum(rows, np.zeros(2))
