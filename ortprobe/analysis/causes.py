"""One finding per cause: folds what a leaked handle keeps alive into that handle."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from ortprobe import contract
from ortprobe.analysis.holdings import Holding
from ortprobe.contract.types import ALLOCATOR_BLOCK
from ortprobe.model.snapshot import REGION, Call

# These hold a reference to their session's allocator, and so keep its arena alive after the session.
_PINNING = {"OrtAllocator", "OrtValue", "OrtIoBinding"}


@dataclass(eq=False)
class Cause:
    head: Holding
    parts: list[Holding] = field(default_factory=list)


@functools.cache
def makes_session(function: str) -> bool:
    known = contract.functions().get(function)
    return bool(known and any(r.ownership == "owned" and r.resource == "OrtSession" for r in known.rules))


def _releases(function: str) -> bool:
    return function in (*contract.release_functions().values(), "OrtAllocator::Free")


def _by_runtime(holding: Holding) -> bool:
    return bool(holding.owner and holding.owner.runtime)


def _is_region(holding: Holding) -> bool:
    site, amount = holding.site, holding.amount
    return site.resource == "heap" and amount.bytes >= REGION * amount.number and _by_runtime(holding)


def _session_of(call: Call) -> int | None:
    return call.origin if makes_session(call.function) else call.subject


def _can_keep(handle: Holding, memory: Holding) -> bool:
    """Whether memory from a call that made the handle, or worked on it, is there because of the handle."""
    if handle.kind == "growth":
        return memory.rate is not None and memory.kind != "leak"
    if memory.given_back:
        return memory.held_until == "exit"
    # Many handles and one block: the first call set something up for good.
    repeated = memory.rate is not None or memory.amount.number > 1 or handle.amount.number == 1
    return repeated or _is_region(memory)


class _Folder:
    def __init__(self, handles: list[Holding]) -> None:
        self.causes = [Cause(handle) for handle in handles]
        self._made_by: dict[int, list[Cause]] = {}
        # Where one call makes values and the array that lists them, its memory is the values'.
        for cause in sorted(self.causes, key=lambda cause: cause.head.site.resource == ALLOCATOR_BLOCK):
            if cause.head.site.call:
                self._made_by.setdefault(cause.head.site.call.origin, []).append(cause)

    def _at(self, origin: int | None) -> list[Cause]:
        return self._made_by.get(origin or 0, [])

    def session_holding(self, handle: Holding) -> Cause | None:
        """Kernels and providers release their own handles when their session goes."""
        call = handle.site.call
        sessions = [c for c in self.causes if c.head.site.resource == "OrtSession" and c.head is not handle]
        for cause in sessions:
            made = cause.head.site.call
            if not call or not made or cause.head.kind != handle.kind or handle.returned:
                continue
            vendors = call.runtime is None
            if any(c.origin == made.origin or (vendors and c.subject == made.origin) for c in call.chain[1:]):
                return cause
            # `ort.session()` holds an environment and more beside its session.
            if call.outermost.by_helper and made.by_helper and call.outermost.python == made.python:
                return cause
        return None

    def keeping(self, memory: Holding) -> Cause | None:
        for call in memory.chain:
            same_context = [c for c in self._at(call.origin) if c.head.site.call is call]
            for cause in same_context or self._at(call.origin):
                # A handle that leaked once does not explain memory that grows with every call.
                if _can_keep(cause.head, memory) and (cause.head.rate or not memory.rate):
                    return cause
            for cause in self._at(call.subject) if call.mutates else []:
                if _can_keep(cause.head, memory) and (
                    cause.head.site.resource != "OrtEnv" or not memory.rate
                ):
                    return cause
        return None

    def pinning(self, memory: Holding, cycled: set[int]) -> Cause | None:
        """`cycled`: the sessions that each leave something behind."""
        if not memory.outermost or not _by_runtime(memory):
            return None
        session = _session_of(memory.outermost)
        for cause in self.causes:
            head = cause.head
            if memory.site.resource == "arena":
                inside = head.site.resource in ("OrtValue", ALLOCATOR_BLOCK) and head.rate
                if inside and memory.rate and any(call.subject == session for call in head.chain):
                    return cause
            elif _releases(memory.outermost.function):
                # What goes back to an arena is filed there, and stays for as long as the arena does.
                pins = head.site.resource in (*_PINNING, "OrtSession") and head.kind == "leak"
                if pins and not memory.given_back and (head.rate or not memory.rate):
                    return cause
            elif head.site.resource in _PINNING and head.kind == "leak" and not memory.given_back:
                each_time = head.rate and memory.rate and session in cycled and memory.site.resource == "heap"
                if each_time or (_is_region(memory) and any(call.subject == session for call in head.chain)):
                    return cause
        return None


def _accompanied(memory: Holding, causes: Iterable[Cause]) -> Cause | None:
    """The cause whose bookkeeping this is: a list of the things that pile up, or an arena's regions."""
    if memory.site.resource != "heap" or not memory.outermost:
        return None
    for cause in causes:
        head = cause.head
        if head is memory or not head.outermost or head.outermost.origin != memory.outermost.origin:
            continue
        in_arena = head.site.resource in ("arena", "OrtValue", ALLOCATOR_BLOCK) and _by_runtime(memory)
        if memory.kind == "growth" and head.steady and in_arena and (not memory.steady or _is_region(memory)):
            return cause
        if head.site.resource == "arena" and in_arena and memory.kind == "growth":
            return cause
        if head.owner != memory.owner or head.kind != memory.kind:
            continue
        if head.site.resource in ("fd", "thread"):
            # A FILE's buffer, or a std::thread's state.
            if (
                memory.rate
                and head.rate
                and memory.rate.count == head.rate.count
                and _same_code(head, memory)
            ):
                return cause
        elif head.kind == "growth" and head.site.is_handle and head.held_until == memory.held_until:
            return cause
    return None


def _same_code(resource: Holding, memory: Holding) -> bool:
    return bool(memory.site.native and memory.site.native[0][0].system) or resource.site.resource == "thread"


def fold(holdings: Iterable[Holding]) -> tuple[list[Cause], list[Holding]]:
    """The causes, and the memory that belongs to none of them."""
    everything = list(holdings)
    folder = _Folder([h for h in everything if h.site.is_handle and h.kind])
    homes = {cause: folder.session_holding(cause.head) for cause in folder.causes}
    memory = [h for h in everything if not h.site.is_handle]
    cycled = {
        h.outermost.origin for h in memory if h.rate and h.outermost and makes_session(h.outermost.function)
    }
    loose = []
    for holding in memory:
        movable = folder.causes and (holding.rate or not holding.site.once)
        home = (folder.keeping(holding) or folder.pinning(holding, cycled)) if movable else None
        if home:
            home.parts.append(holding)
        else:
            loose.append(holding)
    causes = [cause for cause in folder.causes if not homes[cause] or homes[homes[cause] or cause]]
    for cause, home in homes.items():
        if home and cause not in causes:
            home.parts += [cause.head, *cause.parts]
    causes += [Cause(h) for h in loose if h.kind and h.site.resource != "heap"]
    heads = list(causes)
    for holding in (h for h in loose if h.kind and h.site.resource == "heap"):
        if home := _accompanied(holding, heads):
            home.parts.append(holding)
        else:
            causes.append(Cause(holding))
    return causes, [h for h in loose if not h.kind]
