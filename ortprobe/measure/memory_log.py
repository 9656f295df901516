"""Readings of one process's memory over time, taken as often as costs next to nothing."""

from __future__ import annotations

import time
from bisect import insort_left
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Generic, TypeVar

from ortprobe.judge.account import NOTABLE_BYTES
from ortprobe.ledger import layout
from ortprobe.ledger.reader import Ledger
from ortprobe.measure.accounts import Accounts
from ortprobe.measure.reading import Reading, Readings
from ortprobe.measure.residency import Residency
from ortprobe.report.data import Point
from ortprobe.report.memory import LiveTensors, Usage
from ortprobe.report.state import merged_tensors
from ortprobe.state import read_state
from ortprobe.system import linux
from ortprobe.system.process import ProcessMemory

# After each reading, wait this many times as long as it took: 1% of one core.
_WAIT = 100
# A reading is also due when RSS is this many times the highest one read, which bounds the error of the peak.
_NEW_PEAK = 1.05
# A reading for a report is taken up to this many times. A busy process may never stand still.
_ATTEMPTS = 3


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


def _highest(readings: Iterable[Reading | None]) -> Reading:
    """Of equal ones, the last."""
    return max(reversed([each for each in readings if each]), key=lambda reading: reading.usage.rss)


class MemoryLog:
    """`has_past`: the process had used ORT before its ledger began. `with_tensors` is for `watch`."""

    def __init__(
        self, ledger: Ledger, memory: ProcessMemory, *, has_past: bool = False, with_tensors: bool = False
    ) -> None:
        self._ledger, self._memory = ledger, memory
        self._with_tensors = with_tensors and not ledger.has(layout.STATUS_SANITIZER)
        # Under a sanitizer the ledger has no heap, so nothing tells what is earlier.
        self._has_past = has_past and not ledger.has(layout.STATUS_SANITIZER)
        self._accounts = Accounts(ledger, memory)
        self._timeline: Timeline[Usage] = Timeline()
        self._due = 0.0
        self._has_ended = False
        self._has_set_up = has_past
        self._device_peak: Reading | None = None
        self._highest_rss = 0
        self._start: Reading | None = None
        self._peak: Reading | None = None
        self._working_peak: Reading | None = None
        self._latest: Reading | None = None
        # For each moment that the tracer has noted: its RSS, when it was seen, and the reading after it.
        self._noted: dict[int, tuple[int, float, Residency]] = {}

    def read_if_due(self, at: float) -> None:
        with suppress(OSError, ValueError):
            if time.monotonic() >= self._due or (
                self._peak and self._memory.resident()[0] > _NEW_PEAK * self._peak.usage.rss
            ):
                self.read(at, for_report=False)
            self._look_for_moments(at)

    def read(
        self, at: float, *, is_start: bool = False, has_ended: bool = False, for_report: bool = True
    ) -> None:
        """Does nothing if the memory has gone. Growth counts from the first reading, or from `is_start`."""
        if self._has_ended:
            return
        if self._has_past:
            with suppress(OSError, ValueError):
                self._accounts.earlier.refresh_if_due(for_report=for_report)
        began, attempts = time.process_time(), _ATTEMPTS if for_report and not has_ended else 1
        with suppress(OSError, ValueError):
            reading, is_steady = self._steady_reading(at, attempts, has_ended=has_ended)
            if for_report and self._with_tensors:
                listing = time.process_time()
                reading = replace(reading, tensors=self._tensors(reading))
                began += time.process_time() - listing  # the timeline need not wait for this
            self._latest = reading
            self._timeline.add(reading.usage)
            if reading.device:
                self._device_peak = _highest([self._device_peak, reading.device])
            self._highest_rss = max(self._highest_rss, self._memory.highest())
            if is_start or not self._start:
                self._start = reading
                self._has_set_up |= is_start
            self._peak = _highest([self._peak, reading])
            if is_steady and not reading.is_loading:
                self._working_peak = _highest([self._working_peak, reading])
            self._look_for_moments(at)
        self._due = time.monotonic() + _WAIT * (time.process_time() - began)

    def _steady_reading(self, at: float, attempts: int, *, has_ended: bool) -> tuple[Reading, bool]:
        """Also says whether RSS stood still. Memory that comes or goes meanwhile lands in the wrong part."""
        before = self._memory.resident()[0]
        reading = self._accounts.read(at, has_ended=has_ended)
        sizes = (before, reading.usage.rss, self._memory.resident()[0])
        is_steady = max(sizes) < _NEW_PEAK * min(sizes)
        if is_steady or attempts == 1:
            return reading, is_steady
        return self._steady_reading(at, attempts - 1, has_ended=has_ended)

    def _tensors(self, reading: Reading) -> dict[str | None, list[LiveTensors]]:
        """Only the state has their shapes. Reading it takes time, so the outputs must be notable."""
        is_call = self._ledger.column("kind", reading.sites.keys) == layout.SITE_CALL
        buffers = (
            own.buffers for key, own in reading.sessions.items() if key not in reading.earlier.sessions
        )
        if sum(buffers) - reading.sites.sizes[is_call].sum() < NOTABLE_BYTES:
            return {}
        try:
            sessions = [each for each in read_state(self._memory).sessions if each.alive]
        except (OSError, ValueError):
            return {}
        finally:
            linux.return_free_memory()
        paths = {each.path for each in sessions}
        return {path: merged_tensors([each for each in sessions if each.path == path]) for path in paths}

    def _look_for_moments(self, at: float) -> None:
        for moment, rss in enumerate(self._ledger.header["moments"]["resident"].tolist()):
            if rss and self._accounts.latest and rss != self._noted.get(moment, [0])[0]:
                self._noted[moment] = rss, at, self._accounts.latest

    def read_end(self, at: float) -> None:
        """Takes the last reading, before a shutdown frees what the program has kept."""
        self.read(at)
        self._has_ended = True

    def read_remains(self, at: float) -> None:
        """Takes the last reading of a process that has died, and whose keeper has the memory."""
        self.read(at, has_ended=True)

    @property
    def has_session(self) -> bool:
        return bool(self._latest and any(session.alive for session in self._latest.sessions.values()))

    def _noted_reading(self, moment: int) -> Reading | None:
        if moment not in self._noted:
            return None
        _, at, near = self._noted[moment]
        return self._accounts.noted(moment, 0 if moment == layout.MOMENT_READY else at, near)

    @property
    def usage(self) -> Usage | None:
        return self._latest.usage if self._latest else None

    def readings(self) -> Readings | None:
        if not (self._start and self._peak and self._latest):
            return None
        start, timeline = self._noted_reading(layout.MOMENT_READY) or self._start, self._timeline.points()
        # The tracer's peak is of one instant, where a reading from outside takes time. So it is preferred.
        noted = self._noted_reading(layout.MOMENT_PEAK)
        peak = _highest([start, self._peak, noted])
        working_peak = _highest([start, self._working_peak])
        if noted and not noted.is_loading and _NEW_PEAK * noted.usage.rss > working_peak.usage.rss:
            working_peak = noted
        if peak is noted:
            insort_left(timeline, peak.usage, key=lambda usage: usage.at)
        residency = self._accounts.residency
        return Readings(
            start,
            peak,
            working_peak,
            self._latest,
            timeline,
            self._accounts.base(),
            self._device_peak,
            [*residency.notes, *self._latest.earlier.notes],
            residency.managed and residency.managed.language,
            highest_rss=self._highest_rss,
            has_set_up=self._has_set_up or any(session.alive for session in start.sessions.values()),
        )
