"""Tensors: numpy arrays into `OrtValue`s and back, always as copies."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ortprobe.api.values.element_types import STRING, ElementType, RawArray, element_type
from ortprobe.errors import OrtError, UnsupportedError, UsageError

if TYPE_CHECKING:
    from ortprobe.api.library.open import Library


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
