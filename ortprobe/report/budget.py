"""Budgets: a result fails if its memory peaked too high, or grew too much."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ortprobe.report.data import Finding, Result
from ortprobe.report.memory import Usage

_UNREAD = "its memory could not be read, so the budget was not checked"


@dataclass(frozen=True)
class Budget:
    """Resident bytes, without the tracer's own. Growth is what is left at the end."""

    max_peak: int | None = None
    max_growth: int | None = None

    def __bool__(self) -> bool:
        return self.max_peak is not None or self.max_growth is not None

    def findings(self, peak: int, growth: int) -> list[Finding]:
        amounts = (("peak", peak, self.max_peak), ("growth", growth, self.max_growth))
        return [
            Finding("over-budget", resource, bytes=amount, budget=limit)
            for resource, amount, limit in amounts
            if limit is not None and amount > limit
        ]

    def checked(self, result: Result) -> Result:
        """The result of a process or a probe, with a finding for each limit that it exceeds."""
        if not self or result.skipped:
            return result
        if not (memory := result.memory):
            return replace(result, error=result.error or _UNREAD)
        over = self.findings(
            programs(memory.peak), programs(memory.end) - programs(memory.start or memory.end)
        )
        return replace(result, findings=[*result.findings, *over])


def programs(usage: Usage) -> int:
    """The resident bytes that the program would have had bare."""
    return usage.rss - usage.own
