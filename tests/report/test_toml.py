"""A printed suppression silences its own finding and no other."""

import pytest
from support import reports
from support.reports import domain_leak, heap_leak, result

from ortprobe.report.data import Frame, Report
from ortprobe.report.formats import toml
from ortprobe.report.policy import make_report
from ortprobe.report.suppressions import load_suppressions


def printed(results, folder):
    (folder / "s.toml").write_text(toml.render(Report(results)), encoding="ascii")
    return load_suppressions(folder / "s.toml")


def through(*frames, **changes):
    return domain_leak(
        stack=tuple(Frame("lib.so", name, "/src/a.c", line) for name, line in frames), **changes
    )


@pytest.mark.parametrize(
    "findings",
    [
        [domain_leak(), heap_leak(), reports.double_release()],
        [through(("f", 1)), through(("f", 2))],
        [through(("make", 1), ("a", 5)), through(("make", 1), ("b", 9))],
        [heap_leak(offset=1), heap_leak(offset=2)],
        [domain_leak(owner=owner, stack=()) for owner in ("lib*.so", "lib[a].so", "liba.so", "lib?.so")],
        [domain_leak(resource="mapping", detail=path) for path in ("/m/a.bin", "/m/b.bin")],
    ],
    ids=["unlike", "lines", "callers", "offsets", "globs", "paths"],
)
def test_each_entry_matches_exactly_one_finding(findings, tmp_path):
    matches = [
        [s.matches(finding) for finding in findings] for s in printed([result("p", *findings)], tmp_path)
    ]
    assert [sum(row) for row in matches] == [1] * len(findings)
    assert [sum(column) for column in zip(*matches, strict=True)] == [1] * len(findings)


def test_an_entry_outlives_an_edit_and_covers_every_probe(tmp_path):
    (suppression,) = printed([result(name, through(("f", 1))) for name in "ab"], tmp_path)
    assert suppression.matches(through(("f", 99)), "c")


@pytest.mark.parametrize("name", reports.AWKWARD_NAMES.values(), ids=reports.AWKWARD_NAMES)
def test_names_stay_text(name, tmp_path):
    results = reports.named(name).results[:-1]  # the last has nothing that fails
    report = make_report(results, suppressions=printed(results, tmp_path))
    assert all(finding.suppressed for finding in report.findings)
    assert report.notes == []


def test_one_line_that_several_calls_lead_to_needs_one_entry(tmp_path):
    def by(call, line=41):
        stack = (Frame("lib.so", "Compute", "/src/a.c", line, line), Frame("libonnxruntime.so", call))
        return result(call, domain_leak(during=call, stack=stack))

    results = [by("Run"), by("RunWithBinding"), by("RunAsync", line=42)]
    matches = [[s.matches(r.findings[0]) for r in results] for s in printed(results, tmp_path)]
    assert matches == [[True, True, False], [False, False, True]]


def test_an_open_handle_gets_an_entry_only_if_it_fails(tmp_path):
    results = [result("p", reports.open_session())]
    assert printed(results, tmp_path) == []
    suppressions = printed(make_report(results, fail_on="outstanding").results, tmp_path)
    assert make_report(results, fail_on="outstanding", suppressions=suppressions).verdict == "clean"
