"""What a process's memory shows at one moment, with no history. It is plain data, and is never saved."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ortprobe.report.languages import Language
from ortprobe.report.memory import LiveTensors

# What failed its check, so that its memory could not be placed.
Gap = Literal["malloc", "session", "arena", "tensors", "provider", "managed-heap"]


@dataclass
class Arena:
    """Bytes are resident ones, unless it is `on_device`. `regions` has the start and size of each, and
    `reserved` of each block that it took apart from them. `tables` has the heap of each region's books.

    `used` is in use beside the `weights`. `peak` and `largest` are the most that was ever in use, and the
    largest allocation. `shrinkable` is the part of `free` that shrinkage would give back, and `shrinkages`
    counts the regions that it has. `sessions` is how many use it.
    """

    on_device: bool = False
    regions: list[tuple[int, int]] = field(default_factory=list)
    sessions: int = 0
    peak: int = 0
    largest: int = 0
    shrinkages: int = 0
    weights: int = 0
    used: int = 0
    free: int = 0
    shrinkable: int = 0
    reserved: list[tuple[int, int]] = field(default_factory=list)
    tables: list[int] = field(default_factory=list)


@dataclass
class Session:
    """One session, in resident bytes. One that is not `alive` has the arenas and tensors of no session.

    `path` is None for a model that was loaded from bytes, and an option if it was not recognised.
    `weights` includes those in an arena and the `mapped_weights`. `heap` is the rest of what it has
    allocated, apart from its thread pools and its memory patterns. An arena that is shared is listed with one
    session. `tensors` are live and belong to none of the `runs` in progress. On the host they take
    `tensor_bytes`, and the runs `run_bytes`. Beside a ledger, the `earlier_tensors` are those that it lacks.
    """

    address: int = 0
    path: str | None = None
    alive: bool = True
    providers: list[str] = field(default_factory=list)
    patterns: bool | None = None
    profiling: bool | None = None
    has_arena: bool = False
    threads: int = 0
    runs: int = 0
    weights: int = 0
    mapped_weights: int = 0
    heap: int = 0
    pool_bytes: int = 0
    pattern_bytes: int = 0
    arenas: list[Arena] = field(default_factory=list)
    tensors: list[LiveTensors] = field(default_factory=list)
    tensor_bytes: int = 0
    run_bytes: int = 0
    earlier_tensors: list[LiveTensors] = field(default_factory=list)
    earlier_bytes: int = 0

    @property
    def name(self) -> str | None:
        return self.path and os.path.basename(self.path)

    @property
    def model(self) -> tuple[bool, str]:
        """Is equal for the sessions of one model. Models from bytes have no name, and differ in size."""
        return self.alive, self.path or f"{self.weights:.1e}"

    def in_arenas(self, name: str, *, on_device: bool = False) -> int:
        """The sum of a field of its arenas."""
        return sum(getattr(arena, name) for arena in self.arenas if arena.on_device == on_device)


@dataclass(frozen=True)
class State:
    """`parts` add up to RSS. `shares` add up to PSS if they were asked for, and are else the same.

    `runtimes` are the files that hold ONNX Runtime, and `missing` those of a core that are not at hand.
    `libraries` are the names of all loaded files. `malloc` names the allocator, if another replaces glibc's.
    """

    parts: dict[str, int]
    shares: dict[str, int]
    sessions: list[Session] = field(default_factory=list)
    runtimes: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    managed: Literal["java", "c#"] | None = None
    malloc: str | None = None
    gaps: list[Gap] = field(default_factory=list)

    @property
    def rss(self) -> int:
        return sum(self.parts.values())

    @property
    def language(self) -> Language:
        """The language in which to give advice, unless it is `managed`."""
        if any("pybind11_state" in path for path in self.runtimes):
            return "python"
        return "javascript" if "onnxruntime_binding.node" in self.libraries else "c"


def by_model(sessions: Sequence[Session]) -> list[list[Session]]:
    groups = defaultdict(list)
    for session in sessions:
        groups[session.model].append(session)
    return list(groups.values())


def merged_tensors(sessions: Sequence[Session]) -> list[LiveTensors]:
    """The groups of live tensors of several sessions, largest first."""
    merged: dict[str, LiveTensors] = {}
    for group in (group for session in sessions for group in session.tensors):
        key = f"{group.element_type} {group.shape}"
        known = merged.get(key, replace(group, count=0, bytes=0))
        merged[key] = replace(known, count=known.count + group.count, bytes=known.bytes + group.bytes)
    return sorted(merged.values(), key=lambda group: -group.bytes)
