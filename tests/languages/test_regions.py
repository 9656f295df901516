"""ortprobe.h: regions that a C program marks."""

import re
import subprocess

import pytest
from support import build
from support.languages import FIXTURES, include_flags, marked
from support.watching import assert_clean, installed_runtime, link_flags, watch

pytestmark = pytest.mark.slow


def program(*flags):
    return build.compile_program(
        FIXTURES / "regions.c", flags=["-Werror", *include_flags(), *flags, *link_flags(installed_runtime())]
    )


def outcomes(done):
    return re.findall(r"^region (\w+)$", done.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("scenario", "expected", "message"),
    [
        ("nested", ["clean", "failed"], "leak: 1 OrtRunOptions\n  created by CreateRunOptions at "),
        ("misuse", ["failed", "clean"], "double-release: OrtMemoryInfo\n"),
        ("statics", ["clean", "failed"], "leak: 1 OrtEnv\n"),
    ],
)
def test_only_the_region_with_the_fault_fails(scenario, expected, message):
    done = watch(program(), scenario, "faulty")
    assert (outcomes(done), done.returncode) == (expected, 1), done.output
    assert f"region failed\n{message}" in done.stdout
    assert len(done.results) == 1
    fixed = watch(program(), scenario, "fixed")
    assert outcomes(fixed) == ["clean", "clean"], fixed.output
    assert_clean(fixed)


def test_a_program_that_is_not_position_independent_finds_the_tracer():
    done = watch(program("-fno-pic", "-no-pie"), "nested", "faulty")
    assert "{}:{} in nested".format(*marked("regions.c", "options")) in done.stdout


def test_the_suppressions_given_to_watch_apply(tmp_path):
    (tmp_path / "known.toml").write_text('[[suppress]]\nresource = "OrtRunOptions"\nreason = "known"\n')
    done = watch(program(), "nested", "faulty", options=["--suppress", tmp_path / "known.toml"])
    assert (outcomes(done), done.returncode) == (["clean", "clean"], 0), done.output


def test_without_watch_it_says_once_that_nothing_was_checked():
    done = subprocess.run([program(), "nested", "faulty"], capture_output=True, text=True, check=True)
    assert outcomes(done) == ["unchecked", "unchecked"]
    assert done.stderr.count("nothing was checked") == 1
