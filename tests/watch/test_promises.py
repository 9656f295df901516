"""Applying exactly a cause's `settings` gives back at least half of what its advice promises."""

import re
import sys

import pytest
from support import build, memory_models, pasting
from support.cli import run_ortprobe

pytestmark = pytest.mark.slow

PROGRAM = build.FIXTURES / "memory" / "account.py"
PROMISE = re.compile(r"to lower (.+?) by about ([\d.]+) MB, try `ortprobe watch --apply ([\w,-]+)`")
# The program's own view, so that no figure rests on the account that made the promise.
MEASURED = """
import runpy, sys
sys.argv = sys.argv[1:]
kept = runpy.run_path(sys.argv[0])
print(open("/proc/self/status").read())
"""
FIELDS = {"idle memory": "VmRSS", "the peak": "VmHWM", "private memory": "RssAnon"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("promises")
    for name in ("negate", "attention"):
        (folder / f"{name}.onnx").write_bytes(getattr(memory_models, name)())
    (folder / "wide.onnx").write_bytes(memory_models.wide())
    (folder / "medium.onnx").write_bytes(medium := memory_models.layers(20, 768))
    (folder / "folding.onnx").write_bytes(memory_models.folding(16, 1250))
    memory_models.save_mapped(medium, folder / "mapped.onnx")
    return folder


def watched(folder, case, settings):
    if case in ("concurrent-runs", "new-shapes", "freed-not-returned"):
        arguments = pasting.command("python", case)[0][1:]
    else:
        arguments = (PROGRAM, case, "exit")
    flags = ["--apply", ",".join(settings)] if settings else []
    done = run_ortprobe("watch", *flags, "--", sys.executable, "-c", MEASURED, *arguments, cwd=folder)
    status = {
        name: int(kilobytes) * 1024 for name, kilobytes in re.findall(r"(\w+):\s+(\d+) kB", done.stdout)
    }
    return done.results[0]["memory"]["causes"], status


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("larger-input", "larger-input"),
        ("large-first-run", "larger-input"),
        ("second-run", "large-tensor"),
        ("patterns", "larger-input"),
        ("concurrent-runs", "concurrent-runs"),
        ("new-shapes", "new-shapes"),
        ("freed-not-returned", "freed-not-returned"),
        ("fragments", "freed-not-returned"),
        ("thread-pools", "threads"),
        ("folding", "folded-constants"),
        ("prepacking", "prepacking"),
        ("model-bytes", "model-bytes"),
    ],
)
def test_a_promise_is_kept(folder, case, name):
    causes, before = watched(folder, case, ())
    cause = next(each for each in causes if each["cause"] == name)
    promises = PROMISE.findall("\n".join(cause["advice"]))
    assert promises and {each for *_, names in promises for each in names.split(",")} == set(
        cause["settings"]
    )
    _, after = watched(folder, case, cause["settings"])
    for lowered, megabytes, _ in promises:
        assert before[FIELDS[lowered]] - after[FIELDS[lowered]] >= float(megabytes) * 1e6 / 2, cause
