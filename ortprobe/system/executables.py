"""Finds a command's file, and tells whether the tracer can be preloaded into it.

It also keeps a process's code readable, where that is deleted as the process ends.
"""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from ortprobe.errors import UsageError
from ortprobe.system import elf

_INTERPRETER_DEPTH = 5  # the kernel follows no longer chain of #! lines
# What OrtApiBase.GetApi prints when it refuses a version. The tracer's hidden_api.c looks for the same.
_RUNTIME_TEXTS = (
    b"only API versions [1, %u] are supported in this build",
    b"only version 1 to %u is supported in this build",
)


@dataclass(frozen=True)
class Executable:
    """A command's file. `obstacle` says why the tracer cannot be preloaded into it.

    `foreign`: its loader would fail on the tracer, so it must not even be offered.
    `holds_runtime`: there is an obstacle, and an ONNX Runtime is linked into the program.
    """

    path: str
    obstacle: str | None = None
    foreign: bool = False
    holds_runtime: bool = False


def find(name: str) -> Executable:
    """Looks a command up as a shell does, and examines the program that its #! lines lead to."""
    path = shutil.which(name)
    if path is None:
        raise _not_runnable(name)
    program = path
    for _ in range(_INTERPRETER_DEPTH):
        interpreter = _interpreter(program)
        if interpreter is None:
            break
        if not os.path.exists(interpreter):
            raise UsageError(
                f"cannot run {name}: its interpreter {interpreter!r} does not exist",
                "fix the script's #! line, which must not end in a carriage return",
            )
        program = interpreter
    try:
        image = elf.Elf(program)
        obstacle, foreign = _obstacle(image)
        if obstacle and image.contains(*_RUNTIME_TEXTS):
            obstacle = f"{program} {obstacle}; the ONNX Runtime inside it was not checked"
            return Executable(path, obstacle, foreign, holds_runtime=True)
        return Executable(path, obstacle and f"{program} {obstacle}", foreign)
    except elf.UNREADABLE:
        return Executable(path)  # executing it will tell


def is_text(path: str) -> bool:
    """Whether a file that the kernel refuses is a shell script without a #! line."""
    head = _head(path)
    return b"\0" not in head and not head.startswith(elf.MAGIC)


def _not_runnable(name: str) -> UsageError:
    if os.sep in name and os.path.isdir(name):
        return UsageError(f"cannot run {name}: it is a directory", "pass the program itself")
    if os.sep in name and os.path.exists(name):
        return UsageError(f"cannot run {name}: it is not executable", "chmod +x it, or name its interpreter")
    if os.path.isfile(name):
        remedy = f"write ./{name} for the file in this directory, or name its interpreter first"
    elif " " in name:
        remedy = "pass the program and each argument as separate words, or use sh -c '...'"
    else:
        remedy = "check the path" if os.sep in name else "check the name and PATH"
    return UsageError(f"command not found: {name}", remedy)


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(256)
    except OSError:
        return b""


def _interpreter(path: str) -> str | None:
    head = _head(path)
    if not head.startswith(b"#!"):
        return None
    line = head[2:].split(b"\n")[0].split(b"\0")[0].replace(b"\t", b" ").strip(b" ")
    return os.fsdecode(line.split(b" ")[0]) or None


def _obstacle(program: elf.Elf) -> tuple[str | None, bool]:
    """Why the tracer cannot be preloaded, to follow the program's name, and whether that makes it foreign."""
    if program.is_foreign:
        return f"is built for another architecture: {program.machine}, not {os.uname().machine}", True
    loaders = program.segment_contents(elf.PT_INTERP)
    if not loaders:
        return "is statically linked, so the tracer cannot be preloaded", False
    if b"ld-musl" in loaders[0]:
        return "uses musl, and the tracer needs glibc", True
    privilege = _privilege(program.path)
    return privilege and f"{privilege}, so the loader refuses to preload the tracer", False


def _privilege(program: str) -> str | None:
    status = os.stat(program)
    if status.st_mode & stat.S_ISUID and status.st_uid != os.getuid():
        return "is setuid"
    if status.st_mode & stat.S_ISGID and status.st_gid != os.getgid():
        return "is setgid"
    if os.getuid() != 0 and "security.capability" in os.listxattr(program):
        return "has file capabilities"
    return None


# The descriptors of the files that are kept, by their paths.
_kept: dict[str, list[int]] = {}


def keep_temporary_code(pid: int, until: ExitStack) -> None:
    """Holds open the code that a process has from the temporary folder, so that its addresses can be named.

    `go run` deletes its program once that has ended, and the JVM the libraries that it has unpacked.
    """
    with suppress(OSError):
        program = os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")
        mappings = (
            line.split(None, 5) for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines()
        )
        code = {fields[5] for fields in mappings if len(fields) == 6 and "x" in fields[1]}
        for path in {program, *code}:
            if path.startswith(("/tmp/", tempfile.gettempdir() + os.sep)):
                with suppress(OSError):
                    descriptor = os.open(f"/proc/{pid}/exe" if path == program else path, os.O_PATH)
                    until.callback(_let_go, path, descriptor)
                    _kept.setdefault(path, []).append(descriptor)


def _let_go(path: str, descriptor: int) -> None:
    _kept[path].remove(descriptor)
    if not _kept[path]:
        del _kept[path]
    os.close(descriptor)


def readable_path(path: str) -> str:
    """A path under which this process and its children can read a file, also one that is only kept."""
    if path in _kept and not os.path.exists(path):
        return f"/proc/{os.getpid()}/fd/{_kept[path][-1]}"
    return os.path.realpath(path)
