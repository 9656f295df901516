"""The findings of the sweep's calls are real: a plain C program shows each, and its fixed twin does not."""

import signal
import subprocess

import pytest
from support import build, downloads, models

pytestmark = pytest.mark.downloads


def confirm(version, scenario, twin, folder):
    models.save(models.matmul(rows=128, size=128), folder / "matmul.onnx")
    command = [build.compile_program("sweep/confirm.c"), downloads.runtime(version), scenario, twin]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("version", ["1.20.1", "1.27.0", "1.32.0"])
@pytest.mark.parametrize(("scenario", "least"), [("op-attr", 200), ("after-profiling", 8)])
def test_the_heap_grows(version, scenario, least, tmp_path):
    assert float(confirm(version, scenario, "faulty", tmp_path).stdout) >= least
    assert float(confirm(version, scenario, "fixed", tmp_path).stdout) < least / 2


@pytest.mark.parametrize("version", ["1.27.0", "1.32.0"])
def test_an_unknown_selection_policy_crashes(version, tmp_path):
    assert confirm(version, "selection-policy", "faulty", tmp_path).returncode == -signal.SIGSEGV
    assert confirm(version, "selection-policy", "fixed", tmp_path).returncode == 0
