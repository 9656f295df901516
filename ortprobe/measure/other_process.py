"""Judges the ledger of another process, in the light of how that process ended."""

from __future__ import annotations

import signal
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal

from ortprobe.judge.evidence import Snapshot
from ortprobe.judge.findings import crash_finding, explains_crash
from ortprobe.judge.verdict import Observation
from ortprobe.ledger import layout
from ortprobe.ledger.file import LedgerFile
from ortprobe.ledger.history import read_history
from ortprobe.ledger.keeper import Keeper
from ortprobe.ledger.nodes import crashed_node
from ortprobe.ledger.reader import Ledger
from ortprobe.measure.probing import Recording
from ortprobe.measure.process_totals import process_notes
from ortprobe.measure.reading import Readings
from ortprobe.measure.scanning import Scanned, Scanner
from ortprobe.measure.scope import MethodNames, Scope, name_addresses
from ortprobe.measure.threads import threads_at_time_out
from ortprobe.report.command_line import process_result
from ortprobe.report.data import Finding, Point, Result
from ortprobe.system.linux import is_stop
from ortprobe.text import signal_name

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

    @property
    def is_stop(self) -> bool:
        return is_stop(-self.signal if self.signal else self.exit_code or 0)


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
            scanner = Scanner(ledger, keeper)
            scanned = scanner.at_rest() if scanner.is_worth_a_scan() else scanned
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
            error=error or recording.doubt or scanned.doubt,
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
        unread_threads=scanned.unread_threads,
        asked_to_stop=ending.asked_to_stop or scope.ledger.has(layout.STATUS_ASKED_TO_STOP),
        collected_last=scope.ledger.has(layout.STATUS_EXITING),
    )


def has_crashed(ledger: LedgerFile, ending: Ending) -> bool:
    """Whether the process died of a fault, which may have left its memory in any state."""
    return ending.signal in _FAULTS or ledger.has(layout.STATUS_OWN_CRASH)


def judge_watched(
    ledger: LedgerFile, scanned: Scanned, ending: Ending | None, readings: Readings | None
) -> Result:
    """Judges a watched process by its ledger and its scan. Without an `ending` it is still running."""
    empty = process_result(ledger.arguments, ledger.pid)
    running, ending = ending is None, ending or Ending()
    if problem := own_crash(ledger):
        return replace(empty, error=problem, signal=ending.signal)
    scope, live = Scope(ledger, from_start=True), ledger.tables.snapshot()
    had_its_chance = _exited(ledger, ending) and not ledger.has(layout.STATUS_ASKED_TO_STOP)
    end: Literal["running", "stopped", "exited"] = "exited" if had_its_chance else "stopped"
    seen = _observe(scope, live, scanned, "running" if running else end, ending)
    retained = None if running or has_crashed(ledger, ending) else live
    findings = _crash(scope, ledger, ending) + scope.findings(seen, retained=retained)

    error = None if ending.is_stop and not scanned.refusal else _why_inconclusive(ledger, ending)
    if scanned.refusal and running:
        error = f"its memory could not be scanned: {scanned.refusal}"
    elif scanned.refusal and (seen.python_survived or end != "exited") and not ledger.full:
        error = error or "the process ended without releasing everything, and its memory could not be scanned"
    return scope.result(
        empty.name,
        findings,
        scope.outstanding(live),
        error=error or scanned.doubt,
        notes=scanned.notes,
        exit_code=ending.exit_code,
        signal=ending.signal,
        pid=ledger.pid,
        command=empty.command,
        running=running,
        paused=0.0 if running else None,
        **scope.memory(readings, seen),
    )
