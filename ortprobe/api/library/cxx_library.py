"""Loads the C++ library that a build brings with it, where that is newer than this system's.

A process has one libstdc++: the first that is loaded. Importing numpy loads the system's, and a build from a
conda prefix may need the prefix's. So this must run before numpy is imported, and must not import it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ortprobe.api.library.search import find_library
from ortprobe.errors import UsageError
from ortprobe.system import library_check as elf

_NAME = "libstdc++.so.6"
# It cannot be unloaded again, so another process asks the loader.
_WHICH = f"""import ctypes, sys
ctypes.CDLL({_NAME!r})
lines = open("/proc/self/maps", "rb").read().splitlines()
sys.stdout.buffer.write(next(line.split(None, 5)[5] for line in lines if b"/libstdc++" in line))"""


def load_newest(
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
    candidates = (folder / _NAME for folder in elf.run_path(library))
    return [path.resolve() for path in candidates if os.path.isfile(path)][:1]


def _versions_of_default() -> int:
    import subprocess

    found = subprocess.run([sys.executable, "-I", "-S", "-c", _WHICH], capture_output=True, check=False)
    return elf.count_versions(Path(os.fsdecode(found.stdout))) if found.returncode == 0 else 0
