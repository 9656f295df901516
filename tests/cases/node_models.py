"""Models whose nodes have names."""

import numpy as np
from onnx import helper, numpy_helper
from support import models


def _chain(steps, x="x", y="y"):
    names = [x, *(f"{x}{index}" for index in range(len(steps) - 1)), y]
    return [
        helper.make_node("Act", [names[i]], [names[i + 1]], name, domain="test.nodes", does=does)
        for i, (name, does) in enumerate(steps)
    ]


def _model(nodes, constants=()):
    ends = [models.tensor("x", [4])], [models.tensor("y", [4])]
    return models.serialize(nodes, *ends, constants, domains=["test.nodes"])


def acts(*steps):
    """A chain of the operator in fixtures/node_ops.c, with a name and what it does for each node."""
    return _model(_chain(steps))


def one_bad(does, name="bad"):
    return acts(("before", "nothing"), (name, does), ("after", "nothing"))


def in_branch(does):
    """The bad node is in a subgraph of an If, whose condition is known only at run time."""
    branches = {
        f"{side}_branch": helper.make_graph(
            _chain([("inner", does)], y=side), side, [], [models.tensor(side, [4])]
        )
        for side in ("then", "else")
    }
    nodes = [
        helper.make_node("ReduceMax", ["x"], ["most"], keepdims=0),
        helper.make_node("Cast", ["most"], ["any"], to=9),
        helper.make_node("If", ["any"], ["y"], "outer", **branches),
    ]
    return _model(nodes)


def fused_qgemm():
    """No QGemm is in the file. ORT fuses one out of the middle of it, and names it as the Gemm."""
    node = helper.make_node
    nodes = [
        node("MatMul", ["x", "w"], ["m"], "first/MatMul"),
        node("QuantizeLinear", ["m", "scale", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "scale", "zero"], ["a"]),
        node("DequantizeLinear", ["wq", "scale", "zero"], ["b"]),
        node("Gemm", ["a", "b"], ["g"], "middle/Gemm"),
        node("QuantizeLinear", ["g", "scale", "zero"], ["o"]),
        node("DequantizeLinear", ["o", "scale", "zero"], ["d"]),
        node("Tanh", ["d"], ["y"], "last/Tanh"),
    ]
    constants = {
        "w": np.ones((64, 64), np.float32),
        "wq": np.ones((64, 64), np.uint8),
        "scale": np.float32(0.05),
        "zero": np.uint8(128),
    }
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    return models.serialize(nodes, [models.tensor("x", [32, 64])], [models.tensor("y", [32, 64])], tensors)
