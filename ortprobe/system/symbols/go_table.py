"""Reads lines from the table that Go keeps for its own tracebacks, which even a stripped program has.

This is the layout of Go 1.18 and later. An inlined call has its own line, under the name of the function
that it was inlined into.
"""

from __future__ import annotations

import os
import struct
from bisect import bisect_right

from ortprobe.system.symbols.elf import ElfFile
from ortprobe.system.symbols.source_line import SourceLine

_SECTIONS = (b".gopclntab", b".data.rel.ro.gopclntab")
_MAGICS = (0xFFFFFFF0, 0xFFFFFFF1)
_HEADER = struct.Struct("<I2xBx8Q")
# A function's name, its tables of files and lines, and its compilation unit.
_FUNCTION = struct.Struct("<4xi12xII4xI")


class _Table:
    def __init__(self, data: bytes) -> None:
        self._data = data
        magic, self._step, count, _, self._text, *offsets = _HEADER.unpack_from(data)
        if magic not in _MAGICS or not self._text:
            raise ValueError("another layout")
        self._names, self._units, self._files, self._values, self._functions = offsets
        # One more entry than functions: the last is where the code ends.
        pairs = struct.unpack_from(f"<{2 * count + 1}I", data, self._functions)
        self._entries, self._records = pairs[::2], pairs[1::2]

    def _string(self, at: int) -> str:
        return os.fsdecode(self._data[at : self._data.index(0, at)])

    def _number(self, at: int) -> tuple[int, int]:
        """A varint, and where it ends."""
        value = shift = 0
        while True:
            byte = self._data[at]
            value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
            if byte < 0x80:
                return value, at

    def _value(self, table: int, distance: int) -> int:
        """Each step of a table changes the value, and says for how many instructions it then holds."""
        at, value = self._values + table, -1
        while distance >= 0:
            change, at = self._number(at)
            length, at = self._number(at)
            value += ~(change >> 1) if change & 1 else change >> 1
            distance -= max(length, 1) * self._step
        return value

    def line(self, address: int) -> SourceLine | None:
        index = bisect_right(self._entries, address - self._text) - 1
        if not 0 <= index < len(self._records):
            return None
        name, files, lines, unit = _FUNCTION.unpack_from(self._data, self._functions + self._records[index])
        if not (files and lines):
            return None
        distance = address - self._text - self._entries[index]
        (file,) = struct.unpack_from(
            "<I", self._data, self._units + 4 * (unit + self._value(files, distance))
        )
        return SourceLine(
            self._string(self._names + name), self._string(self._files + file), self._value(lines, distance)
        )


def read_places(elf: ElfFile, addresses: list[int]) -> dict[int, list[SourceLine]]:
    """Nothing for a file that has no such table, or a damaged one."""
    data = next(filter(None, map(elf.contents, _SECTIONS)), None)
    try:
        table = _Table(data) if data else None
        return {address: [line] for address in addresses if table and (line := table.line(address))}
    except (ValueError, IndexError, OverflowError, struct.error):
        return {}
