"""One finding per cause: folds what a handle keeps alive into that handle.

The pointer graph says who keeps what is live, and the ledger which release freed what is gone. Where neither
knows, as for a thread or a vendor's opaque handle, it goes with the handle whose call made it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.judge import growth, places
from ortprobe.judge.arrays import distinct
from ortprobe.judge.graph import Ids
from ortprobe.judge.reachability import made_with
from ortprobe.judge.snapshot import Key, Namer
from ortprobe.judge.verdict import Observation, SiteVerdict, judge


@dataclass(eq=False)
class Cause:
    """`parts` are the groups that would go with the head."""

    head: SiteVerdict
    parts: list[Key] = field(default_factory=list)


def _last_rise(key: Key, seen: Observation) -> int:
    if key not in seen.series:
        return 0
    series = growth.before_teardown(seen.series[key])
    steps = growth.rises(series.numbers + series.sizes)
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
        in_step = in_step and key not in reach.losses and key not in reach.owners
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
    """A block from an arena's allocator is recorded twice: as a handle, and as the arena's buffer."""
    if handle.site.resource != ALLOCATOR_BLOCK:
        return False
    site = seen.groups.group(key).site
    return site.resource == "arena" and site.call == handle.site.call


def _is_kernels_own(key: Key, call: int, maker: Key, seen: Observation) -> bool:
    """A run does far more than make its outputs: what a kernel takes in it is the kernel's own."""
    made_in = seen.groups.call(call)
    if not (made_in and made_in.outermost.is_run) or len(seen.groups.group(maker).site.chain) > 1:
        return False
    return not seen.groups.group(key).site.by_runtime


def _belongs_to_session(session: SiteVerdict, part: SiteVerdict) -> bool:
    """Kernels and providers release their own handles when their session goes."""
    made, call = session.site.call, part.site.call
    if not (made and call and session.site.is_session) or part.site.is_session or part.group.returned:
        return False
    if (session.kind, session.given_back) != (part.kind, part.given_back) or (
        part.shape and not session.shape
    ):
        return False
    in_setup = call.outermost.is_method and not call.outermost.is_run
    if any(
        c.origin == made.origin or ((in_setup or not call.runtime) and c.subject == made.origin)
        for c in call.chain[1:]
    ):
        return part.evidence != "lost" or session.evidence == "lost"
    # `ort.session()` holds an environment and more beside its session.
    return call.outermost.by_helper and made.by_helper and call.outermost.python == made.python


def _describes(head: SiteVerdict, part: SiteVerdict, seen: Observation) -> bool:
    """A struct or list that holds handles, a FILE's buffer, a thread's state, ORT's note of a mapping."""
    if part.site.is_clients_own and part.kind == "growth":
        # The graph shows neither what is gone, nor that a list's nodes lead to the structs that hold handles.
        alike = part.given_back or part.shape == "larger" or head.amount.number == part.amount.number
        in_step = head.shape and (head.owner, head.given_back) == (part.owner, part.given_back)
        return bool(in_step and alike) or (
            head.kind != "retained" and (part.key, head.key) in seen.reach.holders
        )
    if (head.key != part.key and (part.key, head.key) in seen.reach.holders) and not part.site.by_runtime:
        # ORT's own pointers can keep a handle reachable when its one wrapper is lost.
        one_each = head.kind == part.kind == "leak" and head.amount.number == part.amount.number
        return head.evidence == part.evidence or one_each
    first, second = head.site.outermost, part.site.outermost
    if head.site.is_python_object and part.site.by_runtime and not part.site.in_run:
        # An object keeps its options and its wrapper through Python's own heap, which is not in the graph.
        return bool(head.shape) and part.evidence == "rising" and (not second or second.is_method)
    if not (first and second and first.origin == second.origin) or (head.owner, head.kind) != (
        part.owner,
        part.kind,
    ):
        return False
    if head.site.is_handle:
        return head.kind == "growth" and head.held_until == part.held_until
    by_library = part.site.by_runtime or any(module.system for module, _ in part.site.native[:1])
    return head.amount.number == part.amount.number and (by_library or head.site.resource == "thread")


def _is_small_backlog(head: SiteVerdict) -> bool:
    """A healthy caller keeps kilobytes of results, and of wrappers that await a garbage collector."""
    return head.site.is_clients_own and head.kind == "growth" and head.amount.bytes < 1_000_000


def _merged(
    parts: list[Cause], homes: list[Cause], belongs: Callable[[SiteVerdict, SiteVerdict], bool]
) -> list[Cause]:
    """Adds each part to the first home that it belongs to, and returns those that have none."""
    left = []
    for part in parts:
        if home := next((home for home in homes if belongs(home.head, part.head)), None):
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
        lost = key in seen.reach.losses and complete
        rising = key in shapes and not _follows_its_handles(key, keepers, seen)
        own = (
            [Cause(v) for v in judge(key, shapes[key] if rising else None, seen) if v.evidence]
            if lost or rising
            else []
        )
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


def find_causes(seen: Observation, namer: Namer) -> list[Cause]:
    keys = distinct(seen.live.keys, np.array(list(seen.series), np.int64))
    handle_keys = keys[seen.groups.traits(keys).is_handle].tolist()
    shapes = places.rising_handles([key for key in handle_keys if key in seen.series], seen, namer)
    handles = [Cause(verdict) for key in handle_keys for verdict in judge(key, shapes.get(key), seen)]
    if any(cause.head.given_back for cause in handles):
        sites = seen.groups.sites()
        keys = distinct(keys, sites[seen.groups.traits(sites).peak_sizes > 0])
    memory = _memory_causes(keys[~seen.groups.traits(keys).is_handle], handles, seen)

    heads = _merged(handles, [cause for cause in handles if cause.head.site.is_session], _belongs_to_session)
    heads += [cause for cause in memory if cause.head.site.resource != "heap"]
    heap = [cause for cause in memory if cause.head.site.resource == "heap"]
    heap = _merged(heap, heads, lambda head, part: _describes(head, part, seen))
    return heads + [cause for cause in heap if not _is_small_backlog(cause.head)]
