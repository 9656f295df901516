"""Custom-op libraries: loading them with a clear error, and registering them."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortprobe.api.load_errors import plain_message
from ortprobe.api.path_checks import check_op_library
from ortprobe.errors import OrtError, UsageError

if TYPE_CHECKING:
    from ortprobe.api.library.open import Library


@functools.cache
def load_op_library(path: Path) -> None:
    """Loads a library for good, as real programs do: what it keeps in statics is then held until exit."""
    check_op_library(path)
    try:
        ctypes.CDLL(os.fspath(path), os.RTLD_NOW | os.RTLD_LOCAL)
    except OSError as error:
        raise UsageError(
            f"cannot load custom-op library {path}: {str(error).removeprefix(f'{path}: ')}",
            "put the libraries that it needs on LD_LIBRARY_PATH; `ldd -r` lists what is missing",
        ) from None


def register_op_library(library: Library, stack: ExitStack, options: Any, path: Path) -> None:
    """One `RegisterCustomOpsLibrary`. `stack` closes its handle, and must outlive the options' sessions."""
    path = path.absolute()  # dlopen would search the system's folders for a bare name
    load_op_library(path)
    try:
        handle = library.api.RegisterCustomOpsLibrary(options, path)
    except OrtError as error:
        raise UsageError(
            f"custom-op library {path} failed to register with ONNX Runtime {library.version}: "
            f"{plain_message(error)}",
            "check which versions of ONNX Runtime the library supports",
        ) from error
    stack.callback(_ctypes.dlclose, int(library.ffi.cast("uintptr_t", handle)))
