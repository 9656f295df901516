"""Reads a library's C++ classes and their vtables, which survive stripping. The Itanium ABI lays them out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ortprobe.system.symbols.elf import SYMBOL, ElfFile

PURE_VIRTUAL = "__cxa_pure_virtual"

Word = int | str
"""A number or an address in this library, or the name of a symbol in another."""

_RELOCATION = [("at", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")]
# Of x86-64, then of aarch64.
_RELATIVE, _ABSOLUTE = (8, 1027), (1, 257)
_NO_BASE, _ONE_BASE, _BASES = (
    f"N10__cxxabiv1{name}_type_infoE" for name in ("17__class", "20__si_class", "21__vmi_class")
)
_VIRTUAL_BASE = 1


@dataclass(eq=False)
class Class:
    """`name` is mangled. Each base comes with its offset in the object, or None if it is a virtual base."""

    name: str
    bases: list[tuple[Class, int | None]] = field(default_factory=list)

    def parts(self, offset: int) -> Iterator[Class]:
        """The classes that begin `offset` bytes into an object of this one, the most derived first."""
        if offset == 0:
            yield self
        for base, start in self.bases:
            if start is not None and start <= offset:
                yield from base.parts(offset - start)


class Vtable(NamedTuple):
    """The vtable of the part at `offset` in objects of `owner`.

    Nothing marks a vtable's end, so `slots` may run on into another table of functions.
    """

    owner: Class
    offset: int
    slots: list[Word]


class _Data:
    """The words of the read-only data that holds pointers, as the loader would leave them at address 0."""

    def __init__(self, elf: ElfFile) -> None:
        # Some linkers keep .data.rel.ro.local apart.
        parts = sorted(
            (s.address, name) for name, s in elf.by_name.items() if name.startswith(b".data.rel.ro")
        )
        self.start, raw = parts[0][0], b""
        for address, section_name in parts:
            raw = raw.ljust(address - self.start, b"\0") + elf.contents(section_name)
        self.words: list[Word] = np.frombuffer(raw, "<i8", len(raw) // 8).tolist()
        self._strings = elf.contents(b".rodata")
        self._strings_start = elf.by_name[b".rodata"].address
        symbols, names = np.frombuffer(elf.contents(b".dynsym"), SYMBOL), elf.contents(b".dynstr")
        for at, kind, index, addend in np.frombuffer(elf.contents(b".rela.dyn"), _RELOCATION).tolist():
            if not 0 <= at - self.start < 8 * len(self.words):
                continue
            if kind in _RELATIVE:
                self.words[(at - self.start) // 8] = addend
            elif kind in _ABSOLUTE:
                name, _, _, section, value, _ = symbols[index].item()
                self.words[(at - self.start) // 8] = value + addend if section else _string(names, name)

    def at(self, address: Word, index: int = 0) -> Word:
        """0 for what lies elsewhere."""
        if isinstance(address, str) or address % 8:
            return 0
        position = (address - self.start) // 8 + index
        return self.words[position] if 0 <= position < len(self.words) else 0

    def type_name(self, type_info: Word) -> str:
        name = self.at(type_info, 1)
        if isinstance(name, str) or not 0 <= name - self._strings_start < len(self._strings):
            return ""
        return _string(self._strings, name - self._strings_start).removeprefix("*")

    def dynamic_type(self, vtable: Word) -> str:
        return vtable.removeprefix("_ZTV") if isinstance(vtable, str) else self.type_name(self.at(vtable, -1))


def _string(table: bytes, start: int) -> str:
    return table[start : table.index(b"\0", start)].decode(errors="replace")


def _bases(data: _Data, address: int, kind: str) -> Iterator[tuple[Word, int | None]]:
    if kind == _ONE_BASE:
        yield data.at(address, 2), 0
    elif kind == _BASES:
        for index in range(int(data.at(address, 2)) >> 32 & 0xFF):
            place = int(data.at(address, 4 + 2 * index))
            yield data.at(address, 3 + 2 * index), None if place & _VIRTUAL_BASE else place >> 8


def _classes(data: _Data) -> dict[Word, Class]:
    """By the address of their type information, or its symbol."""
    # Each vtable pointer of type information is in the data many times over.
    kinds = {word: data.dynamic_type(word) for word in set(data.words)}
    found = {
        data.start + 8 * index: kinds[word]
        for index, word in enumerate(data.words)
        if kinds[word] in (_NO_BASE, _ONE_BASE, _BASES)
    }
    classes: dict[Word, Class] = {address: Class(data.type_name(address)) for address in found}
    for address, kind in found.items():
        for base, offset in _bases(data, address, kind):
            imported = Class(str(base).removeprefix("_ZTI"))
            classes[address].bases.append((classes.setdefault(base, imported), offset))
    return classes


def read_vtables(elf: ElfFile) -> list[Vtable]:
    """A vtable is the negated offset of its part, the class's type information, then the functions."""
    data = _Data(elf)
    classes, words, code = _classes(data), data.words, elf.by_name[b".text"]
    vtables = []
    for index, word in enumerate(words):
        top = words[index - 1]
        if word not in classes or isinstance(top, str) or top > 0:
            continue
        slots: list[Word] = []
        for at in range(index + 1, len(words)):
            slot = words[at]
            is_function = slot[:3] != "_ZT" if isinstance(slot, str) else 0 <= slot - code.address < code.size
            # An abstract class has zeros for its destructors.
            if not is_function and slot != 0:
                break
            slots.append(slot)
        if any(slots):
            vtables.append(Vtable(classes[word], -top, slots))
    return vtables
