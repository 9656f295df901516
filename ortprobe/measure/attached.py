"""What an attach changes in a result: nothing that the process made before it was seen."""

from __future__ import annotations

from dataclasses import replace

from ortprobe.measure.reading import Reading, Readings
from ortprobe.report.data import Result
from ortprobe.report.memory import Usage

NOT_SEEN = (
    "ortprobe attached to a running process: what was made earlier, or by calls that were in flight, was not "
    "seen and is not judged"
)
_UNPLACED = (
    "what ORT took before the attach, such as weights and arenas, cannot be told from the application's own "
    "memory, so both are `other`"
)


def _usage(usage: Usage) -> Usage:
    parts = usage.parts
    return replace(usage, parts=parts | {"application": 0, "other": parts["other"] + parts["application"]})


def _reading(reading: Reading) -> Reading:
    return replace(reading, usage=_usage(reading.usage))


def without_application(readings: Readings) -> Readings:
    """Later growth is no exception: it may be pages of an earlier arena that are used for the first time."""
    return replace(
        readings,
        start=_reading(readings.start),
        peak=_reading(readings.peak),
        end=_reading(readings.end),
        timeline=[_usage(usage) for usage in readings.timeline],
        notes=[*readings.notes, _UNPLACED],
    )


def after_attach(result: Result, *, vanished: bool) -> Result:
    """`vanished`: it ended without its exit handlers. An attach has no keeper to tell what was left."""
    ended = "the process ended while it was watched, so its memory could not be scanned"
    return replace(result, notes=[NOT_SEEN, *result.notes], error=ended if vanished else result.error)
