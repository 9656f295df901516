"""Findings, results and reports. The JSON format uses the same names."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from ortprobe.errors import LeakError
from ortprobe.report import messages, outcome, report_json
from ortprobe.report.frame import Frame as Frame
from ortprobe.report.memory import Memory
from ortprobe.system.files import write_file

Kind = Literal[
    "leak",
    "growth",
    "retained",
    "double-release",
    "wrong-release",
    "borrowed-release",
    "use-after-release",
    "release-order",
    "mismatched-free",
    "memory-error",
    "crash",
]
Evidence = Literal["lost", "rising", "outstanding"]
Verdict = Literal["failed", "inconclusive", "clean", "skipped"]
Phase = Literal["set-up", "warm-up", "run", "teardown", "exit"]
FailOn = Literal["growth", "leak"] | frozenset[Evidence]
Standing = Literal["new", "worse", "known"]


@dataclass(frozen=True)
class Rate:
    """What one more iteration adds."""

    count: float
    bytes: float | None = None


@dataclass(frozen=True)
class Node:
    """A node of the model's graph, as it is after ONNX Runtime has optimised the graph."""

    name: str
    op_type: str


@dataclass(frozen=True)
class Finding:
    """One cause.

    For misuse, `stack` is the offending call, `misused_by` names it, and `other_stack` shows where the
    resource was `other_action` ("created", "first released", "borrowed", "allocated", "still needed").
    `baseline` is set where a baseline decided whether the finding fails.
    `node` is set where one graph node ran the code at `stack`, and `nodes` where several did.
    """

    kind: Kind
    resource: str | None
    count: int = 1
    bytes: int | None = None
    fails: bool = True
    suppressed: bool = False
    per_iteration: Rate | None = None
    created_by: str | None = None
    release_with: str | None = None
    during: str | None = None
    held_until: str | None = None
    owner: str | None = None
    detail: str | None = None
    hint: str | None = None
    stack: tuple[Frame, ...] = ()
    misused_by: str | None = None
    other_action: str | None = None
    other_stack: tuple[Frame, ...] = ()
    suppression_reason: str | None = None
    baseline: Standing | None = None
    evidence: Evidence | None = None
    node: Node | None = None
    nodes: tuple[Node, ...] = ()

    _CHECKED: ClassVar = {"fails": bool}

    def _loaded(self, saved: dict[str, Any]) -> Finding:
        return self if saved else replace(self, fails=self.kind != "retained" and not self.suppressed)

    def __str__(self) -> str:
        return messages.finding_text(self)


@dataclass(frozen=True)
class Threads:
    """`count` threads that stood in the same place when a probe ran out of time."""

    count: int = 1
    during: str | None = None
    node: Node | None = None
    stack: tuple[Frame, ...] = ()


@dataclass(frozen=True)
class Counts:
    """How many handles of one type were created, and how many of those were released."""

    created: int
    released: int

    _DERIVED: ClassVar = ("created", "released", "outstanding")

    @property
    def outstanding(self) -> int:
        return self.created - self.released


@dataclass(frozen=True)
class Point:
    """Totals at one moment. `at` counts steps, warm-up included; under `watch` it is seconds."""

    at: float
    phase: Phase
    handles: int
    bytes: int
    rss: int | None = None


@dataclass(frozen=True)
class RuntimeInfo:
    path: str = "unknown"
    version: str = "unknown"


@dataclass(frozen=True)
class Result:
    """One probe on one build, one tracked window, or one watched process.

    `error` says why the result cannot be called clean. `pid` is set for watched processes alone.
    `model` is the name of the model's file, and `input_shapes` has the shape that each input was given.
    `threads` says where they stood at a time-out.

    The rest are for watched processes. `recording` is the same in all reports from one watch of one process.
    `running`: it had not ended. `paused`: the seconds that it stood still for this result. `processes`: how
    many alike ones this result stands for. `since`: amounts are the increase since that many `seconds`.
    """

    name: str
    findings: list[Finding] = field(default_factory=list)
    iterations: int | None = None
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    skipped: bool = False
    exit_code: int | None = None
    signal: int | None = None
    pid: int | None = None
    seconds: float | None = None
    runtimes: list[RuntimeInfo] = field(default_factory=list)
    counts: dict[str, Counts] = field(default_factory=dict)
    timeline: list[Point] = field(default_factory=list)
    memory: Memory | None = None
    model: str | None = None
    input_shapes: dict[str, list[int]] | None = None
    recording: str | None = None
    running: bool = False
    paused: float | None = None
    processes: int = 1
    since: float | None = None
    threads: list[Threads] = field(default_factory=list)

    _DERIVED: ClassVar = ("name", "verdict")
    _CHECKED: ClassVar = {"verdict": Verdict}

    def _loaded(self, saved: dict[str, Any]) -> Result:
        if saved.get("verdict") == "skipped" and self.verdict == "clean":
            return replace(self, skipped=True)
        return replace(self, error=_error_for(self, saved))

    @property
    def verdict(self) -> Verdict:
        if any(finding.fails for finding in self.findings):
            return "failed"
        if self.error is not None:
            return "inconclusive"
        return "skipped" if self.skipped else "clean"


@dataclass(frozen=True)
class Coverage:
    """How much of the C API a sweep called. `functions` counts those that the build has.

    `not_called` gives the reason for each of the others. `only_failed` has the functions that were called and
    refused every call, each with ORT's message.
    """

    functions: int
    called: int
    not_called: dict[str, str] = field(default_factory=dict)
    only_failed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """Everything that one command or call found. `error` says why the whole cannot be called clean."""

    schema: ClassVar[int] = 1

    results: list[Result]
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    coverage: Coverage | None = None

    _DERIVED: ClassVar = ("schema", "verdict")
    _CHECKED: ClassVar = {"verdict": Verdict}

    def _loaded(self, saved: dict[str, Any]) -> Report:
        return replace(self, error=_error_for(self, saved))

    @property
    def findings(self) -> list[Finding]:
        return [finding for result in self.results for finding in result.findings]

    @property
    def verdict(self) -> Verdict:
        """The worst verdict. A report in which nothing ran is inconclusive."""
        verdicts = {result.verdict for result in self.results}
        if "failed" in verdicts:
            return "failed"
        return "clean" if verdicts - {"skipped"} == {"clean"} and self.error is None else "inconclusive"

    def assert_clean(self) -> None:
        """Raise `LeakError` if the report failed or is inconclusive."""
        __tracebackhide__ = True
        if self.verdict != "clean":
            raise LeakError(self)

    def __str__(self) -> str:
        return outcome.report_text(self)

    def to_dict(self) -> dict[str, Any]:
        """The report as the JSON format's objects and lists."""
        return report_json.encode(self)

    def to_json(self) -> str:
        return report_json.dumps(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON. An earlier file stays whole until the new one is complete."""
        write_file(path, self.to_json())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Report:
        """Read a saved report. Raises `UsageError` for anything else."""
        report: Report = report_json.load(path, Report)
        return report


def _error_for(record: Result | Report, saved: dict[str, Any]) -> str | None:
    """A file that says less than its verdict needs is never read as better than it says."""
    verdict = saved.get("verdict", "clean")
    if verdict in ("clean", record.verdict) or record.verdict in ("failed", "inconclusive"):
        return record.error
    if verdict == "failed":
        return "saved as failed, but no failing finding is in the file"
    return "; ".join(record.notes) or f"saved as {verdict}"
