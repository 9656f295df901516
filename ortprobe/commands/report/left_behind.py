"""Completes an `--interval` report from what was left beside it when everything was killed together."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from ortprobe.ledger import run_folder
from ortprobe.ledger.runs import copied_runs
from ortprobe.measure.kills import Kill, with_later_kill
from ortprobe.report.data import Report, Result
from ortprobe.report.policy import UNFINISHED

_KILLED = "the watch was killed before it could write its final report"
_KILLED_WITH_IT = "the process was running when its watch was killed"


def load(path: str, folder: Path) -> Report:
    """A kill before the first interval leaves the `folder` and no report."""
    report = Report.load(path) if os.path.exists(path) else Report([], error=UNFINISHED)
    if report.error != UNFINISHED:
        return report
    files, kill = run_folder.files_in(folder), Kill(False, run_folder.limit_in(folder))
    running = {result.pid for result in report.results if result.running}
    later = [Result("process", pid=pid, running=True) for pid in files if pid not in running]
    results = [
        _killed(result, files.get(result.pid or 0), kill) if result.running else result
        for result in (*report.results, *later)
    ]
    return replace(report, results=results, error=_KILLED)


def _killed(result: Result, file: Path | None, kill: Kill) -> Result:
    result = replace(result, error=_KILLED_WITH_IT)
    try:
        return with_later_kill(result, list(copied_runs(file)) if file else [], kill)
    except (OSError, ValueError) as error:
        note = f"its runs in progress cannot be read from {file}: {error}"
        return with_later_kill(replace(result, notes=[*result.notes, note]), [], kill)
