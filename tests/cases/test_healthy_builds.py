"""`ortprobe check` raises no alarm where nothing is wrong."""

import pytest
from cases import expect
from cases.workspace import api_version, builds
from support import downloads

pytestmark = pytest.mark.slow

# Each default probe, and the API version from which it runs.
DEFAULT_PROBES = {
    "environment": 10,
    "session-options": 10,
    "session": 10,
    "session-from-memory": 10,
    "session-and-run": 10,
    "failed-creation": 10,
    "inference": 10,
    "inference-no-arena": 10,
    "failing-run": 10,
    "io-binding": 10,
    "run-async": 16,
    "concurrent-runs": 10,
    "external-weights": 10,
    "overlapping-sessions": 10,
    "metadata": 10,
    "values": 10,
    "custom-op-domain": 10,
    "kernel-allocator": 15,
    "custom-op-callbacks": 10,
}


@pytest.mark.parametrize("version", builds(*downloads.RUNTIMES))
def test_the_default_check_is_clean(workspace, version):
    done = workspace.ortprobe("check", version=version)
    assert {result["name"] for result in done.results} == set(DEFAULT_PROBES)
    for name, since in DEFAULT_PROBES.items():
        (expect.clean if api_version(version) >= since else expect.skipped)(done.result(name))
    assert (done.returncode, done.report["verdict"]) == (0, "clean")


def test_a_correct_custom_op_library_is_clean(workspace):
    done = workspace.ortprobe("check", "Allocator.fixed.onnx", "--custom-ops", "libops.so")
    for result in done.results:
        expect.clean(result)
    assert done.returncode == 0


@pytest.mark.downloads
def test_minilm_is_clean(workspace):
    done = workspace.ortprobe("check", downloads.minilm(), version="1.32.0")
    for result in done.results:
        expect.clean(result)
    assert done.returncode == 0
