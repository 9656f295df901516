"""Every large cause is listed, with its size, its line and a true remedy, however the program ends."""

import functools
import sys
from pathlib import Path

import pytest
from support import build, memory_models
from support.cli import run_ortprobe
from support.watching import marked

PROGRAM = build.FIXTURES / "memory" / "account.py"
MB = 10**6
SCORES, MEDIUM = 32 * 700 * 700 * 4, 20 * 768 * 768 * 4
# The user's line lies further out than the frames that a stack has in a row.
LIBRARY = """
import onnxruntime

class Embedder:
    def __init__(self, path):
        self.session, self.cache = onnxruntime.InferenceSession(path), []

    def embed(self, x, depth=20):
        if depth:
            return self.embed(x, depth - 1)
        self.cache.append(b"x" * 400_000)
        return self.session.run(None, {"x": x})
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("account")
    files = {
        **{f"{name}.onnx": getattr(memory_models, name)() for name in ("negate", "attention", "spread")},
        **dict.fromkeys(("a/model.onnx", "b/model.onnx"), memory_models.attention()),
        "layers.onnx": memory_models.layers(64, 127),
        "layers_large.onnx": memory_models.layers(400, 127),
        "medium.onnx": memory_models.layers(20, 768),
        "folding.onnx": memory_models.folding(16, 1250),
        "vendored/embedder/__init__.py": LIBRARY.encode(),
        "vendored/embedder-1.0.dist-info/METADATA": b"",
    }
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    memory_models.save_mapped(files["medium.onnx"], folder / "mapped.onnx")

    @functools.cache
    def watched(case, ending="SIGTERM"):
        done = run_ortprobe("watch", "--", sys.executable, PROGRAM, case, ending, cwd=folder)
        memory = done.results[0]["memory"]
        sizes = [cause["bytes"] for cause in memory["causes"]]
        assert sizes == sorted(sizes, reverse=True) and sum(sizes) <= memory["peak"]["rss"]
        assert (
            sum(each["bytes"] for each in memory["causes"] if each["when"] != "peak") <= memory["end"]["rss"]
        )
        first = next((cause for cause in memory["causes"] if cause["when"] != "load"), {})
        assert (memory["cause"], memory["advice"]) == (first.get("cause"), first.get("advice", []))
        return done, memory

    return watched


def largest(memory, name):
    return next((cause for cause in memory["causes"] if cause["cause"] == name), None)


def has_line(cause, marker):
    lines = [(Path(frame["file"] or "").name, frame["line"]) for frame in cause["stack"]]
    return marked("../memory/account.py", marker) in lines


# For each case its causes, with `when`, the size, the marker of the line and the settings.
EXPECTED = {
    "mixed": {
        "application": ("growth", 90 * MB, "arrays", []),
        "larger-input": ("growth", SCORES, "large", ["shrinkage"]),
        "outputs-kept": ("growth", 60 * 2**20, "outputs", []),
    },
    "cache-until-exit": {"application": ("growth", 100 * MB, "cache", [])},
    "small-objects": {"application": ("growth", 300_000 * (208 + 8), "strings", [])},
    "sessions-until-exit": {"sessions-kept": ("growth", 20 * 4.5 * MB, "sessions", [])},
    # Both depend on the machine: on how the threads overlap, and on its C library.
    "session-per-request": {"session-per-request": (None, None, "request", [])},
    "thread-pools": {"threads": ("growth", None, "pools", ["one-thread"])},
    "folding": {"folded-constants": ("load", 16 * 1250 * 1250 * 4, "folding", ["no-folding"])},
    "prepacking": {"prepacking": ("load", MEDIUM, "prepacking", ["no-prepacking"])},
    "model-bytes": {
        "model-bytes": ("load", MEDIUM, "bytes", ["no-model-bytes"]),
        "weights": ("load", MEDIUM, "bytes", []),
    },
    "one-node": {"large-tensor": ("growth", 4000 * 6400 * 4, "node", [])},
    "larger-input": {"larger-input": ("growth", SCORES, "larger", ["shrinkage"])},
    "already-shrinking": {"larger-input": ("peak", SCORES, "larger", [])},
    "large-first-run": {"larger-input": ("growth", 400_000 * 64 * 4, "first", ["no-arena"])},
    "shared-memory": {"shared-memory": ("growth", 90 * MB, "shared", [])},
    "outputs-copied": {
        "outputs-kept": ("growth", 60 * 2**20, "copied", []),
        "application": ("growth", 60 * MB, "beside", []),
    },
    "outputs-dropped": {"outputs-kept": ("growth", 100 * 2**20, "dropped", [])},
}
# What else may be listed. The input of the large first run is the program's own.
BESIDE = {
    "thread-pools": {"sessions-kept", "application"},
    "session-per-request": {"freed-not-returned", "application", "unknown", "ort-heap"},
    "large-first-run": {"application"},
    "prepacking": {"weights"},
}


@pytest.mark.parametrize("ending", ["SIGTERM", pytest.param("exit", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case != "mixed")) for case in EXPECTED]
)
def test_each_cause_has_its_size_its_line_and_its_settings(watched, case, ending):
    done, memory = watched(case, ending)
    for name, (when, size, marker, settings) in EXPECTED[case].items():
        cause = largest(memory, name)
        assert cause and when in (None, cause["when"]) and cause["settings"] == settings, done.output
        assert has_line(cause, marker) and cause["explanation"][0] in done.stderr
        assert size is None or cause["bytes"] == pytest.approx(size, rel=0.2), done.output
    others = [
        each for each in memory["causes"] if each["cause"] not in {*EXPECTED[case], *BESIDE.get(case, ())}
    ]
    assert [each for each in others if (each["cause"], each["when"]) != ("freed-not-returned", "load")] == []


def test_the_causes_cover_the_growth_and_each_is_said_once(watched):
    done, memory = watched("mixed", "SIGTERM")
    grown = memory["end"]["rss"] - memory["start"]["rss"]
    assert 0.85 * grown <= sum(cause["bytes"] for cause in memory["causes"]) <= 1.05 * grown
    assert [done.stderr.count(cause["explanation"][0]) for cause in memory["causes"]] == [1, 1, 1]
    assert done.stderr.count("memory grew") == 1
    peaks = sorted(session["arena_peak"] for session in memory["sessions"])
    assert peaks == [pytest.approx(size, rel=0.05) for size in (60 * 2**20, SCORES)]
    assert "through numpy" in largest(memory, "application")["explanation"][0]
    assert {session["model"]: session["count"] for session in memory["sessions"]} == {
        "attention.onnx": 1,
        "negate.onnx": 1,
    }


@pytest.mark.slow
def test_the_node_of_a_large_tensor(watched):
    assert watched("one-node", "SIGTERM")[1]["causes"][0]["node"] == {"name": "spread", "op_type": "Tile"}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["already-shrinking", "large-first-run", "one-node"])
def test_shrinkage_is_not_advised_where_it_would_do_nothing(watched, case):
    _, memory = watched(case, "SIGTERM")
    advice = [text for cause in memory["causes"] for text in cause["advice"]]
    assert advice and not any("shrinkage" in text for text in advice)


@pytest.mark.slow
def test_the_users_line_is_shown_beside_the_librarys_and_namesakes_by_their_paths(watched):
    _, memory = watched("in-a-library")
    line = "account.py:{1}, through embedder (__init__.py:".format(*marked("../memory/account.py", "embed"))
    assert line in largest(memory, "larger-input")["explanation"][0]
    assert "the arena of a/model.onnx" in largest(memory, "larger-input")["explanation"][0]
    caches = [each for each in memory["causes"] if each["cause"] == "application"]
    assert [each["bytes"] for each in caches] == [pytest.approx(20 * MB, rel=0.2)] * 2
    assert any(line in each["explanation"][0] for each in caches)


@pytest.mark.slow
def test_releasing_the_one_session_is_no_growth(watched):
    done, memory = watched("released", "exit")
    assert memory["cause"] is None and done.stderr.splitlines()[-1].startswith("clean"), done.output
