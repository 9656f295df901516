"""Scenarios that register a library which loads, and then succeed or fail at each later stage.

Each registers a new copy of its library. If ORT forgets to unload it, the copies pile up, whereas one file
would only gain references that nothing can see.
"""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import os
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from ortprobe.api.allocator import plugin_path
from ortprobe.api.calls.codegen import error_from
from ortprobe.api.errors import must_fail
from ortprobe.api.ffi import address
from ortprobe.commands.sweep.callbacks.harness import Harness, Scenario
from ortprobe.commands.sweep.callbacks.plugin import ENTRY_POINTS, PluginMode, register
from ortprobe.commands.sweep.models import ABS_MUL
from ortprobe.errors import OrtError, UnsupportedError

_OPERATORS = plugin_path().with_name("libortprobe_operators.so")
_REGISTER = "RegisterCustomOps"


def _copy(h: Harness, library: Path, without: str = "") -> Path:
    """Writes a new copy of the library, in which the function `without` cannot be found."""
    if os.statvfs(h.folder).f_flag & os.ST_NOEXEC:
        raise UnsupportedError(
            f"no library can be loaded from {h.folder.parent}; set TMPDIR to another folder"
        )
    ctypes.CDLL(str(library), os.RTLD_GLOBAL)  # so that the copies use its variables in place of their own
    data = library.read_bytes()
    with tempfile.NamedTemporaryFile(dir=h.folder, prefix=library.stem, suffix=".so", delete=False) as copy:
        copy.write(data.replace(without.encode(), without.upper().encode()))
    h.stack.callback(os.remove, copy.name)
    return Path(copy.name)


def unloading(h: Harness) -> None:
    """Register and unregister a plug-in with two factories, so that the second can fail after the first."""
    register(h, PluginMode(factories=2), _copy(h, plugin_path()))


def registered_twice(h: Harness) -> None:
    """Register a plug-in under a name that is taken."""
    register(h)
    with must_fail("a second registration"):
        register(h, path=_copy(h, plugin_path()))


def _plugin_without(entry_point: str, h: Harness) -> None:
    with must_fail("registering the library", match=entry_point):
        register(h, path=_copy(h, plugin_path(), entry_point))


def _with_handle(h: Harness, options: Any, path: Path) -> None:
    """Registers through `raw`, as even a failing call hands out the library's handle to close."""
    handle = h.ffi.new("void**")
    status = h.ort.raw.RegisterCustomOpsLibrary(options, os.fsencode(path), handle)
    if handle[0]:
        h.stack.callback(_ctypes.dlclose, address(handle[0]))
    if status:
        raise error_from(h.ort.raw, "RegisterCustomOpsLibrary", status)


def _by_path(h: Harness, options: Any, path: Path) -> None:
    h.api.RegisterCustomOpsLibrary_V2(options, path)


def _by_function(h: Harness, options: Any, path: Path) -> None:
    h.api.RegisterCustomOpsUsingFunction(options, _REGISTER)


def _operator_library(h: Harness, *, domains: int = 1, fails: bool = False, without: str = "") -> None:
    """Register operators in each of the three ways. Then use the options, as a program that goes on does.

    The library is registered once for each of `domains`, or once with no domain to add.
    """
    assert h.env  # ORT logs a failure
    original = ctypes.CDLL(str(_OPERATORS))
    ctypes.c_bool.in_dll(original, "ortprobe_operators_fails").value = fails
    ways = [_with_handle]
    if h.ort.has("RegisterCustomOpsLibrary_V2"):
        ways += [_by_path] if without else [_by_path, _by_function]
    for way in ways:
        added = [h.own(h.api.CreateCustomOpDomain("ortprobe.library")) for _ in range(domains)]
        options = h.new_options()
        for domain in added or [h.ffi.NULL]:
            ctypes.c_void_p.in_dll(original, "ortprobe_operators_domain").value = address(domain)
            with must_fail("registering", match=without or "on purpose") if fails else nullcontext():
                way(h, options, _copy(h, _OPERATORS, without))
        with suppress(OrtError) if domains > 1 else nullcontext():  # ORT refuses two domains of one name
            h.new_session(ABS_MUL, options)


SCENARIOS: dict[str, Scenario] = {
    "plugin-unloading": unloading,
    "plugin-registered-twice": registered_twice,
    **{f"missing-{name}": functools.partial(_plugin_without, name) for name in ENTRY_POINTS},
    "operator-library": _operator_library,
    "operator-library-twice": functools.partial(_operator_library, domains=2),
    f"failing-{_REGISTER}": functools.partial(_operator_library, domains=0, fails=True),
    f"failing-{_REGISTER}-half-way": functools.partial(_operator_library, fails=True),
    f"missing-{_REGISTER}": functools.partial(_operator_library, fails=True, without=_REGISTER),
}
