"""Takes what is private out of a case, as far as the fault survives that.

Names, metadata, paths and needless libraries go. Weights, constants and inputs get generated values.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, NodeProto, TensorProto

from ortprobe.commands.check.case import (
    WEIGHTS,
    Case,
    drop_unused_functions,
    external_bytes,
    external_weights,
    inferred_types,
    type_of,
    walk,
)
from ortprobe.commands.check.trials import Trials
from ortprobe.inputs.types import STRING, ElementType, RawArray, element_type

_REMARKS = {
    *("doc_string", "metadata_props", "denotation", "quantization_annotation", "device_configurations"),
    *("producer_name", "producer_version", "model_version", "training_info", "configuration"),
}
_FUNCTION_DOMAIN = "local.functions"
# A protobuf message must stay under 2 GB.
_MOST_INLINE_BYTES = 1 << 30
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
class _Change:
    """One edit to try. `apply` may change the case that it gets. `remains` is what stays without it."""

    apply: Callable[[Case], Case]
    remains: str | None = None


def scrub(trials: Trials, *, can_try: bool) -> list[str]:
    """Removes names, metadata and libraries, if it `can_try` changes. Gives what remains, in words."""
    case, settings = trials.case, trials.case.settings
    changes = [
        _Change(_strip_remarks, "the model's metadata and doc strings"),
        _Change(functools.partial(_type_outputs, types=_output_types(trials) if can_try else {})),
        _Change(_rename, "the names of the nodes, tensors and dimensions"),
    ]
    if case.model.functions:
        changes.append(_Change(_rename_functions, "the names and domains of the model's functions"))
    weights = external_weights(case.model)
    if weights and sum(element_type(t.data_type).size(tuple(t.dims)) for t in weights) < _MOST_INLINE_BYTES:
        changes.append(_Change(_inline_weights))
    # These are often needed, so they are tried one at a time.
    others = [_Change(functools.partial(_without_library, path=path)) for path in settings.custom_ops]
    if settings.provider or settings.provider_library:
        others.append(_Change(_without_provider))
    trials.begin_stage()
    if not can_try:
        return [change.remains for change in changes if change.remains]
    refused = trials.refused(changes, _apply)
    for change in others:
        trials.refused([change], _apply)
    for key, value in trials.case.settings.provider_options.items():
        if "/" in value:
            trials.refused([_Change(functools.partial(_without_option, key=key))], _apply)
    if external_weights(trials.case.model):
        trials.say(f"the weights stay outside the model, in {WEIGHTS}")
    return [change.remains for change in refused if change.remains]


def _apply(case: Case, changes: Sequence[_Change]) -> Case:
    return functools.reduce(lambda changed, change: change.apply(changed), changes, case.copy())


def _strip_remarks(case: Case) -> Case:
    model = case.model
    model.DiscardUnknownFields()
    model.ClearField("domain")
    for message in walk(model, Message):
        for name in _REMARKS & set(message.DESCRIPTOR.fields_by_name):
            message.ClearField(name)
    _drop_unused_domains(model)
    return case


def _drop_unused_domains(model: onnx.ModelProto) -> None:
    domains = {"", "ai.onnx", *(node.domain for node in walk(model, NodeProto))}
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        for index in reversed(range(len(imports))):
            if imports[index].domain not in domains:
                del imports[index]


def _output_types(trials: Trials) -> dict[int, onnx.TypeProto]:
    """Types for the outputs that cutting made, by index. The runtime needs none, but other tools do."""
    outputs = trials.case.model.graph.output
    untyped = {info.name: index for index, info in enumerate(outputs) if not info.HasField("type")}
    types = inferred_types(trials.case.model) if untyped else {}
    for name, value in trials.values(list(untyped)).items():
        if kind := type_of(value, sized=False):
            types[name] = kind
    return {index: types[name] for name, index in untyped.items() if name in types}


def _type_outputs(case: Case, types: dict[int, onnx.TypeProto]) -> Case:
    for index, kind in types.items():
        case.model.graph.output[index].type.CopyFrom(kind)
    return case


def _rename(case: Case) -> Case:
    model = case.model
    counters: dict[str, itertools.count[int]] = defaultdict(itertools.count)
    values, dimensions = {"": ""}, {"": ""}

    def fresh(prefix: str) -> str:
        return f"{prefix}{next(counters[prefix])}"

    def renamed(name: str, prefix: str = "value", known: dict[str, str] = values) -> str:
        if name not in known:
            known[name] = fresh(prefix)
        return known[name]

    for weight in (tensor for each in walk(model, onnx.GraphProto) for tensor in each.initializer):
        renamed(weight.name, "weight")
    for prefix in ("input", "output"):
        for info in getattr(model.graph, prefix):
            renamed(info.name, prefix)
    message: Any
    for message in walk(model, Message):
        if isinstance(message, NodeProto | onnx.FunctionProto):
            for names in (message.input, message.output):
                names[:] = [renamed(name) for name in names]
        if isinstance(message, NodeProto | onnx.GraphProto):
            message.name = fresh("node" if isinstance(message, NodeProto) else "graph")
        elif isinstance(message, onnx.ValueInfoProto | TensorProto) and message.name:
            message.name = renamed(message.name)
        elif isinstance(message, onnx.TensorShapeProto.Dimension) and message.dim_param:
            message.dim_param = renamed(message.dim_param, "dim", dimensions)
    return replace(case, feeds={renamed(name): value for name, value in case.feeds.items()})


def _rename_functions(case: Case) -> Case:
    """Numbers the local functions and their attributes, puts them in one domain, and drops unused ones."""
    model = case.model
    drop_unused_functions(model)
    names = {_function_key(each, each.name): f"function{n}" for n, each in enumerate(model.functions)}
    attributes: dict[str, str] = defaultdict(lambda: f"attribute{len(attributes)}")
    for node in walk(model, NodeProto):
        name = names.get(_function_key(node, node.op_type))
        if name:
            node.domain, node.op_type = _FUNCTION_DOMAIN, name
            node.ClearField("overload")
        for attribute in node.attribute:
            if name:
                attribute.name = attributes[attribute.name]
            if attribute.ref_attr_name:
                attribute.ref_attr_name = attributes[attribute.ref_attr_name]
    for function in model.functions:
        function.domain, function.name = _FUNCTION_DOMAIN, names[_function_key(function, function.name)]
        function.ClearField("overload")
        function.attribute[:] = [attributes[each] for each in function.attribute]
        for default in function.attribute_proto:
            default.name = attributes[default.name]
    for imports in (model.opset_import, *(function.opset_import for function in model.functions)):
        imports.add(domain=_FUNCTION_DOMAIN, version=1)
    _drop_unused_domains(model)
    return case


def _function_key(message: NodeProto | onnx.FunctionProto, name: str) -> tuple[str, str, str]:
    return message.domain, name, message.overload


def _inline_weights(case: Case) -> Case:
    for tensor in external_weights(case.model):
        tensor.raw_data = external_bytes(tensor)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return case


def _without_library(case: Case, path: Path) -> Case:
    others = tuple(each for each in case.settings.custom_ops if each != path)
    return replace(case, settings=replace(case.settings, custom_ops=others))


def _without_provider(case: Case) -> Case:
    settings = replace(case.settings, provider=None, provider_library=None, provider_options={})
    return replace(case, settings=settings)


def _without_option(case: Case, key: str) -> Case:
    others = {name: value for name, value in case.settings.provider_options.items() if name != key}
    return replace(case, settings=replace(case.settings, provider_options=others))


@dataclass(frozen=True)
class _Values:
    """Values to replace: the `index`th of `_holders`. `is_structural` if they may be a shape or an index."""

    index: int
    words: str
    count: int
    is_structural: bool
    feed: str | None = None


def replace_values(trials: Trials, generated: Sequence[Any], *, can_try: bool) -> list[str]:
    """Replaces values, and gives the user's that remain, in words. Those in `generated` never were theirs."""
    places = sorted(_all_values(trials.case), key=lambda place: -place.count)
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


def _all_values(case: Case) -> Iterator[_Values]:
    for index, holder in enumerate(_holders(case)):
        if isinstance(holder, AttributeProto):
            count = len(holder.floats) + len(holder.ints) + len(holder.strings) + len(holder.s)
            yield _Values(index, f"the attribute {holder.name}", count, holder.type != AttributeProto.FLOATS)
        elif isinstance(holder, TensorProto):
            kind, shape = element_type(holder.data_type), list(holder.dims)
            name = f"the weight {holder.name}" if holder.name else "a constant"
            if count := math.prod(shape):
                yield _Values(index, f"{name} ({kind.name} {shape})", count, _is_structural(kind))
        elif (value := case.feeds[holder]) is not None:
            structural = isinstance(value, np.ndarray) and _is_structural(element_type(value.dtype))
            count = math.prod(getattr(value, "shape", ()))
            if count:
                yield _Values(index, f"the input {holder}, in reproduce.c", count, structural, holder)


def _is_structural(kind: ElementType) -> bool:
    return kind.name in ("int32", "int64", "bool")


def _replaced(case: Case, places: Sequence[_Values], zeros: bool = False) -> Case:
    case = case.copy()
    holders = _holders(case)
    for place in places:
        holder, values = holders[place.index], _ValueGenerator(place.index, zeros)
        if isinstance(holder, TensorProto):
            values.fill_tensor(holder)
        elif isinstance(holder, AttributeProto):
            values.fill_attribute(holder)
        else:
            case.feeds[holder] = values.like(case.feeds[holder])
    return case


class _ValueGenerator:
    """Values that depend on nothing but a seed. Each tensor has its own, or the runtime would merge them."""

    def __init__(self, seed: int, zeros: bool) -> None:
        self._random, self._zeros = np.random.default_rng(seed), zeros

    def _array(self, kind: ElementType, count: int) -> Any:
        """Generates `count` elements, or their bytes where numpy lacks the type."""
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
        """A generated input with the type and shape of `value`."""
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
