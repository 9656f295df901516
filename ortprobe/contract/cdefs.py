"""Finds and reads the files of cdefs/."""

from __future__ import annotations

import functools
import re
from pathlib import Path


@functools.cache
def cdefs_directory() -> Path:
    """Inside the package when installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    installed = package / "cdefs"
    return installed if (installed / "ort_api.h").is_file() else package.parent / "cdefs"


def read_rows(name: str) -> list[dict[str, str]]:
    """A tab-separated file's rows by column name, without their empty ("-" or absent) cells."""
    lines = (cdefs_directory() / name).read_text(encoding="utf-8").splitlines()
    columns, *rows = (line.split("\t") for line in lines if line and not line.startswith("#"))
    return [{key: cell for key, cell in zip(columns, row, strict=False) if cell != "-"} for row in rows]


def declarations() -> str:
    """The whole C API as text for `ffi.cdef`."""
    header = (cdefs_directory() / "ort_api.h").read_text(encoding="utf-8")
    return re.sub(r"^#ifdef __cplusplus\n.*\n#endif$|^#.*$", "", header, flags=re.MULTILINE)
