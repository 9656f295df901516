"""`watch --keep-status`, as the launcher of each test of a suite."""

import os
import re
import resource
import signal
import struct
import subprocess
import sys
import sysconfig
from xml.etree import ElementTree

import psutil
import pytest
from support import build, clients, downloads
from support.cli import run_ortprobe
from support.processes import Background, wait_until
from support.watching import installed_runtime, link_flags

from ortprobe.commands.watch.first_use import MOST_UNUSED_LEDGERS
from ortprobe.ledger import folder, layout


@pytest.fixture(scope="module")
def program():
    return [str(build.compile_program("runner/program.c")), str(installed_runtime())]


def launch(*command, flags=(), **options):
    return run_ortprobe("watch", "--keep-status", *flags, "--", *command, **options)


def test_use_is_read_from_where_the_tracer_marks_it(tmp_path):
    offset = layout.LEDGER_HEADER.fields["status"][1]
    for status in (layout.STATUS_USED, 0xFFFFFFFF ^ layout.STATUS_USED):
        (tmp_path / "ledger").write_bytes(bytes(offset) + struct.pack("<I", status))
        assert folder.is_unused(tmp_path / "ledger") == (status != layout.STATUS_USED)
    (tmp_path / "ledger").write_bytes(b"")
    assert not folder.is_unused(tmp_path / "ledger")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "status"),
    [
        ("use", 0),
        ("use exit 77", 77),
        ("exit 1", 1),
        (f"use raise {signal.SIGTERM:d}", -signal.SIGTERM),
        (f"raise {signal.SIGKILL:d}", -signal.SIGKILL),
        (f"raise {signal.SIGINT:d}", -signal.SIGINT),
        (f"raise {signal.SIGPIPE:d}", -signal.SIGPIPE),
    ],
)
def test_it_ends_as_the_program_did_and_says_nothing(steps, status, program, tmp_path):
    env = {"GITHUB_STEP_SUMMARY": tmp_path / "summary"}
    flags = ["--keep-status", "--markdown", tmp_path / "summary"]
    with Background(tmp_path, "watch", *flags, "--", *program, *steps.split(), env=env) as run:
        assert (run.finish(), run.stdout, run.stderr) == (status, "", "")
        assert (len(run.results), run.leftovers(), (tmp_path / "summary").read_text()) == (1, [], "")


@pytest.mark.slow
def test_a_crash_leaves_no_core_of_ortprobes(tmp_path):
    command = ["watch", "--keep-status", "--", "sh", "-c", "ulimit -c 0; kill -SEGV $$"]
    most = resource.getrlimit(resource.RLIMIT_CORE)[1]
    with subprocess.Popen(
        [sys.executable, "-m", "ortprobe", *command],
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (most, most)),
    ) as process:
        ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert (ended.si_code, ended.si_status) == (os.CLD_KILLED, signal.SIGSEGV)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "kind"),
    [
        ("leak exit 77", "leak"),
        ("child leak", "leak"),
        ("orphan leak", "leak"),
        (f"leak leak use raise {signal.SIGTERM:d}", "leak"),
        (f"use raise {signal.SIGSEGV:d}", "crash"),
    ],
)
def test_a_finding_fails_however_soon_the_program_ends(steps, kind, program):
    done = launch(*program, *steps.split())
    assert (done.returncode, {finding["kind"] for finding in done.failing}) == (1, {kind}), done.output
    assert f"\n{kind}: " in done.stderr


@pytest.mark.slow
def test_the_judge_is_not_loaded_for_a_program_that_only_loads_the_runtime(program):
    done = launch(*program, env={"PYTHONPROFILEIMPORTTIME": 1})
    imported = set(re.findall(r"\| +(\S+)$", done.stderr, re.MULTILINE))
    assert "ortprobe.commands.watch.launch" in imported
    assert not imported & {"numpy", "rich", "psutil", "ortprobe.judge"}
    assert done.results[0]["error"] == "the program never used ONNX Runtime, although it loaded it"
    assert done.returncode == 0


@pytest.mark.slow
def test_a_pass_that_was_not_checked_says_so(program, tmp_path):
    command = ["env", "-u", "LD_PRELOAD", *program, "use", "read"]
    with Background(tmp_path, "watch", "--keep-status", "--", *command) as run:
        wait_until(lambda: any(map(has_loaded_numpy, run.processes())))
        assert run.finish() == 0
    assert "it had ONNX Runtime loaded and was not watched" in run.stderr


def has_loaded_numpy(process):
    try:
        return any("numpy" in mapping.path for mapping in process.memory_maps())
    except psutil.Error:
        return False


@pytest.mark.slow
def test_a_runtime_that_cannot_be_traced_is_not_taken_for_an_unused_one():
    done = launch(build.compile_program("watch/linked_in.c", flags=["-DUNREADABLE"]), "fixed")
    assert (done.returncode, "table was not found" in done.stderr) == (0, True), done.output


@pytest.mark.slow
def test_unused_ledgers_do_not_pile_up(program, tmp_path):
    script = f'for n in $(seq {MOST_UNUSED_LEDGERS + 1}); do "$@"; done; echo ready 0; read -r line || true'
    with Background(tmp_path, "watch", "--keep-status", "--", "sh", "-c", script, "sh", *program) as run:
        run.expect("ready")
        wait_until(lambda: not list(run.temporary.rglob("*.ledger")))
        assert (run.finish(), run.stderr) == (0, "")


@pytest.mark.slow
def test_a_snapshot_is_answered_before_the_first_use(program, tmp_path):
    with Background(tmp_path, "watch", "--keep-status", "--", *program, "ready", "read", "use") as run:
        done = run_ortprobe("snapshot", run.expect("ready"), timeout=120)
        assert (done.returncode, run.finish()) == (3, 0), done.output


def test_an_attach_has_no_status_to_keep():
    done = run_ortprobe("watch", "--keep-status", "--pid", os.getpid())
    assert (done.returncode, "--keep-status needs a command" in done.stderr) == (2, True)


PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(example CXX)
find_package(Catch2 3 REQUIRED)
include(Catch)
enable_testing()
add_executable(my_tests "{source}")
target_include_directories(my_tests SYSTEM PRIVATE "{headers}")
target_link_libraries(my_tests Catch2::Catch2WithMain {libraries})
"""


@pytest.mark.downloads
def test_the_manuals_recipe_for_ctest_and_catch2(tmp_path):
    (recipe,) = re.findall(r"```cmake\n(.*?)```", (build.ROOT / "docs" / "watch.md").read_text(), re.DOTALL)
    prefix = clients.merged(["catch2", "conda-libstdcxx", "conda-libgcc"])
    libraries = [*link_flags(installed_runtime()), prefix / "lib" / "libstdc++.so.6"]
    project = PROJECT.format(
        source=build.FIXTURES / "ctest" / "tests.cc",
        headers=downloads.headers(),
        libraries=" ".join(f'"{each}"' for each in libraries),
    )
    (tmp_path / "CMakeLists.txt").write_text(project + recipe)

    def run(*command, **env):
        env = os.environ | env | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    def ctest(*flags, **env):
        run("ctest", "-j2", "--output-junit", "tests.xml", *flags, **env)
        return {case.get("name"): case for case in ElementTree.parse(tmp_path / "tests.xml").iter("testcase")}

    for command in (["-DCMAKE_BUILD_TYPE=Debug", f"-DCMAKE_PREFIX_PATH={prefix}", "."], ["--build", "."]):
        done = run("cmake", *command)
        assert done.returncode == 0, done.stdout + done.stderr
    cases = ctest()
    assert {name: case.get("status") for name, case in cases.items()} == {
        "no runtime": "run",
        "healthy, with a comma": "run",
        "all_at_once": "run",
        "skips": "notrun",
        "skips later": "notrun",
        "leaks": "fail",
        "leaks and skips": "fail",
        "fails": "fail",
    }
    line = f"tests.cc:{build.line_of('ctest/tests.cc', '[options]')}"
    outputs = {name: case.findtext("system-out") for name, case in cases.items()}
    assert {name for name, text in outputs.items() if line in text} == {"leaks", "leaks and skips"}
    assert not any("inconclusive" in text for text in outputs.values())
    assert [case.get("status") for case in ctest("-R", "leaks", FIXED="1").values()] == ["run", "notrun"]
