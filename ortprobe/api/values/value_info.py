"""What a model says about its inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ortprobe.api.values.element_types import type_name
from ortprobe.errors import OrtError

if TYPE_CHECKING:
    from ortprobe.api.library.open import Library

Kind = Literal["unknown", "tensor", "sequence", "map", "opaque", "sparse", "optional"]

KINDS: tuple[Kind, ...] = ("unknown", "tensor", "sequence", "map", "opaque", "sparse", "optional")  # ONNXType


@dataclass(frozen=True)
class ValueInfo:
    """One input or output.

    A dimension of `shape` is a number, a symbol, or None where the model gives neither. `item` describes
    what a sequence, map or optional holds, and a map's `element_type` is that of its keys.
    """

    name: str
    kind: Kind
    element_type: str | None = None
    shape: tuple[int | str | None, ...] = ()
    item: ValueInfo | None = None

    def innermost(self) -> ValueInfo:
        return self.item.innermost() if self.item else self


def describe(library: Library, session: Any, side: Literal["Input", "Output"]) -> tuple[ValueInfo, ...]:
    """A session's inputs or outputs, in order."""
    api = library.api
    found = []
    for index in range(getattr(api, f"SessionGet{side}Count")(session)):
        name = take_string(library, getattr(api, f"SessionGet{side}Name"), session, index)
        try:
            info = getattr(api, f"SessionGet{side}TypeInfo")(session, index)
        except OrtError:  # old builds run optional values but cannot describe them
            found.append(ValueInfo(name, "unknown"))
        else:
            found.append(_take_type(library, name, info))
    return tuple(found)


def take_string(library: Library, function: Any, *arguments: Any) -> str:
    """Calls a function whose last input is an allocator, and frees the string that it returns."""
    allocator = library.api.GetAllocatorWithDefaultOptions()
    text = function(*arguments, allocator)
    try:
        data: bytes = library.ffi.string(text)
    finally:
        library.api.AllocatorFree(allocator, text)
    return data.decode("utf-8", "surrogateescape")


def _take_type(library: Library, name: str, info: Any) -> ValueInfo:
    api = library.api
    try:
        code = api.GetOnnxTypeFromTypeInfo(info)
        kind: Kind = KINDS[code] if code < len(KINDS) else "unknown"
        if kind in ("tensor", "sparse"):
            tensor = api.CastTypeInfoToTensorInfo(info)
            return ValueInfo(name, kind, type_name(api.GetTensorElementType(tensor)), _shape(library, tensor))
        key = None
        if kind == "sequence":
            item = api.GetSequenceElementType(api.CastTypeInfoToSequenceTypeInfo(info))
        elif kind == "map":
            pairs = api.CastTypeInfoToMapTypeInfo(info)
            key, item = type_name(api.GetMapKeyType(pairs)), api.GetMapValueType(pairs)
        elif kind == "optional" and library.has("GetOptionalContainedTypeInfo"):
            item = api.GetOptionalContainedTypeInfo(api.CastTypeInfoToOptionalTypeInfo(info))
        else:
            return ValueInfo(name, kind)
        return ValueInfo(name, kind, key, item=_take_type(library, name, item))
    finally:
        api.ReleaseTypeInfo(info)


def _shape(library: Library, tensor: Any) -> tuple[int | str | None, ...]:
    rank = library.api.GetDimensionsCount(tensor)
    sizes = library.api.GetDimensions(tensor, rank)
    symbols = library.api.GetSymbolicDimensions(tensor, rank)
    return tuple(size if size >= 0 else symbol or None for size, symbol in zip(sizes, symbols, strict=True))
