"""Checks a shared library without loading it, and says what is wrong: `dlopen` dies on a truncated file."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ortprobe.errors import UsageError
from ortprobe.system import elf

_GET_LINUX_BUILD = "use a build for Linux on this processor"
_UNPACK = "unpack it, and pass the library inside"
_OTHER_FORMATS = (
    (b"version https://git-lfs", "a Git LFS pointer", "fetch the real file: git lfs pull"),
    (b"MZ", "a Windows binary", _GET_LINUX_BUILD),
    (b"\xcf\xfa\xed\xfe", "a macOS binary", _GET_LINUX_BUILD),
    (b"\xca\xfe\xba\xbe", "a macOS binary", _GET_LINUX_BUILD),
    (b"!<arch>", "a static library", "build or download the shared library (.so)"),
    (b"PK\x03\x04", "a zip archive or a wheel", _UNPACK),
    (b"\x1f\x8b", "a gzip archive", _UNPACK),
)


def check_shared_library(path: str | os.PathLike[str], what: str = "library") -> None:
    """Raise a `UsageError` unless `path` is a whole shared library for this machine.

    `what` is the file's role in the message, such as "custom-op library".
    """
    with _library(Path(path), what):
        pass


def exports(path: str | os.PathLike[str], symbol: str) -> bool:
    """Whether the library itself defines `symbol` for `dlsym`. Raises as `check_shared_library` does."""
    with _library(Path(path)) as library:
        return library.exports(symbol)


def run_path(path: Path) -> list[Path]:
    """The folders in which the library asks the loader to look for its dependencies."""
    with _library(path) as library:
        folders = library.run_path().replace("${ORIGIN}", "$ORIGIN").split(":")
    return [Path(folder.replace("$ORIGIN", str(path.resolve().parent))) for folder in folders if folder]


def count_versions(path: Path) -> int:
    """How many symbol versions the library defines."""
    with _library(path) as library:
        return library.dynamic.get(elf.DT_VERDEFNUM, 0)


@contextmanager
def _library(path: Path, what: str = "library") -> Iterator[elf.Elf]:
    """Gives the checked library, and turns any damage that reading it meets into a `UsageError`."""
    subject = f"the {what} {path}"
    _check_format(_first_bytes(path, subject), subject)
    try:
        library = elf.Elf(path)
        if library.is_foreign:
            problem = f"{subject} is built for {library.machine}, and this machine is {os.uname().machine}"
            raise UsageError(problem, _GET_LINUX_BUILD)
        mapped = [segment for segment in library.segments if segment.type in (elf.PT_LOAD, elf.PT_DYNAMIC)]
        if library.type != elf.ET_DYN or not any(segment.type == elf.PT_DYNAMIC for segment in mapped):
            raise UsageError(f"{subject} is an ELF file, but not a shared library", "link it with -shared")
        if (end := max(segment.offset + segment.size for segment in mapped)) > library.size:
            raise elf.TruncatedError(library.size, end)
        yield library
    except elf.TruncatedError as error:
        raise UsageError(f"{subject} is truncated: {error}", "download or copy it again") from None
    except elf.UNREADABLE:
        raise UsageError(f"{subject} has a damaged symbol table", "download or build it again") from None


def _first_bytes(path: Path, subject: str) -> bytes:
    try:
        mode = path.stat().st_mode
        if stat.S_ISREG(mode):
            with path.open("rb") as file:
                return file.read(64)
    except FileNotFoundError:
        state = "is a broken link" if path.is_symlink() else "does not exist"
        raise UsageError(f"{subject} {state}", "check the path") from None
    except OSError as error:
        problem = f"cannot read {subject}: {error.strerror}"
        raise UsageError(problem, "check the path and its permissions") from None
    kind = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
    raise UsageError(f"{subject} is {kind}", "pass the .so file itself")


def _check_format(start: bytes, subject: str) -> None:
    if not start:
        raise UsageError(f"{subject} is empty", "download or copy it again")
    for magic, kind, remedy in _OTHER_FORMATS:
        if start.startswith(magic):
            raise UsageError(f"{subject} is {kind}, not a Linux shared library", remedy)
    if not start.startswith(elf.MAGIC):
        raise UsageError(f"{subject} is not a shared library (no ELF header)", "pass a .so file")
