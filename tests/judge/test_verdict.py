"""The rules that decide a verdict, as a table; and how a group's evidence becomes a case."""

import numpy as np
import pytest
from support.evidence import ORT, PLUGIN, PROGRAM, SESSION, VALUE, Groups, unnamed_stacks

from ortprobe.judge import verdict
from ortprobe.judge.evidence import Ages, Amount, Call, Items, Series, Snapshot
from ortprobe.judge.reachability import Loss, Reach
from ortprobe.judge.verdict import RULES, Case, Observation, decide, judge
from ortprobe.report.frames import Frame

EXITED = {"due": True, "exited": True}
NOTHING, OPEN = ("retained", None), ("retained", "outstanding")
LOST, NEVER_RELEASED = ("leak", "lost"), ("leak", "outstanding")
GROWTH, RISING_LEAK = ("growth", "rising"), ("leak", "rising")
FINALIZED = ("growth", "finalized")
DEFAULT = {"bindings_own": True, "bindings_default": True}

TABLE = {
    "a handle at a signal": (Case(), OPEN),
    "a handle at exit": (Case(**EXITED), NEVER_RELEASED),
    "a handle at the end of a window": (Case(due=True), NEVER_RELEASED),
    "a lost handle": (Case(lost=True), LOST),
    "lost and rising": (Case(lost=True, shape="stranded", **EXITED), LOST),
    "handles that pile up": (Case(shape="stranded"), GROWTH),
    "the same at exit": (Case(shape="more", **EXITED), RISING_LEAK),
    "a static's handle": (Case(made_by_static=True, **EXITED), OPEN),
    "a static's handle that is lost": (Case(made_by_static=True, lost=True), LOST),
    "a static that is initialised again and again": (
        Case(made_by_static=True, shape="more", due=True),
        RISING_LEAK,
    ),
    "another framework's handle": (Case(another_frameworks=True, **EXITED), OPEN),
    "a framework's cache that grows": (Case(in_frameworks_cache=True, shape="more", **EXITED), NOTHING),
    "device memory that a framework lost": (Case(in_frameworks_cache=True, lost=True), LOST),
    "the session that Node drops at exit": (Case(left_open_by_binding=True, lost=True, **EXITED), OPEN),
    "the same, lost before exit": (Case(left_open_by_binding=True, lost=True), LOST),
    "handles that wait for the collector": (Case(awaits_collector=True, shape="more"), NOTHING),
    "the same, lost": (Case(awaits_collector=True, shape="more", lost=True), LOST),
    "handles that a finalizer released": (Case(finalized=True), FINALIZED),
    "those from their line that are left": (
        Case(finalized=True, lost=True, shape="more", **EXITED),
        FINALIZED,
    ),
    "a binding's singleton": (Case(bindings_own=True, **EXITED), NOTHING),
    "a binding's handle that is lost": (Case(bindings_own=True, lost=True), LOST),
    "a binding's handles that pile up": (Case(bindings_own=True, shape="more", **EXITED), RISING_LEAK),
    "the options that a binding loses with each model": (Case(**DEFAULT, lost=True, **EXITED), NOTHING),
    "the same, again and again": (Case(**DEFAULT, lost=True, shape="stranded"), LOST),
    "objects that may be garbage": (
        Case("python-object", shape="more", may_be_garbage=True),
        "nobody's growth",
    ),
    "a Python object at exit": (Case("python-object", lost=True, **EXITED), NOTHING),
    "Python objects that pile up": (Case("python-object", shape="stranded", **EXITED), GROWTH),
    "Python objects that the program drops": (Case("python-object", shape="more", tidied_up=True), NOTHING),
    "handles that the program releases late": (Case(shape="more", tidied_up=True), GROWTH),
    "heap at exit": (Case("heap", **EXITED), NOTHING),
    "lost heap": (Case("heap", lost=True), LOST),
    "heap that ORT lost once": (Case("heap", lost=True, lost_once_by_runtime=True), NOTHING),
    "heap that rises in a probe": (Case("heap", shape="more", due=True), GROWTH),
    "heap that rises and is never freed": (Case("heap", shape="more", **EXITED), RISING_LEAK),
    "descriptors likewise": (Case("system", shape="stranded", **EXITED), RISING_LEAK),
    "a buffer that is regrown": (Case("heap", shape="larger", **EXITED), GROWTH),
    "an arena's buffers": (Case("arena", shape="more", **EXITED), GROWTH),
    "a caller's own results": (Case("heap", shape="more", clients_own=True, **EXITED), GROWTH),
    "a few of those": (Case("heap", shape="more", clients_own=True, small=True), NOTHING),
    "a few of those that are lost": (Case("heap", lost=True, clients_own=True, small=True), LOST),
    "heap that rose until time ran out": (Case("heap", shape="more", out_of_time=True, **EXITED), NOTHING),
    "handles that did": (Case(shape="more", out_of_time=True, due=True), RISING_LEAK),
    "lost heap that did": (Case("heap", lost=True, out_of_time=True), LOST),
}


def outcome(case):
    rule = decide(case)
    return (rule.kind, rule.evidence) if rule.blames else "nobody's growth"


@pytest.mark.parametrize("name", TABLE)
def test_the_rules(name):
    case, expected = TABLE[name]
    assert outcome(case) == expected


@pytest.mark.parametrize("rule", RULES[:-1], ids=lambda rule: rule.name)
def test_no_rule_can_go_unnoticed(rule, monkeypatch):
    monkeypatch.setattr(verdict, "RULES", [each for each in RULES if each is not rule])
    assert any(outcome(case) != expected for case, expected in TABLE.values())


def verdicts(loss=None, *, key=1, live=10, size=16, shape=None, seen=None, **group):
    snapshot = Snapshot(np.array([key]), np.array([live]), np.array([size * live]))
    observation = Observation(
        Groups(**group),
        unnamed_stacks(),
        snapshot,
        series={key: Series(*np.ones((3, 2), np.int64))},
        reach=Reach({key: loss} if loss else {}),
        **({"mode": "watch", "end": "stopped"} | (seen or {})),
    )
    return list(judge(key, shape, observation))


def brief(*args, **options):
    return [(each.kind, each.evidence, each.amount.number) for each in verdicts(*args, **options)]


@pytest.mark.parametrize(
    ("held", "frees", "counted"), [(0, True, 10), (5, False, 10), (6, False, 4), (1, True, 9)]
)
def test_members_that_stale_pointers_hide_are_counted_and_those_in_use_are_not(held, frees, counted):
    assert brief(Loss(10, 2, held, True), frees=frees) == [("leak", "lost", counted)]


@pytest.mark.parametrize(
    ("owner", "repeated", "kind"), [(ORT, False, "retained"), (ORT, True, "leak"), (PLUGIN, False, "leak")]
)
def test_only_a_one_time_loss_inside_the_runtime_is_no_leak(owner, repeated, kind):
    assert brief(Loss(10, 10, 0, repeated), owner=owner)[0][0] == kind


@pytest.mark.parametrize(
    ("mode", "key", "repeated", "believed"),
    [
        ("window", 1, True, False),
        ("window", VALUE, False, True),
        ("probe", 1, False, False),
        ("probe", 1, True, True),
    ],
)
def test_which_losses_are_believed_in_this_process(mode, key, repeated, believed):
    (found,) = verdicts(Loss(10, 10, 0, repeated), key=key, seen={"mode": mode, "end": "running"})
    assert (found.evidence == "lost") == believed


@pytest.mark.parametrize(("size", "evidence"), [(99_999, None), (100_000, "rising")])
def test_a_callers_own_backlog_counts_from_a_megabyte(size, evidence):
    assert verdicts(size=size, shape="more", owner=PROGRAM)[0].evidence == evidence


@pytest.mark.parametrize(
    ("live", "expected"),
    [(50, [("leak", "rising", 50)]), (49, [("growth", "rising", 51), ("retained", None, 49)])],
)
def test_a_pile_counts_as_given_back_if_over_half_of_it_was(live, expected):
    assert brief(live=live, shape="more", seen={"end": "exited"}, peak=Amount(100, 1600)) == expected


@pytest.mark.parametrize(
    ("at_shutdown", "asked_to_stop", "until"),
    [(51, False, "exit"), (50, False, "teardown"), (0, True, "exit")],
)
def test_handles_were_held_until_exit_if_the_shutdown_released_most(at_shutdown, asked_to_stop, until):
    items = Items(*np.zeros((6, at_shutdown), np.int64), np.ones(at_shutdown, bool))
    seen = {"end": "exited", "ages": {VALUE: Ages(items, np.zeros(2))}, "asked_to_stop": asked_to_stop}
    freed_by = "exit" if at_shutdown else "ReleaseValue"
    (found,) = verdicts(key=VALUE, live=0, shape="more", seen=seen, peak=Amount(100, 0), freed_by=freed_by)
    assert (found.kind, found.held_until) == ("growth", until)


@pytest.mark.parametrize(
    ("language", "frames", "count", "believed"),
    [
        ("c#", (Frame(function="Server.Main"),), 1, True),
        ("c#", (), 14, False),
        ("c#", (), 15, True),
        ("ruby", (), 15, False),
    ],
)
def test_which_releases_by_a_collector_count_as_finalized(language, frames, count, believed):
    call = Call("Run", 1, python=frames, language=language)
    found = brief(key=VALUE, live=0, made_in=call, finalized={VALUE: count}, peak=Amount(10, 0))
    assert found == [("growth", "finalized", count)] * believed


@pytest.mark.parametrize(
    ("live", "at_shutdown", "collected_last", "expected"),
    [
        (0, 0, True, ("retained", None, True)),
        (0, 100, True, ("growth", "rising", True)),
        (100, 0, False, ("growth", "rising", False)),
    ],
    ids=["garbage", "kept to the end", "killed before the last collection"],
)
def test_rubys_sessions_are_blamed_only_if_they_outlast_the_last_collection(
    live, at_shutdown, collected_last, expected
):
    items = Items(*np.zeros((6, at_shutdown), np.int64), np.ones(at_shutdown, bool))
    seen = {"ages": {SESSION: Ages(items, np.zeros(2))}, "collected_last": collected_last}
    call = Call("CreateSession", 1, language="ruby")
    (found,) = verdicts(key=SESSION, live=live, shape="more", seen=seen, made_in=call, peak=Amount(100, 0))
    assert (found.kind, found.evidence, found.blames) == expected
