"""The folder beside an `--interval` report, in which processes keep a copy of their runs in progress.

It is locked while the watch lasts, and removed at its end. So one that is unlocked was left by a kill.
Under root, any user may put things there. So no link in it is followed, and only our own names are removed.
"""

from __future__ import annotations

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_SUFFIX = ".ledger-runs"


def beside(report: str) -> Path:
    return Path(os.path.realpath(report) + ".runs")


def open_file(path: Path) -> BinaryIO:
    """Opens a file in such a folder. Raises OSError for a link, a pipe or a device."""
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError("it is not a plain file")
    return open(fd, "rb")


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    """A descriptor, which still means this folder if a link takes its name."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield fd
    finally:
        os.close(fd)


def was_left(folder: Path) -> bool:
    """Whether the watch that made this folder was killed."""
    with suppress(OSError), open_file(folder / "limit") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def limit_in(folder: Path) -> int | None:
    """The limit on memory that its watch began under."""
    with suppress(OSError, ValueError), open_file(folder / "limit") as file:
        return int(file.read()) or None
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
    with suppress(OSError), _opened(folder) as fd:
        names = os.listdir(fd)
        if "limit" not in names:
            return
        for name in (*(name for name in names if name.endswith(_SUFFIX)), "limit"):
            with suppress(OSError):
                os.unlink(name, dir_fd=fd)
        folder.rmdir()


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
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with _opened(folder) as fd, open(os.open("limit", flags, 0o666, dir_fd=fd), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            print(limit or 0, file=lock, flush=True)
            if os.geteuid() == 0:
                os.fchmod(fd, 0o1777)  # for workers that give up root
            (ledgers / "runs").symlink_to(folder)
            yield
        finally:
            _remove(folder)
