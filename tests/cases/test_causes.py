"""Each cause in a probe is one finding: none hides behind another, none is split, and none is made up."""

import subprocess
import sys
from pathlib import Path

import pytest
from cases import expect
from support import cli, downloads

pytestmark = pytest.mark.slow


def two_findings(result, *expected):
    """The findings other than one-time memory, which must be these (kind, resource), in this order."""
    findings = [finding for finding in result["findings"] if finding["kind"] != "retained"]
    keys = [(finding["kind"], finding["resource"]) for finding in findings]
    assert (sorted(keys), result["verdict"]) == (sorted(expected), "failed")
    return [findings[keys.index(key)] for key in expected]


@pytest.mark.parametrize(
    ("name", "resource", "created_by"),
    [
        ("binding", "OrtIoBinding", "CreateIoBinding"),
        ("sequence", "OrtValue", "CreateValue"),
        ("model", "OrtModel", "CreateModel"),
    ],
)
def test_a_leaked_container_is_one_finding_with_what_is_in_it(workspace, name, resource, created_by):
    result = workspace.probe("causes.py", name)
    finding = expect.one_finding(result, kind="leak", resource=resource, created_by=created_by)
    assert finding["per_iteration"]["count"] == 1
    expect.clean(workspace.probe("causes.py", f"{name}_fixed"))


def test_a_clean_up_that_misses_one_handle_leaks_that_one_alone(workspace):
    result = workspace.probe("causes.py", "off_by_one")
    leak, pile = two_findings(result, ("leak", "OrtRunOptions"), ("growth", "OrtRunOptions"))
    assert (leak["count"], pile["per_iteration"]) == (1, expect.rate(1, leak["bytes"]))
    assert leak["bytes"] > 0
    fixed = workspace.probe("causes.py", "off_by_one_fixed")
    expect.one_finding(fixed, kind="growth", resource="OrtRunOptions")


def test_shapes_drawn_at_random_from_a_few_are_clean(workspace):
    expect.clean(workspace.probe("causes.py", "random_shapes"))


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "resource"), [("leaked_outputs", "OrtValue"), ("leaked_session", "OrtSession")]
)
def test_the_qgemm_leak_stays_the_runtimes_beside_a_callers_leak(workspace, name, resource):
    result = workspace.probe("qgemm.py", name, "1.14.0")
    handle, heap = two_findings(result, ("leak", resource), ("leak", "heap"))
    assert Path(handle["owner"]).name == "qgemm.py"
    assert (heap["owner"], heap["during"]) == (downloads.runtime("1.14.0").name, "Run")
    assert heap["per_iteration"] == expect.rate(1, 8192)
    expect.one_finding(workspace.probe("qgemm.py", name, "1.15.1"), kind="leak", resource=resource)


@pytest.mark.parametrize("iterations", [1, 2])
def test_too_few_iterations_never_pass_a_heap_leak(workspace, iterations):
    def result(name):
        return workspace.probe_alone("planted.py", name, "--iterations", iterations)

    assert result("Memalign_faulty")["verdict"] in ("failed", "inconclusive")
    expect.clean(result("Memalign_fixed"))


def test_an_api_function_that_is_probed_directly_is_the_callers_own(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import ortprobe\n"
        "ort = ortprobe.load()\n"
        "for finding in ort.probe(ort.api.CreateRunOptions).findings:\n"
        "    print(finding.kind, finding.resource, finding.owner)\n"
    )
    assert cli.run_python("import mine", cwd=tmp_path) == "leak OrtRunOptions mine.py\n"


FIRST_RUN = """
import pytest

@pytest.mark.no_ort_leaks(repeat=10)
@pytest.mark.parametrize("twin", ["faulty", "fixed"])
def test_it(ort, twin, seen=set()):
    options = ort.api.CreateRunOptions()
    if twin == "fixed" or twin in seen:
        ort.api.ReleaseRunOptions(options)
    seen.add(twin)
"""


def test_a_repeated_test_fails_if_only_its_first_run_leaks(tmp_path):
    (tmp_path / "test_it.py").write_text(FIRST_RUN)
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", "no:hypothesispytest", "-rA"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "FAILED test_it.py::test_it[faulty]" in output and "OrtRunOptions" in output, output
    assert "PASSED test_it.py::test_it[fixed]" in output, output
