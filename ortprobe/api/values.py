"""Copies Python values into `OrtValue`s and back, and reads the types of a session's inputs and outputs.

Arrays are tensors, lists are sequences, dicts are maps, and None is an empty optional.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ortprobe.errors import OrtError, UnsupportedError, UsageError
from ortprobe.inputs.types import (
    KINDS,
    STRING,
    ElementType,
    Kind,
    RawArray,
    ValueInfo,
    element_type,
    type_name,
)

if TYPE_CHECKING:
    from ortprobe.api.library import Library


class Tensor:
    """An `OrtValue` that holds a copy of an array, until `close()` or the end of its `with` block."""

    def __init__(self, library: Library, array: Any) -> None:
        self._library = library
        self._handle = create_tensor(library, array)

    @property
    def handle(self) -> Any:
        """The `OrtValue*`, which stays this object's to release."""
        if self._handle is None:
            raise UsageError("this tensor is closed", "use it inside its `with` block")
        return self._handle

    def numpy(self) -> Any:
        """A copy of the present contents: an array, or a `RawArray` for a type that numpy lacks."""
        return read_tensor(self._library, self.handle)

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            self._library.api.ReleaseValue(handle)

    def __enter__(self) -> Tensor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def create_tensor(library: Library, array: Any) -> Any:
    """A new `OrtValue*` with a copy of `array`, for the caller to release."""
    api = library.api
    kind, shape, fill = prepare(library, array)
    try:
        value = api.CreateTensorAsOrtValue(api.GetAllocatorWithDefaultOptions(), shape, kind.code)
    except OrtError as error:
        if error.code == api.ORT_NOT_IMPLEMENTED or "not supported" in error.message:
            raise UnsupportedError(
                f"ONNX Runtime {library.version} has no {kind.name} tensors",
                "convert the array to another type",
            ) from error
        raise
    try:
        fill(value)
    except BaseException:
        api.ReleaseValue(value)
        raise
    return value


def prepare(library: Library, array: Any) -> tuple[ElementType, list[int], Callable[[Any], None]]:
    """An array's element type and shape, and a function that copies it into such a tensor."""
    if isinstance(array, RawArray):
        kind, data = element_type(array.element_type), array.data
        if kind is STRING or len(data) != kind.size(array.shape):
            raise UsageError(
                f"{len(data)} bytes do not make a {kind.name} tensor of shape {list(array.shape)}",
                "pass exactly the tensor's bytes, and strings as a numpy array",
            )
        return kind, list(array.shape), lambda value: _fill_bytes(library, value, data)
    array = np.asarray(array)
    kind = element_type(array.dtype)
    if kind is STRING:
        texts = [_encode(item) for item in array.flat]
        return kind, list(array.shape), lambda value: _fill_strings(library, value, texts)
    if kind.bits < 8:
        raise UsageError(f"a {kind.name} array is not packed", "pass its packed bytes as a RawArray")
    native = np.ascontiguousarray(array, dtype=kind.dtype).reshape(-1).view(np.uint8)
    return kind, list(array.shape), lambda value: _fill_bytes(library, value, native)


def read_tensor(library: Library, value: Any) -> Any:
    """A copy of a tensor in CPU memory. Strings come back as an object array of `str`."""
    api = library.api
    info = api.GetTensorTypeAndShape(value)
    try:
        code = api.GetTensorElementType(info)
        shape = tuple(api.GetDimensions(info, api.GetDimensionsCount(info)))
    finally:
        api.ReleaseTensorTypeAndShapeInfo(info)
    kind = element_type(code)
    if kind is STRING:
        return _read_strings(library, value, shape)
    size = kind.size(shape)
    data = library.ffi.buffer(api.GetTensorMutableData(value), size) if size else b""
    if kind.dtype is None:
        return RawArray(kind.name, shape, bytes(data))
    return np.frombuffer(data, kind.dtype).reshape(shape).copy()


def _encode(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode("utf-8", "surrogateescape")
    if isinstance(item, bytes):
        return bytes(item)
    raise UsageError(
        f"an object array holds a {type(item).__name__}", "use str or bytes elements, or a numeric dtype"
    )


def _fill_bytes(library: Library, value: Any, data: Any) -> None:
    if len(data):
        library.ffi.memmove(library.api.GetTensorMutableData(value), data, len(data))


def _fill_strings(library: Library, value: Any, texts: list[bytes]) -> None:
    if not any(b"\0" in text for text in texts):
        if texts:
            library.api.FillStringTensor(value, texts)
        return
    for index, text in enumerate(texts):  # FillStringTensor would stop at the NUL
        target = library.api.GetResizedStringTensorElementBuffer(value, index, len(text))
        library.ffi.memmove(target, text, len(text))


def _read_strings(library: Library, value: Any, shape: tuple[int, ...]) -> Any:
    texts = np.empty(shape, object)
    if texts.size:
        size = library.api.GetStringTensorDataLength(value)
        content, starts = library.api.GetStringTensorContent(value, size, texts.size)
        for index, (start, end) in enumerate(zip(starts, [*starts[1:], size], strict=True)):
            texts.flat[index] = content[start:end].decode("utf-8", "surrogateescape")
    return texts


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
