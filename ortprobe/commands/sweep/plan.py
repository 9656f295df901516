"""Lists the probes of a sweep, and chooses those that a command line asks for."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase, translate
from typing import Any, cast

from ortprobe.api.calls.codegen import kind_of
from ortprobe.commands.sweep import callbacks, child, model_probes
from ortprobe.commands.sweep.calls.cases import batch_of, cases_of, is_release, why_left_out
from ortprobe.commands.sweep.calls.fixtures import MAKERS
from ortprobe.contract import functions
from ortprobe.contract.c_api import Function
from ortprobe.errors import UsageError
from ortprobe.probes import catalog
from ortprobe.probes.catalog import Probe
from ortprobe.probes.settings import Settings

_WITH_CALLBACKS = re.compile("|".join(map(translate, callbacks.FUNCTIONS)))


def _is_left_to_callbacks(function: Function) -> bool:
    """Whether the callback probes call it, and it needs a handle that only they can make."""
    if not _WITH_CALLBACKS.match(function.name):
        return False
    needed = [each for each in function.parameters if each.direction != "out"]
    return function.table != "OrtApi" or any(
        kind_of(each) in ("struct", "function") and each.base not in MAKERS for each in needed
    )


def _all(settings: Settings, under_valgrind: bool) -> Iterator[Probe]:
    """Yields every probe. The user's files come first, so that a bad one is refused at once."""

    def probe(name: str, own: Settings, cases: Sequence[str] = (), **fields: Any) -> Probe:
        bare_name = name.partition("[")[0]
        full = child.SweepSettings(
            **vars(own), name=bare_name, cases=tuple(cases), under_valgrind=under_valgrind
        )
        return Probe(name, child.__name__, "probe", full, **fields)

    usable = [each for each in catalog.catalogue() if each.about != "custom-ops" or settings.custom_ops]
    names = [each.name for each in usable if not each.on_request]  # the `failing-*` probes do what those do
    for check in sorted(catalog.plan(settings, names), key=lambda each: each.name != "custom-ops"):
        yield probe(check.name, check.settings, runs_model=check.runs_model, warmup=check.warmup)
    has_subject = settings.models or settings.provider or settings.provider_library
    for suffix, own in catalog.per_model(settings) or [("", settings)]:
        for name in (*(model_probes.UNFIT_INPUTS if has_subject else ()), *model_probes.AFTER_FEATURES):
            yield probe(name + suffix, own, runs_model=bool(own.models))
    yield from (probe(name, Settings()) for name in callbacks.PROBES)
    batches: dict[str, list[str]] = defaultdict(list)
    for name, function in functions().items():
        if not (_is_left_to_callbacks(function) or is_release(function) or why_left_out(function)):
            batches[batch_of(function)] += cases_of(name)
    yield from (probe(name, Settings(), cases) for name, cases in batches.items())


def plan(settings: Settings, only: Sequence[str] = (), *, under_valgrind: bool = False) -> list[Probe]:
    """Lists the probes to run. `only` holds names or glob patterns of probes, functions and cases."""
    probes = list(_all(settings, under_valgrind))
    for pattern in only:
        if any(_chosen(probe, [pattern]) for probe in probes):
            continue
        if any(fnmatchcase(name, pattern) for name in model_probes.UNFIT_INPUTS):
            raise UsageError(f"the probes {pattern!r} have nothing to run", "name a model or a provider")
        if fnmatchcase("custom-ops", pattern):
            raise UsageError("the probe custom-ops has no library", "name one with --custom-ops LIB")
        raise UsageError(
            f"no probe, function or case of the sweep is named {pattern!r}",
            "see them with ortprobe sweep --list",
        )
    return [chosen for probe in probes if (chosen := _chosen(probe, only))] if only else probes


def _chosen(probe: Probe, patterns: Sequence[str]) -> Probe | None:
    """Returns the probe, or the part of it that the patterns name."""

    def matches(*names: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns)

    if matches(probe.name, probe.name.partition("[")[0]):
        return probe
    cases = [case for case in cases_in(probe) if matches(case, case.partition(":")[0])]
    return part(probe, cases) if cases else None


def cases_in(probe: Probe) -> tuple[str, ...]:
    return cast(child.SweepSettings, probe.settings).cases


def part(batch: Probe, cases: Sequence[str]) -> Probe:
    """Returns a batch with only these cases. A case that is alone gives the probe its name."""
    settings = dataclasses.replace(cast(child.SweepSettings, batch.settings), cases=tuple(cases))
    return dataclasses.replace(batch, name=cases[0] if len(cases) == 1 else batch.name, settings=settings)
