"""Each cause is one finding: none hides behind another, none is split, and none is made up."""

import sys

import pytest
from support import build
from support.watching import FIXTURES, assert_clean, faults, linked, marked, only_fault, place, watch

pytestmark = pytest.mark.slow

TIMES = 200
KERNEL_BYTES = 5000


def play(scenario, twin="faulty"):
    return watch(linked("causes.c"), scenario, twin, options=["--fail-on", "growth"])


def exactly(done, *expected):
    """The run's findings, which must be one for each (kind, resource) of `expected`, in that order."""
    found = {(finding["kind"], finding["resource"]): finding for finding in faults(done)}
    assert (set(found), len(faults(done))) == (set(expected), len(expected)), done.output
    return [found[each] for each in expected]


def assert_is_the_kernels(finding):
    assert (finding["count"], finding["bytes"]) == (TIMES, TIMES * KERNEL_BYTES)
    assert place(finding["stack"]) == marked("causes.c", "kernel")


def test_a_kernels_own_leak_is_a_second_finding_beside_leaked_outputs():
    outputs, heap = exactly(play("kernel-and-outputs"), ("leak", "OrtValue"), ("leak", "heap"))
    assert outputs["count"] == TIMES
    assert_is_the_kernels(heap)


def test_a_kernels_own_leak_is_a_second_finding_beside_a_leaked_session():
    session, heap = exactly(play("kernel-and-session"), ("leak", "OrtSession"), ("leak", "heap"))
    assert session["count"] == 1
    assert_is_the_kernels(heap)


def test_a_clean_up_that_misses_one_handle_leaks_that_one_alone():
    leak, pile = exactly(play("off-by-one"), ("leak", "OrtRunOptions"), ("growth", "OrtRunOptions"))
    assert (leak["count"], pile["count"]) == (1, TIMES - 1)
    assert leak["bytes"] == pile["bytes"] / pile["count"] > 0
    only_fault(play("off-by-one", "fixed"), kind="growth", resource="OrtRunOptions", count=TIMES)


@pytest.mark.parametrize(("scenario", "resource"), [("binding", "OrtIoBinding"), ("sequence", "OrtValue")])
def test_a_leaked_container_is_one_finding_with_the_values_in_it(scenario, resource):
    finding = only_fault(play(scenario), kind="leak", resource=resource, count=TIMES)
    assert place(finding["stack"]) == marked("causes.c", scenario)


@pytest.mark.parametrize(
    "scenario",
    [
        "kernel-and-outputs",
        "kernel-and-session",
        "binding",
        "sequence",
        "unrolled",
        "used-sessions",
        "dangling-view",
        "released-view",
        "two-stacks",
        "profiled-sessions",
        "wrong-releases",
        "freed-handles",
        "abort-in-free",
    ],
)
def test_fixed_twin_is_clean(scenario):
    assert_clean(play(scenario, "fixed"))


@pytest.mark.parametrize(
    "scenario", ["session-pool", "pool-allocator", "map-from-sequence", "unfinalised-session"]
)
def test_correct_programs_are_never_accused(scenario):
    done = play(scenario, "fixed")
    assert_clean(done)
    assert done.stdout == "done\n"


@pytest.mark.parametrize("sessions", [1, 3, 6])
def test_python_sessions_that_a_daemon_thread_keeps_alive_are_no_leak(sessions):
    assert_clean(watch(sys.executable, FIXTURES / "daemon_app.py", "plain", sessions))


def test_what_grows_in_such_a_session_is_held_until_exit():
    done = watch(sys.executable, FIXTURES / "daemon_app.py", "profiled", 1)
    only_fault(done, kind="growth", held_until="exit", fails=False)
    assert done.returncode == 0


def test_many_such_sessions_are_no_reason_to_withhold_a_verdict():
    done = watch(sys.executable, FIXTURES / "daemon_app.py", "plain", 10)
    assert (done.returncode, done.report["verdict"]) == (0, "clean"), done.output


def beside_a_daemon(ending, *, sessions=1, runs=1, **env):
    plugin = build.compile_library("watch/plugin.c")
    return watch(sys.executable, FIXTURES / "daemon_plugin_app.py", plugin, ending, sessions, runs, env=env)


@pytest.mark.parametrize("when", ["at once", "lazily"])
def test_handles_that_such_a_session_holds_are_a_leak_only_once_it_is_deleted(when):
    fixed = {"PLUGIN_KERNEL_HOLDS": when}
    faulty = fixed | {"PLUGIN_FAULTY": 1}
    for twin in (fixed, faulty):
        assert_clean(beside_a_daemon("keep", **twin))
    assert_clean(beside_a_daemon("delete", **fixed))
    only_fault(beside_a_daemon("delete", **faulty), kind="leak", resource="OrtMemoryInfo", count=1)


@pytest.mark.parametrize(
    ("resource", "work"),
    [
        ("OrtMemoryInfo", {"sessions": 20, "PLUGIN_KERNEL_HOLDS": "at once"}),
        ("OrtMemoryInfo", {"runs": 20, "PLUGIN_ACT": "handle"}),
        ("heap", {"runs": 20, "PLUGIN_ACT": "heap"}),
    ],
)
def test_such_a_session_does_not_hide_what_is_lost(resource, work):
    lost = only_fault(
        beside_a_daemon("keep", PLUGIN_FAULTY=1, **work), kind="leak", evidence="lost", resource=resource
    )
    # The surviving kernel still holds its own.
    assert lost["count"] in (19, 20)
    assert_clean(beside_a_daemon("keep", **work))
    only_fault(beside_a_daemon("delete", PLUGIN_FAULTY=1, **work), kind="leak", resource=resource, count=20)
    assert_clean(beside_a_daemon("delete", **work))


def test_outputs_kept_across_reloads_are_one_finding_with_the_arenas_that_they_pin():
    only_fault(play("reloads"), kind="growth", resource="OrtValue", count=20 * TIMES)
    assert_clean(play("reloads", "fixed"))


def test_a_short_lived_sessions_caches_are_growth_only_if_its_successors_grow_too():
    assert "DisableMemPattern" in only_fault(play("first-session"), kind="growth", resource="heap")["hint"]
    assert_clean(play("first-session", "fixed"))


def test_an_arena_grows_only_if_it_keeps_pace_with_the_calls():
    arena, names = exactly(play("arena"), ("growth", "arena"), ("growth", "heap"))
    assert (arena["during"], names["during"]) == ("Run", "BindOutput")
    assert_clean(play("arena", "fixed"))


def test_a_call_that_the_compiler_copied_has_the_rate_of_its_line():
    finding = only_fault(play("unrolled"), kind="leak", resource="OrtRunOptions", count=4 * TIMES)
    assert finding["per_iteration"] == {"count": 1, "bytes": finding["bytes"] / finding["count"]}


def test_a_leaked_sessions_rate_has_what_its_runs_added():
    finding = only_fault(play("used-sessions"), kind="leak", resource="OrtSession", count=10)
    assert finding["per_iteration"]["bytes"] == pytest.approx(finding["bytes"] / 10)
    assert finding["bytes"] > 10 * 2**20


@pytest.mark.parametrize(
    ("scenario", "kind", "earlier"),
    [("dangling-view", "use-after-release", "owner"), ("released-view", "borrowed-release", "view")],
)
def test_a_borrowed_handle_ends_with_its_owner(scenario, kind, earlier):
    finding = only_fault(play(scenario), kind=kind, resource="OrtTensorTypeAndShapeInfo", release_with=None)
    assert place(finding["stack"]) == marked("causes.c", scenario)
    assert place(finding["other_stack"]) == marked("causes.c", earlier)


def test_a_pile_is_counted_over_all_the_stacks_of_its_line():
    finding = only_fault(play("two-stacks"), kind="growth", resource="OrtRunOptions", count=12)
    assert finding["per_iteration"]["count"] == 1


def test_what_grows_in_each_of_several_long_lived_sessions_is_growth():
    assert (
        "profiling"
        in only_fault(play("profiled-sessions"), kind="growth", held_until="ReleaseSession")["hint"]
    )


@pytest.mark.parametrize(
    ("scenario", "kind", "resource"),
    [("wrong-releases", "wrong-release", "OrtSession"), ("freed-handles", "mismatched-free", "OrtValue")],
)
def test_what_a_misuse_leaves_behind_is_not_blamed_on_the_runtime(scenario, kind, resource):
    finding = only_fault(play(scenario), kind=kind, resource=resource, count=20)
    assert place(finding["stack"]) == marked("causes.c", scenario)
    assert finding["release_with"] == resource.replace("Ort", "Release")


def test_an_abort_inside_a_hooked_function_shows_its_caller():
    finding = only_fault(play("abort-in-free"), kind="crash", during="Run", owner="causes")
    assert place(finding["stack"]) == marked("causes.c", "second-free")


def test_arenas_that_a_plug_ins_allocators_pin_in_python_are_part_of_that_leak():
    command = [sys.executable, FIXTURES / "reloading_app.py", build.compile_library("watch/plugin.c")]
    assert_clean(watch(*command, env={"PLUGIN_ACT": "allocator"}))
    done = watch(*command, env={"PLUGIN_ACT": "allocator", "PLUGIN_FAULTY": 1})
    assert only_fault(done, kind="leak", resource="OrtAllocator", count=10)["bytes"] > 10 * 2**20
