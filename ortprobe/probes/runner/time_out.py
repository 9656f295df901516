"""Has the threads of an overdue child record where they stand. native/hooks/time_out.h is the other side."""

from __future__ import annotations

import faulthandler
import os
import re
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# From the top of the real-time signals, as programs take theirs from the bottom. valgrind has the last.
_STOP, _SHOW_PYTHON = signal.SIGRTMAX - 2, signal.SIGRTMAX - 1
# A thread answers within milliseconds, unless the machine is overloaded or the thread cannot take a signal.
PATIENCE_SECONDS = 10.0
POLL_SECONDS = 0.02


def listen(in_tracer: Callable[[int, int], object]) -> None:
    """In the child."""
    in_tracer(_STOP, _SHOW_PYTHON)
    faulthandler.register(_SHOW_PYTHON, file=0, all_threads=False)


def _has(status: Path, field: str, number: int) -> bool:
    found = re.search(rf"^{field}:\s*(\w+)".encode(), status.read_bytes(), re.MULTILINE)
    return bool(found and int(found[1], 16) >> (number - 1) & 1)


def ask_threads(pid: int) -> bool:
    """Call this until it returns False: then each thread has answered, or never will."""
    waiting = 0
    with suppress(OSError):
        if not _has(Path(f"/proc/{pid}/status"), "SigCgt", _STOP):
            return False
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):  # it has ended
                waiting += not _has(thread / "status", "SigBlk", _SHOW_PYTHON)
        # Each signal goes to one of the threads that have not taken one yet.
        for _ in range(waiting):
            os.kill(pid, _STOP)
    return waiting > 0
