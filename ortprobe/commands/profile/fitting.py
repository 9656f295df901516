"""Predicts a run at a large shape from recorded runs at small ones.

The runs go through the same nodes, so their buffers correspond. Each axis of each tensor, and the size of
each other buffer, is then fitted with a polynomial in the model's dimensions.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ortprobe.commands.profile.recording import tensor_bytes
from ortprobe.commands.profile.runs import Buffer, Free, NodeUse, Pool, Run, Step, Tensor
from ortprobe.report.frames import Node

# The size of each dimension that varies.
Point = tuple[int, ...]
Cause = Literal["data", "history", "course", "missed", "room", "unseen", "unread"]

# Attention over an image whose height and width are kept equal grows with the fourth power.
_HIGHEST_DEGREE = 4
# Sizes that are rounded, as a convolution's are, miss their polynomial by up to this share of the largest.
_ROUNDING = 0.02
# A fit may miss an unseen run's bytes in use, at any node, by this share of the peak.
_TOLERANCE = 0.05
# Or by this much, since the log leaves out small blocks of scratch.
_NEGLIGIBLE = 16 << 10
# How much these operators select depends on the values, also when the values tried select nothing.
_SELECTING = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})


class UnpredictableError(Exception):
    """Why nothing is predicted, and the node at which that shows."""

    def __init__(self, cause: Cause, node: Node | None = None) -> None:
        self.cause, self.node = cause, node


def check_data(usual: Run, scrambled: Run | None) -> None:
    """Raises if sizes depend on more than the shape. `scrambled` is None if the model refused its values."""
    steps = usual.root.steps()
    for step, other in zip(steps, scrambled.root.steps() if scrambled else steps, strict=False):
        shapes = [usual.shapes[tensor] for tensor in step.outputs]
        differs = scrambled and shapes != [scrambled.shapes[tensor] for tensor in other.outputs]
        is_unknown = step.node and step.node.op_type in _SELECTING and not (shapes and scrambled)
        if differs or is_unknown or _inner_nodes(step) != _inner_nodes(other):
            raise UnpredictableError("data", step.node)
    if scrambled and (use := _first_difference(scrambled, usual)):  # as where a kernel keeps its workspace
        raise UnpredictableError("history", use.node)


def _first_difference(guess: Run, truth: Run) -> NodeUse | None:
    for ours, theirs in zip(guess.timelines, truth.timelines, strict=False):
        for one, other in zip(ours.nodes, theirs.nodes, strict=False):
            if abs(one.most - other.most) > max(_TOLERANCE * theirs.peak.most, _NEGLIGIBLE):
                return other
    return None


def _inner_nodes(step: Step) -> list[Node | None]:
    return [event.node for event in step.events if isinstance(event, Step)]


class _Table:
    """Lines up the runs. `root` has the last one's tree, and `columns` every figure of it in every run."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = [replace(run, sizes=dict(run.sizes)) for run in runs]
        self._pools = sorted({buffer.pool for run in runs for buffer in run.sizes}, key=str)
        self.columns: dict[tuple[int, ...], int] = {}  # most are repeated
        self.sizes: dict[Buffer, int] = {}
        self.axes: dict[Tensor, list[int]] = {}
        self.filled: dict[Buffer, Tensor] = {}  # buffers that are as large as their tensor
        self.inputs = self._column([run.input_bytes for run in runs])
        self.root = self._align([run.root for run in runs])

    def _column(self, values: Sequence[int]) -> int:
        return self.columns.setdefault(tuple(values), len(self.columns))

    def _align(self, steps: list[Step]) -> Step:
        if len(set(map(_outline, steps))) > 1 and steps[0].node:
            steps = [_folded(step, run, self._pools) for step, run in zip(steps, self._runs, strict=True)]
        if len(set(map(_outline, steps))) > 1:
            raise UnpredictableError("course", steps[0].node)
        aligned: dict[Buffer | Free | Step, Step] = {}
        made: list[list[Any]] = [[e for e in step.events if not isinstance(e, Free)] for step in steps]
        for same in zip(*made, strict=True):
            if isinstance(same[-1], Step):
                aligned[same[-1]] = self._align(list(same))
            else:
                sizes = [run.sizes[buffer] for run, buffer in zip(self._runs, same, strict=True)]
                self.sizes[same[-1]] = self._column(sizes)
        for tensors in zip(*(step.outputs for step in steps), strict=True):
            shapes = [run.shapes[tensor] for run, tensor in zip(self._runs, tensors, strict=True)]
            if len(set(map(len, shapes))) == 1:
                last = tensors[-1]
                self.axes[last] = [self._column(axis) for axis in zip(*shapes, strict=True)]
                column = self.columns.get(tuple(tensor_bytes(last.element_type, shape) for shape in shapes))
                if column is not None and column == self.sizes.get(last.buffer):
                    self.filled.setdefault(last.buffer, last)
        return replace(steps[-1], events=[aligned.get(event, event) for event in steps[-1].events])


def _outline(step: Step) -> tuple[object, ...]:
    """What a step has in common with those that it can be lined up with."""
    made = [e.node if isinstance(e, Step) else e.pool for e in step.events if not isinstance(e, Free)]
    return (*made, len(step.outputs))


def _folded(step: Step, run: Run, pools: list[Pool]) -> Step:
    """A step as its outputs and, for each pool, one buffer that it keeps and one of scratch.

    That is for a node whose own course changes with the shape, such as a loop. The peak stays the same.
    """
    in_use: Counter[Pool] = Counter()
    most: Counter[Pool] = Counter()
    alive: dict[Buffer, int] = {}
    earlier: list[Free] = []
    tensors = {tensor.buffer: tensor for each in step.steps() for tensor in each.outputs}
    for event in step.walk():
        if isinstance(event, Buffer):
            alive[event] = run.sizes[event]
            in_use[event.pool] += alive[event]
            most[event.pool] = max(most[event.pool], in_use[event.pool])
        elif isinstance(event, Free) and event.buffer in alive:
            in_use[event.buffer.pool] -= alive.pop(event.buffer)
            tensors.pop(event.buffer, None)
        elif isinstance(event, Free):
            earlier.append(event)
    events: list[Buffer | Free | Step] = [buffer for buffer in alive if buffer in tensors]
    for pool in pools:
        kept, scratch = Buffer(pool), Buffer(pool)
        run.sizes[kept] = sum(
            size for each, size in alive.items() if each.pool == pool and each not in tensors
        )
        run.sizes[scratch] = most[pool] - in_use[pool]
        events += [kept, scratch, Free(scratch)]
    return Step(step.node, [*events, *earlier], list(tensors.values()))


def _degrees(sizes: Any, values: Any) -> Any:
    """Each column's degree in one dimension: the lowest that is exact, else the lowest that is close."""
    misses = []
    for degree in range(min(_HIGHEST_DEGREE + 1, len(sizes))):
        terms = np.vander(sizes / sizes.max(initial=1), degree + 1)
        misses.append(np.abs(terms @ np.linalg.lstsq(terms, values, rcond=None)[0] - values).max(axis=0))
    # Any sizes lie on a polynomial with as many terms, so an exact fit counts only with a size to spare.
    exact = [(miss < 1e-3, degree) for degree, miss in enumerate(misses[: len(sizes) - 1])]
    close = [(miss <= _ROUNDING * values.max(axis=0), degree) for degree, miss in enumerate(misses[:3])]
    conditions, degrees = zip(*exact, *close, strict=True)
    return np.select(conditions, degrees, default=1)


class Fit:
    """Polynomials through `runs`. The first is the smallest, and others differ from it in one dimension."""

    def __init__(self, runs: Mapping[Point, Run]) -> None:
        self._table = _Table(list(runs.values()))
        self._points = np.array(list(runs), float)
        self._values = np.array(list(self._table.columns), float).T
        self._solve(len(runs))

    def _solve(self, count: int) -> None:
        """Fits the first `count` runs."""
        points, values = self._points[:count], self._values[:count].copy()
        moved = points != points[0]
        lines = [moved.sum(axis=1) == moved[:, index] for index in range(points.shape[1])]
        # Scratch that halves as a shape grows is a kernel's switch to blocks of a fixed size.
        for line in lines:
            switched = 2 * values[line][-1] < values[line].max(axis=0)
            values[:, switched] = values[points.prod(axis=1).argmax(), switched]
        by_dimension = [_degrees(points[line, index], values[line]) for index, line in enumerate(lines)]
        self._degrees = np.array(by_dimension, int).reshape(len(lines), values.shape[1]).T
        self._polynomials = []
        for degrees in np.unique(self._degrees, axis=0):
            members = (self._degrees == degrees).all(axis=1)
            powers = np.array(list(itertools.product(*(range(degree + 1) for degree in degrees))))
            factors = np.linalg.lstsq(self._terms(points, powers), values[:, members], rcond=None)[0]
            self._polynomials.append((members, powers, factors))

    def _terms(self, points: Any, powers: Any) -> Any:
        return ((points / self._points.max(axis=0, initial=1))[:, None, :] ** powers).prod(axis=2)

    def highest_degrees(self) -> list[int]:
        """For each dimension."""
        return [int(degree) for degree in self._degrees.max(axis=0)]

    def degrees_of(self, buffer: Buffer) -> list[int]:
        """The power of each dimension that a predicted buffer grows with."""
        table = self._table
        if buffer in table.filled:
            # In few sizes, a convolution's rounded axis looks like a parabola.
            highest = [_HIGHEST_DEGREE if len(set(sizes)) > 3 else 1 for sizes in self._points.T]
            degrees = np.minimum(self._degrees[table.axes[table.filled[buffer]]], highest).sum(axis=0)
        else:
            degrees = self._degrees[table.sizes[buffer]]
        return [int(degree) for degree in degrees]

    def first_miss(self) -> NodeUse | None:
        """Predicts the last run from the others, and gives the first node at which that is wrong."""
        self._solve(len(self._points) - 1)
        predicted, actual = self.at(tuple(self._points[-1])), self._run(self._values[-1])
        self._solve(len(self._points))
        return _first_difference(predicted, actual)

    def at(self, point: Point) -> Run:
        values = np.zeros(self._values.shape[1])
        for members, powers, factors in self._polynomials:
            values[members] = (self._terms(np.array([point], float), powers) @ factors)[0]
        return self._run(values)

    def _run(self, row: Any) -> Run:
        table, values = self._table, [max(round(value), 0) for value in row.tolist()]
        shapes = {tensor: tuple(values[axis] for axis in axes) for tensor, axes in table.axes.items()}
        sizes = {buffer: values[column] for buffer, column in table.sizes.items()}
        sizes |= {buffer: tensor_bytes(t.element_type, shapes[t]) for buffer, t in table.filled.items()}
        return Run(table.root, sizes, shapes, values[table.inputs])
