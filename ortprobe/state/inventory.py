"""Finds every session, arena and live tensor, and gives each of their resident bytes to one session."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise

import numpy as np

from ortprobe.judge.evidence import Mask, among, distinct
from ortprobe.report.state import Arena, Gap, Session
from ortprobe.state.arenas import ArenaObject, is_arena, owns_arena, read_arena
from ortprobe.state.classes import VALUE
from ortprobe.state.objects import Objects
from ortprobe.state.sessions import FRAME, SESSION, SESSION_WORDS, SessionObject, read_frame, read_session
from ortprobe.state.tensors import TensorGroups, Tensors, in_values, read_tensors
from ortprobe.system.glibc_heap import Blocks, Owner, Range
from ortprobe.system.memory_view import Amount, Words
from ortprobe.system.process import Mapping

# A block that a kernel or a graph holds is a weight from this size on, as the tracer counts it.
_SMALLEST_WEIGHT = 4096
# A kernel points to its prepacked weights within this many words.
_KERNEL_WORDS = 128
# The operators' schemas lie in maps of maps of trees.
_DEEPEST_STATIC = 12
# The blocks of an OrtValue, its control block and its Tensor.
_VALUE_BYTES = 256
# The providers that every build has, and that keep nothing in libraries of their own.
_WITHOUT_LIBRARIES = {"CPUExecutionProvider", "AzureExecutionProvider"}
# Thread libraries put a guard of a few pages below each stack. malloc's reserves are far larger.
_LARGEST_GUARD = 1 << 20

# Says for each address whether a ledger has the buffer there.
IsRecorded = Callable[[Words], Mask]


@dataclass
class _Arena:
    """An arena as it is counted. `weights` has the addresses in it that each session points to."""

    read: ArenaObject
    counted: Arena
    owner: Session
    weights: list[tuple[Session, Words]] = field(default_factory=list)


class Inventory:
    """Call `take`, then read `sessions`, `parts` and `gaps`.

    `taken` is the fraction of each mapping of a file, or of shared memory, that is counted in `parts`.
    """

    def __init__(
        self, objects: Objects, mappings: list[Mapping], blocks: Blocks | None, is_recorded: IsRecorded | None
    ) -> None:
        self.parts = {name: np.zeros(2) for name in ("weights", "arena-used", "arena-free", "ort-heap")}
        self.gaps: set[Gap] = set()
        self.taken: dict[Mapping, float] = defaultdict(float)
        self._objects, self._view, self._mappings, self._blocks = objects, objects.view, mappings, blocks
        self._is_recorded = is_recorded
        self._sessions: list[tuple[SessionObject, Session]] = []
        self._nobody = Session(alive=False)
        self._arenas: list[_Arena] = []
        # The start, the end and the arena's index for all that the arenas have taken, in ascending order.
        self._spans = np.array([[0], [0], [-1]])
        self._frames: list[int] = []

    @property
    def sessions(self) -> list[Session]:
        has_memory = self._nobody.tensors or any(arena.regions for arena in self._nobody.arenas)
        nobody = [self._nobody] if has_memory else []
        return [session for _, session in self._sessions] + nobody

    def take(self, private: Sequence[Mapping], statics: Sequence[Range]) -> None:
        """Searches the `private` mappings. `statics` are the runtime's own."""
        sessions, arenas, with_values = self._search(private)
        self._read_sessions(sessions)
        self._read_arenas(arenas)
        self._find_runs()
        self._count_initializers()
        self._count_tensors(with_values)
        for arena in self._arenas:
            self._count_arena(arena)
        # The regions of an arena that could not be read would pass for a session's heap.
        if self._blocks and "arena" not in self.gaps:
            self._count_heap(self._blocks, statics)

    def _add(self, part: str, amount: Amount) -> int:
        self.parts[part] += amount
        return int(amount[0])

    def _set_aside(self, pointers: Words) -> None:
        if self._blocks:
            self._blocks.set_aside(pointers)

    def _mapping_at(self, address: int) -> Mapping | None:
        """None unless the host can read it. A GPU's addresses are reserved, with no access."""
        mapping = self._mappings[bisect(self._mappings, address, key=lambda mapping: mapping.start) - 1]
        return mapping if mapping.start <= address < mapping.end and mapping.access[0] == "r" else None

    def _arena_of(self, addresses: Words) -> Words:
        """The index of the arena that holds each address, or -1."""
        starts, ends, indices = self._spans
        span = starts.searchsorted(addresses, "right") - 1
        return np.where((span >= 0) & (addresses < ends[span]), indices[span], -1)

    def _pieces_of(self, mappings: Iterable[Mapping]) -> Iterator[int]:
        for mapping in mappings:
            yield from range(*self._view.pieces["start"].searchsorted([mapping.start, mapping.end]))

    def _search(self, private: Sequence[Mapping]) -> tuple[list[int], set[int], list[int]]:
        """The addresses of sessions and of arenas, and the pieces of the view that have values."""
        objects, arenas, with_values = self._objects, set(), set()
        sessions: list[int] = []
        vtables = objects.vtables(lambda n: n in (SESSION, FRAME) or n.startswith(VALUE) or owns_arena(n))
        for piece in self._pieces_of(private):
            addresses, found = objects.find(vtables, piece)
            for vtable in set(found.tolist()):
                name, each = objects.classes[vtable], addresses[found == vtable]
                if name.startswith(VALUE):
                    with_values.add(piece)
                elif owns_arena(name):
                    arenas |= {objects.shared_object(control) for control in each.tolist()}
                else:
                    (sessions if name == SESSION else self._frames).extend(each.tolist())
        return sorted(sessions), arenas, sorted(with_values)

    def _find_runs(self) -> None:
        """Searches the threads' stacks again, now that the arenas are read.

        So a tensor of a run is either in one of these frames, or newer than that reading.
        """
        vtables = self._objects.vtables(lambda name: name == FRAME)
        stacks = (
            mapping
            for before, mapping in pairwise(self._mappings)
            if mapping.path == "[stack]"
            or (
                before.access == "---p"
                and before.end == mapping.start <= before.start + _LARGEST_GUARD
                and not mapping.path
            )
        )
        found = (self._objects.find(vtables, piece)[0].tolist() for piece in self._pieces_of(stacks))
        # A process that reads itself leaves words in its heap that look like a frame.
        anywhere = [] if self._view.space.is_own else self._frames
        self._frames = sorted({*anywhere, *chain(*found)})
        running = [set(read_frame(self._objects, frame)[0]) for frame in self._frames]
        for read, session in self._sessions:
            session.runs = sum(read.states[0] in frame for frame in running)
        # A stray copy of the vtable pointer names no session.
        states = {state for read, _ in self._sessions for state in read.states}
        self._frames = [at for at, words in zip(self._frames, running, strict=True) if states & words]

    def _read_sessions(self, addresses: list[int]) -> None:
        limits = pairwise([*addresses, 1 << 62])
        read = (read_session(self._objects, at, min(SESSION_WORDS, (end - at) // 8)) for at, end in limits)
        found = [each for each in read if each]
        # A released session may still point to where another one's model now is.
        if {each.model for each in found} - {each.model for each in found if each.allocators}:
            self.gaps.add("session")
        for each in (each for each in found if each.states):
            session = Session(each.address, each.path, True, each.providers, each.patterns, each.profiling)
            session.threads = sum(each.pools.values())
            self._sessions.append((each, session))
            if set(each.providers) - _WITHOUT_LIBRARIES:
                self.gaps.add("provider")

    def _read_arenas(self, addresses: set[int]) -> None:
        users: dict[int, list[Session]] = defaultdict(list)
        for read, session in self._sessions:
            for allocator in set(read.allocators):
                users[allocator].append(session)
        spans = [(0, 0, -1)]
        for address in sorted(at for at in addresses | set(users) if is_arena(self._objects.class_of(at))):
            if not (arena := read_arena(self._objects, address)):
                self.gaps.add("arena")
                continue
            taken = [(start, size) for start, size, *_ in (*arena.regions.tolist(), *arena.reserved.tolist())]
            mappings = [mapping for start, _ in taken if (mapping := self._mapping_at(start))]
            # The pinned memory of a GPU's driver.
            self.taken |= {mapping: 1 for mapping in mappings if mapping.access[3] == "s"}
            on_device, regions = bool(taken and not mappings), taken[: len(arena.regions)]
            counted = Arena(
                on_device, regions, len(users[address]), arena.peak, arena.largest, arena.shrinkages
            )
            counted.reserved = taken[len(regions) :]
            for session in users[address]:
                session.has_arena |= not on_device
            owner = next(iter(users[address]), self._nobody)
            owner.arenas.append(counted)
            spans += [(start, start + size, len(self._arenas)) for start, size in taken]
            self._arenas.append(_Arena(arena, counted, owner))
        self._spans = np.array(sorted(spans)).T.copy()

    def _count_initializers(self) -> None:
        """Counts the weights that are in no arena, and notes where the others are."""
        counted = set()
        for read, session in self._sessions:
            tensors = read_tensors(self._objects, distinct(np.array(read.initializers, np.int64)))
            if read.initializers and not len(tensors.sizes):
                self.gaps.add("tensors")
            outside = tensors.where(self._arena_of(tensors.buffers) < 0)
            self._set_aside(outside.buffers)
            for buffer, size in zip(outside.buffers.tolist(), outside.sizes.tolist(), strict=True):
                if size >= _SMALLEST_WEIGHT and buffer not in counted:
                    counted.add(buffer)
                    self._count_weight(session, buffer, size)
            held = self._view.gather(read.kernels, _KERNEL_WORDS).ravel()
            places = distinct(tensors.buffers, held[self._arena_of(held) >= 0])
            indices = self._arena_of(places)
            for index in set(indices.tolist()) - {-1}:
                if self._arenas[index].read.address in read.allocators:
                    self._arenas[index].weights.append((session, places[indices == index]))

    def _count_weight(self, session: Session, buffer: int, size: int) -> None:
        mapping = self._mapping_at(buffer)
        if mapping and mapping.path.startswith("/"):
            fraction = min(size / (mapping.end - mapping.start), 1 - self.taken[mapping])
            self.taken[mapping] += fraction
            size = self._add("weights", fraction * self._view.amount_of_files([mapping]))
            session.mapped_weights += size
        else:
            size = self._add("weights", self._view.amount([buffer], [size]))
        session.weights += size

    def _in_runs(self) -> Words:
        frames = (read_frame(self._objects, frame)[1] for frame in self._frames)
        return np.concatenate([np.zeros(0, np.int64), *frames])

    def _live_tensors(self, pieces: list[int]) -> Iterator[tuple[Tensors, Mask]]:
        """Batches of the tensors that own their buffers and are no weights, and which are in a run."""
        vtables = self._objects.vtables(lambda name: name.startswith(VALUE))
        initializers = np.sort(
            [np.iinfo(np.int64).max, *(at for read, _ in self._sessions for at in read.initializers)]
        )
        for piece in pieces:
            controls, _ = self._objects.find(vtables, piece)
            before = self._in_runs()
            addresses = distinct(in_values(self._objects, controls, vtables))
            tensors = read_tensors(
                self._objects, addresses[initializers[initializers.searchsorted(addresses)] != addresses]
            )
            tensors = tensors.where(tensors.allocators != 0)
            yield tensors, among(tensors.addresses, np.append(before, self._in_runs()))

    def _count_tensors(self, pieces: list[int]) -> None:
        by_allocator = {at: session for read, session in self._sessions for at in read.allocators}
        allocators, groups, earlier = np.array([0, *by_allocator]), TensorGroups(), TensorGroups()
        for tensors, in_runs in self._live_tensors(pieces):
            self._add("ort-heap", np.full(2, float(_VALUE_BYTES * len(in_runs))))
            # An arena's index, or else -1 minus the address of the allocator if that is a session's.
            homes, known = self._arena_of(tensors.buffers), among(tensors.allocators, allocators)
            homes = np.where(homes >= 0, homes, -1 - tensors.allocators * known)
            for home in set(homes.tolist()):
                own, is_kept = tensors.where(homes == home), ~in_runs[homes == home]
                amounts = self._view.amounts(own.buffers, own.sizes)
                if home >= 0:
                    arena = self._arenas[home]
                    session, is_kept = arena.owner, is_kept & arena.read.had(own.buffers)
                    # A kernel may have a stale word that points to where a tensor now is.
                    arena.weights = [(each, at[~among(at, own.buffers)]) for each, at in arena.weights]
                elif not is_arena(self._objects.class_of(-1 - home)):  # else it has grown since it was read
                    session = by_allocator.get(-1 - home, self._nobody)
                    self._set_aside(own.buffers)
                    self._add("ort-heap", amounts.sum(axis=0))
                    session.run_bytes += int(amounts[~is_kept, 0].sum())
                else:
                    continue
                # They may be the weights of a session that could not be read.
                if session.alive or "session" not in self.gaps:
                    session.tensor_bytes += int(amounts[is_kept, 0].sum())
                    groups.add(session.address, own.where(is_kept))
                    if self._is_recorded:
                        is_earlier = is_kept & ~self._is_recorded(own.buffers)
                        session.earlier_bytes += int(amounts[is_earlier, 0].sum())
                        earlier.add(session.address, own.where(is_earlier))
        for session in (self._nobody, *(session for _, session in self._sessions)):
            session.tensors = groups.of(session.address)
            session.earlier_tensors = earlier.of(session.address)

    def _count_arena(self, arena: _Arena) -> None:
        read, counted, owner = arena.read, arena.counted, arena.owner

        def amounts(starts: Words, sizes: Words) -> Amount:
            return np.outer(sizes, [1.0, 1.0]) if counted.on_device else self._view.amounts(starts, sizes)

        def add(part: str, rows: Amount) -> int:
            return int(rows[:, 0].sum()) if counted.on_device else self._add(part, rows.sum(axis=0))

        def add_weights(session: Session, rows: Amount) -> None:
            counted.weights += (size := add("weights", rows))
            session.weights += 0 if counted.on_device else size

        def without_weights(starts: Words, ends: Words, rows: Amount) -> Amount:
            """Counts the buffers that a session points into before `ends`, and returns the others."""
            left = np.ones(len(rows), bool)
            for session, places in arena.weights:
                holds = left & (places.searchsorted(starts) < places.searchsorted(ends))
                add_weights(session, rows[holds])
                left &= ~holds
            return rows[left]

        starts, sizes = read.reserved.T
        add_weights(owner, without_weights(starts, starts + sizes, amounts(starts, sizes)))
        free = amounts(read.regions[:, 0], read.regions[:, 1])
        # Shrinkage frees the regions with nothing in use; the first only if the arena grows as requested.
        stays = (read.regions[:, 3] == 0) & (not read.grows_as_requested)
        for starts, sizes in read.buffers():
            used, regions = amounts(starts, sizes), read.region_of(starts)
            counted.used += add("arena-used", without_weights(starts, starts + 1, used))
            np.subtract.at(free, regions, used)
            stays[regions] = True
        counted.free = add("arena-free", free.clip(0))
        counted.shrinkable = int(free[~stays, 0].sum())
        if owner.runs and not counted.on_device:
            owner.run_bytes += max(counted.used - owner.tensor_bytes, 0)
        counted.tables = [self._add("ort-heap", table) for table in self._view.amounts(*read.tables)]
        self._set_aside(np.concatenate([read.regions[:, 0], read.reserved[:, 0], read.tables[0]]))

    def _count_heap(self, blocks: Blocks, statics: Sequence[Range]) -> None:
        """Gives each session the blocks that it reaches."""
        owners = []
        for read, _ in self._sessions:
            owners += [
                Owner([read.address, *read.states, *read.allocators]),
                Owner([*read.kernels, *read.graphs], large=_SMALLEST_WEIGHT),
                Owner(list(read.pools)),
                Owner(read.pattern_tables),
            ]
        totals = iter(blocks.divide([*owners, Owner(ranges=statics, deepest=_DEEPEST_STATIC)]))
        for _, session in self._sessions:
            for small, large in (next(totals), next(totals)):
                session.heap += self._add("ort-heap", small)
                session.weights += self._add("weights", large)
            session.pool_bytes = self._add("ort-heap", next(totals)[0])
            session.pattern_bytes = self._add("ort-heap", next(totals)[0])
        self._add("ort-heap", next(totals)[0])
