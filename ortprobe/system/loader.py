"""Finds shared libraries as the dynamic loader would, and chooses the process's C++ library."""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ortprobe.errors import UsageError
from ortprobe.system.library_check import count_versions, run_path

_MAX_FOLDERS = 50_000  # so that a search of / or of a home folder ends soon
_ENDLESS = ("/proc", "/sys")

_LIBSTDCXX = "libstdc++.so.6"
# Prints the path of the default libstdc++. It runs in another process, as the library cannot be unloaded.
_WHICH_LIBSTDCXX = f"""import ctypes, sys
ctypes.CDLL({_LIBSTDCXX!r})
lines = open("/proc/self/maps", "rb").read().splitlines()
sys.stdout.buffer.write(next(line.split(None, 5)[5] for line in lines if b"/libstdc++" in line))"""


def library_folders(prefix: str) -> Iterator[Path]:
    """Yields the system's folders that may hold a library whose name starts with `prefix`, best first."""
    yield from (Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder)
    yield Path(sys.prefix, "lib")  # a conda environment
    with suppress(OSError):
        cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, check=False).stdout
        for path in re.findall(rf"{re.escape(prefix)}\S* .*=> (.*)", os.fsdecode(cache)):
            yield Path(path).parent
    yield from map(Path, ("/usr/local/lib", "/usr/local/lib64", "/usr/lib", "/usr/lib64"))


def files_by_depth(root: Path, depth: int, name: re.Pattern[str]) -> Iterator[list[Path]]:
    """Yields the files called `name` in `root`, then those one folder down, and so on down to `depth`."""
    folders, budget = [str(root)], _MAX_FOLDERS
    for _ in range(depth + 1):
        listings = [next(os.walk(folder), (folder, [], [])) for folder in folders]
        yield sorted(Path(top, file) for top, _, files in listings for file in files if name.fullmatch(file))
        below = (os.path.join(top, child) for top, children, _ in listings for child in children)
        folders = [folder for folder in below if folder not in _ENDLESS][:budget]
        budget -= len(folders)


def load_newest_libstdcxx(libraries: Iterable[Path]) -> None:
    """Loads the newest libstdc++ that these libraries bring with them, if it is newer than the system's.

    A process has one libstdc++, the first that is loaded, and each release serves what was built for older
    ones. A library that cannot be read is passed over, to be refused when it is opened.
    """
    copies: set[Path] = set()
    for library in libraries:
        with suppress(UsageError):
            own = [folder / _LIBSTDCXX for folder in run_path(library) if os.path.isfile(folder / _LIBSTDCXX)]
            copies.update(path.resolve() for path in own[:1])
    if not copies or b"/libstdc++" in Path("/proc/self/maps").read_bytes():
        return
    default = subprocess.run([sys.executable, "-I", "-S", "-c", _WHICH_LIBSTDCXX], capture_output=True).stdout
    with suppress(UsageError, OSError):
        newest = max(copies, key=count_versions)
        if not default or count_versions(newest) > count_versions(Path(os.fsdecode(default))):
            ctypes.CDLL(str(newest), os.RTLD_NOW | os.RTLD_LOCAL)
