"""Which findings fail."""

import pytest
from support.reports import domain_leak, double_release, heap_leak, kept_outputs, open_session, result

from ortprobe.errors import UsageError
from ortprobe.report.data import Finding
from ortprobe.report.policy import apply_policy, check_fail_on, make_report
from ortprobe.report.suppressions import load_suppressions


def test_growth_fails_unless_only_leaks_should():
    results = [result("p", domain_leak(kind="growth"), heap_leak())]
    assert [finding.fails for finding in make_report(results).findings] == [True, True]
    lenient = make_report(results, fail_on="leak")
    assert [finding.fails for finding in lenient.findings] == [False, True]
    assert apply_policy(lenient) == lenient
    assert apply_policy(lenient, fail_on="growth") == make_report(results)
    with pytest.raises(UsageError, match="'leaks'"):
        make_report(results, fail_on="leaks")


def test_a_suppressed_finding_stays_and_an_unused_suppression_is_noted():
    suppressions = load_suppressions(
        [{"resource": "OrtCustom*", "reason": "theirs"}, {"owner": "libgone.so"}]
    )
    report = make_report([result("p", domain_leak())], suppressions=suppressions)
    assert report.verdict == "clean"
    assert report.findings == [domain_leak(fails=False, suppressed=True, suppression_reason="theirs")]
    assert report.notes == ['unused suppression: owner = "libgone.so" (suppress=)']
    assert apply_policy(report, fail_on="growth") == report


def test_retained_memory_does_not_keep_a_stale_suppression_alive():
    results = [result("p", heap_leak(kind="retained", fails=False))]
    assert make_report(results, suppressions=load_suppressions({"resource": "heap"})).notes
    assert not make_report(results, suppressions=load_suppressions({"kind": "retained"})).notes


def test_an_excused_crash_is_not_clean():
    results = [result("p", Finding("crash", None, during="Run"))]
    assert make_report(results, suppressions=load_suppressions({"kind": "crash"})).verdict == "inconclusive"
    assert make_report(results, baseline=make_report(results)).verdict == "inconclusive"


def test_a_new_baseline_replaces_the_old_one():
    results = [result("p", domain_leak())]
    excused = make_report(results, baseline=make_report(results))
    assert excused.verdict == "clean"
    assert apply_policy(excused, baseline=make_report([result("p")])).findings == [
        domain_leak(baseline="new")
    ]


EVERY_SORT = {
    "lost": domain_leak(evidence="lost"),
    "rising leak": heap_leak(evidence="rising"),
    "singleton": open_session(kind="leak", fails=True),
    "growth": kept_outputs(fails=True, at_fault="caller", held_until="exit"),
    "given back": kept_outputs(fails=True, at_fault="caller", held_until="ReleaseValue"),
    "cache": heap_leak(kind="growth", evidence="rising", at_fault="plugin"),
    "binding's": kept_outputs(fails=True, at_fault="binding"),
    "finalized": kept_outputs(fails=True, evidence="finalized"),
    "open": open_session(),
    "one-time": heap_leak(kind="retained", fails=False),
    "misuse": double_release(),
    "harmless": double_release(kind="release-order", fails=False),
}
RISING = {"rising leak", "growth", "given back", "cache", "binding's"}
FAILING = {
    "growth": {"lost", "singleton", "finalized", "misuse"} | RISING,
    "piles": {"lost", "rising leak", "singleton", "growth", "finalized", "misuse"},
    "leak": {"lost", "rising leak", "singleton", "misuse"},
    "lost": {"lost", "misuse"},
    "lost,rising": {"lost", "misuse"} | RISING,
    "outstanding": {"singleton", "open", "misuse"},
}


def failing(report):
    return {name for name, finding in zip(EVERY_SORT, report.findings, strict=True) if finding.fails}


@pytest.mark.parametrize("first", FAILING)
def test_what_fails_depends_only_on_the_last_fail_on(first):
    report = make_report([result("p", *EVERY_SORT.values())], fail_on=first)
    assert failing(report) == FAILING[first]
    assert apply_policy(report) == report
    assert {then: failing(apply_policy(report, fail_on=check_fail_on(then))) for then in FAILING} == FAILING


@pytest.mark.parametrize(
    "value", ["rising, lost", ["lost", "rising"], ("rising", "lost"), {"lost", "rising"}]
)
def test_a_list_has_several_spellings(value):
    assert failing(make_report([result("p", *EVERY_SORT.values())], fail_on=value)) == FAILING["lost,rising"]


@pytest.mark.parametrize(
    "value", ["", "lost,", "leak,rising", "Lost", [], ["leak"], [["lost"]], None, b"lost"]
)
def test_a_bad_list_is_refused_with_the_choices(value):
    with pytest.raises(UsageError, match="lost, rising, finalized and outstanding"):
        check_fail_on(value)


def test_a_finding_without_evidence_is_not_excused_by_a_list():
    old = make_report([result("p", domain_leak(), domain_leak(kind="growth"))], fail_on="leak")
    report = apply_policy(old, fail_on=check_fail_on("lost"))
    assert [finding.fails for finding in report.findings] == [True, True]
    assert apply_policy(report, fail_on="leak") == old


def test_an_open_handle_that_fails_can_be_excused():
    results = [result("p", open_session())]
    strict = make_report(results, fail_on="outstanding")
    assert strict.verdict == "failed"
    suppressions = load_suppressions({"resource": "OrtSession"})
    assert make_report(results, fail_on="outstanding", suppressions=suppressions).verdict == "clean"
    assert make_report(results, fail_on="outstanding", baseline=strict).verdict == "clean"
    more = make_report([result("p", open_session(count=2))], fail_on="outstanding", baseline=strict)
    assert more.findings[0].baseline == "worse"
