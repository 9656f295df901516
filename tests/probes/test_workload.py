"""The untraced children that run a model on shapes."""

import dataclasses

import pytest
from support import build, models, pasting

from ortprobe.api.search import find_library
from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.probes.workload import RunPlan, Setting, Workload, run_in_turns
from ortprobe.report.changes import NO_ARENA, SHRINKAGE


def test_settings_that_do_not_fit_together_run_alone_and_one_failure_spares_the_rest(tmp_path):
    model = models.save(pasting.attention(), tmp_path / "model.onnx")
    plan = RunPlan(Workload(find_library(), model, threads=1), Setting(), [{"rows": 4000}], 200_000_000)
    impossible = dataclasses.replace(plan, setting=Setting((NO_ARENA, SHRINKAGE)), shapes=[{"rows": 7}])
    outcomes = run_in_turns([plan, plan, impossible])
    assert [len(each.runs) for each in outcomes] == [1, 1, 0]
    assert outcomes[0].rss + outcomes[1].rss > plan.memory_limit
    assert "failed at rows=7: " in outcomes[2].describe_failure()


@pytest.mark.parametrize(
    ("body", "timeout", "error", "words"),
    [("abort()", 600, UsageError, "SIGABRT"), ("for (;;) pause()", 0.05, InconclusiveError, "than 0.05 s")],
)
def test_a_child_that_dies_or_hangs(tmp_path, body, timeout, error, words):
    source = tmp_path / "ops.c"
    source.write_text(f"#include <stdlib.h>\n#include <unistd.h>\nvoid RegisterCustomOps(void) {{ {body}; }}")
    model = models.save(models.relu(), tmp_path / "model.onnx")
    workload = Workload(find_library(), model, (build.compile_library(source),), timeout=timeout)
    (outcome,) = run_in_turns([RunPlan(workload, Setting(), [], 10**9)])
    with pytest.raises(error, match=words):
        outcome.check()
