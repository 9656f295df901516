"""`ortprobe sweep` on parts of the API, and on a user's operators."""

import pytest
from support import build, downloads, models
from support.cli import run_ortprobe

from ortprobe import Report
from ortprobe.contract import functions


def test_coverage_counts_what_was_called_and_is_in_every_format(ort, tmp_path):
    saved, page = tmp_path / "report.json", tmp_path / "page.html"
    done = run_ortprobe("sweep", "--only", "*SparseTensorBlockSparse", "--json", saved, "--html", page)
    coverage = done.report["coverage"]
    assert done.returncode == 0, done.output
    assert coverage["functions"] == sum(map(ort.has, functions()))
    assert coverage["called"] + len(coverage["not_called"]) == coverage["functions"]
    # The function itself, one that made its argument, and one that released that.
    assert not {"FillSparseTensorBlockSparse", "CreateSparseTensorAsOrtValue", "ReleaseValue"} & {
        *coverage["not_called"],
        *coverage["only_failed"],
    }
    assert "--only" in coverage["not_called"]["Run"]
    words = f"{coverage['called']} of {coverage['functions']} functions called"
    assert words in done.stdout.splitlines()[-1]
    assert words in page.read_text()
    assert Report.load(saved).coverage.not_called == coverage["not_called"]
    # A saved sweep has no line for a clean probe.
    assert done.stdout == "clean    calls-values  8 iterations\n\n" + run_ortprobe("report", saved).stdout


@pytest.mark.downloads
def test_a_batch_is_split_into_the_cases_at_fault_on_every_build():
    libraries = [word for version in ("1.20.1", "1.32.0") for word in ("--lib", downloads.runtime(version))]
    only = ["--only", "CreateOpAttr", "--only", "SessionOptionsSetEpSelectionPolicy"]
    done = run_ortprobe("sweep", *libraries, *only)
    verdicts = {}
    for result in done.results:
        verdicts.setdefault(result["name"], []).append(result["verdict"])
    assert verdicts == {
        "SessionOptionsSetEpSelectionPolicy:policy=unknown": ["skipped", "failed"],
        "calls-session-options": ["skipped", "clean"],
        "CreateOpAttr:type=each": ["failed", "failed"],
        "CreateOpAttr:type=unknown": ["failed", "failed"],
        "calls-model-editor": ["clean", "clean"],
    }


@pytest.mark.slow
def test_a_baseline_passes_known_leaks_and_crashes_and_no_line_says_failed(tmp_path):
    only = ["--only", "CreateOpAttr", "--only", "SessionOptionsSetEpSelectionPolicy"]
    first = run_ortprobe("sweep", *only, "--json", tmp_path / "today.json")
    lines = [line.split()[1] for line in first.stdout.split("\n\n")[0].splitlines()]
    assert (first.returncode, sorted(lines)) == (1, sorted(result["name"] for result in first.results))
    again = run_ortprobe(
        "sweep", *only, "--baseline", tmp_path / "today.json", "--json", tmp_path / "next.json"
    )
    assert (again.returncode, "failed" in again.output) == (0, False), again.output
    assert again.result("SessionOptionsSetEpSelectionPolicy:policy=unknown")["verdict"] == "skipped"
    assert (
        run_ortprobe("report", tmp_path / "today.json", "--baseline", tmp_path / "next.json").returncode == 0
    )
    Report([]).save(tmp_path / "none.json")
    reopened = run_ortprobe("report", tmp_path / "next.json", "--baseline", tmp_path / "none.json")
    assert reopened.returncode == 1 and "crash: SIGSEGV" in reopened.stdout


def sweep_operator(domain, name, folder, *only):
    model = models.save(models.custom_op(domain, name, ["count"]), folder / "model.onnx")
    library = build.compile_library("sweep/unfit_ops.c")
    return run_ortprobe("sweep", model, "--custom-ops", library, *(f"--only={each}" for each in only))


@pytest.mark.downloads
def test_an_operator_that_is_right_passes_all_unfit_inputs(tmp_path):
    done = sweep_operator("test.fixed", "Leak", tmp_path, "input-*")
    assert [result["verdict"] for result in done.results] == ["clean"] * 4


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Leak", {"kind": "leak", "resource": "OrtTensorTypeAndShapeInfo"}),
        ("Crash", {"kind": "crash", "detail": "SIGSEGV"}),
        ("Hang", {"kind": "crash", "detail": "hang\nevery thread slept for 30 s"}),
    ],
)
def test_a_fault_on_empty_input_is_one_finding_and_the_sweep_goes_on(name, expected, tmp_path):
    done = sweep_operator("test.faulty", name, tmp_path, "input-empty", "input-wrong-shape")
    (finding,) = done.failing
    assert finding | expected | {"during": "Run"} == finding
    assert any(frame["function"] == "compute" for frame in finding["stack"])
    assert [result["verdict"] for result in done.results] == ["failed", "clean"]
