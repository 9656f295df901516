"""Finds the watch that a process id belongs to, and has it take a snapshot."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

from ortprobe.errors import InconclusiveError, UsageError
from ortprobe.ledger import requests
from ortprobe.report.data import Result

_LEDGER = re.compile(rb" (/.*/\d+-\d+\.ledger)(?: \(deleted\))?$", re.MULTILINE)


def living_process(pid: int) -> psutil.Process:
    """A thread's id stands for its process."""
    try:
        group = re.search(rb"^Tgid:\s*(\d+)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
        process = psutil.Process(int(group[1]) if group else pid)
        if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1:
            raise UsageError(f"process {pid} has ended", "find the id of a running one with ps or pgrep")
    except (OSError, psutil.Error):
        raise UsageError(f"there is no process {pid}", "find its id with ps or pgrep") from None
    return process


def _as_seen_by(pid: int, path: str) -> Path:
    """This also reaches into a container."""
    return Path(f"/proc/{pid}/root{path}")


def ledger_of(pid: int) -> Path | None:
    """A keeper shares its process's memory, and so has the same."""
    found = _LEDGER.search(Path(f"/proc/{pid}/maps").read_bytes())
    return _as_seen_by(pid, os.fsdecode(found[1])) if found else None


def _own_directory(pid: int) -> Path | None:
    """An `ortprobe watch` has a lock open in the folder of its ledgers or just above."""
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            lock = _as_seen_by(pid, os.readlink(descriptor))
            if lock.parent.name.startswith("ortprobe-"):
                for found in lock.parent.rglob(requests.SOCKET):
                    return found.parent
    return None


def _given_directory(process: psutil.Process) -> Path | None:
    directory = process.environ().get("ORTPROBE_WATCH")
    return _as_seen_by(process.pid, directory) if directory else None


def _questions(process: psutil.Process) -> list[tuple[Path, list[str]]]:
    """Each watch to ask, and about which ledgers. A launcher, such as a shell, stands for its descendants."""
    if ledger := ledger_of(process.pid):
        return [(ledger.parent, [ledger.name])]
    if directory := _own_directory(process.pid):
        return [(directory, [])]
    watches: dict[str, tuple[Path, list[str]]] = {}
    for child in process.children(recursive=True):
        with suppress(OSError):
            if ledger := ledger_of(child.pid):
                watches.setdefault(ledger.parent.name, (ledger.parent, []))[1].append(ledger.name)
    return list(watches.values())


def snapshot(pid: int) -> list[Result]:
    """The results, as of now, of the watched processes that `pid` stands for."""
    process = living_process(pid)
    try:
        questions = _questions(process)
        if not questions and not _given_directory(process):
            raise UsageError(
                f"process {pid} is not being watched",
                f"attach to it with `ortprobe watch --pid {pid}`, or start it under `ortprobe watch`",
            )
        results = [result for directory, names in questions for result in requests.ask(directory, names)]
    except (PermissionError, psutil.AccessDenied):
        raise UsageError(
            f"you may not look at process {pid}", "run this as the user who started the watch, or as root"
        ) from None
    except (OSError, psutil.Error):
        living_process(pid)
        raise UsageError(
            f"the `ortprobe watch` of process {pid} has ended, or could not make its socket",
            "start the program under `ortprobe watch` again",
        ) from None
    if not results:
        raise InconclusiveError(
            f"process {pid} has not used ONNX Runtime since the watch began\n"
            "  ask again when it has done some work, or give the id of `ortprobe watch` for all its processes"
        )
    return results
