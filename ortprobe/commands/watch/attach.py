"""Watches a process that is running already, and leaves it running."""

from __future__ import annotations

import fcntl
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ortprobe.commands.watch import debugger, target
from ortprobe.commands.watch.live_outputs import LiveOutputs
from ortprobe.commands.watch.processes import ProcessTable
from ortprobe.commands.watch.signals import Signals
from ortprobe.commands.watch.watcher import Schedule
from ortprobe.commands.watch.watcher_process import Watched
from ortprobe.contract.pairs import Pair
from ortprobe.errors import UsageError
from ortprobe.ledger.folder import ledger_files, write_pairs
from ortprobe.ledger.requests import Requests
from ortprobe.system import linux
from ortprobe.system.temporary import needing_room, workspace

# The tracer's thread needs a fraction of a second. In Python it also waits for the GIL.
_ENTER_SECONDS, _LEAVE_SECONDS = 60.0, 10.0
_ENDINGS = {*linux.STOP_SIGNALS, signal.SIGQUIT}


def attach(
    pid: int, pairs: tuple[Pair, ...], duration: float | None, signals: Signals, outputs: LiveOutputs
) -> Watched:
    """The process's result, as of the end of the visit. Without a `duration`, that lasts until Ctrl-C."""
    entry = target.inspect(pid)
    with workspace() as folders:
        directory = folders.watch_directory()
        write_pairs(directory, pairs)
        with _recording(directory, entry.pid), Requests(directory) as requests:
            debugger.load_tracer(entry, directory, folders)
            _wait_for(entry.pid, [directory / "entered", directory / "left"], _ENTER_SECONDS)
            if not (directory / "entered").exists():
                raise _not_entered(entry.pid, directory)
            until = "Ctrl-C" if duration is None else f"{duration:g} s have passed"
            outputs.say(f"attached to process {entry.pid}, and watching until {until}")
            processes = ProcessTable(directory, pairs)
            schedule = Schedule(processes, requests, outputs.interim, outputs.interval)
            leave_at = time.monotonic() + (duration or math.inf)
            processes.update()
            while processes.any_live and time.monotonic() < leave_at:
                received = signals.wait(
                    min(schedule.attend(), leave_at - time.monotonic()), requests.descriptors
                )
                # Signals are for ortprobe alone. None is passed on to a process that it did not start.
                if received and received.number in _ENDINGS and not _is_ignored_hangup(received.number):
                    break
                processes.update()
            return Watched(processes.finish(), list(processes.sightings.notes()))


@contextmanager
def _recording(directory: Path, pid: int) -> Iterator[None]:
    """The process records while this lock is held. The kernel drops it however ortprobe ends."""
    with needing_room():
        (directory / "lock").touch()
    with open(directory / "lock", "wb") as lock:
        os.fchmod(lock.fileno(), 0o644)
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    if ledger_files(directory):
        _wait_for(pid, [directory / "left"], _LEAVE_SECONDS)


def _wait_for(pid: int, files: list[Path], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not (any(map(Path.exists, files)) or linux.has_ended(pid) or time.monotonic() > deadline):
        time.sleep(0.01)


def _not_entered(pid: int, directory: Path) -> UsageError:
    if linux.has_ended(pid):
        return UsageError(f"process {pid} ended during the attach", "start it under `ortprobe watch`")
    if (directory / "left").exists():
        return UsageError(
            f"process {pid} could not make its ledger in {directory.parent}",
            "set TMPDIR to a folder that has room, and that the process can write to",
        )
    return UsageError(
        f"process {pid} did not begin to record within {_ENTER_SECONDS:g} s",
        "set TMPDIR to a folder that it can reach, and try again when it is less busy",
    )


def _is_ignored_hangup(number: int) -> bool:
    """As under nohup."""
    return number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
