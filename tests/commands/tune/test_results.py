"""The choice among measured settings."""

import pytest

from ortprobe.commands.tune.results import DEFAULT, Measurement, recommend, slower_alternative
from ortprobe.probes.workload import Setting
from ortprobe.report import changes

BASE = Measurement(DEFAULT, 1000, 1000, 1.0)
ONE, TWO = Setting((changes.SHRINKAGE,)), Setting((changes.SHRINKAGE, changes.TRIM))


@pytest.mark.parametrize(
    ("peak", "idle", "latency", "agree", "wins"),
    [
        (1000, 790, 1.24, True, True),
        (1000, 810, 0.5, True, False),
        (1000, 100, 1.26, True, False),
        (1090, 100, 1.0, True, True),
        (1110, 100, 1.0, True, False),
        (500, 100, 1.0, False, False),
        (500, 100, 1.0, None, True),
    ],
)
def test_what_it_takes_to_beat_the_default(peak, idle, latency, agree, wins):
    candidate = Measurement(ONE, peak, idle, latency, outputs_agree=agree)
    assert recommend([BASE, candidate], 1.25) is (candidate if wins else BASE)


@pytest.mark.parametrize(("idle", "winner"), [(540, ONE), (560, TWO)])
def test_fewer_changes_win_a_near_tie(idle, winner):
    measured = [BASE, Measurement(TWO, 500, 500, 1.0), Measurement(ONE, 500, idle, 1.1)]
    assert recommend(measured, 1.25).setting == winner


@pytest.mark.parametrize(("idle", "mentioned"), [(390, True), (410, False)])
def test_a_slower_setting_is_mentioned_if_it_saves_much_more(idle, mentioned):
    best, slow = Measurement(ONE, 500, 500, 1.0), Measurement(TWO, 500, idle, 3.0)
    assert slower_alternative([BASE, best, slow], best) is (slow if mentioned else None)
