"""The folder beside an `--interval` report, in which processes keep a copy of their runs in progress.

It is locked while the watch lasts, and removed at its end. So one that is unlocked was left by a kill.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SUFFIX = ".ledger-runs"


def beside(report: str) -> Path:
    return Path(os.path.realpath(report) + ".runs")


def was_left(folder: Path) -> bool:
    """Whether the watch that made this folder was killed."""
    with suppress(OSError), open(folder / "limit", "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def limit_in(folder: Path) -> int | None:
    """The limit on memory that its watch began under."""
    with suppress(OSError, ValueError):
        return int((folder / "limit").read_text()) or None
    return None


def files_in(folder: Path) -> dict[int, Path]:
    """By process id."""
    return {int(path.stem): path for path in sorted(folder.glob(f"*{_SUFFIX}")) if path.stem.isdecimal()}


def forget(ledgers: Path, pid: int) -> None:
    """Removes the file of a process that has ended. `ledgers` is the folder of its ledger."""
    with suppress(OSError):
        (ledgers / "runs" / f"{pid}{_SUFFIX}").unlink()


def _remove(folder: Path) -> None:
    """Leaves alone a folder of that name that is not ortprobe's."""
    if (folder / "limit").is_file():
        shutil.rmtree(folder, ignore_errors=True)


def set_aside(report: str) -> Path | None:
    """Renames what a killed watch has left, which a restart would overwrite. Returns the new name."""
    if not was_left(beside(report)):
        return None
    path = Path(os.path.realpath(report))
    kept = path.with_name(f"{path.stem}.killed{path.suffix}")
    _remove(beside(str(kept)))
    beside(report).rename(beside(str(kept)))
    kept.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        path.rename(kept)
    return kept


@contextmanager
def keeping_runs(report: str, ledgers: Path, limit: int | None) -> Iterator[None]:
    """Has the processes with a ledger in `ledgers` copy their runs. Raises OSError if they cannot."""
    folder = beside(report)
    folder.mkdir()
    with open(folder / "limit", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            print(limit or 0, file=lock, flush=True)
            if os.geteuid() == 0:
                folder.chmod(0o1777)  # for workers that give up root
            (ledgers / "runs").symlink_to(folder)
            yield
        finally:
            _remove(folder)
