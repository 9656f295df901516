"""Ledgers that other processes write: one file for each process image."""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortprobe.contract.pairs import Pair
from ortprobe.errors import UsageError
from ortprobe.ledger import layout
from ortprobe.ledger.folder import why_not_made
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.sites import DamagedError
from ortprobe.ledger.tables import TABLES
from ortprobe.system import linux

# Records are handed on in parts of about this many bytes, so that reading needs little memory.
_PART = 1 << 20
# The unit of a shard's offset.
_PAGE = 4096
_BLOCK_WORDS = layout.BLOCK_RECORD.itemsize // 8
_MAGIC = layout.LEDGER_MAGIC.to_bytes(8, "little")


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
        self._handed_over = np.zeros(0, np.uint64)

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
    def arguments(self) -> list[str]:
        """The process's command line, as far as the ledger has room for it."""
        return [os.fsdecode(word) for word in bytes(self.header["command"]).split(b"\0")]

    def is_asking(self, request: int) -> bool:
        """Whether a thread of the process waits for this request: see native/ledger/watcher.h."""
        return bool(self.header["requests"][request])

    @property
    def is_waiting(self) -> bool:
        return bool(self.header["requests"].any())

    @property
    def crash_signal(self) -> int | None:
        return int(self.header["crash_signal"]) or None

    @property
    def forked_while_holding_handles(self) -> bool:
        return bool(self.header["forked_at"] and self.totals()[0])

    def answer(self, request: int, text: str | None = None) -> None:
        """Lets the thread that waits for this request go on. `text` is cut to the room that there is."""
        fields: Any = layout.LEDGER_HEADER.fields
        word = fields["requests"][1] + 4 * request
        with suppress(OSError), open(self.path, "r+b", buffering=0) as file:
            if text is not None:
                room, offset = fields["answer"][:2]
                os.pwrite(file.fileno(), os.fsencode(text)[: room.itemsize - 1] + b"\0", offset)
            os.pwrite(file.fileno(), bytes(4), word)
        linux.futex_wake(self.header["requests"].ctypes.data + 4 * request)

    def hand_over(self, counts: NDArray[Any] | int) -> None:
        """Excuses the oldest handles from before the last fork, so many of each type.

        A child has them now.
        """
        live = np.concatenate([records for _, records in self.tables.handle_records()])
        live = np.sort(live[live["epoch"] < self.header["forked_at"]], order="epoch")
        counts = np.broadcast_to(counts, self.header["inherited_releases"].shape)
        self._handed_over = np.concatenate(
            [
                live["key"][:0],
                *(live["key"][live["type"] == each][: counts[each]] for each in set(live["type"])),
            ]
        )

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
                    yield self._marked(_taken(part, table), table)
                    part = bytearray()
        yield self._marked(_taken(part, table), table)

    def _marked(self, records: NDArray[Any], table: str) -> NDArray[Any]:
        if table == "handles" and len(self._handed_over):
            records["flags"][np.isin(records["key"], self._handed_over)] |= layout.HANDLE_EXCUSED
        return records


def _taken(part: bytearray, table: str) -> NDArray[Any]:
    slots = np.frombuffer(part, TABLES[table])
    taken = np.flatnonzero(slots["key"])
    # A record that was being moved is there twice.
    return slots.take(taken[np.unique(slots["key"][taken], return_index=True)[1]])


_ADVICE = "check the spelling, and that it is called from another library than its own, or through dlsym"


class PairSightings:
    """Which functions of the user's pairs have appeared. A misspelt one would otherwise pass as clean."""

    def __init__(self, pairs: Sequence[Pair] = ()) -> None:
        self._pairs = pairs
        self._seen: set[str] | None = None

    def look_in(self, ledger: LedgerFile) -> None:
        if self._pairs:
            with suppress(UsageError), ledger.reading():  # judging reports a damaged ledger
                self._seen = ledger.hooked() | (self._seen or set())

    def notes(self) -> Iterator[str]:
        """A note on each function that no process has used."""
        if self._seen is None:
            return
        for pair in self._pairs:
            if pair.create not in self._seen:
                effect = f"so nothing that it makes was followed as {pair.resource}"
                yield f"--pairs: {pair.create} never appeared, {effect}; {_ADVICE}"
            elif pair.destroy and self._seen.isdisjoint(pair.destroy):
                effect = f"so no {pair.resource} was seen to be destroyed"
                yield f"--pairs: {' or '.join(pair.destroy)} never appeared, {effect}; {_ADVICE}"
