"""What is lost is a leak at every ending, what rises is growth, and what is merely held is neither."""

import os
import sys

import pytest
from support.watching import (
    FIXTURES,
    assert_clean,
    explanation,
    faults,
    installed_runtime,
    linked,
    marked,
    only_fault,
    place,
    watch,
)

ENDINGS = ["clean-up", "return", "_exit", "term", "kill"]
BY_EVIDENCE = ["--fail-on", "lost,rising"]


def play(scenario, twin="faulty", ending="clean-up", options=()):
    return watch(linked("evidence.c"), scenario, twin, ending, options=options)


def accused(done):
    return [finding for finding in done.findings if finding["evidence"] in ("lost", "rising")]


def functions(finding):
    return [frame["function"] for frame in finding["stack"]]


@pytest.mark.parametrize(("scenario", "count"), [("stops", 700), ("late", 200)])
def test_heap_that_is_lost_for_a_while(scenario, count):
    done = play(scenario)
    finding = only_fault(done, kind="leak", evidence="lost", count=count, bytes=count * 100_000)
    assert place(finding["stack"]) == marked("evidence.c", "lose")
    assert done.results[0]["memory"]["cause"] == "leak"


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_rare_leak_is_the_same_at_every_ending(ending):
    done = play("rare", ending=ending, options=BY_EVIDENCE)
    (finding,) = done.failing
    assert [finding[name] for name in ("kind", "evidence", "resource", "count")] == [
        "leak",
        "lost",
        "OrtValue",
        4,
    ]
    assert "drop_rarely" in functions(finding) and 4 * 1024 < finding["bytes"] < 4 * 1500
    fixed = play("rare", "fixed", ending, options=BY_EVIDENCE)
    assert (accused(fixed), fixed.returncode) == ([], 3 if ending == "kill" else 0)


@pytest.mark.parametrize("ending", ["clean-up", "return", "kill"])
def test_kept_outputs_have_their_arena_buffers_at_every_ending(ending):
    (finding,) = accused(play("hoard", ending=ending))
    assert (finding["evidence"], finding["resource"], finding["count"]) == ("rising", "OrtValue", 1000)
    assert finding["kind"] == ("leak" if ending == "return" else "growth")
    assert 16_384_000 < finding["bytes"] < 16_700_000


def test_a_cache_without_a_bound_is_rising():
    only_fault(play("cache"), kind="growth", evidence="rising", resource="OrtValue", count=1000)


@pytest.mark.parametrize(
    "scenario", ["stops", "late", "cache", "hoard", "descriptors", "c11-threads", "profiled", "undisturbed"]
)
def test_fixed_twin_is_clean(scenario):
    assert_clean(play(scenario, "fixed"))


def test_singletons_are_outstanding_and_pass_on_their_evidence():
    done = play("cache", "fixed", "return")
    assert {(each["kind"], each["evidence"]) for each in done.failing} == {("leak", "outstanding")}
    assert play("cache", "fixed", "return", options=BY_EVIDENCE).returncode == 0


@pytest.mark.slow
def test_what_is_outstanding_after_sigterm_is_listed_by_stack_and_clean():
    done = play("cache", "fixed", "term")
    assert_clean(done)
    held = {each["resource"]: each for each in done.findings if each["evidence"] == "outstanding"}
    assert (held["OrtValue"]["count"], held["OrtSession"]["count"]) == (16, 1)
    assert "fill_cache" in functions(held["OrtValue"])


@pytest.mark.slow
def test_both_leaks_are_found_after_the_descriptors_run_out():
    found = {
        (each["kind"], each["resource"], each["evidence"]): each["count"]
        for each in faults(play("descriptors"))
    }
    assert found.pop(("leak", "fd", "rising")) > 200
    assert found == {("leak", "heap", "lost"): 1000}


@pytest.mark.slow
def test_c11_threads_that_are_never_joined():
    only_fault(play("c11-threads"), kind="leak", resource="thread", count=50, release_with="thrd_join")


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root has privileges to drop")
def test_a_program_that_drops_its_privileges():
    assert_clean(play("unprivileged", "fixed"))
    only_fault(play("unprivileged"), kind="leak", resource="OrtValue", count=4)


@pytest.mark.slow
def test_growth_after_profiling_has_ended_is_not_to_be_mended_by_ending_it():
    finding = only_fault(play("profiled"), kind="growth", evidence="rising", during="Run")
    assert finding["owner"].startswith("libonnxruntime") and "SessionEndProfiling" not in finding["hint"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["_exit", "term", "kill"])
def test_a_handle_in_a_register_is_not_lost(ending):
    done = play("in-register", "fixed", ending)
    assert [each["evidence"] for each in done.findings if each["resource"] == "OrtValue"] == ["outstanding"]


@pytest.mark.slow
def test_a_crash_is_not_charged_to_another_threads_call():
    only_fault(play("crash-beside-a-call"), kind="crash", during=None)
    assert_clean(play("crash-beside-a-call", "fixed", "term"))


@pytest.mark.slow
def test_without_the_scan_an_abrupt_ending_is_inconclusive_and_says_why():
    done = play("unscannable", ending="term")
    assert (done.returncode, accused(done)) == (3, [])
    assert "not scanned" in explanation(done.results[0]) and "adopts orphans" in explanation(done.results[0])
    # At exit it waits for its scan, and needs no keeper.
    only_fault(play("unscannable"), kind="leak", evidence="lost", count=4)


@pytest.mark.slow
def test_handles_that_python_holds_as_integers_are_not_lost():
    command = [sys.executable, FIXTURES / "integers.py", installed_runtime()]
    assert_clean(watch(*command, "fixed", "term"))
    finding = only_fault(watch(*command, "faulty", "term"), kind="leak", evidence="lost", count=10)
    assert place(finding["stack"]) == marked("integers.py", "dropped")


@pytest.mark.slow
def test_handles_that_python_drops_as_it_shuts_down_are_not_lost():
    """This allocator wipes what it frees, so no stale copy of an integer is left to find."""
    command = [sys.executable, FIXTURES / "integers.py", installed_runtime()]
    how = {"options": BY_EVIDENCE, "env": {"PYTHONMALLOC": "malloc_debug"}}
    done = watch(*command, "fixed", "return", **how)
    assert done.returncode == 0
    only_fault(done, kind="leak", evidence="outstanding", count=50)
    (finding,) = accused(watch(*command, "faulty", "return", **how))
    assert (finding["evidence"], finding["count"]) == ("lost", 10)
    assert place(finding["stack"]) == marked("integers.py", "dropped")


@pytest.mark.downloads
def test_a_program_under_a_debugger():
    done = watch("gdb", "-batch", "-nx", "-ex", "run", "--args", linked("evidence.c"), "rare", "faulty")
    assert "exited normally" in done.stdout
    only_fault(done, kind="leak", evidence="lost", count=4)
