"""Readings of one process's memory over time, taken as often as costs next to nothing."""

from __future__ import annotations

import time
from contextlib import suppress

from ortprobe.judge.reading import Reading, Readings
from ortprobe.ledger import Ledger
from ortprobe.measure.accounts import Accounts
from ortprobe.measure.timeline import Timeline
from ortprobe.report.memory import Usage
from ortprobe.system.process import ProcessMemory

# After each reading, wait this many times as long as it took: 1% of one core.
_WAIT = 100
# A reading is also due when RSS is this many times the highest one read, which bounds the error of the peak.
_NEW_PEAK = 1.05


class MemoryLog:
    def __init__(self, ledger: Ledger, memory: ProcessMemory) -> None:
        self._memory = memory
        self._accounts = Accounts(ledger, memory)
        self._timeline: Timeline[Usage] = Timeline()
        self._due = 0.0
        self._device_peak = 0
        self._start: Reading | None = None
        self._peak: Reading | None = None
        self._latest: Reading | None = None

    def read_if_due(self, at: float) -> None:
        with suppress(OSError, ValueError):
            if time.monotonic() >= self._due or (
                self._peak and self._memory.resident()[0] > _NEW_PEAK * self._peak.usage.rss
            ):
                self.read(at)

    def read(self, at: float, *, is_start: bool = False) -> None:
        """Does nothing if the memory has gone. Growth counts from the first reading, or from `is_start`."""
        began = time.process_time()
        with suppress(OSError, ValueError):
            reading = self._latest = self._accounts.read(at)
            self._timeline.add(reading.usage)
            self._device_peak = max(self._device_peak, reading.device)
            if is_start or not self._start:
                self._start = reading
            if not self._peak or reading.usage.rss >= self._peak.usage.rss:
                self._peak = reading
        self._due = time.monotonic() + _WAIT * (time.process_time() - began)

    @property
    def has_session(self) -> bool:
        return bool(self._latest and any(session.count for session in self._latest.sessions.values()))

    def readings(self) -> Readings | None:
        if not (self._start and self._peak and self._latest):
            return None
        start = self._accounts.when_ready() or self._start
        peak = max(start, self._peak, key=lambda reading: reading.usage.rss)
        return Readings(
            start, peak, self._latest, self._timeline.points(), self._device_peak, self._accounts.notes
        )
