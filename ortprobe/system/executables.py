"""Finds a command's file, and tells whether the tracer can be preloaded into it."""

from __future__ import annotations

import mmap
import os
import shutil
import stat
import struct
import sys
from dataclasses import dataclass, replace

from ortprobe.errors import UsageError

_PT_INTERP = 3
_INTERPRETER_DEPTH = 5  # the kernel follows no longer chain of #! lines
# What OrtApiBase.GetApi prints when it refuses a version. The tracer's hidden_api.c looks for the same.
_RUNTIME_TEXTS = (
    b"only API versions [1, %u] are supported in this build",
    b"only version 1 to %u is supported in this build",
)


@dataclass(frozen=True)
class Executable:
    """`obstacle` says why the tracer cannot attach. A `foreign` program's loader would choke on it.

    `holds_runtime`: there is an obstacle, and an ONNX Runtime is linked into the program.
    """

    path: str
    obstacle: str | None = None
    foreign: bool = False
    holds_runtime: bool = False


def find(name: str) -> Executable:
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
        found = _inspect(path, program)
        if found.obstacle and _holds_runtime(program):
            obstacle = f"{found.obstacle}; the ONNX Runtime inside it was not checked"
            return replace(found, obstacle=obstacle, holds_runtime=True)
        return found
    except (OSError, ValueError, OverflowError, struct.error):
        return Executable(path)  # unreadable, or no ELF file: executing it will tell


def is_text(path: str) -> bool:
    """Whether a file that the kernel refuses is a shell script without a #! line."""
    head = _head(path)
    return b"\0" not in head and not head.startswith(b"\x7fELF")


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


def _architecture(program: str) -> str:
    # Imported late: it takes longer than a short program does, and only a foreign one needs it.
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        with open(program, "rb") as file:
            elf = ELFFile(file)
            return f"{elf.elfclass}-bit {elf.get_machine_arch()}"
    except ELFError as error:
        raise ValueError(error) from None


def _target(head: bytes) -> bytes:
    """An ELF header's magic number, word size, byte order and machine."""
    return head[:6] + head[18:20]


def _loaders(program: str) -> list[bytes]:
    """For a program of this machine's architecture."""
    with open(program, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        first, stride, count = struct.unpack_from("<Q14xHH", contents, 32)
        segments = [struct.unpack_from("<I4xQ16xQ", contents, first + stride * i) for i in range(count)]
        return [contents[start : start + size] for kind, start, size in segments if kind == _PT_INTERP]


def _inspect(path: str, program: str) -> Executable:
    if _target(_head(program)) != _target(_head(sys.executable)):
        theirs, ours = _architecture(program), _architecture(sys.executable)
        return Executable(path, f"{program} is built for another architecture: {theirs}, not {ours}", True)
    loaders = _loaders(program)
    if not loaders:
        return Executable(path, f"{program} is statically linked, so the tracer cannot be preloaded")
    if b"ld-musl" in loaders[0]:
        return Executable(path, f"{program} uses musl, and the tracer needs glibc", True)
    privilege = _privilege(program)
    if privilege is not None:
        return Executable(path, f"{program} {privilege}, so the loader refuses to preload the tracer")
    return Executable(path)


def _holds_runtime(program: str) -> bool:
    with open(program, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return any(contents.find(text) >= 0 for text in _RUNTIME_TEXTS)


def _privilege(program: str) -> str | None:
    status = os.stat(program)
    if status.st_mode & stat.S_ISUID and status.st_uid != os.getuid():
        return "is setuid"
    if status.st_mode & stat.S_ISGID and status.st_gid != os.getgid():
        return "is setgid"
    if os.getuid() != 0 and "security.capability" in os.listxattr(program):
        return "has file capabilities"
    return None
