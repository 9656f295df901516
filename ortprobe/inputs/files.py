"""Checks the files that the user names, without a runtime and without importing numpy."""

from __future__ import annotations

import zipfile
from pathlib import Path

from ortprobe.errors import UsageError

SAVE_INPUTS = (
    'write it with numpy.savez("inputs.npz", NAME=array, ...), with strings as dtype str, not object'
)

_LFS_POINTER = b"version https://git-lfs"


def check_file(path: Path, role: str) -> None:
    """Refuses all but a readable file with contents. `role` names it in errors, as in "model"."""
    try:
        if path.is_dir():
            raise UsageError(f"{role} {path} is a folder", "name the file itself")
        if path.exists() and not path.is_file():
            raise UsageError(f"{role} {path} is not a regular file", "save it to a file first")
        with path.open("rb") as stream:
            start = stream.read(256)
    except FileNotFoundError:
        raise UsageError(f"{role} {path} does not exist", "check the path") from None
    except OSError as error:
        raise UsageError(
            f"cannot read {role} {path}: {error.strerror}", "check its path and permissions"
        ) from None
    check_start(start, f"{role} {path}")


def check_start(start: bytes, what: str) -> None:
    """Refuses contents that are empty, or only a stand-in for the real file."""
    if not start:
        raise UsageError(f"{what} is empty", "download or write it again")
    if start.startswith(_LFS_POINTER):
        raise UsageError(f"{what} is a Git LFS pointer, not the file itself", "fetch it with: git lfs pull")


def check_inputs_file(path: Path) -> None:
    check_file(path, "inputs file")
    if not zipfile.is_zipfile(path):
        raise UsageError(f"inputs file {path} is not an .npz archive", SAVE_INPUTS)
