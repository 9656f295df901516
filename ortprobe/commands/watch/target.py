"""Looks at a process before an attach, without touching it: may it be entered, and where in its code?"""

from __future__ import annotations

import mmap
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from ortprobe.commands.watch.debugger import Range, no_permission
from ortprobe.errors import UsageError
from ortprobe.ledger import requests
from ortprobe.ledger.library import library_path
from ortprobe.ledger.watches import ledger_of, living_process
from ortprobe.system.process import Mapping, ProcessMemory

_LIBC = re.compile(r"lib(c|pthread)(-[\d.]+)?\.so")
# Code that may hold a lock which loading a library needs.
_LOCKING = re.compile(r"ld-|lib(c|pthread|dl|gcc_s|ortprobe)[.-]|lib\w*(malloc|san)")


@dataclass(frozen=True)
class Target:
    """`libc` is where its threads wait, and `harmless` the code where one may be interrupted."""

    process: psutil.Process
    gdb: str
    libc: list[Range]
    harmless: list[Range]


def inspect(pid: int) -> Target:
    """Raises `UsageError` with the reason why the process cannot be entered."""
    process = living_process(pid)
    pid = process.pid
    try:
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
    # Go code runs on stacks that are too small for a call into C.
    unfit = program if _is_go(pid) else None
    harmless = [
        (m.start, m.end) for m in code if m.path != unfit and not _LOCKING.match(os.path.basename(m.path))
    ]
    return Target(process, gdb, libc, harmless)


def _check_access(process: psutil.Process) -> None:
    pid = process.pid
    if os.geteuid() != 0 and set(process.uids()) != {os.geteuid()}:
        raise UsageError(
            f"process {pid} belongs to another user ({process.username()})",
            "run this as that user, or as root",
        )
    for kind, name in (("mnt", "mount"), ("pid", "PID")):
        if os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
            raise UsageError(
                f"process {pid} is in another {name} namespace, as in a container or a sandboxed service",
                f"run ortprobe there, by `docker exec`, `kubectl exec` or `nsenter --target {pid} --all`",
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
    tracer = re.search(rb"^TracerPid:\s*([1-9]\d*)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
    if tracer:
        raise UsageError(f"a debugger (pid {int(tracer[1])}) is attached to process {pid}", "detach it first")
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
        with (
            suppress(OSError, ValueError),
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            if data.find(b"N11onnxruntime") >= 0:
                return True
    return False


def _is_go(pid: int) -> bool:
    with suppress(OSError, ELFError), open(f"/proc/{pid}/exe", "rb") as file:
        return ELFFile(file).get_section_by_name(".go.buildinfo") is not None
    return False
