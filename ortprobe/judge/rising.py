"""Whether an amount is still going up as the work repeats.

Amounts are exact, so there is no tolerance in bytes.
One test, `_keeps_climbing`, decides. It is given the times at which the amount went up for good. Those come
from the series of live amounts, or from the birth dates of the items that have outlived their work.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Literal

import numpy as np

from ortprobe.judge.evidence import Ages, Ids, Items, Mask, Series
from ortprobe.report.data import Rate

Shape = Literal["stranded", "more", "larger"]
"""How a group rises: items outlive their work, its number goes up, or a buffer is regrown."""

# The first quarter of a run is left to set-up and warm-up.
WARM_UP = 1 / 4
# Fewer rises than this are one-off steps.
RISES = 4
# A watched program's memory must gain this many blocks. It may not have run long enough to fill a small
# cache.
FEWEST_BLOCKS = 8
# Rises that are closer together than this share of the climb are one burst, and count once.
BURST = 1 / 16
# The shortest climb that counts, as a share of the run. Stranded items need the least: one sample's interval,
# so that an earlier burst as long would have been seen to drain. A number alone may be such a burst. And
# where every item is released in its turn, only most of the run tells a backlog from a queue that is filling.
SHORTEST_STRANDING, SHORTEST_CLIMB, SHORTEST_BACKLOG = 1 / 48, 1 / 8, 1 / 2
# The pace is checked over the last tenth of the climb, or over this many of the longest gaps between rises.
RECENT, GAPS = 1 / 10, 1.5
# What has not risen for this share of the run has stopped, however far apart its rises were.
LONGEST_SILENCE = 1 / 4
# What has slowed to less than this share of its average pace is levelling off.
PACE = 1 / 3
# What has fallen before is bounded, until it has climbed this many times as far.
PAST_A_FALL = 2
# An item has outlived its work once it is this many times as old as any that was released there.
OUTLIVED = 2
# What is given back in this last share of the run is a clean-up, and is judged as it stood before.
TEARDOWN = 1 / 10
# Containers grow by a constant factor of 1.5 or more. Rounding to primes or pages blurs it by this much.
FACTOR, BLUR = 1.5, 1.15


def floor(values: Ids) -> Ids:
    """The level that a series never falls below again. A passing spike leaves no trace in it."""
    return np.minimum.accumulate(values[::-1])[::-1]


def rises(values: Ids) -> Ids:
    """The samples at which the floor goes up."""
    return np.flatnonzero(np.diff(floor(values)) > 0) + 1


def before_teardown(series: Series) -> Series:
    """The series without its end, if most was given back just before that."""
    times, total = series.times, series.numbers + series.sizes
    end = np.flatnonzero(2 * total >= total.max())[-1] + 1
    is_teardown = times[end - 1] >= (1 - TEARDOWN) * times[-1]
    return Series(*(values[:end] for values in series)) if is_teardown else series


def _bursts(times: Ids, length: float) -> int:
    """How many bursts of this length it takes to cover the times."""
    count = index = 0
    while index < len(times):
        count, index = count + 1, int(times.searchsorted(times[index] + length, "right"))
    return count


def _keeps_climbing(times: Ids, gains: Ids, end: int, *, shortest: float, fewest: int) -> bool:
    """Whether an amount that rose by `gains` at `times` was still climbing at `end`."""
    gaps = np.diff(times)
    length = end - times[0] if len(gaps) else 0
    if not length or length < shortest * end or _bursts(times, BURST * length) < fewest:
        return False
    window = min(max(RECENT * length, GAPS * gaps.max()), LONGEST_SILENCE * end, length)
    return bool(gains[times > end - window].sum() / window >= PACE * gains[1:].sum() / length)


def _held(values: Ids) -> Ids:
    """The levels that lasted for two samples, which a spike does not."""
    return np.asarray(np.minimum(values, np.concatenate([values[:1], values[:-1]])))


def level_climbs(times: Ids, values: Ids, *, start: float = 0, shortest: float | None = None) -> bool:
    """Whether a series keeps reaching levels that it has never held before, after warm-up and `start`."""
    levels, held, start = floor(values), _held(values), max(start, WARM_UP * times[-1])
    steps = rises(values)
    steps = steps[(levels[steps] > np.maximum.accumulate(held)[steps - 1]) & (times[steps] >= start)]
    gaps = np.diff(times[steps])
    # One step after a long silence, such as a request in flight at the end, does not resume a climb.
    if len(gaps) > 1 and gaps[-1] > max(RECENT * times[-1], GAPS * gaps[:-1].max()):
        steps = steps[:-1]
    if not len(steps):
        return False
    climb = levels[steps[-1]] - levels[times.searchsorted(start) - 1]
    # Three iterations are the fewest that a user can ask to have judged.
    fewest = max(min(RISES, len(times) - 1), RISES - 1)
    return bool(climb > PAST_A_FALL * (held - levels).max()) and _keeps_climbing(
        times[steps],
        levels[steps] - levels[steps - 1],
        int(times[-1]),
        shortest=shortest or SHORTEST_CLIMB,
        fewest=fewest,
    )


def _is_threads_own(items: Items) -> Mask:
    """Which items their threads made as they warmed up.

    Threads may start at any time, each with its own state.
    """
    return np.asarray(items.thread_calls - items.ages < max(WARM_UP * items.thread_calls.max(), RISES))


def _is_first_of_its_model(items: Items) -> Mask:
    """Which sessions are the first of their model. A program may load any number of different models."""
    first = np.zeros(len(items.models), bool)
    order = np.argsort(items.born, kind="stable")
    first[order[np.unique(items.models[order], return_index=True)[1]]] = True
    return np.asarray(first & (items.models != 0))


def _strands(series: Series, ages: Ages, start: float) -> bool:
    """Whether items keep being left behind by the work that made them."""
    items, longest, end = ages.items, ages.lives[-1], int(series.times[-1])
    if len(items.born) < RISES:
        return False
    # Where none has been released yet, nothing says how long the work takes. It takes at least a few calls.
    old_from = OUTLIVED * longest or RISES
    stranded = (
        (items.ages >= old_from) & (items.born >= max(start, WARM_UP * end)) & ~_is_first_of_its_model(items)
    )
    if not longest:
        stranded &= ~_is_threads_own(items)
    times, gains = np.unique(items.born[stranded], return_counts=True)
    if not len(times):
        return False
    if (items.ages < old_from).any():
        # Nothing can be said yet about the latest stretch, whose items are too young. The threads' pace dates
        # it.
        newer = stranded & (items.born >= np.median(times))
        pace = np.median((end - items.born[newer]) / items.ages[newer])
        end = max(int(end - pace * old_from), int(times[-1]))
    # The items of a full cache take each other's places.
    gained = (
        len(items.born) > floor(before_teardown(series).numbers)[: series.times.searchsorted(times[0])].max()
    )
    return bool(gained) and _keeps_climbing(times, gains, end, shortest=SHORTEST_STRANDING, fewest=RISES)


def _lives_lengthen(series: Series, ages: Ages, start: float) -> bool:
    """Whether items get far older than they did in warm-up. If not, more are live because more work is."""
    warm = series.times.searchsorted(max(start, WARM_UP * series.times[-1])) - 1
    return bool(max(ages.lives[-1], ages.items.ages.max(initial=0)) > OUTLIVED * ages.lives[warm])


def piles_up(
    series: Series, ages: Ages, *, start: float, threads: int, fibers: int, is_handle: bool
) -> Shape | None:
    """Whether a watched program's items pile up, after its set-up has ended at `start`.

    Its samples are taken with work in flight, so the ages of the items must show that they are no such work.
    """
    if not is_handle and np.ptp(series.numbers) < FEWEST_BLOCKS:
        return None
    # A thread's clock runs on while its fibers are suspended. Until one has been seen to finish, each may
    # have a few.
    if fibers >= RISES and not ages.lives[-1] and series.numbers.max() < RISES * fibers:
        return None
    if _strands(series, ages, start):
        return "stranded"
    before = before_teardown(series)
    if 2 * len(ages.items.born) < before.numbers[-1]:
        # They are gone, and so is the record of who made each. The average thread stands for all.
        possible, shortest = before.numbers.max() >= RISES * (threads + fibers), SHORTEST_CLIMB
    else:
        possible, shortest = ages.lives[-1] > 0, SHORTEST_BACKLOG
    climbs = possible and level_climbs(before.times, before.numbers, start=start, shortest=shortest)
    return "more" if climbs and _lives_lengthen(series, ages, start) else None


def _doubles(times: Ids, values: Ids) -> bool:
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


def _size_of_each(series: Series) -> Ids:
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
    return _doubles(series.times, sizes) or level_climbs(series.times, sizes)


def moves_within(part: Series, whole: Series, *, in_flight: int) -> bool:
    """Whether the whole's number is level at the end, give or take `in_flight`, while the part's is not."""
    length = min(len(before_teardown(whole).times), len(part.times))
    times, own, total = whole.times[:length], part.numbers[:length], whole.numbers[:length]
    last_change = max(np.flatnonzero(np.diff(own)), default=0)
    recent = min(times.searchsorted((1 - RECENT) * times[-1], "right") - 1, last_change)
    return bool(np.ptp(total[recent:]) <= in_flight and np.ptp(own[recent:]) > np.ptp(total[recent:]))


def rate(series: Series) -> Rate | None:
    """What a unit of time adds. Measured from rise to rise, it is exact for any period."""
    steps = rises(series.numbers + series.sizes)
    if len(steps) < 2:
        return None
    earlier = steps[:-1][2 * series.times[steps[:-1]] <= series.times[-1]]
    first, last = earlier[-1] if len(earlier) else steps[0], steps[-1]
    span = int(series.times[last] - series.times[first])
    return Rate(*(int(levels[last] - levels[first]) / span for levels in map(floor, series[1:])))
