"""The arenas of the real CUDA provider, over stand-ins with a driver's addresses."""

import pytest
from support import build, models, providers
from support.cli import run_ortprobe
from support.watching import assert_clean, explanation, faults, marked, only_fault, place, watch

pytestmark = pytest.mark.downloads

OUTPUTS = 120 * 1_000_000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save(models.sine(), tmp_path_factory.mktemp("models") / "sine.onnx")


def serve(model, case, *options, **env):
    python, standing_in = providers.cuda_package("1.16.3")
    service = build.FIXTURES / "providers" / "device_service.py"
    return watch(python, service, model, case, options=options, env=standing_in | env)


def device_causes(done):
    return [cause for cause in done.results[0]["memory"]["causes"] if cause["on_device"]]


def test_kept_outputs_count_with_their_bytes_on_the_device(model):
    done = serve(model, "outputs-kept")
    # Each output keeps its binding, and that keeps the input's copy on the device.
    assert done.returncode == 1
    assert sum(finding["bytes"] for finding in faults(done)) == pytest.approx(2 * OUTPUTS, rel=0.03)
    assert done.results[0]["memory"]["device"]["arena_used"] == pytest.approx(2 * OUTPUTS, rel=0.03)
    assert {each["cause"] for each in device_causes(done)} == {"outputs-kept"}
    assert device_causes(done)[0]["bytes"] == pytest.approx(OUTPUTS, rel=0.03)
    assert "could not be followed" not in explanation(done.results[0])


def test_dropped_outputs_are_clean(model):
    done = serve(model, "outputs-dropped")
    assert_clean(done)
    assert device_causes(done) == []


def test_an_arena_that_cannot_be_hooked_is_named(model):
    done = serve(model, "outputs-dropped", LD_PRELOAD=build.compile_library("providers/fixed_code.c"))
    assert "onnxruntime::StreamAwareArena" in explanation(done.results[0])


def test_an_arena_that_grows_gets_a_remedy_that_works(model):
    done = serve(model, "larger-input")
    assert (done.returncode, {finding["resource"] for finding in faults(done)} - {"heap"}) == (0, set())
    memory, (cause,) = done.results[0]["memory"], device_causes(done)
    assert (memory["cause"], cause["settings"]) == ("larger-input", ["gpu-shrinkage"])
    assert cause["bytes"] == pytest.approx(memory["device"]["end"], rel=0.03)
    assert place(cause["stack"]) == marked("../providers/device_service.py", "run")
    assert '"gpu:0"' in memory["advice"][0] and "cudaFree" not in done.output

    shrunk = serve(model, "larger-input", "--apply", "gpu-shrinkage")
    assert shrunk.results[0]["memory"]["device"]["end"] < cause["bytes"] / 10
    assert not any("gpu-shrinkage" in each["settings"] for each in device_causes(shrunk))


def test_kept_sessions_count_with_their_arenas(model):
    done = serve(model, "sessions-kept")
    finding = only_fault(done, resource="InferenceSession")
    memory = done.results[0]["memory"]
    assert memory["end"]["rss"] < memory["device"]["end"] < finding["bytes"]
    assert [(each["cause"], each["bytes"]) for each in device_causes(done)] == [
        ("sessions-kept", pytest.approx(memory["device"]["end"], rel=0.03))
    ]


def test_profile_sees_the_arena_of_the_current_provider(model, tmp_path):
    cuda = providers.cuda()
    options = ["--dim", "n=5000000", "--json", tmp_path / "profile.json"]
    done = run_ortprobe("profile", model, *cuda.arguments, *options, env=cuda.env)
    (device,) = done.report["run"]["devices"]
    assert device["arena_bytes"] >= device["tensor_bytes"] == pytest.approx(2 * 20e6, rel=0.01)
    assert device["node"]["op_type"] == "Sin"
