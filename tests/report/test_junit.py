"""JUnit XML."""

from xml.etree import ElementTree

import pytest
from support import reports

from ortprobe.report.data import Report, Result
from ortprobe.report.formats import junit
from ortprobe.text import printable


def suite(report):
    return ElementTree.fromstring(junit.render(report).encode()).find("testsuite")


def test_each_probe_is_a_case_with_its_verdict():
    found = suite(reports.mixed())
    assert {case.get("name"): case[0].tag for case in found.iter("testcase")} == {
        "environment": "system-out",
        "custom-ops": "failure",
        "values": "failure",
        "run-async": "skipped",
        "slow": "error",
    }
    assert [found.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["5", "2", "1", "1"]
    assert "#0 RegisterCustomOps at /src/ops.cc:41" in found.find("testcase/failure").text


def test_each_build_has_its_own_case():
    names = [case.get("name") for case in suite(reports.compared()).iter("testcase")]
    assert len(set(names)) == 8
    assert "inference on 1.14.0" in names


def test_a_run_in_which_nothing_ran_does_not_pass():
    error = suite(Report([Result("p", skipped=True)])).find("testcase/error")
    assert error.get("message") == "every probe was skipped"


@pytest.mark.parametrize("name", reports.AWKWARD_NAMES.values(), ids=reports.AWKWARD_NAMES)
def test_names_stay_text(name):
    found = suite(reports.named(name))
    assert [e.tag for e in found.iter()] == [e.tag for e in suite(reports.named("plain")).iter()]
    assert found.find("testcase").get("name").startswith(printable(name))


def test_memory_that_grew_is_explained_and_passes():
    found = suite(Report([reports.server(memory=reports.memory())]))
    assert [child.tag for child in found.find("testcase")] == ["system-out"]
    assert found.find("testcase/system-out").text.startswith(
        "memory grew from 170 MB to 648 MB\n  it is free"
    )


def test_watched_processes_have_the_same_names_in_every_run():
    results = [Result("./server", pid=41), Result("./client", pid=42), Result("./server", pid=43)]
    names = [case.get("name") for case in suite(Report(results)).iter("testcase")]
    assert names == ["./server", "./client", "./server #2"]
