"""Reads the inputs of a model in ONNX Runtime's own format, which is a FlatBuffer.

The numbers are the places of fields in the tables of ort.fbs.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from dataclasses import dataclass

from ortprobe.inputs.models import Shape

_TENSOR, _SEQUENCE = 1, 2
_NUMBER, _SYMBOL = 1, 2


def is_ort_format(data: mmap.mmap) -> bool:
    return data[4:8] == b"ORTM"


def input_shapes(data: mmap.mmap) -> Iterator[tuple[str, Shape]]:
    """Raises ValueError if the file is damaged."""
    graph = _Table(data, _follow(data, 0)).table(1).table(7)
    inputs = {_text(data, at) for at in graph.items(5)}
    for value in (_Table(data, at) for at in graph.items(1)):
        if (name := value.text(0)) in inputs:
            kind = value.table(2)
            while kind.number(1, 1) == _SEQUENCE:
                kind = kind.table(2).table(0)
            if kind.number(1, 1) == _TENSOR:
                yield name, [_axis(_Table(data, at).table(0)) for at in kind.table(2).table(1).items(0)]


def _axis(size: _Table) -> int | str | None:
    if size.number(0, 1) == _NUMBER and size.number(1, 8) < 2**63:
        return size.number(1, 8)
    return size.text(2) or None if size.number(0, 1) == _SYMBOL else None


@dataclass(frozen=True)
class _Table:
    """A field that is absent reads as empty, and so does every field of an absent table, which is `at` 0."""

    data: mmap.mmap
    at: int

    def number(self, field: int, size: int) -> int:
        return _number(self.data, at, size) if (at := self._place(field)) else 0

    def text(self, field: int) -> str:
        return _text(self.data, _follow(self.data, at)) if (at := self._place(field)) else ""

    def table(self, field: int) -> _Table:
        return _Table(self.data, _follow(self.data, at) if (at := self._place(field)) else 0)

    def items(self, field: int) -> Iterator[int]:
        """Where each table or string of a vector is."""
        if at := self._place(field):
            vector = _follow(self.data, at)
            for index in range(_number(self.data, vector, 4)):
                yield _follow(self.data, vector + 4 + 4 * index)

    def _place(self, field: int) -> int:
        if not self.at:
            return 0
        layout, entry = self.at - _number(self.data, self.at, 4, signed=True), 4 + 2 * field
        offset = _number(self.data, layout + entry, 2) if entry < _number(self.data, layout, 2) else 0
        return offset and self.at + offset


def _number(data: mmap.mmap, at: int, size: int, *, signed: bool = False) -> int:
    if not 0 <= at <= len(data) - size:
        raise ValueError("outside the file")
    return int.from_bytes(data[at : at + size], "little", signed=signed)


def _follow(data: mmap.mmap, at: int) -> int:
    """An offset only ever leads forward, so no damage makes a loop."""
    if not (offset := _number(data, at, 4)):
        raise ValueError("an offset to itself")
    return at + offset


def _text(data: mmap.mmap, at: int) -> str:
    return data[at + 4 : at + 4 + _number(data, at, 4)].decode(errors="surrogateescape")
