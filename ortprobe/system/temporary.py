"""Temporary files: folders that go away however ortprobe ends, and what to say when there is no room."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ortprobe.errors import UsageError

MAKE_ROOM = "make room there, or set TMPDIR to a folder that has some"
_SHARED_MEMORY = "/dev/shm"
_LOCK = "held"
# Ten million live handles take about 1 GB. Containers often have a /dev/shm of only 64 MB.
_AMPLE_BYTES = 2 << 30

# Outlives a SIGKILL of ortprobe, and removes the directories once the last lease on them is closed.
_CLEANER = 'trap "" HUP INT TERM; read -r line; PATH=$PATH:/bin:/usr/bin exec rm -rf -- "$@"'


def remedy(number: int | None) -> str | None:
    """The next step after an errno that means a lack of room, or None after any other."""
    if number == errno.EFBIG:
        return "raise the limit on file sizes: ulimit -f unlimited"
    return MAKE_ROOM if number in (errno.ENOSPC, errno.EDQUOT) else None


@contextmanager
def needing_room() -> Iterator[None]:
    """Turns a lack of room into a `UsageError`. It goes around work that writes temporary files only."""
    try:
        yield
    except OSError as error:
        # Python tries each of the usual folders, and raises this if none takes a file.
        none_usable = (error.strerror or "").startswith("No usable temporary directory")
        if step := MAKE_ROOM if none_usable else remedy(error.errno):
            raise UsageError(f"cannot write to the temporary folder: {error.strerror}", step) from None
        raise


@dataclass(frozen=True)
class Workspace:
    """Two temporary folders: `ledgers`, in memory where possible, and `files`, in the usual place.

    They differ because /dev/shm is often mounted noexec, and a probe may build a library in its TMPDIR.
    If ortprobe is killed, both stay until every holder of the descriptor `lease` has ended.
    """

    ledgers: Path
    files: Path
    lease: int
    cleaner: int
    _lock: int

    @needing_room()
    def watch_directory(self) -> Path:
        """Makes the directory for the ledgers of watched processes."""
        if os.geteuid() != 0:
            return self.ledgers
        # Workers that give up root must still reach it. Nobody else can learn its name.
        directory = self.ledgers / os.urandom(8).hex()
        directory.mkdir()
        directory.chmod(0o1733)
        self.ledgers.chmod(0o711)
        return directory

    @needing_room()
    def share_lock(self, directory: Path) -> None:
        """Lets the processes with a ledger in `directory` have a keeper, while this workspace lasts."""
        os.link(self.ledgers / _LOCK, directory / "lock")

    def end_keepers(self) -> None:
        """Has all keepers go, and any later one too."""
        fcntl.flock(self._lock, fcntl.LOCK_UN)


def _ledger_parent() -> str | None:
    if os.environ.get("TMPDIR") or not os.access(_SHARED_MEMORY, os.W_OK | os.X_OK):
        return None
    return _SHARED_MEMORY if shutil.disk_usage(_SHARED_MEMORY).free >= _AMPLE_BYTES else None


def _make(parent: str | None) -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="ortprobe-", dir=parent)).absolute()
    except OSError as error:
        raise UsageError(
            f"cannot create a temporary directory: {error}",
            "set TMPDIR to a writable folder with room",
        ) from None


@contextmanager
def workspace() -> Iterator[Workspace]:
    """Makes the folders, and starts the process that removes them if ortprobe is killed."""
    directories: list[Path] = []
    cleaner = None
    try:
        directories.append(_make(_ledger_parent()))
        directories.append(_make(None))
        cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANER, "ortprobe-cleaner", *directories],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert cleaner.stdin is not None
        with needing_room():
            (directories[0] / _LOCK).touch()
        with open(directories[0] / _LOCK, "wb") as lock:
            os.fchmod(lock.fileno(), 0o644)
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield Workspace(
                directories[0], directories[1], cleaner.stdin.fileno(), cleaner.pid, lock.fileno()
            )
    finally:
        for directory in directories:
            shutil.rmtree(directory, ignore_errors=True)
        if cleaner is not None:
            with cleaner:
                cleaner.kill()
