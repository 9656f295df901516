"""`check --bug-report` as a user meets it."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import downloads, models
from support.bug_reports import DOMAIN, faulty, model_of, operators, with_operators
from support.cli import run_ortprobe, run_python

from ortprobe.commands.check.case import Case
from ortprobe.commands.check.scrub import _rename_functions
from ortprobe.probes import Settings

pytestmark = pytest.mark.slow

SECRETS = np.array([1234.5, 2345.5, 3456.5, 4567.5], np.float32)


def private_model(operator):
    nodes = [
        helper.make_node("Add", ["secret_input", "secret_weight"], ["secret_sum"], "secret/Add"),
        faulty(
            operator, "secret_sum", "secret_copy", name='secret*/"\x1b', doc_string="secret", key="secret"
        ),
        helper.make_node("Neg", ["secret_copy"], ["y"]),
    ]
    weights = [numpy_helper.from_array(SECRETS, "secret_weight")]
    model = onnx.load_from_string(model_of(nodes, weights, [models.tensor("secret_input", ["secret_size"])]))
    model.doc_string = model.graph.name = model.producer_name = model.domain = "secret"
    helper.set_model_props(model, {"secret": "secret"})
    # The runtime also takes a name that is not UTF-8.
    return model.SerializeToString().replace(b"secret_sum", b"secret_\xff\xfe!")


@pytest.fixture
def private(tmp_path):
    """A folder with a private name, and the flags that feed zeros to `private_model`."""
    folder = tmp_path / "secret"
    folder.mkdir()
    np.savez(folder / "secret.npz", secret_input=np.zeros(4, np.float32))
    return folder, ["--inputs", folder / "secret.npz"]


def test_one_node_is_left_and_nothing_private(private):
    folder, inputs = private
    bug = with_operators(folder, private_model("Heap"), *inputs)
    assert sorted(file.name for file in bug.path.iterdir()) == ["issue.md", "model.onnx", "reproduce.c"]
    assert bug.op_types == ["Heap"]
    onnx.checker.check_model(bug.model)
    for trace in (b"secret", SECRETS[:1].tobytes(), b"1234.5", bytes(operators().parent), b"/fixtures/"):
        assert trace not in bug.contents
    assert bug.tells_the_twins_apart()
    assert bug.reproduce() == bug.reproduce(operators(), runtime="missing.so") == 2
    assert "24 B of heap in 1 block" in bug.issue
    assert "bug_ops.c:" in bug.issue
    for words in ("cut to 1 node", "reproduces it", "all weights and inputs are generated", "not copied"):
        assert words in bug.done.stderr
    assert "\x1b" not in bug.done.stderr
    assert "bug report" not in bug.done.stdout


def model_with_functions():
    """The fault is in a function that another calls. A third is never called."""
    opsets = [helper.make_opsetid(domain, 1) for domain in (DOMAIN, "secret.inner", "secret.outer")]
    opsets.append(helper.make_opsetid("", 13))

    def function(domain, name, nodes):
        return helper.make_function(domain, name, ["x"], ["y"], nodes, opsets, ["secret_slope"])

    def passing_on(node, name):
        slope = onnx.AttributeProto(name=name, ref_attr_name="secret_slope", type=onnx.AttributeProto.FLOAT)
        node.attribute.append(slope)
        return node

    inner = [passing_on(helper.make_node("LeakyRelu", ["x"], ["a"]), "alpha"), faulty("Heap", "a")]
    outer = [passing_on(helper.make_node("secretInner", ["x"], ["y"], domain="secret.inner"), "secret_slope")]
    call = helper.make_node("secretOuter", ["x"], ["y"], domain="secret.outer", secret_slope=0.5)
    model = onnx.load_from_string(model_of([call]))
    model.ir_version = 8
    model.opset_import.extend(opsets[1:3])
    model.functions.append(function("secret.inner", "secretInner", inner))
    model.functions.append(function("secret.outer", "secretOuter", outer))
    model.functions.append(function("secret.unused", "secretUnused", [helper.make_node("Neg", ["x"], ["y"])]))
    return model


@pytest.mark.downloads
def test_no_name_or_domain_of_a_local_function_is_left(tmp_path):
    """An old build leaves the functions in its optimised graph, and one node leaves nothing to cut."""
    model = model_with_functions()
    del model.functions[0].node[0]
    model.functions[0].node[0].input[0] = "x"
    bug = with_operators(tmp_path, model.SerializeToString(), "--lib", downloads.runtime("1.16.3"))
    assert b"secret" not in bug.contents
    onnx.checker.check_model(bug.model)
    assert bug.tells_the_twins_apart()


def test_renamed_functions_compute_the_same(ort):
    """For a fault that does not survive optimisation, which would have inlined them."""
    model = _rename_functions(Case(model_with_functions(), {}, Settings())).model
    assert b"secret" not in model.SerializeToString() and len(model.functions) == 2
    onnx.checker.check_model(model)
    model.functions[0].node[1].CopyFrom(helper.make_node("Identity", ["a"], ["y"]))
    with ort.session(model.SerializeToString()) as session:
        assert session.run({"x": [-2, -4, 1, 2]})[0].tolist() == [-1, -2, 1, 2]


@pytest.mark.downloads
def test_values_that_the_leak_needs_are_kept_and_named(private):
    folder, inputs = private
    bug = with_operators(folder, private_model("Picky"), *inputs)
    assert bug.op_types == ["Picky"]
    assert "YOUR OWN VALUES REMAIN, since they could not be replaced: the input input0" in bug.done.stderr
    assert "are generated" not in bug.done.stderr + bug.issue
    assert b"1234.5" in bug.contents
    assert bug.tells_the_twins_apart()


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("compiler", "why"), [("no-such-compiler", "no C compiler was found"), ("false", "it did not compile")]
)
def test_a_program_that_was_not_run_is_not_said_to_reproduce(tmp_path, compiler, why):
    bug = with_operators(tmp_path, model_of([faulty("Heap")]), env={"CC": compiler})
    assert "reproduces it" not in bug.done.stderr
    for text in (bug.done.stderr.lower(), bug.issue.lower()):
        assert "not confirmed" in text
        assert why.lower() in text
    assert bug.tells_the_twins_apart()


def test_no_failing_finding_writes_nothing(tmp_path):
    model = models.save(models.relu(), tmp_path / "relu.onnx")
    done = run_ortprobe("check", model, "--only", "metadata", "--bug-report", tmp_path / "new" / "bug")
    assert done.returncode == 0
    assert "no bug report was written: there is no failing finding" in done.stderr
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.downloads
def test_a_late_failure_keeps_the_report_and_the_exit_status(tmp_path):
    model = models.save(model_of([faulty("Heap")]), tmp_path / "mine.onnx")
    flags = ["--custom-ops", operators(), "--only", "inference", "--json", tmp_path / "issue.md"]
    done = run_ortprobe("check", model, *flags, "--bug-report", tmp_path)
    assert (done.returncode, done.report["verdict"]) == (1, "failed")
    assert "no bug report was written: --bug-report would overwrite" in done.stderr
    assert sorted(file.name for file in tmp_path.iterdir()) == ["issue.md", "mine.onnx"]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--bug-report", "bug"], "no model is named"),
        (["model.onnx", "--bug-report", "."], "would overwrite model.onnx"),
        (["model.onnx", "--bug-report", "model.onnx/bug"], "cannot write a bug report to model.onnx/bug"),
    ],
)
def test_mistakes_are_refused_before_any_probe(tmp_path, arguments, problem):
    model = models.save(models.relu(), tmp_path / "model.onnx")
    done = run_ortprobe("check", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert problem in done.stderr
    assert list(tmp_path.iterdir()) == [model]
    assert model.read_bytes() == models.relu()


def test_a_missing_onnx_package_is_named(tmp_path):
    (tmp_path / "onnx.py").write_text("raise ImportError")
    model = models.save(models.relu(), tmp_path / "model.onnx")
    done = run_ortprobe("check", model, "--bug-report", tmp_path / "bug", env={"PYTHONPATH": tmp_path})
    assert (done.returncode, done.stdout) == (2, "")
    assert "pip install onnx" in done.stderr


def test_a_process_with_a_runtime_never_imports_onnx():
    imports = "import sys, ortprobe.probes.child, ortprobe.commands.check.child_jobs"
    assert run_python(f"{imports}; print('onnx' in sys.modules)") == "False\n"
