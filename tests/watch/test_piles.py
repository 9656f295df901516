"""What piles up is growth. What threads merely have in hand is not, however they are scheduled."""

import pytest
from support.watching import assert_clean, faults, linked, only_fault, watch

INPUTS_OF_A_REQUEST = 3


def play(scenario, twin, *, threads=1, rounds, env=None):
    return watch(linked("piles.c"), scenario, twin, threads, rounds, env=env)


@pytest.mark.parametrize(("threads", "rounds"), [(16, 1), (8, 50), (16, 1000), (60, 100), (100, 100)])
def test_a_request_in_progress_on_each_thread_is_no_pile(threads, rounds):
    assert_clean(play("requests", "fixed", threads=threads, rounds=rounds))


@pytest.mark.parametrize(("threads", "rounds"), [(16, 3), (8, 50), (16, 1000), (60, 100)])
def test_the_piles_of_all_threads_are_one_finding(threads, rounds):
    done = play("requests", "faulty", threads=threads, rounds=rounds)
    only_fault(done, kind="growth", resource="OrtValue", count=threads * rounds * INPUTS_OF_A_REQUEST)


@pytest.mark.parametrize("rounds", [1, 10])
def test_a_session_for_each_thread_is_no_pile(rounds):
    assert_clean(play("sessions", "fixed", threads=12, rounds=rounds))


def test_sessions_that_each_thread_keeps_making_are_one():
    only_fault(
        play("sessions", "faulty", threads=12, rounds=10), kind="growth", resource="OrtSession", count=120
    )


def test_the_same_holds_for_a_server_that_is_killed_at_work():
    killed = {"threads": 12, "rounds": 10, "env": {"KILLED_AT_WORK": "1"}}
    done = play("sessions", "fixed", **killed)
    assert (faults(done), done.report["verdict"]) == ([], "inconclusive")
    only_fault(play("sessions", "faulty", **killed), kind="growth", resource="OrtSession", count=120)


@pytest.mark.parametrize("rounds", [2000, 40_000])
def test_a_pile_does_not_count_what_was_made_after_it_went(rounds):
    done = play("loop-goes-on", "faulty", rounds=rounds)
    only_fault(done, kind="growth", resource="OrtValue", count=rounds // 100)
    assert_clean(play("loop-goes-on", "fixed", rounds=rounds))


@pytest.mark.parametrize("rounds", [2000, 20_000])
def test_two_piles_of_one_call_that_go_newest_first_are_both_counted_whole(rounds):
    found = faults(play("two-from-the-top", "faulty", rounds=rounds))
    counts = {(each["kind"], each["resource"]): each["count"] for each in found}
    assert counts == {("growth", "OrtValue"): rounds, ("growth", "OrtMemoryInfo"): rounds}
    assert_clean(play("two-from-the-top", "fixed", rounds=rounds))


def test_ever_larger_values_that_are_released_in_turn_are_no_growing_buffer():
    assert_clean(play("larger-each-time", "fixed", rounds=200))
    only_fault(play("larger-each-time", "faulty", rounds=200), kind="growth", resource="OrtValue", count=20)
