"""Comparing findings with those of an earlier report: new, worse or known."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ortprobe.report.data import MEASURED_IN_BYTES, OUTSTANDING_KINDS, Finding, Report, Result, Standing
from ortprobe.report.identity import Identity, identity, match, site, stable_module

# A rebuild pads a struct or lengthens a path.
_MEMORY_SLACK = 1.1
# A handle's bytes are only a lower bound on what it keeps alive, and follow the runtime's internals.
_HANDLE_SLACK = 1.5
# A rate that is not whole depends on where the run stopped: every fifth iteration reads as 0.2 or 0.25.
_UNEVEN_SLACK = 1.34
_GRAVITY = ("retained", "growth", "leak")


@dataclass
class _Cause:
    """Findings with the same source lines, which an optimiser may spread over several addresses."""

    indices: list[int]
    findings: list[Finding]


def apply_baseline(result: Result, baseline: Report) -> Result:
    """Mark each failing finding as new, worse or known. Known ones stop failing."""
    if result.verdict != "failed":
        return result
    outcomes = [_standings(result.findings, old.findings) for old in _counterparts(result, baseline)]
    best = min(outcomes, key=lambda found: sum(s != "known" for s in found.values()), default={})
    findings = list(result.findings)
    for index, finding in enumerate(findings):
        if finding.fails:
            standing = best.get(index, "new")
            findings[index] = replace(finding, baseline=standing, fails=standing != "known")
    return replace(result, findings=findings)


def _counterparts(result: Result, baseline: Report) -> list[Result]:
    """The earlier results of the same probe or program, on the same build if the baseline has it."""
    old = baseline.results
    if result.pid is None:
        found = [r for r in old if r.name == result.name]
        found = found or [r for r in old if _probe(r.name) == _probe(result.name)]
        # A probe has its model in its name only when there are several.
        found = found or [r for r in old if _bare(r.name) == result.name or r.name == _bare(result.name)]
    else:
        found = [r for r in old if _program(r) == _program(result)]
    versions = [runtime.version for runtime in result.runtimes]
    same_version = [r for r in found if [runtime.version for runtime in r.runtimes] == versions]
    return [r for r in same_version if r.runtimes == result.runtimes] or same_version or found


def _probe(name: str) -> str:
    """A probe's name without the folders of its script or model."""
    return re.sub(r"[^\s\[(:]*/", "", name)


def _bare(name: str) -> str:
    return name.partition("[")[0]


def _program(result: Result) -> str | None:
    """A watched program without its folder, arguments and process id, which change from run to run."""
    name = re.sub(rf"[\s:#(\[]*(pid\W?)?\b{result.pid}\b[\]):]*", " ", result.name)
    return stable_module(next(iter(name.split()), "").strip("'\""))


def _causes(findings: list[Finding]) -> dict[Identity, list[_Cause]]:
    """Groups findings into causes, by identity. One-time memory is left out."""
    merged: dict[Identity, dict[object, _Cause]] = defaultdict(dict)
    for index, finding in enumerate(findings):
        if finding.kind == "retained" and finding.evidence is None:
            continue
        lines = tuple((frame.function, frame.file, frame.line) for frame in finding.stack)
        key = (finding.kind, lines) if finding.stack and finding.stack[0].line else index
        cause = merged[identity(finding)].setdefault(key, _Cause([], []))
        cause.indices.append(index)
        cause.findings.append(finding)
    return {key: list(causes.values()) for key, causes in merged.items()}


def _standings(findings: list[Finding], earlier: list[Finding]) -> dict[int, Standing]:
    """The standing of each finding, by index. An old cause excuses one present cause at most."""
    old_causes = _causes(earlier)
    standings: dict[int, Standing] = {}
    for key, causes in _causes(findings).items():
        old = old_causes.get(key, [])
        pairs = _pair(causes, old)
        spare = _spare(old[index] for index in sorted(set(range(len(old))) - set(pairs.values())))
        for index, cause in enumerate(causes):
            standing = _standing(cause, old[pairs[index]], spare) if index in pairs else "new"
            standings.update(dict.fromkeys(cause.indices, standing))
    return standings


def _pair(causes: list[_Cause], old: list[_Cause]) -> dict[int, int]:
    return match(
        [cause.findings[0] for cause in causes],
        [cause.findings[0] for cause in old],
        lambda index, old_index: _is_worse(causes[index].findings, old[old_index].findings),
    )


def _spare(unclaimed: Iterable[_Cause]) -> dict[str | None, list[_Cause]]:
    """The old causes without a source line, by function. A rebuild may have merged them into others."""
    spare = defaultdict(list)
    for cause in unclaimed:
        if not any(frame.line for frame in cause.findings[0].stack[:1]):
            spare[site(cause.findings[0])[0]].append(cause)
    return spare


def _standing(cause: _Cause, before: _Cause, spare: dict[str | None, list[_Cause]]) -> Standing:
    """Compares a cause with its match, to which it adds `spare` causes as far as that helps."""
    allowance = list(before.findings)
    function = site(before.findings[0])[0]
    while _is_worse(cause.findings, allowance):
        near = (spare.get(function), spare.get(None)) if function else spare.values()
        extra = next(filter(None, near), None)
        if extra is None:
            return "worse"
        allowance += extra.pop().findings
    return "known"


def _is_graver(now: Finding, before: Finding) -> bool:
    """Whether its kind has become graver, or what passed on its evidence has other evidence that fails."""
    if before.evidence is None and now.evidence is not None:
        return False  # the earlier report does not say
    if now.kind != before.kind:
        return _GRAVITY.index(now.kind) > _GRAVITY.index(before.kind)
    passed = not (before.fails or before.suppressed or before.baseline)
    return passed and before.evidence != now.evidence


def _is_worse(now: list[Finding], before: list[Finding]) -> bool:
    """Whether a cause has become graver or larger. Rates are compared where both runs have one."""
    if all(_is_graver(now[0], finding) for finding in before):
        return True
    if now[0].kind == "over-budget":
        return _amount(now, False)[1] > _amount(before, False)[1] * _MEMORY_SLACK
    by_rate = all(any(finding.per_iteration for finding in side) for side in (now, before))
    if not by_rate and now[0].kind not in OUTSTANDING_KINDS:
        return False  # a fault happens as often as the run is long
    (count, size), (old_count, old_size) = _amount(now, by_rate), _amount(before, by_rate)
    slack = 1.0 if count == int(count) and old_count == int(old_count) else _UNEVEN_SLACK
    size_slack = _MEMORY_SLACK if now[0].resource in MEASURED_IN_BYTES else _HANDLE_SLACK
    return count > old_count * slack or (old_size > 0 and size > old_size * max(slack, size_slack))


def _amount(findings: list[Finding], by_rate: bool) -> tuple[float, float]:
    parts = [f.per_iteration for f in findings if f.per_iteration] if by_rate else findings
    return max(sum(part.count for part in parts), 0), max(sum(part.bytes or 0 for part in parts), 0)
