"""Makes new forks wait while ended processes are judged, so that those cannot pile up without bound."""

from __future__ import annotations

import fcntl
from contextlib import suppress
from pathlib import Path

from ortprobe.system.temporary import needing_room


class ForkBrake:
    """A forked child passes through a shared lock on this file: see `storage_restart` in the tracer.

    The system releases the lock if ortprobe is killed.
    """

    @needing_room()
    def __init__(self, directory: Path) -> None:
        path = directory / "brake"
        self._file = path.open("wb")
        path.chmod(0o644)

    def apply(self) -> None:
        """Does nothing if a child is passing at this moment, so call it again and again."""
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def release(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def close(self) -> None:
        self._file.close()
