"""Context from the operating system's totals. It is never the verdict."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from ortprobe.analysis.growth import trend
from ortprobe.model.snapshot import Recording

# Below this, RSS moves by itself: Python's own arenas are 1 MB each.
_NOTABLE = 4 << 20
# Loading ORT and running it once leaves about 12 MB resident beside its blocks.
_NOTABLE_IN_ALL = 20 << 20
# The heap is counted to the byte, but includes what the C library and the interpreter keep.
_NOTABLE_HEAP = 128 << 10
# Such pages may level off at once or creep up for a while, so both of the notes on RSS name them.
_KEPT_PAGES = "glibc keeps freed pages for reuse, and malloc_trim(0) gives them back"


def _megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB"


def _rises(values: Sequence[int]) -> bool:
    return trend([(0, value) for value in values]).steady


def process_notes(recording: Recording, growing: set[str]) -> list[str]:
    """`growing`: the resources that have a finding already."""
    notes = []
    start, *run, end = recording.totals
    unexplained = (run[-1].private - run[0].private) - (recording.last.bytes - recording.first.bytes)
    if unexplained > _NOTABLE and _rises([totals.private for totals in run]):
        notes.append(
            f"RSS grew by {_megabytes(unexplained)} more than the ledger "
            "accounts for: look at Python objects "
            "that the step keeps, at libraries with an allocator of their own, "
            f"and at fragmentation: {_KEPT_PAGES}"
        )
    elif (kept := end.private - start.private - recording.torn_down.bytes) > _NOTABLE_IN_ALL and not growing:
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


def application_notes(samples: Sequence[Sequence[int]]) -> list[str]:
    """Each sample is: API calls so far, the whole heap, ORT's part of it, and private resident bytes."""
    taken = [sample for sample in samples if sample[0]][-4:]
    for column, name, notable in ((1, "heap", _NOTABLE_HEAP), (3, "resident memory", _NOTABLE)):
        rest = [sample[column] - sample[2] for sample in taken]
        steps = [later - earlier for earlier, later in pairwise(rest)]
        # The calls double from one sample to the next, and so do the steps of anything that grows with them.
        if len(steps) < 2 or steps[-2] <= 0:
            continue
        # The allocator's padding around ORT's own new blocks can be about as large as they are.
        if steps[-1] > max(notable, 1.3 * steps[-2], 1.5 * (taken[-1][2] - taken[-2][2])):
            calls = taken[-1][0] - taken[-2][0]
            return [
                f"the rest of the process's {name} grew by {_megabytes(steps[-1])} over {calls:,} API calls: "
                "that memory is the application's own, not ORT's"
            ]
    return []
