"""Measures every setting on a program that ends by itself, by running it once for each."""

from __future__ import annotations

import hashlib
import os
import signal
import statistics
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

import psutil

from ortprobe.commands.tune.results import (
    DEFAULT,
    SECONDS_FOR_TWO_ROUNDS,
    Measurement,
    OnProgress,
    Tuning,
    recommend,
    settings_for,
)
from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.judge.evidence import Site
from ortprobe.ledger.applying import Figures, apply_settings, read_applied, read_figures
from ortprobe.ledger.file import LedgerFile
from ortprobe.ledger.folder import given_environment, ledger_files, pid_of, preload_environment
from ortprobe.ledger.sites import ORIGIN_MASK
from ortprobe.measure.holdings import model_name
from ortprobe.measure.scope import Scope
from ortprobe.probes.workload import Setting, memory_limit
from ortprobe.report import changes
from ortprobe.report.causes import library_of
from ortprobe.report.command_line import without_values
from ortprobe.report.data import RuntimeInfo
from ortprobe.report.languages import Language, language_of
from ortprobe.report.setting_lines import usable
from ortprobe.system import executables, linux
from ortprobe.system.temporary import needing_room, workspace
from ortprobe.text import size

# Seconds between looks at the limits. A process touches a few GB a second.
_LOOK = 0.02
# The pools of fewer sessions than this take too little to be worth a run of the program.
_MANY_SESSIONS = 4


@dataclass(frozen=True)
class Program:
    """Each field but `command` comes from the flag of that name."""

    command: Sequence[str]
    max_memory: int | None
    timeout: float


@dataclass(frozen=True)
class Traits:
    """What a program is like, which decides the settings that are worth trying."""

    runtime: RuntimeInfo
    language: Language
    library: str | None
    models: set[str | None]
    sessions: int
    concurrency: int
    has_openvino: bool


@dataclass(frozen=True)
class Trial:
    """One run of the program. `printed` stands for its standard output, and is None if that was empty."""

    measurement: Measurement
    printed: bytes | None
    traits: Traits
    applied: Sequence[changes.Applied]


class _Failed(Exception):
    """The program did not get to its end. `is_refused` if that is for the user's flags to mend."""

    def __init__(self, problem: str, remedy: str, *, is_refused: bool = False) -> None:
        self.problem, self.remedy, self.is_refused = problem, remedy, is_refused


def compare_on_program(
    program: Program, language: Language | None, rounds: int | None, max_slowdown: float, progress: OnProgress
) -> Tuning:
    """Measures the usual settings, and then adds each further one to the best so far."""
    executable = executables.find(program.command[0])
    if executable.foreign:
        raise UsageError(f"cannot tune {program.command[0]}: {executable.obstacle}", "tune its model instead")
    name, started = without_values(program.command), time.monotonic()
    progress(0, 1, "round 1: default")
    try:
        trials = _Trials(program, progress)
    except _Failed as failure:
        if failure.is_refused:
            raise UsageError(f"{name} {executable.obstacle or failure.problem}", failure.remedy) from None
        raise InconclusiveError(f"{name} {failure.problem}\n  {failure.remedy}") from None
    traits = trials.traits
    language = language or traits.language
    trials.run(settings_for(language, traits.concurrency)[1:], 1)
    for extra in _extras(traits):
        best = recommend(trials.measurements(), max_slowdown).setting
        trials.run([Setting(tuple(usable((*best.changes, *extra), language)))], 1)
    rounds = rounds or 1 + (2 * (time.monotonic() - started) <= SECONDS_FOR_TWO_ROUNDS)
    for number in range(2, rounds + 1):
        trials.run([each.setting for each in trials.measurements()], number)

    measurements = trials.measurements()
    notes = [changes.applied_text(each, [traits.runtime.version]) for each in trials.misfits.values()]
    if not all(each.outputs_agree for each in measurements):
        notes.append("only what the program prints was compared, and that is empty or varies")
    return Tuning(
        model=next(iter(traits.models)) if len(traits.models) == 1 else None,
        runtime=traits.runtime,
        language=language,
        concurrency=traits.concurrency,
        rounds=rounds,
        measurements=measurements,
        failed=trials.failed,
        notes=notes,
        command=name,
        needs_patch=bool(traits.library) or changes.SHRINKAGE in trials.misfits,
    )


def _extras(traits: Traits) -> list[tuple[changes.Change, ...]]:
    """The settings for causes other than the arena. What is no longer folded takes room there."""
    wanted = {
        (changes.TRIM,): True,
        (changes.NO_FOLDING, changes.NO_PATTERNS, changes.SHRINKAGE): True,
        (changes.ONE_THREAD,): traits.sessions >= _MANY_SESSIONS,
        (changes.NO_MODEL_BYTES,): None in traits.models,
        (changes.SMALL_CACHES,): traits.has_openvino,
    }
    return [
        each for each, is_wanted in wanted.items() if is_wanted and each[0].works_in(traits.runtime.version)
    ]


class _Trials:
    """The runs of the program so far. Making it runs the default."""

    def __init__(self, program: Program, progress: OnProgress) -> None:
        self._program, self._progress = program, progress
        self._first = _run(program, DEFAULT)
        self._trials = {DEFAULT: [self._first]}
        self._done = 1
        self.traits = self._first.traits
        self.failed: dict[str, str] = {}
        # The settings that some session or run could not take.
        self.misfits: dict[changes.Change, changes.Applied] = {}

    def run(self, settings: Sequence[Setting], round_number: int) -> None:
        """Runs each setting that has not had this round."""
        total = self._done + len(settings)
        for setting in map(self._fitting, settings):
            if len(self._trials.get(setting, ())) >= round_number or setting.name in self.failed:
                continue
            self._progress(self._done, total, f"round {round_number}: {setting.name}")
            self._done += 1
            try:
                trial = _run(self._program, setting)
                self.misfits |= {each.change: each for each in trial.applied if each.skipped}
                if setting == self._fitting(setting):
                    self._trials.setdefault(setting, []).append(trial)
            except _Failed as failure:
                if setting == DEFAULT:
                    raise InconclusiveError(
                        f"run again, the program {failure.problem}\n  {failure.remedy}"
                    ) from None
                self.failed[setting.name] = failure.problem
                self._trials.pop(setting, None)

    def _fitting(self, setting: Setting) -> Setting:
        """Without what is known to fit nowhere. Pasted, shrinkage would fail a session that has no arena."""
        useless = {change for change, applied in self.misfits.items() if not applied.changed}
        return Setting(tuple(change for change in setting.changes if change not in useless))

    def measurements(self) -> list[Measurement]:
        return [self._summary(trials) for trials in self._trials.values()]

    def _summary(self, trials: Sequence[Trial]) -> Measurement:
        """A program may print its own time or size, so a difference rules nothing out."""
        figures = [trial.measurement for trial in trials]
        prints_the_same = self._first.printed and all(each.printed == self._first.printed for each in trials)
        return replace(
            figures[0],
            peak_rss=max(each.peak_rss for each in figures),
            idle_rss=statistics.median_high(each.idle_rss for each in figures),
            latency=min(each.latency for each in figures),
            seconds=min(each.seconds or 0 for each in figures),
            outputs_agree=True if prints_the_same else None,
        )


def _run(program: Program, setting: Setting) -> Trial:
    """Runs the program once. The figures are those of its largest process that ran a session."""
    with (
        workspace() as folders,
        needing_room(),
        open(folders.files / "out", "w+b") as out,
        open(folders.files / "err", "w+b") as err,
    ):
        directory = folders.watch_directory()
        environment = preload_environment(directory, (), given_environment())
        seconds = _wait_for(
            program, apply_settings(directory, setting.changes, environment, measure=True), out, err
        )
        figures = max(read_figures(directory), key=lambda each: each.peak, default=None)
        if not figures:
            raise _Failed(
                "never ran a session",
                "see what it does with ONNX Runtime: ortprobe watch -- COMMAND",
                is_refused=True,
            )
        ledger = LedgerFile([path for path in ledger_files(directory) if pid_of(path) == figures.pid][-1])
        with ledger.reading():
            traits = _traits(ledger, figures)
        idle = statistics.median_high(figures.idle)
        measurement = Measurement(
            setting, figures.peak, idle, figures.seconds_per_run, figures.loaded, seconds=seconds
        )
        return Trial(
            measurement, _digest(folders.files / "out"), traits, read_applied(directory, setting.changes)
        )


def _wait_for(program: Program, environment: dict[str, str], out: IO[bytes], err: IO[bytes]) -> float:
    """Returns the seconds that the program took. Whatever it leaves running is ended."""
    limit, started = memory_limit(program.max_memory), time.monotonic()
    try:
        process = subprocess.Popen(
            program.command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
            preexec_fn=partial(linux.die_with, os.getpid()),
        )
    except OSError as error:
        raise _Failed(
            f"cannot be run: {error.strerror}", "check that it runs without ortprobe", is_refused=True
        ) from None
    try:
        while not linux.has_ended(process.pid):
            if time.monotonic() - started > program.timeout:
                raise _Failed(
                    f"took more than {program.timeout:g} s",
                    "give a program that ends by itself, or raise --timeout",
                )
            if _resident(process.pid) > limit:
                raise _Failed(
                    f"needs more than the {size(limit)} that it may take",
                    "give it less work, or raise --max-memory",
                    is_refused=True,
                )
            time.sleep(_LOOK)
        seconds = time.monotonic() - started
    finally:
        os.killpg(process.pid, signal.SIGKILL)  # it has not been reaped, so the id is still its group's
        process.wait()
    # A server that stops itself does so with a signal, which a shell or a JVM turns into a status.
    if process.returncode and not {-process.returncode, process.returncode - 128} & linux.STOP_SIGNALS:
        err.seek(max(err.seek(0, os.SEEK_END) - 300, 0))
        words = "".join(
            f" (its last output: {line})" for line in err.read().decode(errors="replace").splitlines()[-1:]
        )
        raise _Failed(
            linux.describe_exit(process.returncode) + words, "check that it succeeds without ortprobe"
        )
    return seconds


def _resident(pid: int) -> int:
    total = 0
    for each in (pid, *linux.descendants(pid)):
        with suppress(psutil.Error):
            total += psutil.Process(each).memory_info().rss
    return total


def _digest(path: Path) -> bytes | None:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while part := file.read(1 << 20):
            digest.update(part)
        return digest.digest() if file.tell() else None


def _traits(ledger: LedgerFile, figures: Figures) -> Traits:
    records, stacks = ledger.session_records(), Scope(ledger, from_start=True).stacks
    ids = [id_ for key, record in records.items() for id_ in (int(record["largest_run"]), key & ORIGIN_MASK)]
    calls = [call for call in map(ledger.call, ids) if call and call.function]
    stack = stacks.whole(Site("OrtSession", calls[0].function, call=calls[0])) if calls else ()
    return Traits(
        runtime=next(info for info, is_used, _ in ledger.runtimes() if is_used),
        language=language_of(stack) or "c",
        library=library_of(stack),
        models={model_name(ledger, record) for record in records.values() if record["made"]},
        sessions=figures.sessions,
        concurrency=max((int(record["most_runs"]) for record in records.values()), default=1),
        has_openvino=any("openvino" in module.name for module in ledger.modules()),
    )
