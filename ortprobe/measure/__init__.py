"""Measures this process, and judges the ledger that another has left."""

from typing import TYPE_CHECKING, Any

from ortprobe.judge.snapshot import Recording
from ortprobe.system.imports import late_export

__all__ = [
    "Ending",
    "Recording",
    "Tracker",
    "judge_probe",
    "judge_running",
    "judge_watched",
    "probe",
    "record",
    "track",
]

if TYPE_CHECKING:
    from ortprobe.measure.ending import Ending
    from ortprobe.measure.other_process import judge_probe, judge_running, judge_watched
    from ortprobe.measure.probing import probe, record
    from ortprobe.measure.tracking import Tracker, track
else:
    # `watch` starts its program before it needs any of the judging.
    _HOMES = {
        "Ending": "ending",
        **dict.fromkeys(("judge_probe", "judge_running", "judge_watched"), "other_process"),
        **dict.fromkeys(("probe", "record"), "probing"),
        **dict.fromkeys(("Tracker", "track"), "tracking"),
    }

    def __getattr__(name: str) -> Any:
        return late_export(__name__, _HOMES, name)
