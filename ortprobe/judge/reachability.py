"""What the pointer graph proves: which groups are lost, and which handle keeps which group alive."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.judge.evidence import Call, Groups, Ids, Key, Mask, among, distinct

_STATIC = -1


@dataclass(frozen=True)
class Nodes:
    """The heap blocks, arena buffers and mappings, an element each.

    `keys` are their groups, and `handles` the group of the handle that lives in each, or 0.
    `ticks` say which call made each, and `ids` are the same for one block in every reading of the memory.
    """

    keys: Ids
    handles: Ids
    ticks: Ids
    ids: Ids

    @property
    def members(self) -> Ids:
        """The group that each is a member of. A handle's own block stands for the handle."""
        return np.where(self.handles != 0, self.handles, self.keys)


@dataclass(frozen=True)
class Graph:
    """Node `sources[i]` points to node `targets[i]`; `exact[i]` if at its first byte.

    `roots` are the nodes that something else points to: a stack, a register, a global variable or memory that
    is not recorded. `exact_roots` are pointed to at their first byte, and `globals` by a global variable.
    """

    nodes: Nodes
    sources: Ids
    targets: Ids
    exact: Mask
    roots: Mask
    exact_roots: Mask
    globals: Mask

    def with_roots(self, ids: Ids) -> Graph:
        """The graph with these nodes as further roots."""
        held = among(self.nodes.ids, ids)
        return replace(self, roots=self.roots | held, exact_roots=self.exact_roots | held)


class Loss(NamedTuple):
    """What the scan found of one group.

    Of its `live` members, nothing points to `lost`, and something to the first byte of `held`.

    The rest are hit in the middle, most often by stale pointers. `repeated`: more than one call lost some.
    In a process that runs, only the `confirmed` ones were missed by reading after reading, and others were
    `found_again`.
    """

    live: int
    lost: int
    held: int
    repeated: bool
    confirmed: int | None = None
    found_again: int = 0


@dataclass(frozen=True)
class Reach:
    """What a scan proves.

    `owners` gives the group that keeps most of a group alive. `holders` are pairs of a group of blocks and
    the handles that those point to. `searched` has the groups that are in the graph at all.
    """

    losses: dict[Key, Loss] = field(default_factory=dict)
    owners: dict[Key, Key] = field(default_factory=dict)
    holders: frozenset[tuple[Key, Key]] = frozenset()
    searched: frozenset[Key] = frozenset()


class _Flood:
    """Flood fill over the graph's edges."""

    def __init__(self, graph: Graph) -> None:
        degrees = np.bincount(graph.sources, minlength=len(graph.roots))
        self._points = degrees > 0
        self._starts = np.append(0, np.cumsum(degrees)).data
        self._targets = graph.targets[np.argsort(graph.sources, kind="stable")].data

    def spread(self, labels: Ids, seeds: Mask | Ids, closed: Mask) -> None:
        """Gives each node with no label that of the nearest seed. Visits each node and edge once."""
        starts, targets, label, skip = self._starts, self._targets, labels.data, closed.data
        waiting = deque((np.flatnonzero(seeds & self._points) if seeds.dtype == bool else seeds).tolist())
        while waiting:
            node = waiting.popleft()
            for target in targets[starts[node] : starts[node + 1]]:
                if not label[target] and not skip[target]:
                    label[target] = label[node]
                    waiting.append(target)


def made_with(groups: Groups, keys: Ids, handles: Iterable[Key]) -> Ids:
    """For each group, the one of `handles` whose call made it, or that its call was changing; or 0."""
    by_call: dict[Call, Key] = {}
    # Where one call makes values and an array of them, its memory is the values'.
    for key in sorted(handles, key=lambda key: groups.group(key).site.resource != ALLOCATOR_BLOCK):
        if call := groups.group(key).site.call:
            by_call[call] = key
    by_origin: dict[int | None, Key] = {call.origin: key for call, key in by_call.items()}

    def handle_of(innermost: Call | None) -> Key:
        for call in innermost.chain if innermost else ():
            changed = by_origin.get(call.subject, 0) if call.mutates or call.is_method else 0
            if key := by_call.get(call) or by_origin.get(call.origin) or changed:
                return key
        return 0

    calls, rows = np.unique(groups.traits(keys).calls, return_inverse=True)
    return np.array([handle_of(groups.call(call)) for call in calls.tolist()], np.int64)[rows]


def _label_by_handle(graph: Graph, flood: _Flood, groups: Groups, statics: Mask) -> Ids:
    """Labels each node with the group of the handle that keeps it alive, or as a static.

    Statics come first and sessions next, so that what a handle only shares with them is not charged to it.
    Memory is full of stale pointers, and one would do to hand over a whole session. So neither takes what was
    made with a handle of another kind, until that handle has had its turn.
    """
    nodes, nothing = graph.nodes, np.zeros_like(graph.roots)
    labels, handles = nodes.handles.copy(), distinct(nodes.handles[nodes.handles != 0]).tolist()
    keys, rows = np.unique(nodes.keys, return_inverse=True)
    makers = made_with(groups, keys, handles)[rows]
    session_keys = [key for key in handles if groups.group(key).site.is_session]
    sessions = np.isin(nodes.handles, session_keys)
    static = (labels == 0) & (statics | (graph.globals & (makers == 0)))
    labels[static] = _STATIC
    flood.spread(labels, static, makers != 0)
    flood.spread(labels, sessions, (makers != 0) & ~np.isin(makers, session_keys))
    flood.spread(labels, (nodes.handles != 0) & ~sessions, nothing)
    flood.spread(labels, labels > 0, nothing)
    return labels


def _label_lost(graph: Graph, flood: _Flood, is_mapping: Mask, labels: Ids, reachable: Mask) -> None:
    """Labels each unreachable node with the group of the lost block that leads to it, which may be itself."""
    keys = graph.nodes.keys
    labels[~reachable & (labels == _STATIC)] = 0
    left = ~reachable & (labels == 0)
    pointed_to = np.zeros_like(left)
    pointed_to[graph.targets[left[graph.sources]]] = True
    direct = left & (~pointed_to | is_mapping)
    labels[direct] = keys[direct]
    flood.spread(labels, direct, reachable)
    for node in np.flatnonzero(~reachable & (labels == 0)).tolist():  # cycles
        if not labels[node]:
            labels[node] = keys[node]
            flood.spread(labels, np.array([node]), reachable)


def _pairs(first: Ids, second: Ids) -> tuple[Ids, Ids, Ids]:
    """The distinct pairs, and how often each occurs."""
    packed, counts = np.unique(first << 32 | second, return_counts=True)
    return packed >> 32, packed & 0xFFFFFFFF, counts


def count_each(keys: Ids) -> dict[Key, int]:
    """How often each key occurs."""
    return dict(zip(*(column.tolist() for column in np.unique(keys, return_counts=True)), strict=True))


def _owners(keys: Ids, labels: Ids) -> dict[Key, Key]:
    """The group that keeps each group alive. Its members vote, since stale pointers mislead a few."""
    owned = (labels > 0) & (labels != keys)
    live, voters = count_each(keys), count_each(keys[owned])
    groups, owners, votes = _pairs(keys[owned], labels[owned])
    most_last = np.argsort(votes, kind="stable")
    winners = dict(zip(groups[most_last].tolist(), owners[most_last].tolist(), strict=True))
    return {key: owner for key, owner in winners.items() if 2 * voters[key] >= live[key]}


def _reached(graph: Graph, flood: _Flood) -> Mask:
    marks = graph.roots.astype(np.int64)
    flood.spread(marks, graph.roots, np.zeros_like(graph.roots))
    return np.asarray(marks != 0)


def reachable_nodes(graph: Graph) -> Mask:
    """The nodes that a root leads to."""
    return _reached(graph, _Flood(graph))


def analyse(graph: Graph, groups: Groups) -> Reach:
    """Finds the groups that are lost, and the handle that keeps each of the others alive."""
    nodes, flood = graph.nodes, _Flood(graph)
    reachable = _reached(graph, flood)
    # Read once for each group, which takes a fraction of the memory.
    keys, rows = np.unique(nodes.keys, return_inverse=True)
    traits = groups.traits(keys)
    labels = _label_by_handle(graph, flood, groups, traits.once[rows] & reachable)
    _label_lost(graph, flood, traits.is_mapping[rows], labels, reachable)

    held = graph.exact_roots.copy()
    held[graph.targets[graph.exact & reachable[graph.sources]]] = True
    members = nodes.members
    # An arena's own tables go only with the arena, and older builds keep their pointers to them unaligned.
    lost = ~reachable & (labels == members) & ~traits.of_arena[rows]

    live, holding = count_each(members), count_each(members[held])
    occasions = count_each(_pairs(members[lost], nodes.ticks[lost])[0])
    losses = {
        key: Loss(live[key], count, holding.get(key, 0), occasions[key] > 1)
        for key, count in count_each(members[lost]).items()
    }

    holds = graph.exact & (nodes.handles[graph.targets] != 0) & (nodes.handles[graph.sources] == 0)
    blocks, handles, _ = _pairs(nodes.keys[graph.sources[holds]], nodes.handles[graph.targets[holds]])
    holders = frozenset(zip(blocks.tolist(), handles.tolist(), strict=True))
    return Reach(losses, _owners(nodes.keys, labels), holders, frozenset([*live, *count_each(nodes.keys)]))
