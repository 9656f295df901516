"""Finds the garbage-collected heap of a JVM or of .NET."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ortprobe.state.classes import Module
from ortprobe.system import elf
from ortprobe.system.memory_view import UNIT, AddressSpace
from ortprobe.system.process import Mapping

RUNTIMES = ("libjvm.so", "libcoreclr.so")
# An entry of HotSpot's table of fields: type name, field name, field's type, is static, offset, address.
_FIELD = struct.Struct("=QQ8xi4xQQ")
_MOST_FIELDS = 4096
# Smaller than any heap that .NET reserves.
_SMALLEST_RESERVATION = 16 << 20


class ManagedHeap(NamedTuple):
    """`addresses` is empty if the heap was not found."""

    language: Literal["java", "c#"]
    addresses: range

    def holds(self, mapping: Mapping) -> bool:
        """ZGC maps its heap from a memory file, and before Java 21 three times over."""
        inside = mapping.start in self.addresses and mapping.end - 1 in self.addresses
        return inside or (self.language == "java" and mapping.path.startswith("/memfd:java_heap"))


def managed_heap(space: AddressSpace, module: Module, mappings: Sequence[Mapping]) -> ManagedHeap | None:
    """The heap of the runtime in `module`, if it is one."""
    name = os.path.basename(module.path)
    if name not in RUNTIMES:
        return None
    try:
        addresses = _of_jvm(space, module) if name == "libjvm.so" else _of_dotnet(space, module, mappings)
    except elf.UNREADABLE:
        addresses = range(0)
    return ManagedHeap("java" if name == "libjvm.so" else "c#", addresses)


def _of_jvm(space: AddressSpace, module: Module) -> range:
    """HotSpot exports a table of its own fields, for debuggers. It leads to the heap's range."""

    def word(address: int) -> int:
        return int.from_bytes(space.read(address, 8), "little")

    symbols, names = elf.Elf(space.root + module.path).symbols(".dynsym")
    symbol = next(row for row in symbols if elf.string_at(names, row["name"]) == "gHotSpotVMStructs")
    table, fields = word(module.mappings[0].start + int(symbol["at"])), {}
    for entry in range(table, table + _FIELD.size * _MOST_FIELDS, _FIELD.size):
        *texts, is_static, offset, address = _FIELD.unpack(space.read(entry, _FIELD.size))
        if not texts[0]:
            break
        name = "::".join(elf.string_at(module.constant(text, 256), 0) for text in texts)
        fields[name] = address if is_static else offset
    reserved = word(fields["Universe::_collectedHeap"]) + fields["CollectedHeap::_reserved"]
    start = word(reserved + fields["MemRegion::_start"])
    return range(start, start + 8 * word(reserved + fields["MemRegion::_word_size"]))


def _of_dotnet(space: AddressSpace, module: Module, mappings: Sequence[Mapping]) -> range:
    """The collector keeps its lowest and highest address side by side, and reserves all that is between."""
    last = mappings.index(module.mappings[-1])
    data = [m for m in mappings[mappings.index(module.mappings[0]) : last + 2] if m.access[1] == "w"]
    words = np.frombuffer(b"".join(space.read(m.start, m.end - m.start) for m in data), np.int64)
    lows, highs = np.minimum(words[:-1], words[1:]), np.maximum(words[:-1], words[1:])
    pairs = (lows > 0) & ((lows | highs) % UNIT == 0) & (highs - lows >= _SMALLEST_RESERVATION)

    def is_reserved(span: range) -> bool:
        overlaps = (min(m.end, span.stop) - max(m.start, span.start) for m in mappings if not m.path)
        return sum(max(overlap, 0) for overlap in overlaps) == len(span)

    return max(filter(is_reserved, map(range, lows[pairs], highs[pairs])), key=len)
