"""Measures this process, and judges the ledger that another has left."""

from ortprobe.measure.endings import Ending, judge_probe, judge_watched
from ortprobe.measure.repeat import probe, record
from ortprobe.measure.window import Tracker, track
from ortprobe.model.snapshot import Recording

__all__ = ["Ending", "Recording", "Tracker", "judge_probe", "judge_watched", "probe", "record", "track"]
