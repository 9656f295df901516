"""Searches for sizes and values that a model runs on, when it fails on the first guess at its inputs.

Each candidate changes one thing. A candidate that fails in a new way has got further, so the search also goes
on from there. That meets several rules in turn without trying every combination.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations_with_replacement, zip_longest
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ortprobe.inputs.dimensions import Dimensions
from ortprobe.inputs.feeds import read_inputs
from ortprobe.inputs.types import ValueInfo, element_type

T = TypeVar("T")

# Powers of two, and the usual sides of images, bands of spectrograms and windows of audio.
_COMMON = (48, 512, 32, 64, 256, 128, 1, 2, 16, 3, 4, 1024, 80, 96, 224, 640, 320, 28, 384, 4096, 3000, 16000)
# Each probe repeats the run, so a candidate holds no more than one colour image of 1,024 by 1,024.
_MOST_ELEMENTS = 4 << 20
# A batch multiplies the work, and no model needs a large one.
_LARGEST_BATCH = 8
# More dimensions than this in like inputs are one for each layer, and change only together.
_MOST_ALIKE = 4
# A float input with no more values than this is a setting, such as a scale, and not data.
_LONGEST_SETTING = 4
# What a setting is raised to. Should that lengthen the run instead, the first step costs little.
_RAISED = (2, 4, 8, 16)
_MOST_HINTS = 8
# Sizes are wrong more often than values, so they get this many tries first.
_HEAD_START = 2
# Turning a switch off may skip much of the model, as `use_cache_branch` does, so that waits longer.
_HEAD_START_ON_SWITCHES = 24


@dataclass(frozen=True)
class Choice:
    """How inputs differ from the first guess: sizes by dimension, and the one value that fills an input."""

    dims: dict[str, int] = field(default_factory=dict)
    values: dict[str, int] = field(default_factory=dict)


def with_values(feeds: Mapping[str, Any], values: Mapping[str, int]) -> dict[str, Any]:
    """Returns the feeds, with each input that `values` names filled with its value."""
    return {
        name: np.full_like(feed, values[name]) if name in values else feed for name, feed in feeds.items()
    }


class Candidates:
    """Proposes inputs. It varies all that neither `dims` nor the .npz `file` fixes."""

    def __init__(
        self, inputs: Sequence[ValueInfo], dims: Mapping[str, int], file: Path | None, model: str
    ) -> None:
        self.inputs, self._model = inputs, model
        dimensions = Dimensions(inputs, dims, model)
        self.given = read_inputs(file, inputs, dimensions, model) if file else {}
        self.fixed = dimensions.sizes()
        tensors = [info.innermost() for info in inputs if info.name not in self.given]
        self._tensors = [info for info in tensors if info.kind == "tensor"]
        self._most_elements = max(_MOST_ELEMENTS, 2 * self._elements(Choice()))

    def shapes(self, choice: Choice) -> dict[str, list[int]]:
        """Returns the shape of each tensor input. For a sequence it is the shape of an item."""
        dimensions = self._dimensions(choice)
        shapes = {info.name: list(dimensions.shape(info)) for info in self._tensors}
        for name, value in self.given.items():
            item = value[0] if isinstance(value, list) else value
            shapes[name] = list(item.shape)
        return {info.name: shapes[info.name] for info in self.inputs if info.name in shapes}

    def sizes(self, choice: Choice) -> dict[str, int]:
        """Returns the size of each dimension that may vary."""
        return {name: size for name, _, _, size in self._axes(choice)}

    def search(self, failure_of: Callable[[Choice], str | None]) -> None:
        """Hands candidates to `failure_of`, which gives None for one that runs. The last such is the best.

        The same messages always give the same order.
        """
        seen, kinds = set(), set()
        # For each candidate that got further: its changes that are yet to try, and the numbers in its error.
        waiting: deque[tuple[Iterator[Choice], Choice, list[int]]] = deque([(iter([Choice()]), Choice(), [])])
        while waiting:
            changes, base, hints = turn = waiting.popleft()
            if (choice := next(changes, None)) is None:
                continue
            key = repr((self.shapes(choice), sorted(choice.values.items())))
            if key in seen or not self._is_worth_running(choice):
                waiting.appendleft(turn)
                continue
            seen.add(key)
            if (message := failure_of(choice)) is None:
                self._simplify(choice, failure_of)
                return
            waiting.append(turn)
            kind, own_hints = _failure_signature(message), _numbers_named(message)
            # Nodes without names fail in the same words. One is behind us if its number is no longer named.
            taken = {size for _, size in choice.dims.items() - base.dims.items()} - {1}
            if kind not in kinds or taken & set(hints) - set(own_hints):
                kinds.add(kind)
                waiting.appendleft((self._changes(choice, own_hints), choice, own_hints))

    def shorten(self, choice: Choice, is_shorter: Callable[[Choice], bool]) -> None:
        """Raises each setting, such as a voice's speed, for as long as that makes the outputs shorter."""
        shapes = self.shapes(choice)
        for info in self.inputs:
            if info.kind == "tensor" and info.name not in self.given and _is_setting(info, shapes[info.name]):
                for value in _RAISED:
                    raised = Choice(choice.dims, choice.values | {info.name: value})
                    if not is_shorter(raised):
                        break
                    choice = raised

    def _simplify(self, choice: Choice, failure_of: Callable[[Choice], str | None]) -> None:
        """Takes back the changes that were made on the way and are not needed."""
        if not 1 < len(choice.dims) + len(choice.values) <= 2 * _MOST_ALIKE:
            return
        for value, dim in [
            *((name, None) for name in choice.values),
            *((None, name) for name in choice.dims),
        ]:
            simpler = Choice(_without(choice.dims, dim), _without(choice.values, value))
            if simpler != Choice() and self._is_worth_running(simpler) and failure_of(simpler) is None:
                choice = simpler

    def _dimensions(self, choice: Choice) -> Dimensions:
        return Dimensions(self.inputs, self.fixed | choice.dims, self._model)

    def _axes(self, choice: Choice) -> Iterator[tuple[str, ValueInfo, int, int]]:
        """Yields each name that may vary, with an input and an axis that it sizes, and its size."""
        dimensions = self._dimensions(choice)
        for info in self._tensors:
            for axis, size in enumerate(dimensions.shape(info)):
                for name in dimensions.controls(info, axis):
                    if name not in self.fixed and info.shape[axis] not in self.fixed:
                        yield name, info, axis, dimensions.sizes().get(name, size)

    def _elements(self, choice: Choice) -> int:
        return sum(math.prod(shape) for shape in self.shapes(choice).values())

    def _is_worth_running(self, choice: Choice) -> bool:
        """Whether the inputs are neither too large nor all empty. Kernels pass over empty tensors."""
        return choice == Choice() or 0 < self._elements(choice) <= self._most_elements

    def _changes(self, base: Choice, hints: list[int]) -> Iterator[Choice]:
        """Yields the candidates one change from `base`: each input's likeliest before any one's second."""
        related = self._related(base)
        resized = [
            [Choice(base.dims | dict.fromkeys(names, size), base.values) for size in sizes]
            for names, sizes in self._sizes_to_try(base, hints, related)
        ]
        shapes = self.shapes(base)
        refilled = [
            [
                None if value is None else Choice(base.dims, base.values | {info.name: value})
                for value in _values_to_try(info, shapes[info.name], hints, related)
            ]
            for info in self.inputs
            if info.kind == "tensor" and info.name not in self.given
        ]
        return _interleave(*resized, *refilled)

    def _related(self, base: Choice) -> list[int]:
        """Lists the open dimensions' sizes and their sums, as a total length is the past plus the new."""
        shapes = self.shapes(base)
        sizes = {
            size
            for info in self.inputs
            for size, declared in zip(shapes.get(info.name, ()), info.innermost().shape, strict=False)
            if size and not isinstance(declared, int)
        }
        sums = {one + other for one, other in combinations_with_replacement(sizes, 2)}
        return [*sorted(sizes), *sorted(sums - sizes)]

    def _sizes_to_try(
        self, base: Choice, hints: list[int], related: list[int]
    ) -> Iterator[tuple[tuple[str, ...], list[int]]]:
        """Yields each group of dimensions that change together, with the sizes to try."""
        alike: dict[object, dict[str, None]] = defaultdict(dict)
        equal: dict[int, dict[str, None]] = defaultdict(dict)
        batches, caches = set(), set()
        for name, info, axis, size in self._axes(base):
            layout = tuple(extent if isinstance(extent, int) else None for extent in info.shape)
            alike[info.element_type, layout, axis][name] = None
            if "batch" in name.lower() or (axis == 0 and len(layout) > 2 and size == 1):
                batches.add(name)
            elif axis or len(layout) == 1:
                equal[size][name] = None
                if len(layout) > 2 and len(self.inputs) > 1:
                    caches.add(name)
        layers = {name for names in alike.values() if len(names) > _MOST_ALIKE for name in names}
        singles = [[name] for name in self.sizes(base) if name not in layers]
        groups = [*singles, *equal.values(), *alike.values(), list(chain(*equal.values()))]
        sizes = list(dict.fromkeys(_interleave(_COMMON, hints, related)))
        for names in sorted(dict.fromkeys(map(tuple, filter(None, groups))), key=batches.issuperset):
            if batches.intersection(names):
                yield names, [size for size in sizes if size <= _LARGEST_BATCH]
            else:  # a decoder starts with an empty cache, and some run on no other
                yield names, [*sizes[:6], 0, *sizes[6:]] if caches.issuperset(names) else sizes


def _values_to_try(
    info: ValueInfo, shape: list[int], hints: list[int], related: list[int]
) -> list[int | None]:
    """Lists the values to fill an input with, where None skips a turn. Integers often give a length."""
    dtype = element_type(info.element_type).dtype
    if dtype is not None and dtype.kind == "b":
        return [*[None] * _HEAD_START_ON_SWITCHES, 0]
    if dtype is not None and dtype.kind in "iu":
        values = dict.fromkeys(_interleave((0, 1, 2), related[::-1], hints))
        return [*[None] * _HEAD_START, *(value for value in values if value <= np.iinfo(dtype).max)]
    return [*[None] * _HEAD_START, 1, 0, 2] if _is_setting(info, shape) else []


def _is_setting(info: ValueInfo, shape: list[int]) -> bool:
    dtype = element_type(info.element_type).dtype
    return dtype is not None and dtype.kind == "f" and math.prod(shape) <= _LONGEST_SETTING


def _without(changes: dict[str, int], unwanted: str | None) -> dict[str, int]:
    return {name: number for name, number in changes.items() if name != unwanted}


def _interleave(*lists: Iterable[T | None]) -> Iterator[T]:
    return (item for items in zip_longest(*lists) for item in items if item is not None)


def _failure_signature(message: str) -> tuple[str, ...]:
    """Reduces an error to the node that failed and its words, without the numbers."""
    return *re.findall(r"Name:'(.*?)'", message), re.sub(r"[^A-Za-z]", "", message)


def _numbers_named(message: str) -> list[int]:
    """Lists the numbers in a kernel's error, which often names the size or shape that it wants."""
    complaint = message.rpartition("Status Message:")[2]
    numbers = [int(digits) for digits in re.findall(r"(?<![\w./-])\d{1,7}(?![\w/]|\.\w)", complaint)]
    shapes = [re.findall(r"-?\d+", shape) for shape in re.findall(r"\{(?:-?\d{1,7},? ?){1,8}\}", complaint)]
    products = [abs(math.prod(map(int, shape))) for shape in shapes]
    found = dict.fromkeys(_interleave(numbers[::-1], products[::-1]))
    return [number for number in found if 1 < number <= _MOST_ELEMENTS][:_MOST_HINTS]
