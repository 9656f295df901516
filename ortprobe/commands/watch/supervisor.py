"""Stands in for a watched program while it runs."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil

from ortprobe.commands.watch.process_table import ProcessTable
from ortprobe.commands.watch.reporter import Reporter
from ortprobe.commands.watch.signals import Received, Signals
from ortprobe.ledger.keeper import is_keeper
from ortprobe.system.temporary import Workspace

# Workers usually follow their parent within this time. What stays longer is taken for a daemon.
_LINGER_SECONDS = 2.0
# Wrappers such as npm pass on a Ctrl-C that ortprobe got as well. No person presses twice so fast.
_SAME_INTERRUPT_SECONDS = 0.15


class Supervisor:
    """Passes signals on, reaps processes and updates the process table, until the command has ended."""

    def __init__(
        self,
        program: subprocess.Popen[bytes],
        processes: ProcessTable,
        signals: Signals,
        folders: Workspace,
        grace: float,
    ) -> None:
        self._program = program
        self._processes = processes
        self._signals = signals
        self._folders = folders
        self._grace = grace
        self._interrupted: float | None = None
        self._kill_at = math.inf
        self._kill_reason = f"it was still running {grace:g} s after Ctrl-C"
        self.killed: dict[int | None, str] = {}

    def run(self, reporter: Reporter) -> int:
        """Gives the command's return code."""
        leave_at = math.inf
        while True:
            self._processes.update(self._reap())
            now = time.monotonic()
            if self._program.returncode is not None:
                leave_at = min(leave_at, now + _LINGER_SECONDS)
                stopping = self._kill_at < math.inf and self._foreground()
                if not stopping and (now >= leave_at or not self._descendants()):
                    self._processes.update(self._reap())
                    return self._program.returncode
            if now >= self._kill_at:
                self._kill()
            pause = reporter.attend()
            received = self._signals.wait(min(pause, self._kill_at - time.monotonic()))
            if received is not None:
                self._relay(received)

    def _reap(self) -> dict[int, int]:
        returncodes = {}
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                returncodes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        if self._program.returncode is None:
            self._program.returncode = returncodes.get(self._program.pid)
        return returncodes

    def _descendants(self) -> list[psutil.Process]:
        helpers = (self._folders.cleaner, self._signals.detector)
        return [
            process
            for process in psutil.Process().children(recursive=True)
            if process.pid not in helpers and not is_keeper(process)
        ]

    def _foreground(self) -> list[psutil.Process]:
        """Whom a terminal's Ctrl-C would stop: the command and its descendants, but no daemon of theirs."""
        groups = {os.getpgrp()}
        if self._program.returncode is None:
            groups.add(os.getpgid(self._program.pid))
        return [process for process in self._descendants() if _group(process.pid) in groups]

    def _relay(self, received: Received) -> None:
        if received.number == signal.SIGINT and not (received.shared and self._signals.ignores_interrupts):
            self._interrupt(received.shared)
        elif self._program.returncode is None:
            delivered = received.shared and _group(self._program.pid) == os.getpgrp()
            # What the program sends to its parent, such as "I am ready", is not meant for itself.
            if not delivered and received.sender != self._program.pid:
                with suppress(OSError):
                    os.kill(self._program.pid, received.number)

    def _interrupt(self, shared: bool) -> None:
        now = time.monotonic()
        if self._interrupted is None:
            self._interrupted, self._kill_at = now, now + self._grace
            for process in self._foreground():
                if not (shared and _group(process.pid) == os.getpgrp()):
                    with suppress(psutil.Error):
                        process.send_signal(signal.SIGINT)
        elif now - self._interrupted > _SAME_INTERRUPT_SECONDS:
            self._kill_at, self._kill_reason = now, "Ctrl-C came a second time"

    def _kill(self) -> None:
        self._kill_at = math.inf
        for process in self._foreground():
            with suppress(psutil.Error):
                process.kill()
                self.killed[process.pid] = f"ortprobe killed it: {self._kill_reason}"


def _group(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None
