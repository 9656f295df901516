"""Reads C++ objects, and finds libstdc++'s containers in them by their shape, with no fixed offsets.

An object is a list of words. Each finder checks what it finds, since any word may be left over from before.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ortprobe.system.memory_view import View, Words

# An unordered_map's words, and its usual load factor of 1.0 as they hold it.
TABLE_WORDS, _LOAD_FACTOR = 7, 0x3F800000
# No container that is read here has more elements. It bounds the cost of being misled.
_MOST_ELEMENTS = 1 << 20
_LONGEST_STRING = 4096
_LOWEST_ADDRESS = 1 << 16


def low_half(word: int) -> int:
    return word & 0xFFFFFFFF


@dataclass(frozen=True)
class Objects:
    """`classes` has the mangled name for each vtable."""

    view: View
    classes: Mapping[int, str]

    def words(self, address: int, count: int) -> list[int]:
        return self.view.words(address, count)

    def class_of(self, address: int) -> str:
        """Empty unless an object of one of the classes is there."""
        return self.classes.get(self.words(address, 1)[0], "") if address > _LOWEST_ADDRESS else ""

    def vtables(self, wanted: Callable[[str], bool]) -> Words:
        return np.array(sorted(vtable for vtable, name in self.classes.items() if wanted(name)), np.int64)

    def find(self, vtables: Words, piece: int) -> tuple[Words, Words]:
        """The addresses in a piece of the view that hold one of these vtables, and which one."""
        if not len(vtables):
            return vtables, vtables
        words = self.view.contents(piece)
        near = np.flatnonzero((words >= vtables[0]) & (words <= vtables[-1]))
        hits = near[vtables[vtables.searchsorted(words[near])] == words[near]]
        return self.view.pieces["start"][piece] + 8 * hits, words[hits]

    def shared_object(self, control: int) -> int:
        """The object of the `shared_ptr` with this control block. 0 if it has no owner any more."""
        vtable, counts, pointer = self.words(control, 3)
        name = self.classes.get(vtable, "")
        if "_Sp_counted" not in name or not low_half(counts):
            return 0
        return control + 16 if "_inplace" in name else pointer

    def string(self, words: list[int]) -> str | None:
        """The string that these words start with. Builds for old systems have the ABI from before C++11."""
        for size in (words[1], self.words(words[0] - 24, 1)[0]):
            if words[0] and 0 <= size < _LONGEST_STRING:
                count = size // 8 + 1
                text = struct.pack(f"={count}q", *self.words(words[0], count))
                if text.find(b"\0") == size:
                    return os.fsdecode(text[:size])
        return None

    def vector(self, words: list[int], width: int = 1, most: int = _MOST_ELEMENTS) -> Words:
        """The rows of the vector that these words start with. Empty if they are not those of a vector."""
        count = vector_length(words, width)
        if not 0 < count <= most:
            return np.zeros((0, width), np.int64)
        return self.view.gather([words[0]], count * width).reshape(-1, width)

    def nodes(self, words: list[int], width: int) -> Iterator[list[int]]:
        """The first words of each key and value in the unordered_map that these words start with."""
        node = words[2]
        for _ in range(words[3] if is_table(words) else 0):
            if not node:
                return
            node, *entry = self.words(node, 1 + width)
            yield entry

    def tree_nodes(self, address: int, width: int) -> Iterator[list[int]]:
        """The same for the std::map at an address."""
        _, _, root, _, _, count = self.words(address, 6)
        waiting = [(root, address + 8)]
        for _ in range(min(count, _MOST_ELEMENTS)):
            if not waiting:
                return
            node, parent = waiting.pop()
            _, above, left, right, *entry = self.words(node, 4 + width)
            if above == parent:
                waiting += [(child, node) for child in (left, right) if child]
                yield entry


def vector_length(words: list[int], width: int = 1) -> int:
    """The number of elements of `width` words in the vector that these words start with, or 0."""
    begin, end, limit = words[:3]
    is_vector = (
        0 < begin <= end <= limit and (end - begin) % (8 * width) == (limit - begin) % (8 * width) == 0
    )
    return (end - begin) // (8 * width) if is_vector else 0


def is_table(words: list[int]) -> bool:
    """Whether these words start with an unordered_map."""
    return low_half(words[4]) == _LOAD_FACTOR and words[0] > 0 and 0 <= words[3] <= words[1] < _MOST_ELEMENTS


def members(words: list[int], width: int) -> Iterator[list[int]]:
    """Each run of `width` words in an object."""
    return (words[index : index + width] for index in range(len(words) - width + 1))
