"""Each mistake gives one finding, and its fix gives none."""

import pytest
from cases import expect
from cases.workspace import ERAS, PROBES, api_version, builds

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("version", builds(*ERAS))]

SCRIPT = PROBES / "mistakes.py"

# probe: resource, creating function, releasing function
IN_PYTHON = {
    "input_name": ("allocator-block", "SessionGetInputName", "AllocatorFree"),
    "bound_outputs": ("allocator-block", "GetBoundOutputValues", "AllocatorFree"),
    "failed_call": ("OrtStatus", "SessionGetInputTypeInfo", "ReleaseStatus"),
    "run_output": ("OrtValue", "Run", "ReleaseValue"),
    "second_env": ("OrtEnv", "CreateEnv", "ReleaseEnv"),
    "heavy_session": ("OrtSession", "CreateSession", "ReleaseSession"),
}
IN_KERNELS = ["kernel_allocator", "pinned_arena", "kernel_buffer"]
FIXES = [f"{name}_fixed" for name in [*IN_PYTHON, *IN_KERNELS, "set_up"]]


def probe(workspace, name, version):
    """The result, or None once it is known to be rightly skipped."""
    result = workspace.probe(SCRIPT.name, name, version)
    if name.startswith(tuple(IN_KERNELS)) and api_version(version) < 15:
        return expect.skipped(result)
    return result


@pytest.mark.parametrize("name", IN_PYTHON)
def test_a_mistake_is_one_leak_at_the_callers_line(workspace, version, name):
    resource, created_by, release_with = IN_PYTHON[name]
    result = probe(workspace, name, version)
    finding = expect.one_finding(
        result,
        kind="leak",
        resource=resource,
        created_by=created_by,
        release_with=release_with,
        owner=SCRIPT.name,
    )
    assert finding["per_iteration"]["count"] == 1
    assert result["iterations"] <= expect.EXACT_ITERATIONS
    expect.starts_at(finding, SCRIPT, f"# {name}")


@pytest.mark.parametrize("name", [*FIXES, "input_name_freed_directly", "run_output_preallocated"])
def test_the_fix_is_clean(workspace, version, name):
    if result := probe(workspace, name, version):
        expect.clean(result)


def test_the_array_of_bound_outputs_is_one_pointer(workspace, version):
    expect.one_finding(probe(workspace, "bound_outputs", version), per_iteration=expect.rate(1, 8))


def test_what_a_session_keeps_alive_counts_as_its_bytes(workspace, version):
    finding = expect.one_finding(probe(workspace, "heavy_session", version))
    assert finding["per_iteration"]["bytes"] > 256 * 256 * 4


def test_a_kernels_allocator_is_reported_at_its_line(workspace, version):
    if result := probe(workspace, "kernel_allocator", version):
        finding = expect.one_finding(
            result,
            kind="leak",
            resource="OrtAllocator",
            created_by="KernelContext_GetAllocator",
            release_with="ReleaseAllocator",
            during="Run",
            owner="libops.so",
        )
        expect.starts_at(finding, "ops.c", "fault: Allocator")
        assert finding["stack"][0]["function"] == "get_allocator"
        assert finding["per_iteration"]["count"] == 1
        if api_version(version) == 32:
            assert finding["per_iteration"]["bytes"] == 88


def test_a_kernels_allocator_pins_the_sessions_arena(workspace, version):
    if result := probe(workspace, "pinned_arena", version):
        finding = expect.one_finding(result, kind="leak", resource="OrtAllocator")
        assert finding["per_iteration"]["count"] == 1
        assert 1_000_000 < finding["per_iteration"]["bytes"] < 2_000_000


def test_a_buffer_lost_inside_the_arena_is_seen(workspace, version):
    if result := probe(workspace, "kernel_buffer", version):
        finding = expect.one_finding(result, kind="leak", resource="allocator-block", owner="libops.so")
        expect.starts_at(finding, "ops.c", "fault: Buffer")
        assert finding["per_iteration"] == expect.rate(1, 4096)


def test_a_handle_lost_in_set_up_is_a_leak(workspace, version):
    expect.one_finding(probe(workspace, "set_up", version), kind="leak", resource="OrtValue", count=1)


def test_handles_that_pile_up_and_go_later_are_growth(workspace, version):
    result = probe(workspace, "piling_up", version)
    finding = expect.one_finding(result, kind="growth", resource="OrtValue", held_until="ReleaseValue")
    assert finding["per_iteration"]["count"] == 1
