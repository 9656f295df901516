"""Names the virtual methods of a stripped ORT or provider, by the vtables that they are in.

A vtable gives the class and the slot. A slot whose method is not known reads `Class::{virtual#5}`.
Wherever two names are possible, there is none.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from functools import lru_cache

import numpy as np

from ortprobe.system.symbols.demangle import readable
from ortprobe.system.symbols.elf import ElfFile, read_elf
from ortprobe.system.symbols.vtables import PURE_VIRTUAL, Class, Vtable, Word, read_vtables

# The pure virtual methods of ORT's interfaces, in order. Their slots move, so each build is asked for them.
_INTERFACES = {
    "N11onnxruntime8OpKernelE": ("Compute",),
    "N11onnxruntime4cuda10CudaKernelE": ("ComputeInternal",),
    "N11onnxruntime10IAllocatorE": ("Alloc", "Free"),
}
_NAMESPACE = "onnxruntime::"
# Version 1, with the encodings that every linker uses for the table of function starts.
_FRAME_TABLE = b"\x01\x1b\x03\x3b"


class _Methods:
    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf
        vtables = read_vtables(elf)
        self._own = {vtable.owner: vtable for vtable in vtables if vtable.offset == 0}
        self._places: dict[Word, list[tuple[Vtable, int]]] = defaultdict(list)
        for vtable in vtables:
            for slot, function in enumerate(vtable.slots):
                self._places[function].append((vtable, slot))
        header = elf.contents(b".eh_frame_hdr")
        count = struct.unpack_from("<I", header, 8)[0] if header.startswith(_FRAME_TABLE) else 0
        table = np.frombuffer(header, "<i4", 2 * count, 12).reshape(-1, 2).astype(np.int64)
        self._starts, self._descriptions = table.T + elf.by_name[b".eh_frame_hdr"].address
        self._frames = elf.contents(b".eh_frame")

    def _function_at(self, address: int) -> int | None:
        """The start of the function that holds the address, by the unwinding tables."""
        row = int(self._starts.searchsorted(address, side="right")) - 1
        if row < 0:
            return None
        start, at = int(self._starts[row]), int(self._descriptions[row]) + 8
        relative, size = struct.unpack_from("<iI", self._frames, at - self._elf.by_name[b".eh_frame"].address)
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
        function = self._function_at(address)
        found = self._definer(function) if function else None
        if not found:
            return None
        owner = readable(f"_Z{found[0].name}")
        return f"{owner}::{self._method(*found)}" if owner.startswith(_NAMESPACE) else None


@lru_cache(maxsize=8)
def _index(path: str, identity: tuple[int, ...]) -> _Methods | None:
    elf = read_elf(path)
    return _Methods(elf) if elf and b"N11onnxruntime" in elf.contents(b".rodata") else None


def method_at(path: str, identity: tuple[int, ...], address: int) -> str | None:
    """`identity` keeps a rebuilt file from getting its old names. A damaged file has none."""
    try:
        methods = _index(path, identity)
        return methods.name(address) if methods else None
    except (KeyError, ValueError, IndexError, RecursionError, struct.error):
        return None
