"""Reading suppressions, and what they match."""

from pathlib import Path

import pytest
from support import reports

from ortprobe.errors import UsageError
from ortprobe.report.data import Frame
from ortprobe.report.policy import make_report
from ortprobe.report.suppressions import load_suppressions, project_suppressions

FILE = '[[suppress]]\nresource = "OrtCustom*"\nowner = "libmyops.so"\nreason = "déjà vu"\n'
PROJECT = FILE.replace("suppress", "tool.ortprobe.suppress")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "text"), [("s.toml", FILE), ("pyproject.toml", PROJECT)])
def test_a_file_reads_the_same_however_it_was_saved(name, text, encoding, newline, tmp_path):
    (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    expected = load_suppressions({"resource": "OrtCustom*", "owner": "libmyops.so", "reason": "déjà vu"})
    assert load_suppressions(tmp_path / name) == expected
    if name == "pyproject.toml":
        assert project_suppressions(tmp_path / "tests" / "unit") == expected


def test_sources_can_be_mixed(tmp_path):
    (tmp_path / "s.toml").write_text(FILE, encoding="utf-8")
    ready = load_suppressions({"kind": "growth"})[0]
    loaded = load_suppressions([str(tmp_path / "s.toml"), {"during": "Run"}, ready])
    assert [suppression.patterns[0][0] for suppression in loaded] == ["resource", "during", "kind"]
    assert load_suppressions(None) == []
    with pytest.raises(UsageError, match="7 is not a suppression"):
        load_suppressions(7)


def test_only_the_nearest_project_counts_and_a_foreign_one_is_not_parsed(tmp_path):
    (tmp_path / "pyproject.toml").write_text(PROJECT, encoding="utf-8")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "pyproject.toml").write_text("[tool.other\n")
    assert project_suppressions(tmp_path / "inner") == []
    assert len(project_suppressions(tmp_path)) == 1
    (tmp_path / "pyproject.toml").write_text(PROJECT * 2, encoding="utf-8")
    assert len(project_suppressions(tmp_path)) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[suppress]]\nresorce = "x"', 'entry 1: unknown key "resorce"\n  did you mean "resource"'),
        ('[[suppress]]\ncreated-by = "x"', 'did you mean "created_by"'),
        ('[[supress]]\nresource = "x"', 'unknown key "supress"\n  did you mean "suppress"'),
        ('resource = "x"', r"each entry is a \[\[suppress\]\] table"),
        ('[[suppress]]\nreason = "noise"', "has no pattern"),
        ('[[suppress]]\nowner = ""', "owner is empty"),
        ('[[suppress]]\nowner = ["a", "b"]', "owner should be one string"),
        ('[[suppress]]\nkind = "leaks"', 'no kind "leaks"\n  did you mean "leak"'),
        ('[[suppress]]\nevidence = "raising"', 'no evidence "raising"\n  did you mean "rising"'),
        ('[[suppress]]\nevidence = "x"', "use one of lost, rising, finalized, outstanding"),
        ('suppress = ["OrtValue"]', "entry 1 is not a table"),
        ("[[suppress]]\nowner = lib*", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(text, message, tmp_path):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(UsageError, match=message) as caught:
        load_suppressions(tmp_path / "s.toml")
    assert "s.toml" in caught.value.problem


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ({"owner": "libonnxruntime.so*", "during": "Run"}, True),
        ({"owner": "libonnxruntime.so*", "during": "CreateSession"}, False),
        ({"owner": "libonnxruntime"}, False),
        ({"created_by": "operator new[]"}, True),
        ({"function": "ns::grow"}, True),
        ({"function": "main", "file": "main.c", "line": 20}, True),
        ({"function": "ns::grow", "line": 20}, False),
        ({"file": "src/*.c"}, True),
        ({"held_until": "exit"}, False),
        ({"detail": "weights.bin"}, True),
        ({"probe": "inference[m.onnx]"}, True),
        ({"probe": "session*"}, False),
    ],
)
def test_matching(patterns, expected):
    stack = (Frame("lib.so", "ns::grow(int)", "/ort/grow.cc", 7), Frame("app", "main", "/src/main.c", 20))
    finding = reports.heap_leak(created_by="operator new[]", detail="/m/weights.bin", stack=stack)
    assert load_suppressions(patterns)[0].matches(finding, "inference[m.onnx]") is expected


@pytest.mark.parametrize(
    ("pattern", "expected"), [("lost", ["lost"]), ("*ing", ["rising", "outstanding"]), ("l*", ["lost"])]
)
def test_evidence_is_matched(pattern, expected):
    (entry,) = load_suppressions({"evidence": pattern})
    every = ("lost", "rising", "outstanding", None)
    assert [each for each in every if entry.matches(reports.domain_leak(evidence=each))] == expected


def test_no_pattern_on_evidence_hides_misuse():
    assert not load_suppressions({"evidence": "*"})[0].matches(reports.double_release())


def test_a_file_from_the_first_release_still_matches():
    tensors = {"resource": "OrtValue", "created_by": "CreateTensorAsOrtValue", "during": None}
    findings = [
        reports.domain_leak(evidence="outstanding"),
        reports.heap_leak(evidence="lost"),
        reports.heap_leak(evidence="lost", offset=0x7B0000),
        reports.double_release(),
        reports.domain_leak(kind="growth", evidence="rising", **tensors),
    ]
    suppressions = load_suppressions(Path(__file__).with_name("suppressions-0.1.toml"))
    report = make_report([reports.result("p", *findings)], suppressions=suppressions)
    assert (report.verdict, report.notes) == ("clean", [])


def test_an_entry_for_growth_never_covers_a_leak():
    stopped = reports.server(reports.domain_leak(evidence="lost"))
    assert make_report([stopped], suppressions=load_suppressions({"kind": "growth"})).verdict == "failed"
