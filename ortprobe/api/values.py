"""Copies Python values into `OrtValue`s and back, and reads the types of a session's inputs and outputs.

Arrays are tensors, lists are sequences, dicts are maps, and None is an empty optional.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ortprobe.api.library import Library
from ortprobe.api.lifetime import Helper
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
from ortprobe.types import OrtValue

if TYPE_CHECKING:
    pass


class Tensor(Helper[OrtValue]):
    """An `OrtValue` that holds a copy of an array, until `close()` or the end of its `with` block."""

    def __init__(self, library: Library, array: Any) -> None:
        self._library = library
        value = create_tensor(library, array)
        super().__init__("this tensor", value, functools.partial(library.api.ReleaseValue, value))

    def numpy(self) -> Any:
        """Returns a copy of the contents: an array, or a `RawArray` for a type that numpy lacks."""
        return read_tensor(self._library, self.handle)


def create_tensor(library: Library, array: Any) -> Any:
    """Creates an `OrtValue*` with a copy of `array`, for the caller to release."""
    api = library.api
    kind, shape, fill = prepare_copy(library, array)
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


def prepare_copy(library: Library, array: Any) -> tuple[ElementType, list[int], Callable[[Any], None]]:
    """Returns an array's element type and shape, and a function that copies it into such a tensor."""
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


def type_and_shape(library: Library, tensor: Any) -> tuple[ElementType, tuple[int, ...]]:
    api = library.api
    info = api.GetTensorTypeAndShape(tensor)
    try:
        shape = api.GetDimensions(info, api.GetDimensionsCount(info))
        return element_type(api.GetTensorElementType(info)), tuple(shape)
    finally:
        api.ReleaseTensorTypeAndShapeInfo(info)


def read_tensor(library: Library, value: Any) -> Any:
    """Copies a tensor out of CPU memory. Strings come back as an object array of `str`."""
    kind, shape = type_and_shape(library, value)
    if kind is STRING:
        return _read_strings(library, value, shape)
    size = kind.size(shape)
    data = library.ffi.buffer(library.api.GetTensorMutableData(value), size) if size else b""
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
    """Creates an `OrtValue*` for each feed that is not None. `stack` releases those made here."""
    declared = {info.name: info for info in inputs}
    return {
        name: create_value(library, stack, value, declared.get(name))
        for name, value in feeds.items()
        if value is not None
    }


def create_value(library: Library, stack: ExitStack, value: Any, info: ValueInfo | None) -> Any:
    """Creates an `OrtValue*` that `stack` releases. A `Tensor` or a pointer is passed on as it is.

    Plain numbers and lists take their element type from `info`; an array keeps its own.
    """
    if isinstance(value, Tensor):
        return value.handle
    if isinstance(value, library.ffi.CData):
        return value
    if info and info.kind == "optional":
        info = info.item
    if isinstance(value, Mapping):
        keys = _typed_array(list(value), info)
        items = _typed_array(list(value.values()), info.item if info else None)
        parts = [create_value(library, stack, part, None) for part in (keys, items)]
        handle = library.api.CreateValue(parts, library.api.ONNX_TYPE_MAP)
    elif info and info.kind == "sequence":
        if len(value) == 0:
            raise UsageError(
                f"input {info.name!r} is an empty sequence, which the C API cannot create", "add an element"
            )
        parts = [create_value(library, stack, part, info.item) for part in value]
        handle = library.api.CreateValue(parts, library.api.ONNX_TYPE_SEQUENCE)
    else:
        handle = create_tensor(library, _typed_array(value, info))
    stack.callback(library.api.ReleaseValue, handle)
    return handle


def read_value(library: Library, value: Any) -> Any:
    """Copies an `OrtValue*` into an array, a list, a dict or None."""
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


def _typed_array(value: Any, info: ValueInfo | None) -> Any:
    if isinstance(value, np.ndarray | np.generic | RawArray) or not info or not info.element_type:
        return value
    return np.asarray(value, element_type(info.element_type).dtype)


def describe(library: Library, session: Any, side: Literal["Input", "Output"]) -> tuple[ValueInfo, ...]:
    """Lists a session's inputs or outputs, in order."""
    api = library.api
    found = []
    for index in range(getattr(api, f"SessionGet{side}Count")(session)):
        name = take_string(library, getattr(api, f"SessionGet{side}Name"), session, index)
        try:
            info = getattr(api, f"SessionGet{side}TypeInfo")(session, index)
        except OrtError:  # old builds run optional values but cannot describe them
            found.append(ValueInfo(name, "unknown"))
        else:
            found.append(_read_and_release_type(library, name, info))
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


def _read_and_release_type(library: Library, name: str, info: Any) -> ValueInfo:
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
        return ValueInfo(name, kind, key, item=_read_and_release_type(library, name, item))
    finally:
        api.ReleaseTypeInfo(info)


def _shape(library: Library, tensor: Any) -> tuple[int | str | None, ...]:
    rank = library.api.GetDimensionsCount(tensor)
    sizes = library.api.GetDimensions(tensor, rank)
    symbols = library.api.GetSymbolicDimensions(tensor, rank)
    return tuple(size if size >= 0 else symbol or None for size, symbol in zip(sizes, symbols, strict=True))
