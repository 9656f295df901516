"""What piles up is growth. What threads merely have in flight is not, however they are scheduled."""

import pytest
from support.watching import assert_clean, faults, linked, only_fault, watch

pytestmark = pytest.mark.slow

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


def test_the_count_is_whole_if_the_thread_with_the_newest_lets_go_first():
    assert_clean(play("requests", "fixed", threads=100, rounds=50, env={"NEWEST_FIRST": "1"}))
    done = play("requests", "faulty", threads=100, rounds=50, env={"NEWEST_FIRST": "1"})
    only_fault(done, kind="growth", resource="OrtValue", count=100 * 50 * INPUTS_OF_A_REQUEST)


@pytest.mark.parametrize(
    ("scenario", "threads", "servers"), [("two-kinds", 100, 50), ("after-another-pool", 32, 32)]
)
def test_only_the_threads_that_make_them_are_counted(scenario, threads, servers):
    assert_clean(play(scenario, "fixed", threads=threads, rounds=20))
    done = play(scenario, "faulty", threads=threads, rounds=20)
    only_fault(done, kind="growth", resource="OrtValue", count=servers * 20 * INPUTS_OF_A_REQUEST)


@pytest.mark.parametrize("threads", [16, 48])
def test_a_pile_that_all_threads_add_to_at_the_same_few_times_is_found(threads):
    assert_clean(play("bursts", "fixed", threads=threads, rounds=1000))
    done = play("bursts", "faulty", threads=threads, rounds=1000)
    only_fault(done, kind="growth", resource="OrtValue", count=threads * 20)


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
    # At its peak the pile has the value in flight too.
    only_fault(play("larger-each-time", "faulty", rounds=200), kind="growth", resource="OrtValue", count=21)


def test_a_buffer_that_two_kinds_of_run_regrow_in_turn_is_growth():
    assert_clean(play("two-ways-to-run", "fixed", rounds=2000))
    only_fault(play("two-ways-to-run", "faulty", rounds=2000), kind="growth", resource="heap")


def test_what_is_lost_is_a_leak_however_few_calls_each_thread_makes():
    assert_clean(play("no-exit-handlers", "fixed", threads=16, rounds=7))
    done = play("no-exit-handlers", "faulty", threads=16, rounds=7)
    only_fault(done, kind="leak", evidence="lost", resource="heap", count=16 * 7)
