"""Finds lines in the table that Go keeps for its own tracebacks, which even a stripped program has."""

from __future__ import annotations

import struct
from bisect import bisect_right
from contextlib import suppress
from typing import NamedTuple

from ortprobe.system.elf import UNREADABLE, Elf, string_at
from ortprobe.system.symbols.lines import SourceLine

_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab")
_HEADER = struct.Struct("<I2xBx8Q")
# The runtime's PCDATA_InlTreeIndex and FUNCDATA_InlTree.
_INLINED_AT, _INLINED_CALLS = 2, 3
_ABSENT = 0xFFFFFFFF
_TEXT_IN_MODULE = 22 * 8


class _Layout(NamedTuple):
    """`function` reads the fields of `_Function`, and `call` an inlined call's name and its caller's address.

    `data_in_module` is where the runtime's `moduledata` has the address of the functions' data.
    """

    function: struct.Struct
    call: struct.Struct
    data_in_module: int


# By the table's magic number: from Go 1.18, and from 1.20.
_LAYOUTS = {
    0xFFFFFFF0: _Layout(struct.Struct("<4xi12x4I3xB"), struct.Struct("<12xii"), 38 * 8),
    0xFFFFFFF1: _Layout(struct.Struct("<4xi12x4I7xB"), struct.Struct("<4xii4x"), 40 * 8),
}


class _Function(NamedTuple):
    """A function's record. The offsets of `tables` further tables follow it, and then those of its `data`."""

    name: int
    files: int
    lines: int
    tables: int
    unit: int
    data: int


def go_lines(elf: Elf, addresses: list[int]) -> dict[int, list[SourceLine]]:
    """The lines of `addresses`, innermost inlined call first."""
    name = next((name for name in _SECTIONS if name in elf.sections), None)
    if not name:
        return {}
    table = _Table(elf, name)
    return {address: lines for address in addresses if (lines := table.lines(address))}


class _Table:
    """Go's pclntab, in the layout of Go 1.18 and later."""

    def __init__(self, elf: Elf, section: str) -> None:
        self._elf, self._data = elf, elf.contents(section)
        magic, self._step, count, _, self._text, *offsets = _HEADER.unpack_from(self._data)
        self._names, self._units, self._files, self._values, self._functions = offsets
        self._module = elf.contents(".go.module") or self._find_module(elf.sections[section].address)
        if self._module and not self._text:
            # From Go 1.26 only the runtime's `moduledata` says where the code starts.
            (self._text,) = struct.unpack_from("<Q", self._module, _TEXT_IN_MODULE)
        if magic not in _LAYOUTS or not self._text:
            raise ValueError("another layout")
        self._layout = _LAYOUTS[magic]
        # One more entry than functions: the last is where the code ends.
        pairs = struct.unpack_from(f"<{2 * count + 1}I", self._data, self._functions)
        self._entries, self._records = pairs[::2], pairs[1::2]

    def _find_module(self, table: int) -> bytes:
        """Before Go 1.26 `moduledata` has no section. It starts by pointing to the table and its names."""
        data = self._elf.contents(".noptrdata")
        start = data.find(struct.pack("<2Q", table, table + self._names))
        return data[start:] if start >= 0 else b""

    def _number(self, at: int) -> tuple[int, int]:
        """A varint, and where it ends."""
        value = shift = 0
        while True:
            byte = self._data[at]
            value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
            if byte < 0x80:
                return value, at

    def _value(self, table: int, distance: int) -> int:
        """The value at `distance` into a function. Each step changes it, and says how far it holds."""
        at, value = self._values + table, -1
        while distance >= 0:
            change, at = self._number(at)
            length, at = self._number(at)
            value += ~(change >> 1) if change & 1 else change >> 1
            distance -= max(length, 1) * self._step
        return value

    def _offset(self, at: int, index: int) -> int:
        return int(struct.unpack_from("<I", self._data, at + 4 * index)[0])

    def _inlined(self, function: _Function, end: int, distance: int) -> list[tuple[int, int]]:
        """The name of each call that is inlined at `distance`, and the distance of its caller's line.

        `end` is where the function's record ends.
        """
        if function.tables <= _INLINED_AT or function.data <= _INLINED_CALLS:
            return []
        table, tree = self._offset(end, _INLINED_AT), self._offset(end, function.tables + _INLINED_CALLS)
        if not table or tree == _ABSENT:
            return []
        tree += struct.unpack_from("<Q", self._module, self._layout.data_in_module)[0]
        calls, call, index = [], self._layout.call, self._value(table, distance)
        while index >= 0:
            name, distance = call.unpack(self._elf.read_at(tree + index * call.size, call.size))
            inner, index = index, self._value(table, distance)
            # A caller comes before what it calls, and a name after the end of another.
            if index >= inner or name <= 0 or distance <= 0 or self._data[self._names + name - 1]:
                raise ValueError("another layout")
            calls.append((name, distance))
        return calls

    def _line(self, function: _Function, name: int, distance: int) -> SourceLine:
        file = self._offset(self._units, function.unit + self._value(function.files, distance))
        return SourceLine(
            string_at(self._data, self._names + name),
            string_at(self._data, self._files + file),
            self._value(function.lines, distance),
        )

    def lines(self, address: int) -> list[SourceLine]:
        index = bisect_right(self._entries, address - self._text) - 1
        if not 0 <= index < len(self._records):
            return []
        record = self._functions + self._records[index]
        function = _Function(*self._layout.function.unpack_from(self._data, record))
        if not (function.files and function.lines):
            return []
        distance, calls = address - self._text - self._entries[index], []
        with suppress(*UNREADABLE):  # the innermost line still counts
            calls = self._inlined(function, record + self._layout.function.size, distance)
        names = [*(name for name, _ in calls), function.name]
        distances = [distance, *(of_caller for _, of_caller in calls)]
        return [self._line(function, *level) for level in zip(names, distances, strict=True)]
