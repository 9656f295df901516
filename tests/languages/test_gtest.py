"""gtest.h: a googletest suite fails exactly the tests that leak."""

import subprocess
from xml.etree import ElementTree

import pytest
from support import build, downloads
from support.languages import FIXTURES, include_flags, marked
from support.watching import assert_clean, installed_runtime, link_flags, model_folder, watch

pytestmark = pytest.mark.downloads


@pytest.fixture(scope="module")
def suite():
    """Its second file includes the header too, which must not check each test twice."""
    flags = ["-Werror", *include_flags(), "-isystem", downloads.headers(), "-lgtest"]
    sources = [FIXTURES / "suite.cc", FIXTURES / "suite_main.cc"]
    return build.compile_program(sources, flags=[*flags, *link_flags(installed_runtime())])


def test_exactly_the_leaking_tests_fail(suite, tmp_path):
    done = watch(suite, f"--gtest_output=xml:{tmp_path}/tests.xml")
    failures = {
        f"{case.get('classname')}.{case.get('name')}": [failure.text for failure in case.iter("failure")]
        for case in ElementTree.parse(tmp_path / "tests.xml").iter("testcase")
        if case.find("failure") is not None
    }
    assert list(failures) == ["Tensors.Leaks", "Tensors.LeaksOnAWorker", "All/Sizes.LeaksAtThree/2"], (
        done.output
    )
    for (text,) in failures.values():
        assert "leak: 1 OrtValue\n  created by CreateTensorAsOrtValue at " in text
        assert "{}:{} in make".format(*marked("suite.cc", "make")) in text
        assert "in C++, let the Ort::Value" in text
    assert done.stdout.count("leak: 1 OrtValue\n") == 3
    assert {(finding["kind"], finding["resource"]) for finding in done.failing} == {("leak", "OrtValue")}
    assert (sum(finding["count"] for finding in done.failing), done.returncode) == (3, 1)


def test_statics_and_death_tests_pass_and_an_ordinary_child_is_still_watched(suite):
    done = watch(suite, env={"FIXED": 1})
    assert_clean(done)
    assert "[  PASSED  ] 16 tests" in done.stdout
    assert len(done.results) == 2


def test_without_watch_it_says_once_that_nothing_was_checked(suite):
    with model_folder() as folder:
        done = subprocess.run([suite], cwd=folder, capture_output=True, text=True, check=True)
    assert (done.stdout + done.stderr).count("nothing was checked") == 1
