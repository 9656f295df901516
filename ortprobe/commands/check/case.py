"""A model with its inputs and settings: loading it, saving it, and editing its graph.

No edit here knows whether the fault survives it.
"""

from __future__ import annotations

import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    helper,
    numpy_helper,
    shape_inference,
)

from ortprobe.inputs.types import RawArray, element_type
from ortprobe.probes.settings import Settings

M = TypeVar("M")

MODEL, WEIGHTS = "model.onnx", "weights.bin"

# Runtimes map external weights from page boundaries.
_ALIGNMENT = 4096


@dataclass(frozen=True)
class Case:
    """A model in memory, with its inputs and its other `settings`, which name no model and no inputs.

    A weight that is stored outside the model has an absolute path, or its bytes in `raw_data`.
    """

    model: ModelProto
    feeds: dict[str, Any]
    settings: Settings

    @property
    def size(self) -> int:
        """The nodes, with those in subgraphs and functions."""
        return sum(1 for _ in walk(self.model, onnx.NodeProto))

    def copy(self) -> Case:
        model = ModelProto()
        model.CopyFrom(self.model)
        return Case(model, dict(self.feeds), self.settings)


def walk(message: Any, kind: type[M]) -> Iterator[M]:
    """Every message of a kind in and under `message`, always in the same order."""
    if isinstance(message, kind):
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is not None:
            value = getattr(message, field.name)
            single = isinstance(value, Message)
            for part in [value] * message.HasField(field.name) if single else value:
                yield from walk(part, kind)


def external_weights(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in walk(model, TensorProto) if tensor.data_location == TensorProto.EXTERNAL]


def load_model(path: Path) -> ModelProto | None:
    """Reads a model, but not its external weights. None if the file is not ONNX, as an .ort is not."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        return None
    _make_names_text(model)
    for tensor in external_weights(model):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = str(path.absolute().parent / entry.value)
    return model if model.HasField("graph") else None


def as_text(name: str | bytes) -> str:
    """The name, with each byte that is not UTF-8 written as an escape."""
    data = name if isinstance(name, bytes) else name.encode("utf-8", "surrogateescape")
    return data.decode("utf-8", "backslashreplace")


def _make_names_text(model: ModelProto) -> None:
    """Escapes names that are not UTF-8. The runtime takes them, but protobuf will not write them."""
    for message in walk(model, Message):
        if isinstance(getattr(message, "name", None), bytes):
            message.name = as_text(message.name)
        if isinstance(message, onnx.NodeProto):
            for names in (message.input, message.output):
                names[:] = [as_text(name) for name in names]


def external_bytes(tensor: TensorProto) -> bytes:
    """The contents of a weight that is stored outside the model."""
    if tensor.HasField("raw_data"):
        return tensor.raw_data
    entries = {entry.key: entry.value for entry in tensor.external_data}
    with open(entries["location"], "rb") as file:
        file.seek(int(entries.get("offset", 0)))
        return file.read(element_type(tensor.data_type).size(tuple(tensor.dims)))


def save_model(case: Case, folder: Path) -> Path:
    """Writes the model, and its external weights as one file beside it."""
    model = case.model
    if external_weights(model):
        model = case.copy().model
        with (folder / WEIGHTS).open("wb") as file:
            for tensor in external_weights(model):
                offset = file.seek(-file.tell() % _ALIGNMENT, 1)
                length = file.write(external_bytes(tensor))
                tensor.ClearField("raw_data")
                tensor.ClearField("external_data")
                for key, value in {"location": WEIGHTS, "offset": offset, "length": length}.items():
                    tensor.external_data.add(key=key, value=str(value))
    (folder / MODEL).write_bytes(model.SerializeToString())
    return folder / MODEL


def save(case: Case, folder: Path) -> Settings:
    """Writes the case, and gives the settings with which a probe runs it."""
    arrays = {name: array for name, value in case.feeds.items() if (array := _storable(value)) is not None}
    inputs = folder / "inputs.npz"
    with zipfile.ZipFile(inputs, "w") as archive:  # numpy.savez would take some names for its own arguments
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
    return replace(case.settings, models=(save_model(case, folder),), inputs=inputs if arrays else None)


def _storable(value: Any) -> Any:
    """The value as --inputs takes it. None for a map and the like, which the probe then generates."""
    if isinstance(value, RawArray):
        bits = element_type(value.element_type).bits
        return np.frombuffer(value.data, f"uint{bits}").reshape(value.shape) if bits >= 8 else None
    if isinstance(value, list):
        parts = [_storable(part) for part in value]
        alike = all(part is not None for part in parts) and len({part.shape for part in parts}) == 1
        return np.stack(parts) if alike else None
    if isinstance(value, np.ndarray):
        return value.astype(str) if value.dtype == object else value
    return None


def reads(node: NodeProto) -> list[str]:
    """The values that a node needs, with those that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in (g for each in node.attribute for g in [*[each.g] * each.HasField("g"), *each.graphs]):
        own = {*_weight_names(graph), *_names(graph.input), *_made_by(graph.node)}
        needed = [*(name for inner in graph.node for name in reads(inner)), *_names(graph.output)]
        names += [name for name in needed if name not in own]
    return names


def _names(items: Iterable[Any]) -> list[str]:
    return [item.name for item in items]


def _weight_names(graph: GraphProto) -> list[str]:
    return _names([*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)])


def _made_by(nodes: Iterable[NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]


def cut_values(graph: GraphProto, keep: Sequence[int]) -> list[str]:
    """The values that the nodes to keep get from the other nodes."""
    kept = [graph.node[index] for index in keep]
    others = set(_made_by(graph.node)) - set(_made_by(kept))
    return list(dict.fromkeys(name for node in kept for name in reads(node) if name in others))


def ancestors(graph: GraphProto, names: Iterable[str]) -> list[int]:
    """The nodes that it takes to compute these values."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    found: set[int] = set()
    waiting = list(names)
    while waiting:
        index = makers.get(waiting.pop())
        if index is not None and index not in found:
            found.add(index)
            waiting += reads(graph.node[index])
    return sorted(found)


def part_outputs(graph: GraphProto, keep: Sequence[int]) -> list[str]:
    """The outputs of a part: what the rest of the model used. A node that none uses gives all of its own."""
    kept = set(keep)
    outside = {name for index, node in enumerate(graph.node) if index not in kept for name in reads(node)}
    outside.update(_names(graph.output))
    used = outside | {name for index in keep for name in reads(graph.node[index])}
    names = []
    for index in keep:
        made = _made_by([graph.node[index]])
        names += made if used.isdisjoint(made) else [name for name in made if name in outside]
    return names


def extract_part(
    model: ModelProto, keep: Sequence[int], inputs: Mapping[str, TypeProto], outputs: Sequence[str]
) -> ModelProto:
    """A model of some nodes and what they need. `inputs` has the types of their `cut_values`."""
    whole, cut = model.graph, ModelProto()
    for field, value in model.ListFields():
        if field.name in ("opset_import", "metadata_props", "functions"):
            getattr(cut, field.name).extend(value)
        elif isinstance(value, int | str):
            setattr(cut, field.name, value)
    graph = cut.graph
    graph.name = whole.name
    graph.node.extend(whole.node[index] for index in keep)
    needed = {name for node in graph.node for name in reads(node)}
    graph.initializer.extend(each for each in whole.initializer if each.name in needed)
    graph.sparse_initializer.extend(each for each in whole.sparse_initializer if each.values.name in needed)
    graph.input.extend(each for each in whole.input if each.name in needed)
    graph.input.extend(ValueInfoProto(name=name, type=kind) for name, kind in inputs.items())
    known = {info.name: info for info in [*whole.value_info, *whole.output]}
    graph.output.extend(known.get(name, ValueInfoProto(name=name)) for name in outputs)
    inner = set(_made_by(graph.node)) - set(outputs)
    graph.value_info.extend(info for info in whole.value_info if info.name in inner)
    drop_unused_functions(cut)
    return cut


def drop_unused_functions(model: ModelProto) -> None:
    """Removes the local functions that the graph never comes to call."""
    known = {(function.domain, function.name) for function in model.functions}
    used: set[tuple[str, str]] = set()
    waiting: list[Any] = [model.graph] if known else []
    while waiting:
        called = {(node.domain, node.op_type) for node in walk(waiting.pop(), NodeProto)} - used
        used |= called
        waiting += [function for function in model.functions if (function.domain, function.name) in called]
    for index in reversed(range(len(model.functions))):
        if (model.functions[index].domain, model.functions[index].name) not in used:
            del model.functions[index]


def type_of(value: Any, *, sized: bool = True) -> TypeProto | None:
    """The type of a tensor or of a sequence of tensors."""
    if isinstance(value, list) and value:
        item = type_of(value[0], sized=sized and len({getattr(each, "shape", None) for each in value}) == 1)
        return item and helper.make_sequence_type_proto(item)
    if not isinstance(value, RawArray | np.ndarray):
        return None
    kind = element_type(value.element_type if isinstance(value, RawArray) else value.dtype)
    return helper.make_tensor_type_proto(kind.code, [size if sized else None for size in value.shape])


def constants_to_weights(model: ModelProto) -> bool:
    """Turns `Constant` nodes into initializers, which do not count as nodes. Says if there were any."""
    graph, before = model.graph, len(model.graph.node)
    for index, node in reversed(list(enumerate(graph.node))):
        is_tensor = node.op_type == "Constant" and not node.domain and _names(node.attribute) == ["value"]
        if is_tensor and node.output[0] not in _names(graph.output):
            _add_weight(model, node.output[0], node.attribute[0].t)
            del graph.node[index]
    return len(graph.node) < before


def _add_weight(model: ModelProto, name: str, tensor: Any) -> None:
    added = model.graph.initializer.add()
    added.CopyFrom(tensor)
    added.name = name
    if model.ir_version < 4:  # each initializer had to be an input too
        model.graph.input.append(helper.make_tensor_value_info(name, added.data_type, list(added.dims)))


def bodies(graph: GraphProto) -> Iterator[tuple[int, str]]:
    """Each branch of an `If` and each body of a `Loop`, as a node's index and an attribute's name."""
    for index, node in enumerate(graph.node):
        if node.op_type in ("If", "Loop") and not node.domain:
            yield from ((index, each.name) for each in node.attribute if each.HasField("g"))


def lift(model: ModelProto, index: int, attribute: str) -> None:
    """Puts a branch, or a loop's first pass, in the place of its node. Its results become the outputs."""
    graph = model.graph
    node = NodeProto()
    node.CopyFrom(graph.node[index])
    body = next(each.g for each in node.attribute if each.name == attribute)
    nodes = [graph.node[each] for each in ancestors(graph, reads(node))]
    if node.op_type == "Loop":
        for info, first in zip(body.input, (np.array(0, np.int64), np.array(True)), strict=False):
            _add_weight(model, info.name, numpy_helper.from_array(first))
        carried = zip(node.input[2:], _names(body.input)[2:], strict=False)
        nodes += [helper.make_node("Identity", [outer], [inner]) for outer, inner in carried]
    for tensor in body.initializer:
        _add_weight(model, tensor.name, tensor)
    lifted = GraphProto(node=[*nodes, *body.node])
    made: Collection[str] = _made_by(body.node)
    for field, items in (("node", lifted.node), ("output", [i for i in body.output if i.name in made])):
        graph.ClearField(field)
        getattr(graph, field).extend(items)
    graph.value_info.extend(body.value_info)


def with_model(case: Case, model: ModelProto) -> Case:
    """The case with another model, and only the inputs that this one takes."""
    feeds = {info.name: case.feeds[info.name] for info in model.graph.input if info.name in case.feeds}
    return Case(model, feeds, case.settings)


def inferred_types(model: ModelProto) -> dict[str, TypeProto]:
    """The types that shape inference gives, for when no run gives values, as when the model crashes."""
    with suppress(shape_inference.InferenceError, ValueError):
        model = shape_inference.infer_shapes(model)
    return {i.name: i.type for i in [*model.graph.value_info, *model.graph.output] if i.HasField("type")}
