"""Published execution providers, on a machine with no GPU."""

import dataclasses

import pytest
from support import build, models, providers
from support.cli import run_ortprobe
from support.watching import assert_clean, faults, only_fault, watch

pytestmark = pytest.mark.downloads

SESSIONS = 5
SIZE = 256
WEIGHTS = SIZE * SIZE * 4


def cuda_sessions(version, sessions=SESSIONS):
    python, env = providers.cuda_package(version)
    return watch(python, build.FIXTURES / "providers" / "cuda_app.py", "external.onnx", sessions, env=env)


def check(provider, *arguments):
    return run_ortprobe("check", *provider.arguments, *arguments, env=provider.env)


@pytest.fixture
def model(tmp_path):
    return models.save(models.matmul(size=SIZE), tmp_path / "matmul.onnx")


@pytest.mark.parametrize("sessions", [1, SESSIONS])
def test_cuda_1_14_1_leaks_a_weights_mapping_for_each_session(sessions, monkeypatch):
    # A stale pointer in a freed Python object can hide a single loss. That depends on the layout of the heap,
    # which follows the environment.
    for attempt in range(6):
        monkeypatch.setenv(f"PADDING_{attempt}", "x" * 37 * attempt)
        if faults(done := cuda_sessions("1.14.1", sessions)):
            break
    assert done.stdout == f"{sessions}\n", "the kernel's own count of the mappings"
    finding = only_fault(done, kind="leak", resource="mapping", count=sessions)
    assert sessions * WEIGHTS <= finding["bytes"] < sessions * WEIGHTS * 1.01
    assert finding["detail"].endswith("/weights.bin")
    assert finding["during"].startswith("InferenceSession")


def test_cuda_1_15_1_leaks_none():
    done = cuda_sessions("1.15.1")
    assert done.stdout == "0\n"
    assert_clean(done)
    assert done.results[0]["counts"]["cublasHandle_t"]["released"] >= SESSIONS


def test_check_pairs_the_handles_of_the_current_cuda_provider(tmp_path):
    done = check(providers.cuda(), models.external_data(tmp_path), "--only", "session", "--only", "inference")
    assert_clean(done)
    counts = done.result("inference")["counts"]
    for resource in ("cublasHandle_t", "cudnnHandle_t", "cudaStream_t", "cuda-device-memory"):
        assert counts[resource]["created"] == counts[resource]["released"] > 0


def test_the_tensorrt_provider_is_clean(tmp_path):
    done = check(providers.tensorrt(), models.save(models.relu(), tmp_path / "relu.onnx"))
    assert_clean(done)
    counts = done.result("inference")["counts"]
    for resource in (
        *("nvinfer1::IBuilder", "nvinfer1::IRuntime", "nvonnxparser::IParser"),
        *("cudaStream_t", "cuda-device-memory"),
    ):
        assert counts[resource]["created"] == counts[resource]["released"] > 0


def test_a_runtime_that_outlives_the_tensorrt_provider_is_found(tmp_path):
    provider, model = providers.tensorrt(), models.save(models.relu(), tmp_path / "relu.onnx")
    faulty = dataclasses.replace(provider, env=provider.env | {"PROVIDER_FAULTY": 1})
    finding = only_fault(check(faulty, model, "--only", "session"), resource="nvinfer1::IRuntime")
    assert (finding["owner"], finding["per_iteration"]["count"]) == (
        "libonnxruntime_providers_tensorrt.so",
        1,
    )


def test_openvino_is_clean(model):
    done = check(providers.openvino(), model)
    assert_clean(done)
    assert done.result("session")["verdict"] == done.result("inference")["verdict"] == "clean"


def from_the_driver(finding):
    return finding["owner"].startswith(("libLLVM", "libvulkan_lvp"))


def test_webgpu_keeps_released_sessions_weights_while_another_lives(model):
    done = check(providers.webgpu(), model, "--only", "overlapping-sessions")
    kept = max(faults(done), key=lambda finding: finding["bytes"] or 0)
    assert (kept["kind"], kept["held_until"], done.returncode) == ("growth", "ReleaseSession", 1)
    assert WEIGHTS <= kept["per_iteration"]["bytes"] < 2 * WEIGHTS


def test_webgpu_sessions_one_at_a_time_grow_only_in_the_software_driver(model):
    found = faults(check(providers.webgpu(), model, "--only", "session"))
    assert found
    assert [finding for finding in found if not from_the_driver(finding)] == []
    assert sum(finding["per_iteration"]["bytes"] for finding in found) < WEIGHTS / 10


def test_webgpu_inference_is_clean(model):
    assert_clean(check(providers.webgpu(), model, "--only", "inference"))
