"""The finding that a bug report is about, how to know it again, and the probes whose work it can repeat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ortprobe.probes.catalog import Probe
from ortprobe.report.data import Finding, Report, Result, RuntimeInfo
from ortprobe.report.formats.summary import groups
from ortprobe.report.identity import identity, location, stable_function


@dataclass(frozen=True)
class Work:
    """What a probe does. `set_up` and `step` name parts of reproduce.c.in; `words` describe one step."""

    set_up: str
    step: str
    words: str
    arena: bool = False

    @property
    def runs(self) -> bool:
        """Whether the step runs the model, and so needs inputs."""
        return self.set_up.endswith("inputs")


_ONE_SESSION = "with-session-and-inputs"

# The simplest first: where several probes have a finding, the first of them is used.
WORK = {
    "custom-ops": Work(
        "with-nothing",
        "step-options",
        "creates session options, registers the operators and releases the options",
        True,
    ),
    "inference-no-arena": Work(_ONE_SESSION, "step-run", "calls Run on one session"),
    "inference": Work(_ONE_SESSION, "step-run", "calls Run on one session", True),
    "session": Work("with-nothing", "step-session", "creates a session and releases it", True),
    "session-and-run": Work(
        "with-inputs", "step-session-and-run", "creates a session, runs it once and releases it"
    ),
    "session-from-memory": Work(
        "with-nothing", "step-session-from-memory", "creates a session from bytes and releases it", True
    ),
    "overlapping-sessions": Work(
        "with-session", "step-session", "creates and releases a session while another lives", True
    ),
    "io-binding": Work(_ONE_SESSION, "step-io-binding", "binds, runs and fetches through an IoBinding"),
    "failing-run": Work(
        _ONE_SESSION, "step-failing-run", "makes one run that is refused and one that is terminated"
    ),
    "run-async": Work(_ONE_SESSION, "step-run-async", "calls RunAsync on one session"),
    "concurrent-runs": Work(
        _ONE_SESSION, "step-concurrent-runs", "runs one session from two threads at once"
    ),
    "metadata": Work(
        "with-session", "step-metadata", "asks a session for its names, types and metadata", True
    ),
}


@dataclass(frozen=True)
class Sighting:
    """A finding, with the result that it is in."""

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
        faults = [(f, r) for f, r in group.members if f.fails and f.kind != "over-budget"]
        seen = [(usable[r.name], Sighting(f, r)) for f, r in faults if r.name in usable]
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
        if location(finding) == location(wanted) if same_build else _names_agree(finding, wanted):
            return Sighting(finding, result)
    return None


def _names_agree(one: Finding, other: Finding) -> bool:
    """A stripped build may have no name for the innermost frame."""
    return len({stable_function(frame) for frame in (*one.stack[:1], *other.stack[:1])} - {None}) < 2
