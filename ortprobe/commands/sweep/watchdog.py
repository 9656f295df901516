"""Ends a probe that hangs. It goes by what the threads do, not by the clock, so a busy machine is no hang."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_LOOKS_PER_SECOND = 4


class Watchdog:
    """Aborts the main thread, so that the ledger gets its stack, once the work has not moved on while

    - all threads have slept for `asleep` seconds, or
    - the process has computed for `busy` seconds of CPU time.
    """

    def __init__(self, asleep: int, busy: int | None, report: Callable[[str], object]) -> None:
        self._asleep, self._busy, self._report = asleep, busy, report
        self._moves = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Watchdog:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()

    def moved_on(self) -> None:
        self._moves += 1

    def _watch(self) -> None:
        moves, since, work, quiet = -1, 0.0, -1, 0
        while not self._stop.wait(1 / _LOOKS_PER_SECOND):
            if moves != self._moves:
                moves, since, quiet = self._moves, time.process_time(), 0
                continue
            earlier, (work, is_awake) = work, _other_threads()
            quiet = 0 if is_awake or work != earlier else quiet + 1
            if quiet >= self._asleep * _LOOKS_PER_SECOND:
                self._abort(f"every thread slept for {self._asleep} s")
                return
            if self._busy and time.process_time() - since >= self._busy:
                self._abort(f"still computing after {self._busy} s of CPU time")
                return

    def _abort(self, how: str) -> None:
        self._report(how)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGABRT)


def _other_threads() -> tuple[int, bool]:
    """Their CPU time in clock ticks, and whether any is running, ready to run, or waiting for a disk."""
    ticks, is_awake = 0, False
    for thread in set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}:
        with suppress(OSError, IndexError):  # it has ended meanwhile
            fields = Path(f"/proc/self/task/{thread}/stat").read_bytes().rpartition(b")")[2].split()
            ticks += int(fields[11]) + int(fields[12])
            is_awake |= fields[0] != b"S"
    return ticks, is_awake
