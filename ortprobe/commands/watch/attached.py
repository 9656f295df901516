"""What an attach changes in a result: what the process made before it has no history."""

from __future__ import annotations

from dataclasses import replace

from ortprobe.judge.account import STARTUP_BYTES
from ortprobe.measure.reading import Readings
from ortprobe.report.data import Result

_NOT_SEEN = (
    "ortprobe attached to a running process: what was made earlier, or by calls that were in flight, was not "
    "seen being made, so it has no line and is not judged for leaks"
)
_NO_CALL = (
    "no call of ONNX Runtime was seen\n"
    "the process was idle, or its calls went unseen: a program that copies the API's function pointers, as "
    "C# does, bypasses an attach. To find its leaks, start it under `ortprobe watch`"
)
_VANISHED = "the process ended while it was watched, so its memory could not be scanned"


def since_attach(readings: Readings) -> Readings:
    """What the process had at the attach counts too, except for its files and what any start-up takes."""
    parts = readings.start.usage.parts
    base = {
        name: parts[name] for name in ("application", "other", "managed-heap") if parts[name] < STARTUP_BYTES
    }
    return replace(readings, base=base | {"files": parts["files"]}, attached=True)


def after_attach(result: Result, *, has_called: bool, vanished: bool) -> Result:
    """`vanished`: it ended without its exit handlers. An attach has no keeper to tell what was left."""
    error = _NO_CALL if not has_called else _VANISHED if vanished else result.error
    return replace(result, notes=[_NOT_SEEN, *result.notes], error=error)
