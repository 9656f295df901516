"""A fault in the tracer is ortprobe's own. One that merely passes through the tracer is not."""

import signal

import pytest
from support.cli import run_ortprobe
from support.processes import write_script
from support.watching import assert_clean, linked, marked, only_fault, place, watch

pytestmark = pytest.mark.slow

OWN = "ortprobe's own tracer crashed with SIGSEGV at libortprobe.so+0x"
# Python's fault handler comes first, and raises the signal again.
CRASH = """
    import ctypes, faulthandler

    def probe_crash(ort):
        faulthandler.enable()
        ctypes.CDLL(None).ortprobe_text(ctypes.c_void_p(8))
"""


def assert_ortprobes_own(done):
    (result,) = done.results
    assert result["error"].startswith(OWN), done.output
    assert (result["findings"], result["signal"], done.returncode) == ([], signal.SIGSEGV, 3)


@pytest.mark.parametrize("scenario", ["tables", "below-the-tracer"])
def test_in_a_watched_program(scenario):
    assert_ortprobes_own(watch(linked("own_crash.c"), scenario, "faulty"))
    assert_clean(watch(linked("own_crash.c"), scenario, "fixed"))


def test_in_a_probe(tmp_path):
    assert_ortprobes_own(run_ortprobe("run", write_script(tmp_path / "script.py", CRASH)))


def test_while_a_script_is_imported(tmp_path):
    done = run_ortprobe("run", write_script(tmp_path / "script.py", CRASH + "\n    probe_crash(None)"))
    assert (done.returncode, OWN in done.stderr) == (3, True), done.output


@pytest.mark.parametrize(("scenario", "during"), [("bad-inputs", "Run"), ("bad-free", None)])
def test_a_bad_pointer_from_the_program_is_the_programs_crash(scenario, during):
    finding = only_fault(watch(linked("own_crash.c"), scenario, "faulty"), kind="crash", during=during)
    assert marked("own_crash.c", scenario) in [place([frame]) for frame in finding["stack"]]
