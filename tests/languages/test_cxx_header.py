"""A leak in ORT's C++ header is told from one in the code that uses the header."""

import re

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import build, downloads, models
from support.languages import FIXTURES, marked, places
from support.watching import assert_clean, installed_runtime, link_flags, only_fault, watch

from ortprobe.report import languages

pytestmark = pytest.mark.downloads


@pytest.fixture(scope="module")
def headers():
    return downloads.find("onnxruntime-cpp-1.24.2", "onnxruntime_cxx_api.h").parent


@pytest.fixture
def run(headers, tmp_path):
    program = build.compile_program(
        FIXTURES / "header.cc", flags=[f"-I{headers}", *link_flags(installed_runtime())]
    )
    x, bias, y = (models.tensor(name, [1]) for name in ("x", "bias", "y"))
    default = numpy_helper.from_array(np.ones(1, np.float32), "bias")
    model = models.serialize([helper.make_node("Add", ["x", "bias"], ["y"])], [x, bias], [y], [default])
    return lambda scenario: watch(program, scenario, models.save(model, tmp_path / "bias.onnx"))


def test_the_names_that_the_header_never_frees_are_its_fault(run):
    done = run("names")
    finding = only_fault(done, kind="leak", resource="allocator-block", count=10)
    assert [places(finding)[0][0], places(finding)[1]] == [
        "onnxruntime_cxx_inline.h",
        marked("header.cc", "names"),
    ]
    assert finding["hint"].startswith("the fault is in ORT's C++ header")
    assert re.search(r"onnxruntime_cxx_inline.h:\d+ in .*\n(.*\|.*\n)? +called from .*header.cc", done.stderr)
    assert "release it with" not in done.stderr
    assert_clean(run("allocated"))


def test_a_name_that_the_caller_takes_over_is_the_callers_fault(run):
    finding = only_fault(run("released"), kind="leak", resource="allocator-block", count=10)
    assert (places(finding)[0], finding["hint"]) == (marked("header.cc", "allocated"), None)


def test_each_class_in_the_table_owns_its_type_in_the_header(headers):
    source = (headers / "onnxruntime_cxx_api.h").read_text()
    for resource, release in languages.CXX.releases.items():
        name = re.search(r"Ort::(\w+)", release.advice)[1]
        assert re.search(rf"^struct {name} : detail::\w+<{resource}>", source, re.MULTILINE), resource
