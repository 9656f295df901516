"""Adds to a result how its process was killed or refused memory, and blames the runs that took the memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ortprobe.inputs.dimensions import sizes_in_run
from ortprobe.inputs.files import declared_shapes
from ortprobe.judge.account import NOTABLE_BYTES, OVERLAP
from ortprobe.judge.stacks import whole_stacks
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.runs import RecordedRun, refused_run, runs_in_progress
from ortprobe.measure.scope import name_addresses
from ortprobe.report import kills
from ortprobe.report.data import Result
from ortprobe.report.killed import Killed, RunInProgress
from ortprobe.report.memory import Cause, Memory, MemoryCause

# Runs are to blame if together they need this share of the process. A server that leaks is usually killed in
# a small run, which a smaller input would not have saved.
LEAST_SHARE = 0.1
_OF_RUNS: tuple[Cause, ...] = ("larger-input", "large-tensor", "concurrent-runs", "runs-in-progress")


class Kill(NamedTuple):
    """`by_kernel`: the out-of-memory killer is known to have done it."""

    by_kernel: bool
    limit: int | None


def with_kill(result: Result, ledger: Ledger, kill: Kill | None, limit: int | None) -> Result:
    """The result of a watched process, with its `kill` and any failed allocation. `limit` is its cgroup's."""
    refused = refused_run(ledger)
    if not (kill or refused):
        return result
    if not kill:
        limit = int(ledger.header["refused_under"]) or limit
    runs = _completed([*(runs_in_progress(ledger) if kill else ()), *refused])
    out_of_memory = (kill.by_kernel if kill else True) or None
    result = replace(result, killed=Killed(out_of_memory, limit, runs, int(ledger.header["refused_runs"])))
    return _explained(result, kill)


def with_later_kill(result: Result, runs: Sequence[RecordedRun], kill: Kill) -> Result:
    """The last result of a process that was killed later, together with its watch."""
    killed = Killed(kill.by_kernel or None, kill.limit, _completed(runs))
    return _explained(replace(result, killed=killed), kill)


def _completed(recorded: Sequence[RecordedRun]) -> list[RunInProgress]:
    stacks = whole_stacks([each.site for each in recorded], name_addresses)
    declared = {path: declared_shapes(Path(path)) for path in {run.path for run, _ in recorded} if path}
    runs = []
    for run, site in recorded:
        dims = sizes_in_run(declared[run.path], run.input_shapes) if run.path and run.input_shapes else None
        runs.append(replace(run, stack=stacks[site], dims=dims))
    return sorted(runs, key=lambda run: -run.need)


def _explained(result: Result, kill: Kill | None) -> Result:
    killed, memory = result.killed, result.memory
    assert killed is not None
    lines = kills.kill_lines(killed, by_kernel=kill.by_kernel) if kill else []
    lines += [kills.refusal_line(killed, run) for run in killed.runs if run.refused]
    if runs := _to_blame(killed.runs, memory.peak.rss if memory else killed.limit or 0):
        overlap = sum(run.need for run in runs if not run.refused) >= OVERLAP * runs[0].need
        cause = kills.peak_cause("concurrent-runs" if overlap else "larger-input", runs, 0, killed.limit)
        if memory:
            result = replace(result, memory=_blaming(memory, runs, cause))
        else:
            lines += cause.advice
        if result.model in (None, runs[0].model):
            result = replace(result, input_shapes=runs[0].input_shapes)
    if result.error is None:
        return replace(result, notes=[*lines, *result.notes])
    return replace(result, error="\n".join([result.error, *lines]))


def _to_blame(runs: Sequence[RunInProgress], process: int) -> list[RunInProgress]:
    total = sum(run.need for run in runs)
    if total < max(NOTABLE_BYTES, LEAST_SHARE * process):
        return []
    return [run for run in runs if run.need >= LEAST_SHARE * runs[0].need]


def _blaming(memory: Memory, runs: Sequence[RunInProgress], cause: MemoryCause) -> Memory:
    """Puts `cause` in the place of those about these models' runs, which knew only runs that had ended."""
    largest = {run.model: run for run in reversed(runs)}
    earlier = {session.largest_run for session in memory.sessions if session.model in largest}
    earlier |= {(), *(run.stack for run in runs)}
    others = [each for each in memory.causes if not (each.cause in _OF_RUNS and each.stack in earlier)]
    room = memory.peak.rss - sum(each.bytes for each in others)
    size = max(min(sum(run.bytes for run in runs), room), 0)
    sessions = [
        replace(session, largest_input=kills.inputs_text(run), largest_run=run.stack)
        if (run := largest.get(session.model))
        else session
        for session in memory.sessions
    ]
    causes = sorted([replace(cause, bytes=size), *others], key=lambda each: -each.bytes)
    return replace(memory, sessions=sessions).with_causes(causes)
