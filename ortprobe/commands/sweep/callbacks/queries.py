"""Asks a handle everything that the C API can ask of it, with good arguments and with bad ones.

The functions come from cdefs/, so those of a new release are called without a change here.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ortprobe.api.ffi import compiled_ffi
from ortprobe.commands.sweep.callbacks.bench import Bench, type_name
from ortprobe.contract import functions
from ortprobe.contract.c_api import Function, Parameter
from ortprobe.errors import OrtError

TOO_GREAT = 99  # as an index or an enum it is wrong; as the length of an array to fill it is ample


def query(bench: Bench, handle: Any, names: Sequence[str] = (), *, without: str = "") -> dict[str, list[Any]]:
    """Calls each function that takes the handle first, as const, and otherwise only plain values.

    A string is each of `names`, and a wrong one. Gives the borrowed results of each function's good calls.
    """
    results: dict[str, list[Any]] = {}
    for function in _readers(type_name(handle)):
        if function.name == without or not bench.ort.has(function.name):
            continue
        choices = [_choices(bench, parameter, names) for parameter in _inputs(function)[1:]]
        for arguments in itertools.product(*choices):
            with suppress(OrtError):
                result = getattr(bench.api, function.name)(handle, *arguments)
                if not _release(bench, function, result):
                    results.setdefault(function.name, []).append(result)
    return results


def handles(results: dict[str, list[Any]], *function_names: str) -> list[Any]:
    """The distinct handles that these functions gave, alone or in lists."""
    found = [result for name in function_names for result in results.get(name, ())]
    each = (item for result in found for item in (result if isinstance(result, list) else [result]))
    return list(dict.fromkeys(filter(None, each)))


@functools.cache
def _readers(type_name: str) -> list[Function]:
    return [
        function
        for function in functions().values()
        if function.parameters and function.parameters[0].ctype == f"const {type_name}*"
    ]


def _inputs(function: Function) -> list[Parameter]:
    sizes = {each.length for each in function.parameters if each.direction == "out"}
    return [
        each
        for each in function.parameters
        if each.direction == "in" or (each.direction == "inout" and each.name not in sizes)
    ]


def _choices(bench: Bench, parameter: Parameter, names: Sequence[str]) -> list[Any]:
    """None at all for a parameter that is no plain value, which leaves its function out."""
    api = bench.api
    if parameter.ctype == "const char*":
        return [*names, "no such name"]
    if parameter.ctype == "OrtAllocator*":
        return [api.GetAllocatorWithDefaultOptions()]
    if parameter.ctype == "const OrtMemoryInfo*":
        return bench.once(cpu_and_absent)
    if parameter.depth:
        return [None] if parameter.optional else []
    ctype = compiled_ffi().typeof(parameter.ctype)
    if ctype.kind == "enum":
        return [*ctype.elements, TOO_GREAT]
    return [0, 1, TOO_GREAT] if ctype.kind == "primitive" else []


def cpu_and_absent(bench: Bench) -> list[Any]:
    """The CPU's, and that of a device which no session has. For `Bench.once`."""
    api = bench.api
    infos = (api.CreateMemoryInfo(name, api.OrtDeviceAllocator, 0, 0) for name in ("Cpu", "Cuda"))
    return [bench.own(info, bench.lasting) for info in infos]


def _release(bench: Bench, function: Function, result: Any) -> bool:
    """Releases the result, if it is the caller's."""
    api, first = bench.api, result[0] if isinstance(result, tuple) else result
    for rule in function.rules:
        if rule.ownership == "owned":
            if first:
                bench.release(first)
            return True
        if rule.ownership in ("block", "block-of-blocks"):
            inner = list(first[0 : result[1]]) if first and rule.ownership == "block-of-blocks" else []
            for block in filter(None, (*inner, first)):
                api.AllocatorFree(api.GetAllocatorWithDefaultOptions(), block)
            return True
    return False
