"""Faults planted in native code, each beside its fixed twin."""

import ctypes.util
from pathlib import Path

import pytest
from cases import expect
from cases.workspace import builds

from ortprobe.measure.probing import RARE_ITERATIONS

pytestmark = pytest.mark.slow

# operator: bytes lost at each run
HEAP = {"OneByte": 1, "Strdup": 7, "Asprintf": 21, "Realloc": 3000, "Getline": 301, "Memalign": 200}
HEAP |= {"Padded": 200, "Member": 200}
CACHES = ["Cache", "Padded", "Member"]
OTHERS = [
    "EveryFifth",
    "Cache",
    "Vector",
    "Mapping",
    "Descriptor",
    "Thread",
    "Allocator",
    "Buffer",
    "Scratch",
]
STATUSES = ["DroppedStatus", "ComputeError", "CreateError", "InferError"]


@pytest.fixture
def planted(workspace):
    return lambda name: workspace.probe("planted.py", name)


def assert_heap_leak(result, operator):
    finding = expect.one_finding(result, kind="leak", resource="heap", during="Run", owner="libops.so")
    assert finding["per_iteration"] == expect.rate(1, HEAP[operator])
    expect.starts_at(finding, "ops.c", f"fault: {operator}")


@pytest.mark.parametrize("name", [*HEAP, *OTHERS, *STATUSES, "InnerOp", "arena", "reload"])
def test_the_fixed_twin_is_clean(planted, name):
    result = planted(f"{name}_fixed")
    expect.clean(result)
    # A cheap step goes on, to meet a rare fault.
    assert name in CACHES or result["iterations"] % RARE_ITERATIONS <= expect.EXACT_ITERATIONS


@pytest.mark.parametrize("operator", HEAP)
def test_a_heap_leak_is_exact(planted, operator):
    result = planted(f"{operator}_faulty")
    assert_heap_leak(result, operator)
    # Its blocks are pointed into for 50 runs, and so may be a cache until then.
    assert operator == "Member" or result["iterations"] <= expect.EXACT_ITERATIONS


@pytest.mark.parametrize("version", builds("1.10.0", "1.16.3")[1:])
def test_one_byte_is_found_on_old_builds(workspace, version):
    assert_heap_leak(workspace.probe_alone("planted.py", "OneByte_faulty", version=version), "OneByte")
    expect.clean(workspace.probe_alone("planted.py", "OneByte_fixed", version=version))


@pytest.mark.downloads
@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc_minimal"])
@pytest.mark.parametrize("operator", ["OneByte", "Strdup", "Realloc"])
def test_heap_leaks_are_found_under_another_malloc(workspace, allocator, operator):
    library = ctypes.util.find_library(allocator)
    assert library, "install Debian's libjemalloc2 and libtcmalloc-minimal4"
    env = {"LD_PRELOAD": library}
    assert_heap_leak(workspace.probe_alone("planted.py", f"{operator}_faulty", env=env), operator)
    expect.clean(workspace.probe_alone("planted.py", f"{operator}_fixed", env=env))


@pytest.mark.downloads
@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc_minimal"])
def test_the_runtimes_own_blocks_are_exact_under_another_malloc(workspace, allocator):
    """These allocators do not route `new` through `malloc`."""
    library = ctypes.util.find_library(allocator)
    assert library, "install Debian's libjemalloc2 and libtcmalloc-minimal4"
    env = {"LD_PRELOAD": library}
    result = workspace.probe_alone("mistakes.py", "kernel_allocator", version="1.32.0", env=env)
    expect.one_finding(result, resource="OrtAllocator", per_iteration=expect.rate(1, 88))
    expect.clean(workspace.probe_alone("clean.py", "session_from_file", env=env))


def test_check_finds_what_a_kernel_leaks_on_its_first_run(workspace):
    def check(twin):
        return workspace.ortprobe("check", f"FirstRun.{twin}.onnx", "--custom-ops", "libops.so")

    # Each probe with a session shows it, and the one that makes a session for each run shows its rate.
    failing = check("faulty").failing
    assert {(each["evidence"], each["stack"][0]["line"]) for each in failing} == {
        ("lost", failing[0]["stack"][0]["line"])
    }
    (finding,) = [each for each in failing if each["per_iteration"]]
    assert (finding["kind"], finding["per_iteration"]) == ("leak", expect.rate(1, 50000))
    expect.starts_at(finding, "ops.c", "fault: FirstRun")
    assert check("fixed").returncode == 0


def test_a_leak_on_every_fifth_run(planted):
    finding = expect.one_finding(
        planted("EveryFifth_faulty"), kind="leak", resource="heap", owner="libops.so"
    )
    assert finding["per_iteration"] == pytest.approx(expect.rate(0.2, 20), rel=0.1)
    expect.starts_at(finding, "ops.c", "fault: EveryFifth")


@pytest.mark.parametrize("operator", ["Cache", "Vector"])
def test_a_container_that_the_kernel_frees_is_growth(planted, operator):
    finding = expect.one_finding(
        planted(f"{operator}_faulty"),
        kind="growth",
        resource="heap",
        held_until="ReleaseSession",
        owner="libops.so",
    )
    expect.starts_at(finding, "ops.c", f"fault: {operator}")
    assert 32 <= finding["per_iteration"]["bytes"] <= 128


def test_growth_passes_when_only_leaks_fail(workspace):
    result = workspace.probe_alone("planted.py", "Cache_faulty", "--fail-on", "leak")
    assert result["verdict"] == "clean"
    assert [finding["fails"] for finding in result["findings"] if finding["kind"] == "growth"] == [False]


@pytest.mark.parametrize(
    ("operator", "resource"), [("Mapping", "mapping"), ("Descriptor", "fd"), ("Thread", "thread")]
)
def test_a_resource_of_the_operating_system(planted, operator, resource):
    finding = expect.one_finding(
        planted(f"{operator}_faulty"), kind="leak", resource=resource, during="Run", owner="libops.so"
    )
    assert finding["per_iteration"]["count"] == 1
    expect.starts_at(finding, "ops.c", f"fault: {operator}")
    if resource != "thread":
        assert Path(finding["detail"]).name == "table.bin"
    if resource == "mapping":
        assert finding["per_iteration"]["bytes"] == 8192


def test_a_scratch_buffer(planted):
    finding = expect.one_finding(
        planted("Scratch_faulty"),
        kind="leak",
        resource="allocator-block",
        created_by="KernelContext_GetScratchBuffer",
    )
    assert finding["per_iteration"] == expect.rate(1, 4096)
    expect.starts_at(finding, "ops.c", "fault: Scratch")


def test_arena_growth_with_no_handle_behind_it(planted):
    failing = [finding for finding in planted("arena_faulty")["findings"] if finding["fails"]]
    assert {finding["kind"] for finding in failing} == {"growth"}
    arena = [finding["per_iteration"]["bytes"] for finding in failing if finding["resource"] == "arena"]
    assert arena == [16 * 64 * 4]


def test_an_inner_operator_and_its_kernel_info(planted):
    failing = [finding for finding in planted("InnerOp_faulty")["findings"] if finding["fails"]]
    assert sorted(
        (each["kind"], each["resource"], each["release_with"], each["owner"]) for each in failing
    ) == [
        ("leak", "OrtKernelInfo", "ReleaseKernelInfo", "libops.so"),
        ("leak", "OrtOp", "ReleaseOp", "libops.so"),
    ]


def test_a_status_that_the_kernel_drops_is_the_kernels(planted):
    finding = expect.one_finding(
        planted("DroppedStatus_faulty"), kind="leak", resource="OrtStatus", owner="libops.so"
    )
    expect.starts_at(finding, "ops.c", "fault: DroppedStatus")


def test_a_status_that_is_returned_and_lost_is_the_runtimes(planted):
    result = planted("InferError_faulty")
    runtime = Path(result["runtimes"][0]["path"]).name
    finding = expect.one_finding(result, kind="leak", resource="OrtStatus", owner=runtime)
    expect.starts_at(finding, "ops.c", "fault: InferError")


@pytest.mark.parametrize(
    "name", ["ComputeError_faulty", "CreateError_faulty", "refused_registration", "refused_old_registration"]
)
def test_a_status_that_is_returned_and_freed_is_clean(planted, name):
    expect.clean(planted(name))


def test_a_status_passed_through_to_the_caller_counts_once(planted):
    finding = expect.one_finding(
        planted("refused_old_registration_dropped"), kind="leak", resource="OrtStatus"
    )
    assert finding["per_iteration"]["count"] == 1
    assert finding["owner"] == "planted.py"


def test_memory_lost_at_each_unload_is_named_after_the_library_has_gone(planted):
    finding = expect.one_finding(
        planted("reload_forgetting_table"), kind="leak", resource="heap", owner="libforget_table.so"
    )
    assert finding["per_iteration"] == expect.rate(1, 48)
    expect.starts_at(finding, "ops_reload.c", "fault: FORGET_TABLE")


def test_a_handle_lost_at_each_unload(planted):
    finding = expect.one_finding(
        planted("reload_forgetting_domain"),
        kind="leak",
        resource="OrtCustomOpDomain",
        owner="libforget_domain.so",
    )
    assert finding["per_iteration"]["count"] == 1
    expect.starts_at(finding, "ops_reload.c", "fault: FORGET_DOMAIN")


def test_a_library_left_loaded_is_named(planted):
    def libraries(name):
        return [
            Path(each["detail"]).name for each in planted(name)["findings"] if each["resource"] == "library"
        ]

    assert libraries("library_left_loaded") == ["libreload.so"]
    assert libraries("reload_fixed") == []


def test_check_finds_a_kernels_fault_from_the_model_and_the_library(workspace):
    done = workspace.ortprobe(
        "check", "Allocator.faulty.onnx", "--custom-ops", "libops.so", "--only", "inference"
    )
    assert done.returncode == 1
    finding = expect.one_finding(done.results[0], kind="leak", resource="OrtAllocator")
    assert f"ops.c:{finding['stack'][0]['line']}" in done.output
    assert "ReleaseAllocator" in done.output
