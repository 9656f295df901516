"""Findings, results and reports. The JSON format uses the same names."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from ortprobe.report import saving
from ortprobe.report.frames import Frame as Frame
from ortprobe.report.frames import Node as Node
from ortprobe.report.killed import Killed
from ortprobe.report.languages import Language
from ortprobe.report.memory import Memory, Service
from ortprobe.system.files import write_file
from ortprobe.text import as_html
from ortprobe.text import as_text as as_text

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
    "over-budget",
]
Evidence = Literal["lost", "rising", "finalized", "outstanding"]
Verdict = Literal["failed", "inconclusive", "clean", "skipped"]
Phase = Literal["set-up", "warm-up", "run", "teardown", "exit"]
Party = Literal["caller", "binding", "plugin", "runtime"]
Standing = Literal["new", "worse", "known"]

# The kinds of finding that count something which is left. The others count how often a mistake happened.
OUTSTANDING_KINDS = frozenset({"leak", "growth", "retained"})
# Every other resource is a handle, or an object of a binding.
NOT_HANDLES = frozenset({"heap", "arena", "mapping", "fd", "thread", "library"})
MEASURED_IN_BYTES = frozenset({"heap", "arena"})


@dataclass(frozen=True)
class Rate:
    """What one more iteration adds."""

    count: float
    bytes: float | None = None


@dataclass(frozen=True)
class Finding:
    """One cause.

    For misuse, `stack` is the offending call, `misused_by` names it, and `other_stack` shows where the
    resource was `other_action` ("created", "first released", "borrowed", "allocated", "still needed").
    For `finalized` handles, `count` is how many the collector released, `waiting` how many more were still
    live, and `bytes` the most that they held at once.
    For `over-budget`, the `bytes` of the "peak" or the "growth" exceed the `budget`.
    `baseline` is set where a baseline decided whether the finding fails.
    `node` is set where one graph node ran the code at `stack`, and `nodes` where several did.
    `estimated`: its bytes, and a count of blocks, come from a sample of the program's own heap.

    `hint` is made last, from the other fields: see hints.py. It rests on `diagnosis`, which names what the
    evidence shows beyond the kind, on `distinct_shapes` for a cache of shapes, and on `also_at`, the other
    places that took an interchangeable reference.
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
    language: Language | None = None
    at_fault: Party | None = None
    diagnosis: str | None = None
    distinct_shapes: int | None = None
    also_at: tuple[Frame, ...] = ()
    waiting: int | None = None
    budget: int | None = None
    estimated: bool = False

    _CHECKED: ClassVar = {"fails": bool}

    @property
    def is_pile(self) -> bool:
        """Whether these are handles or objects that the program piles up, and does not give back itself."""
        kept = self.held_until in (None, "exit") and self.at_fault in ("caller", "plugin")
        piled = self.kind == "growth" and self.resource not in NOT_HANDLES and kept
        return piled or (self.evidence == "finalized" and self.at_fault != "binding")

    def _loaded(self, saved: dict[str, Any]) -> Finding:
        return self if saved else replace(self, fails=self.kind != "retained" and not self.suppressed)

    def __str__(self) -> str:
        return as_text(self)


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
    `threads` says where they stood at a time-out. `inspected`: only its memory was read, so it is `skipped`.

    The rest are for watched processes. `recording` is the same in all reports from one watch of one process.
    `command` has the arguments that its `name` leaves out, and is never saved.
    `running`: it had not ended. `paused`: 0, except in reports of 0.2. `processes`: how
    many alike ones this result stands for. `since`: amounts are the increase since that many `seconds`.
    `killed`: it died of SIGKILL, or a run of its was refused memory.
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
    inspected: bool = False
    killed: Killed | None = None
    command: str | None = field(default=None, compare=False, metadata={"saved": False})

    _DERIVED: ClassVar = ("name", "verdict")
    _CHECKED: ClassVar = {"verdict": Verdict}

    def _loaded(self, saved: dict[str, Any]) -> Result:
        if saved.get("verdict") == "skipped" and self.verdict == "clean":
            return replace(self, skipped=True)
        return replace(self, error=_error_for(self, saved))

    @property
    def is_over_budget(self) -> bool:
        return any(finding.kind == "over-budget" and finding.fails for finding in self.findings)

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
    service: Service | None = None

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

    @property
    def inspected(self) -> bool:
        """Whether it only says where memory is, and judges no leak."""
        return bool(self.results) and all(result.inspected for result in self.results)

    def assert_clean(self) -> None:
        """Raise `LeakError` if the report failed or is inconclusive."""
        __tracebackhide__ = True
        if self.verdict != "clean":
            raise LeakError(self)

    def __str__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)

    def to_dict(self) -> dict[str, Any]:
        """The report as the JSON format's objects and lists."""
        return saving.encode(self)

    def to_json(self) -> str:
        return saving.dumps(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON. An earlier file stays whole until the new one is complete."""
        write_file(path, self.to_json())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Report:
        """Read a saved report. Raises `UsageError` for anything else."""
        report: Report = saving.load(path, Report)
        return report


class LeakError(AssertionError):
    """A report that is not clean."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return str(self.report)


def _error_for(record: Result | Report, saved: dict[str, Any]) -> str | None:
    """The error that keeps a record from reading better than the verdict that was saved with it."""
    verdict = saved.get("verdict", "clean")
    if verdict in ("clean", record.verdict) or record.verdict in ("failed", "inconclusive"):
        return record.error
    if verdict == "failed":
        return "saved as failed, but no failing finding is in the file"
    return "; ".join(record.notes) or f"saved as {verdict}"
