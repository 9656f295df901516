"""How `ortprobe snapshot` asks the `ortprobe watch` of a process for its results.

The watch takes the snapshot. It has the process's history, and as an ancestor it may stop the process where
nobody else may. Its socket lies beside the ledgers. A request is one line, a JSON list of ledgers' names,
which is empty for all of them. The answer is a report.
"""

from __future__ import annotations

import json
import os
import select
import socket
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.report.data import Report, Result

SOCKET = "snapshots"
# An asker that has been stopped holds up the watch for this long at most.
_PATIENCE_SECONDS = 2.0
_LONGEST_REQUEST = 1 << 20


@contextmanager
def _address(directory: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, so the directory is named by a descriptor."""
    descriptor = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET}"
    finally:
        os.close(descriptor)


class Requests:
    """The watch's end. Where no socket can be made, the watch goes on without snapshots."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._socket: socket.socket | None = None

    def __enter__(self) -> Requests:
        with suppress(OSError), _address(self._directory) as address:
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(address)
            listener.listen()
            self._socket = listener
        return self

    def __exit__(self, *exception: object) -> None:
        if self._socket:
            self._socket.close()

    @property
    def descriptors(self) -> list[int]:
        """What becomes readable when a request comes."""
        return [self._socket.fileno()] if self._socket else []

    def answer(self, results: Callable[[Collection[str]], list[Result]]) -> None:
        """Answers one request, if one is waiting."""
        poller = select.poll()
        for descriptor in self.descriptors:
            poller.register(descriptor, select.POLLIN)
        if not (self._socket and poller.poll(0)):
            return
        with suppress(OSError, ValueError), self._socket.accept()[0] as asker, asker.makefile("rb") as lines:
            asker.settimeout(_PATIENCE_SECONDS)
            _, user, _ = struct.unpack("iII", asker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user in (0, os.geteuid()):
                names = json.loads(lines.readline(_LONGEST_REQUEST))
                if isinstance(names, list):
                    asker.sendall(Report(results(names)).to_json().encode())


@contextmanager
def _connection(directory: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as watch:
        with _address(directory) as address:
            watch.connect(address)
        yield watch


def is_served(directory: Path) -> bool:
    """Whether the watch that made this directory is still there."""
    with suppress(OSError), _connection(directory):
        return True
    return False


def ask(directory: Path, names: Collection[str]) -> list[Result]:
    """Raises OSError if no watch listens there."""
    with _connection(directory) as watch, open(os.memfd_create("answer"), "w+b") as answer:
        with suppress(ConnectionError):
            watch.sendall(json.dumps(list(names)).encode() + b"\n")
            while part := watch.recv(1 << 16):
                answer.write(part)
        answer.flush()
        try:
            return Report.load(f"/proc/self/fd/{answer.fileno()}").results
        except UsageError:
            raise InconclusiveError(
                "the `ortprobe watch` of that process gave no answer\n"
                "  if it has just ended, see its own report; otherwise ask again, as the user who started it"
            ) from None
