"""What the ledger says, as plain data: the input of the verdict."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ortprobe.report.data import NOT_HANDLES, Frame, Kind, Node
from ortprobe.report.languages import Language

Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]

Address = tuple[str, int]
"""A module's path, and an offset in it."""

Namer = Callable[[Iterable[Address]], Mapping[Address, tuple[Frame, ...]]]


def distinct(*parts: Ids) -> Ids:
    """Each value once, in ascending order. numpy's own set functions import `numpy.ma`, which is slow."""
    values = np.sort(np.concatenate(parts))
    first = np.ones(len(values), bool)
    first[1:] = values[1:] != values[:-1]
    return values[first]


def among(values: Ids, wanted: Sequence[int] | Ids) -> Mask:
    """Whether each of `values` is one of `wanted`."""
    ordered = np.sort(np.asarray(wanted, np.int64))
    return np.asarray(ordered.searchsorted(values, "left") < ordered.searchsorted(values, "right"))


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
    that made the handle which this one works on. `python` follows `native` outwards, with the frames of
    Python or of another such language. `language` is set where its runtime made the call by itself.
    `is_method`: it is a method of the Python package. `profiled`: its session's profiling was ended.
    `once`: the initialiser of a static made it.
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
    once: bool = False
    language: Language | None = None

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
    `once` marks the initialiser of a static, and `of_arena` what an arena takes for itself.
    Of a vendor's handles, some are the address of a block, and some are memory `on_device`.
    `pool` is for heap that one of ORT's threads takes: the origin of the call that started that thread.
    """

    resource: str
    created_by: str | None
    release_with: str | None = None
    call: Call | None = None
    native: tuple[tuple[Module, int], ...] = ()
    once: bool = False
    of_arena: bool = False
    pool: int | None = None
    is_block: bool = False
    on_device: bool = False

    @property
    def is_handle(self) -> bool:
        return self.resource not in NOT_HANDLES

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
            if call.python and call.python[0].file and not call.language:
                return Module(call.python[0].file, python=True)
        return None

    @property
    def is_clients_own(self) -> bool:
        """Whether it is heap that a caller of the API took outside any call."""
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


def _nothing() -> Ids:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The live amount of each group at one moment. In arrays, since ORT's statics are thousands of groups.

    `keys` ascend. `details` has a path for the groups that have one; `handles` and `bytes` are totals.
    The amounts of the `estimated` groups come from a sample of their blocks.
    """

    keys: Ids = field(default_factory=_nothing)
    numbers: Ids = field(default_factory=_nothing)
    sizes: Ids = field(default_factory=_nothing)
    details: dict[Key, str] = field(default_factory=dict)
    handles: int = 0
    bytes: int = 0
    estimated: frozenset[Key] = frozenset()

    def __iter__(self) -> Iterator[Key]:
        yield from self.keys.tolist()

    def __contains__(self, key: Key) -> bool:
        return self.amount(key).number > 0

    def amount(self, key: Key) -> Amount:
        row = self.keys.searchsorted(key)
        if row == len(self.keys) or self.keys[row] != key:
            return Amount()
        return Amount(int(self.numbers[row]), int(self.sizes[row]))

    def amounts(self, keys: Ids) -> Ids:
        """A row of number and bytes for each of `keys`."""
        everything = distinct(keys, self.keys)
        return self._values(everything)[everything.searchsorted(keys)]

    def _values(self, keys: Ids) -> Ids:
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
        return Snapshot(
            keys[rows],
            np.maximum(numbers[rows], 1),
            np.maximum(sizes[rows], 0),
            self.details,
            estimated=self.estimated,
        )


class Series(NamedTuple):
    """A group's live amount as the work repeats. `times` ascend, and count iterations or API calls."""

    times: Ids
    numbers: Ids
    sizes: Ids


class Items(NamedTuple):
    """A group's resources that were live when the work ended, an element each.

    `born` is a time of the series. `ages` count the calls that its thread has made since, and `thread_calls`
    all the calls of that thread. `models` tell sessions of different models apart, and are otherwise 0.
    `at_shutdown`: it has been released since, as the process shut down.
    """

    born: Ids
    threads: Ids
    ages: Ids
    thread_calls: Ids
    models: Ids
    sizes: Ids
    at_shutdown: Mask


class Ages(NamedTuple):
    """How long a group's resources last. `lives` has the longest life so far at each time of its series.

    Lives and ages are on the clock of the thread that made the resource, so a thread that waits does not age
    it.
    """

    items: Items
    lives: Ids


@dataclass(frozen=True)
class Group:
    """What the ledger knows of a group, besides what is live.

    `returned`: a callback returned these handles to ORT.
    `excused`: they are left by a misuse, which is the finding for them, or a forked child has taken them
    over.
    `calls`: how often its outermost call was made, and `threads` by how many. A thread that follows one that
    has ended counts as the same. `fibers`: on how many further stacks those threads made it.
    `freed_by`: the API function that freed the latest to go, or "exit". `freed_with`: the group of the
    handles whose release has freed most. `frees`: any has been seen to go. `collected`: the share of
    those that a garbage collector released.
    """

    site: Site
    returned: bool = False
    excused: bool = False
    calls: int = 0
    threads: int = 1
    fibers: int = 0
    peak: Amount = field(default_factory=Amount)
    freed_by: str | None = None
    freed_with: Key | None = None
    frees: bool = False
    collected: float = 0


class Traits(NamedTuple):
    """What many groups are, an element each. Reading thousands of whole groups would be slow.

    `calls` and `owners` are ids that are equal for the same call or module.
    """

    is_handle: Mask
    is_heap: Mask
    is_buffer: Mask
    is_mapping: Mask
    once: Mask
    of_arena: Mask
    on_device: Mask
    calls: Ids
    owners: Ids
    freed_with: Ids
    peak_sizes: Ids


class Groups(Protocol):
    """What the verdict asks of a ledger."""

    @property
    def full(self) -> bool: ...
    def group(self, key: Key) -> Group: ...
    def traits(self, keys: Ids) -> Traits: ...
    def call(self, id_: int) -> Call | None: ...
    def exact_calls(self, key: Key) -> int: ...
    def sites(self) -> Ids: ...
    def sessions(self) -> dict[int, SessionUse]: ...
    def modules(self) -> list[Module]: ...
    def finalized(self) -> dict[Key, int]: ...


@dataclass(frozen=True)
class SessionUse:
    """What the sessions from one stack were asked to do."""

    distinct_shapes: int = 0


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
