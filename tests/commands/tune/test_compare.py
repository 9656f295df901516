"""How `tune` compares outputs, and sums up a setting's runs."""

import numpy as np
import pytest

from ortprobe.commands.tune.compare import summarise
from ortprobe.commands.tune.digests import agree, digest
from ortprobe.commands.tune.results import DEFAULT
from ortprobe.probes.workload import Loaded, Outcome, ShapeRun


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


FLOATS = np.linspace(-1, 1, 10_000, dtype="f")


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (FLOATS, FLOATS + 5e-4, True),
        (FLOATS, FLOATS + 2e-3, False),
        (FLOATS, changed(FLOATS, 3, 1), False),  # not among the samples
        (FLOATS, changed(FLOATS, 3, np.nan), False),
        (changed(FLOATS, 0, np.nan), changed(FLOATS, 0, np.nan), True),
        (FLOATS, FLOATS.reshape(100, 100), False),
        (np.arange(9999), changed(np.arange(9999), 3, 4), False),
        (np.array(["a"], object), np.array(["b"], object), False),
        ([{"cat": 0.5}], [{"cat": 0.5001}], True),
        ([{"cat": 0.5}], [{"dog": 0.5}], False),
        (np.empty((0, 3)), np.empty((0, 3)), True),
    ],
)
def test_which_outputs_agree(one, other, same):
    assert agree(list(digest(one)), list(digest(other))) == same


def outcome(seconds=(1, 1, 1, 1), rss=(0, 0, 0, 0), outputs=(1, 2, 2, 1)):
    digests = [list(digest(np.array(value))) for value in outputs]
    return Outcome(None, Loaded(None, (), 5, 5), list(map(ShapeRun, seconds, rss, [90] * 4, digests)))


def test_the_numbers_of_a_setting():
    shapes = [{"n": 1}, {"n": 2}, {"n": 2}, {"n": 1}]
    rounds = [outcome((9, 9, 8, 9), (70, 70, 10, 20)), outcome((9, 9, 9, 2), (70, 70, 20, 80))]
    found = summarise(DEFAULT, rounds, shapes, outcome())
    assert (found.peak_rss, found.idle_rss, found.latency) == (90, 20, pytest.approx(4))
    assert found.outputs_agree is True
    odd = outcome(outputs=(1, 2, 2, 3))
    assert summarise(DEFAULT, [outcome(), odd], shapes, outcome()).outputs_agree is False
    assert summarise(DEFAULT, [odd], shapes, odd).outputs_agree is None
