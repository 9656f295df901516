"""A folder of downloaded and compiled files, shared by test runs and by xdist's workers."""

import fcntl
import os
import shutil
from pathlib import Path


def root():
    """`$ORTPROBE_TEST_CACHE`, else `ortprobe-tests` in the user's cache folder."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ORTPROBE_TEST_CACHE") or home / "ortprobe-tests").absolute()


def entry(name, fill):
    """The folder `name`, which `fill(folder)` populates once.

    It appears whole or not at all, so `fill` works in a temporary place and must not record its path.
    """
    folder = root() / name
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_name(f".{folder.name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            partial = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
