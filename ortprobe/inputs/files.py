"""Checks the files that the user names, without a runtime and without importing numpy."""

from __future__ import annotations

import functools
import mmap
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ortprobe.errors import UsageError

SAVE_INPUTS = (
    'write it with numpy.savez("inputs.npz", NAME=array, ...), with strings as dtype str, not object'
)

_LFS_POINTER = b"version https://git-lfs"


def check_file(path: Path, role: str) -> None:
    """Refuses all but a readable file with contents. `role` names it in errors, as in "model"."""
    try:
        if path.is_dir():
            raise UsageError(f"{role} {path} is a folder", "name the file itself")
        if path.exists() and not path.is_file():
            raise UsageError(f"{role} {path} is not a regular file", "save it to a file first")
        with path.open("rb") as stream:
            start = stream.read(256)
    except FileNotFoundError:
        raise UsageError(f"{role} {path} does not exist", "check the path") from None
    except OSError as error:
        raise UsageError(
            f"cannot read {role} {path}: {error.strerror}", "check its path and permissions"
        ) from None
    check_start(start, f"{role} {path}")


def check_start(start: bytes, what: str) -> None:
    """Refuses contents that are empty, or only a stand-in for the real file."""
    if not start:
        raise UsageError(f"{what} is empty", "download or write it again")
    if start.startswith(_LFS_POINTER):
        raise UsageError(f"{what} is a Git LFS pointer, not the file itself", "fetch it with: git lfs pull")


def check_inputs_file(path: Path) -> None:
    check_file(path, "inputs file")
    if not zipfile.is_zipfile(path):
        raise UsageError(f"inputs file {path} is not an .npz archive", SAVE_INPUTS)


def check_external_data(model: Path) -> None:
    """Refuses missing or short weight files. Old runtimes map a short one, and die of SIGBUS."""
    for name, needed in _external_data(model):
        file = model.parent / name
        if not os.path.isfile(file):
            raise UsageError(
                f"the external data of model {model} is missing: there is no file {file}",
                "keep the weights file beside the model, under that name",
            )
        if (size := file.stat().st_size) < needed:
            check_file(file, "external data file")
            raise UsageError(
                f"external data file {file} is truncated: it has {size:,} bytes and needs {needed:,}",
                "download or copy it again",
            )


def _external_data(model: Path) -> Iterator[tuple[str, int]]:
    """Yields the file of each initializer that is stored outside the model, and how long that must be.

    One that nothing uses is left out, as the runtime drops it unread. A file that is not ONNX gives nothing.
    The numbers here and below are field numbers in onnx.proto.
    """
    with (
        suppress(OSError, ValueError, IndexError, RecursionError),
        model.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        whole = range(len(data))
        used = functools.cache(
            lambda: {name for graph in _find(data, whole, 7) for name in _used(data, graph)}
        )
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


def declared_shapes(model: Path) -> dict[str, list[int | str | None]]:
    """The shapes of a model's inputs, with the symbols of open dimensions. Empty if it is no ONNX file."""
    with (
        suppress(OSError, ValueError, IndexError),
        open(model if model.is_file() else os.devnull, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        return {
            _text(data, name): [_dimension(data, each) for each in _find(data, value, 2, 1, 2, 1)]
            for value in _find(data, range(len(data)), 7, 11)
            for name in _find(data, value, 1)
        }
    return {}


def _dimension(data: mmap.mmap, span: range) -> int | str | None:
    for number, value in _fields(data, span):
        if number == 2 and isinstance(value, range):
            return _text(data, value) or None
        # Some exporters write -1 for an open dimension.
        if number == 1 and isinstance(value, int) and value < 1 << 63:
            return value
    return None


def _used(data: mmap.mmap, graph: range) -> Iterator[str]:
    """Yields the names that a graph's nodes take or that it gives out, and so on for its subgraphs."""
    yield from (_text(data, name) for name in _find(data, graph, 12, 1))
    for node in _find(data, graph, 1):
        yield from (_text(data, name) for name in _find(data, node, 1))
        for inner in (*_find(data, node, 5, 6), *_find(data, node, 5, 11)):
            yield from _used(data, inner)


def _text(data: mmap.mmap, span: range) -> str:
    return data[span.start : span.stop].decode(errors="surrogateescape")


def _find(data: mmap.mmap, span: range, *path: int) -> Iterator[range]:
    """Yields the places of the messages or strings reached by following field numbers."""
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
