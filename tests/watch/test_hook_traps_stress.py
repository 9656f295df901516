"""Counts stay exact, and nothing hangs, while threads, forks and the loader race against the tracer."""

import platform
import re

import pytest
from support import build
from support.watching import assert_clean, faults, linked, only_fault, watch

pytestmark = pytest.mark.slow


def stress(scenario, twin, *arguments):
    return watch(linked("stress.c"), scenario, twin, *arguments)


@pytest.mark.parametrize(
    ("scenario", "created", "lost"), [("many-threads", 32_000, 320), ("short-lived-threads", 2000, 2000)]
)
def test_threads(scenario, created, lost):
    assert_clean(stress(scenario, "fixed"))
    done = stress(scenario, "faulty")
    only_fault(done, kind="leak", resource="OrtRunOptions", count=lost)
    assert done.results[0]["counts"]["OrtRunOptions"]["created"] == created


def test_fork_while_other_threads_allocate():
    assert_clean(stress("fork-while-busy", "fixed"))
    done = stress("fork-while-busy", "faulty")
    found = [[(each["kind"], each["resource"], each["count"]) for each in faults(r)] for r in done.results]
    assert (found, done.stdout) == ([[]] + [[("leak", "OrtRunOptions", 1)]] * 60, "done\n")


def test_dlopen_races():
    libraries = [build.compile_library("watch/bystander.c", name=f"libbystander{n}.so") for n in range(3)]
    assert_clean(stress("dlopen-race", "fixed", *libraries))
    only_fault(stress("dlopen-race", "faulty", *libraries), kind="leak", resource="OrtRunOptions", count=1)


def test_children_killed_in_the_middle_of_an_update_are_read_and_not_accused():
    done = stress("killed-mid-update", "faulty")
    parent, *children = done.results
    assert parent["pid"] == int(done.stdout.split()[0])
    assert [(finding["resource"], finding["count"]) for finding in faults(parent)] == [("OrtRunOptions", 1)]
    # A child that lived long enough has piled its values up, but it has lost and misused none.
    assert {(f["kind"], f["resource"]) for child in children for f in faults(child)} <= {
        ("growth", "OrtValue")
    }
    # Only from Linux 6.15 can ortprobe learn that another process's child died of SIGKILL.
    told = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (6, 15)
    assert [child["error"] is not None for child in children] == [told] * 12
