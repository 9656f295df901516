"""The address space of one process, through /proc."""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE = mmap.PAGESIZE
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
# pagemap has 8 bytes for each page, so a look at this much address space reads 2 MB.
_PAGEMAP_STEP = 1 << 30


class Mapping(NamedTuple):
    """`access` is as in /proc/PID/maps, such as "rw-p". The last three are bytes."""

    start: int
    end: int
    access: str
    path: str
    resident: int = 0
    anonymous: int = 0
    swapped: int = 0


class ProcessMemory:
    """Raises OSError where the system refuses. Once open, it stays readable if permissions change."""

    def __init__(self, pid: int) -> None:
        self.is_own = pid == os.getpid()
        self._folder = Path(f"/proc/{pid}")
        self._files: dict[str, int] = {}
        try:
            for name in ("mem", "pagemap", "smaps", "maps", "statm"):
                self._files[name] = os.open(self._folder / name, os.O_RDONLY)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def _lines(self, name: str) -> list[str]:
        os.lseek(self._files[name], 0, os.SEEK_SET)
        with open(self._files[name], "rb", closefd=False) as file:
            return os.fsdecode(file.read()).split("\n")[:-1]

    def resident(self) -> tuple[int, int]:
        """RSS, and how much of it is files and shared memory."""
        _, resident, shared, *_ = self._lines("statm")[0].split()
        return int(resident) * PAGE, int(shared) * PAGE

    def mappings(self, *, measured: bool = False) -> list[Mapping]:
        """With `measured`, the kernel counts the pages of each, which takes time."""
        rows: list[tuple[list[str], dict[str, str]]] = []
        for line in self._lines("smaps" if measured else "maps"):
            fields = line.split(None, 5)
            if fields[0].endswith(":"):
                rows[-1][1][fields[0]] = fields[1]
            else:
                rows.append((fields, {}))
        found = []
        for (span, access, *rest), sizes in rows:
            start, end = (int(address, 16) for address in span.split("-"))
            resident, anonymous, swapped = (
                1024 * int(sizes.get(name, 0)) for name in ("Rss:", "Anonymous:", "Swap:")
            )
            resident += 1024 * int(sizes.get("Private_Hugetlb:", 0))
            found.append(Mapping(start, end, access, "".join(rest[3:]), resident, anonymous, swapped))
        return found

    def read(self, address: int, size: int) -> bytes:
        """Raises OSError unless all of it is mapped."""
        data = os.pread(self._files["mem"], size, address) if 0 <= address < 1 << 62 else b""
        if len(data) != size:
            raise OSError(f"nothing is mapped at {address:#x}")
        return data

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}Q", self.read(address, 8 * count))

    def source(self) -> tuple[int, NDArray[np.int64]]:
        """For native code: a descriptor to read from; or -1, and rows of start, end and a copy's address."""
        return self._files["mem"], np.zeros((0, 3), np.int64)

    def read_into(self, buffer: memoryview, address: int) -> int:
        """How many bytes could be read."""
        try:
            return os.preadv(self._files["mem"], [buffer], address)
        except OSError:
            return 0

    def _pages(self, start: int, end: int) -> NDArray[np.uint64]:
        first, count = start // PAGE, -(-end // PAGE) - start // PAGE
        return np.frombuffer(
            os.pread(self._files["pagemap"], 8 * count, 8 * first).ljust(8 * count, b"\0"), np.uint64
        )

    def resident_bytes(self, start: int, end: int) -> int:
        """How much of a range is in memory."""
        present = self._pages(start, end) & _PRESENT != 0
        if not len(present):
            return 0
        return int(present.sum() * PAGE - present[0] * (start % PAGE) - present[-1] * (-end % PAGE))

    def written_ranges(self, mapping: Mapping) -> Iterator[tuple[int, int]]:
        """The parts of a mapping that the process may have stored something in."""
        for start in range(mapping.start, mapping.end, _PAGEMAP_STEP):
            pages = self._pages(start, min(start + _PAGEMAP_STEP, mapping.end))
            written = pages & (_PRESENT | _SWAPPED) != 0
            if mapping.access[3] == "p":
                written &= pages & _OF_A_FILE == 0
            edges = np.flatnonzero(np.diff(written, prepend=False, append=False))
            yield from (
                (start + first * PAGE, start + last * PAGE) for first, last in edges.reshape(-1, 2).tolist()
            )
