"""Reads a few facts from an ONNX file without a runtime, and without touching its weights.

The numbers are field numbers in onnx.proto. A file that is not ONNX gives nothing.
"""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from ortprobe.inputs.models import Shape
from ortprobe.inputs.onnx import ort_format

T = TypeVar("T")


def input_shapes(path: Path) -> list[tuple[str, Shape]]:
    """The name and shape of each input, also for a file in ORT's own format."""
    return _read(path, _input_shapes)


def external_data(path: Path) -> list[tuple[str, int]]:
    """For each initializer that is stored outside the model: its file, and how long that must be.

    One that nothing uses is left out, because the runtime drops it unread.
    """
    return _read(path, _external_data)


def _read(path: Path, reader: Callable[[mmap.mmap], Iterator[T]]) -> list[T]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return list(reader(data))
    except (OSError, ValueError, IndexError, RecursionError):
        return []


def _input_shapes(data: mmap.mmap) -> Iterator[tuple[str, Shape]]:
    if ort_format.is_ort_format(data):
        yield from ort_format.input_shapes(data)
        return
    for info in _find(data, range(len(data)), 7, 11):
        for name in _find(data, info, 1):
            for kind in _find(data, info, 2):
                yield from ((_text(data, name), shape) for shape in _shapes(data, kind))


def _external_data(data: mmap.mmap) -> Iterator[tuple[str, int]]:
    whole = range(len(data))
    used = functools.cache(lambda: {name for graph in _find(data, whole, 7) for name in _used(data, graph)})
    for tensor in _find(data, whole, 7, 5):
        entries = {
            _text(data, key): _text(data, value)
            for entry in _find(data, tensor, 13)
            for key in _find(data, entry, 1)
            for value in _find(data, entry, 2)
        }
        is_external = "location" in entries and (14, 1) in _fields(data, tensor)
        if is_external and any(_text(data, name) in used() for name in _find(data, tensor, 8)):
            yield entries["location"], int(entries.get("offset", 0)) + int(entries.get("length", 0))


def _used(data: mmap.mmap, graph: range) -> Iterator[str]:
    """The names that a graph's nodes take or that it gives out, and the same for the graphs in its nodes."""
    yield from (_text(data, name) for name in _find(data, graph, 12, 1))
    for node in _find(data, graph, 1):
        yield from (_text(data, name) for name in _find(data, node, 1))
        for inner in (*_find(data, node, 5, 6), *_find(data, node, 5, 11)):
            yield from _used(data, inner)


def _shapes(data: mmap.mmap, kind: range) -> Iterator[Shape]:
    for shape in _find(data, kind, 1, 2):
        yield [_axis(data, axis) for axis in _find(data, shape, 1)]
    for container in (4, 9):  # a sequence, an optional
        for item in _find(data, kind, container, 1):
            yield from _shapes(data, item)


def _axis(data: mmap.mmap, axis: range) -> int | str | None:
    for number, value in _fields(data, axis):
        if number == 1 and isinstance(value, int) and value < 2**63:
            return value
        if number == 2 and isinstance(value, range):
            return _text(data, value) or None
    return None


def _text(data: mmap.mmap, span: range) -> str:
    return data[span.start : span.stop].decode(errors="surrogateescape")


def _find(data: mmap.mmap, span: range, *path: int) -> Iterator[range]:
    """The places of the messages or strings reached by following field numbers."""
    for number, value in _fields(data, span):
        if number == path[0] and isinstance(value, range):
            yield from _find(data, value, *path[1:]) if path[1:] else [value]


def _fields(data: mmap.mmap, span: range) -> Iterator[tuple[int, int | range]]:
    at = span.start
    while at < span.stop:
        key, at = _read_varint(data, at)
        if key & 7 in (1, 5):
            at += 8 if key & 7 == 1 else 4
            continue
        if key & 7 not in (0, 2):
            raise ValueError("not protobuf")
        value, at = _read_varint(data, at)
        if key & 7 == 0:
            yield key >> 3, value
        else:
            yield key >> 3, range(at, at + value)
            at += value


def _read_varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("not protobuf")
