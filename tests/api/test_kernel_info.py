import pytest
from onnx import helper
from support import models
from support.builds import builds, no_leaks

from ortprobe.errors import OrtError, UsageError

build = builds("1.10.0", "1.15.1", "1.23.2")

NODES = [
    helper.make_node("Scale", ["x"], ["t"], domain="test.ops", factor=2),
    helper.make_node("Scale", ["t"], ["y"], domain="test.ops", factor=5),
]
MODEL = models.serialize(NODES, [models.tensor("x", [4])], [models.tensor("y", [4])], domains=["test.ops"])


def scale(ort, create, destroy=None):
    def compute(context):
        op.set_output(context, op.input(context) * (op.state(context) or 1))

    op = ort.custom_op("test.ops", "Scale", compute, create_kernel=create, destroy_kernel=destroy)
    return op


def test_each_node_has_the_state_that_was_read_from_its_info(build):
    destroyed = []

    def create(info):
        return build.api.KernelInfoGetAttribute_int64(info, "factor")

    with no_leaks(build), scale(build, create, destroyed.append), build.session(MODEL) as session:
        assert session.run({"x": [1, 2, 3, 4]})[0].tolist() == [10, 20, 30, 40]
        assert destroyed == []
    assert sorted(destroyed) == [2, 5]


def test_without_create_kernel_there_is_no_state(ort):
    with scale(ort, None), ort.session(MODEL) as session:
        assert session.run({"x": [1, 2, 3, 4]})[0].tolist() == [1, 2, 3, 4]
    with pytest.raises(UsageError, match="without create_kernel"):
        scale(ort, None, print)
    with pytest.raises(TypeError, match="must be functions, not 3"):
        scale(ort, 3)


def test_the_session_raises_what_create_kernel_raised(build):
    destroyed = []

    def create(info):
        return 1 // (build.api.KernelInfoGetAttribute_int64(info, "factor") - 5)

    with no_leaks(build), scale(build, create, destroyed.append), pytest.raises(ZeroDivisionError):
        build.session(MODEL)
    assert destroyed == [-1]


def test_create_kernel_may_return_a_status(build):
    def create(info):
        return build.api.CreateStatus(build.api.ORT_FAIL, "not this node")

    with no_leaks(build), scale(build, create), pytest.raises(OrtError, match="not this node"):
        build.session(MODEL)


def test_closing_the_operator_raises_what_destroy_kernel_raised(build):
    with no_leaks(build), pytest.raises(ZeroDivisionError), scale(build, id, lambda state: 1 / 0):
        build.session(MODEL).close()
