"""Reads a `BFCArena`, or one of its subclasses: its regions, the buffers in use, and its statistics."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ortprobe.judge.evidence import Mask
from ortprobe.state.objects import TABLE_WORDS, Objects, is_table, low_half, members, vector_length
from ortprobe.system.memory_view import View, Words

_ARENA_WORDS = 256
# A region is its start, size, end, id and the address of its table of chunks.
_REGION_WORDS = 5
# A chunk is its size, the size requested, an id that is -1 while it is free, its address, and more.
_CHUNK_WORDS, _FREE = (9, 8, 10, 7), -1
# Sizes are multiples of this, and a region's table has a word for each.
_GRAIN = 256
# In words after the regions.
_CHUNKS_AT, _NEXT_ID_AT, _SHRINKAGES_AT = 3, 7, 11
# An arena fails the check while it adds a region, which takes some 20 ms for each GB.
_PAUSES = (0, 0.001, 0.01, 0.1)
_BATCH = 1 << 13


def is_arena(name: str) -> bool:
    """Such as BFCArena, or StreamAwareArena for a GPU."""
    return bool(re.fullmatch(r"N11onnxruntime\d+\w*(BFC|StreamAware)ArenaE", name))


def owns_arena(name: str) -> bool:
    """Whether this may be the control block of an arena's `shared_ptr`, which tells if the arena is alive."""
    return bool(re.search(r"_Sp_counted.*(Arena|onnxruntime10IAllocator)E", name))


@dataclass(frozen=True)
class ArenaObject:
    """`reserved` has the start and size of each block that it took apart from its regions, for weights.

    `chunks` are the addresses of its chunks' records. `next_id` is the one that its next buffer gets.
    """

    view: View
    address: int
    regions: Words
    reserved: Words
    peak: int
    largest: int
    grows_as_requested: bool
    chunks: range = range(0)
    next_id: int = 0
    shrinkages: int = 0

    @property
    def tables(self) -> tuple[Words, Words]:
        """The starts and sizes of the regions' tables."""
        return self.regions[:, 4], self.regions[:, 1] // _GRAIN * 8

    def region_of(self, addresses: Words) -> Words:
        """The index of the region that holds each address, or -1."""
        index = self.regions[:, 0].searchsorted(addresses, "right") - 1
        return np.where(addresses < np.append(self.regions[:, 2], 0)[index], index, -1)

    def buffers(self) -> Iterator[tuple[Words, Words]]:
        """The starts and sizes of the buffers in use, in batches."""
        for first in range(0, len(self.chunks), _BATCH):
            sizes, requested, ids, starts = self.view.gather(self.chunks[first : first + _BATCH], 4).T
            used = (ids != _FREE) & (requested <= sizes) & (self.region_of(starts) >= 0)
            yield starts[used], requested[used]

    def had(self, buffers: Words) -> Mask:
        """Whether each of these buffers of its own has been in use ever since the arena was read."""
        result, regions = np.ones(len(buffers), bool), self.region_of(buffers)
        inside, (starts, *_, tables) = regions >= 0, self.regions[regions[regions >= 0]].T
        numbers = self.view.gather(tables + (buffers[inside] - starts) // _GRAIN * 8, 1)[:, 0]
        _, _, ids, addresses = self.view.gather(self.chunks.start + self.chunks.step * numbers, 4).T
        result[inside] = (addresses == buffers[inside]) & (ids != _FREE) & (ids < self.next_id)
        return result


def read_arena(objects: Objects, address: int) -> ArenaObject | None:
    """None unless its regions and reserved blocks add up to the total in its statistics."""
    for pause in _PAUSES:
        time.sleep(pause)
        if arena := _read(objects, address):
            return arena
    return None


def _read(objects: Objects, address: int) -> ArenaObject | None:
    words = objects.words(address, _ARENA_WORDS)
    # Its first unordered_map has the reserved blocks. The statistics end just before it.
    end = next((i for i, member in enumerate(members(words, TABLE_WORDS)) if is_table(member)), 0)
    if end < 2 * _SHRINKAGES_AT:
        return None
    total, peak, largest, limit = words[end - 4 : end]
    reserved = np.array(sorted(objects.nodes(words[end:], 2)), np.int64).reshape(-1, 2)
    # The limit is among its first members too, and the strategy follows that.
    as_requested = low_half(words[words.index(limit) + 1]) == 1
    arena = ArenaObject(
        objects.view, address, np.zeros((0, _REGION_WORDS), np.int64), reserved, peak, largest, as_requested
    )
    for at in range(end - 2 * _SHRINKAGES_AT, end - _SHRINKAGES_AT):
        if 0 < words[at] <= words[at + 1] <= words[at + 2] and (
            chunks := _chunks(objects.view, words[at + _CHUNKS_AT :])
        ):
            regions = objects.vector(words[at:], _REGION_WORDS).copy()
            next_id, shrinkages = words[at + _NEXT_ID_AT], words[at + _SHRINKAGES_AT]
            arena = replace(arena, regions=regions, chunks=chunks, next_id=next_id, shrinkages=shrinkages)
            break
    starts, sizes, ends, *_ = arena.regions.T
    return arena if np.all(starts + sizes == ends) and sizes.sum() + reserved[:, 1].sum() == total else None


def _chunks(view: View, words: list[int]) -> range:
    """The addresses of the elements, if these words start with a vector of chunks."""
    for width in _CHUNK_WORDS:
        chunks = range(words[0], words[0] + 8 * width * vector_length(words, width), 8 * width)
        sizes, _, ids = view.gather(chunks[:_GRAIN], 3).T
        if chunks and np.all((sizes % _GRAIN == 0) & (sizes > 0) & (ids >= _FREE)):
            return chunks
    return range(0)
