"""The user's files: writing an output so that no reader sees half of it, and reading TOML."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ortprobe.errors import UsageError

_MOST_LINKS = 40  # the kernel's own limit
_LARGEST_MB = 64
_DEEPEST = 100
_DEEP_KEY = re.compile(rf"""(?<![\w"'-])(?:[\w"'-]+ *\. *){{{_DEEPEST}}}""")


def descriptor_of(path: str | os.PathLike[str]) -> int | None:
    """The descriptor that a name such as /dev/stdout or /dev/fd/63 stands for."""
    name = os.fspath(path)
    descriptors = os.path.realpath("/proc/self/fd")
    for _ in range(_MOST_LINKS):
        folder, last = os.path.split(name)
        if last.isdecimal() and os.path.realpath(folder) == descriptors:
            return int(last)
        if not os.path.islink(name):
            break
        name = os.path.join(folder, os.readlink(name))
    return None


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise `UsageError` now if `write_file` would later. Changes nothing."""
    with _explained(path):
        descriptor = descriptor_of(path)
        if descriptor is not None:
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                raise _error(errno.EACCES)
        elif _is_replaceable(_mode(path)):
            with _scratch(os.path.realpath(path)):
                pass


def write_file(path: str | os.PathLike[str], text: str) -> None:
    """Replace a file atomically, through any symbolic link. Pipes and devices are written in place."""
    data = text.encode("utf-8")
    with _explained(path):
        descriptor = descriptor_of(path)
        mode = _mode(path) if descriptor is None else None
        if descriptor is not None or not _is_replaceable(mode):
            # A reader that stops early, such as `head`, has had all that it wants.
            with (
                contextlib.suppress(BrokenPipeError),
                open(path if descriptor is None else os.dup(descriptor), "wb") as stream,
            ):
                stream.write(data)
            return
        target = os.path.realpath(path)
        with _scratch(target) as scratch:
            with open(scratch, "wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            if mode is not None:
                os.chmod(scratch, stat.S_IMODE(mode))
            os.replace(scratch, target)


def append_file(path: str | os.PathLike[str], text_after: Callable[[int], str]) -> None:
    """Adds to a file that other processes may add to as well. `text_after` gets the file's size so far."""
    with _explained(path), open(path, "ab") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        stream.write(text_after(os.fstat(stream.fileno()).st_size).encode("utf-8"))


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _mode(path: str | os.PathLike[str]) -> int | None:
    """The mode of a file that may be overwritten, or None if there is none yet."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        if os.path.basename(path) in ("", ".", ".."):
            raise _error(errno.EISDIR) from None
        return None
    if stat.S_ISDIR(mode):
        raise _error(errno.EISDIR)
    if not os.access(path, os.W_OK):
        raise _error(errno.EACCES)
    return mode


def _is_replaceable(mode: int | None) -> bool:
    return mode is None or stat.S_ISREG(mode)


@contextlib.contextmanager
def _scratch(target: str) -> Iterator[str]:
    """An empty file beside `target`, with the permissions that the user's umask gives."""
    name = os.path.join(os.path.dirname(target), f".ortprobe-{os.urandom(8).hex()}.tmp")
    os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    try:
        yield name
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name)


@contextlib.contextmanager
def _explained(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause, remedy = {
            errno.ENOENT: ("its folder does not exist", "create the folder, or choose another path"),
            errno.EISDIR: ("it names a folder", "give the name of a file"),
            errno.ENOSPC: ("the disk is full", "free some space, or choose another path"),
        }.get(error.errno or 0, (error.strerror, "choose a path that you can write to"))
        raise UsageError(f"cannot write {os.fspath(path)}: {cause}", remedy) from None


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a TOML file, whichever editor saved it. Any failure is a `UsageError` that names the file."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_MB * 10**6 + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "pass the path of a TOML file") from None
    if len(data) > _LARGEST_MB * 10**6:
        raise UsageError(f"{path} is larger than the limit of {_LARGEST_MB} MB", "pass a smaller TOML file")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (at byte {error.start})", "save it as UTF-8") from None
    if _DEEP_KEY.search(text):
        raise UsageError(f"{path} has a key of more than {_DEEPEST} dotted parts", "shorten that key")
    try:
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}", "correct the file's syntax") from None
