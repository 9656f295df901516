"""Looks at a process before an attach, without touching it: may it be entered, and where in its code?"""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass

import psutil

from ortprobe.errors import UsageError
from ortprobe.ledger import requests
from ortprobe.ledger.folder import ledger_of
from ortprobe.system import linux
from ortprobe.system.elf import Elf
from ortprobe.system.permission import obstacle
from ortprobe.system.process import Mapping, ProcessMemory
from ortprobe.system.tracer_library import library_path

Range = tuple[int, int]

_LIBC = re.compile(r"lib(c|pthread)(-[\d.]+)?\.so")
# Code that may hold a lock which loading a library needs.
_LOCKING = re.compile(r"ld-|lib(c|pthread|dl|gcc_s|ortprobe)[.-]|lib\w*(malloc|san)")


@dataclass(frozen=True)
class Target:
    """A thread may be entered if it waits for work in the code `waits_in`, or runs in `harmless`."""

    pid: int
    gdb: str
    waits_in: list[Range]
    harmless: list[Range]


def inspect(pid: int) -> Target:
    """Raises `UsageError` with the reason why the process cannot be entered."""
    pid = linux.living_process(pid)
    try:
        process = psutil.Process(pid)
        _check_access(process)
        code = _code(pid)
        _check_state(process, code)
        program = process.exe()
    except (PermissionError, psutil.AccessDenied):
        raise no_permission(pid) from None
    except (OSError, psutil.Error):
        raise UsageError(
            f"process {pid} has ended", "find the id of a running one with ps or pgrep"
        ) from None
    libc = [(m.start, m.end) for m in code if _LIBC.match(os.path.basename(m.path))]
    if not libc:
        raise UsageError(
            f"process {pid} is linked statically or does not use glibc, so it cannot load the tracer",
            "build the program against the shared glibc",
        )
    if not _has_runtime(code):
        raise UsageError(
            f"process {pid} has not loaded ONNX Runtime",
            "attach once it has; if it only starts workers, give the id of one of those",
        )
    if not (gdb := shutil.which("gdb")):
        raise UsageError("attaching needs gdb, which is not on PATH", "install it, as with: apt install gdb")
    unlocking = [m for m in code if not _LOCKING.match(os.path.basename(m.path))]
    # Go makes its own system calls. While its code runs, its scheduler may come to interrupt it.
    go = [(m.start, m.end) for m in unlocking if m.path == program and _is_go(program)]
    return Target(pid, gdb, libc + go, [(m.start, m.end) for m in unlocking if (m.start, m.end) not in go])


def no_permission(pid: int) -> UsageError:
    cause, remedy = obstacle(pid)
    return UsageError(f"the system does not let you attach to process {pid}: {cause}", remedy)


def _check_access(process: psutil.Process) -> None:
    pid = process.pid
    if os.geteuid() != 0 and set(process.uids()) != {os.geteuid()}:
        raise UsageError(
            f"process {pid} belongs to another user ({process.username()})",
            "run this as that user, or as root",
        )
    for kind, name in (("mnt", "mount"), ("pid", "PID")):
        if not linux.shares_namespace(pid, kind):
            raise UsageError(
                f"process {pid} is in another {name} namespace, as in a container or a sandboxed service",
                f"run ortprobe there, by `docker exec`, `kubectl exec` or `nsenter --target {pid} --all`",
            )
    # A filter cannot be read. Those that ortprobe has too, as in a container, have let it come this far.
    if _filters(pid) > _filters("self"):
        raise UsageError(
            f"process {pid} has a seccomp filter of its own, which may kill it for a system call of the "
            "tracer's",
            f"see what it holds with `ortprobe inspect {pid}`, or start it under `ortprobe watch`",
        )


def _filters(task: int | str) -> int:
    """How many seccomp filters a process has. Before Linux 5.9 that is only known to be none or some."""
    return max(
        int(linux.status_field(task, "Seccomp_filters") or 0),
        linux.status_field(task, "Seccomp") not in (None, "0"),
    )


def _code(pid: int) -> list[Mapping]:
    """Opening its memory takes the same permission as attaching does."""
    memory = ProcessMemory(pid)
    try:
        return [m for m in memory.mappings() if "x" in m.access and m.path.startswith("/")]
    finally:
        memory.close()


def _check_state(process: psutil.Process, code: list[Mapping]) -> None:
    pid = process.pid
    if (ledger := ledger_of(pid)) and requests.is_served(ledger.parent):
        raise UsageError(
            f"process {pid} is being watched already", f"ask for its report: ortprobe snapshot {pid}"
        )
    if debugger := int(linux.status_field(pid, "TracerPid") or 0):
        raise UsageError(f"a debugger (pid {debugger}) is attached to process {pid}", "detach it first")
    if process.status() == psutil.STATUS_STOPPED:
        raise UsageError(f"process {pid} is stopped", f"let it go on first: kill -CONT {pid}")
    ours = os.path.realpath(library_path())
    if other := next((m.path for m in code if "/libortprobe.so" in m.path and m.path != ours), None):
        raise UsageError(
            f"process {pid} has the tracer of another installation of ortprobe: {other}",
            "use that installation, or restart the program",
        )


def _has_runtime(code: list[Mapping]) -> bool:
    """One that is renamed or linked in statically still has the names of its classes."""
    if any("onnxruntime" in os.path.basename(mapping.path) for mapping in code):
        return True
    for path in {mapping.path for mapping in code if "/libortprobe.so" not in mapping.path}:
        with suppress(OSError, ValueError):
            if Elf(path).contains(b"N11onnxruntime"):
                return True
    return False


def _is_go(program: str) -> bool:
    with suppress(OSError, ValueError):
        return ".go.buildinfo" in Elf(program).sections
    return False
