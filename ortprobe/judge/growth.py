"""Whether a series is still rising. Amounts are exact, so there is no tolerance in bytes."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ortprobe.judge.snapshot import Series
from ortprobe.report.data import Rate

Values = NDArray[np.int64]

# The first quarter of a run is left to set-up and warm-up.
WARM_UP = 1 / 4
# Fewer rises than this are one-off steps.
RISES = 4
# A climb that began this recently may be a burst that has yet to drain.
SHORTEST_CLIMB = 1 / 8
# The pace is checked over the last tenth of the run, or over this many of the longest gaps between rises.
RECENT, GAPS = 1 / 10, 1.5
# What has slowed to less than this share of its average pace is levelling off.
PACE = 1 / 3
# What has fallen before is bounded, until it has climbed this many times as far.
PAST_A_FALL = 2
# Containers grow by a constant factor of 1.5 or more. Rounding to primes or pages blurs it by this much.
FACTOR, BLUR = 1.5, 1.15


def floor(values: Values) -> Values:
    """The level that it never falls below again. A passing spike leaves no trace in it."""
    return np.minimum.accumulate(values[::-1])[::-1]


def rises(values: Values) -> Values:
    """The samples at which the floor goes up."""
    return np.flatnonzero(np.diff(floor(values)) > 0) + 1


def before_teardown(series: Series) -> Series:
    """Cuts off the end, if most was given back just before it."""
    times, total = series.times, series.numbers + series.sizes
    end = np.flatnonzero(2 * total >= total.max())[-1] + 1
    return (
        Series(*(values[:end] for values in series)) if times[end - 1] >= (1 - RECENT) * times[-1] else series
    )


def _held(values: Values) -> Values:
    """The levels that lasted for two samples, which a spike does not."""
    return np.asarray(np.minimum(values, np.concatenate([values[:1], values[:-1]])))


def _records(times: Values, values: Values) -> Values:
    """The rises after warm-up that reach a level never held before. A full cache's ups and downs do not."""
    steps = rises(values)
    steps = steps[floor(values)[steps] > np.maximum.accumulate(_held(values))[steps - 1]]
    steps = steps[times[steps] >= WARM_UP * times[-1]]
    gaps = np.diff(times[steps])
    # One step after a long silence, such as a request in flight at the end, does not resume a climb.
    stray = len(gaps) > 1 and gaps[-1] > max(RECENT * times[-1], GAPS * gaps[:-1].max())
    return np.asarray(steps[:-1] if stray else steps)


def _climbs(times: Values, values: Values, *, bounded_by_falls: bool) -> bool:
    # The highs of sessions that have gone say nothing about the bound of this one.
    values = values if bounded_by_falls else floor(values)
    steps, end = _records(times, values), times[-1]
    # Three iterations are the fewest that a user can ask to have judged.
    if (
        len(steps) < max(min(RISES, len(times) - 1), RISES - 1)
        or end - times[steps[0]] < SHORTEST_CLIMB * end
    ):
        return False
    levels = floor(values)
    start, reached = steps[0] - 1, levels[steps[-1]]
    window = max(RECENT * end, GAPS * np.diff(times[steps]).max())
    recent = max(times.searchsorted(end - window, "right") - 1, start)
    earlier = levels[max(steps[steps <= recent], default=start)]
    keeps_pace = (reached - earlier) / (end - times[recent]) >= PACE * (reached - levels[start]) / (
        end - times[start]
    )
    largest_fall = (_held(values) - levels).max()
    return bool(
        keeps_pace and reached - levels[times.searchsorted(WARM_UP * end) - 1] > PAST_A_FALL * largest_fall
    )


def _doubles(times: Values, values: Values) -> bool:
    """Whether it grows by a constant factor, and its next step is not yet overdue."""
    steps = rises(values)[-(RISES - 1) :]
    if len(steps) < RISES - 1:
        return False
    levels = floor(values)
    first, second = (later / earlier for earlier, later in pairwise(levels[steps] - levels[steps - 1]))
    constant = max(first, second) <= BLUR * min(first, second) and second * BLUR >= FACTOR
    return bool(
        constant and times[-1] - times[steps[-1]] <= BLUR * second * (times[steps[-1]] - times[steps[-2]])
    )


def more_and_more(series: Series, *, in_flight: int = 0, bounded_by_falls: bool = True) -> bool:
    """Whether their number keeps going up, beyond the `in_flight` that threads may hold at any moment."""
    enough = series.numbers[-1] - series.numbers.min() > in_flight
    return bool(enough) and _climbs(series.times, series.numbers, bounded_by_falls=bounded_by_falls)


def _size_of_each(series: Series) -> Values:
    """The mean size of a block at each sample.

    A sample taken while a buffer is regrown sees it twice or not at all, and so gets the previous size.
    """
    numbers, sizes = series.numbers, series.sizes // np.maximum(series.numbers, 1)
    moving = (numbers[:-2] == numbers[2:]) & (numbers[:-2] != numbers[1:-1]) & (sizes[:-2] < sizes[2:])
    sizes[1:-1] = np.where(moving, sizes[:-2], sizes[1:-1])
    return np.asarray(sizes)


def larger_and_larger(series: Series) -> bool:
    """Whether their size keeps going up, as that of a container's buffer does."""
    sizes = _size_of_each(series)
    return _doubles(series.times, sizes) or _climbs(series.times, sizes, bounded_by_falls=True)


def moves_within(part: Series, whole: Series, *, in_flight: int) -> bool:
    """Whether the whole's number is level at the end, give or take `in_flight`, and the part's is not."""
    length = min(len(before_teardown(whole).times), len(part.times))
    times, own, total = whole.times[:length], part.numbers[:length], whole.numbers[:length]
    last_change = max(np.flatnonzero(np.diff(own)), default=0)
    recent = min(times.searchsorted((1 - RECENT) * times[-1], "right") - 1, last_change)
    return bool(np.ptp(total[recent:]) <= in_flight and np.ptp(own[recent:]) > np.ptp(total[recent:]))


def rate(series: Series) -> Rate | None:
    """What a unit of time adds: from rise to rise, so that a period that does not divide the run is exact."""
    steps = rises(series.numbers + series.sizes)
    if len(steps) < 2:
        return None
    earlier = steps[:-1][2 * series.times[steps[:-1]] <= series.times[-1]]
    first, last = earlier[-1] if len(earlier) else steps[0], steps[-1]
    span = int(series.times[last] - series.times[first])
    return Rate(*(int(levels[last] - levels[first]) / span for levels in map(floor, series[1:])))
