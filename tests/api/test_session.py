import gc
import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import models
from support.builds import builds, no_leaks

from ortprobe.errors import OrtError, UnsupportedError, UsageError
from ortprobe.inputs import models as embedded
from ortprobe.inputs.types import ValueInfo

build = builds("1.10.0", "1.14.0", "1.20.1")

X = np.array([-1, 2, -3, 4], np.float32)


def changed(model, *, ir_version=None, opset=None):
    proto = onnx.load_from_string(model)
    proto.ir_version = ir_version or proto.ir_version
    proto.opset_import[0].version = opset or proto.opset_import[0].version
    return proto.SerializeToString()


def test_a_model_runs_from_bytes_and_from_a_path(build, tmp_path):
    path = models.save(models.relu(), tmp_path / "é 世.onnx")
    for model in (models.relu(), bytearray(models.relu()), path, str(path)):
        with no_leaks(build), build.session(model) as session:
            (y,) = session.run({"x": X})
        assert y.tolist() == [0, 2, 0, 4]


def test_inputs_and_outputs_are_described(build):
    with no_leaks(build), build.session(models.relu(("batch", None, 3))) as session:
        assert session.inputs == (ValueInfo("x", "tensor", "float32", ("batch", None, 3)),)
        assert [info.name for info in session.outputs] == ["y"]


def test_strings_sequences_and_maps_go_in_and_come_out(build):
    feeds = {"texts": ["é", ""], "rows": [[[1, 2]]], "scores": {"b": 0.5, "a": 0.25}}
    with no_leaks(build), build.session(embedded.containers()) as session:
        texts, rows, scores = session.run(feeds)
        assert session.run(feeds, ["all_scores", "same_texts"])[0] == scores
        assert [(info.kind, info.element_type) for info in session.inputs] == [
            ("tensor", "string"),
            ("sequence", None),
            ("map", "string"),
        ]
        assert len(session.run(session.example_inputs())) == 3
    assert texts.tolist() == ["é", ""]
    assert [row.tolist() for row in rows] == [[[1, 2]], [[0.25, 0.5]]]
    assert scores == [{"a": 0.25, "b": 0.5}]


def test_optionals_may_be_empty(ort):
    kind = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, [4]))
    node = helper.make_node("Identity", ["x"], ["y"])
    model = models.serialize([node], [helper.make_value_info("x", kind)], [helper.make_value_info("y", kind)])
    with no_leaks(ort), ort.session(changed(model, ir_version=8, opset=16)) as session:
        assert session.run({"x": None}) == [None]
        assert session.run({"x": X})[0].tolist() == X.tolist()
        assert session.run(session.example_inputs())[0].shape == (4,)


def test_a_tensor_or_a_pointer_is_fed_without_being_released(ort):
    with no_leaks(ort), ort.session(models.relu()) as session, ort.tensor(X) as tensor:
        assert session.run({"x": tensor})[0].tolist() == session.run({"x": tensor.handle})[0].tolist()


@pytest.mark.parametrize(
    ("feeds", "error"),
    [
        ({"x": X.astype(np.float64)}, OrtError),
        ({"x": X, "other": X}, OrtError),
        ({}, OrtError),
        ({"x": X, "other": np.array([None])}, UsageError),
    ],
)
def test_a_failed_run_leaves_nothing(build, feeds, error):
    with no_leaks(build), build.session(models.relu()) as session, pytest.raises(error):
        session.run(feeds)


def test_keywords_reach_the_options(ort, tmp_path):
    seen = {}

    def configure(options):
        seen["pattern"] = ort.api.GetMemPatternEnabled(options)
        seen["entry"] = ort.api.HasSessionConfigEntry(options, "session.disable_prepacking")

    keywords = {"mem_pattern": False, "config": {"session.disable_prepacking": True}, "configure": configure}
    with no_leaks(ort), ort.session(models.relu(), profiling=tmp_path / "trace", **keywords) as session:
        session.run({"x": X})
    assert seen == {"pattern": 0, "entry": 1}
    assert "Relu" in next(tmp_path.glob("trace*")).read_text()


def test_profiling_without_a_path_leaves_no_file(ort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with ort.session(models.relu(), profiling=True) as session:
        session.run({"x": X})
        assert list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())


def test_own_options_are_used_and_not_released(ort):
    with no_leaks(ort):
        options = ort.api.CreateSessionOptions()
        ort.api.AddFreeDimensionOverrideByName(options, "batch", 7)
        with ort.session(models.relu(("batch",)), options=options) as session:
            assert session.inputs[0].shape == (7,)
        with pytest.raises(UsageError, match="arena= would have no effect"):
            ort.session(models.relu(), options=options, arena=False)
        ort.api.ReleaseSessionOptions(options)


def test_a_misspelt_keyword_is_named(ort):
    with pytest.raises(TypeError, match="'arean'"):
        ort.session(models.relu(), arean=False)


def test_a_failing_configure_leaves_nothing(ort):
    with no_leaks(ort), pytest.raises(ZeroDivisionError):
        ort.session(models.relu(), configure=lambda options: 1 / 0)


def test_closing_twice_is_harmless_and_later_use_is_an_error(ort):
    with no_leaks(ort), ort.session(models.relu()) as session:
        session.close()
    for use in (lambda: session.run({"x": X}), lambda: session.handle, lambda: session.inputs):
        with pytest.raises(UsageError, match="is closed"):
            use()


def test_the_garbage_collector_releases_nothing(ort):
    with ort.track() as tracker:
        handle = ort.session(models.relu()).handle
        gc.collect()
        assert tracker.outstanding() == {"OrtSession": 1, "OrtEnv": 1}
        ort.api.ReleaseSession(handle)
        env = ort.api.CreateEnv(4, "the same object")
        ort.api.ReleaseEnv(env)
        ort.api.ReleaseEnv(env)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (models.matmul()[:999], "truncated"),
        (
            models.serialize([helper.make_node("Relu", ["z"], ["y"])], [], [models.tensor("y", [1])]),
            "cannot load",
        ),
    ],
    ids=["empty", "lfs", "html", "truncated", "invalid"],
)
def test_a_bad_model_is_named_with_its_cause(build, tmp_path, capfd, contents, cause):
    path = models.save(contents, tmp_path / "bad.onnx")
    for model, name in ((path, str(path)), (contents, "in memory")):
        with no_leaks(build), pytest.raises(UsageError, match=cause) as caught:
            build.session(model)
        assert name in caught.value.problem
        assert isinstance(caught.value, OrtError) and not isinstance(caught.value, UnsupportedError)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert capfd.readouterr().err == ""


def test_a_folder_and_a_missing_file(build, tmp_path):
    for path, cause in ((tmp_path, "is a folder"), (tmp_path / "none.onnx", "does not exist")):
        with no_leaks(build), pytest.raises(UsageError, match=f"{path} {cause}"):
            build.session(path)


def test_missing_external_data(build, tmp_path):
    path = models.external_data(tmp_path)
    (tmp_path / "weights.bin").unlink()
    with (
        no_leaks(build),
        pytest.raises(UsageError, match=f"external data of model {path} is missing or damaged"),
    ):
        build.session(path)


@pytest.mark.parametrize(
    "model",
    [
        changed(models.relu(), ir_version=99),
        changed(models.relu(), opset=999),
        embedded.one_node("Future", ""),
    ],
    ids=["IR version", "opset", "operator"],
)
def test_a_model_too_new_for_the_build_is_unsupported(build, model):
    with no_leaks(build), pytest.raises(UnsupportedError, match="too old"):
        build.session(model)


def test_an_unregistered_custom_operator_names_the_flag(build):
    with pytest.raises(UsageError, match="--custom-ops"):
        build.session(models.custom_op())
