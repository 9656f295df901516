"""What is lost and who keeps what, on small graphs."""

import numpy as np
import pytest
from support.evidence import SESSION, VALUE, Groups

from ortprobe.judge.reachability import Graph, Loss, Nodes, analyse


def reach(keys, edges=(), roots=(), handles=None, statics=()):
    def mask(nodes):
        return np.isin(np.arange(len(keys)), list(nodes))

    sources, targets = np.array(edges, np.int64).reshape(-1, 2).T
    in_nodes = np.array([(handles or {}).get(node, 0) for node in range(len(keys))])
    nodes = Nodes(np.array(keys), in_nodes, np.arange(len(keys)), np.arange(len(keys)))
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
