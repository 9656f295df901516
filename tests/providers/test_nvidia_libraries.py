"""NVIDIA's own libraries, on the calls that they answer without a driver."""

import re

import pytest
from support import build, downloads, standins
from support.watching import assert_clean, marked, only_fault, place

from ortprobe import contract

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


def hooked_by(load, *cudart):
    """The driver's functions that the real cudart asks for, and those for which it is given a hook."""
    driver = build.compile_library(
        "providers/telling_driver.c", flags=["-Wl,-Bsymbolic"], name="libcuda.so.1"
    )
    flags = [*cudart, "-lstdc++", "-lrt", "-Wl,-z,nodelete,--exclude-libs,ALL"]
    library = build.compile_library("providers/nvidia_provider.c", defines=["CUDART"], flags=flags)
    done = load(library, times=1, env={"LD_LIBRARY_PATH": driver.parent})
    answers = re.findall(r"^(\w+) (plain|hooked)$", done.stdout, re.MULTILINE)
    return {name for name, _ in answers}, {name for name, answer in answers if answer == "hooked"}


def without_endings(symbols):
    return {re.sub(r"_v\d$|_ptsz$", "", symbol) for symbol in symbols}


def test_the_real_static_cudart_is_given_a_hook_for_every_pair_but_its_own(load):
    asked, hooked = hooked_by(load, downloads.find("nvidia-headers-cuda", "libcudart_static.a"))
    paired = without_endings(s for pair in contract.vendor_pairs() for s in (pair.create, *pair.destroy))
    its_own = {name for name in paired if re.match("cuDevicePrimaryCtx|cuModuleLoad|cuLibraryLoad", name)}
    assert {"cuMemAlloc", "cuMemFree", "cuMemAllocAsync"} <= hooked
    assert hooked == asked & paired - its_own | {"cuDevicePrimaryCtxReset", "cuStreamBeginCaptureToGraph"}


def test_the_real_shared_cudart_is_given_none_for_a_create(load):
    asked, hooked = hooked_by(
        load, *standins.linking(downloads.find("nvidia-headers-cuda", "libcudart.so.13"))
    )
    creates = without_endings(pair.create for pair in contract.vendor_pairs())
    assert "cuMemAlloc" in asked
    assert ("cuMemFree" in hooked, hooked & creates) == (True, set())
