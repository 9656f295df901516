"""Reads ONNX Runtime's state out of a process that was never traced, or out of its core file.

It only reads, in pieces, while the process runs on. Each use of a private layout checks itself.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import numpy as np

from ortprobe.report.memory import PARTS
from ortprobe.report.state import State
from ortprobe.state.classes import modules
from ortprobe.state.inventory import Inventory, IsRecorded
from ortprobe.state.managed import managed_heap
from ortprobe.state.objects import Objects
from ortprobe.state.sessions import SESSION
from ortprobe.system.glibc_heap import Blocks, GlibcHeap, Range, other_malloc
from ortprobe.system.memory_view import AddressSpace, Amount, View
from ortprobe.system.process import Mapping

_SHARED_MEMORY = ("/dev/zero", "/dev/shm/", "/memfd:", "/SYSV", "[anon_shmem:")
# .NET maps its compiled code from this memory file.
_CODE = "/memfd:doublemapper"


def is_shared_memory(mapping: Mapping) -> bool:
    """Whether a mapping is memory that can be shared, and no program or file on a disk."""
    is_data = (
        mapping.access[2] != "x" and not mapping.path.startswith(_CODE) and ".ledger" not in mapping.path
    )
    return is_data and mapping.path.startswith(_SHARED_MEMORY)


def read_state(space: AddressSpace, *, shares: bool = False, is_recorded: IsRecorded | None = None) -> State:
    """Raises ProcessLookupError if the memory goes meanwhile.

    With `shares`, also splits PSS. With `is_recorded`, also lists the tensors that a ledger lacks.
    """
    state = _read(space, shares, is_recorded)
    # An arena that has grown meanwhile may keep its books in pages that were not listed.
    return _read(space, shares, is_recorded) if "arena" in state.gaps else state


def _read(space: AddressSpace, shares: bool, is_recorded: IsRecorded | None) -> State:
    mappings = space.mappings(measured=True)
    classes: dict[int, str] = {}
    runtimes, libraries, missing, statics, managed = [], [], [], [], None
    for module in modules(space, mappings):
        found = module.classes()
        classes |= found
        libraries.append(os.path.basename(module.path))
        managed = managed or managed_heap(space, module, mappings)
        missing += [] if module.has_file else [module.path]
        if SESSION in found.values():
            runtimes.append(module.path)
            # Where it is linked into something larger, most of the statics are not its own.
            statics += _statics(mappings, module.mappings) if "onnxruntime" in libraries[-1] else []

    collected = {mapping for mapping in mappings if managed and managed.holds(mapping)}
    shared = {mapping for mapping in mappings if is_shared_memory(mapping)} - collected
    private = {mapping for mapping in mappings if mapping.anonymous or mapping.swapped} - collected - shared
    view = View.of_written(space, sorted(private | shared), shares=shares)
    if not private:
        raise ProcessLookupError
    heap, malloc = GlibcHeap(space), other_malloc(mappings)
    vtables = np.array(
        sorted(vtable + name.startswith("N4onnx") for vtable, name in classes.items()), np.int64
    )
    blocks = Blocks(heap, view, vtables) if heap.known and not malloc else None
    inventory = Inventory(Objects(view, classes), mappings, blocks, is_recorded)
    if runtimes:
        inventory.take(sorted(private), statics)
    if not space.mappings():
        raise ProcessLookupError

    def not_taken(some: set[Mapping], amount: Callable[[list[Mapping]], Amount]) -> Amount:
        return sum((amount([each]) * (1 - inventory.taken.get(each, 0)) for each in some), np.zeros(2))

    known = {
        "files": not_taken(set(mappings) - collected - shared, view.amount_of_files),
        "managed-heap": view.amount_in(collected),
        "shared-memory": not_taken(shared, view.amount_in),
        **inventory.parts,
        "allocator-free": blocks.free if blocks else np.zeros(2),
    }
    gaps = (
        sorted(inventory.gaps)
        + ["malloc"] * (not blocks)
        + ["managed-heap"] * bool(managed and not collected)
    )
    rest = "other" if gaps else "application"
    parts, proportional = (
        balanced(int(total), {name: int(each[column]) for name, each in known.items()}, rest)
        for column, total in enumerate(view.amount_in(mappings))
    )
    language = managed.language if managed else None
    return State(
        parts, proportional, inventory.sessions, runtimes, libraries, missing, language, malloc, gaps
    )


def _statics(mappings: list[Mapping], module: Sequence[Mapping]) -> list[Range]:
    """A module's writable data, and the zeroed part that follows it."""
    data = [mapping for mapping in module if mapping.access[1] == "w"]
    zeroed = [m for m in mappings if not m.path and any(m.start == each.end for each in data)]
    return [(mapping.start, mapping.end) for mapping in data + zeroed]


def balanced(total: int, known: dict[str, int], rest: str) -> dict[str, int]:
    """Parts that add up to `total`. They are read one after another, so each gets no more than is left."""
    parts = dict.fromkeys(PARTS, 0)
    for name, size in known.items():
        parts[name] = min(max(size, 0), total)
        total -= parts[name]
    return parts | {rest: total}
