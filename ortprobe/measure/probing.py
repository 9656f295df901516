"""`probe`: repeats a step until the answer is exact."""

from __future__ import annotations

import gc
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ortprobe.errors import UsageError
from ortprobe.judge import patience
from ortprobe.judge.causes import find_causes
from ortprobe.judge.patience import QUIET
from ortprobe.judge.rss_notes import process_notes
from ortprobe.judge.snapshot import Key, Recording, Series, Snapshot, Totals
from ortprobe.judge.verdict import Observation
from ortprobe.ledger import Ledger, attach
from ortprobe.measure.memory_log import MemoryLog
from ortprobe.measure.scanning import Scanned, scan_self
from ortprobe.measure.scope import Policy, Scope, name_addresses
from ortprobe.measure.steps import Step, checked
from ortprobe.report.data import Phase, Point, Report
from ortprobe.system.process import ProcessMemory

# The first run of a session plans its memory, and the second allocates by that plan.
_WARMUP = 2
_MOST_SAMPLES = 256
# At these iterations a doubtful run stops, if it has taken this many seconds. By 80, a cache of up to 60
# entries has shown that it is bounded; the earlier stops are for steps that take most of a second.
_CHECKPOINTS = {QUIET: 60.0, 12: 60.0, 16: 40.0, 32: 25.0, 80: 1.0, 160: 1.0, _MOST_SAMPLES: 0.0}
# What is slowing down may yet stop, and is worth this many times the wait.
_FOR_SLOWING = 10
# Running longer must not take the machine down.
_MOST_GROWTH = 2 << 30


class _Sampler:
    def __init__(self, memory: ProcessMemory | None) -> None:
        self.tracer = attach()
        self.memory = MemoryLog(self.tracer, memory) if memory else None
        self.steps = 0
        self.timeline: list[Point] = []
        self.totals: list[Totals] = []
        self._amounts: dict[Key, list[tuple[int, int]]] = {}
        self._times = [0]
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
        if self.memory and phase == "run":
            self.memory.read_if_due(self.steps)
        return snapshot

    def read_memory(self, *, is_start: bool = False) -> None:
        if self.memory:
            self.tracer.refresh()
            self.memory.read(self.steps, is_start=is_start)

    def begin_series(self, snapshot: Snapshot) -> None:
        self._latest, self._times = snapshot, [self.steps]

    def sample(self) -> Snapshot:
        now, before = self.look("run"), self._latest
        for key in now.changed_since(before):
            self._amounts.setdefault(key, [before.amount(key)] * len(self._times))
        for key, values in self._amounts.items():
            values.append(now.amount(key))
        self._times.append(self.steps)
        self._latest = now
        return now

    def series(self) -> dict[Key, Series]:
        times = np.array(self._times) - self._times[0]
        return {key: Series(times, *np.array(values).T) for key, values in self._amounts.items()}


def _observe(ledger: Ledger, added: Snapshot, series: dict[Key, Series]) -> tuple[Observation, Scanned]:
    """What the iterations added, where the process goes on and nothing is known of its end."""
    scanned = scan_self(ledger) if len(added.keys) else Scanned()
    # Older losses are not the step's. And another thread may hide a pointer from this scan, but hardly two.
    losses = {
        key: loss
        for key, loss in scanned.reach.losses.items()
        if loss.repeated and added.amount(key).number > 1
    }
    return Observation(ledger, added, series, replace(scanned.reach, losses=losses), closed=True), scanned


def _until_exact(sampler: _Sampler, step: Step, first: Snapshot) -> Snapshot:
    started, warm_up = time.monotonic(), sampler.steps
    while True:
        step()
        sampler.steps += 1
        now, done = sampler.sample(), sampler.steps - warm_up
        if done < QUIET:
            continue
        series = sampler.series()
        # An arena's own memory only follows the buffers in it.
        keys = np.array(list(series), np.int64)
        own = keys[~sampler.tracer.traits(keys).of_arena].tolist()
        unsettled = patience.unsettled({key: series[key] for key in own}, warm_up)
        if not unsettled or now.bytes - first.bytes > _MOST_GROWTH or sampler.tracer.full:
            return now
        if done not in _CHECKPOINTS:
            continue
        slowing = any(patience.slowing(series[key]) for key, rises in unsettled.items() if rises > QUIET)
        if time.monotonic() - started >= _CHECKPOINTS[done] * (_FOR_SLOWING if slowing else 1):
            return now
        if max(unsettled.values()) > 1:
            seen, _ = _observe(sampler.tracer, now.since(first), series)
            if not patience.doubtful(unsettled, find_causes(seen, name_addresses)):
                return now


def _exactly(sampler: _Sampler, step: Step, iterations: int) -> Snapshot:
    stride = -(-iterations // _MOST_SAMPLES)
    for remaining in range(iterations - 1, -1, -1):
        step()
        sampler.steps += 1
        if remaining % stride == 0:
            now = sampler.sample()
    return now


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
    probe: AbstractContextManager[Step],
    iterations: int | None = None,
    warmup: int | None = None,
    memory: ProcessMemory | None = None,
) -> Recording:
    """Entering `probe` sets up and gives the step; leaving it tears down. `memory` is this process's."""
    _check_number("iterations", iterations, 1)
    _check_number("warmup", warmup, 0)
    sampler = _Sampler(memory)
    sampler.mark("set-up")
    with probe as step, _old_objects_set_aside():
        sampler.mark("set-up")
        sampler.read_memory()
        session_is_ready = bool(sampler.memory and sampler.memory.has_session)
        for _ in range(_WARMUP if warmup is None else warmup):
            if sampler.steps:
                sampler.mark("warm-up")
            step()
            sampler.steps += 1
        first, warmed = sampler.look("warm-up"), sampler.steps
        sampler.begin_series(first)
        sampler.read_memory(is_start=not session_is_ready)
        epoch = sampler.tracer.next_epoch()
        last = (
            _until_exact(sampler, step, first) if iterations is None else _exactly(sampler, step, iterations)
        )
        done = sampler.steps - warmed
        sampler.read_memory()
        del step
    sampler.steps += 1
    torn_down = sampler.look("teardown")
    return Recording(
        done,
        epoch,
        sampler.series(),
        first,
        last,
        torn_down,
        sampler.totals,
        sampler.timeline,
        sampler.memory.readings() if sampler.memory else None,
    )


def too_few_iterations(recording: Recording) -> str | None:
    if not patience.too_short(recording.series, recording.iterations):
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
    seen, scanned = _observe(scope.ledger, recording.last.since(recording.first), recording.series)
    findings = scope.findings(seen)
    result = scope.result(
        getattr(step, "__name__", "probe").replace("<lambda>", "probe"),
        findings,
        scope.outstanding(scope.ledger.tables.snapshot(recording.epoch, handles_only=True)),
        iterations=recording.iterations,
        error=too_few_iterations(recording)
        or (scanned.notes[0] if scanned.refusal and policy.needs_evidence else None),
        notes=[
            *scope.left_out(),
            *scanned.notes,
            *process_notes(recording, {f.resource or "" for f in findings}),
        ],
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
    fail_on: str | Collection[str] = "growth",
) -> Report:
    """Call `step()` repeatedly, and report the handles and memory that pile up in any ORT in this process."""
    return measure_step(step, iterations, warmup, Policy(suppress, fail_on), None)
