"""Judges the ledger of another process, in the light of how that process ended."""

from __future__ import annotations

import signal
from contextlib import closing

from ortprobe.judge.findings import crash_finding, explains_crash
from ortprobe.judge.reading import Readings
from ortprobe.judge.rss_notes import process_notes
from ortprobe.judge.snapshot import Recording, Snapshot
from ortprobe.judge.verdict import Observation
from ortprobe.ledger import LedgerFile, layout
from ortprobe.ledger.history import read_series
from ortprobe.ledger.keeper import Keeper
from ortprobe.ledger.nodes import crashed_node
from ortprobe.measure.ending import STOP_SIGNALS, Ending
from ortprobe.measure.method_names import MethodNames
from ortprobe.measure.own_crash import own_crash
from ortprobe.measure.probing import too_few_iterations
from ortprobe.measure.scanning import Scanned, scan_ended, scan_running
from ortprobe.measure.scope import Scope, name_addresses
from ortprobe.measure.threads import threads_at_time_out
from ortprobe.report.data import Finding, Point, Result
from ortprobe.text import signal_name

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP}


def _crash(scope: Scope, ledger: LedgerFile, ending: Ending) -> list[Finding]:
    during = ledger.call_in_progress()
    if ending.signal not in _FAULTS or explains_crash(scope.misuses(), during):
        return []
    site, node = ledger.crash_site(), crashed_node(ledger)
    finding = crash_finding(site, during, node, signal_name(ending.signal or 0), name_addresses)
    return [MethodNames([site]).finding(finding)]


def _why_inconclusive(ledger: LedgerFile, ending: Ending) -> str | None:
    during = None if ledger.finished else ledger.call_in_progress()
    where = f" during {during}" if during else ""
    if ending.error:
        first, newline, rest = ending.error.partition("\n")
        return first + where + newline + rest
    if ending.signal:
        return f"the process was killed by {signal_name(ending.signal)}{where}"
    return f"the process exited with status {ending.exit_code}{where}" if ending.exit_code else None


def _exited(ledger: LedgerFile, ending: Ending) -> bool:
    """Whether the exit handlers have run, and all that they freed was seen."""
    return ledger.finished and not ending.signal and not ledger.has(layout.STATUS_STOPPED)


def _python_survived(ledger: LedgerFile, left: Snapshot) -> bool:
    handles = left.keys[ledger.traits(left.keys).is_handle].tolist()
    return any(ledger.group(key).site.is_python_object for key in handles)


def judge_probe(name: str, ledger: LedgerFile, recording: Recording | None, ending: Ending) -> Result:
    """For a probe's process, once it has ended. Without a `recording` the probe did not get to its end."""
    with ledger.reading(), closing(Keeper(ledger)) as keeper:
        if problem := own_crash(ledger):
            return Result(name, error=problem, signal=ending.signal)
        scope, left = Scope(ledger, from_start=True), ledger.tables.snapshot()
        error, scanned = _why_inconclusive(ledger, ending), Scanned()
        seen = Observation(ledger, Snapshot())
        if recording and _exited(ledger, ending):
            scanned = scan_ended(ledger, keeper, left)
            survived = _python_survived(ledger, left)
            seen = Observation(
                ledger,
                left,
                recording.series,
                scanned.reach,
                recording.last.details,
                closed=True,
                exited=True,
                python_survived=survived,
            )
        elif recording:
            # Whatever the exit handlers would have released is no leak, but it has piled up all the same.
            seen = Observation(ledger, recording.last, recording.series)
            error = error or (None if ledger.full else "the process ended without running its exit handlers")
        findings = _crash(scope, ledger, ending) + scope.findings(
            seen, retained=recording.torn_down if recording and seen.exited else None
        )
        outcome = {
            "exit_code": ending.exit_code,
            "signal": ending.signal,
            "threads": threads_at_time_out(ledger),
        }
        if not recording:
            error = error or "the probe did not run to its end"
            return scope.result(name, findings, scope.outstanding(left), error=error, **outcome)
        growing = {finding.resource or "" for finding in findings if finding.kind != "retained"}
        notes = [*scanned.notes, *process_notes(recording, growing)]
        if not ledger.used:
            notes.append("the probe never called ONNX Runtime")
        last = Point(recording.timeline[-1].at + 1, "exit", left.handles, left.bytes)
        return scope.result(
            name,
            findings,
            scope.outstanding(left),
            error=error or too_few_iterations(recording),
            iterations=recording.iterations,
            notes=notes,
            timeline=[*recording.timeline, last],
            **scope.memory(recording.memory, seen),
            **outcome,
        )


def _observe(ledger: LedgerFile, left: Snapshot, scanned: Scanned, *, exited: bool) -> Observation:
    survived = exited and _python_survived(ledger, left)
    series = read_series(ledger, left)
    return Observation(
        ledger,
        left,
        series,
        scanned.reach,
        watched=True,
        closed=exited,
        exited=exited,
        python_survived=survived,
    )


def judge_watched(
    ledger: LedgerFile, keeper: Keeper, ending: Ending | None, readings: Readings | None = None
) -> Result:
    """For a watched process that has ended. `ending` is None if it was not our child, or called exec."""
    with ledger.reading():
        fault = int(ledger.header["crash_signal"])
        ending = ending or Ending(signal=fault or (signal.SIGKILL if keeper.saw_sigkill() else None))
        if problem := own_crash(ledger):
            return Result(ledger.command, error=problem, signal=ending.signal, pid=ledger.pid)
        scope, left = Scope(ledger, from_start=True), ledger.tables.snapshot()
        # A crash may have left the memory in any state.
        scanned = Scanned() if ending.signal in _FAULTS else scan_ended(ledger, keeper, left)
        seen = _observe(ledger, left, scanned, exited=_exited(ledger, ending))
        findings = _crash(scope, ledger, ending) + scope.findings(
            seen, retained=None if ending.signal in _FAULTS else left
        )
        stopped = ending.signal in STOP_SIGNALS and not scanned.refusal
        error = None if stopped else _why_inconclusive(ledger, ending)
        if scanned.refusal and (seen.python_survived or not seen.exited) and not ledger.full:
            error = (
                error or "the process ended without releasing everything, and its memory could not be scanned"
            )
        return scope.result(
            ledger.command,
            findings,
            scope.outstanding(left),
            error=error,
            notes=scanned.notes,
            exit_code=ending.exit_code,
            signal=ending.signal,
            pid=ledger.pid,
            **scope.memory(readings, seen),
        )


def judge_running(ledger: LedgerFile, readings: Readings | None = None) -> Result:
    """For a watched process as it is now. It is stopped while its memory is copied."""
    with ledger.reading():
        scanned, ledger = scan_running(ledger)
        scope, live = Scope(ledger, from_start=True), ledger.tables.snapshot()
        seen = _observe(ledger, live, scanned, exited=False)
        findings = scope.findings(seen)
        error = "its memory could not be scanned" if scanned.refusal else None
        return scope.result(
            ledger.command,
            findings,
            scope.outstanding(live),
            error=error,
            notes=scanned.notes,
            paused=scanned.paused and round(scanned.paused, 4),
            pid=ledger.pid,
            **scope.memory(readings, seen),
        )
