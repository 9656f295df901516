"""Registers an operator library in all three ways. Its entry point succeeds, fails or is missing."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ortprobe.api.allocator import plugin_path
from ortprobe.api.calls.codegen import error_from
from ortprobe.api.errors import must_fail
from ortprobe.probes.fixture import Steps, environment
from ortprobe.runtime import Runtime


def _with_handle(ort: Runtime, options: Any, path: Path) -> None:
    """Through `raw`, as even a failing call hands out the library's handle."""
    handle = ort.ffi.new("void**")
    status = ort.raw.RegisterCustomOpsLibrary(options, os.fsencode(path), handle)
    if handle[0]:
        _ctypes.dlclose(int(ort.ffi.cast("uintptr_t", handle[0])))
    if status:
        raise error_from(ort.raw, "RegisterCustomOpsLibrary", status)


def _by_path(ort: Runtime, options: Any, path: Path) -> None:
    ort.api.RegisterCustomOpsLibrary_V2(options, path)


def _by_function(ort: Runtime, options: Any, path: Path) -> None:
    ort.api.RegisterCustomOpsUsingFunction(options, "RegisterCustomOps")


def _probe(fault: str | None, ort: Runtime) -> Steps:
    path = plugin_path().with_name("libortprobe_operators.so")
    ways = (
        [_with_handle, _by_path, _by_function] if ort.has("RegisterCustomOpsLibrary_V2") else [_with_handle]
    )
    if fault == "missing":
        path = plugin_path()
    else:
        library = ctypes.CDLL(str(path), os.RTLD_GLOBAL)
        ctypes.c_int.in_dll(library, "ortprobe_operators_error").value = ort.api.ORT_FAIL if fault else 0

    def step() -> None:
        for register in ways:
            with (
                ort.releasing(ort.api.CreateSessionOptions()) as options,
                must_fail("registering the library") if fault else nullcontext(),
            ):
                register(ort, options, path)

    with environment(ort):
        yield step


PROBES: dict[str, Callable[..., object]] = {
    "operator-library": functools.partial(_probe, None),
    "failing-RegisterCustomOps": functools.partial(_probe, "failing"),
    "missing-RegisterCustomOps": functools.partial(_probe, "missing"),
}
