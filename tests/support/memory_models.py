"""Small models whose memory is known. Each takes `x` and gives `y`."""

from itertools import pairwise

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support import models

node = helper.make_node


def _model(nodes, shape, /, **weights):
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    return models.serialize(nodes, [models.tensor("x", shape)], [models.tensor("y", None)], initializers)


def negate():
    return _model([node("Neg", ["x"], ["y"])], ["n", 64])


def attention():
    """A run needs its scores: batch x length x length floats."""
    nodes = [node("Transpose", ["x"], ["t"], perm=[0, 2, 1]), node("MatMul", ["x", "t"], ["s"])]
    return _model([*nodes, node("MatMul", ["s", "x"], ["y"])], ["batch", "length", 8])


def layers(count, width):
    """Its weights are count x width x width floats. No two are equal, or ORT would share them."""
    steps = enumerate(pairwise(["x", *map(str, range(count - 1)), "y"]))
    weights = {f"w{i}": np.full((width, width), 1 / (width + i), np.float32) for i in range(count)}
    return _model([node("MatMul", [x, f"w{i}"], [y]) for i, (x, y) in steps], ["n", width], **weights)


def save_mapped(model, path):
    """Saves it with its weights in a file of their own, which ORT maps."""
    onnx.save(onnx.load_from_string(model), path, save_as_external_data=True, location=f"{path.stem}.bin")


def chain():
    """A memory pattern has an entry for each of its hundred small results."""
    sines = (node("Sin", [str(i)], [str(i + 1)]) for i in range(99))
    joined = node("Concat", [str(i) for i in range(100)], ["y"], axis=0)
    return _model([node("ReduceMax", ["x"], ["0"], axes=[1]), *sines, joined], [1, "length"])


def wide():
    """Six tensors of the input's size are alive at once, and no node has most of them."""
    steps = enumerate(pairwise(["x", *map(str, range(6))]))
    signs = [node("Neg" if i % 2 else "Abs", [x], [y]) for i, (x, y) in steps]
    total = node("Max", [str(i) for i in range(6)], ["most"])
    return _model([*signs, total, node("ReduceMax", ["most"], ["y"], axes=[1])], ["n", 64])


def spread():
    """The node `spread` makes 100 times the input, and nothing else is large."""
    nodes = [node("Tile", ["x", "times"], ["wide"], "spread"), node("ReduceMax", ["wide"], ["y"], axes=[1])]
    return _model(nodes, ["n", 64], times=np.array([1, 100]))


def folding(count, width):
    """Constant folding turns a file of a few kB into count x width x width floats."""
    nodes, weights = [], {"shape": np.array([width, width])}
    for i, (x, y) in enumerate(pairwise(["x", *map(str, range(count - 1)), "y"])):
        weights[f"row{i}"] = np.full((1, width), i + 1, np.float32)
        nodes.append(node("Expand", [f"row{i}", "shape"], [f"big{i}"]))
        nodes.append(node("Add", [x, f"big{i}"], [f"sum{i}"]))
        nodes.append(node("ReduceMean", [f"sum{i}"], [y], axes=[0]))
    return _model(nodes, [1, width], **weights)
