"""The small library of native/plugin/library/plugin.c, for callbacks written in Python."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Any

from ortprobe.api.ffi import compiled_ffi
from ortprobe.ledger import attach
from ortprobe.ledger.library import library_path


def plugin_path() -> Path:
    return library_path().with_name("libortprobe_plugin.so")


@functools.cache
def plugin_library() -> Any:
    library = ctypes.CDLL(str(plugin_path()))
    library.ortprobe_plugin_allocate.restype = ctypes.c_void_p
    library.ortprobe_plugin_allocate.argtypes = [ctypes.c_size_t]
    library.ortprobe_plugin_free.restype = None
    library.ortprobe_plugin_free.argtypes = [ctypes.c_void_p]
    attach()  # to have it followed
    return library


def forward_entry_points(create: Any, release: Any) -> None:
    """Makes the library's `CreateEpFactories` and `ReleaseEpFactory` call these C function pointers."""
    for name, function in (("ortprobe_plugin_create", create), ("ortprobe_plugin_release", release)):
        ctypes.c_void_p.in_dll(plugin_library(), name).value = address(function)


def address(pointer: Any) -> int:
    return int(compiled_ffi().cast("uintptr_t", pointer))


def handed_over(handle: Any) -> Any:
    """Goes around what a callback gives to ORT, so that a leak of it is blamed on ORT."""
    _tracer().hand_over(address(handle))
    return handle


_tracer = functools.cache(attach)
