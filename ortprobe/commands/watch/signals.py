"""Takes the signals that are meant for a watched program, and tells which of them it has missed.

The program stays in ortprobe's process group, so that the terminal and job control treat it as usual. A
signal for the group (Ctrl-C, `kill %1`) reaches it directly; one for ortprobe alone has to be passed on.
The two look the same to their receiver, so an idle process stands in the group as a detector:
what it got, the group got.
"""

from __future__ import annotations

import os
import resource
import select
import signal
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from ortprobe.system import linux

_RELAYED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGTERM,
    signal.SIGWINCH,
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
_TAKEN = _RELAYED | {signal.SIGCHLD}
_FROM_KERNEL = 0x80  # SI_KERNEL, which is how a terminal's signals come
# `timeout` and systemd signal the leader first, and the rest of the group right after it.
_SETTLE_SECONDS = 0.03


@dataclass(frozen=True)
class Received:
    """`shared` if the whole process group got it."""

    number: int
    shared: bool
    sender: int


class Signals:
    """While entered, the signals stay blocked and are taken by `wait`.

    Enter it before any thread starts. An older one has not inherited the mask, and would take them itself.
    """

    def __enter__(self) -> Signals:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TAKEN)
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it would discard statuses
        self.ignores_interrupts = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        self._descriptor = linux.signal_descriptor(_TAKEN)
        self._detector = _start_detector()
        self._group_signals: set[int] = set()
        return self

    def __exit__(self, *exception: object) -> None:
        _stop(self._detector)
        os.close(self._descriptor)
        while signal.sigtimedwait(_TAKEN, 0):  # late ones were for the program, and must not cost the report
            pass
        self.restore()

    @property
    def detector(self) -> int | None:
        return self._detector.pid if self._detector else None

    def restore(self) -> None:
        """Go back to the dispositions that ortprobe was given. The program does so between fork and exec."""
        signal.signal(signal.SIGCHLD, self._on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def wait(self, seconds: float, descriptors: Iterable[int] = ()) -> Received | None:
        """The next signal for the program.

        None after `seconds`, or once a child ends or a descriptor is readable.
        """
        poller = select.poll()
        for descriptor in (self._descriptor, *descriptors):
            poller.register(descriptor, select.POLLIN)
        # Not sigtimedwait's own timeout: after Ctrl-Z and `fg`, Python's returns an uninitialised record.
        poller.poll(max(seconds, 0) * 1000)
        info = signal.sigtimedwait(_TAKEN, 0)
        if info is None or info.si_signo == signal.SIGCHLD:
            self._forget_stale()
            return None
        number = info.si_signo
        if self._detector is None:
            hung_up = number == signal.SIGHUP and os.getsid(0) == os.getpid()  # goes to the leader alone
            return Received(number, info.si_code == _FROM_KERNEL and not hung_up, info.si_pid)

        self._ask_detector()
        shared = number in self._group_signals
        self._group_signals.discard(number)
        while shared and signal.sigtimedwait({number}, 0):  # further copies, which that one answer covers
            pass
        return Received(number, shared, info.si_pid)

    def _ask_detector(self) -> None:
        time.sleep(_SETTLE_SECONDS)
        if (spent := self._detector) and _pending(spent.pid):
            # Pending signals cannot be cleared from outside, so the next question needs a new detector.
            self._detector = _start_detector()
            self._group_signals |= _pending(spent.pid)
            _stop(spent)

    def _forget_stale(self) -> None:
        """A signal that only the detector holds must not hide a later one for ortprobe."""
        if self._detector and _pending(self._detector.pid):
            self._ask_detector()
        self._group_signals &= signal.sigpending()


def die_of(number: int) -> None:
    """Ends this process by a signal, and leaves no core file to be mistaken for the program's.

    It returns only in a container's first process, which the kernel does not let a signal kill.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError):  # SIGKILL has no handler
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)


def _start_detector() -> subprocess.Popen[bytes] | None:
    """It inherits the blocked signals, and ends with ortprobe, when its input closes."""
    try:
        return subprocess.Popen(
            ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
    except OSError:
        return None


def _stop(detector: subprocess.Popen[bytes] | None) -> None:
    if detector is not None:
        with detector:
            detector.kill()


def _pending(pid: int) -> set[int]:
    with suppress(OSError):
        bits = int(linux.status_field(pid, "ShdPnd") or "0", 16)
        return {number for number in _RELAYED if bits >> (number - 1) & 1}
    return set()
