"""The builds that a report compares, and the table of probe against build."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import PurePath

from ortprobe.report import outcome
from ortprobe.report.data import (
    MEASURED_IN_BYTES,
    OUTSTANDING_KINDS,
    Finding,
    Report,
    Result,
    RuntimeInfo,
    Verdict,
)
from ortprobe.report.identity import Identity, identity
from ortprobe.report.messages import importance
from ortprobe.text import number, printable, size


@dataclass(frozen=True)
class Cell:
    """`tone` is a verdict, "excused" for a finding or growth that does not fail, or "absent"."""

    text: str
    tone: str


@dataclass(frozen=True)
class Row:
    """A probe's verdicts, or below it one of its findings, with `course` saying where it comes and goes."""

    label: str
    cells: list[Cell]
    is_probe: bool = True
    course: str = ""


class Builds:
    """The runtimes that a report's probes ran on, oldest first. Empty unless some probe ran on several."""

    def __init__(self, report: Report) -> None:
        self._results = [result for result in report.results if result.pid is None and result.runtimes]
        by_name: dict[str, set[RuntimeInfo]] = defaultdict(set)
        for result in self._results:
            by_name[result.name].add(result.runtimes[0])
        compared = any(len(builds) > 1 for builds in by_name.values())
        builds = dict.fromkeys(result.runtimes[0] for result in self._results) if compared else {}
        ordered = sorted(builds, key=lambda build: [int(n) for n in re.findall(r"\d{1,9}", build.version)])
        self.labels = {build: printable(_label(build, ordered)) for build in ordered}
        self._unplaced = [r for r in report.results if not compared or r.pid is not None or not r.runtimes]

    def name(self, result: Result) -> str:
        """A name that tells this result from the others of the same probe or program."""
        name = printable(result.name)
        if result.processes > 1:
            return f"{name} (pid {result.pid} and {result.processes - 1:,} more like it)"
        if result.pid is not None:
            return name if re.search(rf"\b{result.pid}\b", name) else f"{name} (pid {result.pid})"
        label = self.labels.get(result.runtimes[0]) if result.runtimes else None
        return f"{name} on {label}" if label else name

    def unplaced(self) -> list[Result]:
        """The results that the table does not hold."""
        return self._unplaced

    def table(self) -> list[Row]:
        if not self.labels:
            return []
        probes: dict[str, dict[RuntimeInfo, list[Result]]] = defaultdict(lambda: defaultdict(list))
        for result in self._results:
            probes[result.name][result.runtimes[0]].append(result)
        rows = []
        for name, by_build in probes.items():
            columns = [by_build[build] for build in self.labels]
            rows.append(Row(printable(name), [_verdict(results) for results in columns]))
            rows += self._finding_rows(columns)
        return rows

    def _finding_rows(self, columns: list[list[Result]]) -> list[Row]:
        found: dict[Identity, list[list[Finding]]] = defaultdict(lambda: [[] for _ in columns])
        findings = [(f, index) for index, results in enumerate(columns) for f in Report(results).findings]
        for finding, index in sorted(findings, key=lambda pair: importance(pair[0])):
            if finding.fails or finding.kind != "retained":
                found[identity(finding)][index].append(finding)
        rows = []
        for per_build in found.values():
            cells = [_cell(here, results) for here, results in zip(per_build, columns, strict=True)]
            label = _subject([finding for here in per_build for finding in here])
            rows.append(Row(label, cells, False, _course(cells, list(self.labels.values()))))
        return rows


def _shared_length(sequences: Sequence[Sequence[str]]) -> int:
    """How many leading items all the sequences have in common."""
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))))


def _label(build: RuntimeInfo, builds: list[RuntimeInfo]) -> str:
    """The version, and where two builds share it, the part of the path that differs."""
    paths = [PurePath(other.path).parts for other in builds if other.version == build.version]
    if len(paths) == 1:
        return build.version
    head = _shared_length(paths)
    tail = _shared_length([parts[head:][::-1] for parts in paths])
    parts = PurePath(build.path).parts
    distinct = parts[head : len(parts) - tail]
    return f"{build.version} ({PurePath(*distinct) if distinct else build.path})"


def _verdict(results: list[Result]) -> Cell:
    if not results:
        return Cell("not run", "skipped")
    verdict = results[0].verdict if len(results) == 1 else Report(results).verdict
    return verdict_cell(verdict, results)


def verdict_cell(verdict: Verdict, results: list[Result]) -> Cell:
    """The word for a verdict, and its colour: green is only for what is clean and does not grow."""
    word = outcome.label(verdict, results)
    return Cell(word, verdict if word == verdict else "excused")


def _subject(findings: list[Finding]) -> str:
    first = findings[0]
    kinds = "/".join(dict.fromkeys(finding.kind for finding in findings))
    words = [f"{kinds}: {first.resource}" if first.resource else kinds]
    if first.during and first.during != first.created_by:
        words.append(f"during {first.during}")
    elif first.misused_by or first.created_by:
        words.append(f"by {first.misused_by or first.created_by}")
    return printable(" ".join(words))


def _cell(findings: list[Finding], results: list[Result]) -> Cell:
    if not findings:
        looked = results and not any(
            r.skipped or r.error is not None or any(f.kind == "crash" for f in r.findings) for r in results
        )
        return Cell("-", "absent") if looked else Cell("?", "skipped")
    rates = [finding.per_iteration for finding in findings if finding.per_iteration]
    parts = rates or findings
    total = sum(part.bytes or 0 for part in parts)
    in_bytes = total and findings[0].resource in MEASURED_IN_BYTES and findings[0].kind in OUTSTANDING_KINDS
    text = size(total) if in_bytes else number(sum(part.count for part in parts))
    return Cell(text + ("/iter" if rates else ""), "failed" if any(f.fails for f in findings) else "excused")


def _course(cells: list[Cell], labels: list[str]) -> str:
    """Builds on which the probe did not run to its end say nothing either way."""
    seen = [
        (c.tone != "absent", label) for c, label in zip(cells, labels, strict=True) if c.tone != "skipped"
    ]
    changes = [
        f"{'starts' if present else 'ends'} at {label}"
        for (before, _), (present, label) in pairwise(seen)
        if present != before
    ]
    return ", ".join(changes) or ("in every build" if len(seen) == len(cells) else "")
