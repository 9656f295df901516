"""Opens an ONNX Runtime library."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import shlex
from pathlib import Path
from typing import Any, cast

from ortprobe.api.calls import Wrappers
from ortprobe.api.ffi import shared_ffi
from ortprobe.api.search import MODULE_ENTRY, check_runtime
from ortprobe.contract import functions, tables
from ortprobe.errors import UsageError
from ortprobe.system.library_check import exports, run_path
from ortprobe.types import Api


class Library:
    """One loaded ONNX Runtime. It is never unloaded, and any number of them can be open at once.

    `api` has every function in Python's manner, `raw` is the plain `OrtApi*`, `ffi` its FFI and `dll` the
    library's exported symbols.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path: Path = check_runtime(Path(path))
        self.ffi: Any = shared_ffi()
        is_module = not exports(self.path, "OrtGetApiBase")
        # None of a module's calls to Python is made, so it may be built for another Python than this one.
        self.dll: Any = _load(self.path, os.RTLD_LAZY if is_module else os.RTLD_NOW)
        base = _api_base_in_module(self.path) if is_module else self.dll.OrtGetApiBase()
        if not (base and base.GetApi and base.GetVersionString and (version := base.GetVersionString())):
            raise UsageError(f"{self.path} has no working OrtApiBase", "pass a release of ONNX Runtime")
        self.version: str = self.ffi.string(version).decode(errors="replace")
        self.api_version: int = _api_version(self.path, self.version)
        self.raw: Any = base.GetApi(self.api_version)
        if not self.raw:
            raise UsageError(
                f"{self.path} calls itself {self.version} but does not offer API version {self.api_version}",
                "pass a release of ONNX Runtime",
            )
        self._wrappers = Wrappers(self.raw, self.version, self.api_version)
        self.api = cast(Api, self._wrappers)

    def has(self, function: str) -> bool:
        """Whether this runtime has the C API function of that name."""
        return function in functions() and self._wrappers._why_missing(functions()[function]) is None

    def __repr__(self) -> str:
        return f"<ONNX Runtime {self.version} at {self.path}>"


def open_library(path: str | os.PathLike[str]) -> Library:
    """Opens the library without attaching the tracer. A file is opened only once."""
    return _open_once(check_runtime(Path(path)))


_open_once = functools.cache(Library)


def _load(path: Path, binding: int) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        # NODELETE: CFFI closes a library that it collects, and ORT's threads and statics do not survive that.
        return shared_ffi().dlopen(str(path), binding | os.RTLD_LOCAL | os.RTLD_NODELETE)
    except OSError as error:
        reason = str(error).partition("': ")[2] or str(error)
        raise UsageError(f"cannot load {path}: {reason}", _remedy(path, reason)) from None


def _remedy(path: Path, reason: str) -> str:
    """Suggests the next step after `dlopen` has failed for `reason`."""
    if "cannot open shared object file" in reason:
        return f"install {reason.partition(':')[0]}, or add its folder to LD_LIBRARY_PATH"
    if re.search("undefined symbol: _?Py", reason):
        return "it is for another version of Python: run ortprobe with that one, or get a wheel for this"
    if "executable stack" in reason:
        return "allow that for this old release: export GLIBC_TUNABLES=glibc.rtld.execstack=2"
    if too_old := re.match(r"(.+?): version `[^']+' not found", reason):
        # As in a conda prefix, whose C++ library is newer than the one that numpy has loaded.
        copies = (folder / Path(too_old[1]).name for folder in (*run_path(path), path.parent))
        own = next((copy.parent.resolve() / copy.name for copy in copies if copy.exists()), None)
        if own and own.resolve() != Path(too_old[1]).resolve():
            return (
                "another copy was loaded before its own: call ortprobe.load() before importing numpy, or "
                f"start with LD_PRELOAD={shlex.quote(str(own))}"
            )
        return "it was built against newer libraries than these: use a build for this system"
    return "run `ldd -r` on it to see what it lacks"


def _api_version(path: Path, version: str) -> int:
    """Derives the API version: release 1.N offers version N. `GetApi` would print each refusal."""
    numbers = re.match(r"(\d+)\.(\d+)", version)
    if numbers is None or (int(numbers[1]), int(numbers[2])) < (1, 1):
        raise UsageError(f"{path} has the unusable version {version!r}", "use ONNX Runtime 1.10 or newer")
    return int(numbers[2]) if numbers[1] == "1" else max(tables()[0].slots)


def _api_base_in_module(path: Path) -> Any:
    """Finds the `OrtApiBase*` in the onnxruntime package's loaded module, which does not export it."""
    from ortprobe.system import tracer_library as tracer

    entry = ctypes.CDLL(str(path), os.RTLD_LAZY | os.RTLD_NOLOAD)[MODULE_ENTRY]
    find = tracer.load().ortprobe_find_api_base
    find.restype, find.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    if address := find(entry):
        return shared_ffi().cast("const OrtApiBase*", address)
    raise UsageError(
        f"the C API was not found inside the Python module {path}",
        "pass a libonnxruntime.so, or get a release that includes it: pip install -U onnxruntime",
    )
