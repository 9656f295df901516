"""The faults that were reported against GPU providers, planted in libraries that load as providers do."""

import functools
from collections import Counter

import pytest
from support import build, models, standins
from support.cli import run_ortprobe
from support.watching import assert_clean, faults, marked, only_fault, place

pytestmark = pytest.mark.slow

TIMES = 3
CUDA, TENSORRT, MISMATCHES = (
    f"../providers/{name}" for name in ("cuda_provider.c", "tensorrt_provider.cc", "mismatches.cc")
)


@functools.cache
def cuda_provider(cudnn="import"):
    """The provider over stand-ins, with cuDNN in two layers that export the same names."""
    inner = standins.library("libcudnn_ops.so.9", {"cudnnCreate", "cudnnDestroy"})
    flags = ["-Wl,-z,nodelete,-soname,libcudnn.so.9", f"-Wl,-rpath,{inner.parent}"]
    front = build.compile_library("providers/cudnn_front.c", flags=flags, name="libcudnn.so.9")
    flags = standins.linking(*(standins.every_pair()[name] for name in ("cublas", "cufft", "cuda", "cudart")))
    if cudnn == "dlsym":
        flags += ["-DCUDNN_BY_DLSYM", f"-Wl,-rpath,{front.parent}"]
    else:
        flags += standins.linking(front)
    return build.compile_library("providers/cuda_provider.c", flags=flags)


# ORT tries a plug-in provider in two ways, so each registration calls it twice, by two different stacks.
@pytest.mark.parametrize(("how", "calls"), [("provider", 2), ("operators", 1)])
@pytest.mark.parametrize("cudnn", ["import", "dlsym"])
def test_leaked_cublas_and_cudnn_handles(load, how, calls, cudnn):
    done = load(cuda_provider(cudnn), "handles", how=how)
    assert_clean(done)
    assert done.results[0]["counts"]["cudnnHandle_t"]["created"] == TIMES * calls
    found = faults(load(cuda_provider(cudnn), "handles", how=how, faulty=True))
    lost = Counter()
    for finding in found:
        assert (finding["kind"], finding["owner"]) == ("leak", "libcuda_provider.so")
        lost[finding["resource"], finding["release_with"], place(finding["stack"])] += finding["count"]
    assert lost == {
        ("cublasHandle_t", "cublasDestroy_v2", marked(CUDA, "cublas")): TIMES * calls,
        ("cudnnHandle_t", "cudnnDestroy", marked(CUDA, "cudnn")): TIMES * calls,
    }


def test_a_handle_that_a_kernel_leaks_is_one_finding_with_the_vendors_memory(tmp_path):
    libraries = standins.linking(standins.every_pair()["cublas"])
    kernel = build.compile_library("providers/cublas_kernel.c", flags=libraries)
    model = models.save(models.custom_op(shape=(1, 64)), tmp_path / "model.onnx")
    command = ["check", model, "--only", "inference", "--custom-ops", kernel]
    assert_clean(run_ortprobe(*command))
    done = run_ortprobe(*command, env={"PROVIDER_FAULTY": 1})
    assert only_fault(done, kind="leak", resource="cublasHandle_t", during="Run")["bytes"] > 0


def test_check_gives_their_rate():
    command = ["check", "--only", "custom-ops", "--custom-ops", cuda_provider()]
    assert_clean(run_ortprobe(*command, env={"PROVIDER_ACT": "handles"}))
    found = faults(run_ortprobe(*command, env={"PROVIDER_ACT": "handles", "PROVIDER_FAULTY": 1}))
    assert sorted((finding["resource"], finding["per_iteration"]["count"]) for finding in found) == [
        ("cublasHandle_t", 1),
        ("cudnnHandle_t", 1),
    ]


@pytest.mark.parametrize(
    ("act", "marker", "expected"),
    [
        ("plans", "plan", {"resource": "cufftHandle"}),
        ("context", "context", {"resource": "CUcontext"}),
        ("memory", "memory", {"resource": "cuda-device-memory", "bytes": 12345 * TIMES}),
    ],
    ids=["small integers", "reference-counted primary context", "device bytes"],
)
def test_handles_that_are_not_one_pointer_for_one_object(load, act, marker, expected):
    assert_clean(load(cuda_provider(), act))
    finding = only_fault(load(cuda_provider(), act, faulty=True), kind="leak", count=TIMES, **expected)
    assert place(finding["stack"]) == marked(CUDA, marker)


@pytest.fixture(scope="module")
def tensorrt_provider():
    library = build.compile_library("providers/nvinfer.cc")
    return build.compile_library("providers/tensorrt_provider.cc", flags=standins.linking(library))


@pytest.mark.downloads
def test_a_leaked_tensorrt_runtime_is_one_finding_with_its_bytes(load, tensorrt_provider):
    done = load(tensorrt_provider, "runtime")
    assert_clean(done)
    assert done.results[0]["counts"]["nvinfer1::IRuntime"]["released"] == TIMES
    done = load(tensorrt_provider, "runtime", faulty=True)
    finding = only_fault(done, kind="leak", resource="nvinfer1::IRuntime", count=TIMES)
    assert (finding["owner"], place(finding["stack"])) == (
        "libtensorrt_provider.so",
        marked(TENSORRT, "runtime"),
    )
    assert finding["bytes"] == TIMES * (standins.OBJECT_OFFSET + 8 + 5000)


@pytest.mark.downloads
def test_the_bare_offset_of_a_refused_tensorrt_runtime_is_no_handle(load, tensorrt_provider):
    assert_clean(load(tensorrt_provider, "refused"))


@pytest.mark.downloads
@pytest.mark.parametrize(
    "act", ["array-delete", "objects-delete", "malloc-delete", "new-free", "single-array"]
)
def test_mismatched_free(load, act):
    library = build.compile_library("providers/mismatches.cc")
    assert_clean(load(library, act))
    finding = only_fault(load(library, act, faulty=True), kind="mismatched-free", count=TIMES, fails=True)
    assert finding["owner"] == "libmismatches.so"
    assert place(finding["stack"]) == marked(MISMATCHES, act)
    assert place(finding["other_stack"]) == marked(MISMATCHES, f"{act}, earlier")


@pytest.mark.downloads
@pytest.mark.parametrize(
    "flags",
    [
        ["-DOWN_OPERATORS", "-Wl,-Bsymbolic"],
        ["-DOWN_OPERATORS", "-Wl,-Bsymbolic", "-O2", "-fno-allocation-dce"],
        ["-static-libstdc++", "-Wl,--exclude-libs,ALL,-z,nodelete"],
    ],
    ids=["forwarding operators", "inlined forwarding operators", "static libstdc++"],
)
def test_operators_that_forward_to_malloc_are_no_mismatch(load, flags):
    assert_clean(load(build.compile_library("providers/mismatches.cc", flags=flags), "none"))
