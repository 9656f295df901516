"""Small stand-ins for outputs, to compare across processes. Copying a whole output would move the peak."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortprobe.api.library import Library
from ortprobe.api.values import read_value
from ortprobe.inputs.types import KINDS, STRING, RawArray, element_type

_SAMPLES = 1024
_PARTS = 64
# Of an output's largest value. Without prepacking a kernel may add in another order, and so round otherwise.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Digest:
    """Stands for one output. `exact` must be equal. `close` has samples of floats, and each part's mean."""

    exact: object
    close: Any = None
    tolerance: float = 0


def digest_value(library: Library, value: Any) -> list[Digest]:
    """The digests of an `OrtValue*`. A tensor of numbers is read in place."""
    api = library.api
    if not value or not api.HasValue(value):
        return [Digest(None)]
    if KINDS[api.GetValueType(value)] == "tensor":
        info = api.GetTensorTypeAndShape(value)
        kind = element_type(api.GetTensorElementType(info))
        shape = tuple(api.GetDimensions(info, api.GetDimensionsCount(info)))
        api.ReleaseTensorTypeAndShapeInfo(info)
        if kind is not STRING and kind.dtype is not None and kind.size(shape):
            data = library.ffi.buffer(api.GetTensorMutableData(value), kind.size(shape))
            return list(digest(np.frombuffer(data, kind.dtype).reshape(shape)))
    return list(digest(read_value(library, value)))


def digest(value: Any) -> Iterator[Digest]:
    """The digests of an output in the form that `read_value` gives."""
    if isinstance(value, list):
        yield Digest(len(value))
        for item in value:
            yield from digest(item)
    elif isinstance(value, dict):
        yield from digest([np.array(list(value)), np.array(list(value.values()))])
    elif isinstance(value, RawArray):
        yield Digest((value.shape, zlib.crc32(value.data)))
    elif value.dtype.kind in "OU":
        yield Digest((value.shape, zlib.crc32(ascii(value.tolist()).encode())))
    elif value.dtype.kind != "f" or not value.size:
        yield Digest((value.shape, zlib.crc32(value.reshape(-1))))
    else:
        flat = value.reshape(-1)
        with np.errstate(all="ignore"):
            means = [part.mean(dtype=np.float64) for part in np.array_split(flat, min(_PARTS, flat.size))]
        samples = flat[np.linspace(0, flat.size - 1, min(_SAMPLES, flat.size)).astype(np.int64)]
        tolerance = _HALF_TOLERANCE if value.itemsize == 2 else _TOLERANCE
        yield Digest(value.shape, np.concatenate([samples, means]), tolerance)


def agree(one: Sequence[Digest], other: Sequence[Digest]) -> bool:
    """Whether two runs gave the same outputs, but for rounding."""
    return len(one) == len(other) and all(map(_agree, one, other))


def _agree(one: Digest, other: Digest) -> bool:
    if one.exact != other.exact or one.close is None:
        return one.exact == other.exact
    largest = np.abs(one.close[np.isfinite(one.close)]).max(initial=0)
    return bool(np.allclose(one.close, other.close, rtol=0, atol=one.tolerance * largest, equal_nan=True))
