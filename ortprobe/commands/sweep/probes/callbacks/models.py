"""The models of the callback probes. Every tensor is full of ones, so each of their operators is a copy.

The numbers are field numbers in onnx.proto.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from ortprobe.inputs.onnx.embedded import DOMAIN, OPERATOR
from ortprobe.inputs.onnx.writer import FLOAT, INT64, _field, model, tensor_type, weight

SIDE = 8  # makes a tensor too large for ORT to keep inside the graph
ONES = struct.pack("<f", 1) * SIDE**2
SQUARE = tensor_type(FLOAT, [SIDE, SIDE])
_WEIGHT = weight("w", [SIDE, SIDE], ONES)
_BOOL = 9

# An attribute of each type: its value, encoded, and its AttributeType.
_ATTRIBUTES = {
    "float": (b"\x15" + ONES[:4], 1),
    "int": (_field(3, 1), 2),
    "string": (_field(4, "a text too long to be stored inside a C++ string"), 3),
    "tensor": (_field(5, _WEIGHT), 4),
    "floats": (_field(7, ONES[:8]), 6),
    "ints": (_field(8, 1, 2), 7),
    "strings": (_field(9, "a", "b"), 8),
}
ATTRIBUTE_NAMES = tuple(_ATTRIBUTES)


def _attribute(name: str, value: bytes, kind: int) -> bytes:
    return _field(5, _field(1, name) + value + _field(20, kind))


def _node(operator: str, inputs: Sequence[str], output: str, *more: bytes) -> bytes:
    """It has the name of its output."""
    return _field(1, *inputs) + _field(2, output) + _field(3, output) + _field(4, operator) + b"".join(more)


def _subgraph(
    name: str, nodes: Sequence[bytes], inputs: Mapping[str, bytes], outputs: Mapping[str, bytes]
) -> bytes:
    graph = _field(1, *nodes) + _field(2, name)
    for number, values in ((11, inputs), (12, outputs)):
        graph += _field(number, *(_field(1, each) + _field(2, kind) for each, kind in values.items()))
    return _attribute(name, _field(6, graph), 5)


def _scalar(name: str, element_type: int, data: bytes) -> bytes:
    return _field(2, element_type) + _field(8, name) + _field(9, data)


def _custom_node(inputs: Sequence[str], output: str) -> bytes:
    attributes = (_attribute(name, *encoded) for name, encoded in _ATTRIBUTES.items())
    return _node(OPERATOR, inputs, output, _field(7, DOMAIN), *attributes)


def _branches() -> tuple[bytes, bytes]:
    """An If from x to "chosen", and its condition."""
    sides = (
        _subgraph(f"{side}_branch", [_node("Abs", ["x"], side)], {}, {side: SQUARE})
        for side in ("then", "else")
    )
    return _node("If", ["yes"], "chosen", *sides), _scalar("yes", _BOOL, b"\1")


def chain(*operators: str) -> bytes:
    """From x to y through nodes named "0", "1" and so on. Each Mul has a weight."""
    names = ["x", *map(str, range(len(operators) - 1)), "y"]
    nodes = [
        _node(operator, [source, "w"] if operator == "Mul" else [source], target)
        for operator, source, target in zip(operators, names, names[1:], strict=False)
    ]
    return model(nodes, {"x": SQUARE}, {"y": SQUARE}, [_WEIGHT] if "Mul" in operators else [])


def custom() -> bytes:
    """Two nodes of the probes' own operator, each with a constant input and every type of attribute."""
    nodes = [_custom_node(["x", "w"], "between"), _custom_node(["between", "w"], "y")]
    return model(nodes, {"x": SQUARE}, {"y": SQUARE}, [_WEIGHT], [DOMAIN])


def control_flow() -> bytes:
    """An If, a Scan over columns, and a Loop that stacks two results."""
    row, flag = tensor_type(FLOAT, [SIDE]), tensor_type(_BOOL, [])
    branches, condition = _branches()
    scan = (
        _subgraph("body", [_node("Abs", ["row"], "same")], {"row": row}, {"same": row}),
        _attribute("num_scan_inputs", _field(3, 1), 2),
        _attribute("scan_input_axes", _field(8, 1), 7),
    )
    loop = _subgraph(
        "body",
        [_node("Identity", ["on"], "go_on"), _node("Abs", ["scanned"], "turn")],
        {"index": tensor_type(INT64, []), "on": flag},
        {"go_on": flag, "turn": SQUARE},
    )
    nodes = [branches, _node("Scan", ["chosen"], "scanned", *scan), _node("Loop", ["two", "yes"], "y", loop)]
    weights = [condition, _scalar("two", INT64, struct.pack("<q", 2))]
    return model(nodes, {"x": SQUARE}, {"y": tensor_type(FLOAT, [2, SIDE, SIDE])}, weights)


def write_varied(folder: Path) -> Path:
    """A model with much to read: subgraphs, every type of attribute, and a weight in another file."""
    branches, condition = _branches()
    nodes = [branches, _node("Mul", ["chosen", "far"], "product"), _custom_node(["product", "w"], "y")]
    weights = [condition, _WEIGHT, weight("far", [SIDE, SIDE], ONES, "far.bin")]
    (folder / "far.bin").write_bytes(ONES)
    path = folder / "varied.onnx"
    path.write_bytes(model(nodes, {"x": SQUARE}, {"y": SQUARE}, weights, [DOMAIN]))
    return path
