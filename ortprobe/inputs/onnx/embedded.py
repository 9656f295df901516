"""The small models that the built-in probes use when the user gives none."""

from __future__ import annotations

import struct
from pathlib import Path

from ortprobe.inputs.onnx.writer import (
    FLOAT,
    INT64,
    STRING,
    map_type,
    model,
    node,
    sequence_type,
    tensor_type,
    weight,
)

DOMAIN, OPERATOR = "ortprobe", "Copy"

_SIZE = 128  # makes the matrix 64 kB: many pages, so it is mapped from a file and plain to see if kept
_ML = "ai.onnx.ml"


def write_dense(folder: Path, *, external: bool = False) -> Path:
    """y = relu(x @ w + b) * x: fixed shapes, and operators that every provider takes."""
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
    """Fails in its second kernel, with an intermediate tensor alive, unless `shape` suits `x`."""
    nodes = [node("Relu", ["x"], "positive"), node("Reshape", ["positive", "shape"], "y")]
    inputs = {"x": tensor_type(FLOAT, [6]), "shape": tensor_type(INT64, [2])}
    return model(nodes, inputs, {"y": tensor_type(FLOAT, [None, None])})


def containers() -> bytes:
    """Takes and gives strings, sequences and maps."""
    row, scores = tensor_type(FLOAT, [1, 2]), map_type(STRING, tensor_type(FLOAT, []))
    texts = tensor_type(STRING, ["count"])
    nodes = [
        node("Identity", ["texts"], "same_texts"),
        node("DictVectorizer", ["scores"], "row", _ML, string_vocabulary=["a", "b"]),
        node("SequenceInsert", ["rows", "row"], "more_rows"),
        node("ZipMap", ["row"], "all_scores", _ML, classlabels_strings=["a", "b"]),
    ]
    inputs = {"texts": texts, "rows": sequence_type(row), "scores": scores}
    outputs = {"same_texts": texts, "more_rows": sequence_type(row), "all_scores": sequence_type(scores)}
    return model(nodes, inputs, outputs, domains=[_ML])


def one_node(operator: str = OPERATOR, domain: str = DOMAIN) -> bytes:
    """y = operator(x), for four floats. By default it is the probes' own custom operator."""
    values = tensor_type(FLOAT, [4])
    return model(
        [node(operator, ["x"], "y", domain)], {"x": values}, {"y": values}, domains=[domain] if domain else []
    )
