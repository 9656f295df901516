import importlib
import pickle
from pathlib import Path

import pytest
from support import models

from ortprobe.errors import UsageError
from ortprobe.inputs import models as embedded
from ortprobe.probes import Settings, catalogue, plan, validate

A, B = Path("a.onnx"), Path("b.onnx")


def names(only=(), **settings):
    return [probe.name for probe in plan(Settings(**settings), only)]


def test_the_catalogue_lists_exactly_the_probe_functions():
    planned = plan(Settings(custom_ops=(Path("ops.so"),)), ["*"])
    defined = {
        (module, name)
        for module in {probe.source for probe in planned}
        for name in vars(importlib.import_module(module))
        if name.startswith("probe_")
    }
    assert {(probe.source, probe.function) for probe in planned} == defined
    assert [probe.name for probe in planned] == [probe.name for probe in catalogue()]
    assert pickle.loads(pickle.dumps(planned)) == planned


def test_known_faults_and_libraries_are_not_probed_by_default():
    left_out = {probe.name for probe in catalogue()} - set(names())
    assert left_out == {"custom-ops", "kernel-error-status", "shape-inference-error-status"}
    assert names(["kernel_error_status"]) == ["kernel-error-status"]


def test_a_model_gets_the_probes_that_concern_it():
    chosen = names(models=(A,), custom_ops=(Path("ops.so"),))
    assert {"session", "inference-no-arena", "custom-ops"} <= set(chosen)
    assert not {"environment", "values", "external-weights"} & set(chosen)
    (planned,) = plan(Settings(models=(A,), dims={"n": 1}), ["external-weights"])
    assert planned.settings == Settings()


def test_several_models_are_told_apart():
    assert names(["session"], models=(A, B, A)) == ["session[a.onnx]", "session[b.onnx]"]
    assert names(["session"], models=(A, "old" / A)) == ["session[a.onnx]", "session[old/a.onnx]"]
    assert names(["session[b.onnx]"], models=(A, B)) == ["session[b.onnx]"]
    assert names(["inference*", "inference"]) == ["inference", "inference-no-arena"]


@pytest.mark.parametrize(
    ("only", "cause"), [("sesion", "named 'sesion'"), ("custom-ops", "--custom-ops LIB")]
)
def test_a_name_that_selects_nothing_is_refused(only, cause):
    with pytest.raises(UsageError, match=cause):
        names(["session", only])


def test_files_are_checked_without_a_runtime(tmp_path):
    model = models.save(models.relu(), tmp_path / A)
    validate(Settings(models=(model,), dims={"n": 1}))
    for settings, cause in [
        (Settings(models=(model, tmp_path / B)), "b.onnx does not exist"),
        (Settings(models=(Path("/dev/null"),)), "not a regular file"),
        (Settings(models=(model / "x",)), "cannot read model"),
        (Settings(custom_ops=(model,)), "a.onnx is not"),
        (Settings(provider_library=tmp_path), "is a folder"),
        (Settings(models=(model,), inputs=model), "not an .npz"),
        (Settings(dims={"n": 1}), "--dim .* no model"),
        (Settings(provider_options={"a": "b"}), "no provider"),
    ]:
        with pytest.raises(UsageError, match=cause):
            validate(settings)


def test_external_data_is_checked_without_a_runtime(tmp_path):
    settings = Settings(models=(embedded.write_dense(tmp_path, external=True),))
    validate(settings)
    weights = tmp_path / "weights.bin"
    for contents, cause in [
        (weights.read_bytes()[:-1], "truncated"),
        (b"version https://git-lfs", "a Git LFS"),
    ]:
        weights.write_bytes(contents)
        with pytest.raises(UsageError, match=f"{weights} is {cause}"):
            validate(settings)
    weights.unlink()
    with pytest.raises(UsageError, match=f"missing: there is no file {weights}"):
        validate(settings)
