"""Pastes lines of advice into the bare programs of fixtures/advice, which measure their own memory."""

import functools
import hashlib
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from onnx import helper, numpy_helper

from ortprobe.api.search import find_library
from support import build, cache, clients, downloads, managed, models

PROGRAMS = {
    "python": "program.py",
    "c": "program.c",
    "c++": "program.cc",
    "javascript": "program.js",
    "java": "Program.java",
    "c#": "Program.cs",
}


def marks(language):
    """C++ needs ORT's headers and JavaScript its package. C goes with them to keep the quick tier short."""
    return [] if language == "python" else [pytest.mark.downloads]


def command(language, cause, lines=()):
    """The command and the environment of the program for `cause`, with `lines` pasted in."""
    source = _pasted(language, [line for line in lines if line.place != "shell"])
    model = _cached(_MODELS[cause](), "model.onnx")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    environment["OPENBLAS_NUM_THREADS"] = "1"
    if language == "python":
        return [sys.executable, source, cause, model], environment
    if language == "javascript":
        return ["node", "--expose-gc", source, cause, model], environment | clients.node_modules()
    if language in ("java", "c#"):
        build_managed = managed.java if language == "java" else managed.csharp
        return [*build_managed(source), cause, model], environment
    flags = [f"-I{downloads.headers()}"] if language == "c++" else []
    return [build.compile_program(source, flags=flags), cause, model, find_library()], environment


@functools.cache
def growth(language, cause, lines=()):
    """The bytes by which the program for `cause` grows after its first session, with `lines` pasted in."""
    words, environment = command(language, cause, lines)
    script = "\n".join([*(line.code for line in lines if line.place == "shell"), 'exec "$@"'])
    done = subprocess.run(
        ["sh", "-ec", script, "sh", *words], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return printed_growth(done.stdout)


def printed_growth(output):
    start, end = map(int, output.split())
    return end - start


def _pasted(language, lines):
    """The lines of a place replace the line that ends in its mark."""
    name = PROGRAMS[language]
    text = (build.FIXTURES / "advice" / name).read_text()
    for place in {line.place for line in lines}:
        (mark,) = re.finditer(rf"^( *).*(#|//) @{place}\n", text, re.MULTILINE)
        text = text.replace(
            mark[0], "".join(f"{mark[1]}{line.code}\n" for line in lines if line.place == place)
        )
    return _cached(text.encode(), name)


def _cached(data, name):
    key = f"pasted/{hashlib.sha256(data).hexdigest()[:20]}"
    return cache.entry(key, lambda folder: (folder / name).write_bytes(data)) / name


def _model(nodes, y, weights=None):
    arrays = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    return models.serialize(nodes, [models.tensor("x", ["rows", 64])], [models.tensor("y", y)], arrays)


def attention():
    """Needs 8 bytes times the square of the rows while it runs, and has a small output."""
    nodes = [
        helper.make_node("Gemm", ["x", "x"], ["scores"], transB=1),
        helper.make_node("Softmax", ["scores"], ["shares"], axis=1),
        helper.make_node("MatMul", ["shares", "x"], ["mixed"]),
        helper.make_node("ReduceMean", ["mixed"], ["y"], axes=[0]),
    ]
    return _model(nodes, [1, 64])


def _branches():
    """500 tiny tensors are alive at once, so each memory pattern has 500 entries."""
    weights = {f"w{i}": np.full(1, i + 1, "f") for i in range(500)}
    nodes = [helper.make_node("ReduceMax", ["x"], ["top"])]
    nodes += [helper.make_node("Add", ["top", name], [f"{name}+"]) for name in weights]
    nodes += [helper.make_node("Concat", [f"{name}+" for name in weights], ["y"], axis=1)]
    return _model(nodes, [1, 500], weights)


def _layers():
    """2 MB of weights, in blocks that are too small for malloc to map by default."""
    random = np.random.default_rng(0)
    weights = {f"w{i}": random.random((384, 64) if i % 2 else (64, 384), "f") for i in range(22)}
    names = ["x", *(f"h{i}" for i in range(21)), "y"]
    nodes = [helper.make_node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(22)]
    return _model(nodes, ["rows", 64], weights)


_MODELS = {
    "larger-input": attention,
    "concurrent-runs": attention,
    "new-shapes": _branches,
    "freed-not-returned": _layers,
    "outputs-kept": lambda: models.relu(["rows", 64]),
    "sessions-kept": _layers,
}
