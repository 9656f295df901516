"""ortprobe's verdict on a slice of the benchmark's seeded servers, and the scoring that judges it."""

import json
import sys
from collections import Counter
from dataclasses import replace

import pytest
from support import build

from ortprobe.api.search import find_library

sys.path.append(str(build.ROOT))
from scripts.benchmark.servers import judge, scenario, section, truth
from scripts.benchmark.servers.behaviour import Step
from scripts.benchmark.servers.scenario import Part, draw

SLICE = range(17)
REQUESTS = 2000


@pytest.fixture(
    scope="module", params=[*SLICE[:4], *(pytest.param(n, marks=pytest.mark.slow) for n in SLICE[4:])]
)
def watched(request, tmp_path_factory):
    """One seed's run, and its report."""
    folder = tmp_path_factory.mktemp("server")
    run = section.run_seed(request.param, find_library(None).absolute(), folder)
    (report,) = folder.glob("*/report.json")
    return run, json.loads(report.read_text())


def test_the_fault_is_accused_and_nothing_else(watched):
    run, report = watched
    assert_the_server_played_its_steps(run.scenario, report)
    assert not run.wrong, "\n".join([str(run.scenario), *run.ortprobe.mistakes])


def assert_the_server_played_its_steps(server, report):
    """Pairing is exact, so the handles that only the steps make can be counted."""
    (result,) = report["results"]
    for resource, name in (("options", "OrtRunOptions"), ("status", "OrtStatus")):
        steps = [step for part in server.parts if part.resource == resource for step in part.steps]
        made = sum(step.verb != "free" for step in steps)
        assert result["counts"].get(name, {"created": 0})["created"] == made, name


def test_the_slice_has_every_program_fault_ending_and_kind_of_resource():
    servers = [server for server in map(draw, SLICE) if not truth.undecidable(server)]
    assert {server.program for server in servers} == set(scenario.PROGRAMS)
    assert {server.fault_kind for server in servers} == set(scenario.FAULTS)
    assert {server.ending for server in servers} == set(scenario.ENDINGS)
    assert {part.function for server in servers for part in server.parts} == set(scenario.FUNCTIONS)
    assert {server.fault.resource for server in servers if server.fault} > {"heap", "fd", "mapping"}


def test_a_seed_always_gives_the_same_server():
    assert draw(5) == draw(5) != draw(5 + 495)


def test_caches_fill_when_their_names_say():
    spans = {"early_cache": (0, 0.15), "midway_cache": (0.25, 0.55), "late_cache": (0.5, 1)}
    seen = Counter()
    for server in map(draw, range(40)):
        for part in server.innocent:
            if part.function in spans:
                counts = truth.live_counts(part, server.requests)
                earliest, latest = spans[part.function]
                assert earliest <= counts.index(counts[-1]) / server.requests <= latest, (server.seed, part)
                seen[part.function] += 1
    assert seen.keys() == spans.keys()


def server_with(*innocent, fault=None, program="c-O0"):
    return replace(draw(0), program=program, requests=REQUESTS, innocent=innocent, fault=fault)


def fault(resource, requests, verb="drop"):
    return Part("faulty", "caller", resource, tuple(Step(request, verb) for request in requests))


def filled(requests):
    steps = (Step(request, "put", slot) for slot, request in enumerate(requests))
    return Part("late_cache", "caller", "tensor", tuple(steps))


@pytest.mark.parametrize(
    ("server", "decidable"),
    [
        (server_with(filled(range(1500))), True),
        (server_with(filled(range(1501))), False),
        (server_with(filled([1999])), True),
        (server_with(fault=fault("tensor", [7])), True),
        (server_with(fault=fault("fd", [7])), False),
        (server_with(fault=fault("fd", range(100, 200))), False),
        (server_with(fault=fault("fd", range(0, REQUESTS, 50))), True),
    ],
)
def test_which_runs_are_decidable(server, decidable):
    assert (truth.undecidable(server) is None) == decidable


def finding(function, evidence="lost", file=None, **fields):
    stack = [{"function": "make"}, {"function": function, "file": file}]
    return {
        "kind": "leak",
        "resource": "OrtValue",
        "count": 2,
        "evidence": evidence,
        "stack": stack,
        **fields,
    }


def score(server, *findings):
    found = judge.ortprobe(server, {"results": [{"findings": findings}]})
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


def test_what_is_kept_in_a_list_is_not_lost():
    server = server_with(fault=fault("tensor", range(REQUESTS), "push"))
    assert score(server, finding("faulty", "rising")) == (False, 0, 0)
    assert score(server, finding("faulty", "lost")) == (False, 0, 1)


def test_a_report_without_evidence_accuses_by_kind():
    old = finding("singleton")
    del old["evidence"]
    assert score(server_with(), old) == (False, 1, 0)
    assert score(server_with(), {**old, "kind": "retained"}) == (False, 0, 0)


def test_the_resource_stands_for_the_function_only_without_pythons_frames():
    server = server_with(fault=fault("tensor", [1, 2]), program="ctypes-integers")
    assert score(server, finding("ffi_call")) == (False, 0, 0)
    assert score(server, finding("ffi_call", resource="OrtSession")) == (True, 1, 1)
    assert score(server, finding("serve", file="server.py")) == (True, 1, 1)
    assert score(server, finding("Player.faulty", file="server.py")) == (False, 0, 0)
