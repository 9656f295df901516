"""Findings, results and reports. The JSON format uses the same names."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from ortprobe.model import wording
from ortprobe.model.errors import LeakError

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
Verdict = Literal["failed", "inconclusive", "clean", "skipped"]
Phase = Literal["set-up", "warm-up", "run", "teardown", "exit"]
FailOn = Literal["growth", "leak"]
Standing = Literal["new", "worse", "known"]


@dataclass(frozen=True)
class Frame:
    """One stack frame. `module` is a file name; a stripped frame has only that and `offset`."""

    module: str | None = None
    function: str | None = None
    file: str | None = None
    line: int | None = None
    offset: int | None = None

    def __str__(self) -> str:
        return wording.frame_text(self)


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
    `baseline` is set where a baseline decided whether the finding fails.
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

    def __str__(self) -> str:
        return wording.finding_text(self)


@dataclass(frozen=True)
class Counts:
    """How many handles of one type were created, and how many of those were released."""

    created: int
    released: int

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
    path: str
    version: str


@dataclass(frozen=True)
class Result:
    """One probe on one build, one tracked window, or one watched process.

    `error` says why the result cannot be called clean. `pid` is set for watched processes alone.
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

    @property
    def verdict(self) -> Verdict:
        if any(finding.fails for finding in self.findings):
            return "failed"
        if self.error is not None:
            return "inconclusive"
        return "skipped" if self.skipped else "clean"


@dataclass(frozen=True)
class Report:
    """Everything that one command or call found. `error` says why the whole cannot be called clean."""

    schema: ClassVar[int] = 1

    results: list[Result]
    notes: list[str] = field(default_factory=list)
    error: str | None = None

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
        return wording.report_text(self)

    # The codec builds the classes above, so it is imported when it is needed.

    def to_dict(self) -> dict[str, Any]:
        """The report as the JSON format's objects and lists."""
        from ortprobe.model import codec

        return codec.encode(self)

    def to_json(self) -> str:
        from ortprobe.model import codec

        return codec.dumps(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON. An earlier file stays whole until the new one is complete."""
        from ortprobe.model.files import write_file

        write_file(path, self.to_json())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Report:
        """Read a saved report. Raises `UsageError` for anything else."""
        from ortprobe.model import codec

        return codec.load(path)
