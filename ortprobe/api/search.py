"""Finds and checks the file of an ONNX Runtime library. It must not import numpy: see `preload_libstdcxx`."""

from __future__ import annotations

import filecmp
import importlib.util
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ortprobe.errors import UsageError
from ortprobe.system import loader
from ortprobe.system.library_check import check_shared_library, exports

# auditwheel puts a hash into the name of a library that it bundles.
_NAME = re.compile(r"libonnxruntime(-[0-9a-f]{8})?\.so(\.\d+)*")
# Wheels from before 1.19 have no library, but their Python module holds a whole ORT.
_MODULE_NAME = re.compile(r"onnxruntime_pybind11_state(\.[\w-]+)?\.so")
MODULE_ENTRY = "PyInit_onnxruntime_pybind11_state"
_DEPTH = 6  # a project's .venv/lib/python3.x/site-packages/onnxruntime/capi
_INSTALL = "pass the library with --lib, or install one: pip install onnxruntime"


def find_library(path: str | os.PathLike[str] | None = None) -> Path:
    """Returns the real path of a usable library.

    `path` is the library or a folder that holds it. Without it: $ORTPROBE_LIB, else the installed
    onnxruntime package's library, else the system's, else that package's Python module.
    """
    if path is not None:
        return _at_path(os.fsdecode(path))
    if variable := os.environ.get("ORTPROBE_LIB"):
        try:
            return _at_path(variable)
        except UsageError as error:
            raise UsageError(f"{error.problem} (named by $ORTPROBE_LIB)", error.remedy) from None
    return _default()


def check_runtime(path: Path) -> Path:
    """Returns the real path of the file, or raises if it is no ONNX Runtime that could be loaded here."""
    check_shared_library(path, "ONNX Runtime library")
    if not exports(path, "OrtGetApiBase") and not exports(path, MODULE_ENTRY):
        remedy = "pass libonnxruntime.so, or the folder that holds it"
        if exports(path, "RegisterCustomOps"):
            remedy = "it is a custom-op library: pass it with --custom-ops"
        raise UsageError(f"{path} is not ONNX Runtime: it does not export OrtGetApiBase", remedy)
    return path.resolve()


def _at_path(text: str) -> Path:
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not the path of an ONNX Runtime library", _INSTALL)
    path = Path(os.path.expanduser(text))
    if not os.path.isdir(path):
        return check_runtime(path)
    if found := _search(path, _DEPTH) or _search(path, _DEPTH, _MODULE_NAME):
        return found
    raise UsageError(f"no ONNX Runtime library in {path} (looked for libonnxruntime.so*)", _INSTALL)


def _default() -> Path:
    try:
        spec = importlib.util.find_spec("onnxruntime")  # locates the package without importing it
    except (ImportError, ValueError):
        spec = None
    packages = [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
    for package in packages:
        if found := _search(package / "capi", 0):
            return found
    for folder in loader.library_folders("libonnxruntime.so"):
        if found := _search(folder, 0):
            return found
    for package in packages:
        if found := _search(package / "capi", 0, _MODULE_NAME):
            return found
    if spec and spec.origin and packages:
        raise UsageError(
            f"the onnxruntime package in {packages[0]} has no libonnxruntime.so, nor has the system",
            "pass a library with --lib, or get a release that includes it: pip install -U onnxruntime",
        )
    raise UsageError("no ONNX Runtime library found", _INSTALL)


def _search(root: Path, depth: int, name: re.Pattern[str] = _NAME) -> Path | None:
    """Finds the usable library that is nearest to `root`. If none is usable, raises the first one's fault."""
    faults: list[UsageError] = []
    for level in loader.files_by_depth(root, depth, name):
        usable: set[Path] = set()
        for candidate in level:
            try:
                usable.add(check_runtime(candidate))
            except UsageError as fault:
                faults.append(fault)
        if usable:
            return _the_one_library(root, sorted(usable))
    if faults:
        raise faults[0]
    return None


def _the_one_library(root: Path, libraries: list[Path]) -> Path:
    # Unpacking a zip file turns the links libonnxruntime.so and .so.1 into copies.
    fullest = max(libraries, key=lambda path: len(path.name))
    if all(path == fullest or filecmp.cmp(path, fullest, shallow=False) for path in libraries):
        return fullest
    listed = ", ".join(map(str, libraries))
    raise UsageError(f"{root} holds several ONNX Runtime libraries: {listed}", "pass the one that you mean")


def preload_libstdcxx(
    runtimes: Iterable[str | os.PathLike[str] | None], plugins: Iterable[str | os.PathLike[str]] = ()
) -> None:
    """Loads the C++ library that these need. `runtimes` are as `find_library` takes them.

    Call it before numpy is imported. That loads the system's, and a build from conda may need a newer one.
    """
    libraries = list(map(Path, plugins))
    for runtime in runtimes:
        with suppress(UsageError):  # it is refused when it is opened
            libraries.append(find_library(runtime))
    loader.load_newest_libstdcxx(libraries)


def check_op_library(path: Path) -> None:
    """Raises unless the file is a custom-op library for this machine."""
    check_shared_library(path, "custom-op library")
    if not exports(path, "RegisterCustomOps"):
        raise UsageError(
            f"custom-op library {path} does not export RegisterCustomOps",
            'name the library that does, or declare the function extern "C" with default visibility',
        )
