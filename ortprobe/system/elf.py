"""Reads ELF files: libraries, programs, debug files and core files.

It is written by hand because pyelftools takes 60 ms to import and seconds to walk a large symbol table.
Importing it must not import numpy: libraries are examined before a C++ library is chosen for the process.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAGIC = b"\x7fELF"
# What any method may raise for a file that is missing, damaged or of another format.
UNREADABLE = (OSError, ValueError, LookupError, ArithmeticError, struct.error)

ET_DYN, ET_CORE = 3, 4
PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_TLS = 1, 2, 3, 4, 7
DT_VERDEFNUM = 0x6FFFFFFD
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_RPATH, _DT_RUNPATH, _DT_GNU_HASH = 4, 5, 6, 15, 29, 0x6FFFFEF5
_SHT_NOBITS, _SHF_EXECINSTR = 8, 4
_MACHINES = {3: "x86", 21: "ppc64le", 22: "s390x", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_SEGMENT, _SECTION = struct.Struct("=IIQQ8xQQ8x"), struct.Struct("=IIQQQQI20x")
_SYMBOL = [("name", "u4"), ("info", "u1"), ("other", "u1"), ("section", "u2"), ("at", "u8"), ("size", "u8")]
_SYMBOL_BYTES = 24
_LONGEST_RUN_PATH = 1 << 16


class TruncatedError(ValueError):
    """The file has `size` bytes, and its headers point to `needed`."""

    def __init__(self, size: int, needed: int) -> None:
        super().__init__(f"it has {size:,} bytes and needs at least {needed:,}")


class Segment(NamedTuple):
    """A program header. `size` is the number of bytes that it has in the file."""

    type: int
    flags: int
    offset: int
    address: int
    size: int
    size_in_memory: int


class Section(NamedTuple):
    """A section header. `name` is an offset into the table of section names."""

    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


class Note(NamedTuple):
    owner: bytes
    type: int
    data: bytes


class Elf:
    """One ELF file, read on demand. Of a file that `is_foreign`, only `machine` means anything.

    It keeps no descriptor open, so it can be cached inside a process whose descriptors are being counted.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.path.isfile(path):  # opening a pipe would block
            raise FileNotFoundError(path)
        self.path, self.size = os.fspath(path), os.path.getsize(path)
        self._header = header = self.read(0, 64)
        if not header.startswith(MAGIC):
            raise ValueError(f"{path} is not an ELF file")
        self.type, number = struct.unpack_from(">HH" if header[5] == 2 else "<HH", header, 16)
        is_64_bit, ours = header[4] == 2, os.uname().machine
        self.machine = ("" if is_64_bit else "32-bit ") + _MACHINES.get(number, f"ELF machine {number}")
        self.is_foreign = not is_64_bit or (self.machine != ours and ours in _MACHINES.values())

    def read(self, offset: int, size: int) -> bytes:
        """The bytes at an offset in the file."""
        if offset + size > self.size:
            raise TruncatedError(self.size, offset + size)
        with open(self.path, "rb") as file:
            file.seek(offset)
            return file.read(size)

    def read_at(self, address: int, size: int) -> bytes:
        """The bytes at a virtual address. There are fewer than `size` where their segment ends."""
        for segment in self.segments:
            if segment.type == PT_LOAD and 0 <= (skip := address - segment.address) < segment.size:
                return self.read(segment.offset + skip, min(size, segment.size - skip))
        raise LookupError(f"{self.path} has nothing at {address:#x}")

    def contains(self, *texts: bytes) -> bool:
        """Whether any of these byte strings is anywhere in the file."""
        with open(self.path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return any(data.find(text) >= 0 for text in texts)

    # What the loader reads. It needs no section headers.

    @cached_property
    def segments(self) -> list[Segment]:
        start, count = struct.unpack_from("=32xQ16xH", self._header)
        return [Segment(*fields) for fields in _SEGMENT.iter_unpack(self.read(start, count * _SEGMENT.size))]

    def segment_contents(self, kind: int) -> list[bytes]:
        """The bytes of each segment of a type, such as `PT_INTERP`."""
        return [self.read(segment.offset, segment.size) for segment in self.segments if segment.type == kind]

    def notes(self) -> Iterator[Note]:
        """The entries of the note segments, such as a build id, or the threads of a core file."""
        for data in self.segment_contents(PT_NOTE):
            at = 0
            while at < len(data):
                owner_size, size, kind = struct.unpack_from("=III", data, at)
                start = at + 12 + owner_size + -owner_size % 4
                yield Note(data[at + 12 : start].rstrip(b"\0"), kind, data[start : start + size])
                at = start + size + -size % 4

    @cached_property
    def dynamic(self) -> dict[int, int]:
        """The values of the dynamic section, by tag."""
        return dict(struct.iter_unpack("=qQ", b"".join(self.segment_contents(PT_DYNAMIC))))

    def run_path(self) -> str:
        """Where the file asks the loader to look for its dependencies, as it is written there."""
        offset = self.dynamic.get(_DT_RUNPATH, self.dynamic.get(_DT_RPATH))
        if offset is None:
            return ""
        return string_at(self.read_at(self.dynamic[_DT_STRTAB] + offset, _LONGEST_RUN_PATH), 0)

    def exports(self, symbol: str) -> bool:
        """Whether the file itself defines `symbol` for `dlsym`."""
        name = symbol.encode()
        for index in self._hash_chain(name):
            offset, section = self._unpack("=I2xH", self.dynamic[_DT_SYMTAB] + index * _SYMBOL_BYTES)
            if section and self.read_at(self.dynamic[_DT_STRTAB] + offset, len(name) + 1) == name + b"\0":
                return True
        return False

    def _hash_chain(self, name: bytes) -> Iterator[int]:
        """The dynamic symbols that may have this name: its chain in the GNU hash table, or else all."""
        if _DT_GNU_HASH not in self.dynamic:
            yield from range(self._unpack("=4xI", self.dynamic[_DT_HASH])[0])
            return
        table = self.dynamic[_DT_GNU_HASH]
        bucket_count, first_symbol, bloom_words = self._unpack("=III", table)
        buckets = table + 16 + 8 * bloom_words
        digest = 5381
        for byte in name:
            digest = (digest * 33 + byte) & 0xFFFFFFFF
        (index,) = self._unpack("=I", buckets + 4 * (digest % bucket_count))
        while index:
            yield index
            (link,) = self._unpack("=I", buckets + 4 * (bucket_count + index - first_symbol))
            index = 0 if link & 1 else index + 1

    def _unpack(self, layout: str, address: int) -> tuple[int, ...]:
        return struct.unpack(layout, self.read_at(address, struct.calcsize(layout)))

    # What linkers and debuggers read.

    @cached_property
    def _section_table(self) -> list[Section]:
        start, count = struct.unpack_from("=40xQ12xH", self._header)
        return [Section(*fields) for fields in _SECTION.iter_unpack(self.read(start, count * _SECTION.size))]

    @cached_property
    def sections(self) -> dict[str, Section]:
        """The sections that have bytes in the file, by name."""
        table = self._section_table
        names = self._bytes_of(table[struct.unpack_from("=62xH", self._header)[0]]) if table else b""
        return {string_at(names, section.name): section for section in table if section.type != _SHT_NOBITS}

    def contents(self, name: str) -> bytes:
        """A section's bytes. Empty if the file has no such section."""
        return self._bytes_of(self.sections[name]) if name in self.sections else b""

    def is_code(self, address: int) -> bool:
        """Whether a virtual address is in an executable section."""
        return any(
            s.flags & _SHF_EXECINSTR and 0 <= address - s.address < s.size for s in self._section_table
        )

    def symbols(self, table: str) -> tuple[NDArray[Any], bytes]:
        """The rows of ".symtab" or ".dynsym", and the string table that their `name` points into."""
        import numpy

        names = (
            self._bytes_of(self._section_table[self.sections[table].link]) if table in self.sections else b""
        )
        return numpy.frombuffer(self.contents(table), _SYMBOL), names

    def _bytes_of(self, section: Section) -> bytes:
        return self.read(section.offset, section.size)


def string_at(table: bytes, start: int) -> str:
    """The text that begins at `start` and ends with a NUL."""
    return os.fsdecode(table[start : table.index(b"\0", start)])
