"""Writes small ONNX models without the onnx package, among them those of the built-in probes.

The numbers passed to `field` are field numbers in onnx.proto.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

FLOAT, INT64, STRING = 1, 7, 8

# Old enough for ONNX Runtime 1.10.
_IR_VERSION = 7
_OPSET = 13

DOMAIN, OPERATOR = "ortprobe", "Copy"
_SIZE = 128  # makes the matrix 64 kB: many pages, so it is mapped from a file and plain to see if kept
_ML = "ai.onnx.ml"

Shape = Sequence[int | str | None]


def model(
    nodes: Sequence[bytes],
    inputs: Mapping[str, bytes],
    outputs: Mapping[str, bytes],
    weights: Sequence[bytes] = (),
    domains: Sequence[str] = (),
) -> bytes:
    """Encodes a model. `inputs` and `outputs` map names to types; `domains` are imported at version 1."""
    main = graph("probe", nodes, inputs, outputs) + field(5, *weights)
    opsets = [field(2, _OPSET), *(field(1, domain) + field(2, 1) for domain in domains)]
    metadata = field(14, _entry("purpose", "probing"))
    return field(1, _IR_VERSION) + field(2, "ortprobe") + field(7, main) + field(8, *opsets) + metadata


def graph(
    name: str, nodes: Sequence[bytes], inputs: Mapping[str, bytes], outputs: Mapping[str, bytes]
) -> bytes:
    encoded = field(1, *nodes) + field(2, name)
    for number, values in ((11, inputs), (12, outputs)):
        encoded += field(number, *(field(1, each) + field(2, kind) for each, kind in values.items()))
    return encoded


def node(operator: str, inputs: Sequence[str], output: str, domain: str = "", *attributes: bytes) -> bytes:
    return (
        field(1, *inputs) + field(2, output) + field(4, operator) + field(5, *attributes) + field(7, domain)
    )


def attribute(name: str, value: bytes, attribute_type: int) -> bytes:
    """Encodes an attribute. `value` is the field that its AttributeType calls for."""
    return field(1, name) + value + field(20, attribute_type)


def tensor_type(element_type: int, shape: Shape) -> bytes:
    axes = (b"" if size is None else field(1 if isinstance(size, int) else 2, size) for size in shape)
    return field(1, field(1, element_type) + field(2, field(1, *axes)))


def sequence_type(item: bytes) -> bytes:
    return field(4, field(1, item))


def map_type(key: int, item: bytes) -> bytes:
    return field(5, field(1, key) + field(2, item))


def optional_type(item: bytes) -> bytes:
    return field(9, field(1, item))


def weight(name: str, shape: Sequence[int], data: bytes, external_file: str | None = None) -> bytes:
    """Encodes a float initializer. With `external_file`, `data` is what the caller writes to that file."""
    head = field(1, *shape) + field(2, FLOAT) + field(8, name)
    if external_file is None:
        return head + field(9, data)
    return (
        head + field(13, _entry("location", external_file), _entry("length", str(len(data)))) + field(14, 1)
    )


def _entry(key: str, value: str) -> bytes:
    return field(1, key) + field(2, value)


def field(number: int, *values: int | str | bytes) -> bytes:
    encoded = b""
    for value in values:
        if isinstance(value, int):
            encoded += _varint(number << 3) + _varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += _varint(number << 3 | 2) + _varint(len(data)) + data
    return encoded


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def write_dense(folder: Path, *, external: bool = False) -> Path:
    """Writes y = relu(x @ w + b) * x, which has fixed shapes and operators that every provider takes."""
    matrix, bias = struct.pack("<f", 0.5) * _SIZE**2, struct.pack("<f", 1) * _SIZE
    if external:
        (folder / "weights.bin").write_bytes(matrix)
    nodes = [
        node("MatMul", ["x", "w"], "product"),
        node("Add", ["product", "b"], "sum"),
        node("Relu", ["sum"], "gate"),
        node("Mul", ["gate", "x"], "y"),
    ]
    weights = [
        weight("w", [_SIZE, _SIZE], matrix, "weights.bin" if external else None),
        weight("b", [_SIZE], bias),
    ]
    rows = tensor_type(FLOAT, [4, _SIZE])
    path = folder / "dense.onnx"
    path.write_bytes(model(nodes, {"x": rows}, {"y": rows}, weights))
    return path


def reshape() -> bytes:
    """Makes a model that fails in its second kernel, with a tensor alive, unless `shape` suits `x`."""
    nodes = [node("Relu", ["x"], "positive"), node("Reshape", ["positive", "shape"], "y")]
    inputs = {"x": tensor_type(FLOAT, [6]), "shape": tensor_type(INT64, [2])}
    return model(nodes, inputs, {"y": tensor_type(FLOAT, [None, None])})


def containers() -> bytes:
    """Makes a model that takes and gives strings, sequences and maps."""
    row, scores = tensor_type(FLOAT, [1, 2]), map_type(STRING, tensor_type(FLOAT, []))
    texts, keys = tensor_type(STRING, ["count"]), field(9, "a", "b")
    nodes = [
        node("Identity", ["texts"], "same_texts"),
        node("DictVectorizer", ["scores"], "row", _ML, attribute("string_vocabulary", keys, 8)),
        node("SequenceInsert", ["rows", "row"], "more_rows"),
        node("ZipMap", ["row"], "all_scores", _ML, attribute("classlabels_strings", keys, 8)),
    ]
    inputs = {"texts": texts, "rows": sequence_type(row), "scores": scores}
    outputs = {"same_texts": texts, "more_rows": sequence_type(row), "all_scores": sequence_type(scores)}
    return model(nodes, inputs, outputs, domains=[_ML])


def one_node(operator: str = OPERATOR, domain: str = DOMAIN) -> bytes:
    """Makes y = operator(x), for four floats. By default it is the probes' own custom operator."""
    values = tensor_type(FLOAT, [4])
    return model(
        [node(operator, ["x"], "y", domain)], {"x": values}, {"y": values}, domains=[domain] if domain else []
    )
