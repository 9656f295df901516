"""A build that needs its own prefix's libstdc++ loads with no LD_PRELOAD, though numpy wants the system's."""

import subprocess
import sys

import pytest
from support import clients, models
from support.cli import run_ortprobe, run_python
from support.processes import write_script
from support.watching import installed_runtime

pytestmark = pytest.mark.downloads

LEAK = """
    def probe_leaky(ort):
        ort.api.CreateRunOptions()

    def probe_fixed(ort):
        ort.api.ReleaseRunOptions(ort.api.CreateRunOptions())
"""


@pytest.fixture(scope="module")
def prefix():
    return clients.merged(["conda-onnxruntime-1.24.2", "conda-libstdcxx", "conda-libgcc"])


def test_beside_another_build(prefix, tmp_path):
    script = write_script(tmp_path / "script.py", LEAK)
    done = run_ortprobe("run", script, "--lib", installed_runtime(), "--lib", prefix)
    assert [result["verdict"] for result in done.results] == ["failed", "clean"] * 2, done.output
    assert "1.24.2" in done.stdout


def test_check_with_the_variable(prefix):
    done = run_ortprobe("check", "--only", "session-and-run", env={"ORTPROBE_LIB": prefix})
    assert (done.returncode, "1.24.2" in done.stdout) == (0, True), done.output


def test_tune(prefix, tmp_path):
    models.save(models.matmul(), tmp_path / "model.onnx")
    done = run_ortprobe("tune", tmp_path / "model.onnx", "--lib", prefix)
    assert (done.returncode, "1.24.2" in done.stdout) == (0, True), done.output


def test_load(prefix):
    code = "import sys, ortprobe; print(ortprobe.load(sys.argv[1]).version)"
    assert run_python(code, prefix) == "1.24.2\n"


def test_pytest_with_tests_that_import_numpy(prefix, tmp_path):
    test = "import numpy\ndef test_it(ort): assert ort.version == '1.24.2'"
    command = [sys.executable, "-m", "pytest", write_script(tmp_path / "test_it.py", test)]
    done = subprocess.run([*command, f"--ort-lib={prefix}"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_copy_that_is_no_newer_than_the_systems_is_left_alone(prefix, tmp_path):
    """Other libraries in the process may need the system's."""
    code = """if True:
        import pathlib, sys
        from ortprobe.api.search import preload_libstdcxx
        preload_libstdcxx([sys.argv[1]])
        print("libstdc++" in pathlib.Path("/proc/self/maps").read_text())
    """
    assert run_python(code, prefix, env={"LD_LIBRARY_PATH": prefix / "lib"}) == "False\n"
