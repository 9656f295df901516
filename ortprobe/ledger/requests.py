"""How `ortprobe snapshot` finds the `ortprobe watch` of a process, and asks it for its results.

The watch takes the snapshot. It has the process's history, and as an ancestor it may read the process where
nobody else may. Its socket lies beside the ledgers. A request is one line, a JSON list of ledgers' names,
which is empty for all of them. The answer is a line with the results' command lines, then a report.
"""

from __future__ import annotations

import json
import os
import select
import socket
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.ledger.folder import ledger_of
from ortprobe.report import saving
from ortprobe.report.data import Report, Result
from ortprobe.system import linux
from ortprobe.system.tracer_library import KEEPER

SOCKET = "snapshots"
# An asker that has been stopped holds up the watch for this long at most.
_PATIENCE_SECONDS = 2.0
_LONGEST_REQUEST = 1 << 20


@contextmanager
def _address(directory: Path) -> Iterator[str]:
    """The socket's path. That may have only 107 bytes, so the directory is named by a descriptor."""
    descriptor = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"{linux.descriptor_path(descriptor)}/{SOCKET}"
    finally:
        os.close(descriptor)


class Requests:
    """The watch's end of the socket. Where no socket can be made, the watch goes on without snapshots."""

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

    def answer(self, report: Callable[[Collection[str]], Report]) -> None:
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
                    found = report(names)
                    commands = json.dumps([result.command for result in found.results])
                    asker.sendall(f"{commands}\n{found.to_json()}".encode())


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


def _ask(directory: Path, names: Collection[str]) -> Report:
    """The report on those ledgers. Raises OSError if no watch listens there."""
    with (
        _connection(directory) as watch,
        watch.makefile("rb") as answer,
        suppress(ConnectionError, ValueError),
    ):
        watch.sendall(json.dumps(list(names)).encode() + b"\n")
        commands, report = json.loads(answer.readline()), saving.decode(json.load(answer), Report)
        pairs = zip(report.results, commands, strict=True)
        return Report([replace(result, command=each) for result, each in pairs], service=report.service)
    if not is_served(directory):
        raise ConnectionRefusedError
    raise InconclusiveError(
        "the `ortprobe watch` of that process gave no answer\n  ask again, as the user who started it"
    )


def _own_directory(pid: int) -> Path | None:
    """The folder of the ledgers, if the process is an `ortprobe watch`.

    It has a lock open there or just above.
    """
    for path in linux.open_files(pid):
        if os.path.basename(os.path.dirname(path)).startswith("ortprobe-"):
            with suppress(OSError):
                for found in linux.as_seen_by(pid, path).parent.rglob(SOCKET):
                    return found.parent
    return None


def _questions(pid: int) -> list[tuple[Path, list[str]]]:
    """Each watch to ask, and about which ledgers. A launcher, such as a shell, stands for its descendants."""
    if linux.name_of(pid) != KEEPER and (directory := _own_directory(pid)):
        return [(directory, [])]
    if ledger := ledger_of(pid):
        return [(ledger.parent, [ledger.name])]
    watches: dict[str, tuple[Path, list[str]]] = {}
    for child in linux.descendants(pid):
        with suppress(OSError):
            if ledger := ledger_of(child):
                watches.setdefault(ledger.parent.name, (ledger.parent, []))[1].append(ledger.name)
    return list(watches.values())


def snapshot(pid: int) -> list[Result]:
    """The results, as of now, of the watched processes that `pid` stands for."""
    return snapshot_report(pid).results


def snapshot_report(pid: int) -> Report:
    """The same, with their total if one watch has them all."""
    pid = linux.living_process(pid)
    try:
        questions = _questions(pid)
        if not questions and "ORTPROBE_WATCH" not in linux.initial_environment(pid):
            raise UsageError(
                f"process {pid} is not being watched",
                f"attach to it with `ortprobe watch --pid {pid}`, or start it under `ortprobe watch`",
            )
        reports = [_ask(directory, names) for directory, names in questions]
    except PermissionError:
        raise UsageError(
            f"you may not look at process {pid}", "run this as the user who started the watch, or as root"
        ) from None
    except OSError:
        linux.living_process(pid)
        raise UsageError(
            f"the `ortprobe watch` of process {pid} has ended, or could not make its socket",
            "start the program under `ortprobe watch` again",
        ) from None
    if not (results := [result for report in reports for result in report.results]):
        raise InconclusiveError(
            f"process {pid} has not used ONNX Runtime since the watch began\n"
            "  ask again when it has done some work, or give the id of `ortprobe watch` for all its processes"
        )
    return Report(results, service=reports[0].service if len(reports) == 1 else None)
