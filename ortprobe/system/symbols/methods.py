"""Names the virtual methods of a stripped ORT or provider, by the vtables that they are in.

Vtables and type information survive stripping, and the Itanium C++ ABI lays them out. They give the class
and the slot. A slot whose method is not known reads `Class::{virtual#5}`. Wherever two names are possible,
there is none.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ortprobe.system.elf import Elf, string_at
from ortprobe.system.symbols.demangle import readable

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
# The pure virtual methods of ORT's interfaces, in order. Their slots move, so each build is asked for them.
_INTERFACES = {
    "N11onnxruntime8OpKernelE": ("Compute",),
    "N11onnxruntime4cuda10CudaKernelE": ("ComputeInternal",),
    "N11onnxruntime10IAllocatorE": ("Alloc", "Free"),
}
_NAMESPACE = "onnxruntime::"
# Version 1, with the encodings that every linker uses for the table of function starts.
_FRAME_TABLE = b"\x01\x1b\x03\x3b"


@dataclass(eq=False)
class Class:
    """A C++ class by its mangled name. Each base has its offset in the object, or None if it is virtual."""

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

    def __init__(self, elf: Elf) -> None:
        # Some linkers keep .data.rel.ro.local apart.
        parts = sorted(
            (s.address, name) for name, s in elf.sections.items() if name.startswith(".data.rel.ro")
        )
        self.start, raw = parts[0][0], b""
        for address, section_name in parts:
            raw = raw.ljust(address - self.start, b"\0") + elf.contents(section_name)
        self.words: list[Word] = np.frombuffer(raw, "<i8", len(raw) // 8).tolist()
        self._strings = elf.contents(".rodata")
        self._strings_start = elf.sections[".rodata"].address
        symbols, names = elf.symbols(".dynsym")
        for at, kind, index, addend in np.frombuffer(elf.contents(".rela.dyn"), _RELOCATION).tolist():
            if not 0 <= at - self.start < 8 * len(self.words):
                continue
            if kind in _RELATIVE:
                self.words[(at - self.start) // 8] = addend
            elif kind in _ABSOLUTE:
                name, _, _, section, value, _ = symbols[index].item()
                self.words[(at - self.start) // 8] = value + addend if section else string_at(names, name)

    def at(self, address: Word, index: int = 0) -> Word:
        """The word `index` words after `address`, or 0 if that lies outside this data."""
        if isinstance(address, str) or address % 8:
            return 0
        position = (address - self.start) // 8 + index
        return self.words[position] if 0 <= position < len(self.words) else 0

    def type_name(self, type_info: Word) -> str:
        name = self.at(type_info, 1)
        if isinstance(name, str) or not 0 <= name - self._strings_start < len(self._strings):
            return ""
        return string_at(self._strings, name - self._strings_start).removeprefix("*")

    def dynamic_type(self, vtable: Word) -> str:
        """The mangled class of an object with this vtable pointer."""
        return vtable.removeprefix("_ZTV") if isinstance(vtable, str) else self.type_name(self.at(vtable, -1))


def _bases(data: _Data, address: int, kind: str) -> Iterator[tuple[Word, int | None]]:
    if kind == _ONE_BASE:
        yield data.at(address, 2), 0
    elif kind == _BASES:
        for index in range(int(data.at(address, 2)) >> 32 & 0xFF):
            place = int(data.at(address, 4 + 2 * index))
            yield data.at(address, 3 + 2 * index), None if place & _VIRTUAL_BASE else place >> 8


def _classes(data: _Data) -> dict[Word, Class]:
    """The classes, by the address of their type information or by its symbol."""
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


def _read_vtables(elf: Elf) -> list[Vtable]:
    """Finds each vtable: the negated offset of its part, the class's type information, then functions."""
    data = _Data(elf)
    classes, words, code = _classes(data), data.words, elf.sections[".text"]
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


class VirtualMethods:
    """An index of one library's vtables."""

    def __init__(self, elf: Elf) -> None:
        self._elf = elf
        vtables = _read_vtables(elf)
        self._own = {vtable.owner: vtable for vtable in vtables if vtable.offset == 0}
        self._places: dict[Word, list[tuple[Vtable, int]]] = defaultdict(list)
        for vtable in vtables:
            for slot, function in enumerate(vtable.slots):
                self._places[function].append((vtable, slot))
        header = elf.contents(".eh_frame_hdr")
        count = struct.unpack_from("<I", header, 8)[0] if header.startswith(_FRAME_TABLE) else 0
        table = np.frombuffer(header, "<i4", 2 * count, 12).reshape(-1, 2).astype(np.int64)
        self._starts, self._descriptions = table.T + elf.sections[".eh_frame_hdr"].address
        self._frames = elf.contents(".eh_frame")

    def _function_at(self, address: int) -> int | None:
        """The start of the function that holds the address, by the unwinding tables."""
        row = int(self._starts.searchsorted(address, side="right")) - 1
        if row < 0:
            return None
        start, at = int(self._starts[row]), int(self._descriptions[row]) + 8
        relative, size = struct.unpack_from("<iI", self._frames, at - self._elf.sections[".eh_frame"].address)
        return start if at + relative == start and address < start + size else None

    def _definer(self, function: int) -> tuple[Class, int] | None:
        """The class from which all others that have the function inherit it, and its slot."""
        places = self._places.get(function, [])
        # A linker may fold identical functions into one, which then has several slots or unrelated classes.
        if len({slot for _, slot in places}) != 1:
            return None
        for vtable, slot in places:
            if vtable.offset == 0 and all(vtable.owner in v.owner.parts(v.offset) for v, _ in places):
                return (vtable.owner, slot) if self._overrides(vtable, slot) else None
        return None

    def _overrides(self, vtable: Vtable, slot: int) -> bool:
        """Whether the class has put a method of its own into a slot of its base's.

        Without the base's vtable, which a compiler may leave out, the method may be inherited. And a slot is
        the base's for certain only up to the last that is pure or inherited: the rest may be another table.
        """
        bases = [base for base, offset in vtable.owner.bases if offset == 0 and base in self._own]
        return any(
            theirs == PURE_VIRTUAL or (theirs and theirs == ours)
            for base in bases
            for part in base.parts(0)
            if part in self._own
            for theirs, ours in zip(self._own[part].slots[slot:], vtable.slots[slot:], strict=False)
        )

    def _method(self, owner: Class, slot: int) -> str:
        for part in owner.parts(0):
            if part.name in _INTERFACES and part in self._own:
                pure = [at for at, function in enumerate(self._own[part].slots) if function == PURE_VIRTUAL]
                if slot in pure and len(pure) == len(_INTERFACES[part.name]):
                    return _INTERFACES[part.name][pure.index(slot)]
        return f"{{virtual#{slot}}}"

    def name(self, address: int) -> str | None:
        """The name of the method that holds `address`, if it is one of ORT's and is certain."""
        function = self._function_at(address)
        found = self._definer(function) if function else None
        if not found:
            return None
        owner = readable(f"_Z{found[0].name}")
        return f"{owner}::{self._method(*found)}" if owner.startswith(_NAMESPACE) else None
