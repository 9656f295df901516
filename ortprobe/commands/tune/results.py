"""Which settings `tune` tries, what it measured, and which is the best trade of memory against time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ortprobe.probes.ranges import Range, Sizes
from ortprobe.probes.workload import Setting
from ortprobe.report.changes import (
    EXACT_GROWTH,
    MMAP_THRESHOLD,
    NO_ARENA,
    NO_PATTERNS,
    NO_PREPACKING,
    ONE_HEAP,
    SHRINKAGE,
    TRIM,
)
from ortprobe.report.data import RuntimeInfo
from ortprobe.report.languages import Language
from ortprobe.report.setting_lines import has_lines

DEFAULT = Setting()

# Each of ORT's settings alone, then those that work together: without patterns less is allocated, with
# shrinkage or without the arena it is freed, and glibc's settings pass what is freed on to the system.
_COMBINATIONS = (
    (NO_PATTERNS,),
    (EXACT_GROWTH,),
    (NO_PREPACKING,),
    (SHRINKAGE,),
    (NO_ARENA,),
    (SHRINKAGE, NO_PATTERNS),
    (SHRINKAGE, NO_PATTERNS, TRIM),
    (NO_ARENA, NO_PATTERNS, TRIM),
    (NO_ARENA, NO_PATTERNS, MMAP_THRESHOLD),
)
# glibc gives each thread that allocates a heap of its own, and `malloc_trim` leaves the top of those alone.
_FOR_THREADS = ((SHRINKAGE, NO_PATTERNS, MMAP_THRESHOLD), (NO_ARENA, NO_PATTERNS, ONE_HEAP))

# Other work on the machine only ever adds time, so a second round makes latencies better. It is run if both
# fit in this many seconds, which is about as long as anyone watches a progress bar.
SECONDS_FOR_TWO_ROUNDS = 120

# The peak is what the out-of-memory killer sees, so a lower idle size does not make up for a higher one.
_HIGHEST_PEAK = 1.1
# A smaller saving is not worth a change to a program.
_LEAST_SAVING = 0.1
# Sizes this close differ by where blocks happened to land, and another mix could swap them.
_TIE = 0.05

# Turns done, turns in all, and the name of what is running.
OnProgress = Callable[[int, int, str], None]


def settings_for(language: Language, concurrency: int) -> list[Setting]:
    """The default, then every setting that a program in `language` can have."""
    combinations = _COMBINATIONS + (_FOR_THREADS if concurrency > 1 else ())
    possible = [each for each in combinations if all(has_lines(change, language) for change in each)]
    return [DEFAULT, *map(Setting, possible)]


@dataclass(frozen=True)
class Measurement:
    """One setting's figures, in resident bytes and seconds.

    `outputs_agree` compares with the default's outputs. It is None if those vary from run to run.
    `seconds` is how long a whole program took.
    """

    setting: Setting
    peak_rss: int
    idle_rss: int
    latency: float
    loaded_rss: int = 0
    outputs_agree: bool | None = True
    seconds: float | None = None


@dataclass(frozen=True)
class Tuning:
    """All that was measured. `measurements` start with the default's; `failed` says why some have none.

    A program has a `command`, no shapes, and a `model` if it loads only one file. It `needs_patch` if an
    installed package makes its sessions, or if only some of them can be shrunk.
    """

    model: str | None
    runtime: RuntimeInfo
    language: Language
    concurrency: int
    rounds: int
    measurements: list[Measurement]
    failed: dict[str, str]
    notes: list[str]
    ranges: list[Range] = field(default_factory=list)
    shapes: list[Sizes] = field(default_factory=list)
    command: str | None = None
    needs_patch: bool = False


def objection(candidate: Measurement, default: Measurement, max_slowdown: float) -> str | None:
    """Why a setting is out of the question, however little memory it takes."""
    if candidate.outputs_agree is False:
        return "outputs differ"
    if candidate.peak_rss > _HIGHEST_PEAK * default.peak_rss:
        return "higher peak"
    if slowdown(candidate, default) > max_slowdown:
        return "too slow"
    return None


def slowdown(candidate: Measurement, default: Measurement) -> float:
    """Of the runs, or of the whole program if that is more: glibc's settings slow its own work too."""
    whole = candidate.seconds / default.seconds if candidate.seconds and default.seconds else 0
    return max(candidate.latency / default.latency, whole)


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
