"""Lists the probes of a sweep, and chooses those that a command line asks for."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase, translate

from ortprobe.api.calls.codegen import kind_of
from ortprobe.commands.sweep import callbacks, model_probes
from ortprobe.commands.sweep.calls.cases import batch_of, cases_of, is_release, why_left_out
from ortprobe.commands.sweep.calls.fixtures import MAKERS
from ortprobe.contract import functions
from ortprobe.contract.c_api import Function
from ortprobe.errors import UsageError
from ortprobe.probes import catalog
from ortprobe.probes.settings import Settings

_WITH_CALLBACKS = re.compile("|".join(map(translate, callbacks.FUNCTIONS)))


@dataclass(frozen=True)
class Job:
    """One probe: a batch of `cases`, or else the function that `probe_function` has for `probe`."""

    name: str
    settings: Settings
    probe: str | None = None
    cases: tuple[str, ...] = ()
    runs_model: bool = False
    warmup: int | None = None

    @property
    def is_own(self) -> bool:
        """Whether only the sweep's own small models and callbacks take part."""
        return self.settings == Settings()


def probe_function(name: str) -> Callable[..., object]:
    return {**model_probes.AFTER_FEATURES, **model_probes.UNFIT_INPUTS, **callbacks.PROBES}.get(
        name
    ) or catalog.probe_function(name)


def _is_left_to_callbacks(function: Function) -> bool:
    """Whether the callback probes call it, and it needs a handle that only they can make."""
    if not _WITH_CALLBACKS.match(function.name):
        return False
    needed = [each for each in function.parameters if each.direction != "out"]
    return function.table != "OrtApi" or any(
        kind_of(each) in ("struct", "function") and each.base not in MAKERS for each in needed
    )


def _batches() -> list[Job]:
    batches: dict[str, list[str]] = defaultdict(list)
    for name, function in functions().items():
        if not (_is_left_to_callbacks(function) or is_release(function) or why_left_out(function)):
            batches[batch_of(function)] += cases_of(name)
    return [Job(name, Settings(), cases=tuple(cases)) for name, cases in batches.items()]


def _all(settings: Settings) -> list[Job]:
    """Lists every probe. The user's files come first, so that a bad one is refused at once."""
    usable = [each for each in catalog.catalogue() if each.about != "custom-ops" or settings.custom_ops]
    names = [each.name for each in usable if not each.on_request]  # the `failing-*` probes do what those do
    checks = sorted(catalog.plan(settings, names), key=lambda each: each.name != "custom-ops")
    jobs = [Job(c.name, c.settings, c.name.partition("[")[0], (), c.runs_model, c.warmup) for c in checks]
    has_subject = settings.models or settings.provider or settings.provider_library
    for suffix, own in catalog.per_model(settings) or [("", settings)]:
        probes = [*(model_probes.UNFIT_INPUTS if has_subject else ()), *model_probes.AFTER_FEATURES]
        jobs += [Job(name + suffix, own, name, runs_model=bool(own.models)) for name in probes]
    return [*jobs, *(Job(name, Settings(), name) for name in callbacks.PROBES), *_batches()]


def plan(settings: Settings, only: Sequence[str] = ()) -> list[Job]:
    """Lists the probes to run. `only` holds names or glob patterns of probes, functions and cases."""
    jobs = _all(settings)
    for pattern in only:
        if any(_chosen(job, [pattern]) for job in jobs):
            continue
        if any(fnmatchcase(name, pattern) for name in model_probes.UNFIT_INPUTS):
            raise UsageError(f"the probes {pattern!r} have nothing to run", "name a model or a provider")
        if fnmatchcase("custom-ops", pattern):
            raise UsageError("the probe custom-ops has no library", "name one with --custom-ops LIB")
        raise UsageError(
            f"no probe, function or case of the sweep is named {pattern!r}",
            "see them with ortprobe sweep --list",
        )
    return [chosen for job in jobs if (chosen := _chosen(job, only))] if only else jobs


def _chosen(job: Job, patterns: Sequence[str]) -> Job | None:
    """Returns the job, or the part of it that the patterns name."""

    def matches(*names: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns)

    if matches(job.name, job.probe or job.name):
        return job
    cases = tuple(case for case in job.cases if matches(case, case.partition(":")[0]))
    return part(job, cases) if cases else None


def part(job: Job, cases: Sequence[str]) -> Job:
    """Returns a batch with only these cases. A case that is alone gives the probe its name."""
    return dataclasses.replace(job, name=cases[0] if len(cases) == 1 else job.name, cases=tuple(cases))
