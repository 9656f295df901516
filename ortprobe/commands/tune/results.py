"""What `tune` measured, and which setting is the best trade of memory against time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ortprobe.probes.ranges import Range, Sizes
from ortprobe.probes.workload import Setting
from ortprobe.report.data import RuntimeInfo

# The peak is what the out-of-memory killer sees, so a lower idle size does not make up for a higher one.
_HIGHEST_PEAK = 1.1
# A smaller saving is not worth a change to a program.
_LEAST_SAVING = 0.1
# Sizes this close differ by where blocks happened to land, and another mix could swap them.
_TIE = 0.05


@dataclass(frozen=True)
class Measurement:
    """One setting's figures, in resident bytes and seconds.

    `outputs_agree` compares with the default's outputs. It is None if those vary from run to run.
    """

    setting: Setting
    peak_rss: int
    idle_rss: int
    latency: float
    loaded_rss: int = 0
    outputs_agree: bool | None = True


@dataclass(frozen=True)
class Tuning:
    """All that was measured. `measurements` start with the default's; `failed` says why some have none."""

    model: str
    runtime: RuntimeInfo
    ranges: list[Range]
    shapes: list[Sizes]
    concurrency: int
    rounds: int
    measurements: list[Measurement]
    failed: dict[str, str]
    notes: list[str]


def objection(candidate: Measurement, default: Measurement, max_slowdown: float) -> str | None:
    """Why a setting is out of the question, however little memory it takes."""
    if candidate.outputs_agree is False:
        return "outputs differ"
    if candidate.peak_rss > _HIGHEST_PEAK * default.peak_rss:
        return "higher peak"
    if candidate.latency > max_slowdown * default.latency:
        return "too slow"
    return None


def recommend(measurements: Sequence[Measurement], max_slowdown: float) -> Measurement:
    """Chooses the least peak plus idle memory. Of near ties, the fewest changes win, then the fastest."""
    default = measurements[0]
    worthwhile = [
        each
        for each in measurements
        if not objection(each, default, max_slowdown) and _size(each) <= (1 - _LEAST_SAVING) * _size(default)
    ]
    if not worthwhile:
        return default
    least = min(map(_size, worthwhile))
    ties = [each for each in worthwhile if _size(each) <= (1 + _TIE) * least]
    return min(ties, key=lambda each: (len(each.setting.changes), each.latency))


def slower_alternative(measurements: Sequence[Measurement], best: Measurement) -> Measurement | None:
    """What would be worth having in place of `best`, if time did not matter."""
    slower = recommend(measurements, math.inf)
    return slower if _size(slower) <= (1 - _LEAST_SAVING) * _size(best) else None


def _size(measurement: Measurement) -> int:
    return measurement.peak_rss + measurement.idle_rss
