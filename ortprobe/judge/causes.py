"""One finding per cause: folds what a handle keeps alive into that handle.

The pointer graph says who keeps what is live, and the ledger which release freed what is gone. Where neither
knows, as for a thread or a vendor's opaque handle, it goes with the handle whose call made it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.judge import places, rising
from ortprobe.judge.evidence import Ids, Key, distinct
from ortprobe.judge.reachability import made_with
from ortprobe.judge.verdict import Observation, SiteVerdict, judge
from ortprobe.report import languages


@dataclass(eq=False)
class Cause:
    """A group with a verdict, and the `parts` that releasing it would free as well."""

    head: SiteVerdict
    parts: list[Key] = field(default_factory=list)


def _last_rise(key: Key, seen: Observation) -> int:
    if key not in seen.series:
        return 0
    series = rising.before_teardown(seen.series[key])
    steps = rising.rises(series.numbers + series.sizes)
    return int(series.times[steps[-1]]) if len(steps) else 0


def _follows_its_handles(key: Key, owners: list[Cause], seen: Observation) -> bool:
    """Whether it rose only as they did. A handle made once does not explain what has risen since."""
    handles = [owner.head.key for owner in owners] + [seen.groups.group(key).freed_with or 0]
    return _last_rise(key, seen) <= max(_last_rise(handle, seen) for handle in handles)


def _owners(keys: list[Key], handles: list[Cause], seen: Observation) -> dict[Key, list[Cause]]:
    """For each group of memory, the causes that have it: one for what is live, and one for what is gone."""
    if not handles:
        return {key: [] for key in keys}
    reach, array = seen.reach, np.array(keys, np.int64)
    live = {cause.head.key: cause for cause in handles if not cause.head.given_back}
    gone = {cause.head.key: cause for cause in handles if cause.head.given_back}
    traits = seen.groups.traits(array)
    columns = (
        made_with(seen.groups, array, {*live, *gone}),
        traits.calls,
        traits.freed_with,
        traits.once,
        seen.live.amounts(array)[:, 0],
    )
    found = {}
    for key, maker, call, freed_with, once, number in zip(
        keys, *(column.tolist() for column in columns), strict=True
    ):
        owners = [live.get(reach.owners.get(key, 0)), gone.get(freed_with)]
        # A full ledger lacks some handles, so the graph lacks some owners.
        in_graph = key in reach.searched and maker in reach.searched and not seen.groups.full
        unknown = not in_graph if number else not freed_with
        made_it = (live.get(maker) if number else None) or gone.get(maker) or live.get(maker)
        # What only a session's threads point to, for one, is not reached from the session.
        in_step = bool(made_it and made_it.head.shape and key in seen.series and not freed_with)
        in_step = in_step and key not in seen.losses and key not in reach.owners
        if (
            made_it
            and not any(owners)
            and (unknown or in_step)
            and not once
            and not _is_kernels_own(key, call, maker, seen)
        ):
            owners = [made_it]
        if made_it and _is_the_block_itself(key, made_it.head, seen):
            owners = [made_it]
        found[key] = [owner for owner in owners if owner]
    return found


def _is_the_block_itself(key: Key, handle: SiteVerdict, seen: Observation) -> bool:
    """Whether this memory is that block, recorded again as a buffer or as heap; or a driver's note of it."""
    if handle.site.resource != ALLOCATOR_BLOCK and not handle.site.is_block:
        return False
    site = seen.groups.group(key).site
    return site.call == handle.site.call and not site.of_arena


def _is_kernels_own(key: Key, call: int, maker: Key, seen: Observation) -> bool:
    """Whether a plug-in's kernel took this memory during a run.

    It then belongs to none of the run's outputs.
    """
    made_in = seen.groups.call(call)
    if not (made_in and made_in.outermost.is_run) or len(seen.groups.group(maker).site.chain) > 1:
        return False
    return not seen.groups.group(key).site.by_runtime


def _is_sessions_own(session: SiteVerdict, part: SiteVerdict, seen: Observation) -> bool:
    """Whether a kernel or a provider made this handle for the session, and would release it with that."""
    made, call = session.site.call, part.site.call
    if not (made and call and session.site.is_session) or part.site.is_session or part.group.returned:
        return False
    same_fate = (session.kind, session.given_back) == (part.kind, part.given_back)
    if not same_fate or (part.shape and not session.shape):
        return False
    in_setup = call.outermost.is_method and not call.outermost.is_run
    if any(
        c.origin == made.origin or ((in_setup or not call.runtime) and c.subject == made.origin)
        for c in call.chain[1:]
    ):
        return part.evidence != "lost" or session.evidence == "lost"
    # `ort.session()` holds an environment and more beside its session.
    return call.outermost.by_helper and made.by_helper and call.outermost.python == made.python


def _is_in_bindings_object(head: SiteVerdict, part: SiteVerdict, seen: Observation) -> bool:
    """Whether a binding keeps this beside `head`, in one object that one line of the user's makes."""
    stacks, binding = seen.stacks, seen.stacks.binding(head.site)
    if not (binding and head.site.resource in binding.releases) or stacks.is_bindings_own(head.site):
        return False
    if part.kind not in (head.kind, "retained"):
        return False
    is_its_heap = part.site.is_clients_own and languages.binding_of(stacks.whole(part.site)) is binding
    if not (stacks.is_bindings_own(part.site) if part.site.is_handle else is_its_heap):
        return False
    callers, its_callers = (languages.beyond_binding(stacks.whole(each.site)) for each in (head, part))
    # A stack is cut off after so many frames, of which the binding takes more for one part than another.
    if not (callers and its_callers):
        return head.site.is_session and part.site.resource in binding.own
    return all(a == b for a, b in zip(callers, its_callers, strict=False))


def _is_held_by_its_outputs(head: SiteVerdict, part: SiteVerdict, seen: Observation) -> bool:
    """Whether it is a session that the binding keeps open for as long as these outputs live."""
    binding, run, made = seen.stacks.binding(head.site), head.site.call, part.site.call
    if not (binding and binding.outputs_hold_session and run and made and run.is_run):
        return False
    return part.site.is_session and run.subject == made.origin and head.kind == "leak" and not part.shape


def _is_clients_container(head: SiteVerdict, part: SiteVerdict, seen: Observation) -> bool:
    """Whether this heap of a client's is the list or the array in which it keeps the handles."""
    if not (part.site.is_clients_own and part.shape and part.evidence != "lost"):
        return False
    # The graph shows neither what is gone, nor that a list's nodes lead to the structs that hold handles.
    alike = part.given_back or part.shape == "larger" or head.amount.number == part.amount.number
    in_step = head.shape and (head.owner, head.given_back) == (part.owner, part.given_back)
    return bool(in_step and alike) or (head.kind != "retained" and (part.key, head.key) in seen.reach.holders)


def _is_wrapper(head: SiteVerdict, part: SiteVerdict, seen: Observation) -> bool:
    """Whether these blocks point to the handles, and share their fate."""
    if (part.key, head.key) not in seen.reach.holders or part.site.by_runtime or not part.evidence:
        return False
    # ORT's own pointers can keep a handle reachable when its one wrapper is lost.
    one_each = head.kind == part.kind == "leak" and head.amount.number == part.amount.number
    binding = seen.stacks.binding(head.site)
    dropped_at_exit = bool(binding and binding.open_at_exit and part.owner == head.owner)
    return head.evidence == part.evidence or one_each or dropped_at_exit


def _is_python_objects_own(head: SiteVerdict, part: SiteVerdict, seen: Observation) -> bool:
    """Whether it is the options or the wrapper of a Python object, which holds them through Python's heap."""
    if not (head.site.is_python_object and head.shape and part.site.by_runtime) or part.site.in_run:
        return False
    return part.evidence == "rising" and (not part.site.outermost or part.site.outermost.is_method)


def _is_thread_pools_own(head: SiteVerdict, part: SiteVerdict, seen: Observation) -> bool:
    """Whether the threads of sessions that pile up took it.

    An idle thread takes memory for itself at any time, and that is booked to the latest run of any session.
    """
    made = head.site.call
    is_their_pool = made and head.site.is_session and head.shape and part.site.pool == made.origin
    return bool(is_their_pool and part.site.by_runtime and part.evidence == "rising")


def _is_bookkeeping(head: SiteVerdict, part: SiteVerdict, seen: Observation) -> bool:
    """Whether it only describes `head`, as a FILE's buffer or ORT's note of a mapping do."""
    first, second = head.site.outermost, part.site.outermost
    if not (first and second and first.origin == second.origin):
        return False
    if (head.owner, head.kind) != (part.owner, part.kind):
        return False
    if head.site.is_handle:
        return head.kind == "growth" and head.held_until == part.held_until
    by_library = part.site.by_runtime or any(module.system for module, _ in part.site.native[:1])
    return head.amount.number == part.amount.number and (by_library or head.site.resource == "thread")


Belongs = Callable[[SiteVerdict, SiteVerdict, Observation], bool]

# When a cause is only a part of another: first for handles, then for heap.
HANDLE_PARTS: tuple[Belongs, ...] = (_is_sessions_own, _is_in_bindings_object, _is_held_by_its_outputs)
HEAP_PARTS: tuple[Belongs, ...] = (
    _is_clients_container,
    _is_wrapper,
    _is_in_bindings_object,
    _is_python_objects_own,
    _is_thread_pools_own,
    _is_bookkeeping,
)


def _folded(
    parts: list[Cause], homes: list[Cause], rules: Sequence[Belongs], seen: Observation
) -> list[Cause]:
    """Adds each part to the first home that a rule gives it to, and returns those that have none."""
    left = []
    for part in parts:
        home = next((h for h in homes if any(belongs(h.head, part.head, seen) for belongs in rules)), None)
        if home:
            home.parts += [part.head.key, *part.parts]
        else:
            left.append(part)
    return left


def _memory_causes(keys: Ids, handles: list[Cause], seen: Observation) -> list[Cause]:
    """Adds each group of memory to the handles that keep it, unless it is lost or rises by itself."""
    owners = _owners(keys.tolist(), handles, seen)
    # An arena's own memory only follows the buffers in it.
    moving = [key for key in keys[~seen.groups.traits(keys).of_arena].tolist() if key in seen.series]
    shapes = places.rising_memory([key for key in moving if not any(o.head.shape for o in owners[key])], seen)
    causes = []
    for key, keepers in owners.items():
        complete = all(keeper.head.key in seen.reach.searched and not seen.groups.full for keeper in keepers)
        lost = key in seen.losses and complete
        shape = shapes[key] if key in shapes and not _follows_its_handles(key, keepers, seen) else None
        verdicts = judge(key, shape, seen) if lost or shape else ()
        own = [Cause(verdict) for verdict in verdicts if verdict.evidence or (verdict.shape and not keepers)]
        causes += own
        for keeper in () if own else keepers:
            keeper.parts.append(key)
    # What is lost takes along what only it pointed to.
    lost_memory = {cause.head.key: cause for cause in causes if cause.head.evidence == "lost"}
    taken = {
        key: lost_memory[owner]
        for key, owner in seen.reach.owners.items()
        if owner in lost_memory and key not in lost_memory
    }
    for key, cause in taken.items():
        cause.parts.append(key)
    return [cause for cause in causes if cause.head.key not in taken]


def _can_have_parts(handle: SiteVerdict, seen: Observation) -> bool:
    binding = seen.stacks.binding(handle.site)
    return handle.site.is_session or bool(binding and handle.site.resource in binding.releases)


def _without_rise(region: Cause, seen: Observation) -> list[Cause]:
    """An arena's regions rise only with its buffers, or with the sessions that they are a part of."""
    return [Cause(verdict, region.parts) for verdict in judge(region.head.key, None, seen)]


def find_causes(seen: Observation) -> list[Cause]:
    """Judges every group, and folds each into the cause that it is a part of."""
    keys = distinct(seen.live.keys, np.array([*seen.series, *seen.finalized], np.int64))
    handle_keys = keys[seen.groups.traits(keys).is_handle].tolist()
    lines = places.lines(handle_keys, seen)
    shapes = places.rising_handles(lines, seen)
    finalized = {key for line in lines if not seen.finalized.keys().isdisjoint(line) for key in line}
    sites = [seen.groups.group(key).site for key in handle_keys if key in seen.live or key in shapes]
    seen.stacks.prepare(site for site in sites if not site.is_python_object)
    handles = [
        Cause(verdict)
        for key in handle_keys
        for verdict in judge(key, shapes.get(key), seen, finalized=key in finalized)
    ]
    if any(cause.head.given_back for cause in handles):
        every_site = seen.groups.sites()
        keys = distinct(keys, every_site[seen.groups.traits(every_site).peak_sizes > 0])
    memory = _memory_causes(keys[~seen.groups.traits(keys).is_handle], handles, seen)

    heads = _folded(
        handles, [each for each in handles if _can_have_parts(each.head, seen)], HANDLE_PARTS, seen
    )
    regions = {cause.head.key: cause for cause in heads if cause.head.site.of_arena}
    heads = [cause for cause in heads if cause.head.key not in regions]
    heads += [cause for region in regions.values() for cause in _without_rise(region, seen)]
    heads += [cause for cause in memory if cause.head.site.resource != "heap" and cause.head.evidence]
    heap = _folded([cause for cause in memory if cause.head.site.resource == "heap"], heads, HEAP_PARTS, seen)
    return heads + [cause for cause in heap if cause.head.evidence]
