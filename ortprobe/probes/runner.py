"""Runs probes on builds, and turns each child's ending, answer and ledger into a result."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortprobe.contract.pairs import Pair
from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.ledger.file import LedgerFile, PairSightings
from ortprobe.ledger.folder import ledger_files
from ortprobe.measure.other_process import Ending, judge_probe, own_crash
from ortprobe.probes.catalog import PREFIX, Probe
from ortprobe.probes.child import ProbeAnswer, identify_build, list_probes, run_probe
from ortprobe.probes.pool import Pool
from ortprobe.probes.search import Search, dimensions_of, find_inputs
from ortprobe.probes.settings import Settings
from ortprobe.report.data import Coverage, Result, RuntimeInfo
from ortprobe.system.child import Child, Limits

if TYPE_CHECKING:
    from ortprobe.report.formats.streaming import Stream

# A short --timeout is meant for the probes. Loading a large build or importing a script may take longer.
_MINIMUM_LOAD_SECONDS = 10.0


@dataclass(frozen=True)
class RunOptions:
    """How probes are run. Each field comes from the flag of that name."""

    jobs: int
    timeout: float
    iterations: int | None = None
    valgrind: bool = False
    pairs: tuple[Pair, ...] = ()


class Runner:
    """Runs probes on `builds`. Neither a runtime nor a user's script is ever loaded into this process."""

    def __init__(self, pool: Pool, libraries: Sequence[Path], options: RunOptions) -> None:
        """Tries each library once, or the default one, so that a bad one is refused before any probe."""
        self._pool, self._options = pool, options
        self._load_timeout = max(options.timeout, _MINIMUM_LOAD_SECONDS)
        self.sightings = PairSightings(options.pairs)
        paths: Sequence[Path | None] = libraries or [None]
        starts = (pool.server.start(partial(identify_build, path)) for path in paths)
        children = dict(pool.server.in_parallel(starts, options.jobs, Limits(self._load_timeout)))
        builds: dict[str, RuntimeInfo] = {}
        for index, path in enumerate(paths):
            work = f"loading {path or 'the default ONNX Runtime library'}"
            build = _result_of(children[index], work, "pass a working ONNX Runtime library with --lib")
            builds[os.path.realpath(build.path)] = build
        self.builds = list(builds.values())

    def list_probes(self, scripts: Sequence[Path]) -> dict[Path, list[str]]:
        """The names of each script's probe functions."""
        jobs = [partial(list_probes, script, Path(self.builds[0].path)) for script in scripts]
        children = {}
        for index, child, directory in self._pool.run_traced(jobs, self._options.jobs, self._load_timeout):
            children[scripts[index]] = child
            for problem in () if child.has_answered else filter(None, map(own_crash, ledgers(directory))):
                raise InconclusiveError(problem)
        remedy = f"move the script's work into its {PREFIX}* functions"
        functions = {
            script: _result_of(children[script], f"importing {script}", remedy) for script in scripts
        }
        for script, names in functions.items():
            if not names:
                raise UsageError(f"no probes in {script}", f"define one, such as `def {PREFIX}session(ort):`")
        return functions

    def _share_dims(self, probes: Sequence[Probe], settings: Settings) -> Iterator[Probe]:
        """Gives each probe the sizes whose names its model has, by asking the newest build that loads it.

        A name that no model has goes to all, to be refused there, unless some model did not load.
        """
        server, names = self._pool.server, dict[Path, set[str]]()
        for build in sorted(self.builds, key=version_order, reverse=True):
            models = [model for model in settings.models if model not in names]
            starts = (
                server.start(partial(dimensions_of, Path(build.path), each, settings)) for each in models
            )
            for index, child in server.in_parallel(starts, self._options.jobs, Limits(self._load_timeout)):
                if child.result is not None:
                    names[models[index]] = child.result
        strays = (
            set(settings.dims).difference(*names.values()) if len(names) == len(settings.models) else set()
        )
        for probe in probes:
            own = strays.union(*(names.get(model, ()) for model in probe.settings.models))
            dims = {name: size for name, size in probe.settings.dims.items() if name in own}
            yield replace(probe, settings=replace(probe.settings, dims=dims))

    def find_inputs(self, probes: Sequence[Probe], settings: Settings) -> list[Probe]:
        """Returns the probes, with sizes and values that their models run on. All builds get the same."""
        if settings.dims and len(settings.models) > 1:
            probes = list(self._share_dims(probes, settings))
        waiting = {probe.settings.models[0]: probe.settings for probe in probes if probe.runs_model}
        searches: dict[Path, Search] = {}
        # The newest build reads the most models, and is the strictest about their inputs.
        for build in sorted(self.builds, key=version_order, reverse=True):
            models, library = list(waiting.values()), Path(build.path)
            try:
                found = find_inputs(
                    self._pool.server, models, library, self._options.jobs, self._load_timeout, quick=True
                )
            except UsageError as error:
                raise self._on_build(error, build) from None
            for model, search in found.items():
                if search.choice:
                    del waiting[model]
                if search.choice or model not in searches:
                    searches[model] = search
        return [_with_inputs(probe, searches) for probe in probes]

    def run(self, probes: Sequence[Probe], progress: Stream | None = None) -> list[Result]:
        """One result for each build and probe, in that order. Bad input that a probe meets ends the run."""
        options = self._options
        # Every build gets its first probes early, so that a model that one cannot read is refused early.
        plan = [(probe, build) for probe in probes for build in self.builds]

        def jobs() -> Iterator[Callable[[Path], object]]:
            for probe, build in plan:
                if progress:
                    progress.start(probe.name)
                yield partial(run_probe, probe, Path(build.path), options.iterations, options.pairs)

        results: dict[int, Result] = {}
        ended = self._pool.run_traced(jobs(), options.jobs, options.timeout, valgrind=options.valgrind)
        for index, child, directory in ended:
            probe, build = plan[index]
            if child.refusal:
                raise self._on_build(child.refusal, build)
            for ledger in ledgers(directory) if options.pairs else ():
                self.sightings.look_in(ledger)
            results[index] = self._result(probe, build, child, directory)
            if progress:
                (progress.done if self._is_final(probe) else progress.put_off)(results[index])
        order = sorted(results, key=lambda index: (index % len(self.builds), index))
        return [results[index] for index in order]

    def coverage(self) -> Coverage | None:
        """How much of the API the probes have called. Only a sweep counts that."""
        return None

    def _is_final(self, probe: Probe) -> bool:
        """Whether this probe's result stands. In a sweep, further probes may replace it."""
        return True

    def _on_build(self, error: UsageError, build: RuntimeInfo) -> UsageError:
        where = f"on ONNX Runtime {build.version}: " if len(self.builds) > 1 else ""
        return UsageError(where + error.problem, error.remedy)

    def _result(self, probe: Probe, build: RuntimeInfo, child: Child, directory: Path) -> Result:
        answer: ProbeAnswer = child.result or ProbeAnswer()
        ending = _ending(child, answer.error)
        if answer.skipped is not None and ending == Ending(exit_code=0):
            result = Result(probe.name, skipped=True, notes=[answer.skipped], exit_code=0)
        else:
            result = _judge(probe.name, child, directory, answer, ending)
            if self._options.valgrind:
                from ortprobe.probes import valgrind

                result = replace(
                    result, findings=[*result.findings, *valgrind.findings(directory, child.pid)]
                )

        search = probe.search if probe.search and not result.skipped else Search(None)
        notes = [search.note, *result.notes, answer.traceback, child.output and f"output:\n{child.output}"]
        others = [r for r in result.runtimes if os.path.realpath(r.path) != os.path.realpath(build.path)]
        models = probe.settings.models
        return replace(
            result,
            notes=list(filter(None, notes)),
            runtimes=[build, *others],
            seconds=child.seconds,
            input_shapes=search.shapes or result.input_shapes,
            model=models[0].name if len(models) == 1 else result.model,
        )


def unchecked(results: Sequence[Result]) -> str | None:
    """Names each build that skipped all its probes, or all those of one model. It is not known to be clean.

    None if there is no such build, or if nothing ran at all, which a report says by itself.
    """
    ran = {(result.runtimes[0], result.model) for result in results if not result.skipped}
    builds_that_ran = {build for build, _ in ran}
    builds = {result.runtimes[0] for result in results}
    gaps = []
    for result in results if ran else ():
        build = result.runtimes[0]
        has_namesake = sum(other.version == build.version for other in builds) > 1
        name = f"ONNX Runtime {build.version}" + (f" ({build.path})" if has_namesake else "")
        if build not in builds_that_ran:
            gaps.append(f"{name} ran no probe")
        elif result.model and (build, result.model) not in ran:
            gaps.append(f"{name} ran no probe of {result.model}")
    return "; ".join(dict.fromkeys(gaps)) or None


def ledgers(directory: Path) -> Iterator[LedgerFile]:
    """The ledgers in a child's directory that can be opened."""
    for path in ledger_files(directory):
        with suppress(UsageError):  # judging reports it
            yield LedgerFile(path)


def version_order(build: RuntimeInfo) -> list[int]:
    """A key that sorts builds from the oldest to the newest."""
    return [int(number) for number in re.findall(r"\d{1,9}", build.version)]


def _result_of(child: Child, work: str, remedy: str) -> Any:
    """What a preparatory job returned. If it did not, raises a `UsageError` about its `work`."""
    if child.refusal:
        raise child.refusal
    if not child.has_answered:
        cause = child.ending if child.exceeded else f"failed: the process {child.ending}"
        raise UsageError(f"{work} {cause}{child.last_words}", remedy)
    return child.result


def _with_inputs(probe: Probe, searches: dict[Path, Search]) -> Probe:
    settings = probe.settings
    search = searches.get(settings.models[0]) if settings.models else None
    if search and search.choice:
        settings = replace(settings, dims=settings.dims | search.choice.dims, values=search.choice.values)
    return replace(probe, settings=settings, search=search if probe.runs_model else None)


def _ending(child: Child, error: str | None) -> Ending:
    """How the child ended. `error` is the one that its probe met."""
    returncode = child.returncode or 0
    if child.exceeded == "seconds":
        waited = child.ending + (" while exiting" if child.has_answered else "")
        return Ending(error=f"{error}; then it {waited}" if error else waited)
    if returncode < 0:
        return Ending(signal=-returncode, error=error)
    if not child.has_answered:
        error = f"the process {child.ending} before the probe had finished{child.last_words}"
    elif returncode and not error:
        error = f"the process {child.ending} after the probe had finished"
    return Ending(exit_code=returncode, error=error)


def _judge(name: str, child: Child, directory: Path, answer: ProbeAnswer, ending: Ending) -> Result:
    problem = f"the process {child.ending} and left no ledger"
    # Oldest first: any later ledger belongs to a process that the probe forked or executed.
    for path in ledger_files(directory):
        try:
            ledger = LedgerFile(path)
            if ledger.pid == child.pid:
                return judge_probe(name, ledger, answer.recording, ending)
        except UsageError as error:
            problem = error.problem
    return Result(name, error=ending.error or problem, exit_code=ending.exit_code, signal=ending.signal)
