"""A child process under limits, and the one way in which it answers. fork_server.py starts it.

A child does a job: any callable that can be pickled. The job's result, and whatever the job passes to
`tell` on the way, go to the parent at once over a socket. So they survive a crash and need no room on disk.
"""

from __future__ import annotations

import faulthandler
import os
import pickle
import resource
import select
import signal
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import psutil

from ortprobe.errors import UsageError
from ortprobe.system.linux import describe_exit, status_field

# The child's descriptor for the socket. A job that closes it by mistake will hardly get its number again.
CHANNEL = 60
# A message's length, and on the fork server's pipes a process id or a return code.
NUMBER = struct.Struct("=q")
# Enough for a traceback or a screen of prints, and small enough to stand in a report.
_OUTPUT_BYTES = 4000
_LARGEST_PIPE = 1 << 20
# Seconds between looks. A process touches a few GB a second, so it passes a memory limit by tens of MB.
_LOOK, _CLOSE_LOOK = 0.25, 0.01
# A longer gap between looks means that ortprobe itself stood still, as after Ctrl-Z, and does not count.
_LONGEST_GAP = 2.0
# From the top of the real-time signals, as programs take theirs from the bottom. valgrind has the last.
_RECORD_STACK, _SHOW_PYTHON = signal.SIGRTMAX - 2, signal.SIGRTMAX - 1
# A thread records its stack within milliseconds, unless the machine is overloaded or it takes no signal.
_SECONDS_FOR_STACKS = 10.0


@dataclass(frozen=True)
class Limits:
    """When to end a child. None is no limit.

    It is killed after `seconds`, or once its RSS is above `memory` bytes. It is aborted as hung if, since it
    last told anything, all its threads have slept for `asleep` seconds or it has used `busy` seconds of CPU
    time. Those two go by what the threads do, so a busy machine causes no hang.
    """

    seconds: float
    memory: int | None = None
    asleep: int | None = None
    busy: float | None = None


class Child:
    """The parent's side of a running child. Its limits are enforced during `wait` and `next_message`.

    `messages` are what the job has told. Once it `has_answered`, it has returned `result` or raised
    `refusal`. `exceeded` names the limit that ended it. `returncode` is negative for a signal.
    """

    def __init__(
        self, pid: int, channel: socket.socket, output: int, status: Callable[[], int], ended: int
    ) -> None:
        """`status` gives the return code once the descriptor `ended` is readable."""
        self.pid = pid
        self.messages: list[Any] = []
        self.has_answered = False
        self.result: Any = None
        self.refusal: UsageError | None = None
        self.exceeded: Literal["seconds", "memory", "asleep", "busy"] | None = None
        self.returncode: int | None = None
        self.seconds = 0.0
        self.records_stacks = False
        self._channel, self._output_pipe, self._status, self._ended = channel, output, status, ended
        self._poll = select.poll()
        for descriptor in (channel.fileno(), output, ended):
            os.set_blocking(descriptor, descriptor != output)
            self._poll.register(descriptor, select.POLLIN)
        self._unread, self._output, self._written = bytearray(), b"", 0
        self._limits = Limits(0)
        self._limited_at = self._active_at = 0.0
        self._cpu_at_message: float | None = None
        self._cpu = 0.0

    @property
    def output(self) -> str:
        """The end of what it wrote to both streams."""
        text = self._output.decode(errors="replace").strip("\n")
        cut = self._written - len(self._output)
        return f"[{cut:,} earlier bytes left out]\n{text}" if cut else text

    @property
    def last_words(self) -> str:
        """The last line of output, to append to a message about an unexplained ending."""
        return "".join(f" (its last output: {line[:300]})" for line in self.output.splitlines()[-1:])

    @property
    def ending(self) -> str:
        """How it ended, in words, such as "timed out after 600 s" or "was killed by SIGSEGV"."""
        limits = self._limits
        return {
            "seconds": f"timed out after {limits.seconds:g} s",
            "asleep": f"every thread slept for {limits.asleep} s",
            "busy": f"still computing after {limits.busy} s of CPU time",
        }.get(self.exceeded or "", describe_exit(self.returncode or 0))

    def send(self, value: object) -> None:
        """Gives `value` to the child's `receive`."""
        with suppress(ConnectionError):  # it has died, which waiting will show
            self._channel.sendall(_framed(value))

    def send_signal(self, number: int) -> None:
        """Sends a signal, unless it has ended."""
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """Kills it, and waits for its end."""
        self.send_signal(signal.SIGKILL)
        self.wait(self._limits)

    def wait(self, limits: Limits) -> Child:
        """Waits for its end."""
        self._supervise(limits, lambda: False)
        return self

    def next_message(self, limits: Limits) -> Any:
        """Waits for the next thing that it tells. None if it ends first."""
        self._supervise(limits, lambda: bool(self.messages) and not self.exceeded)
        return self.messages.pop(0) if self.messages and not self.exceeded else None

    def _supervise(self, limits: Limits, is_done: Callable[[], bool]) -> None:
        self._limits, self._limited_at = limits, self.seconds
        now = time.monotonic()
        while self.returncode is None and not is_done():
            pause = _CLOSE_LOOK if self._limits.memory or self.exceeded else min(_LOOK, self._limits.seconds)
            ready = dict(self._poll.poll(1000 * pause))
            before, now = now, time.monotonic()
            self.seconds += min(now - before, _LONGEST_GAP)
            self._read_output()
            has_told = self._read_messages()
            if self._ended in ready:
                self._finish()
            else:
                with suppress(psutil.Error, OSError):  # it has just ended
                    self._enforce(has_told)

    def _read_output(self) -> None:
        with suppress(BlockingIOError, KeyError):
            data = os.read(self._output_pipe, _LARGEST_PIPE)
            self._written += len(data)
            self._output = (self._output + data)[-_OUTPUT_BYTES:]
            if not data:
                self._poll.unregister(self._output_pipe)

    def _read_messages(self) -> bool:
        """Takes in the messages that are whole, and says whether anything came."""
        before = len(self._unread)
        with suppress(BlockingIOError, KeyError):
            with suppress(ConnectionError):
                while data := self._channel.recv(1 << 16, socket.MSG_DONTWAIT):
                    self._unread += data
            self._poll.unregister(self._channel)
        has_told = len(self._unread) > before
        while len(self._unread) >= NUMBER.size:
            end = NUMBER.size + NUMBER.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                break
            self._take(*pickle.loads(self._unread[NUMBER.size : end]))
            del self._unread[:end]
        return has_told

    def _take(self, kind: str, value: Any) -> None:
        if kind == "message":
            self.messages.append(value)
        elif kind == "answer":
            self.has_answered, (self.result, self.refusal) = True, value
        elif not self.exceeded:
            self._limits = replace(self._limits, **value)
            self._limited_at = self.seconds if "seconds" in value else self._limited_at

    def _enforce(self, has_told: bool) -> None:
        limits, overdue = self._limits, self.seconds - self._limited_at - self._limits.seconds
        if overdue > 0:
            self.exceeded = self.exceeded or "seconds"
            if not (self.records_stacks and overdue < _SECONDS_FOR_STACKS and _ask_for_stacks(self.pid)):
                self.send_signal(signal.SIGKILL)
        elif limits.memory is not None and psutil.Process(self.pid).memory_info().rss > limits.memory:
            self.exceeded = "memory"
            self.send_signal(signal.SIGKILL)
        elif has_told:
            self._active_at, self._cpu_at_message = self.seconds, None
        elif (limits.asleep or limits.busy) and not self.exceeded:
            self.exceeded = self._hang()
            if self.exceeded:
                self.send_signal(signal.SIGABRT)  # the main thread takes it, and the ledger gets its stack

    def _hang(self) -> Literal["asleep", "busy"] | None:
        process = psutil.Process(self.pid)
        before, self._cpu = self._cpu, sum(process.cpu_times()[:2])
        if self._cpu_at_message is None:
            self._cpu_at_message = self._cpu
        if self._cpu != before or any(status_field(each.id, "State") != "S" for each in process.threads()):
            self._active_at = self.seconds
        if self._limits.asleep and self.seconds - self._active_at >= self._limits.asleep:
            return "asleep"
        return "busy" if self._limits.busy and self._cpu - self._cpu_at_message >= self._limits.busy else None

    def _finish(self) -> None:
        self.returncode = -signal.SIGKILL  # its fate if the fork server is gone, and `_status` raises
        try:
            self.returncode = self._status()
        finally:
            self._channel.close()
            os.close(self._output_pipe)
            os.close(self._ended)
        if self.returncode >= 0:  # it ended by itself after all
            self.exceeded = None


def _ask_for_stacks(pid: int) -> bool:
    """Has each thread record where it stands. False once all have, or if none ever will."""

    def is_in(task: int, field: str, number: int) -> bool:
        return bool(int(status_field(task, field) or "0", 16) >> (number - 1) & 1)

    if not is_in(pid, "SigCgt", _RECORD_STACK):
        return False
    waiting = sum(not is_in(each.id, "SigBlk", _SHOW_PYTHON) for each in psutil.Process(pid).threads())
    for _ in range(waiting):  # each signal goes to one of the threads that have not taken one yet
        os.kill(pid, _RECORD_STACK)
    return waiting > 0


def _framed(value: object) -> bytes:
    data = pickle.dumps(value)
    return NUMBER.pack(len(data)) + data


# The rest is called in the child.


def do_job(job: Callable[[], object]) -> None:
    """Calls the job, and sends the parent its result or its `UsageError`."""
    pid, result, refusal = os.getpid(), None, None
    try:
        result = job()
    except UsageError as error:
        refusal = UsageError(error.problem, error.remedy)  # the parent may not know a subclass
    if os.getpid() == pid:  # a process that the job forked may come this way too
        _send("answer", (result, refusal))


def tell(message: object) -> None:
    """Adds to the parent's `Child.messages`. It also shows that the child is not hung."""
    _send("message", message)


def change_limits(**changes: float | None) -> None:
    """Changes fields of this child's `Limits`. New `seconds` count from now."""
    _send("limits", changes)


def receive() -> Any:
    """Waits for what the parent passes to `Child.send`."""
    (size,) = NUMBER.unpack(_read(NUMBER.size))
    return pickle.loads(_read(size))


def limit_allocations(size: int) -> None:
    """Makes allocations fail beyond `size` more bytes, so that a hopeless one touches none of its pages.

    Should the machine run out all the same, the kernel kills this process before any other.
    """
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().vms + size
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def reset_peak_rss() -> None:
    """Has this process's peak of RSS count from now. Where a sandbox forbids that, the old peak stays."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def record_stacks_on_time_out(listen_in_tracer: Callable[[int, int], object]) -> None:
    """Has each thread record its stack before a time-out kills it. See native/hooks/time_out.h."""
    listen_in_tracer(_RECORD_STACK, _SHOW_PYTHON)
    faulthandler.register(_SHOW_PYTHON, file=0, all_threads=False)


def _send(kind: str, value: object) -> None:
    unsent = memoryview(_framed((kind, value)))
    try:
        while unsent:
            unsent = unsent[os.write(CHANNEL, unsent) :]
    except OSError as error:
        raise SystemExit(f"cannot answer on descriptor {CHANNEL}: {error.strerror}; leave it open") from None


def _read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := os.read(CHANNEL, size - len(data))):
            raise EOFError("the parent has closed the channel")
        data += part
    return data
