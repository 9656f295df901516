"""Python values into `OrtValue`s and back: lists are sequences, dicts are maps, None is an empty optional."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from ortprobe.api.values.element_types import RawArray, element_type
from ortprobe.api.values.tensor import Tensor, create_tensor, read_tensor
from ortprobe.api.values.value_info import KINDS, ValueInfo
from ortprobe.errors import UnsupportedError, UsageError

if TYPE_CHECKING:
    from ortprobe.api.library.open import Library


def create_feeds(
    library: Library, stack: ExitStack, feeds: Mapping[str, Any], inputs: Sequence[ValueInfo]
) -> dict[str, Any]:
    """The `OrtValue*` for each feed that is not None. `stack` releases those made here."""
    declared = {info.name: info for info in inputs}
    return {
        name: create_value(library, stack, value, declared.get(name))
        for name, value in feeds.items()
        if value is not None
    }


def create_value(library: Library, stack: ExitStack, value: Any, info: ValueInfo | None) -> Any:
    """An `OrtValue*` that `stack` releases. A `Tensor` or a pointer is passed on, and stays its owner's.

    Plain numbers and lists take their element type from `info`; an array keeps its own.
    """
    if isinstance(value, Tensor):
        return value.handle
    if isinstance(value, library.ffi.CData):
        return value
    if info and info.kind == "optional":
        info = info.item
    if isinstance(value, Mapping):
        keys = _array(list(value), info)
        items = _array(list(value.values()), info.item if info else None)
        parts = [create_value(library, stack, part, None) for part in (keys, items)]
        handle = library.api.CreateValue(parts, KINDS.index("map"))
    elif info and info.kind == "sequence":
        if len(value) == 0:
            raise UsageError(
                f"input {info.name!r} is an empty sequence, which the C API cannot create", "add an element"
            )
        parts = [create_value(library, stack, part, info.item) for part in value]
        handle = library.api.CreateValue(parts, KINDS.index("sequence"))
    else:
        handle = create_tensor(library, _array(value, info))
    stack.callback(library.api.ReleaseValue, handle)
    return handle


def read_value(library: Library, value: Any) -> Any:
    """A copy of an `OrtValue*` as an array, a list, a dict or None."""
    api = library.api
    if not value or not api.HasValue(value):
        return None
    kind = KINDS[api.GetValueType(value)]
    if kind == "tensor":
        return read_tensor(library, value)
    if kind == "sequence":
        return [_read_part(library, value, index) for index in range(api.GetValueCount(value))]
    if kind == "map":
        keys, items = (_read_part(library, value, index).tolist() for index in (0, 1))
        return dict(zip(keys, items, strict=True))
    raise UnsupportedError(f"a {kind} value has no Python form", "get it with ort.api.Run")


def _read_part(library: Library, container: Any, index: int) -> Any:
    part = library.api.GetValue(container, index, library.api.GetAllocatorWithDefaultOptions())
    try:
        return read_value(library, part)
    finally:
        library.api.ReleaseValue(part)


def _array(value: Any, info: ValueInfo | None) -> Any:
    if isinstance(value, np.ndarray | np.generic | RawArray) or not info or not info.element_type:
        return value
    return np.asarray(value, element_type(info.element_type).dtype)
