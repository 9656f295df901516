"""Describes a model's values: ONNX's element types, how numpy holds them, and inputs' kinds and shapes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ortprobe.errors import UsageError


@dataclass(frozen=True)
class ElementType:
    """One element type. `code` is its `ONNXTensorElementDataType`; `dtype` is None if numpy lacks it."""

    code: int
    name: str
    bits: int
    dtype: np.dtype[Any] | None = None

    def size(self, shape: tuple[int, ...]) -> int:
        """Counts the bytes in a tensor of this shape. Elements narrower than a byte are packed."""
        return (math.prod(shape) * self.bits + 7) // 8


@dataclass(frozen=True)
class RawArray:
    """A tensor of a type that numpy lacks, such as "bfloat16" or "int4", as ONNX Runtime's own bytes."""

    element_type: str
    shape: tuple[int, ...]
    data: bytes


def _numeric(code: int, name: str) -> ElementType:
    dtype = np.dtype(name)
    return ElementType(code, name, dtype.itemsize * 8, dtype)


STRING = ElementType(8, "string", 256, np.dtype(object))  # each element is a 32-byte std::string

_TYPES = (
    _numeric(1, "float32"),
    _numeric(2, "uint8"),
    _numeric(3, "int8"),
    _numeric(4, "uint16"),
    _numeric(5, "int16"),
    _numeric(6, "int32"),
    _numeric(7, "int64"),
    STRING,
    _numeric(9, "bool"),
    _numeric(10, "float16"),
    _numeric(11, "float64"),
    _numeric(12, "uint32"),
    _numeric(13, "uint64"),
    _numeric(14, "complex64"),
    _numeric(15, "complex128"),
    # These are spelt as in the ml_dtypes package, so that its arrays are recognised by name.
    ElementType(16, "bfloat16", 16),
    ElementType(17, "float8_e4m3fn", 8),
    ElementType(18, "float8_e4m3fnuz", 8),
    ElementType(19, "float8_e5m2", 8),
    ElementType(20, "float8_e5m2fnuz", 8),
    ElementType(21, "uint4", 4),
    ElementType(22, "int4", 4),
    ElementType(23, "float4_e2m1fn", 4),
    ElementType(24, "uint2", 2),
    ElementType(25, "int2", 2),
    ElementType(26, "float8_e8m0fnu", 8),
)
_BY_CODE = {entry.code: entry for entry in _TYPES}
_BY_NAME = {entry.name: entry for entry in _TYPES} | {"float": _BY_CODE[1]}  # as ONNX means it


def type_name(code: int) -> str:
    """Names an `ONNXTensorElementDataType`, also one that is newer than this table."""
    return _BY_CODE[code].name if code in _BY_CODE else f"element type {code}"


def element_type(kind: Any) -> ElementType:
    """Looks a type up by its `ONNXTensorElementDataType`, its name, or whatever `numpy.dtype` takes."""
    found: ElementType | None = None
    if isinstance(kind, int):
        found = _BY_CODE.get(kind)
    elif isinstance(kind, str) and kind in _BY_NAME:
        found = _BY_NAME[kind]
    else:
        try:
            dtype = np.dtype(kind)
        except TypeError:
            pass
        else:
            found = STRING if dtype.kind in "USOT" else _BY_NAME.get(dtype.name)
    if found is None:
        raise UsageError(f"{kind} is not a known tensor element type", f"use one of: {', '.join(_BY_NAME)}")
    return found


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
