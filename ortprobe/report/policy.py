"""Which findings fail: `fail_on`, suppressions and the baseline, applied to what was measured."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Literal, cast, get_args

from ortprobe.errors import UsageError
from ortprobe.report.baseline import apply_baseline
from ortprobe.report.data import OUTSTANDING_KINDS, Coverage, Evidence, Finding, Report, Result
from ortprobe.report.suppressions import Suppression

Level = Literal["growth", "piles", "leak"]
FailOn = Level | frozenset[Evidence]

FAIL_ON_CHOICES = (
    "growth, piles, leak, or a list of evidence from lost, rising, finalized and outstanding, such as "
    "lost,rising"
)
# The error of an `--interval` file. It is the last word if everything is killed, so it cannot be clean.
UNFINISHED = "the watch had not ended: it is still going on, or it was killed"
_CRASHED = "the process crashed, so it was not checked for leaks to the end"
_KNOWN_CRASH = "its crash or hang is known, so it was not checked for leaks"


def check_fail_on(value: object) -> FailOn:
    """Reads a level such as "growth", or evidence as in "lost,rising" or ["lost", "rising"]."""
    for level in get_args(Level):
        if isinstance(value, str) and value == level:
            return cast(Level, level)
    words = [word.strip() for word in value.split(",")] if isinstance(value, str) else value
    if isinstance(words, list | tuple | set | frozenset) and words:
        known = get_args(Evidence)
        if all(isinstance(word, str) and word in known for word in words):
            return frozenset(words)
    raise UsageError(f"fail_on cannot be {value!r}", f"use {FAIL_ON_CHOICES}")


def make_report(
    results: list[Result],
    *,
    suppressions: Iterable[Suppression] = (),
    fail_on: str | Collection[str] = "growth",
    baseline: Report | None = None,
    coverage: Coverage | None = None,
) -> Report:
    """The report on fresh results. Findings that are excused stay in it, with `fails` false."""
    report = Report(results, coverage=coverage)
    return apply_policy(report, suppressions=suppressions, fail_on=check_fail_on(fail_on), baseline=baseline)


def apply_policy(
    report: Report,
    *,
    suppressions: Iterable[Suppression] = (),
    fail_on: FailOn | None = None,
    baseline: Report | None = None,
) -> Report:
    """Decides which findings fail. Suppressions add to the report's own; the other two replace its own."""
    used = dict.fromkeys(suppressions, False)
    results = []
    for result in report.results:
        findings = [_reopened(finding, fail_on, baseline is not None) for finding in result.findings]
        decided = replace(result, findings=[_suppressed(f, result, used) for f in findings])
        decided = decided if baseline is None else apply_baseline(decided, baseline)
        results.append(_unfinished(decided, in_sweep=report.coverage is not None))
    unused = [f"unused suppression: {suppression}" for suppression, hit in used.items() if not hit]
    return replace(report, results=results, notes=list(dict.fromkeys([*report.notes, *unused])))


def as_unfinished(report: Report) -> Report:
    results = [replace(r, error=r.error or UNFINISHED) if r.running else r for r in report.results]
    return replace(report, results=results, error=UNFINISHED)


def _counts(finding: Finding, fail_on: FailOn) -> bool:
    """Whether a leak, growth or retained finding fails, before suppressions and the baseline."""
    if isinstance(fail_on, frozenset):
        # A list of evidence cannot excuse a finding that states none.
        return finding.evidence in fail_on if finding.evidence else finding.kind != "retained"
    return finding.kind in ("leak", fail_on) or (fail_on == "piles" and finding.is_pile)


def _reopened(finding: Finding, fail_on: FailOn | None, new_baseline: bool) -> Finding:
    """The finding with `fails` decided anew, as far as a new `fail_on` or baseline calls for it."""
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
    matching = [
        suppression for suppression in used if suppression.matches(finding, result.name, result.command)
    ]
    if not matching:
        return finding
    used.update(dict.fromkeys(matching, True))
    return replace(
        finding, fails=False, suppressed=True, suppression_reason=matching[0].reason, baseline=None
    )


def _unfinished(result: Result, *, in_sweep: bool) -> Result:
    """Makes a result with an excused crash inconclusive, since the probe never reached its teardown.

    A sweep provokes crashes, and every release has some. There the result counts as skipped.
    """
    if not any(f.kind == "crash" and not f.fails for f in result.findings):
        return result
    if in_sweep:
        return replace(result, error=None, skipped=True, notes=[_KNOWN_CRASH])
    return replace(result, error=result.error or _CRASHED)
