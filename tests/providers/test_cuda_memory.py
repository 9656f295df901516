"""A program's own CUDA calls, over a stand-in driver, with cudart as a library and linked statically."""

import functools

import pytest
from support import build, standins
from support.watching import assert_clean, faults, installed_runtime, link_flags, only_fault, watch

pytestmark = pytest.mark.slow

TIMES = 50
MB = 1 << 20
MEMORY = "cuda-device-memory"

# The cases of cuda_program.c: the resource that each loses at every call, and how many bytes of it.
LEAKS = {
    "per_thread_stream": (MEMORY, MB),
    "async": (MEMORY, MB),
    "managed": (MEMORY, MB),
    "pitch": (MEMORY, 1024 * 7),
    "graph": ("cudaGraphExec_t", 0),
    "volume": (MEMORY, 512 * 3 * 5),
    "array_1d": ("cudaArray_t", 100 * 8),
    "array_3d": ("cudaArray_t", 100 * 3 * 5 * 8),
    "sparse_array": ("cudaArray_t", 0),
    "mipmap": ("cudaMipmappedArray_t", 100 * 3 * 8),
    "driver_array": ("cudaArray_t", 100 * 3 * 2 * 2),
    "driver_array_3d": ("cudaArray_t", 100 * 3 * 5 * 4 * 4),
    "entry_point": (MEMORY, MB),
    "mapped": ("cuda-mapped-memory", MB),
    "retained_handle": ("CUmemGenericAllocationHandle", 0),
    "capture": ("cudaGraph_t", 0),
    "freed_on_another_device": (MEMORY, MB),
}
# In this order, no faulty case ends the context in which an earlier one has lost its memory.
FAULTY_CONTEXTS = [
    "released_context",
    "destroyed_context",
    "reset_of_another_device",
    "reset_spares_pools",
    "reset",
]
CUDART = pytest.mark.parametrize("cudart", ["shared", "static"])


@functools.cache
def driver():
    flags = ["-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete"]
    return build.compile_library("providers/cuda_driver.c", flags=flags, name="libcuda.so.1")


@functools.cache
def program(cudart):
    sources, flags = ["providers/cuda_program.c"], standins.linking(driver())
    if cudart == "static":
        sources.append("providers/cuda_runtime.c")
    else:
        flags += standins.linking(build.compile_library("providers/cuda_runtime.c", name="libcudart.so"))
    return build.compile_program(sources, flags=[*flags, *link_flags(installed_runtime())])


def run(cudart, cases, *, faulty=False):
    return watch(program(cudart), *cases, env={"PROVIDER_FAULTY": 1 if faulty else None})


def losses(done, cases):
    """Each finding, under the name of the case that is in its stack."""
    found = []
    for finding in faults(done):
        (case,) = {frame["function"] for frame in finding["stack"]} & set(cases)
        assert (finding["kind"], finding["count"]) == ("leak", TIMES), case
        found.append((case, (finding["resource"], (finding["bytes"] or 0) / TIMES)))
    assert done.returncode == 1
    return sorted(found)


@CUDART
def test_each_leak_is_found_with_its_bytes(cudart):
    assert losses(run(cudart, LEAKS, faulty=True), LEAKS) == sorted(LEAKS.items())


def test_device_memory_is_listed_apart_from_rss():
    leaked, freed = (run("shared", ["async"], faulty=faulty).results[0]["memory"] for faulty in (True, False))
    assert leaked["device"] == {"peak": TIMES * MB, "end": TIMES * MB, "arena_used": 0}
    assert leaked["end"]["rss"] == pytest.approx(freed["end"]["rss"], abs=TIMES * MB)
    assert not freed["device"] or freed["device"]["end"] == 0


@CUDART
def test_the_fixed_twins_are_clean(cudart):
    done = run(cudart, LEAKS)
    assert_clean(done)
    blocks = sum(resource == MEMORY for resource, _ in LEAKS.values())
    assert done.results[0]["counts"][MEMORY]["released"] == TIMES * blocks


@CUDART
def test_the_end_of_a_context_frees_what_was_made_in_it(cudart):
    assert_clean(
        run(cudart, ["released_context", "many_contexts", "destroyed_context", "reset_spares_pools"])
    )
    assert_clean(run(cudart, ["reset", "reset_of_another_device"]))


@CUDART
def test_the_end_of_a_context_frees_nothing_else(cudart):
    found = losses(run(cudart, FAULTY_CONTEXTS, faulty=True), FAULTY_CONTEXTS)
    assert found == sorted((case, (MEMORY, MB)) for case in FAULTY_CONTEXTS)


def test_a_reset_with_no_driver_to_ask(load):
    libraries = standins.linking(standins.library("libcudart.so.1", {"cudaMallocPitch", "cudaDeviceReset"}))
    provider = build.compile_library("providers/cuda_reset.c", flags=libraries)
    assert [f for f in faults(load(provider)) if f["resource"] == MEMORY] == []
    found = [f for f in faults(load(provider, faulty=True)) if f["resource"] == MEMORY]
    # This stand-in gives no pitch, so the width counts.
    assert [(f["count"], f["bytes"] < MB) for f in found] == [(3, True)]


def test_nvidias_libraries_may_keep_what_their_own_cudart_allocates(load):
    def library(name):
        flags = ["-Wl,--no-as-needed", *standins.linking(driver()), f"-Wl,--version-script={exports}"]
        return build.compile_library(sources, flags=[*flags, "-Wl,-z,nodelete"], name=name)

    sources = ["providers/nvidia_cache.c", "providers/cuda_runtime.c"]
    exports = standins.source_file("exports.map", "{ global: RegisterCustomOps; local: *; };")
    assert_clean(load(library("libcudnn_engines.so")))
    only_fault(load(library("libmy_operators.so")), resource=MEMORY, count=3, bytes=3 * 4096)
