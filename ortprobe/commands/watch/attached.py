"""What an attach changes in a result: nothing that the process made before it was seen."""

from __future__ import annotations

from dataclasses import replace

from ortprobe.measure.reading import Reading, Readings
from ortprobe.report.data import Result
from ortprobe.report.memory import Usage

_NOT_SEEN = (
    "ortprobe attached to a running process: what was made earlier, or by calls that were in flight, was not "
    "seen and is not judged"
)
_NO_CALL = (
    "no call of ONNX Runtime was seen\n"
    "the process was idle, or its calls went unseen: a program that copies the API's function pointers, as "
    "C# does, "
    "bypasses an attach. Start it under `ortprobe watch`, or see what it holds with `ortprobe inspect`"
)
_VANISHED = "the process ended while it was watched, so its memory could not be scanned"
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
        working_peak=_reading(readings.working_peak),
        end=_reading(readings.end),
        timeline=[_usage(usage) for usage in readings.timeline],
        notes=[*readings.notes, _UNPLACED],
    )


def after_attach(result: Result, *, has_called: bool, vanished: bool) -> Result:
    """`vanished`: it ended without its exit handlers. An attach has no keeper to tell what was left."""
    error = _NO_CALL if not has_called else _VANISHED if vanished else result.error
    return replace(result, notes=[_NOT_SEEN, *result.notes], error=error)
