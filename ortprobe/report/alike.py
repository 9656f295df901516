"""Folds the results of many alike processes into one: a server may fork a child for every request."""

from __future__ import annotations

from dataclasses import replace

from ortprobe.report.data import Result
from ortprobe.report.identity import identity, location

# More alike processes than this are kept as one result, and more than that are shown as one.
MOST_KEPT, MOST_SHOWN = 100, 16


def _likeness(result: Result) -> object:
    """All that decides a verdict, apart from amounts."""
    findings = frozenset(
        (identity(f), location(f), f.kind, f.evidence, f.detail, f.node, f.nodes)
        for f in result.findings
        if f.kind != "retained" or f.evidence
    )
    cause = result.memory and result.memory.cause
    return result.command or result.name, result.error, result.exit_code, result.signal, cause, findings


def _weight(result: Result) -> tuple[int, int]:
    faults = [finding for finding in result.findings if finding.kind != "retained"]
    return sum(finding.bytes or 0 for finding in faults), sum(finding.count for finding in faults)


class AlikeResults:
    """Results in order, in which more than `most` alike ones become one."""

    def __init__(self, most: int = MOST_KEPT) -> None:
        self._most = most
        self._alike: dict[object, list[tuple[int, Result]]] = {}

    def add(self, order: int, result: Result, *, alone: bool = False) -> None:
        """Adds a result. Several that become one get the largest findings, and the highest peak's memory."""
        members = self._alike.setdefault(order if alone else _likeness(result), [])
        members.append((order, result))
        total = sum(member.processes for _, member in members)
        if total > self._most:
            worst = max((member for _, member in members), key=_weight)
            memories = [member.memory for _, member in members if member.memory]
            highest = max(memories, key=lambda memory: memory.highest_rss or memory.peak.rss, default=None)
            members[:] = [(members[0][0], replace(worst, processes=total, memory=highest))]

    def by_order(self) -> dict[int, Result]:
        return dict(pair for members in self._alike.values() for pair in members)


def for_showing(results: list[Result]) -> list[Result]:
    """The results with many alike ones folded. Probes and running processes always stay apart."""
    alike = AlikeResults(MOST_SHOWN)
    for order, result in enumerate(results):
        alike.add(order, result, alone=result.pid is None or result.running)
    return [result for _, result in sorted(alike.by_order().items())]
