"""Stands in for a watched program while it runs. The program ends with this process, so it does little."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress

from ortprobe.commands.watch.signals import Received, Signals
from ortprobe.commands.watch.watcher_process import Watched, WatcherProcess
from ortprobe.system import linux
from ortprobe.system.tracer_library import KEEPER

# Workers usually follow their parent within this time. What stays longer is taken for a daemon.
_LINGER_SECONDS = 2.0
# Wrappers such as npm pass on a Ctrl-C that ortprobe got as well. No person presses twice so fast.
_SAME_INTERRUPT_SECONDS = 0.15
# Signals and the watcher wake the supervisor. This is for its deadlines.
_TICK_SECONDS = 0.25


class Supervisor:
    """Passes signals on, reaps processes and answers the watcher.

    `helpers` are children of ortprobe's own.
    """

    def __init__(
        self,
        program: subprocess.Popen[bytes],
        watcher: WatcherProcess,
        signals: Signals,
        helpers: Collection[int],
        grace: float,
    ) -> None:
        self._program = program
        self._watcher = watcher
        self._signals = signals
        self._helpers = helpers
        self._grace = grace
        self._interrupted: float | None = None
        self._kill_at = math.inf
        self._kill_reason = f"it was still running {grace:g} s after Ctrl-C"
        watcher.news.command = program.pid

    def run(self) -> Watched:
        """Returns once the command has ended and has been judged."""
        leave_at = math.inf
        while True:
            self._reap()
            now = time.monotonic()
            if self._program.returncode is not None:
                leave_at = min(leave_at, now + _LINGER_SECONDS)
                stopping = self._kill_at < math.inf and self._foreground()
                if not stopping and (now >= leave_at or not self._descendants()):
                    return self._wait_for_results()
            if now >= self._kill_at:
                self._kill()
            self._watcher.serve()
            if received := self._signals.wait(
                min(_TICK_SECONDS, self._kill_at - now), self._watcher.descriptors
            ):
                self._relay(received)

    def _wait_for_results(self) -> Watched:
        self._reap()
        self._watcher.note_end()
        while True:
            self._watcher.serve()
            if self._watcher.watched:
                return self._watcher.watched
            # Late signals were for the program, and must not cost the report.
            self._signals.wait(_TICK_SECONDS, self._watcher.descriptors)
            self._reap()

    def _reap(self) -> None:
        returncodes = {}
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                returncodes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        if self._program.returncode is None:
            self._program.returncode = returncodes.get(self._program.pid)
        self._watcher.note_reaped(returncodes)

    def _descendants(self) -> list[int]:
        """The command's processes."""
        helpers = (*self._helpers, self._signals.detector)
        return [
            pid
            for pid in linux.descendants(os.getpid(), without=self._watcher.pid)
            if pid not in helpers and linux.name_of(pid) != KEEPER
        ]

    def _foreground(self) -> list[int]:
        """Whom a terminal's Ctrl-C would stop: the command and its descendants, but no daemon of theirs."""
        groups = {os.getpgrp()}
        if self._program.returncode is None:
            groups.add(os.getpgid(self._program.pid))
        return [pid for pid in self._descendants() if _group(pid) in groups]

    def _relay(self, received: Received) -> None:
        self._watcher.news.asked_to_stop |= received.number in linux.STOP_SIGNALS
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
            for pid in self._foreground():
                if not (shared and _group(pid) == os.getpgrp()):
                    with suppress(OSError):
                        os.kill(pid, signal.SIGINT)
        elif now - self._interrupted > _SAME_INTERRUPT_SECONDS:
            self._kill_at, self._kill_reason = now, "Ctrl-C came a second time"

    def _kill(self) -> None:
        self._kill_at = math.inf
        for pid in self._foreground():
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                self._watcher.news.killed[pid] = f"ortprobe killed it: {self._kill_reason}"


def _group(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None
