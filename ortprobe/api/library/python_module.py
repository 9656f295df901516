"""Reaches the C API inside the onnxruntime package's Python module, which does not export it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ortprobe.api.ffi import shared_ffi
from ortprobe.api.library.search import MODULE_ENTRY
from ortprobe.errors import UsageError


def api_base(path: Path) -> Any:
    """The `OrtApiBase*` of a module that is loaded. The module is not imported."""
    # Imported late: every other library opens without them.
    import ctypes

    from ortprobe.ledger import library

    entry = ctypes.CDLL(str(path), os.RTLD_LAZY | os.RTLD_NOLOAD)[MODULE_ENTRY]
    find = library.load().ortprobe_find_api_base
    find.restype, find.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    if address := find(entry):
        return shared_ffi().cast("const OrtApiBase*", address)
    raise UsageError(
        f"the C API was not found inside the Python module {path}",
        "pass a libonnxruntime.so, or get a release that includes it: pip install -U onnxruntime",
    )
