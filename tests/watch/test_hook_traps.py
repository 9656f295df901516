"""Ways in which hooking a running process goes wrong: changed behaviour, misses and false alarms."""

import pytest
from support import build
from support.watching import (
    assert_clean,
    explanation,
    linked,
    marked,
    only_fault,
    place,
    run_bare,
    watch,
)

pytestmark = pytest.mark.slow

TIMES = 200
BYTES = 1000
FAULTY = {"PLUGIN_FAULTY": 1}


def host(scenario, library, env=None, times=TIMES):
    return watch(linked("host.c"), scenario, "-", library, times, options=["--fail-on", "growth"], env=env)


def plugin(*flags):
    return build.compile_library("watch/plugin.c", flags=flags)


def only_heap_leak(done, **expected):
    return only_fault(done, kind="leak", resource="heap", count=TIMES, bytes=TIMES * BYTES, **expected)


# Attaching must not change what the program sees.


def test_dlopen_and_dlsym_still_answer_for_their_real_caller():
    neighbour = build.compile_library("watch/constructor.c", name="libneighbour.so")
    flags = ["-Wl,--enable-new-dtags", f"-Wl,-rpath,{neighbour.parent}"]
    command = [
        linked("addresses.c"),
        "look-ups",
        "fixed",
        build.compile_library("watch/bystander.c", flags=flags),
    ]
    assert run_bare(*command) == "done\n"
    assert_clean(watch(*command))


@pytest.mark.parametrize(
    "flags", [["-fno-pic", "-no-pie"], ["-fno-plt"], ["-Wl,-z,now,-z,relro"]], ids=" ".join
)
def test_programs_that_take_the_address_of_free(flags):
    program = linked("addresses.c", *flags)
    assert_clean(watch(program, "function-pointers", "fixed"))
    finding = only_fault(watch(program, "function-pointers", "faulty"), kind="leak", resource="OrtRunOptions")
    assert place(finding["stack"]) == marked("addresses.c", "leak")


def test_errno_and_descriptor_numbers_are_unchanged():
    done = watch(linked("addresses.c"), "errors", "fixed")
    assert_clean(done)
    assert done.stdout == run_bare(linked("addresses.c"), "errors", "fixed")


# Misses


def test_the_constructor_of_a_library_that_has_since_been_unloaded():
    library = build.compile_library("watch/constructor.c")
    assert_clean(host("operators", library))
    done = host("operators", library, FAULTY)
    finding = only_heap_leak(done, owner="libconstructor.so", during="RegisterCustomOpsLibrary_V2")
    assert place(finding["stack"]) == marked("constructor.c", "constructor")


@pytest.mark.parametrize(
    "flags",
    [["-Wl,-z,lazy"], ["-Wl,-z,now,-z,relro"], ["-fno-plt"], ["-nostartfiles"]],
    ids=["lazy binding", "read-only slots", "no PLT", "no __gmon_start__"],
)
def test_however_a_library_is_linked(flags):
    assert_clean(host("run", plugin(*flags), {"PLUGIN_ACT": "heap"}))
    only_heap_leak(host("run", plugin(*flags), {"PLUGIN_ACT": "heap", **FAULTY}), owner="libplugin.so")


@pytest.mark.parametrize(
    ("scenario", "act", "call"),
    [("run", "pool-thread", "Run"), ("run", "own-thread", "Run"), ("run-async", "heap", "RunAsync")],
)
def test_other_threads_work_for_the_call_in_progress(scenario, act, call):
    assert_clean(host(scenario, plugin(), {"PLUGIN_ACT": act}))
    finding = only_heap_leak(host(scenario, plugin(), {"PLUGIN_ACT": act, **FAULTY}), owner="libplugin.so")
    assert place(finding["stack"]) == marked("plugin.c", "heap")
    assert finding["during"] in (call, "KernelContext_ParallelFor")


# False alarms


@pytest.mark.parametrize("act", ["reallocarray", "stored-free", "late-library", "dlsym-free"])
def test_frees_by_a_roundabout_way(act):
    helper = build.compile_library("watch/bystander.c", flags=["-Wl,-z,lazy"])
    env = {"PLUGIN_ACT": act, "PLUGIN_HELPER": helper}
    assert_clean(host("run", plugin(), env))
    only_heap_leak(host("run", plugin(), env | FAULTY), owner="libplugin.so")


def test_the_jitter_of_run_async_is_not_growth():
    assert_clean(host("run-async", plugin(), times=3000))


@pytest.mark.downloads
def test_the_loss_from_unloading_a_static_libstdcxx_has_its_own_hint():
    def library(*flags):
        return build.compile_library("watch/exceptions.cc", flags=flags)

    assert_clean(host("operators", library()))
    done = host("operators", library("-static-libstdc++", "-Wl,--exclude-libs,ALL"))
    finding = only_fault(done, kind="leak", resource="heap", count=TIMES, owner="libexceptions.so")
    assert "libstdc++" in finding["hint"]
    assert finding["stack"][0]["module"] == "libexceptions.so"


# Runtimes that ortprobe has not met. No published build is one, so a small library plays the part.


def other_runtime(version, slots, *arguments):
    library = build.compile_library(
        "watch/other_runtime.c", defines=[f'VERSION="{version}"', f"SLOTS={slots}"]
    )
    return watch(build.compile_program("watch/other_caller.c"), library, *arguments)


def test_a_newer_runtime_works_for_the_known_slots():
    assert_clean(other_runtime("1.99.0", 700, "fixed"))
    only_fault(other_runtime("1.99.0", 700, "faulty"), kind="leak", resource="OrtRunOptions", count=1)


def test_calling_an_unknown_slot_of_a_newer_runtime_is_inconclusive():
    done = other_runtime("1.99.0", 700, "fixed", 440)
    assert (done.returncode, done.stdout, done.failing) == (3, "done\n", [])
    assert "440" in explanation(done.results[0])


def test_a_table_shorter_than_its_version_promises_is_left_alone():
    done = other_runtime("1.24.0", 397, "faulty", 396)
    assert (done.returncode, done.stdout, done.failing) == (3, "done\n", [])
    assert "table" in explanation(done.results[0])
