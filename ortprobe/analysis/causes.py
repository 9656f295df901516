"""One finding per cause: folds what a leaked handle keeps alive into that handle.

Each rule below gives one reason why `part` is there because of `head`. The first that holds wins.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from ortprobe import contract
from ortprobe.analysis.holdings import Holding
from ortprobe.contract.types import ALLOCATOR_BLOCK
from ortprobe.model.snapshot import REGION, Call

PYTHON_SESSIONS = "InferenceSession."
PYTHON_SESSION = f"{PYTHON_SESSIONS}__init__"
PYTHON_SETUP = f"{PYTHON_SESSIONS}initialize_session"
# Even a one-node graph is more blocks than this; a destroyed session leaves a few.
BLOCKS_OF_A_SESSION = 40

# These hold a reference to their session's allocator, and so keep its arena alive after the session.
_PINNING = {"OrtAllocator", "OrtValue", "OrtIoBinding"}
_IN_ARENAS = {"arena", "OrtValue", "OrtIoBinding", ALLOCATOR_BLOCK}

Rule = Callable[[Holding, Holding], bool]


@dataclass(eq=False)
class Cause:
    head: Holding
    parts: list[Holding] = field(default_factory=list)


@functools.cache
def _concerns(function: str, resource: str, *, or_changes: bool = False) -> bool:
    """Whether the function makes a handle of this type, or takes one first and may change it."""
    known = contract.functions().get(function)
    if known and or_changes and known.parameters and known.parameters[0].ctype == f"{resource}*":
        return True
    return bool(known and any(r.ownership == "owned" and r.resource == resource for r in known.rules))


@functools.cache
def _taken_over(resource: str) -> frozenset[str]:
    """The handle types that one of this type takes over, directly or through another."""
    direct = {
        rule.resource
        for function in contract.functions().values()
        for rule in function.rules
        if rule.ownership.startswith("consumed") and rule.resource and rule.resource != resource
        if any(p.name == rule.holder and p.base == resource for p in function.parameters)
    }
    return frozenset(direct.union(*map(_taken_over, direct)))


def makes_session(function: str) -> bool:
    return _concerns(function, "OrtSession")


def releases(function: str) -> bool:
    return function in (*contract.release_functions().values(), "OrtAllocator::Free")


def _function(holding: Holding) -> str:
    return holding.outermost.function if holding.outermost else ""


def _by_runtime(holding: Holding) -> bool:
    return bool(holding.owner and holding.owner.runtime)


def _is_region(holding: Holding) -> bool:
    site, amount = holding.site, holding.amount
    return site.resource == "heap" and amount.bytes >= REGION * amount.number and _by_runtime(holding)


def _same_session(head: Holding, part: Holding) -> bool:
    call = part.outermost
    session = call and (call.origin if makes_session(call.function) else call.subject)
    return bool(session) and any(call.subject == session for call in head.chain)


def _made_by_kernels_call(head: Holding, part: Holding) -> bool:
    return any(call is head.site.call for call in part.chain[:-1])


def _can_keep(head: Holding, part: Holding) -> bool:
    # A run does far more than make its outputs, and what it loses is a leak of its own.
    if part.lost and part.in_run and not _made_by_kernels_call(head, part):
        return False
    if head.kind == "growth":
        together = len({head.held_until, part.held_until} - {None, "teardown"}) < 2
        return part.rate is not None and part.kind != "leak" and together
    if part.given_back:
        return part.held_until == "exit" and head.rate is not None
    # Many handles and one block: the first call set something up for good.
    return part.rate is not None or part.amount.number > 1 or head.amount.number == 1 or _is_region(part)


def _in_step(head: Holding, part: Holding) -> bool:
    """A handle that leaked once does not explain memory that grows with every call."""
    return _can_keep(head, part) and bool(head.rate or not part.rate)


def _is_kernels_own(head: Holding, part: Holding) -> bool:
    """Outputs are ORT's memory, whatever else a kernel allocates during the same run."""
    return part.in_run and head.site.call is head.outermost and bool(part.rate) and not _by_runtime(part)


def _made(head: Holding) -> Call:
    assert head.site.call is not None
    return head.site.call


def _made_by_the_same_call(head: Holding, part: Holding) -> bool:
    return part.site.call is _made(head) and _made_with_it(head, part)


def _made_with_it(head: Holding, part: Holding) -> bool:
    same_call = any(call.origin == _made(head).origin for call in part.chain)
    return same_call and _in_step(head, part) and not _is_kernels_own(head, part)


def _added_to_it(head: Holding, part: Holding) -> bool:
    worked_on = any(call.mutates and call.subject == _made(head).origin for call in part.chain)
    # What grows with every run of one session may be a second cause, unless the profiler accounts for it.
    unexplained = part.in_run and not (_by_runtime(part) and part.chain[-1].profiling)
    return worked_on and (_in_step if head.site.resource == "OrtEnv" or unexplained else _can_keep)(
        head, part
    )


def _is_bound_output(head: Holding, part: Holding) -> bool:
    """A bound run makes the data of its outputs, and a later call their handles."""
    run, fetch = part.outermost, head.site.call
    of_session = bool(run and fetch and run.function == "RunWithBinding" and run.subject in fetch.bound_to)
    return of_session and head.site.resource == "OrtValue"


def _holds_its_values(head: Holding, part: Holding) -> bool:
    """A binding or a sequence keeps the values in it after their own handles are released."""
    container = head.site.resource == "OrtIoBinding" or head.site.created_by == "CreateValue"
    container |= _is_bound_output(head, part)
    of_values = part.in_run or _concerns(_function(part), "OrtValue")
    in_step = _in_step(head, part) or bool(head.rate and part.site.resource == "arena")
    return container and of_values and _by_runtime(part) and in_step


def _owns_what_it_was_given(head: Holding, part: Holding) -> bool:
    """A model keeps its graph, and that its nodes, though their handles have ended."""
    given = any(_concerns(_function(part), kind, or_changes=True) for kind in _taken_over(head.site.resource))
    return given and not part.in_run and _by_runtime(part) and _in_step(head, part)


def _shared_with_its_options(head: Holding, part: Holding) -> bool:
    """A session goes on sharing parts of the options that it was made from."""
    from_options = _concerns(_function(part), "OrtSessionOptions", or_changes=True)
    return head.site.resource == "OrtSession" and from_options and _in_step(head, part)


def _holds_its_data(head: Holding, part: Holding) -> bool:
    inside = head.site.resource in _IN_ARENAS and part.site.resource == "arena"
    return inside and bool(head.rate and part.rate) and _same_session(head, part)


def _filed_in_its_arena(head: Holding, part: Holding) -> bool:
    """What goes back to an arena is filed there, and stays for as long as the arena does."""
    keeps_arena = head.site.resource in (*_PINNING, "OrtSession")
    return keeps_arena and releases(_function(part)) and _by_runtime(part) and _in_step(head, part)


def _pins(cycled: set[int]) -> Rule:
    """`cycled`: the origins of the sessions that each leave something behind."""

    def rule(head: Holding, part: Holding) -> bool:
        call = part.outermost
        if head.site.resource not in _PINNING or not call:
            return False
        if head.kind == "growth":
            outlived = _same_session(head, part) and not cycled.isdisjoint({call.origin, call.subject})
            return outlived and part.kind == "growth" and part.site.resource == "heap" and _by_runtime(part)
        if part.given_back:
            return False
        each_time = (
            bool(head.rate and part.rate)
            and not (part.lost and part.in_run)
            and not cycled.isdisjoint({call.origin, call.subject})
        )
        its_arena = each_time or (_is_region(part) and _same_session(head, part))
        return its_arena and part.site.resource == "heap" and _by_runtime(part)

    return rule


def _pins_python_arenas(memory: Sequence[Holding]) -> Rule:
    """The same in the official package, whose calls do not say which session they work on."""
    cycled = any(h.rate and h.kind and _function(h) == PYTHON_SETUP for h in memory)

    def rule(head: Holding, part: Holding) -> bool:
        pinning = head.site.resource in _PINNING and _function(head).startswith(PYTHON_SESSIONS)
        of_sessions = not part.outermost or _function(part).startswith(PYTHON_SESSIONS)
        heap = part.site.resource == "heap" and _by_runtime(part) and not (part.lost and part.in_run)
        return cycled and pinning and of_sessions and heap and bool(head.rate and part.rate)

    return rule


def _belongs_to_session(head: Holding, part: Holding) -> bool:
    """Kernels and providers release their own handles when their session goes."""
    if head.site.resource != "OrtSession" or head.kind != part.kind or part.returned:
        return False
    if part.site.resource == "OrtSession":
        return False
    made, call = _made(head), _made(part)
    vendors = call.runtime is None
    if any(c.origin == made.origin or (vendors and c.subject == made.origin) for c in call.chain[1:]):
        return True
    # `ort.session()` holds an environment and more beside its session.
    return call.outermost.by_helper and made.by_helper and call.outermost.python == made.python


def _together(head: Holding, part: Holding) -> bool:
    return bool(head.outermost and part.outermost and head.outermost.origin == part.outermost.origin)


def _is_arenas_bookkeeping(head: Holding, part: Holding) -> bool:
    """An arena that fills takes more regions, and longer lists of its chunks."""
    in_steps = head.site.resource == "arena" or (head.steady and (not part.steady or _is_region(part)))
    of_arena = head.site.resource in _IN_ARENAS and _by_runtime(part) and part.kind == "growth"
    bound = (head.site.resource == "OrtIoBinding" and part.in_run) or _is_bound_output(head, part)
    return of_arena and in_steps and (bound or _together(head, part))


def _describes_it(head: Holding, part: Holding) -> bool:
    """A FILE's buffer, a std::thread's state, ORT's note of what to unmap, a list of handles that pile up."""
    if not _together(head, part) or (head.owner, head.kind) != (part.owner, part.kind):
        return False
    if head.site.is_handle:
        return head.kind == "growth" and head.held_until == part.held_until
    by_library = _by_runtime(part) or any(module.system for module, _ in part.site.native[:1])
    one_each = head.amount.number == part.amount.number
    return one_each and (by_library or head.site.resource == "thread")


def _is_python_sessions(head: Holding, part: Holding) -> bool:
    return _by_runtime(part) and part.kind == head.kind


def _python_sessions(loose: Sequence[Holding]) -> list[Holding]:
    """The official package's sessions are no handles. Where they pile up, their largest part stands in."""
    parts = [
        h for h in loose if h.kind and h.rate and _function(h) == PYTHON_SESSION and h.site.resource == "heap"
    ]
    whole = sum(h.rate.count for h in parts if h.rate) >= BLOCKS_OF_A_SESSION
    return [max(parts, key=lambda h: h.amount.bytes)] if whole else []


def _perhaps_kept(part: Holding, handles: Sequence[Holding]) -> Holding:
    """Memory that a leaked session might have given back is not known to be more than growth."""
    sessions = {_made(h).origin for h in handles if h.site.resource == "OrtSession" and h.kind == "leak"}
    of_leaked = part.outermost and part.outermost.subject in sessions
    return replace(part, kind="growth") if part.kind == "leak" and of_leaked and not part.lost else part


def _house(parts: Iterable[Holding], causes: Sequence[Cause], *rules: Rule) -> list[Holding]:
    """Adds each part to its cause, and returns those that have none."""
    homeless = []
    for part in parts:
        movable = part.rate or not part.site.once
        homes = (c for rule in rules if movable for c in causes if c.head is not part and rule(c.head, part))
        if home := next(homes, None):
            home.parts.append(part)
        else:
            homeless.append(part)
    return homeless


def fold(holdings: Iterable[Holding]) -> tuple[list[Cause], list[Holding]]:
    """The causes, and the memory that belongs to none of them."""
    everything = list(holdings)
    handles = [h for h in everything if h.site.is_handle and h.kind and h.site.call]
    memory = [h for h in everything if not h.site.is_handle]
    # Innermost first. Where one call makes values and an array of them, its memory is the values'.
    handles.sort(key=lambda h: (-len(h.chain), h.site.resource == ALLOCATOR_BLOCK))
    causes = [Cause(handle) for handle in handles]
    cycled = {h.outermost.origin for h in memory if h.rate and h.outermost and makes_session(_function(h))}
    direct = _made_by_the_same_call, _made_with_it, _added_to_it, _holds_its_data
    pinned = _pins(cycled), _pins_python_arenas(memory)
    shared = _holds_its_values, _filed_in_its_arena, _shared_with_its_options, _owns_what_it_was_given
    loose = _house(memory, causes, *direct, *pinned, *shared)

    for cause in list(causes):
        if session := next((c for c in causes if _belongs_to_session(c.head, cause.head)), None):
            session.parts += [cause.head, *cause.parts]
            causes.remove(cause)

    loose = [_perhaps_kept(h, handles) for h in loose]
    sessions = [Cause(head) for head in _python_sessions(loose)]
    judged = _house(
        (h for h in loose if h.kind and all(h is not s.head for s in sessions)), sessions, _is_python_sessions
    )
    causes += [Cause(h) for h in judged if h.site.resource != "heap"]
    heap = _house(
        (h for h in judged if h.site.resource == "heap"), causes, _is_arenas_bookkeeping, _describes_it
    )
    return [*causes, *sessions, *map(Cause, heap)], [h for h in loose if not h.kind]
