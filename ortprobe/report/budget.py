"""Budgets: a result fails if its memory peaked too high, or grew too much."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ortprobe.report.data import Finding, Result
from ortprobe.report.memory import Memory, Usage

_UNREAD = "its memory could not be read, so the budget was not checked"
_MISSED = (
    "the kernel counted this peak, but its cause was not seen: it came before ONNX Runtime was loaded, or "
    "from an allocator that is not followed here"
)
# Readings are taken as memory rises by a twentieth, so one this near to the kernel's peak is that peak.
_SAME_PEAK = 1.1


@dataclass(frozen=True)
class Budget:
    """Resident bytes, without the tracer's own. Growth is what is left at the end."""

    max_peak: int | None = None
    max_growth: int | None = None

    def __bool__(self) -> bool:
        return self.max_peak is not None or self.max_growth is not None

    def findings(self, peak: int, growth: int, memory: Memory | None = None) -> list[Finding]:
        """`memory` has the causes."""
        is_missed = memory and (memory.highest_rss or 0) > _SAME_PEAK * memory.peak.rss
        amounts = (
            ("peak", peak, self.max_peak, _MISSED if is_missed else None),
            ("growth", growth, self.max_growth, None),
        )
        return [
            Finding("over-budget", resource, bytes=amount, budget=limit, detail=detail)
            for resource, amount, limit, detail in amounts
            if limit is not None and amount > limit
        ]

    def checked(self, result: Result) -> Result:
        """The result of a process or a probe, with a finding for each limit that it exceeds."""
        if not self or result.skipped:
            return result
        if not (memory := result.memory):
            return replace(result, error=result.error or _UNREAD)
        peak = max(_bare(memory.peak), (memory.highest_rss or 0) - max(memory.peak.own, memory.end.own))
        growth = _bare(memory.end) - _bare(memory.start or memory.end)
        return replace(result, findings=[*result.findings, *self.findings(peak, growth, memory)])


def _bare(usage: Usage) -> int:
    return usage.rss - usage.own
