"""The stubs of `ort.api` are current, and say what the functions do. test_docs.py runs mypy on programs."""

import ast
import inspect
import runpy
import subprocess
import sys

import pytest
from support import build, models
from support.type_check import TYPED_PROGRAM

import ortprobe
import ortprobe.types
from ortprobe.api.session import Keywords

STUB = build.CDEFS / "_ortprobe_api.pyi"


@pytest.fixture(scope="module")
def classes():
    return {each.name: each for each in ast.parse(STUB.read_text()).body if isinstance(each, ast.ClassDef)}


@pytest.fixture(scope="module")
def methods(classes):
    return {each.name: each for each in classes["Api"].body if isinstance(each, ast.FunctionDef)}


def test_the_stubs_are_current():
    generated = runpy.run_path(str(build.ROOT / "scripts" / "generate_stubs.py"))["generate"]()
    assert STUB.read_text().splitlines() == generated.splitlines(), "run python scripts/generate_stubs.py"


def test_the_stubs_have_the_names_and_parameters_of_the_api(ort, classes, methods):
    constants = {
        each.target.id: each.value for each in classes["Api"].body if isinstance(each, ast.AnnAssign)
    }
    assert {*constants, *methods} == set(dir(ort.api))
    assert [
        name for name, value in constants.items() if ast.literal_eval(value) != getattr(ort.api, name)
    ] == []
    for name, method in methods.items():
        parameters = inspect.signature(getattr(ort.api, name)).parameters
        assert [each.arg for each in method.args.args[1:]] == list(parameters), name
        assert len(method.args.defaults) == sum(each.default is None for each in parameters.values()), name


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("CreateRunOptions", "Returns out. Release out with ReleaseRunOptions."),
        ("CreateStatus", "Release the result with ReleaseStatus."),
        ("GetAllocatorWithDefaultOptions", "Do not release out: it is borrowed."),
        ("GetBoundOutputValues", "Release output with ReleaseValue (each element) and AllocatorFree."),
        ("AddNodeToGraph", "ORT owns node once the call succeeds."),
    ],
)
def test_a_docstring_says_what_to_release(methods, name, advice):
    assert advice in ast.get_docstring(methods[name])


def test_every_type_can_be_imported_and_no_other(classes):
    for name in (each for each in classes if not each.startswith("_")):
        assert getattr(ortprobe.types, name).__name__ == name
    assert not hasattr(ortprobe.types, "OrtValu")


def test_the_helpers_have_real_keywords_and_public_classes(ort):
    assert list(inspect.signature(ort.session).parameters) == ["model", *Keywords.__annotations__, "options"]
    with (
        ort.session(models.relu()) as session,
        ort.tensor([1.0]) as tensor,
        ort.custom_op("test.ops", "Copy", print) as op,
        ort.allocator() as allocator,
    ):
        made = [type(each) for each in (session, session.inputs[0], tensor, op, allocator)]
    assert made == [
        ortprobe.Session,
        ortprobe.ValueInfo,
        ortprobe.Tensor,
        ortprobe.CustomOp,
        ortprobe.Allocator,
    ]


@pytest.mark.slow
def test_the_program_that_mypy_accepts_runs(tmp_path):
    model = models.save(models.custom_op("my.ops", "Double"), tmp_path / "double.onnx")
    subprocess.run([sys.executable, TYPED_PROGRAM, model], check=True)


@pytest.mark.slow
def test_results_are_of_the_declared_types(tmp_path):
    command = [sys.executable, build.FIXTURES / "typed" / "results.py", STUB]
    *unfit, checked = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert unfit == []
    assert int(checked) > 200
