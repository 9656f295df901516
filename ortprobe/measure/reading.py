"""A process's memory at one moment, as it is measured before any cause is sought."""

from __future__ import annotations

from dataclasses import dataclass, field

from ortprobe.report.memory import Usage


@dataclass
class SessionBytes:
    """Of the sessions from one stack. `setup_heap` is the rest of what making them took."""

    count: int = 0
    weights: int = 0
    setup_heap: int = 0
    run_heap: int = 0
    arena_used: int = 0
    arena_free: int = 0


@dataclass(frozen=True)
class Reading:
    """`sessions` are by the origin of the call that made them."""

    usage: Usage
    sessions: dict[int, SessionBytes] = field(default_factory=dict)
    device: int = 0
    device_arena_used: int = 0


@dataclass(frozen=True)
class Readings:
    """`start` is when the first session was ready. `notes` say what could not be known.

    `frees_on_purpose`: the work is a built-in probe's, which frees sessions and tensors over and over.
    """

    start: Reading
    peak: Reading
    end: Reading
    timeline: list[Usage]
    device_peak: int = 0
    notes: list[str] = field(default_factory=list)
    frees_on_purpose: bool = False
