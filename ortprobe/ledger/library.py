"""Finds the compiled tracer, and loads it or has another program load it."""

from __future__ import annotations

import functools
import os
import platform
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ortprobe import contract
from ortprobe.contract.pairs import Pair
from ortprobe.errors import UsageError
from ortprobe.ledger.vendor_pairs import encode
from ortprobe.system.temporary import needing_room

_NAME = "libortprobe.so"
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
    "ortprobe_refresh": ("void",),
    "ortprobe_copy": ("size", "id", "pointer", "size"),
}


def library_path() -> Path:
    if platform.system() != "Linux" or platform.libc_ver()[0] != "glibc":
        raise UsageError("ortprobe needs Linux with glibc", "run it in a Debian or Ubuntu container")
    beside = Path(__file__).with_name(_NAME)
    if beside.exists():
        return beside
    # Imported from a checkout, whose build products were installed elsewhere.
    for folder in sys.path:
        if os.path.exists(installed := Path(folder, "ortprobe", "ledger", _NAME)):
            return installed.absolute()
    raise UsageError(f"the tracer {beside} has not been built", "install the package: pip install .")


def load() -> Any:
    """Through ctypes, which needs no declarations parsed: every probe's process pays for this."""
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
    """The library for the sake of native/reader/ alone. Loaded like this, it hooks nothing."""
    import ctypes

    library = ctypes.CDLL(None)
    if not hasattr(library, "ortprobe_free_ranges"):
        library = ctypes.CDLL(str(library_path()))
    array = (ctypes.c_void_p, ctypes.c_size_t)
    library.ortprobe_free_ranges.argtypes = [*array, ctypes.c_int, *array, *array]
    library.ortprobe_free_ranges.restype = ctypes.c_ssize_t
    return library


def _name_judge(directory: Path, suppressions: Iterable[str]) -> None:
    """Leaves the command that judges a region of ortprobe.h, in the form that native/region/judge.c reads."""
    kept = ("PATH", "HOME", "LD_LIBRARY_PATH", "PYTHONHOME")
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    environment |= {"PYTHONSAFEPATH": "1", "OPENBLAS_NUM_THREADS": "1"}
    with suppress(FileNotFoundError):  # the working directory is gone
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        command = [sys.executable, "-m", "ortprobe.measure.region", str(directory), os.getcwd()]
        words = [*map("=".join, environment.items()), "", *command, *map(os.path.abspath, suppressions), ""]
        (directory / "judge").write_bytes(b"".join(os.fsencode(word) + b"\0" for word in words))


@needing_room()
def preload_environment(
    directory: Path, pairs: Iterable[Pair], environ: Mapping[str, str], suppressions: Iterable[str] = ()
) -> dict[str, str]:
    """The environment in which a program and its descendants write their ledgers to `directory`.

    `suppressions` are files that apply to the regions which the program marks.
    """
    (directory / "spare").touch()  # see move_to_file() in native/ledger/storage.c
    _name_judge(directory, suppressions)
    (directory / "pairs").write_bytes(encode([*pairs, *contract.vendor_pairs()]))
    tracer = library_path()
    # LD_PRELOAD has no way to quote.
    if set(str(tracer)) & set(" :"):
        (directory / _NAME).symlink_to(tracer)
        tracer = directory / _NAME
    if set(str(tracer)) & set(" :"):
        raise UsageError(f"{tracer} cannot be preloaded", "set TMPDIR to a folder without a space or colon")
    return {
        **environ,
        "ORTPROBE_WATCH": str(directory),
        "LD_PRELOAD": ":".join(filter(None, [environ.get("LD_PRELOAD"), str(tracer)])),
        # The sanitizer wants to be loaded first in case malloc is replaced, which the tracer does not do.
        "ASAN_OPTIONS": ":".join(filter(None, ["verify_asan_link_order=0", environ.get("ASAN_OPTIONS")])),
    }
