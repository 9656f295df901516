"""NVIDIA's own libraries, on the calls that they answer without a driver."""

import pytest
from support import build, downloads, standins
from support.watching import assert_clean, marked, only_fault, place

pytestmark = pytest.mark.downloads


def provider(define, pin, library):
    # TensorRT keeps the logger that it is given, so the provider must stay loaded.
    flags = [*standins.linking(downloads.find(pin, library)), "-Wl,-z,nodelete"]
    return build.compile_library("providers/nvidia_provider.c", defines=[define], flags=flags)


@pytest.mark.parametrize(
    ("library", "create", "resource"),
    [
        (("FATBIN", "nvidia-nvfatbin", "libnvfatbin.so.13"), "nvFatbinCreate", "nvFatbinHandle"),
        (
            ("CUDNN", "nvidia-cudnn", "libcudnn.so.9"),
            "cudnnBackendCreateDescriptor",
            "cudnnBackendDescriptor_t",
        ),
    ],
    ids=["nvFatbin", "cuDNN"],
)
def test_a_real_pair(load, library, create, resource):
    done = load(provider(*library))
    assert_clean(done)
    assert done.results[0]["counts"][resource]["released"] == 3
    finding = only_fault(load(provider(*library), faulty=True), kind="leak", resource=resource, count=3)
    assert place(finding["stack"]) == marked("../providers/nvidia_provider.c", create)


@pytest.mark.parametrize(
    "library",
    [
        ("CUDART", "nvidia-cudart", "libcudart.so.13"),
        ("TENSORRT", "nvidia-tensorrt-lean", "libnvinfer_lean.so.11"),
    ],
    ids=["cudart", "TensorRT"],
)
def test_a_real_create_that_fails_is_not_counted(load, library):
    done = load(provider(*library), env={"CUDA_VISIBLE_DEVICES": ""})
    assert_clean(done)
    assert set(done.results[0]["counts"]) == {"OrtSessionOptions"}
