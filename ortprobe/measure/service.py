"""Measures the processes of a watched command as one service, in which a shared page counts once.

The total is the kernel's PSS. Each process's own parts say what is in it, less what sharing saves. To learn
which parts those savings are in takes a reading of the state. Forks share the same pages, so one is read.
"""

from __future__ import annotations

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from ortprobe.report.memory import PARTS, Service, Usage
from ortprobe.report.state import State
from ortprobe.state import balanced, read_state
from ortprobe.system import linux
from ortprobe.system.process import ProcessMemory
from ortprobe.system.tracer_library import KEEPER

# After a measurement, wait this many times as long as it took: 1% of one core, or 10% while it all grows.
_WAIT, _SHORT_WAIT = 100, 10
# Memory has risen when it is this many times what it was, which bounds the error of the peak.
_RISEN = 1.05
# A later measurement that comes this near to the peak replaces it, since it knows more about the parts.
# One with fewer processes must have risen.
_NEAR_PEAK = 0.98
# Sharing less than this, beyond programs and libraries, is not worth a reading of the state.
_NOTABLE_BYTES = 8_000_000
# The state is read again when what is shared has changed by this part.
_CHANGED = 0.25

_MAPPED_PARTS = ("files", "shared-memory")


@dataclass(frozen=True)
class _Member:
    """`family` is the same for a process and its forks. `usage` is None if the process has no ledger.

    `private` is the anonymous memory that it does not share.
    """

    pid: int
    family: bytes
    usage: Usage | None
    rss: int
    pss: int
    private: int
    anonymous: int
    anonymous_pss: int

    @property
    def mapped(self) -> int:
        return self.rss - self.anonymous

    @property
    def shared(self) -> int:
        return self.rss - self.private

    @property
    def inherited(self) -> int:
        """The anonymous memory that it shares."""
        return max(self.anonymous - self.private, self.anonymous - self.anonymous_pss)

    @property
    def saving(self) -> float:
        """The fraction of that which is charged to the others."""
        return (self.anonymous - self.anonymous_pss) / max(self.inherited, 1)

    @property
    def shares_data(self) -> bool:
        """Whether it shares more than code: pages from before a fork, mapped weights or shared memory."""
        mapped = self.mapped - self.usage.parts["files"] if self.usage else 0
        return max(self.anonymous - self.anonymous_pss, min(mapped, self.rss - self.pss)) >= _NOTABLE_BYTES


@dataclass(frozen=True)
class _Sharing:
    """What a family shares: so many bytes of `weights`, and each part's fraction of the other anonymous pages
    and of the mapped ones. Weights stay shared while the other pages are written to one by one.

    It was read when one of the family had `shared` bytes.
    """

    weights: float
    anonymous: Mapping[str, float]
    mapped: Mapping[str, float]
    shared: int = 0


def _fractions(sizes: Mapping[str, float]) -> dict[str, float]:
    total = sum(sizes.values())
    return {name: size / total for name, size in sizes.items() if size}


def _guessed_sharing(parent: _Member) -> _Sharing:
    """Without a reading of the state, all of the parent's anonymous memory is taken to be shared alike."""
    parts = parent.usage.parts if parent.usage else {}
    anonymous = {name: size for name, size in parts.items() if name not in _MAPPED_PARTS}
    weights = anonymous.pop("weights", 0)
    return _Sharing(weights, _fractions(anonymous), {"files": 1.0})


def _sharing_in(state: State, member: _Member) -> _Sharing:
    saved: dict[str, float] = {name: max(size - state.shares[name], 0) for name, size in state.parts.items()}
    of_files = sum(session.mapped_weights for session in state.sessions) / max(state.parts["weights"], 1)
    mapped = {name: saved.pop(name) for name in _MAPPED_PARTS}
    mapped["weights"] = saved["weights"] * min(of_files, 1)
    weights = (saved.pop("weights") - mapped["weights"]) / (member.saving or 1)
    return _Sharing(
        min(weights, state.parts["weights"]), _fractions(saved), _fractions(mapped), member.shared
    )


def _member(pid: int, family: bytes, usage: Usage | None) -> _Member | None:
    with suppress(OSError, KeyError):
        size = linux.memory_totals(pid)
        # Linux has Pss_Anon from 5.3, and Pss_Dirty from 6.0. Dirty mapped pages are mostly the ledger's.
        anonymous_pss = size.get("Pss_Anon", min(anonymous := size["Anonymous"], size["Pss"]))
        private = max(size["Private_Dirty"] - max(size.get("Pss_Dirty", 0) - anonymous_pss, 0), 0)
        return _Member(pid, family, usage, size["Rss"], size["Pss"], private, anonymous, anonymous_pss)
    return None


def _is_vfork(new: _Member, members: Mapping[int, _Member]) -> bool:
    """Whether a new process is in its parent's memory, as until a spawned program starts.

    A real fork begins with none of the pages of its parent's files.
    """
    with suppress(OSError):
        parent = members.get(int(linux.status_field(new.pid, "PPid") or 0))
        return bool(parent and parent.family == new.family and new.mapped >= (1 - _CHANGED) * parent.mapped)
    return True


def _parts(member: _Member, sharing: _Sharing) -> dict[str, int]:
    """Parts that add up to its PSS. What it has gained since its `usage` was read goes to the rest."""
    own: Mapping[str, float] = (
        member.usage.parts
        if member.usage
        else {name: member.mapped * part for name, part in sharing.mapped.items()}
    )
    weights = min(sharing.weights, member.inherited)
    inherited = {name: (member.inherited - weights) * part for name, part in sharing.anonymous.items()}
    inherited["weights"] = weights
    mapped_saved = member.mapped - (member.pss - member.anonymous_pss)
    known = {}
    for name in dict.fromkeys(("files", *PARTS)):
        # A process without a ledger has no parts, but still has those that it inherited.
        size = max(own.get(name, 0) - mapped_saved * sharing.mapped.get(name, 0), inherited.get(name, 0))
        known[name] = int(size - inherited.get(name, 0) * member.saving)
    rest = "other" if own.get("other", 0) > own.get("application", 0) else "application"
    del known[rest]
    return balanced(member.pss, known, rest)


class ServiceMeter:
    """Measures the processes below `root`. `peak` is the highest of the measurements that were due.

    The methods take the latest usage of each process that has a ledger, by its id. `read_usage` renews one.
    """

    def __init__(
        self, root: int, opener: Callable[[int], int], read_usage: Callable[[int], Usage | None]
    ) -> None:
        self._root, self._opener, self._read_usage = root, opener, read_usage
        self._sharing: dict[bytes, _Sharing] = {}
        self._listed: set[int] = set()
        self._has_newcomers = False
        self._ended_at, self._cost, self._rss = 0.0, 0.0, 0
        self._state_due, self._highest = 0.0, 0
        self.peak: Service | None = None

    def measure_if_due(self, usages: Mapping[int, Usage | None], *, has_several: bool) -> None:
        """Unless the watch `has_several` results, a process is measured only once it has forks."""
        rss = sum(usage.rss for usage in usages.values() if usage)
        is_rising = rss > _RISEN * self._rss or self._has_newcomers or not self._listed.issuperset(usages)
        wait = _SHORT_WAIT if is_rising else _WAIT
        if not usages or time.monotonic() < self._ended_at + wait * self._cost:
            return
        began, families = time.process_time(), self._families(usages)
        is_wanted = has_several or len(_users(families, usages)) > 1
        members = self._members(families, usages) if is_wanted else []
        # What a process shared passes to the others as it ends, and could count twice too.
        is_sound = all(linux.family_of(member.pid) == member.family for member in members)
        self._has_newcomers = not self._listed.issuperset(families)
        self._listed, self._rss, self._cost = set(families), rss, time.process_time() - began
        if members and is_sound:
            service = self._service(members, usages, may_read=time.monotonic() >= self._state_due)
            # The share of files changes with what else runs on the machine.
            size = service.pss - service.parts["files"]
            has_fewer = self.peak and (service.processes or 0) < (self.peak.processes or 0)
            if size >= (_RISEN if has_fewer else _NEAR_PEAK) * self._highest:
                self.peak, self._highest = replace(service, at_peak=True), max(size, self._highest)
        self._ended_at = time.monotonic()

    def now(self, usages: Mapping[int, Usage | None], *, only_these: bool = False) -> Service | None:
        """None unless there are several. With `only_these`, the other processes are left out."""
        families = {
            pid: family for pid, family in self._families(usages).items() if pid in usages or not only_these
        }
        if len(_users(families, usages)) < 2:
            return None
        self._ended_at = 0.0  # so that the peak is no lower than what has been shown
        return self._service(self._members(families, usages), usages, may_read=True)

    def _families(self, usages: Mapping[int, Usage | None]) -> dict[int, bytes]:
        """A keeper counts only in the place of a process that has ended."""
        below = linux.descendants(self._root, without=os.getpid())
        pids = (pid for pid in below if pid in usages or linux.name_of(pid) != KEEPER)
        return {pid: family for pid in pids if (family := linux.family_of(pid))}

    def _members(self, families: Mapping[int, bytes], usages: Mapping[int, Usage | None]) -> list[_Member]:
        found = {
            pid: each for pid, family in families.items() if (each := _member(pid, family, usages.get(pid)))
        }
        known = {*usages, *self._listed}
        return [each for pid, each in found.items() if pid in known or not _is_vfork(each, found)]

    def _service(
        self, members: list[_Member], usages: Mapping[int, Usage | None], *, may_read: bool
    ) -> Service:
        users = _users({member.pid: member.family for member in members}, usages)
        families: dict[bytes, list[_Member]] = defaultdict(list)
        for member in members:
            families[member.family].append(member)
        self._sharing = {family: each for family, each in self._sharing.items() if family in families}
        parts = Counter(dict.fromkeys(PARTS, 0))
        for family, some in families.items():
            example = max(some, key=lambda member: member.shared)
            if may_read and example.pid in users and self._is_stale(example):
                # The last reading of the parent may be from the middle of loading.
                some[0] = replace(some[0], usage=some[0].usage and self._read_usage(some[0].pid))
                self._read_sharing(example)
            sharing = self._sharing.get(family) or _guessed_sharing(some[0])
            for member in some:
                parts.update(_parts(member, sharing))
        rss = sum(member.rss for member in members if member.pid in users)
        return Service(parts.total(), dict(parts), processes=len(users), rss=rss)

    def _is_stale(self, member: _Member) -> bool:
        known = self._sharing.get(member.family)
        return abs(member.shared - known.shared) > _CHANGED * known.shared if known else member.shares_data

    def _read_sharing(self, member: _Member) -> None:
        began = time.process_time()
        with suppress(OSError), closing(ProcessMemory(member.pid, self._opener)) as memory:
            state = read_state(memory, shares=True)
            # Otherwise the processes that it shared with have ended meanwhile.
            if state.rss - sum(state.shares.values()) >= (1 - _CHANGED) * (member.rss - member.pss):
                self._sharing[member.family] = _sharing_in(state, member)
        linux.return_free_memory()
        self._state_due = time.monotonic() + _SHORT_WAIT * (time.process_time() - began)


def _users(families: Mapping[int, bytes], usages: Mapping[int, Usage | None]) -> set[int]:
    """The processes that have used ONNX Runtime, and their forks and parents that have yet to."""
    using = {family for pid, family in families.items() if pid in usages}
    return {pid for pid, family in families.items() if family in using}
