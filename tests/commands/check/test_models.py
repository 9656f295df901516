"""`check` on models that do not run on the first guess at their inputs."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data
from support import build, demanding, downloads, models
from support.cli import run_ortprobe

from ortprobe.errors import UsageError
from ortprobe.probes import Settings, validate
from ortprobe.probes.pool import pool
from ortprobe.probes.search import find_inputs


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("text_reader", "counted", "hopeless", "fragile", "decoder"):
        models.save(getattr(demanding, name)(), tmp_path / f"{name}.onnx")
    return tmp_path


def only(*names):
    return [word for name in names for word in ("--only", name)]


def test_a_model_that_never_runs_is_in_doubt_and_stops_no_other():
    files = ("hopeless.onnx", "text_reader.onnx", "counted.onnx")
    done = run_ortprobe(
        "check", *files, *only("session[hopeless.onnx]", "inference"), "--dim", "items=11", "-v"
    )
    assert (done.returncode, done.report["verdict"], done.stderr) == (3, "inconclusive", ""), done.output
    assert [result["verdict"] for result in done.results] == ["clean", "inconclusive", "clean", "clean"]
    assert done.result("inference[text_reader.onnx]")["input_shapes"] == {"x": [1, 3, 48, 224]}
    assert done.result("inference[counted.onnx]")["input_shapes"] == {"x": [1, 11], "length": [1]}
    for words in [
        "so the probes use x [1, 3, 48, 224]",
        "--dim x:2=48",
        "length [1] filled with 11",
        "input shape: int64 [2], generated, then filled with 0, 1, 2",
        "input extra: float32 [rows, 2, extra:2]",
        "dimension rows: tried 1, 2",
        "dimension extra:2: tried ",
        "cannot be reshaped",
    ]:
        assert done.stdout.count(words) == 1 and words in "".join(done.report["notes"]), words
    assert done.stdout.splitlines()[-1].startswith("inconclusive")


def save_for_opset(opset, ir_version, name):
    model = onnx.load_from_string(models.relu())
    model.ir_version, model.opset_import[0].version = ir_version, opset
    onnx.save(model, name)


@pytest.mark.slow
def test_a_model_that_was_never_loaded_is_not_clean():
    save_for_opset(999, 7, "future.onnx")
    done = run_ortprobe("check", "future.onnx", "counted.onnx", "--only", "metadata")
    assert [result["verdict"] for result in done.results] == ["skipped", "clean"]
    assert done.returncode == 3 and "ran no probe of future.onnx" in done.report["error"]


@pytest.mark.downloads
@pytest.mark.parametrize("command", ["check", "sweep", "run"])
def test_a_build_that_ran_no_probe_is_not_clean(folder, command):
    save_for_opset(21, 10, "new.onnx")
    (folder / "script.py").write_text("def probe_metadata(ort):\n    ort.session('new.onnx').close()\n")
    libraries = [f"--lib={downloads.runtime(version)}" for version in ("1.14.0", "1.32.0")]
    done = run_ortprobe(
        command, "script.py" if command == "run" else "new.onnx", *libraries, *only("metadata")
    )
    assert [result["verdict"] for result in done.results] == ["skipped", "clean"]
    assert (done.returncode, done.report["verdict"]) == (3, "inconclusive")
    assert done.report["error"] == "ONNX Runtime 1.14.0 ran no probe"
    assert "inconclusive: ONNX Runtime 1.14.0 ran no probe" in done.stdout


@pytest.mark.downloads
def test_a_size_from_the_user_that_does_not_run_is_bad_input_and_the_report_is_kept():
    done = run_ortprobe("check", "text_reader.onnx", "--dim", "x:2=200", *only("session", "inference"))
    assert done.returncode == 2 and done.stderr.startswith("error: ") and "--dim x:2=200" in done.stderr
    assert [result["verdict"] for result in done.results] == ["clean", "inconclusive"]
    assert "dimension x:2: 200, from --dim" in done.stdout


def check_fragile(**env):
    library = build.compile_library("runner/fragile_kernel.c")
    return run_ortprobe("check", "fragile.onnx", "--custom-ops", library, "--only", "inference", env=env)


@pytest.mark.downloads
def test_the_search_goes_on_after_a_crash_and_says_so():
    done = check_fragile(CRASH_AT=48)
    assert (done.returncode, done.results[0]["input_shapes"]) == (0, {"x": [1, 32]}), done.output
    assert "on x [1, 48] the process was killed by SIGABRT" in done.stdout


@pytest.mark.downloads
def test_a_crash_on_the_first_guess_is_not_searched_away():
    done = check_fragile(CRASH_AT=8)
    assert done.returncode == 1 and [finding["kind"] for finding in done.failing] == ["crash"]


@pytest.mark.downloads
def test_the_search_goes_on_after_a_hang(ort, monkeypatch):
    monkeypatch.setenv("HANG_AT", "48")
    model = Path("fragile.onnx")
    settings = Settings((model,), (build.compile_library("runner/fragile_kernel.c"),))
    with pool() as children:
        search = find_inputs(children.server, [settings], ort.path, 1, 15)[model]
    assert search.shapes == {"x": [1, 32]} and "on x [1, 48] the run took too long" in search.note


@pytest.mark.downloads
def test_every_build_gets_the_same_inputs_for_a_decoder_whose_lengths_have_no_names(folder):
    models.save(demanding.decoder(None, None, None), folder / "decoder.onnx")
    libraries = [f"--lib={downloads.runtime(version)}" for version in ("1.16.3", "1.32.0")]
    done = run_ortprobe("check", "decoder.onnx", *libraries, *only("inference", "io-binding"))
    assert {result["verdict"] for result in done.results} == {"clean"}, done.output
    assert len({repr(each["input_shapes"]) for each in done.results if each["name"] == "inference"}) == 1


@pytest.mark.downloads
def test_a_leak_is_found_on_inputs_that_were_searched_for(folder):
    model = onnx.load_from_string(models.qgemm())
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "width"
    onnx.save(model, folder / "qgemm.onnx")
    for version, status in [("1.14.0", 1), ("1.15.1", 0)]:
        library = downloads.runtime(version)
        done = run_ortprobe("check", "qgemm.onnx", "--only", "inference-no-arena", "--lib", library)
        assert (done.returncode, done.results[0]["input_shapes"]) == (status, {"a": [32, 64]}), done.output


@pytest.mark.downloads
def test_tune_searches_too():
    flags = ("--shapes", 2, "--rounds", 1, "--threads", 1, "--language", "javascript", "--json", "out.json")
    done = run_ortprobe("tune", "text_reader.onnx", *flags)
    assert done.returncode == 0 and "all runs had x:2=48" in done.stdout, done.output
    assert {"batch": 8, "x:2": 48} in done.report["shapes"]


def save_as_ort(ort, model, path):
    def configure(options):
        ort.api.SetOptimizedModelFilePath(options, path)

    ort.session(model, configure=configure, config={"session.save_model_format": "ORT"}).close()
    return path


@pytest.mark.slow
def test_each_model_takes_the_dimensions_that_it_has_and_one_that_none_has_is_refused(ort, folder):
    models.save(models.matmul("rows"), folder / "a.onnx")
    save_as_ort(ort, models.relu((None, "a + b")), folder / "b.ort")
    command = ["check", "a.onnx", "b.ort", "--dim=rows=5", "--dim=x:0=3", "--dim=a=1", "--dim=b=6"]
    done = run_ortprobe(*command, *only("inference"))
    assert [result["input_shapes"] for result in done.results] == [{"x": [5, 64]}, {"x": [3, 7]}], done.output
    done = run_ortprobe(*command, *only("inference[a.onnx]"))
    assert [result["input_shapes"] for result in done.results] == [{"x": [5, 64]}], done.output
    done = run_ortprobe(*command, "--dim=typo=2", *only("inference"))
    assert done.returncode == 2 and "has no input dimension named 'typo'" in done.output


@pytest.mark.slow
def test_a_dimension_of_a_model_that_does_not_load_is_not_refused_for_another(folder):
    models.save(models.matmul("rows"), folder / "a.onnx")
    newer = onnx.load_from_string(models.relu(["columns"]))
    newer.ir_version = 999
    onnx.save(newer, folder / "b.onnx")
    done = run_ortprobe("check", "a.onnx", "b.onnx", "--dim=rows=5", "--dim=columns=3", *only("inference"))
    assert [result["verdict"] for result in done.results] == ["clean", "skipped"], done.output


def with_missing_file(use):
    """A model with an initializer in a file that does not exist. `use` is how the graph uses it."""
    weights = numpy_helper.from_array(np.ones(4, "f"), "w")
    set_external_data(weights, "gone.bin", offset=0, length=16)
    weights.ClearField("raw_data")
    weights.data_location = onnx.TensorProto.EXTERNAL
    nodes, outputs = [helper.make_node("Relu", ["x"], ["y"])], [models.tensor("y", [4])]
    if use == "in a branch":
        branch = helper.make_graph(
            [helper.make_node("Neg", ["w"], ["n"])], "b", [], [models.tensor("n", [4])]
        )
        nodes.append(helper.make_node("If", ["x"], ["z"], then_branch=branch, else_branch=branch))
    elif use == "as an output":
        outputs.append(models.tensor("w", [4]))
    return models.serialize(nodes, [models.tensor("x", [4])], outputs, [weights])


@pytest.mark.downloads
def test_an_unused_initializer_may_name_a_missing_file(folder):
    models.save(with_missing_file(None), folder / "m.onnx")
    done = run_ortprobe("check", "m.onnx", *only("session-from-memory", "inference"))
    assert [result["verdict"] for result in done.results] == ["clean", "clean"], done.output


@pytest.mark.parametrize("use", ["in a branch", "as an output"])
def test_only_an_initializer_that_is_used_needs_its_file(folder, use):
    validate(Settings((models.save(with_missing_file(None), folder / "m.onnx"),)))
    with pytest.raises(UsageError, match=r"there is no file .*gone\.bin"):
        validate(Settings((models.save(with_missing_file(use), folder / "m.onnx"),)))


REAL = {
    "silero-vad-6.3": ["silero_vad.onnx", "silero_vad_16k_op15.onnx"],
    "rapidocr-onnxruntime-1.4.4": ["*_det_infer.onnx", "*_rec_infer.onnx", "*_cls_infer.onnx"],
    "magika-1.0.3": ["model.onnx"],
}


@pytest.mark.downloads
def test_real_models_need_no_flags():
    files = [downloads.find(pin, name) for pin, names in REAL.items() for name in names]
    done = run_ortprobe("check", *files, downloads.fetch("piper-ljspeech-medium"), "--only", "inference")
    assert done.returncode == 0, done.output
    assert [bool(result["input_shapes"]) for result in done.results] == [True] * 7
    searched = re.findall(r"([\w-]+)\.onnx does not run on the first guess", done.stdout)
    assert searched == ["silero_vad", "silero_vad_16k_op15", "ch_PP-OCRv4_rec_infer"]


@pytest.mark.downloads
def test_sessions_that_a_probe_frees_on_purpose_are_no_growth():
    done = run_ortprobe("check", downloads.minilm(), "--only", "overlapping-sessions")
    assert done.results[0]["memory"]["cause"] is None and done.stdout.splitlines()[-1].startswith("clean")
