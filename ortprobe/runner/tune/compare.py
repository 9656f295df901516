"""Measures every setting on one mix, in rounds."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ortprobe.analysis.tune.results import Measurement, Range, Tuning
from ortprobe.analysis.tune.settings import DEFAULT, Setting
from ortprobe.bindings.load_errors import model_name
from ortprobe.runner.tune import failures, mix
from ortprobe.runner.tune.digests import agree
from ortprobe.runner.tune.jobs import Job, Loaded, Workload
from ortprobe.runner.tune.mix import Shape
from ortprobe.runner.tune.other_load import OtherLoad
from ortprobe.runner.tune.process import Outcome, run_job
from ortprobe.util.available_memory import available_memory

# Other work on the machine only ever adds time, so a second round makes latencies better. It is run if both
# fit in this many seconds, which is about as long as anyone watches a progress bar.
_PATIENCE = 120
# The rest is for other programs, the files that they have cached, and the time that it takes to stop a child.
_SHARE_OF_MEMORY = 0.75
# With half of the CPUs taken, settings that are equally fast were timed 1.5 times apart.
_BUSY = 0.2

# Runs done, runs in all, and the name of what is running.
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
    total = len(settings) * 2 * options.shapes
    progress(0, total, "loading")
    loaded = _try_default(workload, [], options)
    mix.check_ranges(options.ranges, loaded.inputs, model_name(workload.model))
    guess = not options.ranges and not workload.inputs
    ranges = mix.guess_ranges(loaded.inputs) if guess else list(options.ranges)
    progress(0, total, "trying the largest shape")  # so that a range that cannot fit costs one run
    _try_default(workload, [mix.largest(ranges)], options)

    shapes = mix.mix(ranges, options.shapes)
    rounds = _Rounds(workload, settings, shapes, options, progress)
    started, others = time.monotonic(), OtherLoad()
    rounds.run(options.rounds or 1)
    if options.rounds is None and 2 * (time.monotonic() - started) <= _PATIENCE:
        rounds.run(1)

    measurements = rounds.measurements()
    notes = _notes(workload, ranges, guess, loaded, measurements[0])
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


def _job(workload: Workload, setting: Setting, shapes: Sequence[Shape], options: Options) -> Job:
    limit = int(_SHARE_OF_MEMORY * available_memory())
    return Job(workload, setting, shapes, min(limit, options.max_memory or limit))


def _try_default(workload: Workload, shapes: Sequence[Shape], options: Options) -> Loaded:
    job = _job(workload, DEFAULT, shapes, options)
    outcome = run_job(job, options.timeout)
    if outcome.failure:
        raise failures.error(job, outcome, options.max_memory)
    assert outcome.loaded
    return outcome.loaded


class _Rounds:
    """In a round, each setting runs the whole mix in a new process. They take turns, to be timed fairly."""

    def __init__(
        self,
        workload: Workload,
        settings: Sequence[Setting],
        shapes: list[Shape],
        options: Options,
        progress: OnProgress,
    ) -> None:
        self._workload, self._shapes, self._options, self._progress = workload, shapes, options, progress
        self._outcomes: dict[Setting, list[Outcome]] = {setting: [] for setting in settings}
        self._done = self._total = 0
        self.count = 0
        self.failed: dict[str, str] = {}

    def run(self, count: int) -> None:
        self._total += count * len(self._outcomes) * len(self._shapes)
        for _ in range(count):
            self.count += 1
            for setting in list(self._outcomes):
                self._run(setting)

    def _run(self, setting: Setting) -> None:
        def advance(runs: int = 1) -> None:
            self._done += runs
            self._progress(self._done, self._total, f"round {self.count}: {setting.name}")

        advance(0)
        job = _job(self._workload, setting, self._shapes, self._options)
        outcome = run_job(job, self._options.timeout, advance)
        if not outcome.failure:
            self._outcomes[setting].append(outcome)
        elif setting == DEFAULT:
            raise failures.error(job, outcome, self._options.max_memory)
        else:
            self.failed[setting.name] = failures.describe(job, outcome)
            del self._outcomes[setting]
            advance(len(self._shapes) - len(outcome.steps))

    def measurements(self) -> list[Measurement]:
        reference = self._outcomes[DEFAULT][0]
        return [
            summarise(each, outcomes, self._shapes, reference) for each, outcomes in self._outcomes.items()
        ]


def summarise(
    setting: Setting, outcomes: Sequence[Outcome], shapes: Sequence[Shape], reference: Outcome
) -> Measurement:
    """Idle memory is from the mix's second half, after every shape. `reference` is the default's outcome."""
    first_runs = [reference.steps[shapes.index(shape)] for shape in shapes]

    def agrees(outcome: Outcome) -> bool:
        return all(agree(a.outputs, b.outputs) for a, b in zip(first_runs, outcome.steps, strict=True))

    def best_time(shape: Shape) -> float:
        return min(s.seconds for o in outcomes for s, of in zip(o.steps, shapes, strict=True) if of == shape)

    return Measurement(
        setting,
        peak_rss=max(outcome.steps[-1].peak for outcome in outcomes),
        idle_rss=statistics.median_high(s.rss for o in outcomes for s in o.steps[len(shapes) // 2 :]),
        latency=statistics.mean(map(best_time, shapes)),
        loaded_rss=max(outcome.loaded.rss for outcome in outcomes if outcome.loaded),
        outputs_agree=all(map(agrees, outcomes)) if agrees(reference) else None,
    )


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
