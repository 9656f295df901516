"""Where a process's memory is, and why it grew. All amounts are resident bytes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ortprobe.report.frames import Frame

PARTS = ("weights", "arena-used", "arena-free", "ort-heap", "allocator-free", "application", "files", "other")

Cause = Literal[
    "leak",
    "sessions-kept",
    "outputs-kept",
    "larger-input",
    "concurrent-runs",
    "new-shapes",
    "freed-not-returned",
    "application",
    "unknown",
]
# The languages in which advice has lines to paste.
Language = Literal["python", "c", "c++", "javascript"]


@dataclass(frozen=True)
class Usage:
    """Memory at one moment. `parts` add up to `rss`. `at` is in the unit of the result's timeline."""

    rss: int
    parts: dict[str, int]
    at: float = 0


@dataclass(frozen=True)
class SessionMemory:
    """The sessions that one stack made from one model. `count` of them were alive, and the bytes are theirs.

    `largest_input` reads like "input_ids [16, 384]", and `largest_run` is the stack of that run.
    `most_runs` is how many runs were in progress at once.
    """

    model: str | None = None
    stack: tuple[Frame, ...] = ()
    count: int = 1
    weights: int = 0
    arena_used: int = 0
    arena_free: int = 0
    largest_input: str | None = None
    largest_run: tuple[Frame, ...] = ()
    distinct_shapes: int = 0
    most_runs: int = 0


@dataclass(frozen=True)
class DeviceMemory:
    """Bytes taken on a GPU, which are no part of RSS. ORT's arenas have `arena_used` of `end` in use."""

    peak: int
    end: int
    arena_used: int = 0


@dataclass(frozen=True)
class Memory:
    """`start` is when the first session was ready. `cause` is None if memory hardly grew since then.

    `explanation` has the evidence for the cause, a sentence each. `notes` say what could not be known.
    """

    peak: Usage
    end: Usage
    cause: Cause | None = None
    advice: list[str] = field(default_factory=list)
    explanation: list[str] = field(default_factory=list)
    start: Usage | None = None
    sessions: list[SessionMemory] = field(default_factory=list)
    timeline: list[Usage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    device: DeviceMemory | None = None

    @property
    def grown_to(self) -> Usage:
        """The end, or the peak if less than half of the growth is left at the end."""
        start = self.start.rss if self.start else 0
        return self.end if 2 * (self.end.rss - start) >= self.peak.rss - start else self.peak

    @property
    def growth(self) -> int:
        """From `start` to `grown_to`."""
        return self.grown_to.rss - (self.start.rss if self.start else 0)

    @property
    def only_peaked(self) -> bool:
        """Whether most of the growth was given back."""
        return self.grown_to.rss > self.end.rss
