"""What looks like a leak from outside is told apart, with the reason."""

import pytest
from cases import expect
from cases.workspace import builds

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("version", builds("1.20.1"))]


def growth_until_the_session_goes(result, hint):
    """Bytes per iteration, over findings that must all be the session's and give the hint."""
    failing = [finding for finding in result["findings"] if finding["fails"]]
    assert {(finding["kind"], finding["held_until"]) for finding in failing} == {("growth", "ReleaseSession")}
    assert all(hint in (finding["hint"] or "") for finding in failing), [
        finding["hint"] for finding in failing
    ]
    assert len(failing) == 1, "one cause is one finding"
    return failing[0]["per_iteration"]["bytes"]


def test_pages_that_glibc_keeps_get_a_note(workspace, version):
    result = workspace.probe("not_leaks.py", "resident_memory", version)
    expect.clean(result)
    assert any("glibc" in note for note in result["notes"]), result["notes"]


def test_resident_memory_that_keeps_rising_gets_a_note_with_each_likely_cause(workspace, version):
    result = workspace.probe("not_leaks.py", "rising_resident_memory", version)
    expect.clean(result)
    (note,) = (note for note in result["notes"] if note.startswith("RSS grew by"))
    assert "Python objects" in note
    assert "glibc keeps freed pages" in note


def test_what_the_first_session_leaves_is_retained(workspace, version):
    result = workspace.probe("not_leaks.py", "first_session", version)
    expect.clean(result)
    assert result["findings"]
    assert not any(
        finding["fails"] or finding["resource"].startswith("Ort") for finding in result["findings"]
    )
    assert sum(finding["bytes"] or 0 for finding in result["findings"]) > 1_000_000


@pytest.mark.parametrize("name", ["new_shapes", "new_lengths"])
def test_each_new_shape_adds_a_memory_pattern(workspace, version, name):
    result = workspace.probe("not_leaks.py", name, version)
    assert 100 < growth_until_the_session_goes(result, "DisableMemPattern") < 1000


@pytest.mark.parametrize("name", ["new_lengths_without_pattern", "repeating_shapes", "larger_inputs"])
def test_bounded_shapes_are_clean(workspace, version, name):
    expect.clean(workspace.probe("not_leaks.py", name, version))


def test_profiling_keeps_its_events(workspace, version):
    result = workspace.probe("not_leaks.py", "profiling", version)
    assert 800 < growth_until_the_session_goes(result, "rofiling") < 4000
