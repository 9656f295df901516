"""Finds and checks the file of an ONNX Runtime library. It must not import numpy: see `preload_libstdcxx`."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ortprobe.errors import UsageError
from ortprobe.system import library_check as elf
from ortprobe.system.library_check import check_shared_library, exports

# auditwheel puts a hash into the name of a library that it bundles.
_NAME = re.compile(r"libonnxruntime(-[0-9a-f]{8})?\.so(\.\d+)*")
# Wheels from before 1.19 have no library, but their Python module holds a whole ORT.
_MODULE_NAME = re.compile(r"onnxruntime_pybind11_state(\.[\w-]+)?\.so")
MODULE_ENTRY = "PyInit_onnxruntime_pybind11_state"
_DEPTH = 6  # a project's .venv/lib/python3.x/site-packages/onnxruntime/capi
_MAX_FOLDERS = 50_000  # so that being given / or a home folder ends soon
_ENDLESS = ("/proc", "/sys")
_INSTALL = "pass the library with --lib, or install one: pip install onnxruntime"


def find_library(path: str | os.PathLike[str] | None = None) -> Path:
    """The real path of a usable library.

    `path` is the library or a folder that holds it. Without it: $ORTPROBE_LIB, else the installed
    onnxruntime package's library, else the system's, else that package's Python module.
    """
    if sys.platform != "linux":
        raise UsageError(f"ortprobe runs only on Linux with glibc, and this is {sys.platform}")
    if path is not None:
        return _given(os.fsdecode(path))
    if variable := os.environ.get("ORTPROBE_LIB"):
        try:
            return _given(variable)
        except UsageError as error:
            raise UsageError(f"{error.problem} (named by $ORTPROBE_LIB)", error.remedy) from None
    return _default()


def check_runtime(path: Path) -> Path:
    """The real path of `path`, or a `UsageError` if the file is no ONNX Runtime that could be loaded here."""
    check_shared_library(path, "ONNX Runtime library")
    if not exports(path, "OrtGetApiBase") and not exports(path, MODULE_ENTRY):
        remedy = "pass libonnxruntime.so, or the folder that holds it"
        if exports(path, "RegisterCustomOps"):
            remedy = "it is a custom-op library: pass it with --custom-ops"
        raise UsageError(f"{path} is not ONNX Runtime: it does not export OrtGetApiBase", remedy)
    return path.resolve()


def _given(text: str) -> Path:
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
    for folder in _system_folders():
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


def _system_folders() -> Iterator[Path]:
    import subprocess

    yield from (Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder)
    yield Path(sys.prefix, "lib")  # a conda environment
    try:
        cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, check=False).stdout
    except OSError:
        cache = b""
    for path in re.findall(r"libonnxruntime\.so\S* .*=> (.*)", os.fsdecode(cache)):
        yield Path(path).parent
    yield from map(Path, ("/usr/local/lib", "/usr/local/lib64", "/usr/lib", "/usr/lib64"))


def _search(root: Path, depth: int, name: re.Pattern[str] = _NAME) -> Path | None:
    """The shallowest usable library. If there are only unusable ones, the first one's fault is raised."""
    faults: list[UsageError] = []
    for level in _candidates_by_depth(root, depth, name):
        usable: set[Path] = set()
        for candidate in level:
            try:
                usable.add(check_runtime(candidate))
            except UsageError as fault:
                faults.append(fault)
        if usable:
            return _only(root, sorted(usable))
    if faults:
        raise faults[0]
    return None


def _candidates_by_depth(root: Path, depth: int, name: re.Pattern[str]) -> Iterator[list[Path]]:
    folders, budget = [str(root)], _MAX_FOLDERS
    for _ in range(depth + 1):
        entries = [entry for folder in folders for entry in _entries(folder)]
        yield sorted(Path(entry.path) for entry in entries if name.fullmatch(entry.name))
        folders = [each.path for each in entries if _is_folder(each) and each.path not in _ENDLESS][:budget]
        budget -= len(folders)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a loop of links
        return False


def _only(root: Path, libraries: list[Path]) -> Path:
    import filecmp

    # Unpacking a zip file turns the links libonnxruntime.so and .so.1 into copies.
    fullest = max(libraries, key=lambda path: len(path.name))
    if all(path == fullest or filecmp.cmp(path, fullest, shallow=False) for path in libraries):
        return fullest
    listed = ", ".join(map(str, libraries))
    raise UsageError(f"{root} holds several ONNX Runtime libraries: {listed}", "pass the one that you mean")


_LIBSTDCXX = "libstdc++.so.6"
# It cannot be unloaded again, so another process asks the loader.
_WHICH = f"""import ctypes, sys
ctypes.CDLL({_LIBSTDCXX!r})
lines = open("/proc/self/maps", "rb").read().splitlines()
sys.stdout.buffer.write(next(line.split(None, 5)[5] for line in lines if b"/libstdc++" in line))"""


def preload_libstdcxx(
    runtimes: Iterable[str | os.PathLike[str] | None], plugins: Iterable[str | os.PathLike[str]] = ()
) -> None:
    """`runtimes` are as `find_library` takes them. A bad one is passed over, to be refused when it is opened.

    Each release of libstdc++ serves what was built for older ones, so the newest serves all of them.
    """
    copies: set[Path] = set()
    for runtime in runtimes:
        with suppress(UsageError):
            copies.update(_own_copy(find_library(runtime)))
    for plugin in plugins:
        with suppress(UsageError):
            copies.update(_own_copy(Path(plugin)))
    if not copies or b"/libstdc++" in Path("/proc/self/maps").read_bytes():
        return
    # Imported late: few builds come this far.
    import ctypes

    with suppress(UsageError, OSError):
        newest = max(copies, key=elf.count_versions)
        if elf.count_versions(newest) > _versions_of_default():
            ctypes.CDLL(str(newest), os.RTLD_NOW | os.RTLD_LOCAL)


def _own_copy(library: Path) -> list[Path]:
    candidates = (folder / _LIBSTDCXX for folder in elf.run_path(library))
    return [path.resolve() for path in candidates if os.path.isfile(path)][:1]


def _versions_of_default() -> int:
    import subprocess

    found = subprocess.run([sys.executable, "-I", "-S", "-c", _WHICH], capture_output=True, check=False)
    return elf.count_versions(Path(os.fsdecode(found.stdout))) if found.returncode == 0 else 0


def check_op_library(path: Path) -> None:
    check_shared_library(path, "custom-op library")
    if not exports(path, "RegisterCustomOps"):
        raise UsageError(
            f"custom-op library {path} does not export RegisterCustomOps",
            'name the library that does, or declare the function extern "C" with default visibility',
        )
