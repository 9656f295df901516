"""Builds the programs in fixtures/watch, runs them under `ortprobe watch`, and reads the outcome."""

import functools
import hashlib
import importlib.util
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from elftools.elf.elffile import ELFFile

from support import build, cache, models
from support.cli import run_ortprobe

FIXTURES = build.FIXTURES / "watch"


def installed_runtime():
    """The library in the installed onnxruntime package, found without importing it."""
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    (library,) = (package / "capi").glob("libonnxruntime.so*")
    return library


@functools.cache
def link_flags(runtime):
    """Flags that link `runtime`. Published builds come without a file under their soname."""
    with open(runtime, "rb") as file:
        (tag,) = ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_SONAME")
    key = f"sonames/{hashlib.sha256(bytes(runtime)).hexdigest()[:20]}"
    folder = cache.entry(key, lambda folder: (folder / tag.soname).symlink_to(runtime))
    return (runtime, f"-Wl,-rpath,{folder}")


def linked(source, *flags, runtime=None):
    """A program from fixtures/watch that is linked against ORT."""
    return build.compile_program(
        f"watch/{source}", flags=[*flags, *link_flags(runtime or installed_runtime())]
    )


@functools.cache
def _models():
    return {
        "matmul.onnx": models.matmul(),
        "batched.onnx": models.matmul("rows"),
        "custom.onnx": models.custom_op(shape=(1, 64)),
        "qgemm.onnx": models.qgemm(),
    }


@contextmanager
def model_folder():
    """A temporary working folder with the models that the programs open by name."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for model, data in _models().items():
            models.save(data, folder / model)
        models.external_data(folder)
        yield folder


def watch(*command, options=(), env=None):
    """`env` is added to the environment. Its PYTHONPATH is for the command alone, and not for ortprobe."""
    env = dict(env or {})
    if "PYTHONPATH" in env:
        command = ("env", f"PYTHONPATH={env.pop('PYTHONPATH')}", *command)
    with model_folder() as folder:
        return run_ortprobe("watch", *options, "--", *command, env=env, cwd=folder)


def run_bare(*command, env=None):
    """The standard output of `command` without ortprobe."""
    with model_folder() as folder:
        merged = os.environ | {name: str(value) for name, value in (env or {}).items()}
        done = subprocess.run(list(map(str, command)), env=merged, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def faults(source):
    """The findings of a run or of one result, apart from one-time memory, which never fails."""
    findings = source["findings"] if isinstance(source, dict) else source.findings
    assert not any(finding["fails"] for finding in findings if finding["kind"] == "retained")
    return [finding for finding in findings if finding["kind"] != "retained"]


def only_fault(done, **expected):
    """The run's one finding, which must have the `expected` fields."""
    found = faults(done)
    assert len(found) == 1, f"{[(f['kind'], f['resource'], f['count']) for f in found]}\n{done.output}"
    assert {field: found[0][field] for field in expected} == expected, done.output
    return found[0]


def assert_clean(done):
    assert (faults(done), done.report["verdict"], done.returncode) == ([], "clean", 0), done.output


def place(stack):
    """The file name and line of a stack's first frame."""
    return Path(stack[0]["file"] or "").name, stack[0]["line"]


def marked(source, marker):
    """The `place` of the line that has `[marker]` in a comment. `source` is relative to fixtures/watch."""
    return Path(source).name, build.line_of(FIXTURES / source, f"[{marker}]")


def explanation(result):
    """All that a result says in words."""
    return "\n".join([result["error"] or "", *result["notes"]])
