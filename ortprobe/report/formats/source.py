"""The line of source code that a frame points at."""

from __future__ import annotations

import os
import stat

from ortprobe.report.data import Frame
from ortprobe.text import printable

# A saved report can name any file, and pages get shared: quote source code only.
_SUFFIXES = frozenset(
    {".py", ".pyx", ".rs", ".go", ".zig", ".cu", ".cuh", ".inc", ".inl", ".ipp", ".tcc"}
    | {".c", ".cc", ".cpp", ".cxx", ".c++", ".h", ".hh", ".hpp", ".hxx"}
)
_LARGEST_FILE = 16 << 20
_LONGEST_LINE = 160


class Sources:
    """Reads each file once. One that changed after the time `as_of` may not match, and is left out."""

    def __init__(self, as_of: float | None = None) -> None:
        self._as_of = as_of
        self._files: dict[str, list[bytes]] = {}

    def line(self, frame: Frame | None) -> str | None:
        if frame is None or not frame.file or not frame.line:
            return None
        if frame.file not in self._files:
            self._files[frame.file] = self._read(frame.file)
        lines = self._files[frame.file]
        if not 0 < frame.line <= len(lines):
            return None
        text = lines[frame.line - 1].decode("utf-8-sig", "surrogateescape").strip().replace("\t", " ")
        return printable(text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 3] + "...") or None

    def _read(self, path: str) -> list[bytes]:
        try:
            status = os.stat(path)
            is_source = os.path.splitext(path)[1].lower() in _SUFFIXES and stat.S_ISREG(status.st_mode)
            changed = self._as_of is not None and status.st_mtime > self._as_of
            if not is_source or changed or status.st_size > _LARGEST_FILE:
                return []
            with open(path, "rb") as stream:
                return stream.read().splitlines()
        except (OSError, ValueError):
            return []
