"""`probe`: repeats a step until the answer is exact."""

from __future__ import annotations

import functools
import gc
import inspect
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import numpy as np
import psutil

from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.judge import patience
from ortprobe.judge.causes import find_causes
from ortprobe.judge.evidence import Key, Series, Snapshot
from ortprobe.judge.patience import QUIET
from ortprobe.judge.verdict import Observation
from ortprobe.ledger.in_process import attach
from ortprobe.measure.memory_log import MemoryLog
from ortprobe.measure.process_totals import Totals, process_notes
from ortprobe.measure.reading import Readings
from ortprobe.measure.scanning import Scanned, scan_self
from ortprobe.measure.scope import Policy, Scope
from ortprobe.report.data import Phase, Point, Report
from ortprobe.system.process import ProcessMemory
from ortprobe.text import size

Step = Callable[[], object]

# The first run of a session plans its memory, and the second allocates by that plan.
_WARMUP = 2
# What still rises after this many samples is growth. A cache of up to 230 entries has shown its bound by
# then.
MOST_SAMPLES = 256
# After these many samples the probe looks whether it has its answer. Looking costs a scan.
_CHECKPOINTS = (QUIET, 12, 16, 32, 80, 160)
# A probe that is still in doubt after this long is inconclusive.
PATIENCE_SECONDS = 60.0
# A step that takes less than this is cheap. It is repeated this many times more, which meets a loss of 1 in
# 100 with a chance of over 99%. If anything was left, it goes on, with a sample after this many iterations
# each.
CHEAP_SECONDS, RARE_ITERATIONS, RARE_STRIDE = 0.002, 500, 20
# Running longer must not take the machine down.
_MOST_GROWTH = 2 << 30


@dataclass(frozen=True)
class Recording:
    """A step, repeated.

    `series` holds each group that changed after warm-up. Resources made since then have an epoch of at least
    `epoch`. `out_of_time`: the clock ended it while more iterations could have changed the answer.
    """

    iterations: int
    epoch: int
    series: dict[Key, Series]
    first: Snapshot
    last: Snapshot
    torn_down: Snapshot
    totals: list[Totals]
    timeline: list[Point]
    memory: Readings | None = None
    out_of_time: bool = False

    @property
    def doubt(self) -> str | None:
        """Why there were too few iterations for a verdict."""
        if self.out_of_time:
            grown = size(max(self.last.bytes - self.first.bytes, 0))
            return (
                f"memory had grown by {grown} after {self.iterations} iterations, when the "
                f"{PATIENCE_SECONDS:g} s "
                f"for a probe ran out; it may be a cache that will fill, so ask for {MOST_SAMPLES} "
                "iterations or more"
            )
        if patience.too_short(self.series, self.iterations):
            return "something grew in every iteration, but there were too few to judge it; use 3 or more"
        return None


def checked(step: Step, name: str) -> Step:
    """Wraps a step so that it raises if it only hands back its work. It would otherwise look clean."""

    def call() -> None:
        __tracebackhide__ = True
        made = step()
        if inspect.iscoroutine(made) or inspect.isasyncgen(made):
            if inspect.iscoroutine(made):
                made.close()
            raise InconclusiveError(f"{name} is async; call asyncio.run() from a plain function instead")
        if inspect.isgenerator(made):
            raise InconclusiveError(f"{name} returned a generator without running it; use `yield from`")
        if inspect.isroutine(made) or isinstance(made, functools.partial):
            raise InconclusiveError(
                f"{name} returned a function, which nothing calls; make that the step, "
                "which in a probe script means to `yield` it"
            )

    return call


class _Sampler:
    """Runs a probe's steps and reads the ledger between them."""

    def __init__(self, memory: ProcessMemory | None) -> None:
        self.tracer = attach()
        self.memory = MemoryLog(self.tracer, memory) if memory else None
        self.steps = 0
        self.quickest = math.inf
        self.timeline: list[Point] = []
        self.totals: list[Totals] = []
        self._amounts: dict[Key, list[tuple[int, int]]] = {}
        self._times = [0]
        self._latest = Snapshot()
        self._process = psutil.Process()

    def run(self, step: Step, times: int = 1) -> None:
        for _ in range(times):
            began = time.monotonic()
            step()
            self.steps, self.quickest = self.steps + 1, min(self.quickest, time.monotonic() - began)

    def _totals(self, recorded: int = 0) -> Totals:
        process, memory = self._process, self._process.memory_info()
        return Totals(
            memory.rss, memory.rss - memory.shared, process.num_fds(), process.num_threads(), recorded
        )

    def mark(self, phase: Phase) -> None:
        """Adds a point for the plot alone."""
        totals = self._totals()
        self.totals = self.totals or [totals]
        self.timeline.append(Point(self.steps, phase, *self.tracer.totals(), totals.rss))

    def look(self, phase: Phase) -> Snapshot:
        """Reads what is live, and starts a new epoch."""
        # Python's reference cycles can hold ORT's memory.
        gc.collect()
        self.tracer.scan()
        self.tracer.refresh()
        snapshot = self.tracer.tables.snapshot()
        totals = self._totals(snapshot.bytes)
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
        """Looks, and adds the amounts to the series."""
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

    def unsettled(self, warm_up: int, stride: int) -> dict[Key, int]:
        """As `patience.unsettled`, without an arena's own memory, which only follows the buffers in it."""
        series = self.series()
        keys = np.array(list(series), np.int64)
        own = keys[~self.tracer.traits(keys).of_arena].tolist()
        return patience.unsettled({key: series[key] for key in own}, warm_up, stride)


def _observe(
    scope: Scope, added: Snapshot, series: dict[Key, Series], *, out_of_time: bool = False
) -> tuple[Observation, Scanned]:
    """The evidence on what the iterations added, in a process that goes on."""
    scanned = scan_self(scope.ledger) if len(added.keys) else Scanned()
    seen = Observation(
        scope.ledger,
        scope.stacks,
        added,
        "probe",
        series=series,
        reach=scanned.reach,
        out_of_time=out_of_time,
    )
    return seen, scanned


def _until_settled(
    sampler: _Sampler, step: Step, first: Snapshot, warm_up: int, stride: int
) -> tuple[Snapshot, Literal["flat", "decided", "out-of-time"]]:
    """Repeats the step, with a sample after every `stride`, until nothing rises or the answer is certain."""
    deadline, scope = time.monotonic() + PATIENCE_SECONDS, Scope(sampler.tracer)
    for samples in range(1, MOST_SAMPLES + 1):
        sampler.run(step, stride)
        now = sampler.sample()
        if samples < QUIET:
            continue
        if now.bytes - first.bytes > _MOST_GROWTH or sampler.tracer.full:
            break
        if not (unsettled := sampler.unsettled(warm_up, stride)):
            return now, "flat"
        overdue = time.monotonic() > deadline
        if (samples in _CHECKPOINTS or overdue) and max(unsettled.values()) > 1:
            seen, _ = _observe(scope, now.since(first), sampler.series())
            if not patience.doubtful(unsettled, find_causes(seen)):
                break
        if overdue and samples < MOST_SAMPLES:
            return now, "out-of-time"
    return now, "decided"


def _until_exact(sampler: _Sampler, step: Step, first: Snapshot) -> tuple[Snapshot, bool]:
    """Repeats the step for as long as the answer needs. Also says whether time ran out first."""
    warm_up = sampler.steps
    flat, outcome = _until_settled(sampler, step, first, warm_up, 1)
    if outcome != "flat" or sampler.quickest >= CHEAP_SECONDS:
        return flat, outcome == "out-of-time"
    # A step that is quick only now and then must not run on for minutes.
    deadline, goal = time.monotonic() + PATIENCE_SECONDS / 10, sampler.steps + RARE_ITERATIONS
    while sampler.steps < goal and time.monotonic() < deadline:
        sampler.run(step, RARE_STRIDE)
    now = sampler.sample()
    if len(now.since(flat).keys):
        now, outcome = _until_settled(sampler, step, first, warm_up, RARE_STRIDE)
    return now, outcome == "out-of-time"


def _exactly(sampler: _Sampler, step: Step, iterations: int) -> Snapshot:
    """Repeats the step that many times, with evenly spaced samples and one at the end."""
    stride = -(-iterations // MOST_SAMPLES)
    for remaining in range(iterations - 1, -1, -1):
        sampler.run(step)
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
    """Repeats a step and records it. Entering `probe` sets up and gives the step; leaving it tears down.

    With this process's `memory`, it also records where that is.
    """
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
            sampler.run(step)
        first, warmed = sampler.look("warm-up"), sampler.steps
        sampler.begin_series(first)
        sampler.read_memory(is_start=not session_is_ready)
        epoch = sampler.tracer.next_epoch()
        if iterations is None:
            last, out_of_time = _until_exact(sampler, step, first)
        else:
            last, out_of_time = _exactly(sampler, step, iterations), False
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
        out_of_time,
    )


def measure_step(
    step: Step, iterations: int | None, warmup: int | None, policy: Policy, runtime: Path | None
) -> Report:
    """Probes a step in this process. `runtime` leaves out the calls of the others."""
    if not callable(step):
        raise UsageError(
            f"the step is a {type(step).__name__}, which cannot be called", "pass a function: lambda: ..."
        )
    scope, started = Scope(attach(), runtime), time.monotonic()
    recording = record(nullcontext(checked(step, "the step")), iterations, warmup)
    added = recording.last.since(recording.first)
    seen, scanned = _observe(scope, added, recording.series, out_of_time=recording.out_of_time)
    findings = scope.findings(seen)
    result = scope.result(
        getattr(step, "__name__", "probe").replace("<lambda>", "probe"),
        findings,
        scope.outstanding(scope.ledger.tables.snapshot(recording.epoch, handles_only=True)),
        iterations=recording.iterations,
        error=recording.doubt
        or (scanned.notes[0] if scanned.refusal and policy.needs_evidence else scanned.doubt),
        notes=[
            *scope.left_out(),
            *scanned.notes,
            *process_notes(recording.totals, {f.resource or "" for f in findings}),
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
