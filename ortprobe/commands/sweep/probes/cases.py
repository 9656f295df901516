"""The calls that the sweep derives from `cdefs/`: each function as it should succeed, and with each fault."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ortprobe.commands.sweep.probes.arguments import kind_of
from ortprobe.commands.sweep.probes.faults import variants
from ortprobe.contract import functions
from ortprobe.contract.types import Function, Parameter
from ortprobe.errors import UnsupportedError

ENVIRONMENT = "calls-environment"
# A process costs as much as hundreds of calls, so related types share one.
_BATCHES = {
    "calls-session": r"OrtSession",
    "calls-session-options": r"OrtSessionOptions",
    "calls-runs": r"OrtRunOptions|OrtIoBinding|OrtLoraAdapter",
    "calls-values": r"OrtValue",
    "calls-types": r".*Type.*Info|OrtModelMetadata",
    "calls-memory": r"OrtMemoryInfo|OrtAllocator|OrtArenaCfg|OrtPrepacked.*",
    "calls-providers": r".*(ProviderOptions|Device|Stream).*",
    "calls-model-editor": r"Ort(ValueInfo|OpAttr|Node|Graph|Model)",
    "calls-compilation": r"OrtModelCompilationOptions",
}


@dataclass(frozen=True)
class Case:
    """One call for each of `values`, which take the place of `parameter`. Without one, the usual call.

    With `twice`, the same call has been made on the same object before.
    """

    name: str
    function: str
    parameter: str | None = None
    values: tuple[Any, ...] = (None,)
    twice: bool = False


def why_left_out(function: Function) -> str | None:
    if function.name == "EnableTelemetryEvents":
        return "it would turn telemetry on"
    is_unmodelled = any(rule.ownership == "unmodelled" for rule in function.rules)
    if is_unmodelled and all(each.base != "char" for each in function.parameters):
        return "it hands out functions that ortprobe cannot follow"
    return None


def is_release(function: Function) -> bool:
    """These are called on whatever the other calls make."""
    return function.name.startswith("Release") and any(r.ownership == "released" for r in function.rules)


def _inputs(function: Function) -> list[Parameter]:
    """Not the lengths that `ort.api` fills in."""
    lengths = {each.length for each in function.parameters if each.direction != "out"}
    return [
        each
        for each in function.parameters
        if each.direction != "out"
        and each.name not in lengths
        and not (each.direction == "inout" and each.ctype == "size_t*")
    ]


@functools.cache
def cases_of(name: str) -> dict[str, Case]:
    function = functions()[name]
    return {case.name: case for case in (Case(name, name), *_faulty(function))}


def _faulty(function: Function) -> Iterator[Case]:
    for first in function.parameters[:1]:
        if kind_of(first) == "struct" and first.ctype == f"{first.base}*":
            yield Case(f"{function.name}:twice", function.name, twice=True)
    for parameter in _inputs(function):
        try:
            found = variants(function, parameter)
        except UnsupportedError:  # the usual call says so
            return
        for label, values in found.items():
            name = f"{function.name}:{parameter.name}={label}"
            yield Case(name, function.name, parameter.name, tuple(values))


def case_named(name: str) -> Case:
    return cases_of(name.partition(":")[0])[name]


def batch_of(function: Function) -> str:
    """The probe that calls it, named after the type that it works on."""
    changes_env = any(
        each.ctype in ("OrtEnv*", "OrtEnv**") or each.base == "OrtThreadingOptions"
        for each in function.parameters
    )
    if changes_env:
        return ENVIRONMENT
    handles = [each for each in function.parameters if kind_of(each) == "struct"]
    made = [each for each in handles if each.direction == "out" and function.name.startswith("Create")]
    subject = (made or handles)[0].base if handles else ""
    return next((name for name, types in _BATCHES.items() if re.fullmatch(types, subject)), "calls-other")
