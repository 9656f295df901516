"""Misuse in probe scripts: each kind is named at the offending line, and the process survives to tell."""

import pytest
from cases import expect
from cases.workspace import PROBES, builds

pytestmark = pytest.mark.parametrize("version", builds("1.12.1"))

SCRIPT = PROBES / "misuse.py"


@pytest.mark.parametrize(
    ("name", "kind", "resource"),
    [
        ("double_release", "double-release", "OrtValue"),
        ("allocator_twice", "double-release", "OrtAllocator"),
        ("wrong_release", "wrong-release", "OrtTypeInfo"),
        ("borrowed_release", "borrowed-release", "OrtAllocator"),
        ("borrowed_child", "borrowed-release", "OrtTensorTypeAndShapeInfo"),
        ("use_after_release", "use-after-release", "OrtRunOptions"),
    ],
)
def test_misuse_is_one_finding_with_both_stacks(workspace, version, name, kind, resource):
    result = workspace.probe(SCRIPT.name, name, version)
    finding = expect.one_finding(result, kind=kind, resource=resource, owner=SCRIPT.name)
    expect.starts_at(finding, SCRIPT, f"# {name}")
    assert finding["other_stack"]
    assert result["exit_code"] == 0


def test_an_allocator_released_before_its_tensor(workspace, version):
    """The tensor's release then uses freed memory, so the process may well crash."""
    findings = workspace.probe(SCRIPT.name, "release_order", version)["findings"]
    (finding,) = [finding for finding in findings if finding["kind"] == "release-order"]
    assert finding["fails"]
    expect.starts_at(finding, SCRIPT, "# release_order")


def test_an_order_known_to_be_harmless_does_not_fail(workspace, version):
    result = workspace.probe(SCRIPT.name, "harmless_order", version)
    assert result["verdict"] == "clean"
    assert "release-order" in [finding["kind"] for finding in result["findings"]]


@pytest.mark.parametrize(
    "name", ["release_order_fixed", "binding_released_after_its_session", "reused_addresses"]
)
def test_correct_use_is_never_accused(workspace, version, name):
    expect.clean(workspace.probe(SCRIPT.name, name, version))
