"""Chooses sizes for the dimensions that a model leaves open, from their names and places."""

from __future__ import annotations

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence

from ortprobe.errors import UsageError
from ortprobe.inputs.types import ValueInfo

LENGTH = 8  # of a sequence, and of whatever else has no better guess
PAST = 4  # tokens in a decoder's cache: not 0, since some kernels refuse empty tensors
IMAGE = 224  # survives five halvings, as common vision models need
AUDIO = 16000  # one second, longer than the window of common speech models

_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


def dimension_names(name: str, shape: Sequence[int | str | None]) -> list[str]:
    """Lists the names of an input's open dimensions: their symbols, or "input:axis" where they have none."""
    names = []
    for axis, size in enumerate(shape):
        if size is None:
            names.append(f"{name}:{axis}")
        elif isinstance(size, str):
            formula = _formula(size)
            terms = [node.id for node in ast.walk(formula) if isinstance(node, ast.Name)] if formula else []
            names += [size, *terms]
    return names


def settable_names(name: str, shape: Sequence[int | str | None]) -> list[str]:
    """Lists the names that --dim takes. An axis with a symbol such as "?" also has the name "input:axis"."""
    places = [f"{name}:{axis}" for axis, size in enumerate(shape) if _is_placeholder(size)]
    return dimension_names(name, shape) + places


def sizes_in_run(
    declared: Mapping[str, Sequence[int | str | None]], given: Mapping[str, Sequence[int]]
) -> dict[str, int] | None:
    """The sizes of a run's open dimensions, by their names for --dim. None if the inputs are not the model's.

    Unnamed dimensions with the same axis and size are taken to be one, and their names are joined.
    """
    sizes: dict[str, int] = {}
    unnamed: dict[tuple[int, int], list[str]] = {}
    for name, shape in given.items():
        if name not in declared or len(declared[name]) != len(shape):
            return None
        for axis, (symbol, size) in enumerate(zip(declared[name], shape, strict=True)):
            if symbol is None or _is_placeholder(symbol):
                unnamed.setdefault((axis, size), []).append(f"{name}:{axis}")
            elif isinstance(symbol, str) and not _formula(symbol):
                sizes[symbol] = size
    return sizes | {",".join(names): size for (_, size), names in unnamed.items()}


def _is_placeholder(size: int | str | None) -> bool:
    return isinstance(size, str) and bool(re.fullmatch(r"\W+|-1|None", size))


class Dimensions:
    """Gives each open dimension a size: one per name, so that inputs which share a symbol agree."""

    def __init__(self, inputs: Sequence[ValueInfo], chosen: Mapping[str, int], model: str) -> None:
        tensors = [info.innermost() for info in inputs]
        self._names = list(dict.fromkeys(n for t in tensors for n in settable_names(t.name, t.shape)))
        for name, size in chosen.items():
            if name not in self._names:
                known = f"it has: {', '.join(self._names)}" if self._names else "its shapes are all fixed"
                raise UsageError(f"{model} has no input dimension named {name!r}", f"correct --dim; {known}")
            if not isinstance(size, int) or size < 0:
                raise UsageError(f"dimension {name!r} cannot be {size!r}", "give a whole number, 0 or more")
        self._sizes = dict(chosen)
        self._past = next((n for n in self._names if "past" in n.lower() and not _formula(n)), None)

    @property
    def past(self) -> int:
        """The tokens that a decoder has already seen; 0 for any other model."""
        return self._sizes.get(self._past, PAST) if self._past else 0

    @property
    def length(self) -> int:
        """The number of new tokens. A decoder with a cache is fed one at a time, which all of them accept."""
        for name in self._names:
            lower = name.lower()
            other = any(word in lower for word in ("past", "total", "encoder"))
            if name in self._sizes and "seq" in lower and not other:
                return self._sizes[name]
        return 1 if self._past else LENGTH

    def fix(self, symbol: str, size: int) -> int:
        """Gives a symbol its size unless it has one, and returns the size that holds."""
        return self._sizes.setdefault(symbol, size)

    def sizes(self) -> dict[str, int]:
        """Returns the sizes that are settled so far."""
        return dict(self._sizes)

    @staticmethod
    def controls(info: ValueInfo, axis: int) -> list[str]:
        """Lists the names to set in order to change one axis."""
        size = info.shape[axis]
        if size is None or _is_placeholder(size):
            return [f"{info.name}:{axis}"]
        names = dimension_names(info.name, [size])
        return names[1:] or names

    def shape(self, info: ValueInfo) -> tuple[int, ...]:
        return tuple(self._axis(info, axis) for axis in range(len(info.shape)))

    def _axis(self, info: ValueInfo, axis: int) -> int:
        size, place = info.shape[axis], f"{info.name}:{axis}"
        if isinstance(size, int):
            return size
        return self._size(place if size is None or place in self._sizes else size, info, axis)

    def _size(self, name: str, info: ValueInfo, axis: int) -> int:
        if name not in self._sizes:
            formula = _formula(name)
            size = self._evaluate(formula, info, axis) if formula else self._guess(name, info, axis)
            self._sizes[name] = max(size, 0)
        return self._sizes[name]

    def _evaluate(self, node: ast.AST, info: ValueInfo, axis: int) -> int:
        if isinstance(node, ast.BinOp):
            left, right = (self._evaluate(side, info, axis) for side in (node.left, node.right))
            try:
                return _OPERATORS[type(node.op)](left, right)
            except ZeroDivisionError:
                return 0
        return self._size(node.id, info, axis) if isinstance(node, ast.Name) else int(ast.unparse(node))

    def _guess(self, name: str, info: ValueInfo, axis: int) -> int:
        word = "" if name == f"{info.name}:{axis}" else name.lower()
        if "batch" in word:
            return 1
        if "past" in word:
            return self.past
        if "total" in word:
            return self.past + self.length
        if "seq" in word:
            return self.length
        if "channel" in word:
            return 3
        if "height" in word or "width" in word:
            return IMAGE
        if "samples" in word and axis > 0:
            return AUDIO
        if axis == 0:
            return 1
        if len(info.shape) == 4 and not self._past:  # an image, with its channels first or last
            return 3 if axis == 1 and info.shape[3] not in (1, 3) else IMAGE
        return self.length


@functools.cache
def _formula(symbol: str) -> ast.expr | None:
    """Parses the arithmetic in a symbol such as "past_sequence_length + 1". A plain name gives None."""
    if re.search(r"[a-z]-[a-z]", symbol, re.I):  # a hyphen, as in "batch-size"
        return None
    try:
        node = ast.parse(symbol.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return node if isinstance(node, ast.BinOp) and _is_arithmetic(node) else None


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):
        return type(node.op) in _OPERATORS and _is_arithmetic(node.left) and _is_arithmetic(node.right)
    return isinstance(node, ast.Name) or (isinstance(node, ast.Constant) and type(node.value) is int)
