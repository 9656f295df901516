"""The C API as Python data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

ALLOCATOR_BLOCK = "allocator-block"

# Sizes that no one argument holds, each named after a function with such arguments. In the order of
# native/hooks/vendor_sizes.c.
SIZE_FORMULAS = (
    "cudaMallocPitch",
    "cudaMalloc3D",
    "cudaMallocArray",
    "cudaMalloc3DArray",
    "cudaMallocMipmappedArray",
    "cuArrayCreate",
    "cuArray3DCreate",
)

Direction = Literal["in", "out", "inout"]

Ownership = Literal[
    "owned",  # the caller must release it
    "counted",  # owned, but one more reference to a shared object
    "owned-if-null",  # an in/out array: the elements that were NULL on entry become owned
    "owned-async",  # the same, filled before the call's callback runs
    "block",  # memory from an OrtAllocator
    "block-of-blocks",  # an allocator's array of `count` allocator blocks
    "block-of-owned",  # an allocator's array of `count` owned handles
    "block-deferred",  # the address is kept, and a later call writes an allocator block there
    "borrowed",  # handed out, and not the caller's to release
    "released",  # this call releases it
    "consumed",  # ORT owns it once the call succeeds; for an array, every element
    "consumed-if-nulled",  # an array: ORT owns the elements that it set to NULL, even in a failing call
    "kept",  # ORT keeps the pointer, which must outlive `holder`
    "input",  # used during the call only, although the signature might suggest more
    "table",  # a further table of functions
    "os-handle",  # released by the operating system's own call
    "unmodelled",  # gives access to functions that ortprobe cannot follow
]


@dataclass(frozen=True)
class Parameter:
    """`ctype` is C text such as "const OrtValue* const*"; `length` names the parameter that counts it."""

    name: str
    ctype: str
    direction: Direction = "in"
    length: str | None = None
    optional: bool = False

    @property
    def base(self) -> str:
        """The type under all pointers and qualifiers, such as "OrtValue"; a function pointer is its own."""
        if "(" in self.ctype:
            return self.ctype
        return self.ctype.removeprefix("const ").partition("*")[0]

    @property
    def depth(self) -> int:
        """How many pointers lead to `base`."""
        return 0 if "(" in self.ctype else self.ctype.count("*")


@dataclass(frozen=True)
class Rule:
    """What one call does with one pointer. `parameter` is a name, or "return".

    `resource` is the handle's C type, or "allocator-block". `count` names the parameter that holds an
    array's length (by value or, for an out-parameter, behind the pointer); a buffer, and an array that is
    released as one object, have none. `holder` names the parameter whose object keeps a "kept" pointer; on
    other rules, the one whose object goes on using the memory behind the pointer, though not the handle.
    `even_on_failure` marks a handle that a failing call hands out too.
    """

    parameter: str
    ownership: Ownership
    resource: str | None = None
    count: str | None = None
    holder: str | None = None
    even_on_failure: bool = False


@dataclass(frozen=True)
class Function:
    """One slot. A returned `OrtStatus*` is always owned and has no rule."""

    name: str
    table: str
    slot: int
    since: int
    returns: str
    parameters: tuple[Parameter, ...]
    rules: tuple[Rule, ...] = ()

    @property
    def returns_status(self) -> bool:
        return self.returns == "OrtStatus*"


@dataclass(frozen=True)
class Table:
    """`slots[v]` is the table's length in API version v; a slot with no function here is unknown."""

    name: str
    functions: tuple[Function, ...]
    slots: dict[int, int]


@dataclass(frozen=True)
class Location:
    """Where a vendor call has its handle: argument `index` (None for the return value), or behind it."""

    index: int | None
    indirect: bool = False
    bits: int = 64


@dataclass(frozen=True)
class Pair:
    """A create function outside ORT's tables, and the functions that undo it.

    `success` is "zero" (the call returns 0), "pointer" (it returns an address of 4096 or more) or "always".
    With no `destroy`, the object ends when the heap block that contains the handle is freed.
    `counted` handles are references to a shared object. `size` is the index of a byte-count argument,
    or one of `SIZE_FORMULAS`. With `device`, those bytes are on a device and no part of the process's
    resident memory. An `in_context` resource ends with the CUDA context that it was made in. With
    `destroy_size`, the index of a byte count, a destroy ends every handle in that range of addresses.
    """

    resource: str
    create: str
    handle: Location
    destroy: tuple[str, ...]
    destroy_handle: Location | None
    success: Literal["zero", "pointer", "always"] = "zero"
    size: int | str | None = None
    counted: bool = False
    device: bool = False
    in_context: bool = False
    destroy_size: int | None = None
