"""Reads `Tensor`s: their buffers, allocators, element types and shapes."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from ortprobe.inputs.types import type_name
from ortprobe.judge.evidence import Mask, among, distinct
from ortprobe.report.memory import LiveTensors
from ortprobe.state.objects import Objects, low_half
from ortprobe.system.memory_view import Words

# A Tensor's words. It owns its buffer if it has an allocator.
_BUFFER, _ALLOCATOR, _RANK, _DIMENSIONS, _TYPE = 0, 1, 3, 4, 11
_MOST_DIMENSIONS = 32
# Further shapes are counted together, so that memory stays bounded.
_MOST_SHAPES = 10_000


class Tensors(NamedTuple):
    """Columns. `codes` are ONNX's element types. A row of `shapes` is filled up with -1."""

    addresses: Words
    buffers: Words
    sizes: Words
    allocators: Words
    codes: Words
    shapes: Words

    def where(self, wanted: Mask) -> Tensors:
        return Tensors(*(column[wanted] for column in self))


def in_values(objects: Objects, controls: Words, vtables: Words) -> Words:
    """What the OrtValues with these control blocks hold, for those that still have an owner."""
    rows = objects.view.gather(controls, 4)
    # No weak_ptr is made of a value, so its weak count is 1. A stray copy of the vtable pointer lacks that.
    owners, weak = rows[:, 1] & 0xFFFFFFFF, rows[:, 1] >> 32
    return np.asarray(rows[among(rows[:, 0], vtables) & (owners > 0) & (weak == 1), 3])


def read_tensors(objects: Objects, addresses: Words) -> Tensors:
    """Leaves out what is no tensor, such as a sequence, and what changed as it was read."""
    rows = objects.view.gather(addresses, _TYPE + 1)
    ranks, codes, element_bytes = rows[:, _RANK], np.zeros_like(addresses), np.zeros_like(addresses)
    for element_type in distinct(rows[:, _TYPE]).tolist():
        vtable, _, size, code = objects.words(element_type, 4)
        if "PrimitiveDataType" in objects.classes.get(vtable, ""):
            of_type = rows[:, _TYPE] == element_type
            codes[of_type], element_bytes[of_type] = low_half(code), size
    is_tensor = (codes > 0) & (ranks >= 0) & (ranks <= _MOST_DIMENSIONS)
    dimensions = objects.view.gather(rows[:, _DIMENSIONS], int(ranks[is_tensor].max(initial=0)))
    used = np.arange(dimensions.shape[1]) < ranks[:, None]
    sizes = np.where(used, dimensions, 1).prod(axis=1) * element_bytes
    columns = (rows[:, _BUFFER], sizes, rows[:, _ALLOCATOR], codes, np.where(used, dimensions, -1))
    stayed = (rows == objects.view.gather(addresses, _TYPE + 1)).all(axis=1)
    return Tensors(addresses, *columns).where(is_tensor & stayed & (sizes >= 0))


class TensorGroups:
    """Counts tensors by their owner, element type and shape."""

    def __init__(self) -> None:
        self._totals: dict[int, dict[tuple[int, tuple[int, ...] | None], Words]] = defaultdict(dict)
        self._room = _MOST_SHAPES

    def add(self, owner: int, tensors: Tensors) -> None:
        totals, rows = self._totals[owner], np.column_stack([tensors.codes, tensors.sizes, tensors.shapes])
        for row, count in Counter(map(tuple, rows.tolist())).items():
            code, size, *dimensions = (number for number in row if number >= 0)
            is_new = (code, shape := tuple(dimensions)) not in totals
            self._room -= is_new
            key = (code, None if is_new and self._room < 0 else shape)
            totals[key] = totals.get(key, 0) + np.array([count, count * size])

    def of(self, owner: int) -> list[LiveTensors]:
        return [
            LiveTensors(type_name(code), None if shape is None else list(shape), *totals.tolist())
            for (code, shape), totals in self._totals[owner].items()
        ]
