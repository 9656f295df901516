"""Programs that share the process with the tracer: other patchers, signal and fork handlers, and threads."""

import signal

import pytest
from support import build
from support.watching import assert_clean, faults, installed_runtime, marked, only_fault, place, watch

pytestmark = pytest.mark.slow


def play(scenario, twin, *libraries):
    program = build.compile_program("watch/interference.c", flags=["-rdynamic"])
    return watch(program, scenario, twin, installed_runtime(), *libraries)


def assert_undisturbed(scenario, *libraries):
    """The program gets to its end, and a handle that it leaks afterwards is still found."""
    fixed, faulty = play(scenario, "fixed", *libraries), play(scenario, "faulty", *libraries)
    assert fixed.stdout == faulty.stdout == "done\n", fixed.output + faulty.output
    assert_clean(fixed)
    finding = only_fault(faulty, kind="leak", resource="OrtRunOptions", count=1)
    assert place(finding["stack"]) == marked("interference.c", "leak")


@pytest.mark.parametrize("scenario", ["patched-library", "patched-runtime"])
def test_libraries_can_be_loaded_after_someone_else_rewrites_a_hooked_import(scenario):
    later = build.compile_library("watch/importer.c", defines=["OTHERS"], name="liblater.so")
    assert_undisturbed(scenario, later, build.compile_library("watch/importer.c"))


def test_exit_from_a_signal_handler_never_hangs_and_accuses_no_exit_handler():
    done = play("exit-in-handler", "fixed")
    assert done.stdout == "done\n", done.output
    # The loop's one handle is truly leaked if the signal comes between its creation and its release.
    for finding in faults(done):
        assert (finding["kind"], finding["resource"], finding["count"]) == ("leak", "OrtMemoryInfo", 1)
        assert "work" in [frame["function"] for frame in finding["stack"]], done.output


def test_a_fault_that_the_programs_handler_passes_on_is_still_fatal():
    assert_clean(play("chained-handler", "fixed"))
    done = play("chained-handler", "faulty")
    only_fault(done, kind="crash", fails=True)
    assert (done.returncode, done.stdout, done.results[0]["signal"]) == (1, "", signal.SIGSEGV)


def test_a_fork_handler_can_wait_for_a_thread_that_calls_hooked_functions():
    assert_undisturbed("lock-in-fork-handler")


def test_a_release_inside_a_fork_handler_is_seen():
    assert_undisturbed("release-in-fork-handler")


@pytest.mark.parametrize("scenario", ["before-the-runtime", "new-library", "same-libraries"])
def test_a_child_can_load_libraries_though_it_was_forked_while_the_tracer_looked_for_new_ones(scenario):
    program = build.compile_program("watch/fork_in_loader.c", flags=["-rdynamic"])
    libraries = [build.compile_library("watch/bystander.c", name=f"libbystander{n}.so") for n in range(2)]
    fixed, faulty = (
        watch(program, scenario, twin, installed_runtime(), *libraries) for twin in ("fixed", "faulty")
    )
    assert fixed.stdout == faulty.stdout == "done\n", fixed.output + faulty.output
    assert_clean(fixed)
    finding = only_fault(faulty, kind="leak", resource="OrtRunOptions", count=1)
    assert place(finding["stack"]) == marked("fork_in_loader.c", "leak")


def test_a_thread_is_not_cancelled_while_the_ledger_grows():
    done = play("cancellation", "fixed")
    assert (done.stdout, done.report["verdict"], done.failing) == ("done\n", "clean", []), done.output
    assert [finding["resource"] for finding in play("cancellation", "faulty").failing] == ["OrtRunOptions"]


def test_an_api_call_does_not_wait_for_another_threads_dlopen():
    assert_undisturbed("busy-loader", build.compile_library("watch/stalled.c"))
