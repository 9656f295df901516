"""Asks a handle everything that the C API can ask of it, with good arguments and with bad ones.

The functions come from cdefs/, so those of a new release are called without a change here.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from ortprobe.api.ffi import compiled_ffi, pointee_name
from ortprobe.commands.sweep.callbacks.harness import Harness
from ortprobe.commands.sweep.calls.fixtures import Fixtures, python_parameters
from ortprobe.contract import functions
from ortprobe.contract.c_api import Function, Parameter
from ortprobe.errors import OrtError

TOO_GREAT = 99  # as an index or an enum it is wrong; as the length of an array to fill it is ample


def query(h: Harness, handle: Any, names: Sequence[str] = (), *, without: str = "") -> dict[str, list[Any]]:
    """Calls each function that takes the handle first, as const, and otherwise only plain values.

    A string is each of `names`, and a wrong one. Returns each function's results. Only borrowed ones are
    still valid.
    """
    results: dict[str, list[Any]] = defaultdict(list)
    for function in _readers(pointee_name(handle)):
        if function.name == without or not h.ort.has(function.name):
            continue
        inputs = python_parameters(getattr(h.api, function.name))
        choices = [_choices(h, function.parameter(name), names) for name in inputs[1:]]
        for values in itertools.product([handle], *choices):
            with suppress(OrtError), ExitStack() as stack:
                arguments = dict(zip(inputs, values, strict=True))
                results[function.name].append(Fixtures(h.ort, stack).invoke(function.name, arguments))
    return results


def handles(results: dict[str, list[Any]], *function_names: str) -> list[Any]:
    """Lists the distinct handles that these functions returned, alone or in lists."""
    found = [result for name in function_names for result in results.get(name, ())]
    each = (item for result in found for item in (result if isinstance(result, list) else [result]))
    return list(dict.fromkeys(filter(None, each)))


@functools.cache
def _readers(handle_type: str) -> list[Function]:
    return [
        function
        for function in functions().values()
        if function.parameters and function.parameters[0].ctype == f"const {handle_type}*"
    ]


def _choices(h: Harness, parameter: Parameter, names: Sequence[str]) -> list[Any]:
    """Lists the values to pass. A parameter that is no plain value has none, so its function is skipped."""
    api = h.api
    if parameter.ctype == "const char*":
        return [*names, "no such name"]
    if parameter.ctype == "OrtAllocator*":
        return [api.GetAllocatorWithDefaultOptions()]
    if parameter.ctype == "const OrtMemoryInfo*":
        return h.once(cpu_and_absent)
    if parameter.depth:
        return [None] if parameter.optional else []
    ctype = compiled_ffi().typeof(parameter.ctype)
    if ctype.kind == "enum":
        return [*ctype.elements, TOO_GREAT]
    return [0, 1, TOO_GREAT] if ctype.kind == "primitive" else []


def cpu_and_absent(h: Harness) -> list[Any]:
    """Makes the memory infos of the CPU, and of a device that no session has. For `Harness.once`."""
    api = h.api
    infos = (api.CreateMemoryInfo(name, api.OrtDeviceAllocator, 0, 0) for name in ("Cpu", "Cuda"))
    return [h.own(info, h.lasting) for info in infos]
