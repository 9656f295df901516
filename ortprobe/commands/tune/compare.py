"""Measures every setting on one mix of shapes, in rounds."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

import psutil

from ortprobe.api.errors import model_name
from ortprobe.commands.tune.digests import agree, digest_value
from ortprobe.commands.tune.results import (
    DEFAULT,
    SECONDS_FOR_TWO_ROUNDS,
    Measurement,
    OnProgress,
    Tuning,
    settings_for,
)
from ortprobe.probes.ranges import Range, Sizes, check_ranges, guess_ranges, largest, left_out, mix
from ortprobe.probes.search import search_for_inputs, search_note
from ortprobe.probes.workload import Outcome, RunPlan, Setting, Workload, run_in_turns
from ortprobe.report.changes import NO_FOLDING, NO_PATTERNS, SHRINKAGE
from ortprobe.report.languages import Language
from ortprobe.report.setting_lines import usable

# Python, numpy and ORT take less. A process with more, beyond twice the model's file, has made weights.
_WITHOUT_WEIGHTS = 100_000_000
# Over a whole mix, the hungriest setting takes about twice what one run of the largest shape does.
_FOOTPRINT = 2
# ORT's threads wait for each other, so a run is slowed as soon as other programs take part of one CPU.
_BUSY = 0.2


def compare(
    workload: Workload,
    language: Language,
    given: Sequence[Range],
    shape_count: int,
    round_count: int | None,
    progress: OnProgress,
) -> Tuning:
    """Measures the settings that `language` can have. If the default fails, this raises.

    `given` are the user's ranges. Without a `round_count`, the time that a round takes decides.
    """
    settings = settings_for(language, workload.concurrency)
    total = len(settings) * (1 + 2 * shape_count)
    progress(0, total, "loading")
    outcome = _run_default(workload, [])
    outcome.check()
    loaded = outcome.loaded
    assert loaded
    has_folded = loaded.rss > _WITHOUT_WEIGHTS + 2 * workload.model.stat().st_size
    if has_folded and NO_FOLDING.works_in(loaded.runtime.version):
        settings.append(Setting(tuple(usable((NO_FOLDING, NO_PATTERNS, SHRINKAGE), language))))
    check_ranges(given, loaded.inputs, model_name(workload.model), workload.inputs)
    is_guessed = not given and not workload.inputs
    ranges = guess_ranges(loaded.inputs) if is_guessed else list(given)
    progress(0, total, "trying the largest shape")  # so that a range that cannot fit costs one run
    outcome, notes = _run_default(workload, [largest(ranges)]), []
    if outcome.failure and outcome.failure.kind == "run":
        progress(0, total, "searching for inputs")
        if found := search_for_inputs(workload, largest(given)):
            ranges = [each for each in ranges if not found.dims.keys() & each.names]
            ranges += [Range((name,), range(size, size + 1)) for name, size in found.dims.items()]
            workload = replace(workload, values=found.values)
            outcome = _run_default(workload, [largest(ranges)])
            notes.append(search_note(found))
    outcome.check()

    shapes = mix(ranges, shape_count)
    rounds = _Rounds(workload, settings, shapes, _FOOTPRINT * outcome.runs[0].peak, progress)
    started, others_before = time.monotonic(), _cpu_seconds_of_others()
    rounds.run(round_count or 1)
    if round_count is None and 2 * (time.monotonic() - started) <= SECONDS_FOR_TWO_ROUNDS:
        rounds.run(1)
    capacity = (time.monotonic() - started) * len(os.sched_getaffinity(0))
    others_share = min((_cpu_seconds_of_others() - others_before) / capacity, 1)

    measurements = rounds.measurements()
    if is_guessed and ranges:
        notes.append("the ranges are guesses; give those that you serve with --dim NAME=LOW..HIGH")
    if not workload.inputs and (names := left_out(ranges, loaded.inputs)):
        notes.append(f"one guessed size was used for {', '.join(names)}; vary each with --dim NAME=LOW..HIGH")
    if measurements[0].outputs_agree is None:
        notes.append("the model's outputs vary from run to run, so they were not compared")
    if names := [n for n in os.environ if n.startswith("MALLOC_") or n in ("GLIBC_TUNABLES", "LD_PRELOAD")]:
        notes.append(f"every setting, the default too, ran with your {', '.join(sorted(names))}")
    if others_share > _BUSY:
        notes.append(f"other programs used {others_share:.0%} of the CPUs, so the latencies are rough")
    return Tuning(
        model=str(workload.model),
        runtime=loaded.runtime,
        language=language,
        ranges=ranges,
        shapes=shapes,
        concurrency=workload.concurrency,
        rounds=rounds.count,
        measurements=measurements,
        failed=rounds.failed,
        notes=notes,
    )


def _run_default(workload: Workload, shapes: Sequence[Sizes]) -> Outcome:
    return run_in_turns([RunPlan(workload, DEFAULT, shapes, workload.memory_limit())])[0]


def _cpu_seconds_of_others() -> float:
    """The time that our CPUs have worked for other programs. A child is ours once it has been waited for."""
    ours = os.sched_getaffinity(0)
    cpus = [times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in ours]
    return sum(each.user + each.nice + each.system + each.steal for each in cpus) - sum(os.times()[:4])


class _Rounds:
    """Runs rounds: in each, every setting runs the mix in a new process. `footprint` is the room for one."""

    def __init__(
        self,
        workload: Workload,
        settings: Sequence[Setting],
        shapes: list[Sizes],
        footprint: int,
        progress: OnProgress,
    ) -> None:
        self._workload, self._shapes, self._footprint, self._progress = workload, shapes, footprint, progress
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
                limit = self._workload.memory_limit()
                fit = max(limit // self._footprint, 1)
                self._run(
                    [
                        RunPlan(self._workload, each, self._shapes, limit, digest_value)
                        for each in waiting[:fit]
                    ]
                )
                del waiting[:fit]

    def _run(self, plans: list[RunPlan]) -> None:
        for outcome in run_in_turns(plans, self._on_turn):
            setting = outcome.plan.setting
            if setting == DEFAULT:
                outcome.check()  # without it there is nothing to compare with
            if outcome.failure:
                self.failed[setting.name] = outcome.describe_failure()
                del self._outcomes[setting]
            else:
                self._outcomes[setting].append(outcome)

    def _on_turn(self, plan: RunPlan) -> None:
        self._total = max(self._total, self._done + 1)  # a plan may be run again
        self._progress(self._done, self._total, f"round {self.count}: {plan.setting.name}")
        self._done += 1

    def measurements(self) -> list[Measurement]:
        reference = self._outcomes[DEFAULT][0]
        return [summarise(each, found, self._shapes, reference) for each, found in self._outcomes.items()]


def summarise(
    setting: Setting, outcomes: Sequence[Outcome], shapes: Sequence[Sizes], reference: Outcome
) -> Measurement:
    """Reduces a setting's `outcomes`, one for each round, to its figures. `reference` is the default's."""
    first_runs = [reference.runs[shapes.index(shape)] for shape in shapes]

    def agrees(outcome: Outcome) -> bool:
        return all(agree(a.outputs, b.outputs) for a, b in zip(first_runs, outcome.runs, strict=True))

    def best_time(shape: Sizes) -> float:
        return min(s.seconds for o in outcomes for s, of in zip(o.runs, shapes, strict=True) if of == shape)

    return Measurement(
        setting,
        peak_rss=max(run.peak for outcome in outcomes for run in outcome.runs),
        # In the mix's second half, every shape has been seen.
        idle_rss=statistics.median_high(s.rss for o in outcomes for s in o.runs[len(shapes) // 2 :]),
        # A plain mean would be little more than the time of the largest shape.
        latency=statistics.geometric_mean(map(best_time, shapes)),
        loaded_rss=max(outcome.loaded.rss for outcome in outcomes if outcome.loaded),
        outputs_agree=all(map(agrees, outcomes)) if agrees(reference) else None,
    )
