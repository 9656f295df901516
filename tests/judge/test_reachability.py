"""What is lost and who keeps what, on small graphs; and how the ledger counts what the scan proves."""

import numpy as np
import pytest

from ortprobe.judge.graph import Graph, Nodes
from ortprobe.judge.reachability import Loss, Reach, analyse
from ortprobe.judge.snapshot import Amount, Group, Module, Series, Site, Snapshot, Traits
from ortprobe.judge.verdict import Observation, judge

PLUGIN = Module("/libops.so", owned=True, operators=True)
ORT = Module("/libonnxruntime.so", owned=True, runtime=True)
SESSION, VALUE = 100, 101


class Groups:
    def __init__(self, owner=PLUGIN, **fields):
        self.owner, self.fields = owner, fields

    def group(self, key):
        resource = {SESSION: "OrtSession", VALUE: "OrtValue"}.get(key, "heap")
        return Group(Site(resource, "malloc", native=((self.owner, 0),)), **self.fields)

    def traits(self, keys):
        return Traits(*[np.zeros(len(keys), bool)] * 6, *[np.zeros(len(keys), np.int64)] * 4)

    def call(self, id_):
        return None


def reach(keys, edges=(), roots=(), handles=None, statics=()):
    def mask(nodes):
        return np.isin(np.arange(len(keys)), list(nodes))

    sources, targets = np.array(edges, np.int64).reshape(-1, 2).T
    in_nodes = np.array([(handles or {}).get(node, 0) for node in range(len(keys))])
    nodes = Nodes(np.array(keys), in_nodes, np.arange(len(keys)))
    held = mask([*roots, *statics])
    return analyse(
        Graph(nodes, sources, targets, np.ones(len(sources), bool), held, held, mask(statics)), Groups()
    )


def test_only_what_no_root_leads_to_is_lost():
    assert reach([1, 1, 2, 3], [(0, 1), (1, 2)], roots=[0]).losses == {3: Loss(1, 1, 0, False)}


def test_what_only_a_lost_block_points_to_is_part_of_it():
    found = reach([1, 2, 1, 2], [(0, 1), (2, 3)])
    assert (list(found.losses), found.owners) == ([1], {2: 1})


def test_a_cycle_is_lost_as_one():
    found = reach([1, 2], [(0, 1), (1, 0)])
    assert (list(found.losses), found.owners) == ([1], {2: 1})


@pytest.mark.parametrize("roots", [[], [200_000]])
def test_a_long_list_is_walked_to_its_end(roots):
    found = reach([1] * 200_001, [(node + 1, node) for node in range(200_000)], roots)
    assert [loss.lost for loss in found.losses.values()] == ([] if roots else [200_001])


def test_a_value_is_not_charged_with_what_it_shares_with_a_session_or_a_static():
    edges = [(0, 2), (0, 3), (0, 4), (1, 5), (5, 3), (6, 4)]
    found = reach([1, 2, 3, 4, 5, 6, 7], edges, roots=[1], handles={0: VALUE, 1: SESSION}, statics=[6])
    assert (found.owners[3], found.owners[4], found.owners.get(5)) == (VALUE, SESSION, None)


@pytest.mark.parametrize(("members", "owner"), [(4, VALUE), (5, None)])
def test_a_handle_keeps_a_group_if_it_keeps_half_of_it(members, owner):
    found = reach([1, *[2] * members], [(0, 1), (0, 2)], roots=range(members + 1), handles={0: VALUE})
    assert found.owners.get(2) == owner


def verdicts(loss=None, *, live=10, shape=None, exited=False, **group):
    snapshot = Snapshot(np.array([1]), np.array([live]), np.array([16 * live]))
    series = {1: Series(*np.ones((3, 2), np.int64))}
    seen = Observation(
        Groups(**group), snapshot, series, Reach({1: loss} if loss else {}), closed=exited, exited=exited
    )
    return [(each.kind, each.evidence, each.amount.number) for each in judge(1, shape, seen)]


@pytest.mark.parametrize(
    ("held", "frees", "counted"), [(0, True, 10), (5, False, 10), (6, False, 4), (1, True, 9)]
)
def test_members_that_stale_pointers_hide_are_counted_and_those_in_use_are_not(held, frees, counted):
    assert verdicts(Loss(10, 2, held, True), frees=frees) == [("leak", "lost", counted)]


@pytest.mark.parametrize(
    ("owner", "repeated", "kind"), [(ORT, False, "retained"), (ORT, True, "leak"), (PLUGIN, False, "leak")]
)
def test_only_a_one_time_loss_inside_the_runtime_is_no_leak(owner, repeated, kind):
    assert verdicts(Loss(10, 10, 0, repeated), owner=owner)[0][0] == kind


@pytest.mark.parametrize(
    ("live", "expected"),
    [(50, [("leak", "rising", 50)]), (49, [("growth", "rising", 51), ("retained", None, 49)])],
)
def test_a_pile_counts_as_given_back_if_over_half_of_it_was(live, expected):
    assert verdicts(live=live, shape="more", exited=True, peak=Amount(100, 1600)) == expected
