"""Finds inputs for each model before its probes start, in child processes that may crash or hang."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ortprobe.errors import UsageError
from ortprobe.probes.runner.pool import Finished, Pool
from ortprobe.probes.runner.tasks import FindInputs, Probe
from ortprobe.probes.search_notes import REMEDY, Attempt
from ortprobe.probes.settings import Settings
from ortprobe.report.data import Result, RuntimeInfo
from ortprobe.system import linux

if TYPE_CHECKING:
    from ortprobe.probes.search import Search


def with_inputs(
    pool: Pool, probes: Sequence[Probe], builds: Sequence[RuntimeInfo], jobs: int, timeout: float
) -> list[Probe]:
    """The probes, with what was found in the settings of those that run a model. All builds get the same."""
    models = {probe.settings.models[0]: probe.settings for probe in probes if probe.runs_model}
    searches: dict[Path, Search] = {}
    # The newest build reads the most models, and is the strictest about their inputs.
    for build in sorted(builds, key=_version, reverse=True):
        waiting = [
            each for model, each in models.items() if not (model in searches and searches[model].choice)
        ]
        try:
            found = find_inputs(pool, waiting, Path(build.path), jobs, timeout)
        except UsageError as error:
            where = f"on ONNX Runtime {build.version}: " if len(builds) > 1 else ""
            raise UsageError(where + error.problem, error.remedy) from None
        searches |= {model: each for model, each in found.items() if each.choice or model not in searches}
    return [_with(probe, searches.get(next(iter(probe.settings.models), Path()))) for probe in probes]


def noted(result: Result, probe: Probe) -> Result:
    """The result, with the inputs that its probe used."""
    if probe.search is None or result.skipped:
        return result
    notes = [probe.search.note, *result.notes] if probe.search.note else result.notes
    return replace(result, notes=notes, input_shapes=probe.search.shapes or result.input_shapes)


def notes(probes: Sequence[Probe]) -> list[str]:
    """One for each model that did not run on the first guess."""
    return list(dict.fromkeys(probe.search.note for probe in probes if probe.search and probe.search.note))


def check_flags(probes: Sequence[Probe]) -> None:
    """A model that does not run on what the user gave it is bad input."""
    for probe in probes:
        settings = probe.settings
        given = [f"--dim {name}={size}" for name, size in settings.dims.items()]
        given += [f"the inputs in {settings.inputs}"] if settings.inputs else []
        if given and probe.search and not probe.search.choice:
            raise UsageError(f"model {settings.models[0]} does not run with {', '.join(given)}", REMEDY)


def _version(build: RuntimeInfo) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", build.version)]


def _with(probe: Probe, search: Search | None) -> Probe:
    if search is None:
        return probe
    settings = probe.settings
    if search.choice:
        settings = replace(settings, dims=settings.dims | search.choice.dims, values=search.choice.values)
    return replace(probe, settings=settings, search=search if probe.runs_model else None)


def find_inputs(
    pool: Pool, models: Sequence[Settings], library: Path, jobs: int, timeout: float
) -> dict[Path, Search]:
    """A model is left out if the build is too old for it, or died while loading it or on the first guess.

    Its probes then meet the same, and report it. Looking for inputs that avoid that crash would hide it.
    """
    searches = {}
    batch = [FindInputs(settings, library, timeout) for settings in models]
    while batch:
        from ortprobe.probes.search import LONGEST_RUN, MOST_SECONDS  # brings the bindings, which are slow

        again = []
        for finished in pool.run(batch, jobs=jobs, timeout=timeout + MOST_SECONDS + 2 * LONGEST_RUN):
            task, answer = batch[finished.index], finished.answer
            if answer and answer.refusal:
                raise answer.refusal
            if answer and answer.search:
                searches[task.settings.models[0]] = answer.search
            elif answer and len(answer.attempts) > 1:
                *made, last = answer.attempts
                again.append(replace(task, earlier=(*made, Attempt(last.choice, _death(finished), True))))
        batch = again
    return searches


def _death(finished: Finished) -> str:
    if finished.exit.timed_out or finished.exit.returncode == -signal.SIGALRM:
        return "the run took too long, and was stopped"
    return f"the process {linux.describe_exit(finished.exit.returncode)}"
