"""A helper process that forks the children, keeps their output, times them out and cleans up after them.

It imports ortprobe once and loads no runtime, so each child starts in milliseconds and in the same state.
When ortprobe ends, in any way, the socket between them closes and the launcher kills what is left.
"""

from __future__ import annotations

import gc
import os
import pickle
import selectors
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ortprobe.probes.runner import time_out
from ortprobe.system import linux

# Enough for a traceback or a screen of prints, and small enough to stand in a report.
OUTPUT_BYTES = 4000
MESSAGE_BYTES = 1 << 17
_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Start:
    """Do the task in `directory`: in the fork itself, or else by executing `command`."""

    directory: Path
    environment: dict[str, str]
    timeout: float
    command: list[str] | None = None


@dataclass(frozen=True)
class Exit:
    """`output` is the end of what the child wrote to both streams, which was `written` bytes in all."""

    directory: Path
    pid: int
    returncode: int
    timed_out: bool
    seconds: float
    output: bytes
    written: int


@dataclass
class _Child:
    start: Start
    pid: int
    pipe: int | None
    began: float
    timed_out: bool = False
    output: bytes = b""
    written: int = 0


class _Launcher:
    def __init__(self, channel: int, lease: int) -> None:
        self._channel = socket.socket(fileno=channel)
        self._lease = lease
        self._children: dict[int, _Child] = {}
        self._wakeups, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._selector = selectors.PollSelector()
        self._selector.register(self._channel, selectors.EVENT_READ)
        self._selector.register(self._wakeups, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *_STOP_SIGNALS):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        linux.adopt_orphans()

    def serve(self) -> Start | None:
        """Returns its order in each forked child, and None in the launcher once it is time to stop."""
        with suppress(ConnectionError):
            while True:
                for key, _ in self._selector.select(self._enforce_timeouts()):
                    if key.data is not None:
                        self._read_output(key.data)
                    elif key.fd == self._wakeups:
                        if set(os.read(self._wakeups, 4096)) & set(_STOP_SIGNALS):
                            return None
                    elif message := self._channel.recv(MESSAGE_BYTES):
                        start: Start = pickle.loads(message)
                        if self._fork(start) == 0:
                            return start
                    else:
                        return None
                self._reap()
        return None

    def _fork(self, start: Start) -> int:
        reader, writer = os.pipe()
        launcher = os.getpid()
        pid = os.fork()
        with suppress(OSError):  # set on both sides, so that the group exists before either relies on it
            os.setpgid(pid, 0)
        if pid == 0:
            linux.die_with(launcher)
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            self._leave(reader, writer)
        else:
            os.close(writer)
            os.set_blocking(reader, False)
            self._children[pid] = _Child(start, pid, reader, time.monotonic())
            self._selector.register(reader, selectors.EVENT_READ, self._children[pid])
        return pid

    def _leave(self, *descriptors: int) -> None:
        """In a fork: drop the launcher's descriptors and signal handlers."""
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, *_STOP_SIGNALS):
            signal.signal(number, signal.SIG_DFL)
        self._channel.close()
        siblings = [child.pipe for child in self._children.values() if child.pipe is not None]
        for descriptor in (*descriptors, *siblings, self._lease, self._wakeups, self._waker):
            os.close(descriptor)

    def _enforce_timeouts(self) -> float:
        """Kill the children that are overdue. Returns the seconds until the next look."""
        wait = 60.0
        for child in self._children.values():
            left = child.began + child.start.timeout - time.monotonic()
            if left > 0:
                wait = min(wait, left)
                continue
            child.timed_out = True
            # Under another program, such as valgrind, the threads are not the child's alone.
            if (
                child.start.command is None
                and -left < time_out.PATIENCE_SECONDS
                and time_out.ask_threads(child.pid)
            ):
                wait = min(wait, time_out.POLL_SECONDS)
            else:
                os.kill(child.pid, signal.SIGKILL)
        return wait

    def _read_output(self, child: _Child) -> None:
        if child.pipe is None:
            return
        with suppress(BlockingIOError):
            data = os.read(child.pipe, 1 << 20)  # the most that a pipe can hold
            child.written += len(data)
            child.output = (child.output + data)[-OUTPUT_BYTES:]
            if not data:
                self._close_output(child)

    def _close_output(self, child: _Child) -> None:
        if child.pipe is not None:
            self._selector.unregister(child.pipe)
            os.close(child.pipe)
            child.pipe = None

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                child = self._children.pop(ended.si_pid, None)
                if child is not None:
                    with suppress(OSError):  # before the leader is reaped, its number cannot be reused
                        os.killpg(child.pid, signal.SIGKILL)
                returncode = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
                if child is not None:
                    self._report(child, returncode)

    def _report(self, child: _Child, returncode: int) -> None:
        self._read_output(child)
        self._close_output(child)
        ended = Exit(
            child.start.directory,
            child.pid,
            returncode,
            child.timed_out and returncode < 0,
            time.monotonic() - child.began,
            child.output,
            child.written,
        )
        self._channel.send(pickle.dumps(ended))


def _kill_descendants() -> None:
    """Orphans are adopted, so repeating this reaches even those that left their process group."""
    while True:
        killed = []
        for process in psutil.Process().children():
            with suppress(psutil.Error):
                process.kill()
                killed.append(process.pid)
        if not killed:
            return
        for pid in killed:
            os.waitpid(pid, 0)


def main(channel: int, lease: int, *preload: str) -> None:
    from ortprobe.probes.runner import child

    child.warm_up(*preload)
    gc.freeze()  # the children's collections then pass over these objects, and leave their pages shared
    launcher = os.getpid()
    try:
        start = _Launcher(channel, lease).serve()
    finally:
        if os.getpid() == launcher:
            _kill_descendants()
    if start is None:
        os._exit(0)  # ortprobe is waiting, and there is nothing to finalise
    os.environ.update(start.environment)
    tempfile.tempdir = None
    if start.command is None:
        child.main(start.directory)
        return
    try:
        os.execvp(start.command[0], start.command)
    except OSError as error:
        sys.exit(f"cannot run {start.command[0]}: {error.strerror}")
