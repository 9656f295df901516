"""Crashes, servers, the application's own resources, and a published leak in a plain loop."""

import json
import signal
import subprocess
import sys

import pytest
from support import downloads
from support.watching import (
    assert_clean,
    explanation,
    faults,
    linked,
    marked,
    model_folder,
    only_fault,
    place,
    watch,
)

pytestmark = pytest.mark.slow

REQUESTS = 300


@pytest.fixture(scope="module")
def program():
    return linked("processes.c")


@pytest.mark.parametrize(("scenario", "number"), [("segfault", signal.SIGSEGV), ("abort", signal.SIGABRT)])
def test_a_crash_is_reported_with_the_call_in_progress_and_its_open_handles_are_not_leaks(
    program, scenario, number
):
    done = watch(program, scenario, "faulty")
    only_fault(done, kind="crash", during="Run", fails=True)
    assert (done.returncode, done.results[0]["signal"]) == (1, number)


def test_the_same_program_without_the_crash_is_clean(program):
    assert_clean(watch(program, "segfault", "fixed"))


def test_a_program_killed_before_its_teardown_is_inconclusive(program):
    done = watch(program, "killed", "faulty")
    assert (done.returncode, done.failing) == (3, [])
    assert "Run" in explanation(done.results[0])


@pytest.mark.parametrize("resource", ["mapping", "fd"])
def test_a_file_that_the_application_maps_or_opens_again_and_again(program, resource):
    assert_clean(watch(program, f"own-{resource}", "fixed"))
    done = watch(program, f"own-{resource}", "faulty")
    finding = only_fault(done, kind="leak", resource=resource, count=REQUESTS, owner="processes", during=None)
    assert finding["detail"].endswith("/weights.bin")
    assert place(finding["stack"]) == marked("processes.c", f"own-{resource}")


def test_a_file_that_the_application_keeps_once_is_no_fault(program):
    assert_clean(watch(program, "own-once", "fixed"))


def test_growth_of_the_applications_own_heap_is_not_blamed_on_the_runtime(program):
    steady, growing = (watch(program, "own-heap", twin) for twin in ("fixed", "faulty"))
    assert_clean(steady)
    only_fault(growing, kind="leak", evidence="lost", resource="heap", owner="processes")
    assert [done.results[0]["memory"]["cause"] for done in (steady, growing)] == [None, "leak"]


@pytest.mark.downloads
def test_qgemm_leaks_on_1_14_0_and_not_on_1_15_1():
    done = watch(linked("processes.c", runtime=downloads.runtime("1.14.0")), "qgemm", "fixed")
    finding = only_fault(done, kind="leak", resource="heap", during="Run", bytes=8192 * REQUESTS)
    assert finding["per_iteration"] == {"count": 1, "bytes": 8192}
    assert finding["owner"].startswith("libonnxruntime")
    assert_clean(watch(linked("processes.c", runtime=downloads.runtime("1.15.1")), "qgemm", "fixed"))


@pytest.mark.downloads
def test_qgemm_is_found_behind_the_arena_too():
    program = linked("processes.c", runtime=downloads.runtime("1.14.0"))
    done = watch(program, "qgemm", "fixed", options=["--fail-on", "growth"], env={"KEEP_ARENA": 1})
    assert (only_fault(done, during="Run")["fails"], done.returncode) == (True, 1)


@pytest.mark.parametrize("stop", ["end of input", "Ctrl-C"])
def test_interval_shows_what_grows_while_a_server_runs(program, stop):
    source, line = marked("processes.c", "child")
    command = ["watch", "--interval", "0.3", "--json", "report.json", "--", program, "server", "faulty"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        model_folder() as folder,
        subprocess.Popen(
            ["timeout", "120", sys.executable, "-m", "ortprobe", *command], cwd=folder, **pipes
        ) as run,
    ):
        # The server cannot end before it is told to, so this is an interim report.
        assert any(f"{source}:{line}" in text for text in run.stderr)
        if stop == "Ctrl-C":
            run.send_signal(signal.SIGINT)
            run.stderr.read()
        run.communicate()
        (result,) = json.loads((folder / "report.json").read_text())["results"]
    (finding,) = faults(result)
    assert (finding["resource"], place(finding["stack"])) == ("OrtRunOptions", (source, line))
    assert (finding["kind"], finding["evidence"], run.returncode) == ("leak", "lost", 1)
    assert result["timeline"][-1]["handles"] > result["timeline"][0]["handles"]
