"""`probe`: repeats a step until the answer is exact."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any

import psutil

from ortprobe.analysis import repeated
from ortprobe.analysis.growth import QUIET, trend
from ortprobe.analysis.rss_notes import process_notes
from ortprobe.measure.scope import Policy, Scope
from ortprobe.measure.steps import Step, checked
from ortprobe.model.report import Phase, Point, Report
from ortprobe.model.snapshot import Key, Recording, Snapshot, Totals
from ortprobe.tracer import attach
from ortprobe.util.errors import UsageError

# The first run of a session plans its memory, and the second allocates by that plan.
_WARMUP = 2
_MOST_SAMPLES = 256
# At these iterations a doubtful run stops, if it has taken this many seconds. By 80, a cache of up to 60
# entries has shown that it is bounded; the earlier stops are for steps that take most of a second.
_CHECKPOINTS = {QUIET: 60.0, 12: 60.0, 16: 40.0, 32: 25.0, 80: 1.0, 160: 1.0, _MOST_SAMPLES: 0.0}
# Running longer must not take the machine down.
_MOST_GROWTH = 2 << 30


class _Sampler:
    def __init__(self) -> None:
        self.tracer = attach()
        self.steps = 0
        self.timeline: list[Point] = []
        self.totals: list[Totals] = []
        self.series: dict[Key, list[tuple[int, int]]] = {}
        self.samples = 0
        self._latest = Snapshot()
        self._process = psutil.Process()

    def _totals(self) -> Totals:
        memory = self._process.memory_info()
        return Totals(
            memory.rss, memory.rss - memory.shared, self._process.num_fds(), self._process.num_threads()
        )

    def mark(self, phase: Phase) -> None:
        """A point for the plot alone."""
        totals = self._totals()
        self.totals = self.totals or [totals]
        self.timeline.append(Point(self.steps, phase, *self.tracer.totals(), totals.rss))

    def look(self, phase: Phase) -> Snapshot:
        # Python's reference cycles can hold ORT's memory.
        gc.collect()
        self.tracer.scan()
        self.tracer.refresh()
        snapshot, totals = self.tracer.tables.snapshot(), self._totals()
        self.totals.append(totals)
        self.timeline.append(Point(self.steps, phase, snapshot.handles, snapshot.bytes, totals.rss))
        self.tracer.next_epoch()
        return snapshot

    def begin_series(self, snapshot: Snapshot) -> None:
        self._latest = snapshot

    def sample(self) -> Snapshot:
        now, before = self.look("run"), self._latest
        self.samples += 1
        for key in now.changed_since(before):
            self.series.setdefault(key, [before.amount(key)] * self.samples)
        for key, values in self.series.items():
            values.append(now.amount(key))
        self._latest = now
        return now

    def lost(self, keys: set[Key], epoch: int) -> set[Key]:
        heap = [key for key in keys if self.tracer.group(key).site.resource == "heap"]
        return self.tracer.lost(heap, epoch) if heap else set()


def _until_exact(sampler: _Sampler, step: Step, first: Snapshot, epoch: int) -> tuple[Snapshot, set[Key]]:
    started, lost = time.monotonic(), set[Key]()
    while True:
        step()
        sampler.steps += 1
        now = sampler.sample()
        if sampler.samples < QUIET:
            continue
        rising = repeated.unsettled(sampler.series, sampler.samples)
        if not rising or now.bytes - first.bytes > _MOST_GROWTH or sampler.tracer.full:
            return now, lost
        if sampler.samples not in _CHECKPOINTS:
            continue
        lost |= sampler.lost({key for key, found in rising.items() if found.steady}, epoch)
        doubtful = repeated.doubtful(rising, now, lost, sampler.tracer.group)
        slowing = any(rising[key].slowing(sampler.samples) for key in doubtful)
        patience = _CHECKPOINTS[sampler.samples] * (10 if slowing else 1)
        if not doubtful or time.monotonic() - started >= patience:
            return now, lost


def _exactly(sampler: _Sampler, step: Step, iterations: int, epoch: int) -> tuple[Snapshot, set[Key]]:
    stride = -(-iterations // _MOST_SAMPLES)
    for remaining in range(iterations - 1, -1, -1):
        step()
        sampler.steps += 1
        if remaining % stride == 0 and iterations - remaining < stride:
            sampler.begin_series(sampler.look("run"))
        elif remaining % stride == 0:
            now = sampler.sample()
    trends = {key: trend(values) for key, values in sampler.series.items()}
    return now, sampler.lost({key for key, found in trends.items() if len(found.rises) >= 2}, epoch)


@contextmanager
def _old_objects_set_aside() -> Iterator[None]:
    """Keeps the collection before each sample from walking all that the process had already."""
    if gc.get_freeze_count():
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _check_number(name: str, value: object, least: int) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
    if value is not None and not whole:
        raise UsageError(f"{name} is {value!r}", f"give a whole number of at least {least}, or leave it out")


def record(
    probe: AbstractContextManager[Step], iterations: int | None = None, warmup: int | None = None
) -> Recording:
    """Entering `probe` sets up and gives the step; leaving it tears down."""
    _check_number("iterations", iterations, 1)
    _check_number("warmup", warmup, 0)
    sampler = _Sampler()
    sampler.mark("set-up")
    with probe as step, _old_objects_set_aside():
        sampler.mark("set-up")
        for _ in range(_WARMUP if warmup is None else warmup):
            if sampler.steps:
                sampler.mark("warm-up")
            step()
            sampler.steps += 1
        first, warmed = sampler.look("warm-up"), sampler.steps
        sampler.begin_series(first)
        epoch = sampler.tracer.next_epoch()
        if iterations is None:
            last, lost = _until_exact(sampler, step, first, epoch)
        else:
            last, lost = _exactly(sampler, step, iterations, epoch)
        done = sampler.steps - warmed
        del step
    sampler.steps += 1
    torn_down = sampler.look("teardown")
    stride = -(-done // _MOST_SAMPLES)
    return Recording(
        done,
        stride,
        epoch,
        sampler.series,
        first,
        last,
        torn_down,
        frozenset(lost),
        sampler.totals,
        sampler.timeline,
    )


def too_few_iterations(recording: Recording) -> str | None:
    if not repeated.too_short(recording):
        return None
    return "something grew in every iteration, but there were too few to judge it; use 3 or more"


def measure_step(
    step: Step, iterations: int | None, warmup: int | None, policy: Policy, runtime: Path | None
) -> Report:
    if not callable(step):
        raise UsageError(
            f"the step is a {type(step).__name__}, which cannot be called", "pass a function: lambda: ..."
        )
    scope, started = Scope(attach(), runtime), time.monotonic()
    recording = record(nullcontext(checked(step, "the step")), iterations, warmup)
    holdings = repeated.while_running(recording, scope.ledger.group)
    findings = scope.findings(holdings, retained=False)
    result = scope.result(
        getattr(step, "__name__", "probe").replace("<lambda>", "probe"),
        findings,
        scope.outstanding(scope.ledger.tables.snapshot(recording.epoch, handles_only=True)),
        iterations=recording.iterations,
        error=too_few_iterations(recording),
        notes=[*scope.left_out(holdings), *process_notes(recording, {f.resource or "" for f in findings})],
        seconds=time.monotonic() - started,
        timeline=recording.timeline[:-1],
    )
    return policy.report(result)


def probe(
    step: Step,
    iterations: int | None = None,
    warmup: int | None = None,
    *,
    suppress: Any = None,
    fail_on: str = "growth",
) -> Report:
    """Call `step()` repeatedly, and report the handles and memory that pile up in any ORT in this process."""
    return measure_step(step, iterations, warmup, Policy(suppress, fail_on), None)
