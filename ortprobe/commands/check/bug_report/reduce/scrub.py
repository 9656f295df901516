"""Takes names, metadata, paths and needless libraries out of a case, as far as the fault survives that."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message

from ortprobe.commands.check.bug_report.folder import WEIGHTS
from ortprobe.commands.check.bug_report.reduce import graph
from ortprobe.commands.check.bug_report.reduce.case import Case, external_bytes, external_weights, walk
from ortprobe.commands.check.bug_report.reduce.cut import inferred_types
from ortprobe.commands.check.bug_report.reduce.trials import Trials
from ortprobe.inputs.types import element_type

_REMARKS = {
    *("doc_string", "metadata_props", "denotation", "quantization_annotation", "device_configurations"),
    *("producer_name", "producer_version", "model_version", "training_info", "configuration"),
}
# A protobuf message must stay under 2 GB.
_MOST_INLINE_BYTES = 1 << 30


@dataclass(frozen=True)
class _Change:
    """`apply` may edit the case that it is given. `remains` says what stays private without the change."""

    apply: Callable[[Case], Case]
    remains: str | None = None


def scrub(trials: Trials, *, can_try: bool) -> list[str]:
    """Gives what remains of the user's, in words. Unless it `can_try`, it only lists that."""
    case, settings = trials.case, trials.case.settings
    changes = [
        _Change(_strip_remarks, "the model's metadata and doc strings"),
        _Change(functools.partial(_type_outputs, types=_output_types(trials) if can_try else {})),
        _Change(_rename, "the names of the nodes, tensors and dimensions"),
    ]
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
    domains = {"", "ai.onnx", *(node.domain for node in walk(model, onnx.NodeProto))}
    for index in reversed(range(len(model.opset_import))):
        if model.opset_import[index].domain not in domains:
            del model.opset_import[index]
    return case


def _output_types(trials: Trials) -> dict[int, onnx.TypeProto]:
    """For the outputs that cutting made. The runtime needs no type for them, but other tools do."""
    outputs = trials.case.model.graph.output
    untyped = {info.name: index for index, info in enumerate(outputs) if not info.HasField("type")}
    types = inferred_types(trials.case.model) if untyped else {}
    for name, value in trials.values(list(untyped)).items():
        if kind := graph.type_of(value, sized=False):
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
        if isinstance(message, onnx.NodeProto | onnx.FunctionProto):
            for names in (message.input, message.output):
                names[:] = [renamed(name) for name in names]
        if isinstance(message, onnx.NodeProto | onnx.GraphProto):
            message.name = fresh("node" if isinstance(message, onnx.NodeProto) else "graph")
        elif isinstance(message, onnx.ValueInfoProto | onnx.TensorProto) and message.name:
            message.name = renamed(message.name)
        elif isinstance(message, onnx.TensorShapeProto.Dimension) and message.dim_param:
            message.dim_param = renamed(message.dim_param, "dim", dimensions)
    return replace(case, feeds={renamed(name): value for name, value in case.feeds.items()})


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
