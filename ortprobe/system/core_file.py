"""A core file, from the kernel or from `gcore`, as the address space of the process that it was."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ortprobe.errors import UsageError
from ortprobe.system import elf
from ortprobe.system.memory_view import LARGEST_PIECE, UNIT
from ortprobe.system.process import Mapping

_NT_PRPSINFO, _NT_FILE = 3, 0x46494C45
_PROCESS = struct.Struct("=24xi12x16s80s")
_MAKE_ONE = "make one with: gcore PID"


class CoreFile:
    """Raises `UsageError` for a file that is no whole core. The process's files are looked for under `root`.

    A core does not say which pages were resident, so those that hold anything count as that.
    """

    def __init__(self, path: str, root: str = "") -> None:
        self.root, self.is_own = root, False
        try:
            core = elf.Elf(path)
            if core.type != elf.ET_CORE:
                raise UsageError(f"{path} is a program or a library, not a core file", _MAKE_ONE)
            if core.is_foreign:
                raise UsageError(f"{path} is a core file from {core.machine}", "inspect it on such a machine")
            if core.size < (needed := max(segment.offset + segment.size for segment in core.segments)):
                raise elf.TruncatedError(core.size, needed)
            notes = {note.type: note.data for note in core.notes() if note.owner == b"CORE"}
            self.pid, program, arguments = _PROCESS.unpack(notes[_NT_PRPSINFO])
            files = _mapped_files(notes[_NT_FILE])
            self.descriptor = os.open(path, os.O_RDONLY)
        except elf.TruncatedError as error:
            remedy = "check `ulimit -c` and the free space where it was written, and make it again"
            raise UsageError(f"the core file {path} is cut short: {error}", remedy) from None
        except OSError as error:
            reason = error.strerror or "it is no file"
            raise UsageError(f"cannot read {path}: {reason}", "give a process id or a core file") from None
        except elf.UNREADABLE:
            remedy = f"{_MAKE_ONE}; or unpack systemd's with: coredumpctl dump -o FILE"
            raise UsageError(f"{path} is not a core file, or is damaged", remedy) from None
        self.program = os.fsdecode(program.partition(b"\0")[0])
        self.arguments = os.fsdecode(arguments.partition(b"\0")[0]).split()
        self._segments = [s for s in core.segments if s.type == elf.PT_LOAD and s.address < 1 << 62]
        self._segments.sort(key=lambda segment: segment.address)
        self._starts = np.array([segment.address for segment in self._segments])
        # The kernel leaves a hole for each page that was never touched, unless it writes to a pipe.
        self._has_holes = os.lseek(self.descriptor, 0, os.SEEK_HOLE) < core.size
        # `gcore` has no segment for a mapping that it leaves out.
        for segment in self._segments:
            access = "".join(letter if segment.flags & 4 >> bit else "-" for bit, letter in enumerate("rwx"))
            known = files.get(segment.address, Mapping(segment.address, 0, "", ""))
            end = segment.address + segment.size_in_memory
            files[segment.address] = known._replace(end=end, access=access + "p")
        self._mappings = sorted(files.values())

    def close(self) -> None:
        os.close(self.descriptor)

    def _dumped(self, address: int) -> tuple[int, int]:
        """Where an address is in the file, and how many bytes of its segment follow."""
        if (index := int(self._starts.searchsorted(address, "right")) - 1) < 0:
            return 0, 0
        skip = address - self._segments[index].address
        return self._segments[index].offset + skip, max(self._segments[index].size - skip, 0)

    def offset_of(self, address: int) -> int:
        return self._dumped(address)[0]

    def read(self, address: int, size: int) -> bytes:
        """Raises OSError unless all of it is in the core."""
        offset, room = self._dumped(address)
        if room < size:
            raise OSError(f"the core has nothing at {address:#x}")
        return os.pread(self.descriptor, size, offset)

    def mappings(self, *, measured: bool = False) -> list[Mapping]:
        if not measured:
            return self._mappings
        sizes = (sum(end - start for start, end in self.written_ranges(each)) for each in self._mappings)
        return [
            mapping._replace(resident=size, anonymous=size, private=size, proportional=size)
            for mapping, size in zip(self._mappings, sizes, strict=True)
        ]

    def share_of(self, mapping: Mapping, start: int, end: int) -> float:
        return 1

    def written_ranges(self, mapping: Mapping) -> Iterator[tuple[int, int]]:
        at, room = self._dumped(mapping.start)
        end, shift = at + room, mapping.start - at
        with suppress(OSError):  # there is no more data
            while (at := os.lseek(self.descriptor, at, os.SEEK_DATA)) < end:
                at -= (at + shift) % UNIT
                size = min(os.lseek(self.descriptor, at + UNIT - 1, os.SEEK_HOLE), end) - at
                size += -size % UNIT
                for first, last in [(at, at + size)] if self._has_holes else self._not_zeros(at, at + size):
                    yield first + shift, last + shift
                at += size

    def _not_zeros(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        for at in range(start, end, LARGEST_PIECE):
            words = np.frombuffer(os.pread(self.descriptor, min(LARGEST_PIECE, end - at), at), np.int64)
            written = words.reshape(-1, UNIT // 8).any(axis=1)
            edges = np.flatnonzero(np.diff(written, prepend=False, append=False)) * UNIT + at
            yield from zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True)


def _mapped_files(note: bytes) -> dict[int, Mapping]:
    """The mappings of files, by their start."""
    count, page = struct.unpack_from("=QQ", note)
    places, paths = note[16 : 16 + 24 * count], note[16 + 24 * count :].split(b"\0")
    return {
        start: Mapping(start, end, "r--p", os.fsdecode(path), offset=first_page * page)
        for (start, end, first_page), path in zip(struct.iter_unpack("=QQQ", places), paths, strict=False)
    }
