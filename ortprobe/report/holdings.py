"""Who holds a process's memory at one moment, and the reasons that follow. Amounts are resident bytes.

A ledger gives all of these facts. A process's state gives those that need no history.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ortprobe.report.frames import Frame, Node
from ortprobe.report.memory import Cause, LiveTensors, When


@dataclass(frozen=True)
class Runs:
    """What a model's runs have needed.

    `need` is the most that one had in use, and `together` the most that overlapping ones had. `like_largest`
    counts those that came near `need`. The most that one `node` took is `node_bytes`, in a run that needed
    `node_need`. `pattern` is the largest memory pattern. `has_shrunk`: the arena has given a region back.
    `unfinished`: the largest is still in progress, or the process died in it.
    """

    count: int = 0
    like_largest: int = 0
    need: int = 0
    together: int = 0
    most_at_once: int = 0
    distinct_shapes: int = 0
    largest_input: str | None = None
    stack: tuple[Frame, ...] = ()
    node: Node | None = None
    node_bytes: int = 0
    node_need: int = 0
    pattern: int = 0
    has_patterns: bool = True
    has_shrunk: bool = False
    unfinished: bool = False


@dataclass(frozen=True)
class Load:
    """What the first load of a model did. `size` is that of its file or its bytes.

    Kernels made `folded` bytes, of which one node made `largest_folded`. It `mapped` so many bytes of files,
    and `freed` so many of heap. Once its sessions had loaded, malloc held `left_free` free.
    """

    size: int = 0
    folded: int = 0
    largest_folded: int = 0
    mapped: int = 0
    freed: int = 0
    left_free: int = 0


@dataclass(frozen=True)
class Model:
    """All the sessions of one model. `path` is None for one from bytes, and if it stands for `several`.

    They are `inherited` if they were made unseen, as before a fork.
    `finding` is the verdict on them, if they pile up or are lost. `weights` includes the `mapped_weights` and
    the `arena_weights`. `graph` is the rest of what loading took, apart from the thread `pools`.

    Of `arena_free`, up to `left_in_arena` was free as soon as they had loaded.
    Shrinkage would give back the `shrinkable` part of `arena_free`. Of that, malloc would keep the
    `small_regions`. `past_outputs` is the most that outputs held at once, beyond those that are left.
    """

    key: Hashable
    path: str | None = None
    stack: tuple[Frame, ...] = ()
    several: bool = False
    inherited: bool = False
    alive: int = 1
    made: int = 1
    most_alive: int = 1
    finding: Literal["pile", "lost"] | None = None
    weights: int = 0
    mapped_weights: int = 0
    arena_weights: int = 0
    graph: int = 0
    pools: int = 0
    threads: int = 0
    arena_users: int = 1
    arena_free: int = 0
    left_in_arena: int = 0
    shrinkable: int = 0
    small_regions: int = 0
    in_runs: int = 0
    past_outputs: int = 0
    past_outputs_stack: tuple[Frame, ...] = ()
    load: Load = Load()
    runs: Runs = Runs()


# Who took the memory. `run-heap` is what runs have left on ORT's heap, and `ort-heap` the rest of that.
HolderKind = Literal[
    "outputs",
    "patterns",
    "run-heap",
    "ort-heap",
    "model-bytes",
    "application",
    "shared-memory",
    "managed-heap",
    "files",
    "other",
]


@dataclass(frozen=True)
class Holder:
    """Memory that one place in the code holds. With no `place`, it is the rest of its part.

    It is `count` of `resource`, if those are known. `library` took it, and `model` is a `Model.key`.
    `leaked`: a finding says so. `in_kernel`: a graph's node took it. `once`: an import or a static did.
    `by_binding`: ORT's own binding took it on the interpreter's heap. `estimated`: it is from a sample.
    `profiling`: its session keeps a profile. `finalized`: the program leaves it to a garbage collector.
    """

    kind: HolderKind
    bytes: int
    place: Hashable = None
    stack: tuple[Frame, ...] = ()
    model: Hashable = None
    count: int = 0
    resource: str | None = None
    library: str | None = None
    tensors: Sequence[LiveTensors] = ()
    leaked: bool = False
    in_kernel: bool = False
    once: bool = False
    by_binding: bool = False
    profiling: bool = False
    estimated: bool = False
    finalized: bool = False


@dataclass(frozen=True)
class Holdings:
    """`parts` leave out ortprobe's own memory. No byte has two holders, or a holder and a model."""

    parts: dict[str, int]
    models: Sequence[Model] = ()
    holders: Sequence[Holder] = ()

    @property
    def total(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Reason:
    """`bytes` that have one cause. No byte is in two reasons.

    It is about a `model` or a `holder`, or stands for the `smaller` reasons that are too small to list.
    `is_more`: it is what a larger reason had in addition at the peak.
    `is_gone`: only the peak had it, which `when` does not say of what came with loading.
    For memory that has been freed, `formerly` is what held most of it at the peak, and `at_peak` how much
    of it malloc held free even then.
    """

    cause: Cause
    when: When
    bytes: int
    model: Model | None = None
    holder: Holder | None = None
    smaller: Sequence[Reason] = field(default=(), repr=False)
    formerly: Reason | None = None
    is_more: bool = False
    at_peak: int = 0
    is_gone: bool = False

    @property
    def example(self) -> Reason:
        """Itself, or the largest of those that it stands for."""
        return self.smaller[0] if self.smaller and self.cause != "unknown" else self
