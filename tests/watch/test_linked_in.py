"""An ONNX Runtime that is linked statically is traced; one that cannot be is named."""

import shlex
import subprocess

import pytest
from support import build, downloads
from support.watching import (
    FIXTURES,
    assert_clean,
    faults,
    linked,
    marked,
    only_fault,
    place,
    run_bare,
    watch,
)

pytestmark = pytest.mark.slow


def program(*flags):
    return build.compile_program("watch/linked_in.c", flags=flags)


def clean_command():
    return shlex.join([str(linked("faults.c")), "status", "fixed"])


@pytest.mark.downloads
@pytest.mark.parametrize("flags", [["-O2", "-s"], ["-Wl,-z,norelro"], ["-fPIC", "-no-pie"]], ids=" ".join)
def test_it_is_found_however_it_is_linked(flags):
    done = watch(program(*flags), "faulty")
    only_fault(done, kind="leak", resource="OrtRunOptions", count=1, owner="linked_in")
    assert done.results[0]["runtimes"][0]["version"] == "1.14.0"


def test_a_leak_has_its_line_and_the_twin_is_clean():
    assert place(only_fault(watch(program(), "faulty"))["stack"]) == marked("linked_in.c", "leak")
    assert_clean(watch(program(), "fixed"))


def test_what_the_program_keeps_between_calls_is_not_the_runtimes():
    only_fault(watch(program(), "keeps"), kind="growth", resource="heap", release_with="free", fails=False)


def test_another_librarys_version_and_table_are_left_alone():
    (result,) = watch(program("-DSTRANGER"), "faulty").results
    assert result["error"] == "the program never used ONNX Runtime"


@pytest.mark.parametrize(
    ("flag", "reason"), [("-DUNREADABLE", "table was not found"), ("-static", "statically linked")]
)
def test_one_that_cannot_be_traced_is_named_beside_a_clean_process(flag, reason):
    done = watch(program(flag), "faulty", clean_command())
    untraced, other = done.results
    assert (done.returncode, untraced["verdict"], other["verdict"]) == (3, "inconclusive", "clean")
    assert str(program(flag)) in untraced["error"] and reason in untraced["error"]


@pytest.mark.downloads
def test_a_static_launcher_without_a_runtime_is_no_obstacle():
    assert_clean(watch(program("-static", "-DSTRANGER"), "fixed", clean_command()))


@pytest.mark.downloads
@pytest.mark.parametrize("stripped", [False, True], ids=["with symbols", "stripped"])
def test_the_rust_program_of_magika(stripped, tmp_path):
    magika = tmp_path / "magika"
    magika.write_bytes(downloads.find("magika-program", "magika-*/scripts/magika").read_bytes())
    magika.chmod(0o755)
    if stripped:
        subprocess.run(["strip", magika], check=True)
    command = [magika, "--num-tasks", 1, *[FIXTURES / "package_app.py"] * 20]
    done = watch(*command)
    assert done.stdout == run_bare(*command) != ""
    (result,) = done.results
    assert result["runtimes"][0]["version"] == "1.24.2"
    assert result["counts"]["OrtValue"]["released"] == result["counts"]["OrtValue"]["created"] > 0
    heap, options = sorted(faults(done), key=lambda finding: finding["resource"] != "heap")
    # It really loses a string of 13 bytes in each run, as valgrind confirms. A stale pointer may hide some.
    assert (heap["evidence"], heap["bytes"]) == ("lost", 13 * heap["count"])
    assert (options["resource"], options["count"], options["evidence"]) == ("OrtRunOptions", 1, "outstanding")
    named = None if stripped else "magika::start::{{closure}}::{{closure}}"
    assert options["stack"][0]["function"] == named
