"""Small test models, as bytes. Every runtime from 1.10 on can read them."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import set_external_data

FLOAT = TensorProto.FLOAT


def save(model, path):
    path.write_bytes(model)
    return path


def serialize(nodes, inputs, outputs, initializers=(), *, domains=(), metadata=None):
    """A model of opset 13, and of version 1 of each of `domains`."""
    graph = helper.make_graph(nodes, "test", inputs, outputs, list(initializers))
    opsets = [helper.make_opsetid("", 13), *(helper.make_opsetid(domain, 1) for domain in domains)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=7, producer_name="ortprobe tests")
    helper.set_model_props(model, metadata or {})
    return model.SerializeToString()


def tensor(name, shape, element_type=FLOAT):
    return helper.make_tensor_value_info(name, element_type, shape)


def relu(shape=(4,)):
    """y = relu(x). A dimension may be a name."""
    node = helper.make_node("Relu", ["x"], ["y"])
    return serialize([node], [tensor("x", shape)], [tensor("y", shape)], metadata={"author": "nobody"})


def sine():
    """One node that no provider runs in place, on a vector of any length."""
    return serialize([helper.make_node("Sin", ["x"], ["y"])], [tensor("x", ["n"])], [tensor("y", ["n"])])


def matmul(rows=1, size=64, batch=()):
    """y = relu(x @ w) @ w for x of `rows` by `size`, with intermediate tensors. `rows` may be a name."""
    return _matmul([*batch, rows, size], _weights(size))


def external_data(folder, size=256):
    """Write `matmul` as `external.onnx` with its weights in `weights.bin`, and return the model's path."""
    weights = _weights(size)
    (folder / "weights.bin").write_bytes(weights.raw_data)
    set_external_data(weights, "weights.bin", offset=0, length=len(weights.raw_data))
    weights.ClearField("raw_data")
    weights.data_location = TensorProto.EXTERNAL
    return save(_matmul([1, size], weights), folder / "external.onnx")


def qgemm():
    """com.microsoft::QGemm of 32x64 by 64x64, with uint8 output."""
    constants = {
        "a_scale": np.float32(0.05),
        "a_zero": np.uint8(128),
        "b": np.arange(64 * 64).astype(np.uint8).reshape(64, 64),
        "b_scale": np.float32(0.02),
        "b_zero": np.uint8(128),
        "c": np.zeros(64, np.int32),
        "y_scale": np.float32(0.5),
        "y_zero": np.uint8(128),
    }
    return serialize(
        [helper.make_node("QGemm", ["a", *constants], ["y"], domain="com.microsoft")],
        [tensor("a", [32, 64], TensorProto.UINT8)],
        [tensor("y", [32, 64], TensorProto.UINT8)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
        domains=["com.microsoft"],
    )


def custom_op(domain="test.ops", name="Copy", shape=(4,)):
    """One node of a custom operator, from the float tensor x to the float tensor y."""
    node = helper.make_node(name, ["x"], ["y"], domain=domain)
    return serialize([node], [tensor("x", shape)], [tensor("y", shape)], domains=[domain])


def _weights(size):
    return numpy_helper.from_array(np.random.default_rng(0).random((size, size), np.float32), "w")


def _matmul(shape, weights):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Relu", ["product"], ["positive"]),
        helper.make_node("MatMul", ["positive", "w"], ["y"]),
    ]
    return serialize(nodes, [tensor("x", shape)], [tensor("y", shape)], [weights])
