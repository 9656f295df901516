"""Ledgers that other processes write: one file for each process image."""

from __future__ import annotations

import mmap
import os
import re
import shlex
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortprobe.errors import UsageError
from ortprobe.ledger import layout
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.sites import DamagedError
from ortprobe.ledger.tables import TABLES
from ortprobe.system.temporary import remedy

# Records are handed on in parts of about this many bytes, so that reading needs little memory.
_PART = 16 << 20
# The unit of a shard's offset.
_PAGE = 4096
_BLOCK_WORDS = layout.BLOCK_RECORD.itemsize // 8
_MAGIC = layout.LEDGER_MAGIC.to_bytes(8, "little")


def ledger_files(directory: Path) -> list[Path]:
    """Oldest first."""
    return sorted(Path(directory).glob("*.ledger"))


def why_not_made(path: Path) -> UsageError | None:
    """For the empty file that the tracer leaves in place of a ledger, with an errno in its name."""
    failure = re.search(r"\.errno(\d+)\.ledger$", path.name)
    if not failure:
        return None
    return UsageError(
        f"its ledger could not be made in the temporary folder ({os.strerror(int(failure[1]))})",
        remedy(int(failure[1]))
        or "raise `ulimit -n` and `ulimit -v` if they are low, or set TMPDIR to another folder",
    )


class LedgerFile(Ledger):
    """A ledger that may still be growing, or whose process was killed at any instruction."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        if failure := why_not_made(self.path):
            raise UsageError(f"a process went unrecorded: {failure.problem}; {failure.remedy}")
        with self.reading(), open(self.path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size < layout.LEDGER_HEADER.itemsize or file.read(len(_MAGIC)) != _MAGIC:
                raise DamagedError("it has no header")
            super().__init__(mmap.mmap(file.fileno(), min(size, layout.LOG_END), access=mmap.ACCESS_READ))

        self.pid = int(self.header["pid"])

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns whatever damage leads to into one clear error."""
        try:
            yield
        except (OSError, ValueError, TypeError, IndexError, OverflowError, struct.error) as error:
            raise UsageError(
                f"the ledger {self.path} cannot be read: {error}",
                "make sure that the temporary folder has room and that nothing "
                "else writes to it, then run again",
            ) from None

    @property
    def command(self) -> str:
        return shlex.join(os.fsdecode(word) for word in bytes(self.header["command"]).split(b"\0"))

    def call_in_progress(self) -> str | None:
        with self.reading():
            return super().call_in_progress()

    def _slots(self, fd: int, table: str, index: int) -> bytes:
        regions = self.header[table]["region"]
        while region := int(regions[index]):
            page, capacity = divmod(region, 1 << 32)
            start, size = page * _PAGE, capacity * TABLES[table].itemsize
            if start < self.header["tables_offset"] or start + size > os.fstat(fd).st_size:
                raise DamagedError("a table is cut short")
            slots = os.pread(fd, size, start)
            # A live process may have moved the shard meanwhile.
            if regions[index] == region:
                return slots
        return b""

    def records(self, table: str) -> Iterator[NDArray[Any]]:
        filled = self.header[table]["region"] != 0
        # As plain words, which numpy copies many times faster than records.
        young = self.header["young"].view(np.uint64).reshape(layout.SHARDS, layout.YOUNG_BLOCKS, -1)
        if table == "blocks":
            filled |= young[:, :, 0].any(axis=1)
        part = bytearray()
        with open(self.path, "rb") as file:
            for index in np.flatnonzero(filled).tolist():
                if table == "blocks":
                    part += young[index, :, :_BLOCK_WORDS].tobytes()
                part += self._slots(file.fileno(), table, index)
                if len(part) > _PART:
                    yield _taken(part, table)
                    part = bytearray()
        yield _taken(part, table)


def _taken(part: bytearray, table: str) -> NDArray[Any]:
    slots = np.frombuffer(part, TABLES[table])
    taken = np.flatnonzero(slots["key"])
    # A record that was being moved is there twice.
    return slots.take(taken[np.unique(slots["key"][taken], return_index=True)[1]])
