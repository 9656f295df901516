"""Measures every setting on one mix, in rounds."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ortprobe.api.errors import model_name
from ortprobe.commands.tune import failures, mix, other_inputs
from ortprobe.commands.tune.jobs import Job, Loaded, Workload
from ortprobe.commands.tune.mix import Shape
from ortprobe.commands.tune.other_load import OtherLoad
from ortprobe.commands.tune.process import Outcome
from ortprobe.commands.tune.results import Measurement, Range, Tuning
from ortprobe.commands.tune.settings import DEFAULT, Setting
from ortprobe.commands.tune.summary import summarise
from ortprobe.commands.tune.turns import run_in_turns
from ortprobe.system.linux import available_memory

# Other work on the machine only ever adds time, so a second round makes latencies better. It is run if both
# fit in this many seconds, which is about as long as anyone watches a progress bar.
_PATIENCE = 120
# The rest is for other programs, the files that they have cached, and the time that it takes to stop a child.
_SHARE_OF_MEMORY = 0.75
# Over a whole mix, the hungriest setting takes about twice what one run of the largest shape does.
_FOOTPRINT = 2
# ORT's threads wait for each other, so a run is slowed as soon as other programs take part of one CPU.
_BUSY = 0.2

# Turns done, turns in all, and the name of what is running.
OnProgress = Callable[[int, int, str], None]


@dataclass(frozen=True)
class Options:
    """`rounds` and `max_memory` are None where `tune` is to choose."""

    ranges: Sequence[Range]
    shapes: int
    rounds: int | None
    max_memory: int | None
    timeout: float


def compare(
    workload: Workload, settings: Sequence[Setting], options: Options, progress: OnProgress
) -> Tuning:
    """`settings` starts with the default. If that one fails, this raises; others are listed as failed."""
    total = len(settings) * (1 + 2 * options.shapes)
    progress(0, total, "loading")
    loaded = _try_default(workload, [], options).loaded
    assert loaded
    mix.check_ranges(options.ranges, loaded.inputs, model_name(workload.model), workload.inputs)
    guess = not options.ranges and not workload.inputs
    ranges = mix.guess_ranges(loaded.inputs) if guess else list(options.ranges)
    progress(0, total, "trying the largest shape")  # so that a range that cannot fit costs one run
    job, outcome = _run_default(workload, [mix.largest(ranges)], options)
    searched = []
    if outcome.failure and outcome.failure.kind == "run":
        progress(0, total, "searching for inputs")
        if found := other_inputs.find(workload, options.ranges, options.timeout):
            ranges = [each for each in ranges if not found.dims.keys() & each.names]
            ranges += [Range((name,), range(size, size + 1)) for name, size in found.dims.items()]
            workload = replace(workload, values=found.values)
            job, outcome = _run_default(workload, [mix.largest(ranges)], options)
            searched = [other_inputs.note(found)]
    if outcome.failure:
        raise failures.error(job, outcome, options.max_memory)
    (trial,) = outcome.steps

    shapes = mix.mix(ranges, options.shapes)
    rounds = _Rounds(workload, settings, shapes, _FOOTPRINT * trial.peak, options, progress)
    started, others = time.monotonic(), OtherLoad()
    rounds.run(options.rounds or 1)
    if options.rounds is None and 2 * (time.monotonic() - started) <= _PATIENCE:
        rounds.run(1)

    measurements = rounds.measurements()
    notes = searched + _notes(workload, ranges, guess, loaded, measurements[0])
    if (share := others.share()) > _BUSY:
        notes.append(f"other programs used {share:.0%} of the CPUs, so the latencies are rough")
    return Tuning(
        model=str(workload.model),
        runtime=loaded.runtime,
        ranges=ranges,
        shapes=shapes,
        concurrency=workload.concurrency,
        rounds=rounds.count,
        measurements=measurements,
        failed=rounds.failed,
        notes=notes,
    )


def _memory_limit(options: Options) -> int:
    limit = int(_SHARE_OF_MEMORY * available_memory())
    return min(limit, options.max_memory or limit)


def _run_default(workload: Workload, shapes: Sequence[Shape], options: Options) -> tuple[Job, Outcome]:
    job = Job(workload, DEFAULT, shapes, _memory_limit(options))
    (outcome,) = run_in_turns([job], options.timeout, lambda job: None)
    return job, outcome


def _try_default(workload: Workload, shapes: Sequence[Shape], options: Options) -> Outcome:
    job, outcome = _run_default(workload, shapes, options)
    if outcome.failure:
        raise failures.error(job, outcome, options.max_memory)
    return outcome


class _Rounds:
    """In a round, each setting runs the whole mix in a new process. `footprint` is the room for one."""

    def __init__(
        self,
        workload: Workload,
        settings: Sequence[Setting],
        shapes: list[Shape],
        footprint: int,
        options: Options,
        progress: OnProgress,
    ) -> None:
        self._workload, self._shapes, self._footprint = workload, shapes, footprint
        self._options, self._progress = options, progress
        self._outcomes: dict[Setting, list[Outcome]] = {setting: [] for setting in settings}
        self._done = self._total = 0
        self.count = 0
        self.failed: dict[str, str] = {}

    def run(self, count: int) -> None:
        self._total += count * len(self._outcomes) * (1 + len(self._shapes))
        for _ in range(count):
            self.count += 1
            waiting = list(self._outcomes)
            while waiting:
                limit = _memory_limit(self._options)
                fit = max(limit // self._footprint, 1)
                self._run([Job(self._workload, setting, self._shapes, limit) for setting in waiting[:fit]])
                del waiting[:fit]

    def _run(self, jobs: list[Job]) -> None:
        for job, outcome in zip(jobs, run_in_turns(jobs, self._options.timeout, self._on_turn), strict=True):
            if not outcome.failure:
                self._outcomes[job.setting].append(outcome)
            elif job.setting == DEFAULT:
                raise failures.error(job, outcome, self._options.max_memory)
            else:
                self.failed[job.setting.name] = failures.describe(job, outcome)
                del self._outcomes[job.setting]

    def _on_turn(self, job: Job) -> None:
        self._total = max(self._total, self._done + 1)  # a job may be run again
        self._progress(self._done, self._total, f"round {self.count}: {job.setting.name}")
        self._done += 1

    def measurements(self) -> list[Measurement]:
        reference = self._outcomes[DEFAULT][0]
        return [summarise(each, found, self._shapes, reference) for each, found in self._outcomes.items()]


def _notes(
    workload: Workload, ranges: Sequence[Range], guessed: bool, loaded: Loaded, default: Measurement
) -> list[str]:
    notes = []
    if guessed and ranges:
        notes.append("the ranges are guesses; give those that you serve with --dim NAME=LOW..HIGH")
    if not workload.inputs and (names := mix.left_out(ranges, loaded.inputs)):
        notes.append(f"one guessed size was used for {', '.join(names)}; vary each with --dim NAME=LOW..HIGH")
    if default.outputs_agree is None:
        notes.append("the model's outputs vary from run to run, so they were not compared")
    if names := [n for n in os.environ if n.startswith("MALLOC_") or n in ("GLIBC_TUNABLES", "LD_PRELOAD")]:
        notes.append(f"every setting, the default too, ran with your {', '.join(sorted(names))}")
    return notes
