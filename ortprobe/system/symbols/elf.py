"""Reads the parts of a 64-bit ELF file that name addresses, and finds its separate debug file.

Symbol tables are searched as arrays: pyelftools takes seconds to walk those of a large library.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

DEBUG_ROOT = "/usr/lib/debug"

_MAGIC = b"\x7fELF\x02\x01"  # 64-bit, little-endian
_SECTION_HEADER = struct.Struct("<IIQQQQI20x")
SYMBOL = [("name", "<u4"), ("info", "u1"), ("other", "u1"), ("in", "<u2"), ("at", "<u8"), ("size", "<u8")]
_SHT_SYMTAB, _SHT_NOBITS, _SHT_DYNSYM = 2, 8, 11
_SHF_EXECINSTR = 4
_STT_FUNC = 2
_STB_LOCAL = 0
_UNREADABLE = (OSError, ValueError, IndexError, struct.error)


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


@dataclass(frozen=True)
class ElfFile:
    path: str
    sections: list[_Section]
    by_name: dict[bytes, _Section]

    @property
    def has_lines(self) -> bool:
        return b".debug_line" in self.by_name or b".zdebug_line" in self.by_name

    @property
    def build_id(self) -> str:
        """Hexadecimal, or empty. It follows the note's three words and the name "GNU"."""
        return self.contents(b".note.gnu.build-id")[16:].hex()

    def is_code(self, address: int) -> bool:
        return any(s.flags & _SHF_EXECINSTR and 0 <= address - s.address < s.size for s in self.sections)

    def contents(self, name: bytes) -> bytes:
        """A section's bytes, or none if it is missing or damaged."""
        try:
            return _read_section(self.path, self.by_name[name])
        except (KeyError, *_UNREADABLE):
            return b""

    def functions_at(self, addresses: list[int]) -> dict[int, str]:
        """The mangled name for each address that lies within a function symbol's size."""
        for kind in (_SHT_SYMTAB, _SHT_DYNSYM):
            for table in self.sections:
                if table.type == kind:
                    try:
                        names = _read_section(self.path, self.sections[table.link])
                        return _search(_read_section(self.path, table), names, addresses)
                    except _UNREADABLE:
                        continue
        return {}


def read_elf(path: str) -> ElfFile | None:
    """None if the file is missing, damaged or of another format."""
    try:
        if not os.path.isfile(path):  # Opening a pipe would block.
            return None
        header = _read(path, 0, 64)
        if not header.startswith(_MAGIC):
            return None
        start, count, names_index = struct.unpack_from("<Q12xHH", header, 40)
        table = _read(path, start, count * _SECTION_HEADER.size)
        sections = [_Section(*fields) for fields in _SECTION_HEADER.iter_unpack(table)]
        names = _read_section(path, sections[names_index])
        by_name = {_string(names, s.name): s for s in sections if s.type != _SHT_NOBITS}
    except _UNREADABLE:
        return None
    return ElfFile(os.path.realpath(path), sections, by_name)


def separate_debug_file(elf: ElfFile) -> ElfFile | None:
    """Look where gdb does, by build id and then by debuglink. A file from another build is passed over."""
    build_id = elf.build_id
    link = elf.contents(b".gnu_debuglink")
    for path in _debug_paths(elf.path, build_id, os.fsdecode(link.partition(b"\0")[0])):
        debug = read_elf(path)
        if debug is None or debug.path == elf.path:
            continue
        if debug.build_id == build_id if build_id else _crc(path) == link[-4:]:
            return debug
    return None


def _debug_paths(path: str, build_id: str, link: str) -> Iterator[str]:
    if build_id:
        yield f"{DEBUG_ROOT}/.build-id/{build_id[:2]}/{build_id[2:]}.debug"
    if link:
        folder = os.path.dirname(path)
        yield from (f"{folder}/{link}", f"{folder}/.debug/{link}", f"{DEBUG_ROOT}{folder}/{link}")


def _crc(path: str) -> bytes | None:
    crc = 0
    try:
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                crc = zlib.crc32(block, crc)
    except OSError:
        return None
    return crc.to_bytes(4, "little")


def _search(table: bytes, names: bytes, addresses: list[int]) -> dict[int, str]:
    import numpy  # Late, because a clean run names no address.

    symbols = numpy.frombuffer(table, dtype=SYMBOL)
    symbols = symbols[((symbols["info"] & 15) == _STT_FUNC) & (symbols["in"] != 0) & (symbols["size"] != 0)]
    symbols = symbols[numpy.argsort(symbols["at"])]
    starts = numpy.ascontiguousarray(symbols["at"])
    ends = numpy.searchsorted(starts, numpy.array(addresses, dtype=numpy.uint64), side="right")
    found = {}
    for address, end in zip(addresses, ends.tolist(), strict=True):
        if end == 0:
            continue
        first = int(numpy.searchsorted(starts, starts[end - 1]))
        aliases = [
            (info >> 4 == _STB_LOCAL, _string(names, name))
            for name, info, _, _, start, size in symbols[first:end].tolist()
            if address < start + size
        ]
        if aliases:
            # The name that people call is exported and short: malloc, not __GI___libc_malloc.
            _, best = min(aliases, key=lambda alias: (alias[0], len(alias[1]), alias[1]))
            found[address] = best.decode(errors="replace")
    return found


def _string(table: bytes, start: int) -> bytes:
    return table[start : table.index(b"\0", start)]


def _read_section(path: str, section: _Section) -> bytes:
    return b"" if section.type == _SHT_NOBITS else _read(path, section.offset, section.size)


def _read(path: str, offset: int, size: int) -> bytes:
    with open(path, "rb") as file:
        if offset + size > os.fstat(file.fileno()).st_size:
            raise ValueError("truncated")
        file.seek(offset)
        return file.read(size)
