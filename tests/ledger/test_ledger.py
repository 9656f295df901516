"""The ledger's format, its limits, and its reader on damaged files."""

import os
import runpy
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import build, watching

from ortprobe import UsageError
from ortprobe.ledger import layout
from ortprobe.ledger.file import LedgerFile
from ortprobe.ledger.folder import ledger_files, preload_environment
from ortprobe.measure.other_process import Ending, judge_watched
from ortprobe.measure.scanning import Scanned


def test_the_generated_layout_is_up_to_date():
    generator = runpy.run_path(str(build.ROOT / "scripts" / "generate_layout.py"))
    assert generator["text"]() == generator["OUTPUT"].read_text(), "run scripts/generate_layout.py"


def pile(count, *options, env=None, prefix=()):
    return watching.watch(*prefix, watching.linked("../tracer/pile.c"), count, *options, env=env)


def test_a_ledger_that_grows_loses_nothing():
    leak = watching.only_fault(pile(300_000), kind="leak", resource="OrtMemoryInfo", count=300_000)
    assert leak["bytes"] == 300_000 * leak["per_iteration"]["bytes"]


@pytest.mark.parametrize(
    "shortage",
    [{"env": {"ORTPROBE_LEDGER_MB": "8"}}, {"prefix": ("prlimit", f"--fsize={16 << 20}")}],
    ids=["stated limit", "no room"],
)
def test_a_full_ledger_is_inconclusive_and_the_program_goes_on(shortage):
    done = pile(300_000, "release", **shortage)
    assert (done.returncode, done.stdout, done.failing) == (3, "done\n", [])
    assert "ledger is full" in done.results[0]["error"]


def test_what_was_lost_before_the_ledger_filled_is_still_found():
    done = pile(300_000, env={"ORTPROBE_LEDGER_MB": "8"})
    leak = watching.only_fault(done, kind="leak", evidence="lost", resource="OrtMemoryInfo")
    assert 1000 < leak["count"] < 300_000 and "ledger is full" in done.results[0]["error"]


def test_a_ledger_that_cannot_be_made_is_named_as_the_cause():
    done = pile(1, prefix=("prlimit", "--fsize=100000"))
    assert done.returncode == 3 and "File too large" in done.output and "never used" not in done.output


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ledger")
    program = watching.linked("../tracer/pile.c")
    subprocess.run([program, "50"], env=preload_environment(folder, [], os.environ), check=True)
    (path,) = ledger_files(folder)
    return path


def copy(ledger, target):
    subprocess.run(["cp", "--sparse=always", ledger, target], check=True)
    os.truncate(target, layout.LOG_END + 2**24)
    return target


def judged(path):
    ledger = LedgerFile(path)
    with ledger.reading():
        return judge_watched(ledger, Scanned(), Ending(exit_code=0), None)


def test_an_undamaged_ledger_is_read(ledger):
    assert [(f.resource, f.count) for f in judged(ledger).findings if f.fails] == [("OrtMemoryInfo", 50)]


@pytest.mark.parametrize(
    "size", [0, 4, 5000, layout.LEDGER_HEADER.itemsize + 100, layout.LOG_END, layout.LOG_END + 10]
)
def test_a_truncated_ledger_is_a_clear_error(ledger, tmp_path, size):
    path = copy(ledger, tmp_path / "cut.ledger")
    os.truncate(path, size)
    with pytest.raises(UsageError, match=r"cut\.ledger cannot be read"):
        judged(path)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_corrupt_ledger_gives_a_result_or_a_clear_error(ledger, tmp_path, data):
    path = copy(ledger, tmp_path / "bad.ledger")
    log_end = int(LedgerFile(ledger).header["log_used"]) * layout.LOG_UNIT
    regions = [(8, 64), (64, layout.LEDGER_HEADER.fields["threads"][1]), (log_end - 2000, log_end)]
    start, end = data.draw(st.sampled_from([*regions, (layout.LOG_END, layout.LOG_END + 2**20)]))
    with open(path, "r+b") as file:
        for _ in range(data.draw(st.integers(1, 20))):
            file.seek(data.draw(st.integers(start, end - 1)))
            file.write(data.draw(st.binary(min_size=1, max_size=64)))
    try:
        assert judged(path).verdict in ("clean", "failed", "inconclusive")
    except UsageError as error:
        assert "bad.ledger cannot be read" in str(error)
