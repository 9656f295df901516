"""What the ledger says, as plain data: the input of the analysis."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ortprobe.judge.arrays import distinct
from ortprobe.judge.reading import Readings
from ortprobe.report.data import Frame, Kind, Node, Point

MEMORY = frozenset({"heap", "arena", "mapping", "fd", "thread", "library"})

Address = tuple[str, int]
"""A module's path, and an offset in it."""

Namer = Callable[[Iterable[Address]], Mapping[Address, tuple[Frame, ...]]]


@dataclass(frozen=True)
class Module:
    """A library and its role. `owned` is ORT or a library that ORT loads; `system` is a C or C++ runtime.

    `operators` is a library of custom operators, and `vendor` one that defines the create function of a pair.
    A `client` has called the API, and its heap is recorded from then on. It is the same module as before.
    """

    path: str
    system: bool = False
    runtime: bool = False
    owned: bool = False
    program: bool = False
    python: bool = False
    calls_for_python: bool = False
    operators: bool = False
    vendor: bool = False
    client: bool = field(default=False, compare=False)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


@dataclass(frozen=True, eq=False)
class Call:
    """An API call from one place.

    `origin` is the same for every call of this function from this stack. `subject` is the origin of the call
    that made the handle which this one works on. `python` follows `native` outwards.
    `is_method`: it is a method of the Python package. `profiled`: its session's profiling was ended.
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
    profiled: bool = False
    is_method: bool = False

    @property
    def chain(self) -> list[Call]:
        """This call and those that it is nested in, innermost first."""
        return [self, *self.outer.chain] if self.outer else [self]

    @property
    def outermost(self) -> Call:
        return self.chain[-1]

    @property
    def is_run(self) -> bool:
        return self.function in ("Run", "RunWithBinding", "RunAsync") or self.function.startswith(
            "InferenceSession.run"
        )


@dataclass(frozen=True, eq=False)
class Site:
    """A place that makes one kind of resource.

    A handle is made by `call` itself. Anything else is made at `native`, while `call` is in progress.
    `once` marks the initialiser of a static, and `of_arena` the heap that an arena takes for itself.
    """

    resource: str
    created_by: str | None
    release_with: str | None = None
    call: Call | None = None
    native: tuple[tuple[Module, int], ...] = ()
    once: bool = False
    of_arena: bool = False

    @property
    def is_handle(self) -> bool:
        return self.resource not in MEMORY

    @property
    def is_session(self) -> bool:
        return self.resource in ("OrtSession", "InferenceSession")

    @property
    def is_python_object(self) -> bool:
        return self.is_handle and bool(self.call and self.call.is_method)

    @property
    def chain(self) -> list[Call]:
        return self.call.chain if self.call else []

    @property
    def outermost(self) -> Call | None:
        return self.call.outermost if self.call else None

    @property
    def in_run(self) -> bool:
        return bool(self.call and self.call.outermost.is_run)

    @property
    def owner(self) -> Module | None:
        """The innermost code that is not a C or C++ runtime. For Python code, its file."""
        for module, _ in self.native:
            if not module.system:
                return module
        for call in self.chain:
            if call.runtime and not (self.is_handle and call is self.call):
                return call.runtime
            for module, _ in call.native:
                if not (module.system or module.calls_for_python):
                    return module
            if call.python and call.python[0].file:
                return Module(call.python[0].file, python=True)
        return None

    @property
    def is_clients_own(self) -> bool:
        """Heap that a caller of the API took outside any call, also where it has an ORT linked in."""
        return self.resource == "heap" and not self.call and bool((owner := self.owner) and owner.client)

    @property
    def by_runtime(self) -> bool:
        return bool((owner := self.owner) and owner.runtime) and not self.is_clients_own


class Amount(NamedTuple):
    number: int = 0
    bytes: int = 0


Key = int
"""Names a group of live resources: a site, with bits above it for what else tells groups apart."""


NodeFinder = Callable[[Key], Mapping[int, Node]]
"""Gives the graph nodes in which a group's site was used, each under a number that identifies it."""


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

    def amounts(self, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        """A row of number and bytes for each of `keys`."""
        everything = distinct(keys, self.keys)
        return self._values(everything)[everything.searchsorted(keys)]

    def _values(self, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        values = np.zeros((len(keys), 2), np.int64)
        values[keys.searchsorted(self.keys)] = np.stack([self.numbers, self.sizes], axis=1)
        return values

    def changed_since(self, earlier: Snapshot) -> list[Key]:
        same = np.array_equal(self.keys, earlier.keys)
        keys = self.keys if same else distinct(self.keys, earlier.keys)
        changed: list[Key] = keys[(self._values(keys) != earlier._values(keys)).any(axis=1)].tolist()
        return changed

    def since(self, earlier: Snapshot) -> Snapshot:
        """What has been added. A block that was regrown counts as one."""
        keys = distinct(self.keys, earlier.keys)
        numbers, sizes = (self._values(keys) - earlier._values(keys)).T
        rows = (numbers > 0) | (sizes > 0)
        return Snapshot(keys[rows], np.maximum(numbers[rows], 1), np.maximum(sizes[rows], 0), self.details)


class Series(NamedTuple):
    """A group's live amount as the work repeats. `times` ascend, and count iterations or API calls."""

    times: NDArray[np.int64]
    numbers: NDArray[np.int64]
    sizes: NDArray[np.int64]


@dataclass(frozen=True)
class Group:
    """What the ledger knows of a group, besides what is live.

    `returned`: a callback returned these handles to ORT.
    `excused`: they are left by a misuse, which is the finding for them and for what they keep alive.
    `calls`: how often its outermost call was made, and `threads` by how many. A thread that follows one that
    has ended counts as the same.
    `freed_by`: the API function that freed the latest to go, or "exit". `freed_with`: the group of the
    handles whose release has freed most. `frees`: any has been seen to go.
    """

    site: Site
    returned: bool = False
    excused: bool = False
    calls: int = 0
    threads: int = 1
    peak: Amount = field(default_factory=Amount)
    freed_by: str | None = None
    freed_with: Key | None = None
    frees: bool = False


class Traits(NamedTuple):
    """The same for many groups, an element each, since ORT's statics alone are thousands.

    `calls` and `owners` are ids that are equal for the same call or module.
    """

    is_handle: NDArray[np.bool_]
    is_heap: NDArray[np.bool_]
    is_buffer: NDArray[np.bool_]
    is_mapping: NDArray[np.bool_]
    once: NDArray[np.bool_]
    of_arena: NDArray[np.bool_]
    calls: NDArray[np.int64]
    owners: NDArray[np.int64]
    freed_with: NDArray[np.int64]
    peak_sizes: NDArray[np.int64]


class Groups(Protocol):
    """What the analysis asks of a ledger."""

    @property
    def full(self) -> bool: ...
    def group(self, key: Key) -> Group: ...
    def traits(self, keys: NDArray[np.int64]) -> Traits: ...
    def call(self, id_: int) -> Call | None: ...
    def exact_calls(self, key: Key) -> int: ...
    def sites(self) -> NDArray[np.int64]: ...
    def sessions(self) -> dict[int, SessionUse]: ...


@dataclass(frozen=True)
class SessionUse:
    """What the sessions from one stack were asked to do: see `session_record` in the tracer's format.h."""

    made_by: Call
    model: str | None = None
    largest_input: dict[str, list[int]] = field(default_factory=dict)
    largest_run: Call | None = None
    distinct_shapes: int = 0
    most_runs: int = 0
    grown_for_input: int = 0
    grown_for_overlap: int = 0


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
    offender_key: Key = 0


class Totals(NamedTuple):
    """The whole process, by the operating system's count."""

    rss: int
    private: int
    descriptors: int
    threads: int


@dataclass(frozen=True)
class Recording:
    """A step, repeated.

    `series` holds each group that changed after warm-up. Resources made since then have an epoch of at least
    `epoch`.
    """

    iterations: int
    epoch: int
    series: dict[Key, Series]
    first: Snapshot
    last: Snapshot
    torn_down: Snapshot
    totals: list[Totals]
    timeline: list[Point]
    memory: Readings | None = None
