"""Runs a sweep's probes. A batch that is not clean runs again in parts, to give each finding its case."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ortprobe.commands.sweep.calls.cases import is_release, why_left_out
from ortprobe.commands.sweep.plan import cases_in, part
from ortprobe.contract import functions
from ortprobe.contract.c_api import Function
from ortprobe.probes.catalog import Probe
from ortprobe.probes.pool import Pool
from ortprobe.probes.runner import Runner, RunOptions, ledgers
from ortprobe.report.data import Coverage, Result, RuntimeInfo
from ortprobe.system.child import Child

if TYPE_CHECKING:
    from ortprobe.report.formats.streaming import Stream

# More cases than this leak only if they share a cause, such as a leak in every session. The batch shows it.
_MOST_SUSPECTS = 24
# A case is a suspect if it left more than it found in each of this many last repetitions.
_REPETITIONS = 3
_HANG_HINT = "the call never returned, so ortprobe ended the process; the stack is where it stood"


def _troubles(result: Result) -> set[object]:
    """Sums up what is wrong in a result, in just enough detail to know it again in a part of the batch."""
    found: set[object] = {(f.kind == "crash", f.resource) for f in result.findings if f.kind != "retained"}
    return found or ({"error"} if result.error else set())


class Sweeper(Runner):
    """A runner that counts the functions called, and splits each batch that is not clean."""

    def __init__(
        self, pool: Pool, libraries: Sequence[Path], options: RunOptions, *, is_partial: bool
    ) -> None:
        super().__init__(pool, libraries, options)
        self._is_partial = is_partial
        self._called: dict[RuntimeInfo, set[str]] = defaultdict(set)
        self._reasons: dict[str, str] = {}  # why a function was not called
        self._errors: dict[str, str | None] = {}  # a function's first error, or None once it has succeeded
        self._suspects: dict[str, set[str]] = {}

    def coverage(self) -> Coverage:
        """Counts the functions called, by the tracer's record: on each build that has them."""
        missed: dict[str, str] = {}
        present = 0
        for name, function in functions().items():
            builds = [called for build, called in self._called.items() if _has(build, function)]
            present += bool(builds)
            if not all(name in called for called in builds):
                missed[name] = self._reasons.get(name) or _why_not_called(function, self._is_partial)
        failed = {name: error for name, error in self._errors.items() if error and name not in missed}
        return Coverage(present, present - len(missed), missed, dict(sorted(failed.items())))

    def run(self, probes: Sequence[Probe], progress: Stream | None = None) -> list[Result]:
        settled = self._settle(probes, progress)
        rows = [row for probe in probes for row in settled[probe.name]]
        return [row[build] for build in range(len(self.builds)) for row in rows]

    def _settle(self, probes: Sequence[Probe], progress: Stream | None) -> dict[str, list[list[Result]]]:
        """Runs the probes, then their parts. Gives each probe's rows, with a result for every build."""
        self._suspects = {}
        results = super().run(probes, progress)
        parts = {probe.name: self._parts(probe) for probe in probes}
        again = [each for probes in parts.values() for each in probes]
        if progress:
            progress.extend(len(again) * len(self.builds))
        later = self._settle(again, progress) if again else {}
        settled = {}
        for index, probe in enumerate(probes):
            whole = results[index :: len(probes)]
            rows = [row for each in parts[probe.name] for row in later[each.name]]
            # What only shows when the cases run together must not get lost.
            is_explained = rows and all(
                _troubles(result) <= set().union(*(_troubles(row[build]) for row in rows))
                for build, result in enumerate(whole)
            )
            apart = [row for row in rows if row[0].name != probe.name]
            settled[probe.name] = rows if is_explained else [whole, *apart]
        return settled

    def _parts(self, probe: Probe) -> list[Probe]:
        """Lists the probes to run in place of a batch: each suspect alone, and the rest."""
        cases, suspects = cases_in(probe), self._suspects.get(probe.name, set())
        if len(cases) < 2 or not 0 < len(suspects) <= _MOST_SUSPECTS:
            return []
        rest = [case for case in cases if case not in suspects]
        alone = [part(probe, [case]) for case in cases if case in suspects]
        return [*alone, part(probe, rest)] if rest else alone

    def _is_final(self, probe: Probe) -> bool:
        return not self._parts(probe)

    def _result(self, probe: Probe, build: RuntimeInfo, child: Child, directory: Path) -> Result:
        """Judges the probe, counts its calls, and notes which of its cases are suspects."""
        result = super()._result(probe, build, child, directory)
        called = next((ledger.called() for ledger in ledgers(directory)), frozenset())
        self._called[build].update(called)
        if not cases_in(probe):  # only batches tell how their calls ended
            self._errors.update(dict.fromkeys(called))
        in_progress = None
        gains: dict[str, list[int]] = defaultdict(list)  # the handles and bytes that each repetition left
        for message in child.messages:
            match message:
                case ["begin", case]:
                    in_progress = case
                case ["end", case, gain]:
                    in_progress = None
                    gains[case].append(gain)
                case ["not-called", function, reason]:
                    self._reasons[function] = reason
                case ["outcome", function, error]:
                    self._errors[function] = error and self._errors.get(function, error)
        if _troubles(result):
            rising = [
                case
                for case, left in gains.items()
                if len(left) > _REPETITIONS and min(left[-_REPETITIONS:]) > 0
            ]
            self._suspects.setdefault(result.name, set()).update([in_progress] if in_progress else rising)
        return _as_hang(result, child.ending) if child.exceeded in ("asleep", "busy") else result


def _as_hang(result: Result, how: str) -> Result:
    """Turns the crash into a hang, since the abort was ortprobe's and not the runtime's."""
    findings = [
        dataclasses.replace(finding, detail=f"hang\n{how}", hint=_HANG_HINT)
        if finding.kind == "crash"
        else finding
        for finding in result.findings
    ]
    return dataclasses.replace(result, findings=findings, signal=None, error=f"it hung: {how}")


def _has(build: RuntimeInfo, function: Function) -> bool:
    """Whether the build has the function. Release 1.N has API version N."""
    minor = re.match(r"1\.(\d+)", build.version)
    return not minor or function.since <= int(minor[1])


def _why_not_called(function: Function, is_partial: bool) -> str:
    if is_partial:
        return "none of the probes chosen with --only calls it"
    if reason := why_left_out(function):
        return reason
    if is_release(function):
        return f"no call here hands out an {function.rules[0].resource} to release"
    return "no probe reached it on this build"
