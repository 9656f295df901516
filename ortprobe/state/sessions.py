"""Reads an `InferenceSession`: its model, and where its weights, kernels, allocators and threads are."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ortprobe.state.classes import VALUE
from ortprobe.state.objects import TABLE_WORDS, Objects, is_table, low_half, members, vector_length
from ortprobe.system.memory_view import Words

SESSION = "N11onnxruntime16InferenceSessionE"
# A run has one on its thread's stack. Once it is over, the base class's vtable is left there.
FRAME = "N11onnxruntime14ExecutionFrameE"
_GRAPH, _GRAPH_PROTO = "N11onnxruntime5GraphE", "N4onnx10GraphProtoE"
# How much is read of each kind of object, since their sizes are recorded nowhere.
SESSION_WORDS, _STATE_WORDS, _PROVIDER_WORDS, _POOL_WORDS, _FRAME_WORDS = 640, 320, 32, 48, 40
# A SessionState refers to the session's providers, options and profiler, and early on to its graph.
_REFERENCES_BACK, _GRAPH_WITHIN = 3, 64
# SessionOptions::max_num_graph_transformation_steps, which no API changes.
_TRANSFORMATION_STEPS = 10
_MOST_PROVIDERS = 16
# So many slots of a hash table are looked at. More than a quarter are full.
_SLOTS = 64


@dataclass
class SessionObject:
    """The addresses of what one session has. `states` are those of its graph and subgraphs.

    `initializers` are Tensors. `patterns` and `profiling` are None where its options were not recognised.
    """

    address: int
    model: int
    path: str | None
    patterns: bool | None
    profiling: bool | None
    providers: list[str] = field(default_factory=list)
    states: list[int] = field(default_factory=list)
    graphs: list[int] = field(default_factory=list)
    kernels: list[int] = field(default_factory=list)
    initializers: list[int] = field(default_factory=list)
    allocators: list[int] = field(default_factory=list)
    pools: dict[int, int] = field(default_factory=dict)
    pattern_tables: list[int] = field(default_factory=list)


def read_session(objects: Objects, address: int, count: int) -> SessionObject | None:
    """Reads up to `count` words. None for a released session; one that was not recognised has no `states`."""
    words = objects.words(address, count)
    rows = objects.view.gather(words, _STATE_WORDS)
    names = [objects.classes.get(vtable, "") for vtable in rows[:, 0].tolist()]
    at = next((i for i, name in enumerate(names) if re.search("_Sp_counted.*onnxruntime5ModelE", name)), 0)
    # A stray copy of the vtable pointer has no whole shared_ptr behind it.
    if not at or not words[at - 1] or objects.shared_object(words[at]) != words[at - 1]:
        return None
    # Up to 1.15 a set of names lies between the model and its path.
    after = words[at + 1 :]
    path = objects.string(after[TABLE_WORDS:] if is_table(after) else after)
    session = SessionObject(address, words[at - 1], path or None, *_options(objects, words))

    back = ((rows >= address) & (rows < address + 8 * count)).sum(axis=1)
    states = (
        i
        for i in np.flatnonzero(back >= _REFERENCES_BACK).tolist()
        if _graph_of(objects, rows[i, :_GRAPH_WITHIN].tolist())
    )
    if state := next(states, 0):
        _read_state(objects, session, words[state], range(address, address + 8 * count))
        _read_providers(objects, session, words)
        session.pools = dict(_pools(objects, rows[:, :_POOL_WORDS]))
    return session


def _graph_of(objects: Objects, words: list[int]) -> int:
    """0 unless these are a SessionState's words. A block just before one has no table at its start."""
    early = words[:_GRAPH_WITHIN] if is_table(words) else []
    return next((word for word in early if objects.class_of(word) == _GRAPH), 0)


def _options(objects: Objects, words: list[int]) -> tuple[bool | None, bool | None]:
    """Whether memory patterns and profiling are on.

    The options have the flag for profiling, a path, three flags, two strings, the log's levels, and then the
    number of steps. Later releases have one more word after the path.
    """
    for index in (index for index, word in enumerate(words) if low_half(word) == _TRANSFORMATION_STEPS):
        for string_words in (4, 1):
            flags = index - 2 - 2 * string_words
            if (
                flags > 6
                and low_half(words[flags]) & 0xFEFFFE == 0x100
                and objects.string(words[flags + 1 :])
            ):
                path = flags - string_words - (objects.string(words[flags - string_words :]) is None)
                return bool(words[flags] & 1), bool(words[path - 1] & 1)
    return None, None


def _read_state(objects: Objects, session: SessionObject, address: int, extent: range) -> None:
    words = objects.words(address, _STATE_WORDS)
    back = [index for index, word in enumerate(words) if word in extent]
    if len(back) < _REFERENCES_BACK or address in session.states:
        return
    session.states.append(address)
    words = words[: back[-1]]
    graph = _graph_of(objects, words)
    messages = (
        word for word in objects.words(graph, _GRAPH_WITHIN) if objects.class_of(word) == _GRAPH_PROTO
    )
    session.graphs += [graph, next(messages, 0)]
    # Its first vector has a kernel for each node, and a gap for each that was optimised away.
    for member in filter(vector_length, members(words[:_GRAPH_WITHIN], 3)):
        if objects.class_of(objects.words(member[1] - 8, 1)[0]):
            session.kernels += [kernel for kernel in objects.vector(member)[:, 0].tolist() if kernel]
            break
    for table in filter(is_table, members(words, TABLE_WORDS)):
        for _, *value in objects.nodes(table, 1 + TABLE_WORDS):
            if objects.class_of(value[1]).startswith(VALUE):
                session.initializers.append(value[0])
            elif is_table(value):  # the states of a node's subgraphs, each after its attribute's name
                for subgraph in objects.nodes(value, 5):
                    for state in (subgraph[1], subgraph[4]):
                        _read_state(objects, session, state, extent)
            else:
                break
    # From 1.16 it owns a map of allocators, and points to it a second time.
    for address, count in Counter(words).items():
        for entry in objects.tree_nodes(address, 6) if count > 1 else ():
            session.allocators += _allocators(objects, entry)
    session.pattern_tables += [
        table for table, slots in members(words, 2) if _has_plans(objects, table, slots)
    ]


def _has_plans(objects: Objects, table: int, slots: int) -> bool:
    """Whether this is the hash table with a memory pattern for each shape, once it has grown.

    Abseil keeps a byte for each slot, then the slots. These lead to a key and two vectors.
    """
    room = slots - table
    if room < _SLOTS or room - (1 << room.bit_length() - 1) > 32:
        return False
    plans = objects.view.gather(objects.words(slots, _SLOTS), 7).tolist()
    return (
        4 * sum(bool(vector_length(plan[4:]) and 0 < plan[1] < plan[2] <= plan[3]) for plan in plans) > _SLOTS
    )


def _read_providers(objects: Objects, session: SessionObject, words: list[int]) -> None:
    for member in members(words[:_GRAPH_WITHIN], 3):
        for provider in objects.vector(member, 2, _MOST_PROVIDERS)[:, 0].tolist():
            if not (name := re.search(r"\d([A-Za-z]+ExecutionProvider)E$", objects.class_of(provider))):
                break
            session.providers.append(name[1])
            # Up to 1.15 each provider has a vector of its allocators.
            for inner in members(objects.words(provider, 0 if session.allocators else _PROVIDER_WORDS), 3):
                session.allocators += _allocators(
                    objects, objects.vector(inner, 2, _MOST_PROVIDERS).ravel().tolist()
                )
        if session.providers:
            return


def _allocators(objects: Objects, words: list[int]) -> list[int]:
    """The allocators of the `shared_ptr`s among these words."""
    return [
        allocator
        for allocator, control in members(words, 2)
        if re.search("Allocator|Arena", objects.class_of(allocator)) and objects.shared_object(control)
    ]


def _pools(objects: Objects, rows: Words) -> Iterator[tuple[int, int]]:
    """Each pool's address and number of threads. A ThreadPool points to its Eigen pool twice in a row."""
    for pool in set(rows[:, 1:][(rows[:, 1:] == rows[:, :-1]) & (rows[:, 1:] > 0)].tolist()):
        if "ThreadPoolTempl" in objects.class_of(pool):
            # Its workers are an array: the room, the count, which is the same, and the address.
            arrays = members(objects.words(pool, _POOL_WORDS), 3)
            yield pool, next((count for room, count, at in arrays if 0 < room == count < 1 << 16 < at), 0)


def read_frame(objects: Objects, address: int) -> tuple[list[int], Words]:
    """The words of a run's frame, and the Tensors of its values. Both are empty after the run."""
    words = objects.words(address, _FRAME_WORDS)
    if objects.classes.get(words[0]) != FRAME:
        return [], np.zeros(0, np.int64)
    # A few values lie in the frame itself. More are in an array, after twice their number plus 1.
    arrays = (
        objects.view.gather([array], 3 * (tagged >> 1))[0, ::3]
        for tagged, array in members(words, 2)
        if tagged & 1 and 0 < tagged < 1 << 22 and tagged >> 1 in words
    )
    return words, np.concatenate([words, *arrays])
