"""Examines a shared library without loading it: `dlopen` dies of SIGBUS on a truncated file."""

from __future__ import annotations

import os
import platform
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ortprobe.errors import UsageError

_MACHINES = {3: "x86", 21: "ppc64le", 22: "s390x", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_ET_DYN = 3
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH = 4, 5, 6, 0x6FFFFEF5
_DT_RPATH, _DT_RUNPATH, _DT_VERDEFNUM = 15, 29, 0x6FFFFFFD
_SYMBOL_SIZE = 24
_LONGEST_RUN_PATH = 1 << 16

_GET_LINUX_BUILD = "use a build for Linux on this processor"
_UNPACK = "unpack it, and pass the library inside"
_IMPOSTORS = (
    (b"version https://git-lfs", "a Git LFS pointer", "fetch the real file: git lfs pull"),
    (b"MZ", "a Windows binary", _GET_LINUX_BUILD),
    (b"\xcf\xfa\xed\xfe", "a macOS binary", _GET_LINUX_BUILD),
    (b"\xca\xfe\xba\xbe", "a macOS binary", _GET_LINUX_BUILD),
    (b"!<arch>", "a static library", "build or download the shared library (.so)"),
    (b"PK\x03\x04", "a zip archive or a wheel", _UNPACK),
    (b"\x1f\x8b", "a gzip archive", _UNPACK),
)


class _Segment(NamedTuple):
    kind: int
    offset: int
    address: int
    size: int


def check_shared_library(path: str | os.PathLike[str], what: str = "library") -> None:
    """Raise a `UsageError` unless `path` is a whole shared library for this machine.

    `what` is the file's role in the message, such as "custom-op library".
    """
    with _open(Path(path), what) as file:
        _segments(file, f"the {what} {path}")


def exports(path: str | os.PathLike[str], symbol: str) -> bool:
    """Whether the library itself defines `symbol` for `dlsym`. Raises as `check_shared_library` does."""
    with _image(Path(path)) as image:
        return image.defines(symbol.encode())


def run_path(path: Path) -> list[Path]:
    """The folders in which the library asks the loader to look for its dependencies."""
    with _image(path) as image:
        text = image.run_path()
    origin = str(path.resolve().parent)
    return [
        Path(folder.replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", origin))
        for folder in filter(None, text.split(":"))
    ]


def count_versions(path: Path) -> int:
    """How many symbol versions the library defines."""
    with _image(path) as image:
        return image.count_versions()


@contextmanager
def _image(path: Path) -> Iterator[_Image]:
    with _open(path, "library") as file:
        segments = _segments(file, f"the library {path}")
        try:
            yield _Image(file, segments)
        except (struct.error, LookupError, ZeroDivisionError):
            problem = f"the library {path} has a damaged symbol table"
            raise UsageError(problem, "download or build it again") from None


def _open(path: Path, what: str) -> BinaryIO:
    try:
        mode = path.stat().st_mode
        if stat.S_ISREG(mode):
            return path.open("rb")
    except FileNotFoundError:
        state = "is a broken link" if path.is_symlink() else "does not exist"
        raise UsageError(f"the {what} {path} {state}", "check the path") from None
    except OSError as error:
        problem = f"cannot read the {what} {path}: {error.strerror}"
        raise UsageError(problem, "check the path and its permissions") from None
    kind = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
    raise UsageError(f"the {what} {path} is {kind}", "pass the .so file itself")


def _segments(file: BinaryIO, subject: str) -> list[_Segment]:
    size = os.fstat(file.fileno()).st_size
    header = file.read(64)

    def require(length: int) -> None:
        if size < length:
            problem = f"{subject} is truncated: it has {size:,} bytes and needs at least {length:,}"
            raise UsageError(problem, "download or copy it again")

    if not header:
        raise UsageError(f"{subject} is empty", "download or copy it again")
    if not header.startswith(b"\x7fELF"):
        for magic, kind, remedy in _IMPOSTORS:
            if header.startswith(magic):
                raise UsageError(f"{subject} is {kind}, not a Linux shared library", remedy)
        raise UsageError(f"{subject} is not a shared library (no ELF header)", "pass a .so file")
    require(64)
    _check_architecture(header, subject)

    kind, table, entry_size, count = struct.unpack_from("=16xH14xQ14xHH", header)
    require(table + entry_size * count)
    file.seek(table)
    entries = file.read(entry_size * count) if entry_size == 56 else b""
    segments = [_Segment(*fields) for fields in struct.iter_unpack("=I4xQQ8xQ16x", entries)]
    if kind != _ET_DYN or not any(segment.kind == _PT_DYNAMIC for segment in segments):
        raise UsageError(f"{subject} is an ELF file, but not a shared library", "link it with -shared")
    require(max(each.offset + each.size for each in segments if each.kind in (_PT_LOAD, _PT_DYNAMIC)))
    return segments


def _check_architecture(header: bytes, subject: str) -> None:
    number = int.from_bytes(header[18:20], "big" if header[5] == 2 else "little")
    theirs, ours = _MACHINES.get(number, f"ELF machine {number}"), platform.machine()
    is_64_bit = header[4] == 2
    if not is_64_bit or (theirs != ours and ours in _MACHINES.values()):
        target = theirs if is_64_bit else f"32-bit {theirs}"
        raise UsageError(f"{subject} is built for {target}, and this machine is {ours}", _GET_LINUX_BUILD)


class _Image:
    """Looks a symbol up as the loader does, so that it needs no section headers and reads little."""

    def __init__(self, file: BinaryIO, segments: list[_Segment]) -> None:
        self._file = file
        self._loads = [segment for segment in segments if segment.kind == _PT_LOAD]
        dynamic = next(segment for segment in segments if segment.kind == _PT_DYNAMIC)
        file.seek(dynamic.offset)
        self._tags: dict[int, int] = dict(struct.iter_unpack("=qQ", file.read(dynamic.size)))

    def defines(self, name: bytes) -> bool:
        for index in self._candidates(name):
            name_offset, section = self._unpack("=I2xH", self._tags[_DT_SYMTAB] + index * _SYMBOL_SIZE)
            if section and self._read(self._tags[_DT_STRTAB] + name_offset, len(name) + 1) == name + b"\0":
                return True
        return False

    def run_path(self) -> str:
        offset = self._tags.get(_DT_RUNPATH, self._tags.get(_DT_RPATH))
        text = b"" if offset is None else self._read(self._tags[_DT_STRTAB] + offset, _LONGEST_RUN_PATH)
        return os.fsdecode(text.partition(b"\0")[0])

    def count_versions(self) -> int:
        return self._tags.get(_DT_VERDEFNUM, 0)

    def _candidates(self, name: bytes) -> Iterator[int]:
        if _DT_GNU_HASH not in self._tags:
            yield from range(self._unpack("=4xI", self._tags[_DT_HASH])[0])
            return
        table = self._tags[_DT_GNU_HASH]
        bucket_count, first_symbol, bloom_words = self._unpack("=III", table)
        buckets = table + 16 + 8 * bloom_words
        digest = 5381
        for byte in name:
            digest = (digest * 33 + byte) & 0xFFFFFFFF
        (index,) = self._unpack("=I", buckets + 4 * (digest % bucket_count))
        while index:
            yield index
            (link,) = self._unpack("=I", buckets + 4 * (bucket_count + index - first_symbol))
            index = 0 if link & 1 else index + 1

    def _unpack(self, layout: str, address: int) -> tuple[int, ...]:
        return struct.unpack(layout, self._read(address, struct.calcsize(layout)))

    def _read(self, address: int, size: int) -> bytes:
        for segment in self._loads:
            if 0 <= address - segment.address < segment.size:
                self._file.seek(segment.offset + address - segment.address)
                return self._file.read(size)
        raise LookupError(address)
