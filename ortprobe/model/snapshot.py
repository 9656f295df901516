"""What the ledger says, as plain data: the input of the analysis."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortprobe.model.report import Frame, Kind, Point

# ORT's arenas take memory in regions of 1 MB or more; its one-time tables come in much smaller blocks.
REGION = 256 << 10
MEMORY = frozenset({"heap", "arena", "mapping", "fd", "thread", "library"})

Address = tuple[str, int]
"""A module's path, and an offset in it."""

Namer = Callable[[Iterable[Address]], Mapping[Address, tuple[Frame, ...]]]


@dataclass(frozen=True)
class Module:
    """A library and its role. `owned` is ORT or a library that ORT loads; `system` is a C or C++ runtime."""

    path: str
    system: bool = False
    runtime: bool = False
    owned: bool = False
    program: bool = False
    python: bool = False
    calls_for_python: bool = False

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


@dataclass(frozen=True, eq=False)
class Call:
    """An API call from one place.

    `origin` is the same for every call of this function from this stack. `subject` is the origin of the call
    that made the handle which this one works on. `python` follows `native` outwards.
    `bound_to`: if it fetches a binding's outputs, the origins of the sessions of such bindings.
    """

    function: str
    origin: int
    native: tuple[tuple[Module, int], ...] = ()
    python: tuple[Frame, ...] = ()
    runtime: Module | None = None
    outer: Call | None = None
    subject: int | None = None
    mutates: bool = False
    by_helper: bool = False
    profiling: bool = False
    mem_pattern: bool = True
    bound_to: frozenset[int] = frozenset()

    @property
    def chain(self) -> list[Call]:
        """This call and those that it is nested in, innermost first."""
        return [self, *self.outer.chain] if self.outer else [self]

    @property
    def outermost(self) -> Call:
        return self.chain[-1]


@dataclass(frozen=True, eq=False)
class Site:
    """A place that makes one kind of resource.

    A handle is made by `call` itself. Anything else is made at `native`, while `call` is in progress.
    `once` marks the initialiser of a static.
    """

    resource: str
    created_by: str | None
    release_with: str | None = None
    call: Call | None = None
    native: tuple[tuple[Module, int], ...] = ()
    once: bool = False

    @property
    def is_handle(self) -> bool:
        return self.resource not in MEMORY


class Amount(NamedTuple):
    number: int = 0
    bytes: int = 0


Key = int
"""Names a group of live resources: a site, with bits above it for what else tells groups apart."""


def _nothing() -> NDArray[np.int64]:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What is live at one moment, in arrays because ORT's statics alone are thousands of groups.

    `keys` ascend. `details` has a path for the groups that have one; `handles` and `bytes` are totals.
    """

    keys: NDArray[np.int64] = field(default_factory=_nothing)
    numbers: NDArray[np.int64] = field(default_factory=_nothing)
    sizes: NDArray[np.int64] = field(default_factory=_nothing)
    details: dict[Key, str] = field(default_factory=dict)
    handles: int = 0
    bytes: int = 0

    def __iter__(self) -> Iterator[Key]:
        yield from self.keys.tolist()

    def __contains__(self, key: Key) -> bool:
        return self.amount(key).number > 0

    def amount(self, key: Key) -> Amount:
        row = self.keys.searchsorted(key)
        if row == len(self.keys) or self.keys[row] != key:
            return Amount()
        return Amount(int(self.numbers[row]), int(self.sizes[row]))

    def _values(self, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        values = np.zeros((len(keys), 2), np.int64)
        values[keys.searchsorted(self.keys)] = np.stack([self.numbers, self.sizes], axis=1)
        return values

    def changed_since(self, earlier: Snapshot) -> list[Key]:
        same = np.array_equal(self.keys, earlier.keys)
        keys = self.keys if same else np.union1d(self.keys, earlier.keys)
        changed: list[Key] = keys[(self._values(keys) != earlier._values(keys)).any(axis=1)].tolist()
        return changed

    def without(self, other: Snapshot) -> Snapshot:
        """The groups of which `other` has nothing."""
        rows = ~np.isin(self.keys, other.keys)
        return Snapshot(self.keys[rows], self.numbers[rows], self.sizes[rows], self.details)


@dataclass(frozen=True)
class Batch:
    """The latest lot of a site's resources to be given back late.

    `births` has a bit for each 64th of the first `at` calls in which one of them was made. `rises` counts the
    lots before it that were each larger than the last, as when a buffer is grown again and again.
    `births_of_one`: as `births`, for the handles that one of the threads made.
    `number_before`: how many went in earlier lots.
    """

    amount: Amount
    at: int
    births: int
    freed_by: str | None
    rises: int = 0
    batches: int = 1
    births_of_one: int = 0
    number_before: int = 0


@dataclass(frozen=True)
class Group:
    """A group's site. `returned`: a callback returned these handles to ORT. `calls`: its clock's reading.

    `excused`: they are left by a misuse, which is the finding for them and for what they keep alive.
    `threads`: how many made those calls. A thread that follows one that has ended counts as the same.
    `active_at`: how many API calls the process had made when `calls` last rose by about a 16th.
    """

    site: Site
    returned: bool = False
    calls: int = 0
    batch: Batch | None = None
    excused: bool = False
    threads: int = 1
    active_at: int = 0


@dataclass(frozen=True)
class Misuse:
    """`offender` did something wrong; `other` made, released or needed the resource."""

    kind: Kind
    resource: str
    count: int
    offender: Site
    other: Site | None
    created_by: str | None = None
    release_with: str | None = None
    harmless: bool = False
    borrowed: bool = False


class Totals(NamedTuple):
    """The whole process, by the operating system's count."""

    rss: int
    private: int
    descriptors: int
    threads: int


@dataclass(frozen=True)
class Recording:
    """A step, repeated.

    `series` holds each group that changed, sampled every `stride` iterations from the end of warm-up.
    Resources made after warm-up have an epoch of at least `epoch`.
    """

    iterations: int
    stride: int
    epoch: int
    series: dict[Key, list[tuple[int, int]]]
    first: Snapshot
    last: Snapshot
    torn_down: Snapshot
    lost: frozenset[Key]
    totals: list[Totals]
    timeline: list[Point]
