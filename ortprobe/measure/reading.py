"""A process's memory at one moment, as it is measured before any cause is sought."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

from ortprobe.judge.evidence import Snapshot
from ortprobe.report.languages import Language
from ortprobe.report.memory import LiveTensors, Usage
from ortprobe.report.state import Session


@dataclass
class SessionBytes:
    """Of the sessions that one stack makes from one model. Most names are those of report/holdings.py.

    `buffers` is what their runs have in use, of which `arena_used` is resident. `arena_tables` is the heap in
    which their arenas keep their own books. `load_regions` are the regions that loading took.
    """

    alive: int = 0
    weights: int = 0
    mapped_weights: int = 0
    arena_weights: int = 0
    graph: int = 0
    pools: int = 0
    threads: int = 0
    buffers: int = 0
    arena_used: int = 0
    arena_free: int = 0
    arena_tables: int = 0
    load_regions: int = 0
    shrinkable: int = 0
    small_regions: int = 0


@dataclass(frozen=True)
class Earlier:
    """What a process still has from before its ledger began. Its `sessions` have their `amounts` by one key.

    `heap` is their part of `ort-heap`, with ORT's statics. `notes` say what could not be placed.
    """

    sessions: dict[int, Session] = field(default_factory=dict)
    amounts: dict[int, SessionBytes] = field(default_factory=dict)
    heap: int = 0
    notes: list[str] = field(default_factory=list)
    language: Language | None = None

    def add_to(self, sessions: dict[int, SessionBytes]) -> int:
        """Adds to the ledger's figures, and returns the heap that it adds, with weights."""
        for key, own in self.amounts.items():
            session = sessions.setdefault(key, SessionBytes())
            # Only the state knows which regions have an earlier buffer, and which came first.
            session.shrinkable = 0
            for name in (each.name for each in fields(own)):
                setattr(session, name, getattr(session, name) + getattr(own, name))
        weights = (each.weights - each.mapped_weights - each.arena_weights for each in self.amounts.values())
        return self.heap + sum(weights)


@dataclass(frozen=True)
class Reading:
    """`sessions` are by the key of their record in the ledger.

    `sites` has the heap, the arenas' buffers and the application's sample; and for a run's call, what its
    runs in progress have in use. `is_loading`: a session was being made.
    `device` is the same for the memory on GPUs, if there is any. Its `rss` is all that has been taken there.
    `tensors` are the live ones, by their model's path, if the state was read for them.
    """

    usage: Usage
    sessions: dict[int, SessionBytes] = field(default_factory=dict)
    sites: Snapshot = field(default_factory=Snapshot)
    is_loading: bool = False
    device: Reading | None = None
    on_device: bool = False
    earlier: Earlier = Earlier()
    tensors: dict[str | None, list[LiveTensors]] = field(default_factory=dict)


@dataclass(frozen=True)
class Readings:
    """`start` is when the first session was ready, and `working_peak` the highest while none was loading.

    `base` has the parts as ORT was loaded, if the tracer saw that. `notes` say what could not be known.
    `managed` is the language of a garbage-collected heap. `frees_on_purpose`: the work is a built-in probe's,
    which frees sessions and tensors over and over. `attached`: the process had a life before the start.
    Unless it `has_set_up` a session or a probe, `start` is only the moment at which it was first read.
    """

    start: Reading
    peak: Reading
    working_peak: Reading
    end: Reading
    timeline: list[Usage]
    base: dict[str, int] | None = None
    device_peak: Reading | None = None
    notes: list[str] = field(default_factory=list)
    managed: Language | None = None
    frees_on_purpose: bool = False
    highest_rss: int = 0
    attached: bool = False
    has_set_up: bool = True

    @property
    def earlier_sessions(self) -> dict[int, Session]:
        return self.start.earlier.sessions | self.working_peak.earlier.sessions | self.end.earlier.sessions
