"""Measures this process, and judges the ledger that another has left."""

from ortprobe.measure.other_process import Ending, judge_probe, judge_running, judge_watched
from ortprobe.measure.probing import probe, record
from ortprobe.measure.tracking import Tracker, track
from ortprobe.model.snapshot import Recording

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
