"""Finds ONNX Runtime's C++ classes in a process, by the names that run-time type information keeps.

A vtable is a zero, a pointer to the type's information, then functions. That information has the mangled
name in its second word. This needs no symbols, so it works on a stripped or statically linked runtime.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby, pairwise

import numpy as np

from ortprobe.system.memory_view import UNIT, AddressSpace
from ortprobe.system.process import Mapping

# The start of a name is enough to tell the classes apart.
_NAME_BYTES = 96
# The control block of the `shared_ptr<void>` in an OrtValue.
VALUE = "St19_Sp_counted_deleterIPv"
_OURS = re.compile(f"11onnxruntime|^N4onnx|^{VALUE}".encode())


class Module:
    """A loaded program or library. Its constants are read from its file, which costs the process no pages.

    `has_file` is false if that is gone, or is not the one that was loaded.
    """

    def __init__(self, space: AddressSpace, mappings: Sequence[Mapping], files: ExitStack) -> None:
        self._space, self.mappings, self.path = space, mappings, mappings[0].path.removesuffix(" (deleted)")
        self.has_file = False
        with suppress(OSError):
            if os.path.isfile(path := space.root + self.path):
                self._file = os.open(path, os.O_RDONLY)
                files.callback(os.close, self._file)
                self.has_file = True
                # The first page has the build id. Where a core lacks it, the file is trusted.
                self.has_file = os.pread(self._file, UNIT, 0) == space.read(mappings[0].start, UNIT)

    def constant(self, address: int, size: int) -> bytes:
        """Empty if it cannot be read."""
        for mapping in self.mappings:
            if mapping.start <= address < mapping.end:
                size = min(size, mapping.end - address)
                with suppress(OSError):
                    if self.has_file:
                        return os.pread(self._file, size, mapping.offset + address - mapping.start)
                    return self._space.read(address, size)
        return b""

    def classes(self) -> dict[int, str]:
        """The mangled names of ORT's classes in it, by the address with which their objects start."""
        before, data = next(pair for pair in pairwise(self.mappings) if pair[1].access[1] == "w")
        # What the loader relocates and then protects lies just before the data.
        start, end, *_ = before if before.access[0] == "r" and before.end == data.start else data
        try:
            words = np.frombuffer(self._space.read(start, end - start), np.int64)
        except OSError:
            words = np.frombuffer(self.constant(start, end - start), np.int64)
        vtables = np.flatnonzero((words[:-1] == 0) & (words[1:] >= start) & (words[1:] < end - 8))
        names = words[(words[vtables + 1] - start) // 8 + 1]
        found = {}
        for vtable, address in zip(vtables.tolist(), names.tolist(), strict=True):
            name = self.constant(address, _NAME_BYTES).partition(b"\0")[0]
            if _OURS.search(name):
                found[start + 8 * vtable + 16] = name.decode("ascii", "replace")
        return found


def modules(space: AddressSpace, mappings: Sequence[Mapping]) -> Iterator[Module]:
    """Each can be read until the next one is asked for."""
    files = (m for m in mappings if m.path.startswith("/") and m.access[3] == "p")
    for path, group in groupby(files, lambda mapping: mapping.path):
        parts = list(group)
        # Reading a device's memory can have effects.
        is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
        if not is_device and parts[0].access[1] != "w" and any(part.access[1] == "w" for part in parts):
            with ExitStack() as opened:
                yield Module(space, parts, opened)
