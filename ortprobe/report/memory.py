"""Where a process's memory is, and why it grew. All amounts are resident bytes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from ortprobe.report.frames import Frame, Node
from ortprobe.text import as_html, as_text

PARTS = (
    "weights",
    "arena-used",
    "arena-free",
    "ort-heap",
    "allocator-free",
    "application",
    "managed-heap",
    "shared-memory",
    "files",
    "other",
)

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
    "large-tensor",
    "session-per-request",
    "threads",
    "weights",
    "folded-constants",
    "prepacking",
    "model-bytes",
    "runs-in-progress",
    "ort-heap",
    "files",
    "shared-memory",
    "managed-heap",
]
# Memory came with loading, or later and is still there, or is gone again.
When = Literal["load", "growth", "peak"]


@dataclass(frozen=True)
class Usage:
    """Memory at one moment. `parts` add up to `rss`. `at` is in the unit of the result's timeline.

    `own` is the tracer's own memory, which is among the `files`.
    """

    rss: int
    parts: dict[str, int]
    at: float = 0
    own: int = 0


@dataclass(frozen=True)
class MemoryCause:
    """Why `bytes` of memory are taken. `explanation` has the evidence, a sentence each.

    `settings` are names for `--apply`, to be used together. There are none where only a change of code helps.
    The bytes of a cause that is `on_device` are on a GPU, and no part of RSS.
    """

    cause: Cause
    when: When
    bytes: int
    explanation: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    stack: tuple[Frame, ...] = ()
    node: Node | None = None
    on_device: bool = False


@dataclass(frozen=True)
class LiveTensors:
    """`count` tensors that take `bytes` together. `shape` is None for a group of several shapes."""

    element_type: str
    shape: list[int] | None
    count: int
    bytes: int


@dataclass(frozen=True)
class SessionMemory:
    """The sessions that one stack made from one model. `count` of them were alive, and the bytes are theirs.

    `largest_input` reads like "input_ids [16, 384]", and `largest_run` is the stack of that run.
    `most_runs` is how many runs were in progress at once.

    `tensors` need the process's state. `path` is the model's, as the program gave it. `arena_peak` is
    the most that an arena of theirs ever had in use. `threads` counts those in their pools.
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
    path: str | None = None
    arena_peak: int | None = None
    tensors: list[LiveTensors] = field(default_factory=list)
    threads: int | None = None


@dataclass(frozen=True)
class DeviceMemory:
    """Bytes taken on a GPU, which are no part of RSS. ORT's arenas have `arena_used` of `end` in use."""

    peak: int
    end: int
    arena_used: int = 0


@dataclass(frozen=True)
class Service:
    """Several processes as one. A page that they share counts once in `pss`, and `parts` add up to that.

    `limit` is their cgroup's. `rss` is the sum over so many `processes`, which under `watch` leave out
    those without ONNX Runtime. `at_peak`: it is the highest that a watch measured, and not the present.
    """

    pss: int
    parts: dict[str, int]
    limit: int | None = None
    processes: int | None = None
    rss: int | None = None
    at_peak: bool = False


@dataclass(frozen=True, repr=False)
class Memory:
    """`start` is when the first session was ready. `cause` is None if memory hardly grew since then.

    `explanation` has the evidence for the cause, a sentence each. `notes` say what could not be known.
    `causes` are all the large ones, largest first. `had_grown`: most of `cause` is from before an attach or
    a fork.
    `highest_rss` is the kernel's own record of the peak.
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
    causes: list[MemoryCause] = field(default_factory=list)
    highest_rss: int | None = None
    had_grown: bool = False

    def with_causes(self, causes: list[MemoryCause]) -> Memory:
        """`cause`, `advice` and `explanation` repeat the largest that did not come with loading."""
        causes = sorted(causes, key=lambda each: -each.bytes)
        first = next((each for each in causes if each.when != "load"), None)
        if not first:
            return replace(self, causes=causes, cause=None, advice=[], explanation=[])
        return replace(
            self, causes=causes, cause=first.cause, advice=first.advice, explanation=first.explanation
        )

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)

    @property
    def grown_device(self) -> DeviceMemory | None:
        """The device, if the first cause of growth is there."""
        first = next((each for each in self.causes if each.when != "load"), None)
        return self.device if first and first.on_device else None

    @property
    def grown_to(self) -> Usage:
        """The end, or the peak if less than half of the growth is left at the end."""
        start = self.start.rss if self.start and not self.had_grown else 0
        return self.end if 2 * (self.end.rss - start) >= self.peak.rss - start else self.peak

    @property
    def growth(self) -> int:
        """From `start` to `grown_to`, without the tracer's own memory."""
        return self.grown_to.rss - self.grown_to.own - (self.start.rss - self.start.own if self.start else 0)

    @property
    def only_peaked(self) -> bool:
        """Whether most of the growth was given back."""
        return self.grown_to.rss > self.end.rss
