"""Which findings fail: `fail_on`, suppressions and the baseline, applied to what was measured."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import get_args

from ortprobe.errors import UsageError
from ortprobe.report.data import Coverage, Evidence, FailOn, Finding, Report, Result
from ortprobe.report.messages import OUTSTANDING_KINDS
from ortprobe.report.policy.baseline import apply_baseline
from ortprobe.report.policy.suppressions import Suppression

_CRASHED = "the process crashed, so it was not checked for leaks to the end"
_KNOWN_CRASH = "its crash or hang is known, so it was not checked for leaks"
_NO_EVIDENCE = (
    "leaks and growth that have no evidence, as in a report from an older ortprobe, fail under any list of "
    "evidence; measure again to judge them by it"
)
FAIL_ON_CHOICES = "growth, leak, or a list of evidence from lost, rising and outstanding, such as lost,rising"


def check_fail_on(value: object) -> FailOn:
    """Reads "growth", "leak", or evidence as in "lost,rising" or ["lost", "rising"]."""
    if isinstance(value, str) and value in ("growth", "leak"):
        return "growth" if value == "growth" else "leak"
    words = [word.strip() for word in value.split(",")] if isinstance(value, str) else value
    if isinstance(words, list | tuple | set | frozenset) and words:
        known = get_args(Evidence)
        if all(isinstance(word, str) and word in known for word in words):
            return frozenset(words)
    raise UsageError(f"fail_on cannot be {value!r}", f"use {FAIL_ON_CHOICES}")


def judge(
    results: list[Result],
    *,
    suppressions: Iterable[Suppression] = (),
    fail_on: str | Collection[str] = "growth",
    baseline: Report | None = None,
    coverage: Coverage | None = None,
) -> Report:
    """The report on fresh results. Findings that are excused stay in it, with `fails` false."""
    report = Report(results, coverage=coverage)
    return rejudge(report, suppressions=suppressions, fail_on=check_fail_on(fail_on), baseline=baseline)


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
        judged = replace(result, findings=[_suppressed(f, result, used) for f in findings])
        judged = judged if baseline is None else apply_baseline(judged, baseline)
        results.append(_unfinished(judged, in_sweep=report.coverage is not None))
    notes = [note for note in report.notes if fail_on is None or note != _NO_EVIDENCE]
    if isinstance(fail_on, frozenset) and any(
        f.fails and _lacks_evidence(f) for f in Report(results).findings
    ):
        notes.append(_NO_EVIDENCE)
    notes += [f"unused suppression: {suppression}" for suppression, hit in used.items() if not hit]
    return replace(report, results=results, notes=list(dict.fromkeys(notes)))


def _lacks_evidence(finding: Finding) -> bool:
    return finding.evidence is None and finding.kind in ("leak", "growth")


def _counts(finding: Finding, fail_on: FailOn) -> bool:
    """Whether a leak, growth or retained finding fails, before suppressions and the baseline."""
    if isinstance(fail_on, frozenset):
        return finding.evidence in fail_on or _lacks_evidence(finding)
    return finding.kind in ("leak", fail_on)


def _reopened(finding: Finding, fail_on: FailOn | None, new_baseline: bool) -> Finding:
    if finding.suppressed:
        return finding
    if new_baseline and finding.baseline:
        finding = replace(finding, fails=True, baseline=None)
    if finding.kind not in OUTSTANDING_KINDS or fail_on is None:
        return finding
    if not _counts(finding, fail_on):
        return replace(finding, fails=False, baseline=None)
    return replace(finding, fails=finding.baseline != "known")


def _suppressed(finding: Finding, result: Result, used: dict[Suppression, bool]) -> Finding:
    matching = [suppression for suppression in used if suppression.covers(finding, result)]
    if not matching:
        return finding
    used.update(dict.fromkeys(matching, True))
    return replace(
        finding, fails=False, suppressed=True, suppression_reason=matching[0].reason, baseline=None
    )


def _unfinished(result: Result, *, in_sweep: bool) -> Result:
    """Excusing a crash does not make the probe clean: it never reached its teardown.

    A sweep provokes crashes, and every release has some. There it is a probe that the build cannot run.
    """
    if not any(f.kind == "crash" and not f.fails for f in result.findings):
        return result
    if in_sweep:
        return replace(result, error=None, skipped=True, notes=[_KNOWN_CRASH])
    return replace(result, error=result.error or _CRASHED)
