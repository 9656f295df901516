"""The finding that a bug report is about, and how to know it again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from ortprobe.commands.check.bug_report.work import WORK
from ortprobe.probes.runner.tasks import Probe
from ortprobe.report.data import Finding, Report, Result, RuntimeInfo
from ortprobe.report.formats.summary import groups
from ortprobe.report.policy.fingerprint import identity, stable_function

# Enough to get out of an allocator and into the code that called it. Further out, the stack changes with
# the graph around the node.
_TELLING_FRAMES = 6


@dataclass(frozen=True)
class Sighting:
    finding: Finding
    result: Result

    @property
    def build(self) -> RuntimeInfo:
        return self.result.runtimes[0]


def kind_of(probe: Probe) -> str:
    """The built-in probe's name, without a model's."""
    return probe.name.partition("[")[0]


def choose(report: Report, probes: Sequence[Probe]) -> tuple[Probe, Sighting] | None:
    """The first failing finding that the report shows, in the simplest probe that has a rate for it."""
    usable = {probe.name: probe for probe in probes if kind_of(probe) in WORK}
    for group in groups(report):
        seen = [(usable[r.name], Sighting(f, r)) for f, r in group.members if f.fails and r.name in usable]
        if seen:
            order = list(WORK)
            return min(seen, key=lambda s: (s[1].finding.per_iteration is None, order.index(kind_of(s[0]))))
    return None


def find_again(earlier: Sighting, result: Result) -> Sighting | None:
    """The same fault in another result. On one build addresses decide, and across builds only names can."""
    wanted, same_build = earlier.finding, result.runtimes[0] == earlier.build
    for finding in result.findings:
        if finding.kind == "retained" and wanted.kind != "retained":
            continue
        if identity(finding) != identity(wanted) or result.signal != earlier.result.signal:
            continue
        if finding.node and wanted.node and finding.node.op_type != wanted.node.op_type:
            continue
        if wanted.per_iteration and not finding.per_iteration:
            continue
        if _addresses(finding) == _addresses(wanted) if same_build else _names_agree(finding, wanted):
            return Sighting(finding, result)
    return None


def _names_agree(one: Finding, other: Finding) -> bool:
    """A stripped build may have no name for the innermost frame."""
    return len({stable_function(frame) for frame in (*one.stack[:1], *other.stack[:1])} - {None}) < 2


def _addresses(finding: Finding) -> list[tuple[str | None, int | None]]:
    native = takewhile(lambda frame: frame.offset is not None, finding.stack[:_TELLING_FRAMES])
    return [(frame.module, frame.offset) for frame in native]
