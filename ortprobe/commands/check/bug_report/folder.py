"""The user's folder. Files are only added to it, and never replaced."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ortprobe.errors import UsageError

MODEL, WEIGHTS, PROGRAM, ISSUE = "model.onnx", "weights.bin", "reproduce.c", "issue.md"


def check_folder(folder: Path) -> None:
    """Raise `UsageError` now if `deliver` would later. Changes nothing."""
    for name in (MODEL, WEIGHTS, PROGRAM, ISSUE):
        if os.path.lexists(folder / name):
            raise UsageError(
                f"--bug-report would overwrite {folder / name}", "name another folder, or remove that file"
            )
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path) or path == path.parent)
    try:
        os.rmdir(tempfile.mkdtemp(prefix=".ortprobe-", dir=nearest))
    except OSError as error:
        raise _unwritable(folder, error) from None


def deliver(files: Path, folder: Path) -> None:
    """Copies all that is in `files`, or nothing."""
    check_folder(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as undo:
            for file in files.iterdir():
                with file.open("rb") as source, (folder / file.name).open("xb") as copy:
                    undo.callback((folder / file.name).unlink)
                    shutil.copyfileobj(source, copy)
            undo.pop_all()
    except OSError as error:
        raise _unwritable(folder, error) from None


def _unwritable(folder: Path, error: OSError) -> UsageError:
    return UsageError(
        f"cannot write a bug report to {folder}: {error.strerror}", "name a folder that you can write to"
    )
