"""Ranges of a model's dimensions, and the seeded mix of shapes that is drawn from them."""

from __future__ import annotations

import math
import random
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ortprobe.errors import UsageError
from ortprobe.inputs.dimensions import Dimensions, dimension_names
from ortprobe.inputs.types import ValueInfo

Sizes = dict[str, int]

_BATCHES = range(1, 9)
_LENGTHS = range(8, 129)


@dataclass(frozen=True)
class Range:
    """The sizes that a dimension takes. Several `names` always have the same size."""

    names: tuple[str, ...]
    sizes: range

    def __str__(self) -> str:
        low, high, step = self.sizes[0], self.sizes[-1], self.sizes.step
        sizes = f"{low}..{high}" + (f":{step}" if step > 1 else "") if high > low else str(low)
        return f"{','.join(self.names)}={sizes}"


def check_ranges(ranges: Sequence[Range], inputs: Sequence[ValueInfo], model: str, file: Path | None) -> None:
    """Refuses ranges that overlap, that the model lacks, or that an array in the .npz `file` fixes."""
    names = [name for each in ranges for name in each.names]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"--dim gives {name!r} more than one range", "keep one of them")
    Dimensions(inputs, largest(ranges), model)  # refuses a name that the model lacks
    if file:
        with zipfile.ZipFile(file) as archive:
            given = {member.removesuffix(".npy") for member in archive.namelist()}
        for name in _open_dimensions([info for info in inputs if info.name in given]):
            if name in names:
                raise UsageError(
                    f"--dim cannot vary {name!r}, because an array in {file} fixes it",
                    "keep in that file only the inputs whose shapes stay the same",
                )


def guess_ranges(inputs: Sequence[ValueInfo]) -> list[Range]:
    """Modest ranges for a batch and for a sequence's length. Other sizes often have rules to keep to."""
    decoder = Dimensions(inputs, {}, "").past > 0  # it takes one token at a time
    symbols = {size for info in inputs for size in info.innermost().shape if isinstance(size, str)}
    ranges = []
    for name in filter(symbols.__contains__, _open_dimensions(inputs)):
        if "batch" in name.lower():
            ranges.append(Range((name,), _BATCHES))
        elif not decoder and ("seq" in name.lower() or name.lower() == "length"):
            ranges.append(Range((name,), _LENGTHS))
    return ranges


def left_out(ranges: Sequence[Range], inputs: Sequence[ValueInfo]) -> list[str]:
    """The open dimensions that have no range."""
    return [name for name in _open_dimensions(inputs) if name not in largest(ranges)]


def largest(ranges: Sequence[Range]) -> Sizes:
    """The shape at the top of every range."""
    return {name: each.sizes[-1] for each in ranges for name in each.names}


def mix(ranges: Sequence[Range], count: int) -> list[Sizes]:
    """Draws `count` shapes, the largest among them, and then the same again in another order.

    Each range is cut into parts that give one size each, so a few shapes cover it. The largest shape stands
    for the top part. They come twice because ORT plans a memory pattern in a shape's first run, and
    allocates it in the second.
    """
    seeded = random.Random(0)
    shapes: list[Sizes] = [{} for _ in range(count - 1)]
    for each in ranges:
        seeded.shuffle(shapes)
        for part, shape in enumerate(shapes):
            size = _size_at(each.sizes, (part + seeded.random()) / count)
            shape.update(dict.fromkeys(each.names, size))
    shapes.append(largest(ranges))
    # Shrinkage never frees an arena's first region, so the start is small, as a service's warm-up is.
    smallest, *rest = sorted(shapes, key=lambda shape: math.prod(shape.values()))
    return [smallest, *seeded.sample(rest, count - 1), *seeded.sample(shapes, count)]


def _size_at(sizes: range, fraction: float) -> int:
    """The size that far along a logarithmic scale. As in a service, most requests are then small."""
    low = max(sizes[0], 1)
    high = low + len(sizes) * sizes.step
    index = int((low * (high / low) ** fraction - low) / sizes.step)
    return sizes[min(index, len(sizes) - 1)]


def _open_dimensions(inputs: Sequence[ValueInfo]) -> list[str]:
    """The names of the dimensions that have no fixed size. "past + 1" stands for the names in it."""
    names = []
    for tensor in (info.innermost() for info in inputs):
        formulas = {size for size in tensor.shape if len(dimension_names(tensor.name, [size])) > 1}
        names += [name for name in dimension_names(tensor.name, tensor.shape) if name not in formulas]
    return list(dict.fromkeys(names))
