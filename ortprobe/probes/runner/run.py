"""Runs probes on builds, and turns each child's ending, answer and ledger into a result."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ortprobe.contract.pairs import Pair
from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.ledger import LedgerFile, ledger_files
from ortprobe.measure import Ending, judge_probe
from ortprobe.measure.own_crash import own_crash
from ortprobe.measure.pair_sightings import PairSightings
from ortprobe.probes.runner import searching, valgrind
from ortprobe.probes.runner.pool import Finished, Pool
from ortprobe.probes.runner.tasks import PREFIX, Answer, ListProbes, OpenLibrary, Probe, RunProbe
from ortprobe.report.data import Coverage, Result, RuntimeInfo
from ortprobe.system import linux

# A short --timeout is meant for the probes. Loading a large build or importing a script may take longer.
_MINIMUM_LOAD_SECONDS = 10.0


@dataclass(frozen=True)
class Options:
    jobs: int
    timeout: float
    iterations: int | None = None
    valgrind: bool = False
    pairs: tuple[Pair, ...] = ()


class Progress(Protocol):
    def start(self, name: str) -> None: ...

    def done(self, result: Result) -> None: ...

    def put_off(self, result: Result) -> None:
        """In place of `done`, for a result that further probes will replace."""

    def extend(self, more: int) -> None: ...


class Runner:
    """Runs probes on `builds`. Neither a runtime nor a user's script is ever loaded into this process."""

    def __init__(self, pool: Pool, libraries: Sequence[Path], options: Options) -> None:
        """Try each library once, or the default one, so that a bad one is refused before any probe."""
        self._pool = pool
        self._options = options
        self.sightings = PairSightings(options.pairs)
        batch = [OpenLibrary(library) for library in libraries] or [OpenLibrary(None)]
        subjects = [f"loading {task.library or 'the default ONNX Runtime library'}" for task in batch]
        answers = self._prepare(batch, subjects, "pass a working ONNX Runtime library with --lib")
        builds = [answer.runtime for answer in answers if answer.runtime]
        self.builds = list({os.path.realpath(build.path): build for build in builds}.values())

    def list_probes(self, scripts: Sequence[Path]) -> dict[Path, tuple[str, ...]]:
        """The names of each script's probe functions."""
        batch = [ListProbes(script, Path(self.builds[0].path)) for script in scripts]
        subjects = [f"importing {script}" for script in scripts]
        answers = self._prepare(batch, subjects, f"move the script's work into its {PREFIX}* functions")
        functions = {script: answer.functions for script, answer in zip(scripts, answers, strict=True)}
        for script, names in functions.items():
            if not names:
                raise UsageError(f"no probes in {script}", f"define one, such as `def {PREFIX}session(ort):`")
        return functions

    def find_inputs(self, probes: Sequence[Probe]) -> list[Probe]:
        """The same probes, with sizes and values that their models run on."""
        timeout = max(self._options.timeout, _MINIMUM_LOAD_SECONDS)
        return searching.with_inputs(self._pool, probes, self.builds, self._options.jobs, timeout)

    def run(self, probes: Sequence[Probe], progress: Progress) -> list[Result]:
        """One result for each build and probe, in that order. Bad input that a probe meets ends the run."""
        options = self._options
        # Every build gets its first probes early, so that a model that one cannot read is refused early.
        plan = [(probe, build) for probe in probes for build in self.builds]
        results: dict[int, Result] = {}
        for finished in self._pool.run(
            [RunProbe(probe, Path(build.path), options.iterations, options.pairs) for probe, build in plan],
            jobs=options.jobs,
            timeout=options.timeout,
            wrap=valgrind.wrap if options.valgrind else None,
            on_start=lambda index: progress.start(plan[index][0].name),
        ):
            probe, build = plan[finished.index]
            if finished.answer is not None and (refusal := finished.answer.refusal) is not None:
                where = f"on ONNX Runtime {build.version}: " if len(self.builds) > 1 else ""
                raise UsageError(where + refusal.problem, refusal.remedy)
            for ledger in ledgers(finished) if options.pairs else ():
                self.sightings.look_in(ledger)
            result = self._amend(_result(probe.name, build, finished, options), finished)
            models = probe.settings.models
            results[finished.index] = dataclasses.replace(
                searching.noted(result, probe), model=models[0].name if len(models) == 1 else result.model
            )
            (progress.done if self._is_final(probe) else progress.put_off)(results[finished.index])
        return [
            results[index] for index in sorted(results, key=lambda index: (index % len(self.builds), index))
        ]

    def coverage(self) -> Coverage | None:
        """How much of the API the probes have called. Only a sweep counts that."""
        return None

    def _is_final(self, probe: Probe) -> bool:
        return True

    def _amend(self, result: Result, finished: Finished) -> Result:
        """For a sweep, which reads more from the child's directory."""
        return result

    def _prepare(
        self, batch: Sequence[OpenLibrary | ListProbes], subjects: Sequence[str], remedy: str
    ) -> list[Answer]:
        timeout = max(self._options.timeout, _MINIMUM_LOAD_SECONDS)
        ended = map(_unless_own_crash, self._pool.run(batch, jobs=self._options.jobs, timeout=timeout))
        answers = []
        for finished in sorted(ended, key=lambda finished: finished.index):
            if finished.no_room:
                raise finished.no_room
            if finished.answer is None:
                if finished.exit.timed_out:
                    cause = f"timed out after {timeout:g} s"
                else:
                    cause = f"failed: the process {linux.describe_exit(finished.exit.returncode)}"
                raise UsageError(f"{subjects[finished.index]} {cause}{finished.last_words}", remedy)
            if finished.answer.refusal is not None:
                raise finished.answer.refusal
            answers.append(finished.answer)
        return answers


def ledgers(finished: Finished) -> Iterator[LedgerFile]:
    for path in ledger_files(finished.exit.directory):
        with suppress(UsageError):  # judging reports it
            yield LedgerFile(path)


def _unless_own_crash(finished: Finished) -> Finished:
    if finished.answer is None:
        for problem in filter(None, map(own_crash, ledgers(finished))):
            raise InconclusiveError(problem)
    return finished


def _result(name: str, build: RuntimeInfo, finished: Finished, options: Options) -> Result:
    if failure := finished.no_room:
        return Result(name, error=f"{failure.problem}; {failure.remedy}", runtimes=[build])
    answer = finished.answer or Answer()
    ending = _ending(finished, options.timeout)
    if answer.skipped is not None and ending == Ending(exit_code=0):
        result = Result(name, skipped=True, notes=[answer.skipped], exit_code=0)
    else:
        result = _judge(name, finished, ending)
        if options.valgrind:
            errors = valgrind.findings(finished.exit.directory, finished.exit.pid)
            result = dataclasses.replace(result, findings=[*result.findings, *errors])

    notes = list(result.notes)
    if answer.traceback:
        notes.append(answer.traceback)
    if finished.output:
        notes.append(f"output:\n{finished.output}")
    others = [r for r in result.runtimes if os.path.realpath(r.path) != os.path.realpath(build.path)]
    return dataclasses.replace(result, notes=notes, runtimes=[build, *others], seconds=finished.exit.seconds)


def _ending(finished: Finished, timeout: float) -> Ending:
    returncode, answer = finished.exit.returncode, finished.answer
    error = answer.error if answer else None
    if finished.exit.timed_out:
        waited = f"timed out after {timeout:g} s" + (" while exiting" if answer else "")
        return Ending(error=f"{error}; then it {waited}" if error else waited)
    if returncode < 0:
        return Ending(signal=-returncode, error=error)
    if answer is None:
        error = f"the process {linux.describe_exit(returncode)} before the probe had finished"
        error += finished.last_words
    elif returncode and not error:
        error = f"the process {linux.describe_exit(returncode)} after the probe had finished"
    return Ending(exit_code=returncode, error=error)


def _judge(name: str, finished: Finished, ending: Ending) -> Result:
    problem = f"the process {linux.describe_exit(finished.exit.returncode)} and left no ledger"
    # Oldest first: any later ledger belongs to a process that the probe forked or executed.
    for path in ledger_files(finished.exit.directory):
        try:
            ledger = LedgerFile(path)
            if ledger.pid == finished.exit.pid:
                return judge_probe(
                    name, ledger, finished.answer.recording if finished.answer else None, ending
                )
        except UsageError as error:
            problem = error.problem
    return Result(name, error=ending.error or problem, exit_code=ending.exit_code, signal=ending.signal)
