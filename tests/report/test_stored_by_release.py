"""What users stored with ortprobe 0.2 opens whole, and still excuses the same programs.

The reports and suppressions in release-0.2/ were written by that release, with folders renamed.
"""

import json
import sys
from pathlib import Path

import pytest
from support import build, models
from support.cli import run_ortprobe
from support.watching import installed_runtime, link_flags

from ortprobe import Report
from ortprobe.contract import read_pairs

STORED = Path(__file__).with_name("release-0.2")
RUNS = ["check", "server", "service"]


def command(run, folder, *flags):
    """The arguments of the run that was stored as `run`."""
    gadgets = build.compile_library(STORED / "gadgets.c")
    flags = ["--pairs", STORED / "pairs.toml", *flags]
    if run == "check":
        operators = build.compile_library(STORED / "ops.c", flags=[gadgets])
        return ["check", "--custom-ops", operators, "--only", "custom-ops", "--iterations", "8", *flags]
    if run == "server":
        program = [
            build.compile_program(STORED / "server.c", flags=[gadgets, *link_flags(installed_runtime())])
        ]
    else:
        models.save(models.matmul("rows"), folder / "model.onnx")
        program = [sys.executable, STORED / "service.py"]
    return ["watch", "--fail-on", "growth", *flags, "--", *program]


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))
    else:
        yield path, value


@pytest.mark.parametrize("run", RUNS)
def test_every_stored_value_is_written_again(run):
    stored = json.loads((STORED / f"{run}.json").read_text())
    written = dict(leaves(Report.load(STORED / f"{run}.json").to_dict()))
    assert [(path, value) for path, value in leaves(stored) if written.get(path, "missing") != value] == []


def test_a_stored_answer_about_memory_is_shown_in_every_format(tmp_path):
    files = {name: tmp_path / f"report.{name}" for name in ("html", "markdown", "sarif", "junit")}
    flags = [word for name, path in files.items() for word in (f"--{name}", path)]
    done = run_ortprobe("report", STORED / "service.json", *flags)
    assert done.returncode == 1
    for text in (done.stdout, *(path.read_text() for path in files.values())):
        assert "service.py" in text


def test_stored_pairs_read_the_same():
    *gadgets, device, engine = read_pairs(STORED / "pairs.toml")
    assert [pair.create for pair in gadgets] == ["gadget_alloc", "gadget_alloc_zeroed"]
    assert (device.device, device.in_context, engine.destroy) == (True, True, ())


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(("flag", "suffix"), [("--baseline", "json"), ("--suppress", "toml")])
def test_a_stored_file_still_excuses_its_program(run, flag, suffix, tmp_path):
    # A baseline is for one program's name, and the interpreter may be called `python3` here.
    stored = tmp_path / f"{run}.{suffix}"
    stored.write_text((STORED / stored.name).read_text().replace("/opt/venv/bin/python", sys.executable))
    done = run_ortprobe(*command(run, tmp_path, flag, stored), cwd=tmp_path, input="")
    # That release missed the server's reloads, so nothing stored covers them.
    missed = ["OrtSessionOptions"] if run == "server" else []
    assert [finding["resource"] for finding in done.failing] == missed, done.output
    assert done.returncode == len(missed)
    assert any(finding["suppressed"] or finding["baseline"] == "known" for finding in done.findings)
    assert "unused suppression" not in done.output
