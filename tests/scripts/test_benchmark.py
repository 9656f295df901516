"""The benchmark runs and fills its tables. No test here judges a time."""

import re
import subprocess
import sys

import pytest
from support import build

pytestmark = pytest.mark.slow


def benchmark(*arguments):
    command = [sys.executable, "-m", "scripts.benchmark", "--quick", *arguments]
    return subprocess.run(command, cwd=build.ROOT, capture_output=True, text=True)


def rows(*arguments):
    """The cells of each table row, by the row's label."""
    done = benchmark(*arguments)
    assert done.returncode == 0, done.stderr
    lines = [line[2:-2].split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    return {label: cells for label, *cells in lines}


def test_overhead_detection_and_scale_of_ortprobe():
    sections = ["--sections", "overhead", "detection", "scale"]
    found = rows(*sections, "--tools", "ortprobe", "--workloads", "tensor", "--faults", "status", "overflow")
    assert re.fullmatch(r"[\d.]+ \([\d.]+ to [\d.]+\)", *found["ortprobe"])
    assert found["no fault (records to ignore)"] == ["0"]
    assert found["status of a failed call"] == ["1"]
    assert found["kernel: write past a block"] == ["missed"]
    assert "1,000,000" in found


def test_peak_memory_and_the_slowest_request():
    found = rows("--sections", "memory", "stall", "--tools", "ortprobe")
    bare, _, watched, _ = (int(cell.removesuffix(" MB")) for cell in found["100,000 blocks of its own"])
    assert 0 < bare < watched
    assert len(found["`watch --interval 1`"]) == 2


def test_an_unknown_fault_is_refused():
    done = benchmark("--sections", "detection", "--faults", "typo")
    assert done.returncode != 0
    assert "no fault named typo" in done.stderr


@pytest.mark.downloads
def test_figures_for_python_users():
    found = rows("--sections", "calls", "pytest", "verdict")
    assert {"`ort.api`", "uses one handle", "`ortprobe check` on MiniLM"} <= found.keys()


@pytest.mark.downloads
def test_a_real_models_memory_is_predicted():
    found = rows("--sections", "profile")
    assert 0.9 <= float(found["Silero VAD"][4]) <= 1.2
    assert {"MiniLM at 32 by 512", "a chain of 100 nodes"} <= found.keys()


@pytest.mark.downloads
def test_a_peer_on_the_model_workloads_and_on_faults():
    sections = ["--sections", "overhead", "detection"]
    found = rows(
        *sections, "--tools", "lsan", "--workloads", "session", "inference", "--faults", "byte", "pile"
    )
    assert len(found["LeakSanitizer, default"]) == 2
    assert found["kernel: 1 byte of heap"] == ["1"]
    assert found["tensors that pile up until just before exit"] == ["missed"]


@pytest.mark.downloads
def test_inspecting():
    found = rows("--sections", "inspect")
    assert found["sessions of 4 MB"][-1].endswith(" MB") and found["C"][-1] == "0%"
