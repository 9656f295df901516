"""Works out the memory that a run's buffers take, by replaying them through models of ORT's allocators.

That is more than the buffers' sum. An arena rounds and fragments, and in a shape's second run ORT allocates
a memory pattern, which is one block for all tensors, while the arena still has the regions of the first.
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ortprobe.commands.profile.recording import REPEATS
from ortprobe.commands.profile.runs import HEAP, Buffer, Free, Pool, Run, Step
from ortprobe.probes.workload import Setting, Workload
from ortprobe.report import changes
from ortprobe.report.frames import Node

# The defaults of ORT's BFCArena. It has a table with 8 bytes for each granule of a region.
_GRANULE, _TABLE_SHARE = 256, 32
_FIRST_REGION, _REGION_AFTER_SHRINKING, _LARGEST_DOUBLING = 1 << 20, 2 << 20, 1 << 30
_MOST_DEAD_BYTES = 128 << 20
_PATTERN_ALIGNMENT = 64
# glibc raises the size from which it maps a block to this, as such blocks are freed.
_LARGEST_IN_HEAP = 32 << 20
# glibc reuses aligned blocks badly, so tensors in its heap took 2.4 to 3.9 times what they need. It varies
# from one process to the next, and this is the safe side.
_FRAGMENTATION = 4
# Regions get addresses this far apart, each below the last, as mmap gives them.
_APART = 1 << 100

# A buffer and its size, or None where it is freed.
_Event = tuple[Buffer, int | None]


@dataclass(frozen=True)
class Footprint:
    """The most that the host's RSS rises above the loaded session, and what each device's arenas reserve."""

    first_run: int
    host: int
    devices: dict[str, int]


class _Arena:
    """Best fit with coalescing. A block is a free chunk's front, so a region is touched from its start."""

    def __init__(self, doubles: bool, fragmentation: int = 1) -> None:
        self._fragmentation = fragmentation
        self._doubles, self._next_region, self._regions_made = doubles, _FIRST_REGION, 0
        self._regions: dict[int, int] = {}  # sizes by address
        self._touched: Counter[int] = Counter()
        self._by_size: list[tuple[int, int]] = []  # the free chunks' sizes and addresses
        self._starts: dict[int, int] = {}
        self._ends: dict[int, int] = {}
        self.resident = self.reserved = 0

    def allocate(self, size: int) -> tuple[int, int]:
        """Returns the chunk's address and size."""
        rounded = -(-size // _GRANULE) * _GRANULE
        if not self._by_size or self._by_size[-1][0] < rounded:
            self._extend(rounded)
        taken, address = self._by_size[bisect.bisect_left(self._by_size, (rounded,))]
        self._take(address)
        if taken > rounded and self._splits(taken, rounded):
            self.free(address + rounded, taken - rounded)
            taken = rounded
        region, offset = divmod(address, _APART)
        more = max(offset + size - self._touched[region], 0)
        self._touched[region] += more
        self.resident += more * self._fragmentation
        return address, taken

    def free(self, address: int, size: int) -> None:
        if address + size in self._starts:
            size += self._take(address + size)
        if address in self._ends:
            address = self._ends[address]
            size += self._take(address)
        bisect.insort(self._by_size, (size, address))
        self._starts[address], self._ends[address + size] = size, address

    def shrink(self) -> None:
        """Gives back the empty regions. An arena that doubles keeps its first."""
        for address, size in list(self._regions.items()):
            if self._starts.get(address) == size and not (self._doubles and address == -_APART):
                self._take(address)
                self.reserved -= self._regions.pop(address)
                self.resident -= self._touched.pop(address // _APART) + size // _TABLE_SHARE
        self._next_region = _REGION_AFTER_SHRINKING

    def _splits(self, chunk: int, wanted: int) -> bool:
        return chunk >= 2 * wanted or chunk - wanted >= _MOST_DEAD_BYTES

    def _take(self, address: int) -> int:
        size = self._starts.pop(address)
        del self._ends[address + size], self._by_size[bisect.bisect_left(self._by_size, (size, address))]
        return size

    def _extend(self, size: int) -> None:
        if self._doubles and size <= self._next_region:
            size, self._next_region = self._next_region, min(2 * self._next_region, _LARGEST_DOUBLING)
        elif self._doubles:
            while self._next_region < size:
                self._next_region *= 2
            size = self._next_region
        self._regions_made += 1
        self._regions[-self._regions_made * _APART] = size
        self.free(-self._regions_made * _APART, size)
        self.reserved += size
        self.resident += size // _TABLE_SHARE


class _Heap(_Arena):
    """malloc: one endless region, and a mapping for each large block."""

    def __init__(self, largest: int, fragmentation: int) -> None:
        super().__init__(False, fragmentation)
        self._largest = largest
        super().free(-_APART, _APART // 2)

    def allocate(self, size: int) -> tuple[int, int]:
        if size < self._largest:
            return super().allocate(size)
        self.resident += size
        return 0, size

    def free(self, address: int, size: int) -> None:
        if address:
            super().free(address, size)
        else:
            self.resident -= size

    def _splits(self, chunk: int, wanted: int) -> bool:
        return True


def _pattern_size(events: list[_Event]) -> int:
    """The size of the block in which ORT's planner puts these tensors: each in the gap that fits it best."""
    placed: dict[Buffer, tuple[int, int]] = {}
    total = 0
    for buffer, size in events:
        if size is None:
            placed.pop(buffer, None)
            continue
        size = -(-size // _PATTERN_ALIGNMENT) * _PATTERN_ALIGNMENT
        blocks = sorted(placed.values())
        starts = [0, *(end for _, end in blocks)]
        gaps = [(end - start, start) for start, (end, _) in zip(starts, [*blocks, (total, 0)], strict=True)]
        _, start = min((gap for gap in gaps if gap[0] >= size), default=(0, starts[-1]))
        placed[buffer] = (start, start + size)
        total = max(total, start + size)
    return total


def _events(run: Run, step: Step, patterns: Collection[Node | None]) -> list[_Event]:
    """What a step asks of the allocators, if the graphs of the nodes in `patterns` have memory patterns."""
    events: list[_Event] = []
    tensors: set[Buffer] = set()
    for event in step.events:
        if isinstance(event, Step):
            events += _events(run, event, patterns)
            tensors.update(tensor.buffer for tensor in event.outputs)
        elif isinstance(event, Free):
            events.append((event.buffer, None))
        elif run.sizes[event]:
            events.append((event, run.sizes[event]))
    if step.node not in patterns:
        return events
    # A pattern has neither kernels' scratch nor the graph's outputs.
    planned = tensors & {buffer for buffer, size in events if size is None}
    blocks = [
        (Buffer(pool), _pattern_size([e for e in events if e[0] in planned and e[0].pool == pool]))
        for pool in {buffer.pool for buffer in planned}
    ]
    return [*blocks, *(e for e in events if e[0] not in planned), *((block, None) for block, _ in blocks)]


def is_rough(setting: Setting) -> bool:
    """Whether tensors lie in malloc's heap, where what they take cannot be replayed."""
    return changes.NO_ARENA in setting.changes and changes.MMAP_THRESHOLD not in setting.changes


@dataclass(frozen=True)
class Replay:
    """How a session allocates. Until a child has shown `patterns` and `loading`, it assumes the worst.

    `patterns` are the nodes whose graphs have memory patterns, with None for the main graph. `overhead` is
    the RSS that running adds beside its buffers, such as code and threads' stacks.
    """

    workload: Workload
    setting: Setting
    patterns: Collection[Node | None] | None = None
    loading: Run | None = None
    overhead: int = 0

    def footprint(self, run: Run) -> Footprint:
        """Runs that are in progress together go in step, which makes their peaks meet."""
        patterns = {step.node for step in run.root.steps()} if self.patterns is None else self.patterns
        first = _events(run, run.root, ())
        later = first if changes.NO_PATTERNS in self.setting.changes else _events(run, run.root, patterns)
        loading = _events(self.loading, self.loading.root, ()) if self.loading else []
        arenas = {pool: self._arena(pool) for pool in {buffer.pool for buffer, _ in first + loading}}
        host = [arena for pool, arena in arenas.items() if not pool.device]
        devices: Counter[str] = Counter()

        def play(events: list[_Event], threads: int) -> Iterator[int]:
            for buffer, size in events:
                arena = arenas[buffer.pool]
                if size:
                    chunks[buffer] = [arena.allocate(size) for _ in range(threads)]
                    yield sum(each.resident for each in host)
                else:
                    for chunk in chunks.pop(buffer, ()):
                        arena.free(*chunk)

        chunks: dict[Buffer, list[tuple[int, int]]] = {}
        loaded, peaks = max(play(loading, 1), default=0), []
        for events in (first, *[later] * (REPEATS - 1)):
            chunks = {}
            peaks.append(max(play(events, self.workload.concurrency), default=loaded) - loaded)
            for pool, arena in arenas.items():
                if pool.device:
                    devices[pool.device] = max(devices[pool.device], arena.reserved)
                elif pool != HEAP and changes.SHRINKAGE in self.setting.changes:
                    arena.shrink()
            list(play([(output, None) for output in chunks], 0))
        rest = run.input_bytes + self.overhead
        return Footprint(max(peaks[0] + rest, 0), max(max(peaks) + rest, 0), dict(devices))

    def _arena(self, pool: Pool) -> _Arena:
        if pool == HEAP:
            largest = int(self.setting.environment.get("MALLOC_MMAP_THRESHOLD_", _LARGEST_IN_HEAP))
            return _Heap(largest, _FRAGMENTATION if is_rough(self.setting) else 1)
        if pool.device:
            strategy = self.workload.provider_options.get("arena_extend_strategy")
            return _Arena(doubles=strategy != "kSameAsRequested")
        return _Arena(doubles=changes.EXACT_GROWTH not in self.setting.changes)
