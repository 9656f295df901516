"""The operating system's totals for a probe's process, and notes on them. They are never the verdict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortprobe.judge.rising import level_climbs

# Below this, RSS moves by itself: Python's own arenas are 1 MB each.
_NOTABLE = 4 << 20
# Loading ORT and running it once leaves about 12 MB resident beside its blocks.
_NOTABLE_IN_ALL = 20 << 20
# Such pages may level off at once or creep up for a while, so both of the notes on RSS name them.
_KEPT_PAGES = "glibc keeps freed pages for reuse, and malloc_trim(0) gives them back"


class Totals(NamedTuple):
    """The whole process by the operating system's count, beside the bytes that the ledger has `recorded`."""

    rss: int
    private: int
    descriptors: int
    threads: int
    recorded: int


def _megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB"


def _rises(values: Sequence[int]) -> bool:
    return level_climbs(np.arange(len(values)), np.array(values))


def process_notes(samples: Sequence[Totals], growing: set[str]) -> list[str]:
    """Notes on what grew and is not in the ledger.

    `growing` has the resources that have a finding already.
    """
    notes = []
    start, *run, end = samples
    unexplained = (run[-1].private - run[0].private) - (run[-1].recorded - run[0].recorded)
    if unexplained > _NOTABLE and _rises([totals.private for totals in run]):
        notes.append(
            f"RSS grew by {_megabytes(unexplained)} more than the ledger "
            "accounts for: look at Python objects "
            "that the step keeps, at libraries with an allocator of their own, "
            f"and at fragmentation: {_KEPT_PAGES}"
        )
    elif (kept := end.private - start.private - end.recorded) > _NOTABLE_IN_ALL and not growing:
        notes.append(
            f"RSS ends {_megabytes(end.rss - start.rss)} up, of which "
            f"{_megabytes(kept)} is in no live block of "
            f"ORT's: {_KEPT_PAGES}"
        )
    for name, resource, counts in (
        ("descriptors", "fd", [totals.descriptors for totals in run]),
        ("threads", "thread", [totals.threads for totals in run]),
    ):
        if _rises(counts) and not growing & {resource, "OrtSession"}:
            notes.append(f"the process gained {counts[-1] - counts[0]} {name} that ORT did not make")
    return notes
