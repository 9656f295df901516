"""The verdict on synthetic series."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortprobe.analysis.growth import trend
from ortprobe.model.report import Rate

seeded = settings(derandomize=True, deadline=None)


def blocks(counts, size=16):
    return [(count, count * size) for count in counts]


@seeded
@given(size=st.integers(1, 2**30), start=st.integers(0, 1000), samples=st.integers(3, 256))
def test_an_even_leak_has_its_exact_rate(size, start, samples):
    found = trend(blocks(range(start, start + samples + 1), size))
    assert (found.steady, found.rate) == (True, Rate(1, size))


@pytest.mark.parametrize("phase", range(5))
def test_a_leak_on_every_fifth_iteration_is_pursued_and_found(phase):
    counts = [(i + phase) // 5 for i in range(33)]
    assert not any(trend(blocks(counts[: n + 1])).settled(n) for n in range(8, 33))
    assert trend(blocks(counts)).rate == Rate(0.2, 3.2)


@seeded
@given(st.lists(st.integers(0, 5), min_size=9, max_size=257))
def test_jitter_that_comes_back_is_not_growth(jitter):
    assert not trend(blocks([*jitter, 0], 72)).sustained


@seeded
@given(steps=st.lists(st.integers(1, 256), max_size=3))
def test_a_few_one_off_steps_are_not_growth(steps):
    assert not trend(blocks(sum(step <= i for step in steps) for i in range(257))).sustained


@pytest.mark.parametrize("capacity", [10, 50, 60])
def test_a_cache_that_has_filled_is_not_growth(capacity):
    assert not trend(blocks(min(i, capacity) for i in range(81))).sustained


@pytest.mark.parametrize("per_iteration", [1, 3, 7])
@pytest.mark.parametrize("samples", [80, 160, 256])
def test_a_doubling_buffer_is_pursued_and_found(per_iteration, samples):
    series = [(1, 1 << ((i + 2) * per_iteration).bit_length()) for i in range(samples + 1)]
    assert not any(trend(series[: n + 1]).settled(n) for n in range(16, samples))
    assert (trend(series).sustained, trend(series).steady) == (True, False)


def test_two_steps_are_enough_only_for_memory_that_nothing_points_to():
    series = blocks(i // 5 for i in range(11))
    assert not trend(series).sustained
    assert trend(series, lost=True).rate == Rate(0.2, 3.2)


def test_a_flat_series_settles_after_eight():
    assert [trend(blocks([4] * (n + 1))).settled(n) for n in (7, 8)] == [False, True]


@pytest.mark.parametrize("emptied_at", [28, 30, 35, 39])
def test_a_cache_that_was_emptied_and_fills_again_is_not_growth(emptied_at):
    assert not trend(blocks([*range(emptied_at), *range(81 - emptied_at)])).sustained


def test_what_gets_far_beyond_where_it_was_emptied_is_growth():
    assert trend(blocks([*range(10), *range(71)])).rate == Rate(1, 16)


def test_a_passing_spike_does_not_hide_a_leak():
    assert trend(blocks(i + 500 * (i == 20) for i in range(81))).rate == Rate(1, 16)
