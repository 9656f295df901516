"""Words for a child that did not finish."""

from __future__ import annotations

from ortprobe.api.errors import model_name
from ortprobe.commands.tune.jobs import Job
from ortprobe.commands.tune.process import Outcome
from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.text import size


def describe(job: Job, outcome: Outcome) -> str:
    """What happened, to follow the name of a model or a setting."""
    failure = outcome.failure
    assert failure
    when = "while loading"
    if outcome.loaded:
        shape = ", ".join(f"{name}={extent}" for name, extent in job.shapes[len(outcome.steps)].items())
        when = f"at {shape}" if shape else "in a run"
    if failure.kind == "memory":
        reason = failure.problem or f"it needs more than the {size(job.memory_limit)} that it may take"
        return f"does not fit in memory {when}: {reason}"
    return f"failed {when}: {failure.problem}"


def error(job: Job, outcome: Outcome, max_memory: int | None) -> Exception:
    """What to raise when the default fails, which leaves nothing to compare with."""
    failure, workload = outcome.failure, job.workload
    assert failure
    if failure.kind == "refused":
        return UsageError(failure.problem, failure.remedy)
    problem = f"{model_name(workload.model)} {describe(job, outcome)}"
    if failure.kind == "memory":
        remedies = ["narrow the ranges with --dim"] if outcome.loaded and job.shapes[0] else []
        remedies += ["lower --concurrency"] if outcome.loaded and workload.concurrency > 1 else []
        remedies += ["raise --max-memory" if job.memory_limit == max_memory else "make more memory available"]
        return UsageError(problem, ", or ".join(remedies))
    if failure.kind == "run":
        return UsageError(
            problem,
            "give --dim only sizes that the model takes: NAME=LOW..HIGH:STEP keeps to multiples, and "
            "A,B=LOW..HIGH keeps two equal; if it needs real values, pass them with --inputs",
        )
    if failure.kind == "timeout":
        return InconclusiveError(f"{problem}\n  narrow the ranges with --dim, or raise --timeout")
    if not outcome.loaded:
        return UsageError(problem, f"check the model, or try another build than {workload.library}")
    return InconclusiveError(f"{problem}\n  to see where, run: ortprobe check {workload.model}")
