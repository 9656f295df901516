"""Which findings fail."""

import pytest
from support.reports import domain_leak, heap_leak, result

from ortprobe.analysis.policy.fail_on import judge, rejudge
from ortprobe.analysis.policy.suppressions import load_suppressions
from ortprobe.model.report import Finding
from ortprobe.util.errors import UsageError


def test_growth_fails_unless_only_leaks_should():
    results = [result("p", domain_leak(kind="growth"), heap_leak())]
    assert [finding.fails for finding in judge(results).findings] == [True, True]
    lenient = judge(results, fail_on="leak")
    assert [finding.fails for finding in lenient.findings] == [False, True]
    assert rejudge(lenient) == lenient
    assert rejudge(lenient, fail_on="growth") == judge(results)
    with pytest.raises(UsageError, match="'leaks'"):
        judge(results, fail_on="leaks")


def test_a_suppressed_finding_stays_and_an_unused_suppression_is_noted():
    suppressions = load_suppressions(
        [{"resource": "OrtCustom*", "reason": "theirs"}, {"owner": "libgone.so"}]
    )
    report = judge([result("p", domain_leak())], suppressions=suppressions)
    assert report.verdict == "clean"
    assert report.findings == [domain_leak(fails=False, suppressed=True, suppression_reason="theirs")]
    assert report.notes == ['unused suppression: owner = "libgone.so" (suppress=)']
    assert rejudge(report, fail_on="growth") == report


def test_retained_memory_does_not_keep_a_stale_suppression_alive():
    results = [result("p", heap_leak(kind="retained", fails=False))]
    assert judge(results, suppressions=load_suppressions({"resource": "heap"})).notes
    assert not judge(results, suppressions=load_suppressions({"kind": "retained"})).notes


def test_an_excused_crash_is_not_clean():
    results = [result("p", Finding("crash", None, during="Run"))]
    assert judge(results, suppressions=load_suppressions({"kind": "crash"})).verdict == "inconclusive"
    assert judge(results, baseline=judge(results)).verdict == "inconclusive"


def test_a_new_baseline_replaces_the_old_one():
    results = [result("p", domain_leak())]
    excused = judge(results, baseline=judge(results))
    assert excused.verdict == "clean"
    assert rejudge(excused, baseline=judge([result("p")])).findings == [domain_leak(baseline="new")]
