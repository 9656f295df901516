"""Finds what a model needs at one shape: by running it if that is safe, and otherwise from small runs."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from ortprobe.api.errors import model_name
from ortprobe.commands.profile.fitting import Fit, Point, UnpredictableError, check_data
from ortprobe.commands.profile.recording import Calibrator, Measurer, Recorder, Recording, Scrambled
from ortprobe.commands.profile.replay import Replay, is_rough
from ortprobe.commands.profile.runs import Run, Timeline
from ortprobe.commands.profile.sampling import Sample, Sampler, ladders
from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.probes.ranges import Range, Sizes, check_ranges, guess_ranges, largest, left_out
from ortprobe.probes.search import search_for_inputs, search_note
from ortprobe.probes.workload import (
    Failure,
    Loaded,
    LoadedModel,
    Outcome,
    RunPlan,
    Setting,
    ShapeRun,
    Workload,
    run_plan,
    take_turn,
)
from ortprobe.report.changes import NO_ARENA, NO_PATTERNS, SHRINKAGE, TRIM
from ortprobe.system.fork_server import ForkServer

# What runs add is taken to be up to this much more than predicted, before a shape is run or said to fit.
_MARGIN = 1.1
# A shape that adds more takes long to run, so without --max-memory it is predicted if it can be.
_LARGEST_BY_DEFAULT = 10**9
# In its first run an arena touches up to twice the bytes in use, and a memory pattern doubles that.
_ARENA_SLACK = _PATTERN_SLACK = 2
# RSS that no buffer explains may be this share of what they do, or this many bytes, which malloc may keep.
_UNEXPLAINED_SHARE, _UNEXPLAINED_BYTES = 0.25, 32_000_000


@dataclass
class Profile:
    """What one build needs. With no `run`, the shape was neither run nor predicted, and `doubt` says why.

    `added` is how far RSS peaks above `loaded.rss`, and `first_added` the same in a shape's first run.
    `reserved` has the bytes of each device's arenas. `growth` has the power of each dimension in the size of
    the largest tensor at the peak. `largest_sample` is the most bytes in use in a run behind a prediction.
    """

    workload: Workload
    setting: Setting
    loaded: Loaded
    dims: Sizes
    run: Run | None = None
    predicted: bool = False
    added: int = 0
    first_added: int = 0
    reserved: dict[str, int] = field(default_factory=dict)
    growth: dict[str, int] = field(default_factory=dict)
    largest_sample: int | None = None
    fits: Sizes | None = None
    doubt: UnpredictableError | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def need(self) -> int:
        """The peak of the whole process."""
        return max(self.loaded.peak, self.loaded.rss + self.added)

    def timelines(self) -> list[Timeline]:
        return self.run.timelines if self.run else []


class _Session:
    """A child with the model loaded."""

    def __init__(self, server: ForkServer, plan: RunPlan, kind: type[LoadedModel]) -> None:
        self.kind, self._plan = kind, plan
        self.child = server.start_fresh(partial(run_plan, plan, kind), plan.setting.environment)
        outcome = Outcome(plan)
        take_turn(self.child, outcome, plan.memory_limit)
        outcome.check()
        assert outcome.loaded
        self.loaded = outcome.loaded

    def run(self, shape: Sizes) -> Outcome:
        outcome = Outcome(replace(self._plan, shapes=[shape]), self.loaded)
        take_turn(self.child, outcome, self._plan.memory_limit)
        if outcome.runs and isinstance(outcome.runs[0].outputs[0], Failure):
            outcome.failure = outcome.runs.pop().outputs[0]
        return outcome


class _Profiler:
    """It has one child at a time, so that all keep to the limit on memory."""

    def __init__(
        self, server: ForkServer, workload: Workload, setting: Setting, progress: Callable[[str], None]
    ) -> None:
        self._server, self._progress, self._limit = server, progress, workload.memory_limit()
        self._workload, self._replay = workload, Replay(workload, setting)
        self._session: _Session | None = None
        self._start_up: int | None = None  # the RSS that a session's first run adds, however small
        self._unseen = False
        self._latest: Outcome | None = None
        self.result = Profile(workload, setting, self._open(Recorder).loaded, {})

    def _open(self, kind: type[LoadedModel]) -> _Session:
        """Only a recorder that is still alive is used again."""
        session = self._session
        if session and session.kind is kind is Recorder and session.child.returncode is None:
            return session
        self._close()
        self._progress("loading")
        workload, setting = self._workload, self._replay.setting
        if kind is Recorder:  # a pattern would hide the tensors, and many shapes would swell the arena
            more = (NO_PATTERNS, TRIM) if NO_ARENA in setting.changes else (NO_PATTERNS, TRIM, SHRINKAGE)
            setting = Setting(setting.changes + more)
        if kind is not Measurer:  # whether short runs overlap is chance
            workload = replace(workload, concurrency=1)
        self._session = _Session(self._server, RunPlan(workload, setting, [], self._limit), kind)
        return self._session

    def _close(self) -> None:
        if self._session:
            self._session.child.kill()

    def _run(self, kind: type[LoadedModel], shape: Sizes) -> ShapeRun | None:
        """None if it ran out of memory. Any other failure is raised."""
        session = self._open(kind)
        self._progress(", ".join(f"{name}={size}" for name, size in shape.items()))
        self._latest = outcome = session.run(shape)
        if not (outcome.failure and outcome.failure.kind == "memory"):
            outcome.check()
        if kind is not Recorder:
            self.result.loaded = session.loaded
        return next(iter(outcome.runs), None)

    def _record(self, shape: Sizes) -> Sample | None:
        if not (done := self._run(Recorder, shape)):
            return None
        assert self._session
        recording: Recording = done.outputs[0]
        run, added = recording.run, done.peak - self._session.loaded.rss
        in_use = run.busiest().peak.most  # a device's too, since a small run must fit there
        self._unseen |= recording.placed.get(None, 0) > in_use
        if self._start_up is None:
            self._start_up = max(added - in_use - run.input_bytes, 0)
        # RSS counts only where the buffers cannot be all, since earlier runs have their part in it.
        return Sample(run, max(_ARENA_SLACK * (in_use + run.input_bytes), self._unseen * added))

    def begin(self, ranges: list[Range], given: Sequence[Range]) -> Sampler:
        """Finds small shapes that the model runs on. `given` are those of `ranges` that are no guesses."""
        result, failed = self.result, list[Outcome]()
        for attempt in ladders(ranges, result.loaded.inputs):
            sampler = Sampler(attempt, self._record, self._limit - result.loaded.rss)
            with suppress(UsageError, InconclusiveError):
                sampler.begin()
                if sampler.samples:
                    result.dims = largest(ranges) | self._workload.dims
                    return sampler
            outcome = self._latest
            assert outcome and outcome.failure
            if sampler.samples and outcome.plan.shapes[0] == sampler.shape(sampler.target):
                outcome.check()
            failed.append(outcome)
            if outcome.failure.kind != "run" and not (outcome.failure.kind == "crash" and len(failed) == 1):
                break

        first, workload = failed[0], self._workload
        dims = {name: size for name, size in first.plan.shapes[0].items() if name in largest(given)}
        may_help = first.failure and first.failure.kind == "run" and not (workload.dims or workload.values)
        if not (found := may_help and search_for_inputs(workload, dims)):
            next((each for each in failed if each.plan.shapes[0] == largest(ranges)), first).check()
        assert found
        result.notes.append(search_note(found))
        self._workload = replace(workload, values=found.values, dims=found.dims)
        self._close()
        return self.begin([each for each in ranges if not found.dims.keys() & each.names], given)

    def learn(self, sampler: Sampler) -> Fit:
        """Records the small runs, and fits them. Raises if the fit is not to be trusted."""
        sampler.fill()
        if self._unseen:
            raise UnpredictableError("unseen")
        point, sample = list(sampler.samples.items())[-1]
        if sample.run.sizes and not sample.run.shapes:
            raise UnpredictableError("unread")
        scrambled = None
        with suppress(UsageError, InconclusiveError):  # the model does not take those values
            if not (scrambled := self._record(Scrambled(sampler.shape(point)))):
                raise UnpredictableError("room")
        check_data(sample.run, scrambled.run if scrambled else None)
        return sampler.checked_fit()

    def calibrate(self, sampler: Sampler) -> None:
        """Measures RSS at a small shape, to learn how this session allocates and to check the replay."""
        by_size = sorted(sampler.samples.items(), key=lambda pair: -pair[1].bytes)
        self.result.largest_sample = by_size[0][1].run.busiest().peak.most
        point, run = next(((p, s.run) for p, s in by_size if self._fits(s.run, self._limit)), (None, None))
        done = None if point is None else self._run(Calibrator, sampler.shape(point))
        if not (done and run):
            raise UnpredictableError("room")
        _, patterns, loading = done.outputs
        replay = replace(self._replay, patterns=patterns, loading=loading)
        explained = replace(replay, workload=replace(self._workload, concurrency=1)).footprint(run).host
        overhead = done.peak - self.result.loaded.rss - explained
        if overhead - (self._start_up or 0) > max(_UNEXPLAINED_SHARE * explained, _UNEXPLAINED_BYTES):
            raise UnpredictableError("unseen")
        # It is negative where a run takes memory that loading freed.
        least = 0 if is_rough(replay.setting) else -_UNEXPLAINED_BYTES
        self._replay = replace(replay, overhead=max(overhead, least))

    def _fits(self, run: Run, limit: float) -> bool:
        """Whether the process is sure to stay within `limit`, and each device's arenas too."""
        footprint, loaded = self._replay.footprint(run), self.result.loaded
        start_up = 0 if self._replay.loading else self._start_up or 0
        host = loaded.rss + start_up + _MARGIN * footprint.host
        return max(host, loaded.peak, *footprint.devices.values()) <= limit

    def may_run(self, run: Run) -> bool:
        usual = self.result.workload.max_memory or self.result.loaded.peak + _LARGEST_BY_DEFAULT
        return self._fits(run, min(self._limit, usual))

    def measure(self, sampler: Sampler, point: Point) -> bool:
        """Runs the shape. False if it ran out of memory after all."""
        sample = sampler.samples.get(point) or self._record(sampler.shape(point))
        if not (sample and self._fits(sample.run, self._limit)):
            return False
        if not (done := self._run(Measurer, sampler.shape(point))):
            return False
        result = self.result
        result.run, result.predicted, result.largest_sample = sample.run, False, None
        result.added, result.first_added = (
            max(p - result.loaded.rss, 0) for p in (done.peak, done.outputs[0])
        )
        result.reserved = self._replay.footprint(sample.run).devices
        return True

    def predict(self, run: Run) -> None:
        result, footprint = self.result, self._replay.footprint(run)
        result.run, result.predicted, result.reserved = run, True, footprint.devices
        result.added, result.first_added = footprint.host, footprint.first_run

    def answer(self, sampler: Sampler, fit: Fit, point: Point) -> None:
        run = fit.at(point)
        if run.busiest().peak.most > sys.maxsize:
            raise UsageError(
                "that shape needs more bytes than 64 bits can count", "choose smaller sizes with --dim"
            )
        if not (self.may_run(run) and self.measure(sampler, point)):
            if not self._replay.loading and len(sampler.samples) > 1:
                self.calibrate(sampler)
            self.predict(sampler.samples[point].run if point in sampler.samples else run)
        if alive := run.busiest().at_peak():
            powers = zip(sampler.ladders, fit.degrees_of(alive[0].buffer), strict=True)
            self.result.growth = {",".join(ladder.names): power for ladder, power in powers if power}

    def answer_in_steps(self, sampler: Sampler) -> None:
        """For a model that cannot be predicted: measures the shape if smaller ones show that it is safe."""
        room = (self._limit - self.result.loaded.rss) // (_PATTERN_SLACK * self.result.workload.concurrency)
        if sampler.reach(room):
            self.measure(sampler, sampler.target)

    def find_largest(self, sampler: Sampler, fit: Fit, given: Range, limit: int) -> None:
        """Profiles the largest size in `given` that fits, or the smallest if none does."""

        def point(size: int) -> Point:
            return tuple(size if given.names[0] in e.names else e.sizes[-1] for e in sampler.ladders)

        def is_too_large(size: int) -> bool:
            # An arena may take more for a size than for a somewhat larger one, and those are served too.
            sizes = {max(size * percent // 100, given.sizes[0]) for percent in range(100, 50, -5)}
            return not all(self._fits(fit.at(point(each)), limit) for each in sorted(sizes, reverse=True))

        self.calibrate(sampler)
        sizes = given.sizes
        while True:
            sizes = sizes[: bisect.bisect_left(sizes, True, key=is_too_large)]
            size = sizes[-1] if sizes else given.sizes[0]
            self.answer(sampler, fit, point(size))
            if not sizes or self.result.need <= limit:
                break
            missed = self.result.added - self._replay.footprint(fit.at(point(size))).host
            self._replay, sizes = replace(self._replay, overhead=self._replay.overhead + missed), sizes[:-1]
        self.result.dims |= dict.fromkeys(given.names, size)
        self.result.fits = dict.fromkeys(given.names, size if sizes else 0)


def profile(
    workload: Workload,
    setting: Setting,
    given: Sequence[Range],
    fit_in: int | None,
    progress: Callable[[str], None],
) -> Profile:
    """Profiles the top of the user's ranges or, with `fit_in`, the largest size of the one that varies."""
    with workload.fork_server() as server:
        profiler = _Profiler(server, workload, setting, progress)
        result = profiler.result
        inputs = result.loaded.inputs
        check_ranges(given, inputs, model_name(workload.model), workload.inputs)
        ranges = list(given) if given or workload.inputs else guess_ranges(inputs)
        sampler = profiler.begin(ranges, given)
        try:
            fit = profiler.learn(sampler)
            if fit_in:
                profiler.find_largest(sampler, fit, next(e for e in given if len(e.sizes) > 1), fit_in)
            else:
                profiler.answer(sampler, fit, sampler.target)
        except UnpredictableError as doubt:
            result.doubt = doubt
            if not fit_in:
                profiler.answer_in_steps(sampler)
    if not workload.inputs and (guessed := left_out(given, inputs)):
        result.notes.append(f"sizes were guessed for {', '.join(guessed)}; give yours with --dim NAME=N")
    return result
