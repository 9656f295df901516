"""Small models that run only on some sizes and values, as real ones do."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from support.models import serialize, tensor

node = helper.make_node
INT64 = TensorProto.INT64


def _model(nodes, inputs, outputs=("y",), **constants):
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    return serialize(nodes, inputs, [tensor(name, None) for name in outputs], weights)


def voice_detector():
    """No dimension has a name. It takes a window of 512 samples, and a state for each row of those."""
    nodes = [
        node("Squeeze", ["state", "zero"], ["row"]),
        node("MatMul", ["audio", "w"], ["features"]),
        node("Concat", ["features", "row"], ["y"], axis=1),
    ]
    inputs = [tensor("audio", [None, None]), tensor("state", [1, None, 4])]
    return _model(nodes, inputs, w=np.ones((512, 4), "f"), zero=[0])


def text_reader():
    """Both sides of the image have the symbol "?". The height must pool to 1, and the width not vanish."""
    nodes = [
        node("MaxPool", ["x"], ["pooled"], kernel_shape=[48, 100], strides=[48, 100]),
        node("Squeeze", ["pooled", "two"], ["row"]),
        node("MatMul", ["row", "w"], ["y"]),
    ]
    return _model(nodes, [tensor("x", ["batch", 3, "?", "?"])], two=[2], w=np.ones((2, 2), "f"))


def odd_sizes():
    """Two sizes that nobody would guess, which only the kernels' errors give away."""
    nodes = [node("Reshape", ["a", "first"], ["y"]), node("Reshape", ["b", "second"], ["z"])]
    inputs = [tensor("a", [1, "n"]), tensor("b", [1, "m"])]
    return _model(nodes, inputs, ("y", "z"), first=[7, 43], second=[1, 59])


def voice(operator):
    """It gives 32 samples, divided or multiplied by `speed`, and at least `fewest`."""
    nodes = [
        node(operator, ["samples", "speed"], ["scaled"]),
        node("Max", ["scaled", "fewest"], ["clipped"]),
        node("Cast", ["clipped"], ["length"], to=INT64),
        node("ConstantOfShape", ["length"], ["y"]),
    ]
    return _model(nodes, [tensor("speed", [1])], samples=np.float32([32]), fewest=np.float32([8]))


def counted():
    """`length` must be the number of items."""
    inputs = [tensor("x", [1, "items"]), tensor("length", [1], INT64)]
    return _model([node("ConstantOfShape", ["length"], ["w"]), node("MatMul", ["x", "w"], ["y"])], inputs)


def hopeless():
    """No single value in `shape` makes a shape for 6 items."""
    nodes = [node("Reshape", ["x", "shape"], ["y"]), node("Relu", ["extra"], ["z"])]
    inputs = [tensor("x", [6]), tensor("shape", [2], INT64), tensor("extra", ["rows", 2, None])]
    return _model(nodes, inputs, ("y", "z"))


def decoder(new="sequence_length", past="past_sequence_length", total="total_sequence_length", layers=3):
    """Attention over a cache, or over the new tokens alone if `use_cache_branch` is false.

    The mask must be exactly as long as what is attended to. Each length may have any name, or None.
    """
    caches = [f"past_key_values.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]

    def branch(name, with_cache):
        nodes, hidden = [], "embedded"
        for layer, (key, value) in enumerate(zip(caches[::2], caches[1::2], strict=True)):
            keys, values, turned, scores, masked, out = (f"{name}{layer}{letter}" for letter in "kvtsmo")
            nodes += [
                node("Concat", [key] * with_cache + [hidden], [keys], axis=2),
                node("Concat", [value] * with_cache + [hidden], [values], axis=2),
                node("Transpose", [keys], [turned], perm=[0, 1, 3, 2]),
                node("MatMul", [turned, "mask"], [masked], f"{name}/layer{layer}/mask"),
                node("MatMul", [hidden, turned], [scores]),
                node("MatMul", [scores, values], [f"{out}_"]),
                node("ReduceMean", [masked], [f"{masked}_"]),
                node("Add", [f"{out}_", f"{masked}_"], [out]),
            ]
            hidden = out
        return helper.make_graph(nodes, name, [], [tensor(hidden, None)])

    nodes = [
        node("Gather", ["table", "input_ids"], ["tokens"]),
        node("Unsqueeze", ["tokens", "one"], ["embedded"]),
        node("Cast", ["attention_mask"], ["weights"], to=TensorProto.FLOAT),
        node("Unsqueeze", ["weights", "around"], ["mask"]),
        node("If", ["use_cache_branch"], ["y"], then_branch=branch("a", 1), else_branch=branch("b", 0)),
    ]
    inputs = [
        tensor("input_ids", ["batch_size", new], INT64),
        tensor("attention_mask", ["batch_size", total], INT64),
        *(tensor(name, ["batch_size", 1, past, 4]) for name in caches),
        tensor("use_cache_branch", [1], TensorProto.BOOL),
    ]
    return _model(nodes, inputs, table=np.full((10, 4), 0.1, "f"), one=[1], around=[1, 3])


def fragile():
    """Takes 32 values, and hands whatever it gets to the operator of `fragile_kernel.c` first."""
    nodes = [node("Copy", ["x"], ["copy"], domain="test.ops"), node("Mul", ["copy", "zero"], ["nothing"])]
    nodes += [
        node("ReduceSum", ["nothing"], ["sum"]),
        node("Add", ["x", "sum"], ["same"]),
        node("MatMul", ["same", "w"], ["y"]),
    ]
    constants = {"w": np.ones((32, 1), "f"), "zero": np.float32(0)}
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    return serialize(nodes, [tensor("x", [1, "n"])], [tensor("y", None)], weights, domains=["test.ops"])
