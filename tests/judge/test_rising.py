"""The test for `rising`, and a probe's patience, on synthetic series."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortprobe.judge import patience
from ortprobe.judge import rising as model
from ortprobe.judge.evidence import Ages, Items, Series
from ortprobe.report.data import Rate

seeded = settings(derandomize=True, deadline=None)


def blocks(counts, size=16):
    counts = np.array(list(counts))
    return Series(np.arange(len(counts)), counts, counts * size)


def steps(at, length, sizes=None):
    """One more block at each of the times `at`; with `sizes`, one buffer that takes each size in turn."""
    counts = np.array([sum(step <= time for step in at) for time in range(length + 1)])
    return (
        Series(np.arange(length + 1), np.ones_like(counts), np.array(sizes)[counts])
        if sizes
        else blocks(counts)
    )


def rising(series):
    """As a probe is judged."""
    series = model.before_teardown(series)
    return model.level_climbs(series.times, series.numbers) or model.larger_and_larger(series)


def watched(*threads, end=4800, start=0, is_handle=True, models=None, fibers=0):
    """As a watched program is judged. A thread is a list of (born, released), in calls; None is never.

    A thread calls all the time, unless it is given as (items, when it started, when it stopped).
    """
    times = np.arange(0, end + 1, max(end // 480, 1))
    numbers, lives, live = np.zeros_like(times), np.zeros_like(times), []
    for thread, items in enumerate(threads):
        items, started, stopped = items if isinstance(items, tuple) else (items, 0, end)
        for born, released in items:
            numbers += (times >= born) & (times < (released or end + 1))
            if released:
                lives = np.maximum(lives, (times >= released) * (released - born + 1))
            else:
                live.append((born, thread, stopped - born, stopped - started))
    columns = np.array(live, np.int64).reshape(-1, 4).T
    kinds = np.array(models or [0] * len(live), np.int64)
    items = Items(*columns, kinds, np.zeros(len(live), np.int64), np.zeros(len(live), bool))
    series = Series(times, numbers, 16 * numbers)
    return model.piles_up(
        series, Ages(items, lives), start=start, threads=len(threads), fibers=fibers, is_handle=is_handle
    )


def kept(times):
    return [(time, None) for time in times]


def passing(times, life, end=4800):
    """Items that are each released after `life`, or after what that function gives for their birth."""
    ends = [time + (life(time) if callable(life) else life) for time in times]
    return [(time, gone if gone <= end else None) for time, gone in zip(times, ends, strict=True)]


def backlog(since):
    """From that time on the consumer is a tenth slower than the producer."""
    return passing(range(10, 4800, 5), lambda time: 3 + max(time - since, 0) // 10)


def gathered(count):
    """Released in the last moment of the run."""
    return [(time, 4795) for time in np.linspace(1300, 4700, count).astype(int)]


def settled(series):
    return not patience.unsettled({1: series}, warm_up=2)


def cache(full_at):
    return blocks(min(time, full_at) for time in range(1001))


def late(start):
    return blocks(max(time - start, 0) for time in range(1001))


def slowed(pace):
    return blocks(100 * min(time, 925) + round(100 * pace) * max(time - 925, 0) for time in range(1001))


def refilled(height):
    return blocks([*range(51), 50, *[0] * 100, *range(height + 1)])


def freed_at(time):
    return blocks(now * (now < time) for now in range(1001))


def regrown(*sizes, quiet):
    return steps([25, 50, 100], 100 + quiet, sizes)


# For each number of the model, a series just on either side of it.
CASES = {
    "a cache that is full at 94% of the run": (lambda: rising(cache(940)), False),
    "a cache that is full at 95.2% of the run": (lambda: rising(cache(952)), True),
    "a cache that is full at 94.5% of the run": (lambda: rising(cache(945)), False),
    "a climb over the last 11%": (lambda: rising(late(890)), False),
    "a climb over the last 14%": (lambda: rising(late(860)), True),
    "slowed to 28% of its pace": (lambda: rising(slowed(0.28)), False),
    "slowed to 34% of its pace": (lambda: rising(slowed(0.34)), True),
    "a fourth step during warm-up": (lambda: rising(steps([23, 50, 75, 100], 100)), False),
    "a fourth step after warm-up": (lambda: rising(steps([27, 50, 75, 100], 100)), True),
    "quiet for 1.3 gaps": (lambda: rising(steps(range(300, 871, 95), 995)), True),
    "quiet for 1.6 gaps": (lambda: rising(steps(range(300, 871, 95), 1025)), False),
    "not twice as far as before it was emptied": (lambda: rising(refilled(95)), False),
    "over twice as far as before it was emptied": (lambda: rising(refilled(110)), True),
    "given back at 89% of the run": (lambda: rising(freed_at(890)), False),
    "given back at 91% of the run": (lambda: rising(freed_at(910)), True),
    "regrown by 1.25": (lambda: rising(regrown(640, 800, 1000, 1250, quiet=0)), False),
    "regrown by 1.35": (lambda: rising(regrown(1000, 1350, 1822, 2460, quiet=0)), True),
    "doubled, with room to spare": (lambda: rising(regrown(1, 2, 4, 8, quiet=110)), True),
    "doubled, and overdue": (lambda: rising(regrown(1, 2, 4, 8, quiet=120)), False),
    "regrown by chance": (lambda: rising(regrown(10, 20, 40, 100, quiet=0)), False),
    "four bursts": (lambda: rising(steps([300, 540, 780, 830], 1000)), True),
    "two of them close enough to be one": (lambda: rising(steps([300, 540, 780, 820], 1000)), False),
    "far apart, and quiet for 23% of the run": (lambda: rising(steps([260, 430, 600, 770], 1000)), True),
    "far apart, and quiet for 27%": (lambda: rising(steps([255, 480, 600, 730], 1000)), False),
    "stranded over the last 2.3%": (lambda: watched(kept(range(4690, 4800))), "stranded"),
    "stranded over the last 1.9%": (lambda: watched(kept(range(4710, 4800))), None),
    "eight blocks": (lambda: watched(kept(range(1300, 4800, 460)), is_handle=False), "stranded"),
    "seven blocks": (lambda: watched(kept(range(1300, 4800, 530)), is_handle=False), None),
    "stranded for a while, and then no more": (
        lambda: watched(passing([10], 999) + kept(range(1300, 2790, 400))),
        None,
    ),
    "stranded beside items that live long": (
        lambda: watched(passing([10], 999) + kept(range(1300, 4800, 400))),
        "stranded",
    ),
    "a late queue that is not yet twice as old as an earlier one": (
        lambda: watched(passing([10], 1200) + kept(range(2450, 4800, 20))),
        None,
    ),
    "a backlog over 55% of the run": (lambda: watched(backlog(2150)), "more"),
    "a backlog over 45%": (lambda: watched(backlog(2650)), None),
    "three iterations, each with a rise": (lambda: rising(blocks(range(4))), True),
    "two iterations": (lambda: rising(blocks(range(3))), False),
    "flat for seven after one step": (lambda: settled(steps([1], 8)), False),
    "flat for eight after one step": (lambda: settled(steps([1], 9)), True),
    "flat for 1.4 times as long as it rose": (lambda: settled(steps([9, 18], 46)), False),
    "flat for 1.6 times as long as it rose": (lambda: settled(steps([9, 18], 50)), True),
}
NUMBERS = [
    (module, name)
    for module in (model, patience)
    for name, value in vars(module).items()
    if name.isupper() and isinstance(value, int | float)
]


@pytest.mark.parametrize("name", CASES)
def test_borderline_series(name):
    answer, expected = CASES[name]
    assert answer() == expected


def swinging(leak_every=None):
    """A queue whose depth swings between 2 and 80, and which ends as it deepens."""
    queue = passing(range(10, 4800), lambda time: int(41 + 39 * np.sin(time / 50)))
    return queue + (kept(range(7, 4800, leak_every)) if leak_every else [])


def stalled_in_turn(inputs):
    """Each of 16 threads serves for a while, and then waits for good with a request in flight."""
    return [
        (
            passing(range(begin, begin + 280, 10), inputs) + kept(range(begin + 280, begin + 280 + inputs)),
            begin,
            begin + 299,
        )
        for begin in range(1, 4800, 300)
    ]


SERVERS = {
    "a swinging queue": (lambda: watched(swinging()), None),
    "a few kept under it": (lambda: watched(swinging(200)), "stranded"),
    "threads that stall in turn": (lambda: watched(*stalled_in_turn(12)), None),
    "threads that start in turn, each with its own state": (
        lambda: watched(*((kept(range(begin, begin + 12)), begin, 4800) for begin in range(100, 4700, 150))),
        None,
    ),
    "threads that each keep a few": (
        lambda: watched(*(kept(range(begin, 4800, 1000)) for begin in range(10, 800, 50))),
        "stranded",
    ),
    "ever more threads, each with one request at a time": (
        lambda: watched(*(passing(range(begin, 4800, 10), 10) for begin in range(1, 4700, 100))),
        None,
    ),
    "six reloads": (lambda: watched(kept(range(1, 4200, 686)), models=[7] * 7), "stranded"),
    "six reloads, each by another thread": (
        lambda: watched(*(kept([time]) for time in range(1, 4200, 686)), models=[7] * 7),
        "stranded",
    ),
    "one in each suspended fiber": (lambda: watched(kept(range(1, 4800, 300)), fibers=15), None),
    "many in each fiber": (lambda: watched(kept(range(1, 4800, 30)), fibers=15), "stranded"),
    "seven models": (lambda: watched(kept(range(1, 4200, 686)), models=list(range(1, 8))), None),
    "inputs for the first run": (lambda: watched(kept(range(2, 30)), end=31, start=30), None),
    "the same between runs": (lambda: watched(kept(range(2, 30)), end=31, start=2), "stranded"),
    "gathered, and released at the end": (lambda: watched(gathered(20)), "more"),
    "one for each thread, released at the end": (lambda: watched(*([each] for each in gathered(20))), None),
}


@pytest.mark.parametrize("name", SERVERS)
def test_what_piles_up_in_a_watched_program(name):
    answer, expected = SERVERS[name]
    assert answer() == expected


@pytest.mark.parametrize("direction", [-1, 1])
@pytest.mark.parametrize(("module", "name"), NUMBERS, ids=[name for _, name in NUMBERS])
def test_no_number_can_move_unnoticed(module, name, direction, monkeypatch):
    value = getattr(module, name)
    monkeypatch.setattr(
        module, name, value + direction if isinstance(value, int) else value * (1 + direction / 4)
    )
    assert any(answer() != expected for answer, expected in CASES.values())


@seeded
@given(size=st.integers(1, 2**30), start=st.integers(0, 1000), samples=st.integers(3, 256))
def test_an_even_leak_has_its_exact_rate(size, start, samples):
    series = blocks(range(start, start + samples + 1), size)
    assert (rising(series), model.rate(series)) == (True, Rate(1, size))


@pytest.mark.parametrize("phase", range(5))
def test_a_leak_on_every_fifth_iteration_is_pursued_and_found(phase):
    counts = [(i + phase) // 5 for i in range(33)]
    assert not any(settled(blocks(counts[: n + 1])) for n in range(8, 33))
    assert rising(blocks(counts)) and model.rate(blocks(counts)) == Rate(0.2, 3.2)


@seeded
@given(st.lists(st.integers(0, 5), min_size=9, max_size=257))
def test_jitter_that_comes_back_is_not_rising(jitter):
    assert not rising(blocks([*jitter, 0], 72))


@seeded
@given(at=st.lists(st.integers(1, 256), max_size=3))
def test_a_few_one_off_steps_are_not_rising(at):
    assert not rising(steps(at, 256))


@pytest.mark.parametrize("capacity", [10, 50, 60])
def test_a_cache_that_has_filled_is_not_rising(capacity):
    assert not rising(blocks(min(i, capacity) for i in range(81)))


@pytest.mark.parametrize("ending", [[20, 21], [19, 20], [20, 19, 20]])
def test_the_ups_and_downs_of_a_small_full_cache_are_not_rising(ending):
    assert not rising(blocks([*(min(i // 35, 20) for i in range(1000)), *ending]))


def test_a_request_in_flight_does_not_make_a_full_cache_rise():
    assert not rising(blocks([*(min(i, 850) for i in range(1000)), 851]))


@pytest.mark.parametrize("per_iteration", [1, 3, 7])
@pytest.mark.parametrize("samples", [80, 160, 256])
def test_a_doubling_buffer_is_pursued_and_found(per_iteration, samples):
    sizes = np.array([1 << ((i + 2) * per_iteration).bit_length() for i in range(samples + 1)])
    series = Series(np.arange(samples + 1), np.ones_like(sizes), sizes)
    assert not any(settled(Series(*(values[: n + 1] for values in series))) for n in range(16, samples))
    assert rising(series)


def test_a_doubling_buffer_is_found_after_a_long_set_up():
    assert rising(steps([24, 88, 216], 300, [512, 1024, 2048, 4096]))


@pytest.mark.parametrize(("number", "size"), [(0, 0), (2, 1024 + 2048)], ids=["realloc", "copy"])
def test_a_doubling_buffer_is_found_though_a_sample_falls_in_a_move(number, size):
    series = steps([24, 88, 216], 300, [512, 1024, 2048, 4096])
    series.numbers[87], series.sizes[87] = number, size
    assert rising(series)


def test_a_buffer_that_is_freed_between_uses_is_not_rising_however_large_they_get():
    series = steps([24, 88, 216], 300, [512, 1024, 2048, 4096])
    series.numbers[5::10] = series.sizes[5::10] = 0
    assert not rising(series)


@pytest.mark.parametrize("emptied_at", [30, 35, 39])
def test_a_cache_that_was_emptied_and_fills_again_is_not_rising(emptied_at):
    assert not rising(blocks([*range(emptied_at), *range(81 - emptied_at)]))


def test_a_passing_spike_does_not_hide_a_leak():
    series = blocks(i + 500 * (i == 20) for i in range(81))
    assert rising(series) and model.rate(series) == Rate(1, 16)
