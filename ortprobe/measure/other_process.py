"""Judges the ledger of another process, in the light of how that process ended."""

from __future__ import annotations

import signal
from collections import Counter
from dataclasses import dataclass, replace

from ortprobe.analysis import piles, repeated, watched
from ortprobe.analysis.findings import crash_finding, explains_crash
from ortprobe.analysis.holdings import Holding
from ortprobe.analysis.python_objects import spare_survivors
from ortprobe.analysis.rss_notes import application_notes, process_notes
from ortprobe.measure.probing import too_few_iterations
from ortprobe.measure.scope import Scope, name_addresses
from ortprobe.model.report import Finding, Point, Result
from ortprobe.model.snapshot import Recording, Snapshot
from ortprobe.tracer import LedgerFile
from ortprobe.util.text import signal_name

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP}


@dataclass(frozen=True)
class Ending:
    """`error` is the runner's own reason why the result is inconclusive, such as a time-out."""

    exit_code: int | None = None
    signal: int | None = None
    error: str | None = None


def _crash(scope: Scope, ledger: LedgerFile, ending: Ending) -> list[Finding]:
    during = ledger.call_in_progress()
    if ending.signal not in _FAULTS or explains_crash(scope.misuses(), during):
        return []
    return [crash_finding(ledger.crash_site(), during, signal_name(ending.signal or 0), name_addresses)]


def _why_inconclusive(ledger: LedgerFile, ending: Ending) -> str | None:
    during = None if ledger.finished else ledger.call_in_progress()
    where = f" during {during}" if during else ""
    if ending.error:
        first, newline, rest = ending.error.partition("\n")
        return first + where + newline + rest
    if ending.signal:
        return f"the process was killed by {signal_name(ending.signal)}{where}"
    return f"the process exited with status {ending.exit_code}{where}" if ending.exit_code else None


def _after_exit(ledger: LedgerFile, recording: Recording, left: Snapshot) -> list[Holding]:
    tables = ledger.tables
    survivors = tables.condensed(left, recording.series)
    kept = tables.condensed(recording.torn_down.without(left), recording.series)
    return repeated.after_exit(recording, survivors, tables.snapshot(recording.epoch), kept, ledger.group)


def judge_probe(name: str, ledger: LedgerFile, recording: Recording | None, ending: Ending) -> Result:
    """For a probe's process, once it has ended. Without a `recording` the probe did not get to its end."""
    ledger = ledger.reopened()
    with ledger.reading():
        scope, left = Scope(ledger, from_start=True), ledger.tables.snapshot()
        error = _why_inconclusive(ledger, ending)
        holdings: list[Holding] = []
        if recording and ledger.finished and not ending.signal:
            holdings = _after_exit(ledger, recording, left)
        elif recording and not ledger.full:
            # Whatever the exit handlers would have released is no leak, but it has piled up all the same.
            piled = repeated.while_running(recording, ledger.group)
            holdings = [replace(holding, kind="growth") for holding in piled if holding.rate]
            error = error or "the process ended without running its exit handlers"
        findings = _crash(scope, ledger, ending) + scope.findings(holdings, retained=True)
        outcome = {"exit_code": ending.exit_code, "signal": ending.signal}
        if not recording:
            error = error or "the probe did not run to its end"
            return scope.result(name, findings, scope.outstanding(left), error=error, **outcome)
        growing = {finding.resource or "" for finding in findings if finding.kind != "retained"}
        notes = process_notes(recording, growing)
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
            **outcome,
        )


def _watched_holdings(ledger: LedgerFile, left: Snapshot, *, finished: bool) -> list[Holding]:
    births, batched = ledger.tables.births(), ledger.keys_with_batches()
    left = ledger.tables.condensed(left, {*births, *batched})
    groups = watched.with_lone_piles({key: ledger.group(key) for key in sorted({*left, *batched})})
    calls = ledger.exact_calls(list(groups))
    holdings = [
        holding
        for key, group in groups.items()
        for holding in watched.holdings(
            group, left.amount(key), births.get(key, []), calls[key], left.details.get(key), finished=finished
        )
    ]
    holdings = piles.without_outgrown_ones(piles.without_slight_ones(holdings, name_addresses))
    if any(holding.given_back for holding in holdings):
        replaced = piles.superseded(groups.values())
        holdings = piles.without_warm_ups(holdings, ledger.calls_by_origin(), replaced)
    return holdings


def _listed(outstanding: dict[str, int]) -> str:
    return ", ".join(
        f"{number} {name}" for name, number in sorted(outstanding.items(), key=lambda item: -item[1])
    )


def _why_unjudged(unjudged: list[Holding]) -> str:
    handles: Counter[str] = Counter()
    for holding in unjudged:
        if holding.site.is_handle:
            handles[holding.site.resource] += holding.amount.number
    left = _listed(handles) or "the memory that kept growing"
    return (
        f"Python exited without destroying a session, which might have released {left}; "
        "delete every session before exit to get a verdict"
    )


def judge_watched(ledger: LedgerFile, ending: Ending | None, *, running: bool = False) -> Result:
    """For a watched process. `ending` is None if it was not ours to wait for, or has replaced its image."""
    ledger = ledger.reopened()
    with ledger.reading():
        fault = int(ledger.header["crash_signal"])
        ending = ending or Ending(signal=fault if fault and not running else None)
        scope, left = Scope(ledger, from_start=True), ledger.tables.snapshot()
        finished = ledger.finished and not ending.signal and not running
        holdings, unjudged = spare_survivors(_watched_holdings(ledger, left, finished=finished))
        findings = _crash(scope, ledger, ending) + scope.findings(holdings, retained=finished)
        outstanding, error = scope.outstanding(left), _why_inconclusive(ledger, ending)
        notes = application_notes(ledger.header["samples"].tolist())
        if outstanding and not finished:
            notes.append(f"outstanding {'now' if running else 'at the end'}: {_listed(outstanding)}")
        unreleased = outstanding or any((h.kind or h.often) and not h.given_back for h in holdings)
        if running:
            error = error or "the process is still running"
        elif unreleased and not finished and not ledger.full:
            error = error or (
                "the process ended without running its exit handlers, which might have released what is left"
            )
        elif unjudged:
            error = error or _why_unjudged(unjudged)
        return scope.result(
            ledger.command,
            findings,
            outstanding,
            error=error,
            notes=notes,
            exit_code=ending.exit_code,
            signal=ending.signal,
            pid=ledger.pid,
        )
