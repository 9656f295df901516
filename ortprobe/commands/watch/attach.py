"""Watches a process that is running already, and leaves it running."""

from __future__ import annotations

import fcntl
import math
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ortprobe import contract
from ortprobe.commands.watch import debugger, target
from ortprobe.commands.watch.process_table import ProcessTable, is_defunct
from ortprobe.commands.watch.reporter import Interim, Reporter
from ortprobe.commands.watch.signals import Signals
from ortprobe.contract.pairs import Pair
from ortprobe.errors import UsageError
from ortprobe.ledger.library import library_path
from ortprobe.ledger.requests import Requests
from ortprobe.ledger.vendor_pairs import PairSightings, encode
from ortprobe.measure.attached import NOT_SEEN
from ortprobe.measure.other_process import STOP_SIGNALS
from ortprobe.report.data import Result
from ortprobe.system.temporary import needing_room, workspace

# The tracer's thread needs a fraction of a second. In Python it also waits for the GIL.
_ENTER_SECONDS, _LEAVE_SECONDS = 60.0, 10.0
_ENDINGS = {*STOP_SIGNALS, signal.SIGQUIT}


@dataclass(frozen=True)
class Visit:
    """Without a `duration`, it lasts until Ctrl-C."""

    pid: int
    duration: float | None = None
    interval: float | None = None
    pairs: tuple[Pair, ...] = ()


def attach(
    visit: Visit, signals: Signals, interim: Interim, say: Callable[[str], None], sightings: PairSightings
) -> list[Result]:
    """The process's result, as of the end of the visit. `say` is told when recording has begun."""
    entry = target.inspect(visit.pid)
    process = entry.process
    name = _command(process)
    with workspace() as folders:
        directory = folders.watch_directory()
        with needing_room():
            (directory / "pairs").write_bytes(encode([*visit.pairs, *contract.vendor_pairs()]))
            (directory / "lock").touch()
        (directory / "pairs").chmod(0o644)
        with _recording(directory, process), Requests(directory) as requests:
            debugger.load_tracer(
                entry.gdb, process.pid, library_path(), directory, folders, entry.libc, entry.harmless
            )
            _wait_for(process, [directory / "entered", directory / "left"], _ENTER_SECONDS)
            if not (directory / "entered").exists():
                raise _not_entered(process, directory)
            until = "Ctrl-C" if visit.duration is None else f"{visit.duration:g} s have passed"
            say(f"attached to process {process.pid}, and watching until {until}")
            signals.wake_on(requests.descriptors)
            processes = ProcessTable(directory, sightings, attached=True)
            reporter = Reporter(processes, requests, interim, visit.interval)
            _watch(processes, reporter, signals, visit.duration or math.inf)
            results = processes.finish()
    if not results:
        unused = "the process did not call ONNX Runtime while it was watched"
        return [Result(name, error=unused, pid=process.pid, notes=[NOT_SEEN])]
    return results


def _command(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return shlex.join(process.cmdline())
    return f"process {process.pid}"


@contextmanager
def _recording(directory: Path, process: psutil.Process) -> Iterator[None]:
    """The process records while this lock is held. The kernel drops it however ortprobe ends."""
    with open(directory / "lock", "wb") as lock:
        os.fchmod(lock.fileno(), 0o644)
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    if any(directory.glob("*.ledger")):
        _wait_for(process, [directory / "left"], _LEAVE_SECONDS)


def _wait_for(process: psutil.Process, files: list[Path], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not (any(map(Path.exists, files)) or is_defunct(process) or time.monotonic() > deadline):
        time.sleep(0.01)


def _not_entered(process: psutil.Process, directory: Path) -> UsageError:
    if is_defunct(process):
        return UsageError(f"process {process.pid} ended during the attach", "start it under `ortprobe watch`")
    if (directory / "left").exists():
        return UsageError(
            f"process {process.pid} could not make its ledger in {directory.parent}",
            "set TMPDIR to a folder that has room, and that the process can write to",
        )
    return UsageError(
        f"process {process.pid} did not begin to record within {_ENTER_SECONDS:g} s",
        "set TMPDIR to a folder that it can reach, and try again when it is less busy",
    )


def _watch(processes: ProcessTable, reporter: Reporter, signals: Signals, duration: float) -> None:
    """Signals are for ortprobe alone. None is passed on to a process that it did not start."""
    leave_at = time.monotonic() + duration
    processes.update({})
    while processes.any_live and time.monotonic() < leave_at:
        pause = reporter.attend()
        received = signals.wait(min(pause, leave_at - time.monotonic()))
        if received and received.number in _ENDINGS and not _is_ignored_hangup(received.number):
            return
        processes.update({})


def _is_ignored_hangup(number: int) -> bool:
    """As under nohup."""
    return number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
