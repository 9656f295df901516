"""`ortprobe tune`, as a user runs it. No test depends on which setting is faster."""

import json
import os
import shlex
import signal
import sys

import numpy as np
import psutil
import pytest
from onnx import helper, numpy_helper
from support import downloads, models, pasting
from support.cli import run_ortprobe
from support.processes import Background, wait_until

from ortprobe.commands import main

pytestmark = pytest.mark.slow

BRIEFLY = ("--shapes", 3, "--rounds", 1, "--threads", 1, "--max-slowdown", "inf")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("MALLOC_")]:
        monkeypatch.delenv(name)
    models.save(pasting.attention(), tmp_path / "attention.onnx")
    pairs = numpy_helper.from_array(np.array([-1, 128]), "pairs")
    node = helper.make_node("Reshape", ["x", "pairs"], ["y"])
    even = models.serialize([node], [models.tensor("x", ["rows", 64])], [models.tensor("y", None)], [pairs])
    models.save(even, tmp_path / "even.onnx")
    models.save(models.matmul()[:5000], tmp_path / "cut.onnx")
    np.savez(tmp_path / "x.npz", x=np.ones((5, 64), "f"))
    return tmp_path


def test_it_recommends_a_setting_that_gives_memory_back():
    done = run_ortprobe("tune", "attention.onnx", "--dim", "rows=8..3500", "--json", "out.json", *BRIEFLY)
    assert (done.returncode, done.stderr, done.report["failed"]) == (0, "", {})
    settings = {each["name"]: each for each in done.report["settings"]}
    default, best = done.report["settings"][0], settings[done.report["recommended"]]
    scores = 3500 * 3500 * 4
    assert default["name"] == "default"
    for name, each in settings.items():
        assert each["peak_rss"] - each["loaded_rss"] > 0.9 * scores, name
        gives_back = "shrinkage" in name or "no-arena" in name
        assert (each["idle_rss"] - each["loaded_rss"] < scores / 2) == gives_back, name
        assert each["outputs_agree"] is True
        assert each["latency"] > 0
        assert f"\n{name} " in done.stdout
    assert best["idle_rss"] < default["idle_rss"] - scores / 2
    assert best["lines"]
    assert done.stdout.endswith("\n".join(best["lines"]) + "\n")


@pytest.mark.downloads
def test_an_old_runtime_with_concurrent_runs_and_json_on_standard_output():
    flags = ("--lib", downloads.runtime("1.10.0"), "--concurrency", 2, "--language", "c", "--json", "-")
    done = run_ortprobe("tune", "attention.onnx", "--dim", "rows=8..3500", *flags, *BRIEFLY)
    report = json.loads(done.stdout)
    assert (report["runtime"]["version"], report["failed"]) == ("1.10.0", {})
    assert any("one-heap" in each["name"] for each in report["settings"])
    assert "api->" in done.stderr


@pytest.mark.downloads
def test_ranges_are_guessed_for_a_real_model():
    flags = ("--language", "javascript", "--json", "out.json", *BRIEFLY, "--rounds", 2)
    done = run_ortprobe("tune", downloads.minilm(), *flags)
    assert {"batch_size": 8, "sequence_length": 128} in done.report["shapes"]
    assert "the ranges are guesses" in done.stdout
    assert done.report["rounds"] == 2
    assert [each["outputs_agree"] for each in done.report["settings"]] == [True] * 5


@pytest.mark.downloads
def test_a_program_is_measured_as_it_is_and_gets_lines_in_its_language():
    command, environment = pasting.command("c", "larger-input")
    flags = ("--rounds", 1, "--max-slowdown", "inf", "--json", "out.json")
    done = run_ortprobe("tune", *flags, "--", *command, env=environment)
    assert (done.returncode, done.report["failed"], done.report["language"]) == (0, {}, "c"), done.output
    settings = {each["name"]: each for each in done.report["settings"]}
    default, best = settings["default"], settings[done.report["recommended"]]
    scores = 2800 * 2800 * 4
    assert all(each["peak_rss"] - each["loaded_rss"] > 0.9 * scores for each in settings.values())
    assert best["idle_rss"] < default["idle_rss"] - scores / 2
    assert any("api->" in line for line in best["lines"])


def test_what_fits_no_session_is_left_out_and_a_librarys_session_gets_a_patch(folder):
    (library := folder / "site-packages").mkdir()
    (library / "embedder.py").write_text(EMBEDDER)
    command = (
        sys.executable,
        "-c",
        "import sys; sys.path.append('site-packages'); import embedder; embedder.embed()",
    )
    done = run_ortprobe("tune", "--rounds", 1, "--json", "out.json", "--", *command)
    settings = {each["name"]: each for each in done.report["settings"]}
    assert not any("shrinkage" in name for name in settings)
    assert any("shrinkage changed 0 runs" in note for note in done.report["notes"])
    assert "Session.__init__ = create_session" in settings["no-patterns"]["lines"]


EMBEDDER = """
import numpy, onnxruntime
def embed():
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena, options.intra_op_num_threads = False, 1
    onnxruntime.InferenceSession("attention.onnx", options).run(None, {"x": numpy.ones((8, 64), "f")})
"""


def test_a_program_that_fails_or_never_ends_is_not_measured(capsys):
    assert main(["tune", "--", "sh", "-c", "echo no input >&2; exit 4"]) == 3
    assert "no input" in capsys.readouterr().err
    assert main(["tune", "--timeout", "0.2", "--", "sleep", "600"]) == 3
    assert "--timeout" in capsys.readouterr().err


BAD = {
    "-- true": ["never ran a session", "ortprobe watch"],
    "even.onnx -- true": ["either"],
    "--dim rows=1..4 -- true": ["--dim", "leave it out"],
    "": ["MODEL"],
    "gone.onnx": ["gone.onnx", "does not exist"],
    "cut.onnx": ["cut.onnx", "truncated"],
    "even.onnx --lib gone.so": ["gone.so"],
    "even.onnx --dim rows=1-16": ["NAME=LOW..HIGH", "1-16"],
    "even.onnx --dim rows=16..1": ["lower size first"],
    "even.onnx --dim rows=1..16:0": ["step"],
    "even.onnx --dim rwos=1..16": ["rwos", "it has: rows"],
    "even.onnx --dim rows=2..9": ["rows=9", "Reshape", ":STEP"],
    "even.onnx --dim rows=2..8:2 --inputs x.npz": ["'rows'", "x.npz"],
    "even.onnx --json even.onnx": ["overwrite"],
    "even.onnx --json gone/out.json": ["folder does not exist"],
    "even.onnx --max-memory 500": ["500MB"],
    "even.onnx --max-slowdown 0.5": ["1 or more"],
    "even.onnx --shapes 99999": ["at most"],
    "even.onnx --language javascript --concurrency 2": ["one at a time"],
    # 640 GB in one block, and then 400 MB that the kernel does hand out.
    "attention.onnx --dim rows=1..400000": ["does not fit in memory", "rows=400000", "--dim"],
    "attention.onnx --dim rows=1..10000 --max-memory 200MB": ["rows=10000", "200.0 MB", "--max-memory"],
}


@pytest.mark.parametrize("arguments", BAD)
def test_bad_input_gets_a_cause_and_a_next_step(arguments, capsys):
    assert main(["tune", *shlex.split(arguments)]) == 2
    out, error = capsys.readouterr()
    assert (out, error[:7], len(error.splitlines())) == ("", "error: ", 2)
    assert [word for word in BAD[arguments] if word not in error] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.downloads
def test_no_child_outlives_it_even_one_that_waits_for_its_turn(folder, number):
    with Background(folder, "tune", "attention.onnx", "--rounds", 1000) as tune:
        own = psutil.Process(tune.pid)
        wait_until(lambda: len(own.children(recursive=True)) > 3)
        tune.process.send_signal(number)
        assert tune.finish() == (130 if number == signal.SIGINT else -number)
        wait_until(lambda: not tune.leftovers())
