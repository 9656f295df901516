"""Which live resources point to which, as a scan of memory found it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Nodes:
    """The heap blocks, arena buffers and mappings, an element each.

    `keys` are their groups, and `handles` the group of the handle that lives in each, or 0.
    `ticks` say which repetition of its call made each.
    """

    keys: Ids
    handles: Ids
    ticks: Ids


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

    def with_handles_held_in(self, earlier: Graph) -> Graph:
        """Adds as roots the handles that were held in an earlier state of the same memory."""
        handles = self.nodes.handles != 0
        return replace(
            self,
            roots=self.roots | (earlier.roots & handles),
            exact_roots=self.exact_roots | (earlier.exact_roots & handles),
        )
