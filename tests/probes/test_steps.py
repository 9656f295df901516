"""The built-in probes' steps, run in this process."""

import contextlib
import importlib
import inspect
import tempfile

import numpy as np
import pytest
from support import downloads, models
from support.builds import builds, no_leaks

from ortprobe.errors import InconclusiveError, UnsupportedError, UsageError
from ortprobe.inputs import models as embedded
from ortprobe.probes import Settings, plan

pytestmark = pytest.mark.slow

build = builds(*downloads.RUNTIMES[:-1])

DEFAULT = [probe.name for probe in plan(Settings())]
OF_A_MODEL = [probe.name for probe in plan(Settings(models=("any.onnx",)))]
FIRST_VERSION = {"run-async": 16, "kernel-allocator": 15}


@contextlib.contextmanager
def step_of(ort, name, **settings):
    (planned,) = plan(Settings(**settings), [name])
    function = getattr(importlib.import_module(planned.source), planned.function)
    arguments = (ort, planned.settings)[: len(inspect.signature(function).parameters)]
    if inspect.isgeneratorfunction(function):
        with contextlib.contextmanager(function)(*arguments) as step:
            yield step
    else:
        yield lambda: function(*arguments)


def run_twice(ort, name, **settings):
    with step_of(ort, name, **settings) as step:
        step()
        step()


@pytest.mark.parametrize("name", DEFAULT)
def test_a_probe_leaves_no_handle_file_or_output(build, name, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if build.api_version < FIRST_VERSION.get(name, 0):
        with pytest.raises(UnsupportedError):
            run_twice(build, name)
    else:
        with no_leaks(build):
            run_twice(build, name)
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", DEFAULT)
def test_a_probe_does_not_grow(ort, name):
    with step_of(ort, name) as step:
        ort.probe(step).assert_clean()


@pytest.mark.parametrize("name", OF_A_MODEL)
def test_a_probe_takes_models_with_any_kind_of_input(ort, name, tmp_path):
    for path in (models.save(embedded.containers(), tmp_path / "m.onnx"), models.external_data(tmp_path)):
        with no_leaks(ort):
            run_twice(ort, name, models=(path,))


@pytest.mark.parametrize("name", ["inference", "inference-no-arena", "io-binding", "run-async"])
def test_a_step_is_exactly_one_run(ort, name, tmp_path):
    runs = []
    op = ort.custom_op(
        "test.ops", "Copy", lambda context: runs.append(op.set_output(context, op.input(context)))
    )
    with op:
        run_twice(ort, name, models=(models.save(models.custom_op(), tmp_path / "m.onnx"),))
    assert len(runs) == 2


@pytest.mark.parametrize("name", ["inference", "io-binding", "run-async", "concurrent-runs"])
def test_generated_inputs_that_fail_name_the_flags_that_replace_them(ort, name, tmp_path):
    path = models.save(embedded.reshape(), tmp_path / "m.onnx")
    with (
        no_leaks(ort),
        pytest.raises(UsageError, match=r"m\.onnx does not run on generated .*\n.*--dim.*--inputs"),
    ):
        run_twice(ort, name, models=(path,))
    np.savez(tmp_path / "in.npz", shape=[2, 3])
    run_twice(ort, name, models=(path,), inputs=tmp_path / "in.npz")


def test_an_old_build_cannot_take_external_weights_from_memory(build, tmp_path):
    old = build.api_version < 21
    with pytest.raises(UnsupportedError, match="only from its file") if old else no_leaks(build):
        run_twice(build, "session-from-memory", models=(models.external_data(tmp_path),))


@pytest.mark.parametrize("name", ["session", "inference"])
def test_a_provider_that_takes_no_node_is_inconclusive(ort, name):
    with no_leaks(ort), pytest.raises(InconclusiveError, match="azure took no node"):
        run_twice(ort, name, provider="azure")


def test_the_probes_of_error_statuses_hand_one_to_the_runtime(ort):
    for name in ("kernel-error-status", "shape-inference-error-status"):
        with step_of(ort, name) as step, ort.track() as tracker:
            step()
        assert tracker.counts()["OrtStatus"].created >= 1


@pytest.mark.parametrize("name", OF_A_MODEL)
def test_the_probes_that_need_inputs_are_those_that_ask_for_a_search(ort, name, tmp_path):
    path = models.save(embedded.reshape(), tmp_path / "m.onnx")
    (planned,) = plan(Settings(models=(path,)), [name])
    with pytest.raises(UsageError, match="does not run") if planned.runs_model else contextlib.nullcontext():
        run_twice(ort, name, models=(path,))
