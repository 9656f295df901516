"""Which findings fail: `fail_on`, suppressions and the baseline, applied to what was measured."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ortprobe.analysis.policy.baseline import apply_baseline
from ortprobe.analysis.policy.suppressions import Suppression
from ortprobe.model.report import FailOn, Finding, Report, Result
from ortprobe.util.errors import UsageError

_CRASHED = "the process crashed, so it was not checked for leaks to the end"


def check_fail_on(value: object) -> FailOn:
    if value == "growth":
        return "growth"
    if value == "leak":
        return "leak"
    raise UsageError(f"fail_on cannot be {value!r}", 'use "growth" to fail on leaks and growth, or "leak"')


def judge(
    results: list[Result],
    *,
    suppressions: Iterable[Suppression] = (),
    fail_on: str = "growth",
    baseline: Report | None = None,
) -> Report:
    """The report on fresh results. Findings that are excused stay in it, with `fails` false."""
    return rejudge(
        Report(results), suppressions=suppressions, fail_on=check_fail_on(fail_on), baseline=baseline
    )


def rejudge(
    report: Report,
    *,
    suppressions: Iterable[Suppression] = (),
    fail_on: FailOn | None = None,
    baseline: Report | None = None,
) -> Report:
    """Judge a report further. Suppressions add to its own; `fail_on` and `baseline` replace its own."""
    used = dict.fromkeys(suppressions, False)
    results = []
    for result in report.results:
        findings = [_reopened(finding, fail_on, baseline is not None) for finding in result.findings]
        judged = replace(result, findings=[_suppressed(f, result.name, used) for f in findings])
        results.append(_doubted(judged if baseline is None else apply_baseline(judged, baseline)))
    unused = [f"unused suppression: {suppression}" for suppression, hit in used.items() if not hit]
    return replace(report, results=results, notes=list(dict.fromkeys([*report.notes, *unused])))


def _reopened(finding: Finding, fail_on: FailOn | None, new_baseline: bool) -> Finding:
    if finding.suppressed:
        return finding
    if new_baseline and finding.baseline:
        finding = replace(finding, fails=True, baseline=None)
    if finding.kind != "growth" or fail_on is None:
        return finding
    if fail_on == "leak":
        return replace(finding, fails=False, baseline=None)
    return replace(finding, fails=finding.baseline != "known")


def _suppressed(finding: Finding, probe: str, used: dict[Suppression, bool]) -> Finding:
    matching = [suppression for suppression in used if suppression.matches(finding, probe)]
    if not matching:
        return finding
    used.update(dict.fromkeys(matching, True))
    return replace(
        finding, fails=False, suppressed=True, suppression_reason=matching[0].reason, baseline=None
    )


def _doubted(result: Result) -> Result:
    """Excusing a crash does not make the probe clean: it never reached its teardown."""
    if result.error is None and any(f.kind == "crash" and not f.fails for f in result.findings):
        return replace(result, error=_CRASHED)
    return result
