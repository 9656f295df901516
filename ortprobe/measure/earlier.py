"""Reads what a process had before its ledger began, by an attach or a fork, out of the process's state."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ortprobe.judge.evidence import Ids, Mask
from ortprobe.ledger import layout
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.sites import ORIGIN_MASK
from ortprobe.ledger.tables import Live
from ortprobe.measure.reading import Earlier, SessionBytes
from ortprobe.report import causes
from ortprobe.report.state import Session, State
from ortprobe.state import read_state
from ortprobe.system import linux
from ortprobe.system.process import ProcessMemory

# A state is read again after this many times as long as a reading takes; a report waits less long.
_WAIT, _WAIT_FOR_A_REPORT = 100, 10
# So many first readings, and readings for reports, need no wait. After those, short-lived workers go unread.
_WITHOUT_WAIT = 32
# Python's wrapper points to its session within this many words. A copy of the options may come first.
_WRAPPER_WORDS = 512
# A session that has no record in the ledger gets its address as a key, above the bits of a record's key.
_KEY_BITS = 32


class _Recorded:
    """The ranges that the ledger has. They are copied at the first question, so as late as can be."""

    def __init__(self, parts: Iterator[Live]) -> None:
        self._parts = parts

    @cached_property
    def _bounds(self) -> tuple[Ids, Ids]:
        rows = [np.stack([(~live.inverted).astype(np.int64), live.sizes]) for live in self._parts]
        starts, sizes = np.concatenate([np.zeros((2, 1), np.int64), *rows], axis=1)
        order = np.argsort(starts)
        return starts[order], np.maximum.accumulate((starts + sizes)[order])

    def overlaps(self, starts: Ids, sizes: Ids | int = 1) -> Mask:
        own_starts, furthest_ends = self._bounds
        return np.asarray(furthest_ends[own_starts.searchsorted(starts + sizes) - 1] > starts)


def _heap_of(session: Session) -> int:
    return session.heap + session.pool_bytes + session.pattern_bytes


def _tables(session: Session, later_regions: _Recorded) -> int:
    """The heap in which its arenas keep the books of their earlier regions."""
    rows = [
        (*region, table)
        for each in session.arenas
        for region, table in zip(each.regions, each.tables, strict=True)
    ]
    starts, sizes, tables = np.array(rows, np.int64).reshape(-1, 3).T
    return int(tables[~later_regions.overlaps(starts, sizes)].sum())


class EarlierReader:
    # Of all processes together: how many readings were needed, and the CPU time that the latest one took.
    _needed, _latest_cost = 0, 0.0

    def __init__(self, ledger: Ledger, memory: ProcessMemory) -> None:
        self._ledger, self._memory = ledger, memory
        self._read_at, self._cost = time.monotonic(), 0.0
        self._state: State | None = None
        self._statics = 0
        # Both by address. `_first` has each session as it was first read.
        self._sessions: dict[int, Session] = {}
        self._first: dict[int, Session] = {}
        self._addresses: dict[int, int] = {}

    def read(self, records: Mapping[int, Any]) -> Earlier:
        """Empty while the state has not been read. `records` are the ledger's, on sessions."""
        if not self._state:
            return Earlier()
        keys = {self._address_of(key, record): key for key, record in records.items()}
        regions = _Recorded(self._ledger.tables.ranges(layout.SITE_ARENA))
        sessions = {keys.get(at, at + 1 << _KEY_BITS): each for at, each in self._sessions.items()}
        amounts = {key: self._amounts(session, regions) for key, session in sessions.items()}
        heap = self._statics + sum(
            _heap_of(each) + _tables(each, regions) + each.earlier_bytes - amounts[key].buffers
            for key, each in sessions.items()
        )
        return Earlier(sessions, amounts, heap, causes.notes(self._state), self._state.language)

    def refresh_if_due(self, *, for_report: bool) -> None:
        """Raises OSError if the memory has gone."""
        is_needed = for_report or not self._state
        wait = (_WAIT_FOR_A_REPORT if is_needed else _WAIT) * (self._cost or self._latest_cost)
        if time.monotonic() < self._read_at + wait and not (is_needed and self._needed < _WITHOUT_WAIT):
            return
        began = time.process_time()
        try:
            self._refresh()
        finally:
            linux.return_free_memory()
            self._cost = EarlierReader._latest_cost = time.process_time() - began
            EarlierReader._needed += is_needed
            self._read_at = time.monotonic()

    def _refresh(self) -> None:
        blocks = self._ledger.tables.blocks
        buffers = _Recorded(live for table in ("buffers", "blocks") for live in blocks(table))
        state = read_state(self._memory, is_recorded=buffers.overlaps)
        is_later = buffers.overlaps(np.array([each.address or 1 for each in state.sessions], np.int64))
        # Beside an arena that failed its check, the heap is not divided.
        has_heap = "arena" not in state.gaps
        if has_heap and not self._statics:
            outside_arenas = (max(each.tensor_bytes - each.in_arenas("used"), 0) for each in state.sessions)
            tables = (sum(arena.tables) for each in state.sessions for arena in each.arenas)
            by_sessions = sum(map(_heap_of, state.sessions)) + sum(outside_arenas) + sum(tables)
            self._statics = max(state.parts["ort-heap"] - by_sessions, 0)
        # One that turns up later came and went during the reading, or was being made as the ledger began.
        can_be_new = not self._state or "session" in self._state.gaps
        earlier = [
            each
            for each, later in zip(state.sessions, is_later, strict=True)
            if not later and (can_be_new or each.address in self._sessions or not each.alive)
        ]
        # The readings have a note of their own on these.
        self._state = replace(
            state, gaps=[gap for gap in state.gaps if gap not in ("malloc", "managed-heap")]
        )
        self._sessions = {}
        for session in earlier:
            # What it has added to its heap since is in the ledger.
            first = self._first.setdefault(session.address, session) if has_heap else session
            self._sessions[session.address] = replace(
                session,
                heap=min(session.heap, first.heap),
                pattern_bytes=min(session.pattern_bytes, first.pattern_bytes),
            )

    def _address_of(self, key: int, record: Any) -> int | None:
        """The earlier session whose runs a record counts. The tracer knows it by its handle."""
        if not key & ORIGIN_MASK and key not in self._addresses and not record["several_models"]:
            handle, wrapper = int(record["identity"]), np.zeros(_WRAPPER_WORDS, np.int64)
            self._memory.read_into(wrapper.data, handle)
            candidates = [handle, *wrapper.tolist()]
            if address := next((at for at in candidates if at and at in self._sessions), None):
                self._addresses[key] = address
        return self._addresses.get(key)

    def _amounts(self, session: Session, later_regions: _Recorded) -> SessionBytes:
        """Its `arena_free` is all that its arenas took earlier. Those pages may be first used only now."""
        arenas = [arena for arena in session.arenas if not arena.on_device]
        taken = np.array([each for arena in arenas for each in (*arena.regions, *arena.reserved)], np.int64)
        starts, sizes = taken.reshape(-1, 2).T
        earlier = taken[~later_regions.overlaps(starts, sizes)].tolist()
        return SessionBytes(
            alive=int(session.alive),
            weights=session.weights,
            mapped_weights=session.mapped_weights,
            arena_weights=session.in_arenas("weights"),
            pools=session.pool_bytes,
            threads=session.threads,
            buffers=min(session.earlier_bytes, session.in_arenas("used")),
            arena_free=sum(self._memory.resident_bytes(start, start + size) for start, size in earlier),
            shrinkable=session.in_arenas("shrinkable"),
        )
