"""The parts of `tune`: its mix, its comparison of outputs, its sums and its child processes."""

import dataclasses

import numpy as np
import pytest
from support import build, models, pasting

from ortprobe.api.search import find_library
from ortprobe.commands.tune import failures, mix
from ortprobe.commands.tune.digests import agree, digest
from ortprobe.commands.tune.jobs import Job, Loaded, Step, Workload
from ortprobe.commands.tune.process import Outcome
from ortprobe.commands.tune.results import Range
from ortprobe.commands.tune.settings import DEFAULT, Setting
from ortprobe.commands.tune.summary import summarise
from ortprobe.commands.tune.turns import run_in_turns
from ortprobe.errors import UsageError
from ortprobe.inputs.types import ValueInfo
from ortprobe.report.changes import NO_ARENA, SHRINKAGE
from ortprobe.system.linux import cgroup_room


def test_the_mix_covers_its_ranges_twice():
    ranges = [Range(("a", "b"), range(32, 3201, 32)), Range(("c",), range(1, 17))]
    shapes = mix.mix(ranges, 10)
    first, second = ([(s["a"], s["c"]) for s in half] for half in (shapes[:10], shapes[10:]))
    assert shapes == mix.mix(ranges, 10)
    assert sorted(first) == sorted(second)
    assert len(set(first)) == 10
    assert min(first)[0] == 32
    assert first[0] == min(first, key=lambda sizes: sizes[0] ** 2 * sizes[1])
    assert max(first) == (3200, 16)
    assert all(s["a"] == s["b"] and s["a"] % 32 == 0 and 1 <= s["c"] <= 16 for s in shapes)


@pytest.mark.parametrize(
    ("shape", "guessed", "fixed"),
    [
        (("batch", "seq_len", None), ["batch=1..8", "seq_len=8..128"], ["x:2"]),
        (("batch", "seq", "past_seq + 1"), ["batch=1..8"], ["seq", "past_seq"]),
        ((1, 3, "height"), [], ["height"]),
    ],
)
def test_guessed_ranges(shape, guessed, fixed):
    inputs = [ValueInfo("x", "tensor", "float32", shape)]
    ranges = mix.guess_ranges(inputs)
    assert (list(map(str, ranges)), mix.left_out(ranges, inputs)) == (guessed, fixed)


def test_a_dimension_has_one_range():
    with pytest.raises(UsageError, match="more than one range"):
        mix.check_ranges([Range(("n",), range(1, 3))] * 2, [], "model", None)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


FLOATS = np.linspace(-1, 1, 10_000, dtype="f")


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (FLOATS, FLOATS + 5e-4, True),
        (FLOATS, FLOATS + 2e-3, False),
        (FLOATS, changed(FLOATS, 3, 1), False),  # not among the samples
        (FLOATS, changed(FLOATS, 3, np.nan), False),
        (changed(FLOATS, 0, np.nan), changed(FLOATS, 0, np.nan), True),
        (FLOATS, FLOATS.reshape(100, 100), False),
        (np.arange(9999), changed(np.arange(9999), 3, 4), False),
        (np.array(["a"], object), np.array(["b"], object), False),
        ([{"cat": 0.5}], [{"cat": 0.5001}], True),
        ([{"cat": 0.5}], [{"dog": 0.5}], False),
        (np.empty((0, 3)), np.empty((0, 3)), True),
    ],
)
def test_which_outputs_agree(one, other, same):
    assert agree(list(digest(one)), list(digest(other))) == same


def outcome(seconds=(1, 1, 1, 1), rss=(0, 0, 0, 0), outputs=(1, 2, 2, 1)):
    digests = [list(digest(np.array(value))) for value in outputs]
    return Outcome(Loaded(None, (), 5, 5), list(map(Step, seconds, rss, [90] * 4, digests)))


def test_the_numbers_of_a_setting():
    shapes = [{"n": 1}, {"n": 2}, {"n": 2}, {"n": 1}]
    rounds = [outcome((9, 9, 8, 9), (70, 70, 10, 20)), outcome((9, 9, 9, 2), (70, 70, 20, 80))]
    found = summarise(DEFAULT, rounds, shapes, outcome())
    assert (found.peak_rss, found.idle_rss, found.latency) == (90, 20, pytest.approx(4))
    assert found.outputs_agree is True
    odd = outcome(outputs=(1, 2, 2, 3))
    assert summarise(DEFAULT, [outcome(), odd], shapes, outcome()).outputs_agree is False
    assert summarise(DEFAULT, [odd], shapes, odd).outputs_agree is None


def test_settings_that_do_not_fit_together_run_alone_and_one_failure_spares_the_rest(tmp_path):
    model = models.save(pasting.attention(), tmp_path / "model.onnx")
    job = Job(Workload(find_library(), model, (), None, 1, 1), DEFAULT, [{"rows": 4000}], 200_000_000)
    impossible = dataclasses.replace(job, setting=Setting((NO_ARENA, SHRINKAGE)), shapes=[{"rows": 7}])
    outcomes = run_in_turns([job, job, impossible], 600, lambda job: None)
    assert [len(each.steps) for each in outcomes] == [1, 1, 0]
    assert outcomes[0].steps[0].rss + outcomes[1].steps[0].rss > job.memory_limit
    assert "failed at rows=7: " in failures.describe(impossible, outcomes[2])


@pytest.mark.parametrize(
    ("body", "timeout", "words"),
    [("abort()", 600, "SIGABRT"), ("for (;;) pause()", 0.05, "more than 0.05 s")],
)
def test_a_child_that_dies_or_hangs(tmp_path, body, timeout, words):
    source = tmp_path / "ops.c"
    source.write_text(f"#include <stdlib.h>\n#include <unistd.h>\nvoid RegisterCustomOps(void) {{ {body}; }}")
    model = models.save(models.relu(), tmp_path / "model.onnx")
    job = Job(
        Workload(find_library(), model, (build.compile_library(source),), None, 1, 1), DEFAULT, [], 10**9
    )
    (found,) = run_in_turns([job], timeout, lambda job: None)
    assert words in str(failures.error(job, found, None))


@pytest.mark.parametrize(
    ("membership", "folder", "names", "stat"),
    [
        ("0::/a/b", "a", ("memory.max", "memory.current"), "inactive_file 30"),
        (
            "5:cpu:/\n4:memory:/a/b",
            "memory/a",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "inactive_file 1\ntotal_inactive_file 30",
        ),
    ],
)
def test_the_limit_of_a_parent_cgroup_counts(tmp_path, membership, folder, names, stat):
    (tmp_path / folder / "b").mkdir(parents=True)
    files = {names[0]: "1000", names[1]: "400", "memory.stat": stat, f"b/{names[0]}": "max"}
    for name, text in files.items():
        (tmp_path / folder / name).write_text(text)
    assert list(cgroup_room(membership, tmp_path)) == [630]
