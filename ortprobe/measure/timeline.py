"""Samples of a process that may run for months, in bounded memory."""

from __future__ import annotations

from typing import Generic, TypeVar

from ortprobe.report.data import Point
from ortprobe.report.memory import Usage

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
