"""Whether a series keeps growing. Counts are exact, so there is no tolerance in bytes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from ortprobe.model.report import Rate

# Flat for this many iterations is clean. It still shows a leak on every eighth.
QUIET = 8
# Fewer rises than this are a few one-off steps, however they are spaced.
_RISES = 4
# Containers grow by a factor of 1.5 or 2.
_GEOMETRIC = 1.3
# A cache that is filled at random rises ever more rarely. This is the later half's rises over the earlier's.
_FADING = 0.25

Series = Sequence[tuple[int, int]]
"""Number and bytes, at evenly spaced samples."""


@dataclass(frozen=True)
class Trend:
    """`rises` are the samples at which the series reached a level that it never fell below again.

    `sustained`: such rises go on through the later half, evenly or in ever larger steps.
    `steady`: they do so evenly. `rate` is per sample.
    `records`: the rises to a level never reached before, as against a thread's block that comes and goes.
    `emptied`: it has filled up and been emptied before.
    """

    rises: tuple[int, ...]
    sustained: bool
    steady: bool
    rate: Rate | None
    records: tuple[int, ...]
    emptied: bool = False

    def slowing(self, samples: int) -> bool:
        """Whether it rises clearly less often than it did, and may yet stop."""
        later = sum(2 * i > samples for i in self.rises)
        return self.steady and (self.emptied or later < 0.6 * (len(self.rises) - later))

    def settled(self, samples: int) -> bool:
        """Whether it has been flat for so long that not even a doubling container would still grow."""
        if not self.records:
            return samples >= QUIET and not self.sustained
        last = self.records[-1]
        wait = QUIET if len(self.records) == 1 else max(QUIET, 1.5 * (last + 2))
        return samples - last >= wait and not self.sustained


def _floor(values: Sequence[int]) -> list[int]:
    return list(accumulate(reversed(values), min))[::-1]


def _emptied_from(values: Sequence[int]) -> int:
    """The greatest height, above its lowest, that it climbed to in small steps and then mostly gave back."""
    lowest, largest_step, found = min(values), 0, 0
    for before, now in pairwise(values):
        largest_step, height = max(largest_step, now - before), before - lowest
        if height >= _RISES * largest_step and 2 * (now - lowest) < height:
            found = max(found, height)
    return found


def trend(series: Series, *, lost: bool = False) -> Trend:
    """`lost`: nothing points to what was added, so it cannot be a cache and two rises are proof enough."""
    samples = len(series) - 1
    values = [number + size for number, size in series]
    levels, highs = _floor(values), list(accumulate(values, max))
    rises = tuple(i for i in range(1, samples + 1) if levels[i] > levels[i - 1])
    records = tuple(i for i in rises if levels[i] > highs[i - 1])
    quarters = {(4 * i - 1) // samples for i in rises}
    later = sum(2 * i > samples for i in rises)
    fading = later < _FADING * (len(rises) - later) and not lost
    steady = len(rises) >= max(min(_RISES, samples), 3) and {2, 3} <= quarters and not fading
    steps = [levels[i] - levels[i - 1] for i in rises[-3:]]
    doubling = len(rises) >= _RISES and all(b >= _GEOMETRIC * a for a, b in pairwise(steps))
    late = len(rises) >= 2 and rises[-1] > 0.45 * samples
    # A cache that is emptied from time to time fills again, and may get further than before.
    earlier = 0 if lost else _emptied_from(values)
    refilling = values[-1] - min(values) <= 2 * earlier
    if refilling or not (steady or (late and (doubling or lost))):
        return Trend(rises, sustained=False, steady=False, rate=None, records=records)
    # From rise to rise, so that a period that does not divide the run does not blur the rate.
    last = rises[-1]
    first = max((i for i in rises[:-1] if i <= samples / 2), default=rises[0])
    number, size = (
        (floor[last] - floor[first]) / (last - first) for floor in map(_floor, zip(*series, strict=True))
    )
    return Trend(rises, True, steady or lost, Rate(number, size), records, emptied=earlier > 0)
