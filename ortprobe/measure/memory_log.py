"""Readings of one process's memory over time, taken as often as costs next to nothing."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Generic, TypeVar

from ortprobe.ledger.reader import Ledger
from ortprobe.measure.accounts import Accounts
from ortprobe.measure.reading import Reading, Readings
from ortprobe.report.data import Point
from ortprobe.report.memory import Usage
from ortprobe.system.process import ProcessMemory

# After each reading, wait this many times as long as it took: 1% of one core.
_WAIT = 100
# A reading is also due when RSS is this many times the highest one read, which bounds the error of the peak.
_NEW_PEAK = 1.05


Sample = TypeVar("Sample", Point, Usage)

_MOST_POINTS = 400  # more than a plot can show


class Timeline(Generic[Sample]):
    """Evenly spaced points over the whole run: when it is full, every other one goes."""

    def __init__(self) -> None:
        self._kept: list[Sample] = []
        self._latest: Sample | None = None
        self._spacing = 0.0

    def add(self, point: Sample) -> None:
        if self._kept and point.at - self._kept[-1].at < self._spacing:
            self._latest = point
            return
        self._latest = None
        self._kept.append(point)
        if len(self._kept) == _MOST_POINTS:
            self._latest = point
            self._kept = self._kept[::2]
            self._spacing = (point.at - self._kept[0].at) / len(self._kept)

    def points(self) -> list[Sample]:
        return self._kept + ([self._latest] if self._latest else [])


class MemoryLog:
    def __init__(self, ledger: Ledger, memory: ProcessMemory) -> None:
        self._memory = memory
        self._accounts = Accounts(ledger, memory)
        self._timeline: Timeline[Usage] = Timeline()
        self._due = 0.0
        self._has_ended = False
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
        if self._has_ended:
            return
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

    def read_end(self, at: float) -> None:
        """Takes the last reading, before a shutdown frees what the program has kept."""
        self.read(at)
        self._has_ended = True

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
