"""Each kind of fault and of model gives a small model, and a program that tells faulty from fixed."""

import itertools
import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import downloads, models, providers
from support.bug_reports import bug_report, faulty, model_of, operators, with_operators
from support.cli import run_python

pytestmark = pytest.mark.downloads

node = helper.make_node
WEIGHT = np.random.default_rng(1).integers(0, 255, (64, 64), np.uint8)


def buried():
    """Five layers. The file has no QGemm, but ONNX Runtime fuses one out of the third."""
    nodes, weights = [], {"scale": np.float32(0.05), "zero": np.uint8(128), "quantised": WEIGHT}
    names = ["x", "h1", "h2", "h3", "h4", "y"]
    for layer, (x, y) in enumerate(itertools.pairwise(names)):
        if layer == 2:
            nodes += [
                node("QuantizeLinear", [x, "scale", "zero"], ["q"]),
                node("DequantizeLinear", ["q", "scale", "zero"], ["a"]),
                node("DequantizeLinear", ["quantised", "scale", "zero"], ["b"]),
                node("Gemm", ["a", "b"], ["product"], "third/Gemm"),
                node("QuantizeLinear", ["product", "scale", "zero"], ["o"]),
                node("DequantizeLinear", ["o", "scale", "zero"], [y]),
            ]
        else:
            weights[f"w{layer}"] = np.full((64, 64), layer, np.float32)
            nodes += [node("MatMul", [x, f"w{layer}"], [f"m{layer}"]), node("Tanh", [f"m{layer}"], [y])]
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    return models.serialize(nodes, *([models.tensor(name, ["rows", 64])] for name in "xy"), tensors)


def assert_qgemm_alone(bug):
    assert bug.op_types == ["QGemm"]
    assert WEIGHT.tobytes()[:64] not in bug.contents
    assert bug.reproduce(runtime=downloads.runtime("1.14.0")) == 1
    assert bug.reproduce(runtime=downloads.runtime("1.15.1")) == 0


def test_a_node_that_exists_only_after_fusion(tmp_path):
    builds = ["--lib", downloads.runtime("1.15.1"), "--lib", downloads.runtime("1.14.0")]
    bug = bug_report(tmp_path, buried(), *builds, "--dim", "rows=32", "--only", "inference-no-arena")
    assert_qgemm_alone(bug)
    onnx.checker.check_model(bug.model)
    for words in (
        "QGemm",
        "8,192 B",
        "glibc",
        "1.14.0` | yes | exited with status 1",
        "1.15.1` | no | exited",
    ):
        assert words in bug.issue
    assert str(downloads.runtime("1.14.0").parent) not in bug.issue


def test_external_weights_and_a_leak_in_the_arena(tmp_path):
    path = tmp_path / "mine.onnx"
    onnx.save(onnx.load_from_string(buried()), path, save_as_external_data=True, location="secret.bin")
    bug = bug_report(tmp_path, path, "--lib", downloads.runtime("1.14.0"), "--only", "inference")
    assert b"secret" not in bug.contents
    assert not (bug.path / "weights.bin").exists()
    assert_qgemm_alone(bug)


def test_a_model_in_ort_format(tmp_path):
    code = """import sys, ortprobe
ort = ortprobe.load(sys.argv[1])
save = lambda options: ort.api.SetOptimizedModelFilePath(options, sys.argv[3])
ort.session(sys.argv[2], configure=save).close()"""
    runtime, path = downloads.runtime("1.14.0"), tmp_path / "mine.ort"
    run_python(code, runtime, models.save(models.qgemm(), tmp_path / "source.onnx"), path)
    assert path.read_bytes()[4:8] == b"ORTM"
    assert_qgemm_alone(bug_report(tmp_path, path, "--lib", runtime, "--only", "inference-no-arena"))


@pytest.mark.parametrize(
    ("operator", "unit"),
    [
        ("Handle", "bytes of heap"),
        ("Mapping", "mapped bytes"),
        ("Descriptor", "open descriptors"),
        ("Thread", "threads"),
        ("Unjoined", "mapped bytes"),
    ],
)
def test_resources(tmp_path, operator, unit):
    bug = with_operators(tmp_path, model_of([faulty(operator)]))
    assert "reproduces it" in bug.done.stderr
    assert f" {unit} per step" in (bug.path / "reproduce.c").read_text()
    assert bug.tells_the_twins_apart()


@pytest.mark.parametrize(
    ("operator", "probe"), [("Crash", "inference"), ("Creation", "session"), ("Creation", "inference")]
)
def test_crashes_and_leaks_at_session_creation(tmp_path, operator, probe):
    nodes = [node("Neg", ["x"], ["a"]), faulty(operator, "a", "b"), node("Abs", ["b"], ["y"])]
    bug = with_operators(tmp_path, model_of(nodes), probe=probe)
    assert bug.op_types == [operator]
    assert bug.tells_the_twins_apart()


def test_misuse_gives_a_program_that_never_says_fixed(tmp_path):
    bug = with_operators(tmp_path, model_of([faulty("LateUse")]))
    assert "NOT confirmed" in bug.done.stderr
    assert bug.reproduce(operators()) == 3


def test_another_leak_is_not_taken_for_the_first(tmp_path):
    bug = with_operators(tmp_path, model_of([faulty("OtherHeap", "x", "a"), faulty("Heap", "a", "y")]))
    assert bug.op_types == ["Heap"]


def test_a_node_in_a_branch_in_a_loop(tmp_path):
    def graph(nodes, inputs, outputs):
        return helper.make_graph(nodes, "body", inputs, outputs)

    def flag(name):
        return models.tensor(name, [], TensorProto.BOOL)

    branches = {
        "then_branch": graph([faulty("Heap", "carried", "then")], [], [models.tensor("then", [4])]),
        "else_branch": graph([node("Neg", ["x"], ["else"])], [], [models.tensor("else", [4])]),
    }
    body = graph(
        [node("If", ["go"], ["next"], **branches), node("Identity", ["go"], ["again"])],
        [models.tensor("pass", [], TensorProto.INT64), flag("go"), models.tensor("carried", [4])],
        [flag("again"), models.tensor("next", [4])],
    )
    nodes = [
        node("Constant", [], ["passes"], value=numpy_helper.from_array(np.array(2))),
        node("Loop", ["passes", "start", "x"], ["y"], body=body),
    ]
    bug = with_operators(tmp_path, model_of(nodes, inputs=[models.tensor("x", [4]), flag("start")]))
    assert bug.op_types == ["Heap"]
    assert bug.tells_the_twins_apart()


def test_a_leak_in_registering_needs_no_model(tmp_path):
    library = downloads.extensions("0.4.2")
    bug = bug_report(tmp_path, models.matmul(), "--custom-ops", library, "--only", "custom-ops")
    assert "placeholder" in bug.issue
    assert bug.op_types == ["Relu"]
    assert "reproduces it" in bug.done.stderr
    assert "LD_PRELOAD=path/to/libpython" in bug.issue


def test_a_leak_in_a_provider(tmp_path):
    provider = providers.tensorrt()
    env = provider.env | {"PROVIDER_FAULTY": "1"}
    bug = bug_report(tmp_path, models.relu(), *provider.arguments, "--only", "session", env=env)
    assert "TensorrtExecutionProvider" in bug.issue
    assert bug.reproduce(runtime=provider.runtime, env=os.environ | env) == 1
    assert bug.reproduce(runtime=provider.runtime, env=os.environ | provider.env) == 0
