"""When a loss in a running process is confirmed, on made-up readings of its memory."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.evidence import Groups

from ortprobe.judge.reachability import Graph, Nodes
from ortprobe.measure import scanning


def reading(reached):
    """Two blocks of one group, of which the second may be reached."""
    nodes = Nodes(np.array([1, 1]), np.zeros(2, np.int64), np.arange(2), np.array([10, 20]))
    none, roots = np.zeros(0, np.int64), np.array([True, reached])
    return Graph(nodes, none, none, np.zeros(0, bool), roots, roots, np.zeros(2, bool))


@pytest.mark.parametrize(
    ("reached", "is_busy", "confirmed"),
    [
        ([False, False, False, False], True, 1),
        ([False, False, False, True], True, None),
        ([True], True, None),
        ([False], False, 1),
    ],
    ids=["missed four times", "missed three times", "reached", "missed while no thread ran"],
)
def test_a_block_is_lost_once_four_readings_have_missed_it(monkeypatch, reached, is_busy, confirmed):
    readings, times = iter(reached), iter(range(100))
    ledger = Groups()
    ledger.pid = 0
    monkeypatch.setattr(scanning, "linux", SimpleNamespace(cpu_time=lambda pid: next(times) * is_busy))
    monkeypatch.setattr(scanning.Scanner, "_read", lambda self, alive: reading(next(readings)))
    loss = scanning.Scanner(ledger, None)._until_sure().losses.get(1)
    assert ((loss and loss.confirmed), list(readings)) == (confirmed, [])
