"""The process in which a watched command is scanned and judged, and how it talks to the command's supervisor.

That work may crash, or run out of memory. So it is not done by the command's parent, with which the command
would end. The watcher asks and the supervisor answers, so that the supervisor never has to wait.
"""

from __future__ import annotations

import os
import resource
import signal
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import NoReturn

from ortprobe.commands import say
from ortprobe.ledger.bell import Bell
from ortprobe.report.data import Result
from ortprobe.report.memory import Service
from ortprobe.system import linux

# The seconds to wait before a new watcher is started, after each failure in turn.
_RESTART_SECONDS = (0, 1, 4, 16, 60)


@dataclass
class News:
    """What only the supervisor knows.

    `returncodes` are those of the children that it has reaped since the last news, and `killed` says why it
    has killed a process. `asked_to_stop`: the command has been sent one of the signals that stop a server.
    """

    command: int | None = None
    returncodes: dict[int, int] = field(default_factory=dict)
    killed: dict[int | None, str] = field(default_factory=dict)
    asked_to_stop: bool = False
    is_over: bool = False


@dataclass(frozen=True)
class Watched:
    """The outcome of a watch. With an `error` it cannot be clean.

    `returncode` is the command's, if it started. `is_unused`: it was watched, and never used ONNX Runtime.
    """

    results: list[Result]
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    has_loaded_runtime: bool = True
    returncode: int | None = None
    is_unused: bool = False
    service: Service | None = None


class SupervisorLink:
    """The watcher's end."""

    def __init__(self, connection: Connection, pid: int) -> None:
        self._connection, self.pid = connection, pid
        self._unread: list[News] = []

    def news(self) -> News:
        if self._unread:
            return self._unread.pop()
        self._connection.send(None)
        news: News = self._connection.recv()
        return news

    def put_back(self, news: News) -> None:
        """Has `news` return this next, since the supervisor tells of each ended child only once."""
        self._unread.append(news)

    def open_memory(self, pid: int) -> int:
        """Has the supervisor open a process's memory. Where Yama is on, only an ancestor may."""
        self._connection.send(pid)
        if error := self._connection.recv():
            raise error
        return recv_handle(self._connection)


class WatcherProcess:
    """The supervisor's end.

    `work` runs in the watcher, and `on_absence` when there will be none for a while.
    """

    def __init__(
        self, work: Callable[[SupervisorLink], Watched], bell: Bell, on_absence: Callable[[], None]
    ) -> None:
        self._work, self._bell, self._on_absence = work, bell, on_absence
        self._connection: Connection | None = None
        self._failures: list[str] = []
        self._restart_at = 0.0
        self._is_last = False
        self.pid: int | None = None
        self.news = News()
        self.watched: Watched | None = None

    def __enter__(self) -> WatcherProcess:
        """Starts it, and waits until it is ready."""
        self._start()
        assert self._connection is not None
        self._connection.poll(None)
        return self

    def __exit__(self, *exception: object) -> None:
        if self.pid is not None:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self._disconnect()

    @property
    def descriptors(self) -> list[int]:
        """What becomes readable when the watcher asks for something."""
        return [self._connection.fileno()] if self._connection else []

    def _start(self) -> None:
        ours, theirs = (Connection(end.detach()) for end in socket.socketpair())
        supervisor, self._is_last = os.getpid(), self.news.is_over
        with theirs:
            self._connection, self.pid = ours, os.fork()
            if self.pid == 0:
                self._run(theirs, supervisor)

    def _run(self, connection: Connection, supervisor: int) -> NoReturn:
        try:
            self._disconnect()
            linux.die_with(supervisor)
            linux.volunteer_for_out_of_memory_killer()
            # Each live ledger costs descriptors.
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            self._bell.listen()
            connection.send(self._work(SupervisorLink(connection, supervisor)))
        except Exception:
            say(f"{traceback.format_exc()}this is a bug in ortprobe; please report it")
        finally:
            os._exit(1)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def note_reaped(self, returncodes: dict[int, int]) -> None:
        """Takes the statuses of the supervisor's children, of which the watcher is one."""
        if self.pid in returncodes:
            self.serve()
            ended, self.pid = linux.describe_exit(returncodes.pop(self.pid)), None
            if not self.watched:
                self._fail(ended)
        if returncodes:
            self.news.returncodes |= returncodes
            self._bell.ring()

    def note_end(self) -> None:
        """Has the watcher finish."""
        self.news.is_over = True
        self._bell.ring()

    def _fail(self, ended: str) -> None:
        self._disconnect()
        pause = _RESTART_SECONDS[min(len(self._failures), len(_RESTART_SECONDS) - 1)]
        self._failures.append(ended)
        self._restart_at = time.monotonic() + pause
        if self._is_last:
            self.watched = Watched([], error=self._error)
        elif not self.news.is_over:
            say(f"ortprobe: the process that judges {ended}. The program runs on, and a new one takes over.")
            if pause:
                self._bell.declare_absent()
                self._on_absence()

    @property
    def _error(self) -> str | None:
        """Why the results may not be complete."""
        if not self._failures:
            return None
        return f"the process that judges {self._failures[0]}, so what it had found by then is missing"

    def serve(self) -> None:
        """Answers the watcher if it has asked for something, or starts one if that is due."""
        if (
            self.pid is None
            and not self.watched
            and (self.news.is_over or time.monotonic() >= self._restart_at)
        ):
            with suppress(OSError):  # no memory for it yet
                self._start()
        try:
            if self._connection and self._connection.poll():
                self._answer(self._connection, self._connection.recv())
        except (EOFError, OSError):
            self._disconnect()

    def _answer(self, connection: Connection, message: Watched | int | None) -> None:
        if isinstance(message, Watched):
            self.watched = replace(message, error=self._error)
        elif message is None:
            connection.send(self.news)
            # A successor must still learn how the command ended.
            self.news.returncodes = {
                pid: code for pid, code in self.news.returncodes.items() if pid == self.news.command
            }
        else:
            _send_memory(connection, message)


def _send_memory(connection: Connection, pid: int) -> None:
    try:
        descriptor = linux.open_memory(pid)
    except OSError as error:
        connection.send(error)
        return
    with open(descriptor, "rb"):
        connection.send(None)
        send_handle(connection, descriptor, 0)
