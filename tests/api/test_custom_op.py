import ctypes

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import models
from support.build import compile_library
from support.builds import builds, no_leaks

from ortprobe.errors import OrtError, UnsupportedError, UsageError

build = builds("1.10.0", "1.15.1", "1.23.2")

MODEL = models.custom_op("test.ops", "Copy")
FEEDS = {"x": [1, 2, 3, 4]}


def scale(ort, factor, name="Copy"):
    op = ort.custom_op("test.ops", name, lambda context: op.set_output(context, op.input(context) * factor))
    return op


def test_a_session_in_the_block_gets_the_operator(build):
    with no_leaks(build), scale(build, 2), build.session(MODEL) as session:
        assert session.run(FEEDS)[0].tolist() == [2, 4, 6, 8]
    with pytest.raises(UsageError, match="Copy"):
        build.session(MODEL)


def test_an_operator_may_be_passed_and_may_be_closed_first(build):
    with no_leaks(build):
        op = scale(build, 3)
        with build.session(MODEL, custom_ops=[op]) as session:
            op.close()
            op.close()
            assert session.run(FEEDS)[0].tolist() == [3, 6, 9, 12]
        with pytest.raises(UsageError, match="is closed"):
            build.session(MODEL, custom_ops=op)


def test_operators_share_a_domain_and_the_inner_one_of_a_name_wins(build):
    nodes = [
        helper.make_node("Copy", ["x"], ["t"], domain="test.ops"),
        helper.make_node("Other", ["t"], ["y"], domain="test.ops"),
    ]
    model = models.serialize(
        nodes, [models.tensor("x", [4])], [models.tensor("y", [4])], domains=["test.ops"]
    )
    with (
        no_leaks(build),
        scale(build, 7),
        scale(build, 2),
        scale(build, 5, "Other"),
        build.session(model) as session,
    ):
        assert session.run(FEEDS)[0].tolist() == [10, 20, 30, 40]


def test_the_handle_is_a_domain_for_plain_calls(ort):
    with no_leaks(ort), scale(ort, 2) as op:
        options = ort.api.CreateSessionOptions()
        ort.api.AddCustomOpDomain(options, op.handle)
        with ort.session(MODEL, options=options) as session:
            assert session.run(FEEDS)[0].tolist() == [2, 4, 6, 8]
        ort.api.ReleaseSessionOptions(options)


def test_declared_types(build):
    node = helper.make_node("Repeat", ["text", "times"], ["y"], domain="test.ops")
    inputs = [models.tensor("text", [2], TensorProto.STRING), models.tensor("times", [], TensorProto.INT64)]
    model = models.serialize(
        [node], inputs, [models.tensor("y", [2], TensorProto.STRING)], domains=["test.ops"]
    )

    def compute(context):
        op.set_output(context, op.input(context, 0) * int(op.input(context, 1)))

    types = {"inputs": ["string", np.int64], "outputs": [TensorProto.STRING]}
    with build.custom_op("test.ops", "Repeat", compute, **types) as op, build.session(model) as session:
        assert session.run({"text": ["a", "bc"], "times": 2})[0].tolist() == ["aa", "bcbc"]


def test_an_exception_in_compute_is_raised_by_that_run_only(build, capfd):
    def compute(context):
        op.set_output(context, op.input(context) / np.float32(1 / int(op.input(context)[0])))

    with no_leaks(build), build.custom_op("test.ops", "Copy", compute) as op, build.session(MODEL) as session:
        with pytest.raises(ZeroDivisionError):
            session.run({"x": [0, 0, 0, 0]})
        assert session.run(FEEDS)[0].tolist() == [1, 2, 3, 4]
    assert capfd.readouterr().err == ""


def test_a_returned_status_fails_the_run(build):
    op = build.custom_op("test.ops", "Copy", lambda context: build.api.CreateStatus(1, "on purpose"))
    with no_leaks(build), op, build.session(MODEL) as session, pytest.raises(OrtError, match="on purpose"):
        session.run(FEEDS)


def test_a_kernel_may_leave_its_output_unset(build):
    op = build.custom_op("test.ops", "Copy", lambda context: "no status")
    with no_leaks(build), op, build.session(MODEL) as session:
        assert session.run(FEEDS) == [None]


def test_an_output_of_the_wrong_type_is_refused(ort):
    op = ort.custom_op("test.ops", "Copy", lambda context: op.set_output(context, np.zeros(4)))
    with op, ort.session(MODEL) as session, pytest.raises(UsageError, match="no float64 output 0"):
        session.run(FEEDS)


def test_a_session_may_be_closed_during_its_run(ort):
    def compute(context):
        session.close()
        op.set_output(context, op.input(context))

    with no_leaks(ort), ort.custom_op("test.ops", "Copy", compute) as op, ort.session(MODEL) as session:
        assert session.run(FEEDS)[0].tolist() == FEEDS["x"]


def test_shape_inference(build):
    def infer(context):
        info = build.api.ShapeInferContext_GetInputTypeShape(context, 0)
        ranks.append(build.api.GetDimensionsCount(info))

    ranks = []
    if build.api_version < 17:
        with pytest.raises(UnsupportedError, match=r"1\.17"):
            build.custom_op("test.ops", "Copy", print, infer_shapes=infer)
        return
    with no_leaks(build), build.custom_op("test.ops", "Copy", print, infer_shapes=infer):
        build.session(MODEL).close()
    assert set(ranks) == {1}


def library_from(tmp_path, text, **keywords):
    source = tmp_path / "ops.c"
    source.write_text(text)
    return compile_library(source, **keywords)


def test_a_library_is_registered_once_per_session(build, tmp_path):
    path = library_from(tmp_path, "int calls;\nvoid* RegisterCustomOps(void) { calls++; return 0; }")
    with no_leaks(build):
        build.session(models.relu(), custom_ops=path).close()
        calls = ctypes.c_int.in_dll(ctypes.CDLL(str(path)), "calls")
        before = calls.value
        build.session(models.relu(), custom_ops=[str(path)]).close()
    assert calls.value == before + 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("int other(void) { return 0; }", "does not export RegisterCustomOps"),
        (
            "void* absent(void);\nvoid* RegisterCustomOps(void) { return absent(); }",
            "undefined symbol: absent",
        ),
        (
            '#include "ort_api.h"\n'
            "OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {\n"
            '  (void)options; return base->GetApi(1)->CreateStatus(ORT_FAIL, "not today"); }',
            "failed to register .*not today",
        ),
    ],
    ids=["no entry point", "missing symbol", "refuses"],
)
def test_a_bad_library_is_named_with_its_cause(ort, tmp_path, text, cause):
    path = library_from(tmp_path, text)
    with no_leaks(ort), pytest.raises(UsageError, match=cause) as caught:
        ort.session(models.relu(), custom_ops=path)
    assert str(path) in caught.value.problem


def test_a_missing_dependency_is_named(ort, tmp_path):
    needed = library_from(tmp_path, "void* get(void) { return 0; }", name="libneeded.so")
    text = "void* get(void);\nvoid* RegisterCustomOps(void) { return get(); }"
    path = library_from(tmp_path, text, flags=[f"-L{needed.parent}", "-Wl,--no-as-needed", "-lneeded"])
    with pytest.raises(UsageError, match=r"libneeded\.so: cannot open"):
        ort.session(models.relu(), custom_ops=path)


def test_a_truncated_library_is_refused_before_it_can_crash_the_loader(ort, tmp_path):
    whole = library_from(tmp_path, "void* RegisterCustomOps(void) { return 0; }").read_bytes()
    (tmp_path / "cut.so").write_bytes(whole[:5000])
    with pytest.raises(UsageError, match=r"cut\.so.* truncated"):
        ort.session(models.relu(), custom_ops=tmp_path / "cut.so")
