"""Ends a probe that ORT has deadlocked, long before its time limit would."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

HANG = "ONNX Runtime hangs: every thread waits, so the probe was aborted to show where"

# No use here sleeps or waits for input. A busy machine leaves threads runnable, so it cannot look like this.
_INTERVAL = 0.2
_QUIET_INTERVALS = 10


@contextmanager
def watchdog(is_armed: Callable[[], bool]) -> Iterator[None]:
    """Aborts the calling thread once it has not moved, and all have slept, for two seconds while armed."""
    caller, caller_id, stop = threading.get_ident(), threading.get_native_id(), threading.Event()

    def watch() -> None:
        quiet, before = 0, ""
        while not stop.wait(_INTERVAL):
            now = _switches(caller_id)
            quiet, before = quiet + 1 if is_armed() and now == before and _all_asleep() else 0, now
            if quiet == _QUIET_INTERVALS:
                os.write(2, f"{HANG}\n".encode())
                signal.pthread_kill(caller, signal.SIGABRT)

    thread = threading.Thread(target=watch, name="ortprobe watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _switches(thread: int) -> str:
    """The lines that count how often the thread has been taken off its processor."""
    lines = Path(f"/proc/self/task/{thread}/status").read_text().splitlines()
    return "".join(line for line in lines if "ctxt_switches" in line)


def _all_asleep() -> bool:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has ended
            state = (thread / "stat").read_text().rpartition(")")[2].split()[0]
            if state != "S" and int(thread.name) != threading.get_native_id():
                return False
    return True
