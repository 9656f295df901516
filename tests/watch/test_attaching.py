"""`watch` finds ONNX Runtime however a program gets it, and in whichever of its processes."""

import shutil
import sys

import pytest
from support import build, downloads
from support.processes import write_script
from support.watching import (
    FIXTURES,
    assert_clean,
    explanation,
    faults,
    installed_runtime,
    link_flags,
    linked,
    marked,
    only_fault,
    place,
    run_bare,
    watch,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def loader():
    return build.compile_program("watch/loader.c")


def leaks(result):
    return [(finding["kind"], finding["resource"], finding["count"]) for finding in faults(result)]


def test_dlopen(loader):
    assert_clean(watch(loader, "once", "fixed", installed_runtime()))
    done = watch(loader, "once", "faulty", installed_runtime())
    finding = only_fault(done, kind="leak", resource="OrtRunOptions", count=1)
    assert place(finding["stack"]) == marked("loader.c", "leak")
    assert [runtime["version"] for runtime in done.results[0]["runtimes"]] == done.stdout.split()[:1]


@pytest.mark.parametrize("second", ["a copy", pytest.param("1.16.3", marks=pytest.mark.downloads)])
def test_two_runtimes_at_once(loader, second, tmp_path):
    first = installed_runtime()
    second = (
        shutil.copy(first, tmp_path / "libbundled.so") if second == "a copy" else downloads.runtime(second)
    )
    done = watch(loader, "two-runtimes", "fixed", first, second)
    assert_clean(done)
    assert done.stdout == run_bare(loader, "two-runtimes", "fixed", first, second)
    assert [runtime["version"] for runtime in done.results[0]["runtimes"]] == done.stdout.split()[:2]
    (result,) = watch(loader, "two-runtimes", "faulty", first, second).results
    assert leaks(result) == [("leak", "OrtRunOptions", 1)] * 2


@pytest.mark.parametrize("version", ["installed", pytest.param("1.16.3", marks=pytest.mark.downloads)])
def test_unloaded_and_loaded_again(loader, version):
    runtime = installed_runtime() if version == "installed" else downloads.runtime(version)
    done = watch(loader, "reload", "faulty", runtime)
    assert done.stdout == run_bare(loader, "reload", "faulty", runtime)
    assert done.stdout.count("unloaded") == 3
    # 1.16.3 itself loses what CreateEnv and its static initialisers allocated, each time that it is unloaded.
    lost = [("leak", "heap")] * 2 if version == "1.16.3" else []
    assert [each[:2] for each in leaks(watch(loader, "reload", "fixed", runtime).results[0])] == lost
    handles, *others = sorted(leaks(done.results[0]))
    assert (handles, [each[:2] for each in others]) == (("leak", "OrtRunOptions", 3), lost)


def test_a_runtime_that_is_never_called_is_inconclusive(loader):
    done = watch(loader, "never-called", "fixed", installed_runtime())
    assert (done.returncode, done.findings) == (3, [])


def results_by_process(done):
    parent, child = map(int, done.stdout.split()[:2])
    by_pid = {result["pid"]: result for result in done.results}
    assert len(done.results) == 2
    return by_pid[parent], by_pid[child]


def test_a_forked_child_answers_for_its_own_handles_alone():
    assert_clean(watch(linked("processes.c"), "fork", "fixed"))
    parent, child = results_by_process(watch(linked("processes.c"), "fork", "faulty"))
    assert (leaks(parent), leaks(child)) == ([], [("leak", "OrtRunOptions", 1)])
    assert place(faults(child)[0]["stack"]) == marked("processes.c", "child")


def test_a_forked_childs_release_is_not_its_parents():
    assert_clean(watch(linked("processes.c"), "both-release", "fixed"))
    parent, child = results_by_process(watch(linked("processes.c"), "both-release", "faulty"))
    assert (leaks(parent), leaks(child)) == ([("leak", "OrtMemoryInfo", 1)], [])


def test_fork_and_exec_give_one_result_for_each_process_that_used_the_runtime():
    assert_clean(watch(linked("processes.c"), "spawn", "fixed"))
    assert [leaks(result) for result in watch(linked("processes.c"), "spawn", "faulty").results] == [
        [("leak", "OrtSessionOptions", 1)],
        [("leak", "OrtRunOptions", 1)],
    ]


def test_exec_starts_a_new_ledger():
    assert_clean(watch(linked("processes.c"), "exec", "fixed"))
    before, after = watch(linked("processes.c"), "exec", "faulty").results
    assert (leaks(before), leaks(after)) == ([], [("leak", "OrtRunOptions", 1)])
    assert before["pid"] == after["pid"]


def test_the_python_package():
    command = [sys.executable, FIXTURES / "package_app.py", 300]
    done = watch(*command)
    assert_clean(done)
    assert done.stdout == run_bare(*command)
    assert [runtime["version"] for runtime in done.results[0]["runtimes"]] == done.stdout.split()[:1]


@pytest.mark.parametrize(("act", "resource"), [("handle", "OrtMemoryInfo"), ("heap", "heap")])
def test_a_plug_in_inside_the_python_package(act, resource):
    command = [sys.executable, FIXTURES / "package_app.py", 300, build.compile_library("watch/plugin.c")]
    assert_clean(watch(*command, env={"PLUGIN_ACT": act}))
    done = watch(*command, env={"PLUGIN_ACT": act, "PLUGIN_FAULTY": 1})
    finding = only_fault(done, kind="leak", resource=resource, count=300, during="InferenceSession.run")
    assert (finding["owner"], place(finding["stack"])) == ("libplugin.so", marked("plugin.c", act))


@pytest.mark.downloads
@pytest.mark.parametrize("flags", [[], ["-static-libasan"]], ids=["shared", "static"])
def test_a_program_built_with_addresssanitizer(flags):
    program = linked("faults.c", "-fsanitize=address", *flags)
    env = {"ASAN_OPTIONS": "detect_leaks=0"}
    done = watch(program, "run-output", "fixed", env=env)
    assert_clean(done)
    # A static sanitizer is the program's own allocator, so the heap is followed as usual.
    assert flags or "sanitizer" in explanation(done.results[0]).lower()
    done = watch(program, "run-output", "faulty", env=env)
    finding = only_fault(done, kind="leak", resource="OrtValue", count=1)
    assert (place(finding["stack"]), done.stdout) == (marked("faults.c", "run-output"), "done\n")


@pytest.mark.downloads
@pytest.mark.parametrize("flags", [[], ["-static-libasan"]], ids=["shared", "static"])
def test_the_sanitizers_own_leak_check_still_works_and_finds_nothing_of_ortprobes(flags):
    program = linked("faults.c", "-fsanitize=address", *flags)
    env = {"ASAN_OPTIONS": None}
    assert_clean(watch(program, "status", "fixed", env=env))
    done = watch(program, "status", "faulty", env=env)
    assert "LeakSanitizer: detected memory leaks" in done.stderr
    only_fault(done, kind="leak", resource="OrtStatus", count=1)
    assert done.returncode == 1


@pytest.mark.downloads
def test_a_static_sanitizer_that_ends_the_process_lets_libraries_release_their_handles_first(tmp_path):
    holder = """
        #include "watch/common.h"
        static OrtMemoryInfo* info;
        void hold(void) { api = OrtGetApiBase()->GetApi(API_VERSION); info = new_cpu_info(); }
        __attribute__((destructor)) static void release(void) { api->ReleaseMemoryInfo(info); }
    """
    main = """
        #include <stdlib.h>
        void hold(void), *volatile block;
        int main(void) { for (int i = 0; i < 9; i++) block = malloc(9); hold(); }
    """
    runtime = link_flags(installed_runtime())
    library = build.compile_library(write_script(tmp_path / "holder.c", holder), flags=runtime)
    flags = ["-fsanitize=address", "-static-libasan", library]
    program = build.compile_program(write_script(tmp_path / "main.c", main), flags=flags)
    done = watch(program, env={"ASAN_OPTIONS": None})
    assert "LeakSanitizer: detected memory leaks" in done.stderr
    assert (done.failing, done.returncode) == ([], 3) and "exited with status" in done.results[0]["error"]
