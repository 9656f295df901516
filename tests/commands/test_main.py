"""The command as a whole."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import models
from support.cli import run_ortprobe, run_python
from support.processes import write_script

from ortprobe.probes import catalogue

DOCS = Path(__file__).resolve().parents[2] / "docs"


def test_version():
    done = run_ortprobe("--version")
    assert (done.returncode, done.stdout) == (0, f"ortprobe {importlib.metadata.version('ortprobe')}\n")


@pytest.mark.parametrize("command", ["check", "run", "watch", "report"])
def test_the_reference_has_every_flag(command):
    done = run_ortprobe(command, "--help")
    assert done.returncode == 0 and f"ortprobe {command}" in done.stdout
    flags = set(re.findall(r"^  (?:-\w, )?(--[a-z-]+)", done.stdout, re.MULTILINE)) - {"--help"}
    assert "--json" in flags
    assert flags - set(re.findall(r"--[a-z-]+", (DOCS / "cli.md").read_text())) == set()


@pytest.mark.slow
def test_the_script_in_the_help_is_clean(tmp_path):
    source = run_ortprobe("run", "--help").stdout.partition("a probe script:")[2].partition("examples:")[0]
    write_script(tmp_path / "probes.py", source)
    models.save(models.relu(), tmp_path / "model.onnx")
    done = run_ortprobe("run", "probes.py", "--model", "model.onnx", cwd=tmp_path)
    assert (done.returncode, len(done.results)) == (0, 2), done.output


def test_list_names_every_probe_and_needs_no_runtime():
    done = run_ortprobe("check", "--list", env={"ORTPROBE_LIB": "/nonexistent"})
    assert done.returncode == 0
    assert [line.split()[0] for line in done.stdout.splitlines()] == [probe.name for probe in catalogue()]


def test_the_default_check_is_clean_and_reports_on_standard_output():
    done = run_ortprobe("check")
    assert (done.returncode, done.stderr) == (0, ""), done.output
    assert all(result["name"] in done.stdout for result in done.results)


@pytest.mark.slow
def test_models_may_stand_on_both_sides_of_a_flag(tmp_path):
    for name in ("a.onnx", "b.onnx"):
        models.save(models.relu(), tmp_path / name)
    done = run_ortprobe("check", "a.onnx", "--only", "inference", "b.onnx", "./a.onnx", cwd=tmp_path)
    assert done.returncode == 0, done.output
    assert [re.findall(r"\w\.onnx", result["name"]) for result in done.results] == [["a.onnx"], ["b.onnx"]]


@pytest.mark.slow
def test_probes_run_with_telemetry_off(tmp_path):
    script = write_script(
        tmp_path / "probes.py",
        """
        import os

        def probe_telemetry(ort):
            print(os.environ["ORT_DISABLE_TELEMETRY"])
            yield lambda: ort.api.ReleaseSessionOptions(ort.api.CreateSessionOptions())
        """,
    )
    done = run_ortprobe("run", script, env={"ORT_DISABLE_TELEMETRY": None})
    assert "output:\n1" in done.results[0]["notes"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["check", "--only", "environment"], ["watch", "sh", "-c", "test -e /proc/self/fd/1"]]
)
def test_closed_standard_streams(tmp_path, arguments):
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "ortprobe", arguments[0], "--json", report, *arguments[1:]]
    done = subprocess.run(command, preexec_fn=lambda: os.closerange(0, 3))
    (result,) = json.loads(report.read_text())["results"]
    assert (done.returncode, result["exit_code"]) == ((0, 0) if arguments[0] == "check" else (3, 1))


def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ortprobe", "check", "--list"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.parametrize(
    ("pretence", "named"),
    [("sys.platform = 'darwin'", "darwin"), ("os.confstr = lambda name: None", "another C library")],
)
def test_another_platform_gets_one_sentence(pretence, named):
    code = (
        f"import os, sys; from ortprobe.commands import main; {pretence}; "
        "sys.stderr = sys.stdout; print(main())"
    )
    sentence, status = run_python(code, "check").splitlines()
    assert status == "2" and sentence.startswith("error: ortprobe runs only on Linux") and named in sentence
