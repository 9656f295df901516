"""The address space of one process, through /proc."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import struct
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortprobe.system.linux import available_memory, open_memory, status_field
from ortprobe.text import size as size_text

PAGE = mmap.PAGESIZE

_PRESENT, _SWAPPED, _OF_A_FILE, _NOT_SHARED = (np.uint64(1 << bit) for bit in (63, 62, 61, 56))
# pagemap has 8 bytes for each page, so a look at this much address space reads 512 kB.
_PAGEMAP_STEP = 1 << 28
# The request that lists pages and skips the holes between them, from Linux 6.7; and its kinds of page.
_PAGEMAP_SCAN = 0xC0606610
_IS_FILE, _IS_PRESENT, _IS_SWAPPED, _IS_ZERO = 4, 8, 16, 32
# The kernel holds up the process's own calls of mmap while it lists pages, so it lists few at a time.
_PAGES_AT_ONCE, _RANGES_AT_ONCE = 1 << 14, 512
# Without pagemap, pages that hold nothing are read too. Beyond this many bytes of them in one mapping that
# takes too much memory, where reading a page makes it resident; and elsewhere too much time.
_MOST_MADE_RESIDENT, _MOST_READ_IN_VAIN = 1 << 30, 16 << 30
_READ_STEP = 1 << 20
# Without pagemap, one reading of smaps serves all the questions of this many seconds.
_SMAPS_SECONDS = 0.1
# The lines of smaps that each of a mapping's amounts is the sum of.
_AMOUNTS = {
    "Rss:": "resident",
    "Private_Hugetlb:": "resident",
    "Anonymous:": "anonymous",
    "Swap:": "swapped",
    "Private_Clean:": "private",
    "Private_Dirty:": "private",
    "Pss:": "proportional",
}


class Mapping(NamedTuple):
    """`access` is as in /proc/PID/maps, such as "rw-p". `offset` is into the file.

    The fields after that are in bytes. `private` is resident and not shared, and `proportional` is PSS.
    """

    start: int
    end: int
    access: str
    path: str
    offset: int = 0
    resident: int = 0
    anonymous: int = 0
    swapped: int = 0
    private: int = 0
    proportional: int = 0

    @property
    def held(self) -> int:
        """How many of its bytes the process may have stored something in."""
        is_counted = self.access[3] == "p" and "hugepage" not in self.path
        return self.swapped + (self.anonymous if is_counted else self.resident)


class ProcessMemory:
    """Reads a process's memory, without stopping it or ending the sharing of any page.

    Raises OSError where the system refuses. Once open, it stays readable if permissions change. `opener` is
    for systems that let only an ancestor open a process's memory.
    """

    def __init__(self, pid: int, opener: Callable[[int], int] = open_memory) -> None:
        self.is_own, self.root = pid == os.getpid(), f"/proc/{pid}/root"
        self._files: dict[tuple[int, str], int] = {}
        self._tasks: list[int] = []
        self._opener, self._pagemap = opener, -1
        self._estimate: _WithoutPagemap | None = None
        try:
            self.descriptor = self._files[pid, "mem"] = opener(pid)
            try:
                self._pagemap = self._files[pid, "pagemap"] = os.open(f"/proc/{pid}/pagemap", os.O_RDONLY)
            except (FileNotFoundError, PermissionError):
                self._estimate = _WithoutPagemap(self)
            self.follow(pid)
        except OSError:
            self.close()
            raise

    def follow(self, pid: int) -> None:
        """From now on asks this process about the memory, which it shares.

        It may be the one to live longer.
        """
        if pid not in self._tasks:
            for name in ("smaps", "maps", "statm"):
                self._files[pid, name] = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
            self._tasks.insert(0, pid)
            # In gVisor the descriptor stands for the task, and reads nothing once that has ended.
            if self._estimate and (pid, "mem") not in self._files:
                self._files[pid, "mem"] = self._opener(pid)

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])
        self._tasks = []

    def _lines(self, name: str) -> Iterator[str]:
        """The lines of a file of the first task that still has the memory."""
        for pid in self._tasks:
            with suppress(ProcessLookupError), open(self._files[pid, name], "rb", closefd=False) as file:
                file.seek(0)
                if file.peek(2)[:2] not in (b"", b"0 "):
                    self.descriptor = self._files.get((pid, "mem"), self.descriptor)
                    yield from (os.fsdecode(line[:-1]) for line in file)
                    return

    def resident(self) -> tuple[int, int]:
        """RSS, and how much of it is files and shared memory."""
        _, resident, shared, *_ = next(self._lines("statm"), "0 0 0").split()
        return int(resident) * PAGE, int(shared) * PAGE

    def highest(self) -> int:
        """The most RSS that the kernel has counted, or 0 if it does not say."""
        for pid in self._tasks:
            with suppress(OSError):
                if kilobytes := status_field(pid, "VmHWM"):
                    return 1024 * int(kilobytes)
        return 0

    def mappings(self, *, measured: bool = False) -> list[Mapping]:
        """Its mappings. With `measured`, the kernel counts the pages of each, which takes time."""
        found: list[Mapping] = []
        for line in self._lines("smaps" if measured else "maps"):
            first, *rest = line.split(None, 5)
            if not first.endswith(":"):
                start, end, offset = (int(number, 16) for number in (*first.split("-"), rest[1]))
                found.append(Mapping(start, end, rest[0], "".join(rest[4:]), offset))
            elif (name := _AMOUNTS.get(first)) and rest[0] != "0":
                found[-1] = found[-1]._replace(**{name: getattr(found[-1], name) + 1024 * int(rest[0])})
        # [vsyscall] lies beyond the addresses that the kernel accepts.
        return [mapping for mapping in found if mapping.end < 1 << 62]

    def read(self, address: int, size: int) -> bytes:
        """The bytes at an address. Raises OSError unless all of them are mapped."""
        data = os.pread(self.descriptor, size, address) if 0 <= address < 1 << 62 else b""
        if len(data) != size:
            raise OSError(f"nothing is mapped at {address:#x}")
        return data

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}Q", self.read(address, 8 * count))

    def read_into(self, buffer: memoryview, address: int) -> int:
        """Fills a buffer, and returns how many bytes could be read."""
        try:
            return os.preadv(self.descriptor, [buffer], address)
        except OSError:
            return 0

    def _pages(self, start: int, end: int) -> NDArray[np.uint64]:
        first, count = start // PAGE, -(-end // PAGE) - start // PAGE
        return np.frombuffer(os.pread(self._pagemap, 8 * count, 8 * first).ljust(8 * count, b"\0"), np.uint64)

    def resident_bytes(self, start: int, end: int) -> int:
        """How much of a range is in memory."""
        if self._estimate:
            return self._estimate.resident_bytes(start, end)
        pages = self._pages(start, end)
        present = pages & _PRESENT != 0
        if not len(present):
            return 0
        # A page that was only read, as by gcore, is the kernel's page of zeros. It looks like a shared one.
        if (pages[present] & _NOT_SHARED == 0).any() and self._skips_holes:
            base = start - start % PAGE
            for first, last in self._scanned(base, base + len(pages) * PAGE, 0, _IS_ZERO):
                present[(first - base) // PAGE : (last - base) // PAGE] = False
        return int(present.sum() * PAGE - present[0] * (start % PAGE) - present[-1] * (-end % PAGE))

    def written(self, wanted: Callable[[Mapping], bool]) -> Iterator[tuple[int, int]]:
        """The ranges of the `wanted` mappings that the process may have stored something in."""
        for mapping in filter(wanted, self.mappings(measured=not self._skips_holes)):
            if mapping.access[3] == "p" or mapping.access[1] == "w":
                yield from self.written_ranges(mapping)

    def written_ranges(self, mapping: Mapping) -> Iterator[tuple[int, int]]:
        """The same for one mapping, which must have been measured."""
        if self._estimate:
            return self._estimate.written_ranges(mapping)
        return self._listed(mapping) if self._skips_holes else self._searched(mapping)

    def share_of(self, mapping: Mapping, start: int, end: int) -> float:
        """The fraction of a written range that PSS charges to this process.

        Which of its pages are shared is known. By how many is known only on average, for the whole mapping.
        """
        if mapping.private >= mapping.resident:
            return 1
        if self._estimate:
            return mapping.proportional / mapping.resident
        alone = float(np.mean(self._pages(start, end) & _NOT_SHARED != 0))
        shared = (mapping.proportional - mapping.private) / (mapping.resident - mapping.private)
        return alone + (1 - alone) * shared

    def offset_of(self, address: int) -> int:
        """Where an address is in the file `descriptor`."""
        return address

    @cached_property
    def _skips_holes(self) -> bool:
        with suppress(OSError):
            return not self._estimate and not list(self._listed(Mapping(0, PAGE, "---p", "")))
        return False

    def _listed(self, mapping: Mapping) -> Iterator[tuple[int, int]]:
        unwanted = _IS_ZERO | (_IS_FILE if mapping.access[3] == "p" else 0)
        return self._scanned(mapping.start, mapping.end, unwanted, _IS_PRESENT | _IS_SWAPPED)

    def _scanned(self, start: int, end: int, unwanted: int, wanted: int) -> Iterator[tuple[int, int]]:
        """The ranges of pages that are of one of the `wanted` kinds, and of none of the `unwanted`."""
        ranges = (ctypes.c_uint64 * (3 * _RANGES_AT_ONCE))()
        while start < end:
            where = (start, end, 0, ctypes.addressof(ranges), _RANGES_AT_ONCE, _PAGES_AT_ONCE)
            request = bytearray(struct.pack("<12Q", 96, 0, *where, unwanted, unwanted, wanted, 0))
            count = fcntl.ioctl(self._pagemap, _PAGEMAP_SCAN, request)
            yield from ((ranges[3 * index], ranges[3 * index + 1]) for index in range(count))
            if not count:
                return
            start = max(struct.unpack_from("<Q", request, 32)[0], ranges[3 * count - 2])

    def _searched(self, mapping: Mapping) -> Iterator[tuple[int, int]]:
        """Looks at each page in turn, until it has found as many as the mapping has."""
        is_private = mapping.access[3] == "p"
        left = mapping.held
        for start in range(mapping.start, mapping.end if left else 0, _PAGEMAP_STEP):
            pages = self._pages(start, min(start + _PAGEMAP_STEP, mapping.end))
            written = pages & (_PRESENT | _SWAPPED) != 0
            if is_private:
                written &= pages & _OF_A_FILE == 0
            edges = np.flatnonzero(np.diff(written, prepend=False, append=False)).reshape(-1, 2)
            yield from ((start + first * PAGE, start + last * PAGE) for first, last in edges.tolist())
            # A page that was only read is present and not counted, so the search ends in a step that has
            # none.
            left -= int(written.sum()) * PAGE
            if left <= 0 and not written.any():
                return


class _WithoutPagemap:
    """Answers from smaps, which says how much of each mapping is resident, and not where, as in gVisor."""

    def __init__(self, memory: ProcessMemory) -> None:
        self._memory = memory
        self._mappings: list[Mapping] = []
        self._valid_until = 0.0

    def _overlapping(self, start: int, end: int) -> list[Mapping]:
        if time.monotonic() > self._valid_until:
            self._mappings = self._memory.mappings(measured=True)
            self._valid_until = time.monotonic() + _SMAPS_SECONDS
        first = bisect_right(self._mappings, start, key=lambda mapping: mapping.end)
        return self._mappings[
            first : bisect_right(self._mappings, end - 1, key=lambda mapping: mapping.start)
        ]

    def resident_bytes(self, start: int, end: int) -> int:
        """Takes a mapping's resident pages to be spread evenly."""
        if not self._overlapping(start, start + 1):
            self._valid_until = 0
        return sum(
            (min(end, each.end) - max(start, each.start)) * each.resident // (each.end - each.start)
            for each in self._overlapping(start, end)
        )

    def written_ranges(self, mapping: Mapping) -> Iterator[tuple[int, int]]:
        """One range that has all that the mapping holds. Raises OSError if reading it costs too much."""
        if not mapping.held:
            return
        size = mapping.end - mapping.start
        if size - mapping.held > _READ_STEP and not mapping.path.startswith("/"):
            is_stack = mapping.path == "[stack]" or self._follows_guard(mapping)
            size = self._used_size(mapping, is_stack)
            if is_stack:
                yield mapping.end - size, mapping.end
                return
        yield mapping.start, mapping.start + size

    def _follows_guard(self, mapping: Mapping) -> bool:
        """A larger mapping without access is no guard, but the rest of a heap."""
        below = self._overlapping(mapping.start - 1, mapping.start)
        return any(each.access == "---p" and each.end - each.start <= _READ_STEP for each in below)

    def _used_size(self, mapping: Mapping, is_stack: bool) -> int:
        """How far a mapping is in use: a stack from its end, and any other from its start."""
        size = mapping.end - mapping.start
        if _reading_makes_resident():
            # So if reading as much as is resident adds nothing, that was the resident part.
            before = self._memory.resident()[0]
            sum(self._data_in_steps(mapping, mapping.held, is_stack))
            if self._memory.resident()[0] == before or not self._has_grown(mapping):
                return mapping.held
            if size - mapping.held <= min(_MOST_MADE_RESIDENT, available_memory() // 2):
                return size
        else:
            most, left = min(size, mapping.held + _MOST_READ_IN_VAIN), mapping.held
            for steps, found in enumerate(self._data_in_steps(mapping, most, is_stack), 1):
                if (left := left - found) <= 0:
                    return min(steps * _READ_STEP, size)
            if most == size:
                return size
        raise OSError(
            errno.ENOMEM,
            f"there is no /proc/PID/pagemap to tell what a sparse mapping of {size_text(size)} holds",
        )

    def _has_grown(self, mapping: Mapping) -> bool:
        self._valid_until = 0
        now = self._overlapping(mapping.start, mapping.end)
        return [(each.start, each.end, each.held) for each in now] != [
            (mapping.start, mapping.end, mapping.held)
        ]

    def _data_in_steps(self, mapping: Mapping, size: int, backwards: bool) -> Iterator[int]:
        """Reads `size` bytes from one end. For each step, gives the bytes in pages that are not all zeros."""
        # Unmapped afterwards: in a process that reads itself, a copy would count as pointers.
        buffer = memoryview(mmap.mmap(-1, _READ_STEP))
        for done in range(0, size, _READ_STEP):
            step = min(_READ_STEP, size - done)
            start = mapping.end - done - step if backwards else mapping.start + done
            pages = self._memory.read_into(buffer[:step], start) // PAGE
            words = np.frombuffer(buffer[: pages * PAGE], np.uint64).reshape(pages, PAGE // 8)
            yield int(words.any(axis=1).sum()) * PAGE


@cache
def _reading_makes_resident() -> bool:
    """Whether reading a page that was never used takes memory, as in gVisor. Linux shows a page of zeros."""
    # Read-only, so that the kernel does not join it to a mapping that another thread is filling.
    unused = np.frombuffer(mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
    with closing(ProcessMemory(os.getpid())) as own:
        address = unused.ctypes.data
        own.read(address, 1)
        return any(each.held for each in own.mappings(measured=True) if each.start <= address < each.end)
