"""The models and files that the sweep's calls are given: sound ones, and ones that are unfit."""

from __future__ import annotations

import struct
from pathlib import Path

from ortprobe.inputs.onnx.writer import (
    FLOAT,
    INT64,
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
    """y = x @ w + b, with an open dimension "batch". A run may override `b`."""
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
    """y = relu(x @ w) + x @ w, for square matrices: two branches, and work that a thread pool shares."""
    square = tensor_type(FLOAT, [size, size])
    nodes = [
        node("MatMul", ["x", "w"], "product"),
        node("Relu", ["product"], "gate"),
        node("Add", ["gate", "product"], "y"),
    ]
    return model(nodes, {"x": square}, {"y": square}, [weight("w", [size, size], bytes(4 * size**2))])


TYPES = ("tensor", "sequence", "map", "optional")


def typed() -> bytes:
    """Has an input of each of `TYPES`, in that order."""
    row = tensor_type(FLOAT, ["batch", WIDTH])
    kinds = (row, sequence_type(row), map_type(INT64, tensor_type(FLOAT, [])), optional_type(row))
    return model([node("Relu", ["tensor"], "y")], dict(zip(TYPES, kinds, strict=True)), {"y": row})


def unfit_models() -> dict[str, bytes]:
    """Each fails at a later stage of loading than the one before."""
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
    """A LoRA adapter that overrides `b` of `affine`. It is a FlatBuffer: each offset counts from itself."""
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
