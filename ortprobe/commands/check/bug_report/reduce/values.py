"""Replaces weights, constants and inputs with generated values, as far as the fault survives that."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto

from ortprobe.commands.check.bug_report.reduce.case import Case, walk
from ortprobe.commands.check.bug_report.reduce.trials import Trials
from ortprobe.inputs.types import STRING, ElementType, RawArray, element_type

_DATA_FIELDS = (
    "raw_data",
    "float_data",
    "int32_data",
    "string_data",
    "int64_data",
    "double_data",
    "uint64_data",
)
_STANDARD_DOMAIN = re.compile(r"|ai\.onnx.*|com\.microsoft.*|com\.ms\..*")
# Up to these lengths an attribute is a setting, such as the pads of a 4-D tensor or the name of a mode.
_SETTING_INTEGERS, _SETTING_CHARACTERS = 8, 32
# An input is written out in reproduce.c, so it is a short pattern, repeated.
_PATTERN = 7


@dataclass(frozen=True)
class _Place:
    """The `index`th of `_holders`. `is_structural` if it may well be a shape, an axis or an index."""

    index: int
    words: str
    count: int
    is_structural: bool
    feed: str | None = None


def replace_values(trials: Trials, generated: Sequence[Any], *, can_try: bool) -> list[str]:
    """Gives the user's values that remain, in words. Those in `generated` never were the user's."""
    places = sorted(_places(trials.case), key=lambda place: -place.count)
    trials.begin_stage()
    if can_try and places and trials.attempt(_replaced(trials.case, places)):
        places = []
    elif can_try:
        structural = [place for place in places if place.is_structural]
        places = trials.refused([place for place in places if not place.is_structural], _replaced)
        places += trials.refused(structural, _replaced)
        places = trials.refused(places, functools.partial(_replaced, zeros=True))
    feeds = trials.case.feeds
    return [p.words for p in places if p.feed is None or not any(feeds[p.feed] is v for v in generated)]


def kept_attributes(case: Case) -> list[str]:
    """The names of the attributes that are taken for settings, and left as they are."""
    return sorted(
        {
            attribute.name
            for node in walk(case.model, NodeProto)
            for attribute in node.attribute
            if attribute.type
            in (AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING)
            and not _is_data(node, attribute)
        }
    )


def _is_data(node: NodeProto, attribute: AttributeProto) -> bool:
    """Whether an attribute holds more than a setting. Tensors in attributes are found with all the others."""
    if attribute.ref_attr_name:
        return False
    if attribute.type in (AttributeProto.FLOATS, AttributeProto.STRINGS):
        return True
    is_constant = node.op_type == "Constant"
    if attribute.type == AttributeProto.STRING:
        return (
            is_constant
            or len(attribute.s) > _SETTING_CHARACTERS
            or not _STANDARD_DOMAIN.fullmatch(node.domain)
        )
    if attribute.type == AttributeProto.INTS:
        return is_constant or len(attribute.ints) > _SETTING_INTEGERS
    return is_constant and attribute.type in (AttributeProto.FLOAT, AttributeProto.INT)


def _holders(case: Case) -> list[TensorProto | AttributeProto | str]:
    """All that holds values: tensors, attributes, and the names of the feeds."""
    nodes = walk(case.model, NodeProto)
    attributes = [each for node in nodes for each in node.attribute if _is_data(node, each)]
    return [*walk(case.model, TensorProto), *attributes, *case.feeds]


def _places(case: Case) -> Iterator[_Place]:
    for index, holder in enumerate(_holders(case)):
        if isinstance(holder, AttributeProto):
            count = len(holder.floats) + len(holder.ints) + len(holder.strings) + len(holder.s)
            yield _Place(index, f"the attribute {holder.name}", count, holder.type != AttributeProto.FLOATS)
        elif isinstance(holder, TensorProto):
            kind, shape = element_type(holder.data_type), list(holder.dims)
            name = f"the weight {holder.name}" if holder.name else "a constant"
            if count := math.prod(shape):
                yield _Place(index, f"{name} ({kind.name} {shape})", count, _is_structural(kind))
        elif (value := case.feeds[holder]) is not None:
            structural = isinstance(value, np.ndarray) and _is_structural(element_type(value.dtype))
            count = math.prod(getattr(value, "shape", ()))
            if count:
                yield _Place(index, f"the input {holder}, in reproduce.c", count, structural, holder)


def _is_structural(kind: ElementType) -> bool:
    return kind.name in ("int32", "int64", "bool")


def _replaced(case: Case, places: Sequence[_Place], zeros: bool = False) -> Case:
    case = case.copy()
    holders = _holders(case)
    for place in places:
        holder, values = holders[place.index], _Generator(place.index, zeros)
        if isinstance(holder, TensorProto):
            values.fill_tensor(holder)
        elif isinstance(holder, AttributeProto):
            values.fill_attribute(holder)
        else:
            case.feeds[holder] = values.like(case.feeds[holder])
    return case


class _Generator:
    """Values that depend on nothing but a seed. Each tensor has its own, or the runtime would merge them."""

    def __init__(self, seed: int, zeros: bool) -> None:
        self._random, self._zeros = np.random.default_rng(seed), zeros

    def _array(self, kind: ElementType, count: int) -> Any:
        """`count` elements, or their bytes where numpy lacks the type."""
        if kind is STRING:
            return np.array([f"text{index}" for index in range(count)], object)
        if kind.dtype is None:
            # As any kind of float, these bytes are small, positive and finite.
            return self._random.integers(0x30, 0x40, kind.size((count,)), np.uint8) * (not self._zeros)
        if self._zeros:
            return np.zeros(count, kind.dtype)
        if kind.dtype.kind in "iub" and kind.name not in ("int8", "uint8"):
            return np.ones(count, kind.dtype)  # the likeliest to be valid as an index, a size or a divisor
        # Positive, which suits scales, divisors and variances.
        small = self._random.integers(1, 100, count, np.uint8)
        return small.astype(kind.dtype) if kind.dtype.kind in "iu" else small.astype(kind.dtype) / 100

    def fill_tensor(self, tensor: TensorProto) -> None:
        kind = element_type(tensor.data_type)
        array = self._array(kind, math.prod(tensor.dims))
        for field in (*_DATA_FIELDS, "external_data"):
            tensor.ClearField(field)
        if kind is STRING:
            tensor.string_data.extend(text.encode() for text in array)
        else:
            tensor.raw_data = array.tobytes()

    def fill_attribute(self, attribute: AttributeProto) -> None:
        floats = functools.partial(self._array, element_type("float32"))
        attribute.floats[:] = floats(len(attribute.floats)).tolist()
        attribute.ints[:] = [0] * len(attribute.ints) if self._zeros else range(len(attribute.ints))
        attribute.strings[:] = [text.encode() for text in self._array(STRING, len(attribute.strings))]
        for field, value in {"f": float(floats(1)[0]), "i": int(not self._zeros), "s": b"text"}.items():
            if attribute.HasField(field):
                setattr(attribute, field, value)

    def like(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.like(part) for part in value]
        if isinstance(value, dict):
            items = self.like(np.array(list(value.values())))
            is_text = any(isinstance(key, str) for key in value)
            return dict(
                zip(self._array(STRING, len(value)) if is_text else range(len(value)), items, strict=True)
            )
        if isinstance(value, RawArray):
            data = np.resize(self._array(element_type(value.element_type), _PATTERN), len(value.data))
            return RawArray(value.element_type, value.shape, data.tobytes())
        return np.resize(self._array(element_type(value.dtype), _PATTERN), value.shape)
