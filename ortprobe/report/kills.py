"""Words a kill or a failed allocation, and gives the advice for a peak."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from ortprobe.report import changes, messages
from ortprobe.report.advice import word_remedies
from ortprobe.report.frames import place
from ortprobe.report.killed import Killed, RunInProgress
from ortprobe.report.languages import language_of
from ortprobe.report.memory import Cause, MemoryCause
from ortprobe.report.outcome import round_size
from ortprobe.text import plural

_MOST_RUNS = 5


class _Remedy(NamedTuple):
    changes: tuple[str, ...]
    lowers: str
    bytes: int


def inputs_text(run: RunInProgress) -> str | None:
    """Such as "input_ids [16, 384], mask [16, 384]"."""
    return ", ".join(f"{name} {shape}" for name, shape in (run.input_shapes or {}).items()) or None


def _run_text(run: RunInProgress) -> str:
    frame, inputs = messages.own_frame(run.stack), inputs_text(run)
    words = [
        "a run" + (f" of {run.model}" if run.model else "") + (f" on {inputs}" if inputs else ""),
        messages.in_node(run.node) if run.node else None,
        f"at {place(frame)}" if frame else None,
    ]
    return ", ".join(filter(None, words))


def _limit_text(killed: Killed) -> str:
    return f"its limit was {round_size(killed.limit)}" if killed.limit else "no limit on its memory was found"


def kill_lines(killed: Killed, *, by_kernel: bool) -> list[str]:
    """Who killed it, and the runs that it was in."""
    who = "the out-of-memory killer did it" if by_kernel else "whether it ran out of memory is not known"
    runs = [f"it was in {_run_text(run)}" for run in killed.runs if not run.refused]
    more = [f"and in {plural(len(runs) - _MOST_RUNS, 'more run')}"] * (len(runs) > _MOST_RUNS)
    return [f"{who}; {_limit_text(killed)}", *runs[:_MOST_RUNS], *more]


def refusal_line(killed: Killed, run: RunInProgress) -> str:
    failed = f"{plural(killed.refusals, 'run')} ran out of memory, and {_limit_text(killed)}"
    return f"{failed}: {round_size(run.refused or 0)} was refused to {_run_text(run)}"


def _dim_flags(dims: dict[str, int]) -> list[str]:
    """The first dimension that can shrink gets a range. That is usually the batch."""
    varied = next((name for name, size in dims.items() if size > 1), None)
    values = (f"{name}={'1..' * (name == varied)}{size}" for name, size in dims.items())
    return [f"--dim {shlex.quote(value)}" for value in values] if varied else []


def _smaller_input(run: RunInProgress, limit: int | None) -> list[str]:
    command = f"ortprobe profile {shlex.quote(run.path or 'MODEL')}"
    flags = ["--dim NAME=LOW..HIGH"] if run.dims is None else _dim_flags(run.dims)
    if not flags:
        return [
            "the model takes no smaller input, so raise the limit or export it for one; "
            f"to see what it needs, and which node sets the peak:\n  {command}"
        ]
    size = f"{limit // 10**6}MB" if limit else "SIZE"
    return [
        "to lower the peak, give it a smaller input: split the batch, or cap the length or the resolution",
        f"to find the largest that fits:\n  {command} {' '.join(flags)} --fit {size}",
    ]


def peak_cause(cause: Cause, runs: Sequence[RunInProgress], size: int, limit: int | None) -> MemoryCause:
    """`runs` are those to blame, largest first, and `size` is how much of their memory was resident.

    Nothing that gives memory back after a run is advised, because these runs never ended.
    """
    first, found = runs[0], language_of(runs[0].stack)
    need = round_size(sum(run.need for run in runs))
    if len(runs) > 1:
        explanation = [f"{len(runs):,} runs asked for {need}; the largest was {_run_text(first)}"]
    else:
        explanation = [f"{need} was asked for by {_run_text(first)}"]
    remedies, settings = _smaller_input(first, limit), []
    if cause == "concurrent-runs":
        turns = _Remedy(("take-turns",), "peak", sum(run.need for run in runs[1:]))
        remedies = [*word_remedies([turns], found), *remedies]
    if 2 * first.pattern >= first.need:
        settings = [changes.NO_PATTERNS.name]
        remedies += [
            f"{round_size(first.pattern)} of it is a memory pattern, which comes on top of what the first "
            f"run of that shape took; to do without: ortprobe watch --apply {settings[0]}"
        ]
    return MemoryCause(cause, "peak", size, explanation, remedies, settings, first.stack, first.node)
