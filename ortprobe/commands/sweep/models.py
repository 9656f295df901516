"""Writes the sweep's models and files, both sound and unfit."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from ortprobe.inputs.models import (
    DOMAIN,
    FLOAT,
    INT64,
    OPERATOR,
    attribute,
    field,
    graph,
    map_type,
    model,
    node,
    optional_type,
    sequence_type,
    tensor_type,
    weight,
)

WIDTH = 8
WEIGHTS = struct.pack("<f", 0.5) * WIDTH**2
WEIGHTS_FILE = "weights.bin"
GARBAGE = bytes(range(7, 256, 3))
_BIAS = struct.pack("<f", 1) * WIDTH


def affine(*, external: bool = False) -> bytes:
    """Makes y = x @ w + b, with an open dimension "batch". A run may override `b`."""
    rows = tensor_type(FLOAT, ["batch", WIDTH])
    return model(
        [node("MatMul", ["x", "w"], "product"), node("Add", ["product", "b"], "y")],
        {"x": rows, "b": tensor_type(FLOAT, [WIDTH])},
        {"y": rows},
        [
            weight("w", [WIDTH, WIDTH], WEIGHTS, WEIGHTS_FILE if external else None),
            weight("b", [WIDTH], _BIAS),
        ],
    )


def wide(size: int) -> bytes:
    """Makes y = relu(x @ w) + x @ w, for square matrices: two branches, and work that a pool shares."""
    square = tensor_type(FLOAT, [size, size])
    nodes = [
        node("MatMul", ["x", "w"], "product"),
        node("Relu", ["product"], "gate"),
        node("Add", ["gate", "product"], "y"),
    ]
    return model(nodes, {"x": square}, {"y": square}, [weight("w", [size, size], bytes(4 * size**2))])


TYPES = ("tensor", "sequence", "map", "optional")


def typed() -> bytes:
    """Makes a model with an input of each of `TYPES`, in that order."""
    row = tensor_type(FLOAT, ["batch", WIDTH])
    kinds = (row, sequence_type(row), map_type(INT64, tensor_type(FLOAT, [])), optional_type(row))
    return model([node("Relu", ["tensor"], "y")], dict(zip(TYPES, kinds, strict=True)), {"y": row})


def unfit_models() -> dict[str, bytes]:
    """Makes models that do not load. Each fails at a later stage than the one before."""
    row = tensor_type(FLOAT, [1, WIDTH])
    add = [node("Add", ["x", "b"], "y")]
    return {
        "empty": b"",
        "garbage": GARBAGE,
        "cut-short": affine()[:-150],
        "unknown-operator": model([node("NoSuchOperator", ["x"], "y")], {"x": row}, {"y": row}),
        "wrong-types": model(add, {"x": row, "b": tensor_type(INT64, [1])}, {"y": row}),
        "short-weights": model(add, {"x": row}, {"y": row}, [weight("b", [WIDTH], _BIAS[:-4])]),
        "missing-weights": model(add, {"x": row}, {"y": row}, [weight("b", [WIDTH], _BIAS, "missing.bin")]),
    }


def adapter() -> bytes:
    """Makes a LoRA adapter that overrides `b` of `affine`. It is a FlatBuffer, so offsets are relative."""
    table = struct.pack("<6Hi", 12, 20, 4, 8, 12, 16, 12)  # the places of four fields, and the link to them
    return b"".join(
        [
            struct.pack("<I4s", 20, b"TORT"),
            table + struct.pack("<4I", 1, 1, 1, 4),  # three versions, and the parameters
            struct.pack("<2I", 1, 16),  # one parameter
            table + struct.pack("<4I", 16, 24, FLOAT, 32),  # its name, shape, type and data
            struct.pack("<I8s", 1, b"b"),
            struct.pack("<Iq4x", 1, WIDTH),
            struct.pack("<I", len(_BIAS)) + _BIAS,
        ]
    )


def write_all(folder: Path) -> None:
    files = {
        "model.onnx": affine(),
        "external.onnx": affine(external=True),
        WEIGHTS_FILE: WEIGHTS,
        "sound.onnx_adapter": adapter(),
        **{f"{name}.onnx": data for name, data in unfit_models().items()},
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    (folder / "folder").mkdir()


# The models below are for callbacks. Every tensor is full of ones, so each operator can be a copy.
SIDE = 8  # makes a tensor too large for ORT to keep inside the graph
ONES = struct.pack("<f", 1) * SIDE**2
SQUARE = tensor_type(FLOAT, [SIDE, SIDE])
_ONES_WEIGHT = weight("w", [SIDE, SIDE], ONES)
_BOOL = 9

# An attribute of each type: its value, encoded, and its AttributeType.
_ATTRIBUTES = {
    "float": (b"\x15" + ONES[:4], 1),
    "int": (field(3, 1), 2),
    "string": (field(4, "a text too long to be stored inside a C++ string"), 3),
    "tensor": (field(5, _ONES_WEIGHT), 4),
    "floats": (field(7, ONES[:8]), 6),
    "ints": (field(8, 1, 2), 7),
    "strings": (field(9, "a", "b"), 8),
}
ATTRIBUTE_NAMES = tuple(_ATTRIBUTES)


def _node(operator: str, inputs: Sequence[str], output: str, *attributes: bytes, domain: str = "") -> bytes:
    """Encodes a node that is named after its output."""
    return node(operator, inputs, output, domain, *attributes) + field(3, output)


def _subgraph(
    name: str, nodes: Sequence[bytes], inputs: Mapping[str, bytes], outputs: Mapping[str, bytes]
) -> bytes:
    return attribute(name, field(6, graph(name, nodes, inputs, outputs)), 5)


def _scalar(name: str, element_type: int, data: bytes) -> bytes:
    return field(2, element_type) + field(8, name) + field(9, data)


def _custom_node(inputs: Sequence[str], output: str) -> bytes:
    attributes = (attribute(name, *encoded) for name, encoded in _ATTRIBUTES.items())
    return _node(OPERATOR, inputs, output, *attributes, domain=DOMAIN)


def _branches() -> tuple[bytes, bytes]:
    """Makes an If from x to "chosen", and its condition."""
    sides = (
        _subgraph(f"{side}_branch", [_node("Abs", ["x"], side)], {}, {side: SQUARE})
        for side in ("then", "else")
    )
    return _node("If", ["yes"], "chosen", *sides), _scalar("yes", _BOOL, b"\1")


def chain(*operators: str) -> bytes:
    """Makes a model from x to y through nodes named "0", "1" and so on. Each Mul has a weight."""
    names = ["x", *map(str, range(len(operators) - 1)), "y"]
    nodes = [
        _node(operator, [source, "w"] if operator == "Mul" else [source], target)
        for operator, source, target in zip(operators, names, names[1:], strict=False)
    ]
    return model(nodes, {"x": SQUARE}, {"y": SQUARE}, [_ONES_WEIGHT] if "Mul" in operators else [])


ABS_MUL = chain("Abs", "Mul")


def custom() -> bytes:
    """Makes two nodes of the probes' operator, each with a constant input and every type of attribute."""
    nodes = [_custom_node(["x", "w"], "between"), _custom_node(["between", "w"], "y")]
    return model(nodes, {"x": SQUARE}, {"y": SQUARE}, [_ONES_WEIGHT], [DOMAIN])


def control_flow() -> bytes:
    """Makes an If, a Scan over columns, and a Loop that stacks two results."""
    row, flag = tensor_type(FLOAT, [SIDE]), tensor_type(_BOOL, [])
    branches, condition = _branches()
    scan = (
        _subgraph("body", [_node("Abs", ["row"], "same")], {"row": row}, {"same": row}),
        attribute("num_scan_inputs", field(3, 1), 2),
        attribute("scan_input_axes", field(8, 1), 7),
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
    """Writes a model with much to read: subgraphs, every type of attribute, and an external weight."""
    branches, condition = _branches()
    nodes = [branches, _node("Mul", ["chosen", "far"], "product"), _custom_node(["product", "w"], "y")]
    weights = [condition, _ONES_WEIGHT, weight("far", [SIDE, SIDE], ONES, "far.bin")]
    (folder / "far.bin").write_bytes(ONES)
    path = folder / "varied.onnx"
    path.write_bytes(model(nodes, {"x": SQUARE}, {"y": SQUARE}, weights, [DOMAIN]))
    return path
