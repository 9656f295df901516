"""Finds the compiled tracer, and loads it."""

from __future__ import annotations

import functools
import os
import platform
import sys
from pathlib import Path
from typing import Any

from ortprobe.errors import UsageError

_NAME = "libortprobe.so"
# The name of the process that native/ledger/keeper.c starts.
KEEPER = "ortprobe-keeper"
# The functions of native/entry.c.
_SIGNATURES = {
    "ortprobe_attach": ("pointer", "text"),
    "ortprobe_header_size": ("size",),
    "ortprobe_add_pairs": ("bool", "text"),
    "ortprobe_scan": ("void",),
    "ortprobe_set_place_finder": ("void", "pointer"),
    "ortprobe_text": ("id", "text"),
    "ortprobe_hook_method": ("void", "size"),
    "ortprobe_listen_for_time_out": ("void", "id", "id"),
    "ortprobe_hand_over": ("void", "size"),
    "ortprobe_next_epoch": ("id",),
    "ortprobe_restart_peak": ("void",),
    "ortprobe_refresh": ("void",),
    "ortprobe_copy": ("size", "id", "pointer", "size"),
}


def library_path() -> Path:
    """The tracer's file."""
    if platform.system() != "Linux" or platform.libc_ver()[0] != "glibc":
        raise UsageError("ortprobe needs Linux with glibc", "run it in a Debian or Ubuntu container")
    beside = Path(__file__).parents[1] / "ledger" / _NAME
    if beside.exists():
        return beside
    # Imported from a checkout, whose build products were installed elsewhere.
    for folder in sys.path:
        if os.path.exists(installed := Path(folder, "ortprobe", "ledger", _NAME)):
            return installed.absolute()
    raise UsageError(f"the tracer {beside} has not been built", "install the package: pip install .")


def load() -> Any:
    """Loads the tracer through ctypes, which needs no declarations parsed. Every probe pays for this."""
    import ctypes

    types = {
        "pointer": ctypes.c_void_p,
        "text": ctypes.c_char_p,
        "size": ctypes.c_size_t,
        "id": ctypes.c_uint32,
        "bool": ctypes.c_bool,
        "void": None,
    }
    # A process under `ortprobe watch` has its tracer already. Global, for later libraries to find its
    # __gmon_start__.
    library = ctypes.CDLL(None)
    if not hasattr(library, "ortprobe_attach"):
        library = ctypes.CDLL(str(library_path()), os.RTLD_NOW | os.RTLD_GLOBAL)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = types[result], [types[argument] for argument in arguments]
    return library


@functools.cache
def reader() -> Any:
    """Loads the library for the sake of native/reader/ alone. Loaded like this, it hooks nothing."""
    import ctypes

    library = ctypes.CDLL(None)
    if not hasattr(library, "ortprobe_gather"):
        library = ctypes.CDLL(str(library_path()))
    return library
