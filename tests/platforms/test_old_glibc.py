"""The manylinux wheel is built, installed with no compiler, and run on glibc 2.28 and on this machine's."""

import fcntl
import json
import os
import subprocess
import sys

import pytest
from support import build, clients, old_glibc, watching
from support.cli import Completed
from support.watching import assert_clean, installed_runtime, marked, only_fault, place

pytestmark = pytest.mark.downloads

PLATFORMS = ["manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the wheel, and that wheel installed in `site`. xdist's workers share it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "manylinux"
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "site").exists():
            run(sys.executable, build.ROOT / "scripts" / "build_manylinux_wheel.py", "--outdir", folder)
            options = [
                "--no-compile",
                "--only-binary=:all:",
                "--python-version=3.11",
                f"--target={folder}/site",
            ]
            options += [f"--platform={name}_x86_64" for name in PLATFORMS]
            wheels = folder.glob("*.whl")
            run(sys.executable, "-m", "pip", "install", *options, *wheels, env=os.environ | {"PATH": ""})
    return folder


def ortprobe(folder, command, *arguments, python=None):
    """With an empty PATH, so that no compiler and no binutils are to be had."""
    env = os.environ | {"PYTHONPATH": str(folder / "site"), "PATH": ""}
    words = [python or old_glibc.python(), "-m", "ortprobe", command, "--json", "report.json", *arguments]
    with watching.model_folder() as cwd:
        done = subprocess.run(words, env=env, cwd=cwd, capture_output=True, text=True, timeout=600)
        assert (cwd / "report.json").exists(), done.stderr
        report = json.loads((cwd / "report.json").read_text())
    return Completed(done.returncode, done.stdout, done.stderr, report)


def watch(folder, source, *arguments, flags=()):
    program = build.compile_program(f"watch/{source}", flags=[*flags, *old_glibc.program_flags()])
    return ortprobe(folder, "watch", "--", program, *arguments)


def test_the_python_and_the_programs_do_run_on_it(tmp_path):
    assert (
        run(old_glibc.python(), "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))") == "glibc 2.28\n"
    )
    source = tmp_path / "version.c"
    source.write_text(
        "#include <gnu/libc-version.h>\nint puts(); int main() { puts(gnu_get_libc_version()); }"
    )
    assert run(build.compile_program(source, flags=old_glibc.program_flags())) == "2.28\n"


def test_auditwheel_accepts_the_wheel(folder):
    (wheel,) = folder.glob("*-py3-none-manylinux_2_28_x86_64.whl")
    shown = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
    minor = shown.partition('consistent with the following platform tag: "manylinux_2_')[2].partition("_")[0]
    assert int(minor) <= 28, shown


def test_check(folder):
    done = ortprobe(folder, "check", "--lib", installed_runtime())
    assert {result["verdict"] for result in done.results} == {"clean"}, done.output
    assert len(done.results) > 10 and done.returncode == 0


@pytest.mark.parametrize("glibc", ["2.28", "this machine's"])
def test_run(folder, glibc):
    script = build.ROOT / "scripts" / "examples" / "leak_and_fix.py"
    python = old_glibc.python() if glibc == "2.28" else clients.python("3.11")
    done = ortprobe(folder, "run", script, "--lib", installed_runtime(), python=python)
    assert [result["verdict"] for result in done.results] == ["failed", "clean"], done.output


@pytest.mark.parametrize(
    ("source", "scenario", "marker", "count"),
    [("client_heap.c", "name", "name", 200), ("evidence.c", "stops", "lose", 700)],
)
def test_watch(folder, source, scenario, marker, count):
    flags = watching.link_flags(installed_runtime())
    assert_clean(watch(folder, source, scenario, "fixed", "clean-up", flags=flags))
    done = watch(folder, source, scenario, "faulty", "clean-up", flags=flags)
    finding = only_fault(done, kind="leak", evidence="lost", resource="heap", count=count)
    assert place(finding["stack"]) == marked(source, marker)


def test_blocks_that_were_freed_unseen_are_found_in_lists_with_plain_links(folder):
    assert_clean(watch(folder, "early_free.c", installed_runtime()))


def test_an_api_call_does_not_wait_for_another_threads_dlopen(folder):
    stalled = build.compile_library("watch/stalled.c", flags=old_glibc.compiler_flags())
    arguments = ["busy-loader", "faulty", installed_runtime(), stalled]
    done = watch(folder, "interference.c", *arguments, flags=["-rdynamic"])
    only_fault(done, kind="leak", resource="OrtRunOptions", count=1)
    assert done.stdout == "done\n"
