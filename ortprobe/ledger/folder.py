"""The folder in which other processes make their ledgers.

A ledger's name is a time, a dash and a process id.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ortprobe import contract
from ortprobe.contract.pairs import Pair
from ortprobe.errors import UsageError
from ortprobe.ledger.vendor_pairs import encode
from ortprobe.system import linux
from ortprobe.system.temporary import needing_room, remedy
from ortprobe.system.tracer_library import library_path

_LEDGER = re.compile(r".*/\d+-\d+\.ledger")
# The `status` in a ledger's header, and its bit STATUS_USED. layout.py has them too, but imports numpy.
_STATUS, _USED = struct.Struct("<12xI"), 0x200


@needing_room()
def write_pairs(directory: Path, pairs: Iterable[Pair]) -> None:
    """Tells the tracers that use this folder which functions to pair, beside the vendors'."""
    (directory / "pairs").write_bytes(encode([*pairs, *contract.vendor_pairs()]))
    (directory / "pairs").chmod(0o644)


def given_environment() -> dict[str, str]:
    """Ours, less what this process has set for its own use. Python sets LC_CTYPE in the C locale."""
    environment = dict(os.environ)
    with suppress(OSError):
        given = linux.initial_environment(os.getpid())
        for name in ("LC_CTYPE", "OPENBLAS_NUM_THREADS"):
            environment.pop(name, None)
            if name in given:
                environment[name] = given[name]
    return environment


@needing_room()
def preload_environment(directory: Path, pairs: Iterable[Pair], environ: Mapping[str, str]) -> dict[str, str]:
    """The environment in which a program and its descendants write their ledgers to `directory`."""
    (directory / "spare").touch()  # see move_to_file() in native/ledger/storage.c
    write_pairs(directory, pairs)
    tracer = library_path()
    # LD_PRELOAD has no way to quote.
    if set(str(tracer)) & set(" :"):
        (directory / tracer.name).symlink_to(tracer)
        tracer = directory / tracer.name
    if set(str(tracer)) & set(" :"):
        raise UsageError(f"{tracer} cannot be preloaded", "set TMPDIR to a folder without a space or colon")
    return {
        **environ,
        "ORTPROBE_WATCH": str(directory),
        "LD_PRELOAD": ":".join(filter(None, [environ.get("LD_PRELOAD"), str(tracer)])),
        # The sanitizer wants to be loaded first in case malloc is replaced, which the tracer does not do.
        "ASAN_OPTIONS": ":".join(filter(None, ["verify_asan_link_order=0", environ.get("ASAN_OPTIONS")])),
    }


def ledger_files(directory: Path) -> list[Path]:
    """The ledgers in a folder, oldest first."""
    return sorted(Path(directory).glob("*.ledger"))


def is_unused(path: Path) -> bool:
    """Whether a ledger is sure to give no result so far, as its process has only loaded ONNX Runtime."""
    try:
        with open(path, "rb", buffering=0) as file:
            return not _STATUS.unpack(file.read(_STATUS.size))[0] & _USED
    except (OSError, struct.error):
        return False


def pid_of(path: Path) -> int:
    """The id of the process that a ledger is named for, or 0."""
    pid = path.name.partition(".")[0].rpartition("-")[2]
    return int(pid) if pid.isdecimal() else 0


def ledger_of(pid: int) -> Path | None:
    """The ledger that a process writes. A keeper shares its process's memory, and so has the same."""
    found = next(filter(_LEDGER.fullmatch, linux.mapped_files(pid)), None)
    return linux.as_seen_by(pid, found) if found else None


def why_not_made(path: Path) -> UsageError | None:
    """The error, if this is the empty file that the tracer leaves when it cannot make a ledger."""
    failure = re.search(r"\.errno(\d+)\.ledger$", path.name)
    if not failure:
        return None
    return UsageError(
        f"its ledger could not be made in the temporary folder ({os.strerror(int(failure[1]))})",
        remedy(int(failure[1]))
        or "raise `ulimit -n` and `ulimit -v` if they are low, or set TMPDIR to another folder",
    )
