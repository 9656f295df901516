"""ortprobe's verdict on a slice of the benchmark's seeded servers, and the scoring that judges it."""

import json
import sys
from collections import Counter

import pytest
from support import build

from ortprobe.api.search import find_library

sys.path.append(str(build.ROOT))
from scripts.benchmark.servers import judge, scenario, section, traffic, truth
from scripts.benchmark.servers.behaviour import Step
from scripts.benchmark.servers.scenario import Part, draw
from scripts.benchmark.servers.traffic import Round

# ortprobe must be right about these. A stale pointer can hide one or two lost items, so such faults are here
# only where the program cleans up and pairing shows them too.
QUICK = (0, 1, 3, 4)
SLICE = (*QUICK, 6, 7, 8, 10, 32, 34, 52, 53, 54, 57, 350, 1059, 11, 12, 17, 25, 37, 38, 41, 64, 66, 69)
REQUESTS = 2000


@pytest.fixture(
    scope="module", params=[n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in SLICE]
)
def watched(request, tmp_path_factory):
    return section.run_seed(request.param, find_library(None).absolute(), tmp_path_factory.mktemp("server"))


def test_the_fault_is_accused_and_nothing_else(watched):
    assert_the_server_played_its_steps(watched.scenario, watched.folder)
    assert not watched.undecidable
    assert not watched.ortprobe.mistakes, str(watched)


def assert_the_server_played_its_steps(server, folder):
    """Pairing is exact, so the handles that the steps make and leave can be counted."""
    (result,) = json.loads((folder / "report.json").read_text())["results"]
    for resource, name in (("options", "OrtRunOptions"), ("status", "OrtStatus")):
        parts = [part for part in server.parts if part.resource == resource]
        counts = result["counts"].get(name, {"created": 0, "outstanding": 0})
        assert counts["created"] == sum(made(server, part) for part in parts), name
        # Python may or may not destroy the session, and its kernel's items, as it shuts down.
        if (server.program, server.ending) != ("package", "return"):
            assert counts["outstanding"] == sum(left(server, part) for part in parts), name


def made(server, part):
    each_thread = part.steps[0].slot if part.function == "thread_cache" else 0
    return each_thread * server.threads + sum(step.verb not in ("free", "fill", "run") for step in part.steps)


def left(server, part):
    if server.ending in ("clean-up", "exit-handler", "return"):
        if part is not server.fault:
            return 0
        if server.ending != "return" or part.side == "kernel":
            return truth.dropped(server)
    last = server.rounds[-1]
    threads = int(last.first == 0) if server.workers == "ended" else last.threads
    return truth.live_counts(part, server.requests)[-1] * (threads if part.function == "thread_cache" else 1)


def test_the_slice_has_every_program_ending_part_and_way_to_lose_something():
    servers = [draw(seed) for seed in SLICE]
    assert {server.program for server in servers} == set(scenario.PROGRAMS)
    assert {server.fault_kind for server in servers} >= {None, "pile", *scenario.DROPPING}
    assert {server.ending for server in servers} == set(scenario.ENDINGS)
    assert {server.traffic for server in servers} == set(traffic.SHAPES)
    assert {part.function for server in servers for part in server.parts} == set(scenario.FUNCTIONS)
    assert {server.fault.resource for server in servers if server.fault} > {"heap", "fd", "mapping"}


def test_a_seed_always_gives_the_same_server():
    assert draw(5) == draw(5) != draw(5 + 1610)


def servers_with(kind):
    return [draw(seed) for seed in range(3 * len(scenario.FAULTS)) if scenario.fault_kind(seed) == kind]


@pytest.mark.parametrize(
    ("kind", "is_as_named"),
    [
        ("late-pile", lambda server, counts: 0.74 < counts.count(0) / len(counts) <= 0.96),
        (
            "thin-pile",
            lambda server, counts: 16 <= server.threads <= 65 and 3 <= counts[-1] / server.threads < 8,
        ),
        ("reloads", lambda server, counts: server.fault.resource == "session" and counts[-1] >= 7),
        ("swinging-pile", lambda server, counts: counts != sorted(counts) and min(counts[-200:]) > 50),
        ("backlog", lambda server, counts: 0.09 < counts[-1] / made(server, server.fault) <= 0.5),
        ("one-per-thread", lambda server, counts: counts[-1] == server.threads),
    ],
)
def test_piles_are_as_named_and_drop_nothing(kind, is_as_named):
    servers = servers_with(kind)
    assert servers
    for server in servers:
        assert is_as_named(server, truth.live_counts(server.fault, server.requests)), str(server)
        assert not truth.dropped(server)


def test_caches_fill_when_their_names_say():
    spans = {"early_cache": (0, 0.15), "midway_cache": (0.25, 0.55), "late_cache": (0.5, 1)}
    seen = Counter()
    for server in map(draw, range(25)):
        for part in server.innocent:
            if part.function in spans:
                counts = truth.live_counts(part, server.requests)
                earliest, latest = spans[part.function]
                assert earliest <= counts.index(counts[-1]) / server.requests <= latest, (server.seed, part)
                seen[part.function] += 1
    assert seen.keys() == spans.keys()


def server_with(*innocent, fault=None, program="c-O0", ending="SIGTERM"):
    rounds = (Round(0, 1, REQUESTS),)
    return scenario.Scenario(0, program, "-O0", "few", rounds, "ended", ending, innocent, fault=fault)


def fault(resource, requests, verb="drop", side="caller"):
    return Part("faulty", side, resource, tuple(Step(request, verb) for request in requests))


def pile(resource="tensor", side="caller"):
    return fault(resource, range(REQUESTS), "push", side)


def filled(requests, resource="tensor", function="late_cache", earlier=()):
    steps = (Step(request, "put", slot) for slot, request in enumerate(requests))
    return Part(function, "caller", resource, (*earlier, *steps))


@pytest.mark.parametrize(
    ("server", "decidable"),
    [
        (server_with(filled(range(1500))), True),
        (server_with(filled(range(1501))), False),
        (server_with(filled(range(1501), "heap")), True),
        (server_with(filled(range(1501)), ending="clean-up"), True),
        (server_with(filled(range(1501)), fault=pile()), True),
        (server_with(filled(range(1501)), fault=pile("heap")), False),
        (server_with(filled([1900])), True),
        (server_with(filled(range(1990, 2000))), True),
        (server_with(filled(range(1989, 2000))), False),
        (server_with(filled(range(1989, 2000), earlier=[Step(1, "put"), Step(2, "free")])), True),
        (server_with(filled([0, 900, 1900], "session", "several_models")), True),
        (server_with(fault=fault("tensor", [7])), True),
        (server_with(fault=fault("fd", [7])), False),
        (server_with(fault=fault("fd", range(100, 200))), False),
        (server_with(fault=fault("fd", range(0, REQUESTS, 50))), True),
    ],
)
def test_which_runs_are_decidable(server, decidable):
    assert (truth.undecidable(server) is None) == decidable


@pytest.mark.parametrize(
    ("server", "fails"),
    [
        (server_with(), False),
        (server_with(fault=fault("heap", [7]), ending="clean-up"), True),
        (server_with(fault=fault("fd", range(REQUESTS))), False),
        (server_with(fault=pile("heap")), False),
        (server_with(fault=pile()), True),
        (server_with(fault=pile(), ending="clean-up"), False),
        (server_with(fault=pile(), ending="exit-handler"), True),
        (server_with(fault=pile(), ending="return"), True),
        (server_with(fault=pile(side="kernel"), ending="return"), False),
        (server_with(fault=pile(side="kernel"), ending="return", program="package"), True),
    ],
)
def test_which_faults_must_fail(server, fails):
    assert truth.must_fail(server) == fails


def finding(function, evidence="lost", file=None, **fields):
    stack = [{"function": "make"}, {"function": function, "file": file}]
    return {
        "kind": {"rising": "growth", "outstanding": "retained"}.get(evidence, "leak"),
        "resource": "OrtValue",
        "count": 2,
        "evidence": evidence,
        "fails": evidence != "outstanding",
        "stack": stack,
        **fields,
    }


def judged(server, *findings, status=None):
    status = int(any(each["fails"] for each in findings)) if status is None else status
    return judge.ortprobe(server, status, {"results": [{"findings": findings}]})


def score(server, *findings, status=None):
    found = judged(server, *findings, status=status)
    return found.missed, len(found.false_alarms), len(found.falsely_lost)


def test_scoring_a_dropped_handle():
    server = server_with(fault=fault("tensor", [1, 2]))
    assert score(server, finding("faulty"), finding("singleton", "outstanding")) == (False, 0, 0)
    assert score(server, finding("faulty", "outstanding")) == (True, 0, 0)
    assert score(server, finding("faulty"), finding("late_cache", "rising")) == (False, 1, 0)
    assert score(server, finding("late_cache")) == (True, 1, 1)
    assert score(server, finding("main")) == (True, 1, 1)
    assert score(server, finding("faulty", count=3)) == (False, 0, 1)
    assert score(server, finding("faulty"), finding("main", None, kind="crash")) == (False, 1, 0)


def test_a_pile_of_handles_must_fail_and_is_not_lost():
    server = server_with(fault=pile())
    assert score(server, finding("faulty", "rising")) == (False, 0, 0)
    assert score(server, finding("faulty", "rising", fails=False)) == (True, 0, 0)
    assert score(server, finding("faulty", "rising"), status=0) == (True, 1, 0)
    assert score(server, finding("faulty", "lost")) == (False, 0, 1)


def test_a_pile_of_heap_need_only_be_reported():
    server = server_with(fault=pile("heap", "kernel"))
    assert score(server, finding("faulty", "rising", fails=False)) == (False, 0, 0)
    assert score(server) == (True, 0, 0)


def test_a_healthy_run_must_pass():
    assert score(server_with(), finding("singleton", "outstanding")) == (False, 0, 0)
    assert score(server_with(), finding("singleton", "outstanding", fails=True)) == (False, 1, 0)
    assert score(server_with(), status=3) == (False, 1, 0)
    assert score(server_with(ending="SIGKILL"), status=3) == (False, 0, 0)


def test_innocent_growth_that_does_not_fail_is_noted():
    noted = judged(server_with(filled(range(100))), finding("late_cache", "rising", fails=False))
    assert noted.right and len(noted.false_growth) == 1


def test_a_filling_cache_may_fail_only_where_a_pile_would():
    rising = finding("late_cache", "rising")
    assert score(server_with(filled(range(REQUESTS))), rising) == (False, 0, 0)
    assert score(server_with(filled(range(REQUESTS), "heap")), rising) == (False, 1, 0)


def test_a_report_without_evidence_accuses_by_kind():
    old = finding("faulty", "rising", fails=False)
    del old["evidence"]
    assert score(server_with(fault=pile("heap")), old) == (False, 0, 0)
    assert score(server_with(fault=pile("heap")), {**old, "kind": "retained"}) == (True, 0, 0)


def test_the_resource_stands_for_the_function_only_without_pythons_frames():
    server = server_with(fault=fault("tensor", [1, 2]), program="ctypes-integers")
    assert score(server, finding("ffi_call")) == (False, 0, 0)
    assert score(server, finding("ffi_call", resource="OrtSession")) == (True, 1, 1)
    assert score(server, finding("serve", file="server.py")) == (True, 1, 1)
    assert score(server, finding("Player.faulty", file="server.py")) == (False, 0, 0)
