"""What a sweep derives from cdefs/, and how --only chooses among it. No runtime is needed."""

import os
from pathlib import Path

import pytest

from ortprobe import UsageError
from ortprobe.commands import main
from ortprobe.commands.sweep import callbacks
from ortprobe.commands.sweep.calls import arguments, cases
from ortprobe.commands.sweep.calls.arguments import Fixture
from ortprobe.commands.sweep.plan import cases_in, plan
from ortprobe.contract import functions
from ortprobe.contract.c_api import Function, Parameter
from ortprobe.probes.settings import Settings


def names(*only, **settings):
    return [probe.name for probe in plan(Settings(**settings), only)]


def test_every_function_has_a_probe_or_a_reason():
    called = {case for probe in plan(Settings()) for case in cases_in(probe)}
    for name, function in functions().items():
        with_callbacks = any(Path(name).match(pattern) for pattern in callbacks.FUNCTIONS)
        assert name in called or with_callbacks or cases.is_release(function) or cases.why_left_out(function)
    assert not [case for case in called if case.startswith("EnableTelemetryEvents")]


def test_a_new_function_needs_no_code():
    parameters = (
        Parameter("options", "OrtRunOptions*"),
        Parameter("mode", "ExecutionMode"),
        Parameter("output_index", "size_t"),
        Parameter("cache_path", "const char*"),
    )
    new = Function("RunOptionsSetCache", "OrtApi", 999, 99, "OrtStatus*", parameters)
    assert [arguments.usual_argument(new, each.name) for each in parameters[:3]] == [
        Fixture("OrtRunOptions"),
        0,
        0,
    ]
    assert [set(cases.variants(new, each)) for each in parameters[1:]] == [
        {"each", "unknown"},
        {"unknown"},
        {"missing", "folder", "blank", "empty", "garbage"},
    ]
    assert cases.batch_of(new) == "calls-runs"


def test_only_takes_probes_functions_and_cases():
    assert names("after-profiling") == ["after-profiling"]
    assert names("CreateOpAttr:type=unknown") == ["CreateOpAttr:type=unknown"]
    (probe,) = plan(Settings(), ["CreateOpAttr"])
    assert cases_in(probe) == tuple(cases.cases_of("CreateOpAttr"))
    with pytest.raises(UsageError, match="sweep --list"):
        names("NoSuchFunction")


def test_unfit_inputs_are_for_each_model_or_a_provider():
    assert not [name for name in names() if name.startswith("input-")]
    with pytest.raises(UsageError, match="name a model"):
        names("input-*")
    assert names("input-empty", provider="CUDA") == ["input-empty"]
    both = names("input-empty", models=(Path("a.onnx"), Path("b.onnx")))
    assert both == ["input-empty[a.onnx]", "input-empty[b.onnx]"]


def test_names_are_unique():
    every = names()
    assert len(every) == len(set(every))


def test_telemetry_is_off_whatever_the_environment_says(monkeypatch, capsys):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")  # listing loads no runtime
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    assert main(["sweep", "--list", "--only", "CreateOpAttr"]) == 0
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert "  CreateOpAttr:type=unknown\n" in capsys.readouterr().out
