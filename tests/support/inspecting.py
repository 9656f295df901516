"""Starts the programs in fixtures/state, and inspects them."""

import hashlib
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support import build, cache, models
from support.cli import run_ortprobe
from support.serving import serving
from support.watching import installed_runtime, link_flags

FIXTURES = build.FIXTURES / "state"
DENSE_BYTES, LAYERS_BYTES, MATRIX_BYTES = 8 * 2048 * 2048 * 4, 64 * 127 * 127 * 4, 2048 * 2048 * 4


def _write_models(folder):
    node, random = helper.make_node, np.random.default_rng(0)

    def weights(name, width):
        return numpy_helper.from_array(random.random((width, width), np.float32) / width, name)

    def write(name, nodes, shape, initializers=()):
        model = models.serialize(nodes, [models.tensor("x", shape)], [models.tensor("y", None)], initializers)
        return models.save(model, folder / f"{name}.onnx")

    for name, count, width in (("layers", 64, 127), ("dense", 8, 2048)):
        steps = enumerate(pairwise(["x", *map(str, range(count - 1)), "y"]))
        nodes = [node("MatMul", [x, f"w{i}"], [y]) for i, (x, y) in steps]
        write(name, nodes, ["n", width], [weights(f"w{i}", width) for i in range(count)])
    write("negate", [node("Relu", ["x"], ["t"]), node("Neg", ["t"], ["y"])], ["n", 64])
    scores = [node("Transpose", ["x"], ["t"], perm=[0, 2, 1]), node("MatMul", ["x", "t"], ["s"])]
    mean = [node("Softmax", ["s"], ["p"], axis=2), node("MatMul", ["p", "x"], ["c"])]
    write("attention", [*scores, *mean, node("ReduceMean", ["c"], ["y"], axes=[1])], ["batch", "length", 8])
    # A memory pattern has an entry for each of these small results.
    sines = [node("Sin", [str(i)], [str(i + 1)]) for i in range(99)]
    joined = node("Concat", [str(i) for i in range(100)], ["y"], axis=0)
    write("chain", [node("ReduceMax", ["x"], ["0"], axes=[1]), *sines, joined], [1, "length"])
    path = write("mapped", [node("Add", ["x", "w"], ["y"])], [2048, 2048], [weights("w", 2048)])
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="mapped.bin")
    branches = {
        name: helper.make_graph(
            [node(op, ["x", "w"], [name])], name, [], [models.tensor(name, None)], [weights("w", 2048)]
        )
        for name, op in (("then_branch", "MatMul"), ("else_branch", "Add"))
    }
    choice = [node("ReduceMax", ["x"], ["most"], keepdims=0), node("Cast", ["most"], ["any"], to=9)]
    write("branch", [*choice, node("If", ["any"], ["y"], **branches)], ["n", 2048])


def model_folder():
    key = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    return cache.entry(f"generated/state-{key}", _write_models)


def native(case, scale=1, *, runtime=None, flags=()):
    program = build.compile_program(
        "state/grown.c", flags=[*flags, *link_flags(runtime or installed_runtime())]
    )
    return [program, model_folder(), case, scale]


def python(case, interpreter=sys.executable):
    return [interpreter, FIXTURES / "service.py", model_folder(), case]


def inspect(target, *flags, folder):
    """The command's outcome. It must have succeeded, with parts that add up, and must not say "clean"."""
    done = run_ortprobe("inspect", target, "--json", folder / "inspected.json", *flags)
    assert done.returncode == 0 and "clean" not in done.output + str(done.report), done.output
    for memory in (result["memory"] for result in done.results):
        parts, rss = memory["end"]["parts"], memory["end"]["rss"]
        assert sum(parts.values()) == rss and min(parts.values()) >= 0
        assert sum(cause["bytes"] for cause in memory["causes"] if not cause["on_device"]) <= rss
    return done


def inspected(command, **options):
    """The memory of a program that was never traced."""
    with serving(command, **options) as server:
        return inspect(server.pid, folder=server.folder).results[0]["memory"]


def beside_ledger(command, env=None):
    """A traced process's memory as `inspect` reads it, and its parts as the tracer has counted them."""
    command = ["env", *(f"{name}={value}" for name, value in (env or {}).items()), *command]
    with serving(command, watch=[]) as server:
        memory = inspect(server.pid, folder=server.folder).results[0]["memory"]
        return memory, server.snapshot().results[0]["memory"]["end"]["parts"]


def near(size, share=0.02):
    return pytest.approx(size, rel=share)


def sessions(memory):
    return {each["model"]: each for each in memory["sessions"]}


def causes(memory):
    """The largest of each kind."""
    return {each["cause"]: each for each in reversed(memory["causes"])}


def assert_grown(memory):
    """Three sessions, a large run, and 100 outputs that are kept."""
    found, scores = sessions(memory), 64 * 700 * 700 * 4
    assert {name: each["count"] for name, each in found.items()} == {
        "attention.onnx": 1,
        "negate.onnx": 1,
        "dense.onnx": 1,
    }
    assert found["dense.onnx"]["weights"] == causes(memory)["weights"]["bytes"] == near(DENSE_BYTES)
    assert (
        found["attention.onnx"]["arena_free"] == causes(memory)["larger-input"]["bytes"] == near(scores, 0.05)
    )
    assert found["attention.onnx"]["arena_peak"] >= scores
    kept = {"element_type": "float32", "shape": [4096, 64], "count": 100, "bytes": 100 * 2**20}
    assert [found[name]["tensors"] for name in sorted(found)] == [[], [], [kept]]
    assert (
        causes(memory)["outputs-kept"]["bytes"] == found["negate.onnx"]["arena_used"] == near(kept["bytes"])
    )


def assert_agree(read, counted):
    """Each part of a twentieth of RSS or more is within 10%. A snapshot adds to `files`, by its ledger."""
    rss = sum(counted.values())
    large = {name for name in read.keys() - {"files"} if max(read[name], counted[name]) >= rss / 20}
    assert {name: read[name] for name in large} == {name: near(counted[name], 0.1) for name in large}
    assert len(large) >= 2 and read["other"] == 0
