"""Judges the ledger of another process, in the light of how that process ended."""

from __future__ import annotations

import signal
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal

from ortprobe.judge.evidence import Snapshot
from ortprobe.judge.findings import crash_finding, explains_crash
from ortprobe.judge.verdict import Observation
from ortprobe.ledger import Ledger, LedgerFile, layout
from ortprobe.ledger.history import read_history
from ortprobe.ledger.keeper import Keeper
from ortprobe.ledger.nodes import crashed_node
from ortprobe.measure.probing import Recording
from ortprobe.measure.process_totals import process_notes
from ortprobe.measure.reading import Readings
from ortprobe.measure.scanning import Scanned, scan_ended, scan_running
from ortprobe.measure.scope import MethodNames, Scope, name_addresses
from ortprobe.measure.threads import threads_at_time_out
from ortprobe.report.data import Finding, Point, Result
from ortprobe.text import signal_name

# How servers are stopped.
STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP}


@dataclass(frozen=True)
class Ending:
    """How a process ended.

    `error` is the runner's own reason why the result is inconclusive, such as a time-out.
    `asked_to_stop`: it had been sent one of the `STOP_SIGNALS`, which it may have handled.
    """

    exit_code: int | None = None
    signal: int | None = None
    error: str | None = None
    asked_to_stop: bool = False


def own_crash(ledger: Ledger) -> str | None:
    """Says so if the tracer's own code crashed. Its tables may then be half changed, and get no verdict."""
    if not ledger.has(layout.STATUS_OWN_CRASH):
        return None
    where = ""
    for module, offset in ledger.crash_site().native:
        function = name_addresses([(module.path, offset)])[module.path, offset][0].function
        where = f" at {module.name}+{offset:#x}" + (f" ({function})" if function else "")
    return (
        f"ortprobe's own tracer crashed with {signal_name(int(ledger.header['crash_signal']))}{where}\n"
        "this is a bug in ortprobe; please report it, unless the program also crashes without ortprobe"
    )


def _crash(scope: Scope, ledger: LedgerFile, ending: Ending) -> list[Finding]:
    """The finding for a crash, unless a misuse explains it."""
    during = ledger.call_in_progress()
    if ending.signal not in _FAULTS or explains_crash(scope.misuses(), during):
        return []
    site, node = ledger.crash_site(), crashed_node(ledger)
    finding = crash_finding(site, during, node, signal_name(ending.signal or 0), scope.stacks)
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


def judge_probe(name: str, ledger: LedgerFile, recording: Recording | None, ending: Ending) -> Result:
    """Judges a probe's process that has ended. Without a `recording` the probe did not get to its end."""
    with ledger.reading(), closing(Keeper(ledger)) as keeper:
        if problem := own_crash(ledger):
            return Result(name, error=problem, signal=ending.signal)
        scope, left = Scope(ledger, from_start=True), ledger.tables.snapshot()
        error, scanned = _why_inconclusive(ledger, ending), Scanned()
        seen = Observation(ledger, scope.stacks, Snapshot(), "probe", "stopped")
        if recording:
            seen = replace(
                seen, live=recording.last, series=recording.series, out_of_time=recording.out_of_time
            )
        if recording and _exited(ledger, ending):
            scanned = scan_ended(ledger, keeper, left)
            seen = replace(seen, live=left, end="exited", reach=scanned.reach, paths=recording.last.details)
        elif recording:
            # Whatever the exit handlers would have released is no leak, but it has piled up all the same.
            error = error or (None if ledger.full else "the process ended without running its exit handlers")
        findings = _crash(scope, ledger, ending) + scope.findings(
            seen, retained=recording.torn_down if recording and seen.end == "exited" else None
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
        notes = [*scanned.notes, *process_notes(recording.totals, growing)]
        if not ledger.used:
            notes.append("the probe never called ONNX Runtime")
        last = Point(recording.timeline[-1].at + 1, "exit", left.handles, left.bytes)
        return scope.result(
            name,
            findings,
            scope.outstanding(left),
            error=error or recording.doubt,
            iterations=recording.iterations,
            notes=notes,
            timeline=[*recording.timeline, last],
            **scope.memory(recording.memory, seen),
            **outcome,
        )


def _observe(
    scope: Scope,
    live: Snapshot,
    scanned: Scanned,
    end: Literal["running", "stopped", "exited"],
    ending: Ending,
) -> Observation:
    """The evidence on a watched process."""
    series, ages, first_run = read_history(scope.ledger, live)
    return Observation(
        scope.ledger,
        scope.stacks,
        live,
        "watch",
        end,
        series,
        ages,
        scanned.reach,
        first_run=first_run,
        asked_to_stop=ending.asked_to_stop,
        collected_last=scope.ledger.has(layout.STATUS_EXITING),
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
        seen = _observe(scope, left, scanned, "exited" if _exited(ledger, ending) else "stopped", ending)
        findings = _crash(scope, ledger, ending) + scope.findings(
            seen, retained=None if ending.signal in _FAULTS else left
        )
        stopped = ending.signal in STOP_SIGNALS and not scanned.refusal
        error = None if stopped else _why_inconclusive(ledger, ending)
        if scanned.refusal and (seen.python_survived or seen.end != "exited") and not ledger.full:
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
        seen = _observe(scope, live, scanned, "running", Ending())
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
