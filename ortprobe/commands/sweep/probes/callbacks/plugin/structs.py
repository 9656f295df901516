"""The C structs that a plug-in hands to ORT, as Python objects whose methods have the members' names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from ortprobe.api.plugin_library import address, handed_over
from ortprobe.commands.sweep.probes.callbacks.bench import Bench, members
from ortprobe.errors import InconclusiveError

# The API version of cdefs/ort_api.h's structs. A newer runtime must not expect more members of them.
_VERSION = 26
# Zeros after a struct, for a newer runtime that reads its members unasked.
_SPARE_BYTES = 512
# Some structs are handles too, and two handles cannot have one address.
_OFFSET = 64


def version(bench: Bench) -> int:
    return min(bench.ort.api_version, _VERSION)


class Given:
    """A tracked block that ORT must give back through a callback, and a leak if it does not."""

    def __init__(self, bench: Bench, size: int = 1) -> None:
        self.bench, self.api, self.ffi = bench, bench.api, bench.ffi
        self._size = _OFFSET + size
        self._allocator = self.api.GetAllocatorWithDefaultOptions()
        self._block = handed_over(self.api.AllocatorAlloc(self._allocator, self._size))
        self._clear()
        self.pointer: Any = self.ffi.cast("char*", self._block) + _OFFSET
        bench.once(_live)[address(self.pointer)] = self

    def Release(self) -> None:
        del self.bench.once(_live)[address(self.pointer)]
        self._clear()  # a use after this then fails at once, and not by chance
        self.api.AllocatorFree(self._allocator, self._block)

    def _clear(self) -> None:
        self.ffi.memmove(self._block, bytes(self._size), self._size)


class Struct(Given):
    """A method gets the C arguments after `this`. Where the member returns a status, it raises to fail."""

    C_TYPE: ClassVar[str]

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench, bench.ffi.sizeof(self.C_TYPE) + _SPARE_BYTES)
        self.pointer = self.ffi.cast(f"{self.C_TYPE}*", self.pointer)
        self.pointer[0] = bench.once(type(self)._callbacks)
        self.ffi.cast("uint32_t*", self.pointer)[0] = version(bench)

    @classmethod
    def _callbacks(cls, bench: Bench) -> dict[str, Any]:
        def method(name: str) -> Callable[..., object]:
            return lambda this, *arguments: getattr(find(bench, this), name)(*arguments)

        return {
            name: bench.c_function(ctype, method(name), f"{cls.C_TYPE}.{name}")
            for name, ctype in members(cls.C_TYPE).items()
            if hasattr(cls, name)
        }


def find(bench: Bench, pointer: Any) -> Any:
    """The object behind a pointer that ORT was given."""
    if found := bench.once(_live).get(address(pointer)):
        return found
    raise InconclusiveError(
        "the runtime used an object of the plug-in that it was not given, or had released"
    )


def _live(bench: Bench) -> dict[int, Given]:
    return {}
