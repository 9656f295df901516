"""Runs a sweep's probes. A batch that is not clean runs again in parts, to give each finding its case."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ortprobe.commands.sweep.child import Order, read_journal
from ortprobe.commands.sweep.coverage import Tally
from ortprobe.commands.sweep.plan import Job, part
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


def as_probe(job: Job, *, valgrind: bool) -> Probe:
    """The probe that runs a job in a child."""
    settings = {field.name: getattr(job.settings, field.name) for field in dataclasses.fields(job.settings)}
    order = Order(**settings, job=job, is_slowed=valgrind)
    return Probe(job.name, Order.__module__, "probe", order, job.runs_model, job.warmup)


def _job(probe: Probe) -> Job:
    assert isinstance(probe.settings, Order) and probe.settings.job
    return probe.settings.job


def _troubles(result: Result) -> set[object]:
    """What is wrong in a result, in just enough detail to know it again in a part of the batch."""
    found: set[object] = {(f.kind == "crash", f.resource) for f in result.findings if f.kind != "retained"}
    return found or ({"error"} if result.error else set())


class Sweeper(Runner):
    """A runner that counts the functions called, and splits each batch that is not clean."""

    def __init__(
        self, pool: Pool, libraries: Sequence[Path], options: RunOptions, *, is_partial: bool
    ) -> None:
        super().__init__(pool, libraries, options)
        self._is_partial = is_partial
        self._tally = Tally()
        self._suspects: dict[str, set[str]] = {}

    def coverage(self) -> Coverage:
        return self._tally.coverage(is_partial=self._is_partial)

    def run(self, probes: Sequence[Probe], progress: Stream | None = None) -> list[Result]:
        settled = self._settle(probes, progress)
        rows = [row for probe in probes for row in settled[probe.name]]
        return [row[build] for build in range(len(self.builds)) for row in rows]

    def _settle(self, probes: Sequence[Probe], progress: Stream | None) -> dict[str, list[list[Result]]]:
        """Runs the probes, then their parts. Gives each probe's rows, with a result for every build."""
        self._suspects = {}
        results = super().run(probes, progress)
        parts = {probe.name: self._parts(_job(probe)) for probe in probes}
        again = [as_probe(job, valgrind=self._options.valgrind) for jobs in parts.values() for job in jobs]
        if progress:
            progress.extend(len(again) * len(self.builds))
        later = self._settle(again, progress) if again else {}
        settled = {}
        for index, probe in enumerate(probes):
            whole = results[index :: len(probes)]
            rows = [row for job in parts[probe.name] for row in later[job.name]]
            # What only shows when the cases run together must not get lost.
            is_explained = rows and all(
                _troubles(result) <= set().union(*(_troubles(row[build]) for row in rows))
                for build, result in enumerate(whole)
            )
            apart = [row for row in rows if row[0].name != probe.name]
            settled[probe.name] = rows if is_explained else [whole, *apart]
        return settled

    def _parts(self, job: Job) -> list[Job]:
        """The jobs to run in place of a batch: each suspect alone, and the rest."""
        suspects = self._suspects.get(job.name, set())
        if len(job.cases) < 2 or not 0 < len(suspects) <= _MOST_SUSPECTS:
            return []
        rest = [case for case in job.cases if case not in suspects]
        alone = [part(job, [case]) for case in job.cases if case in suspects]
        return [*alone, part(job, rest)] if rest else alone

    def _is_final(self, probe: Probe) -> bool:
        return not self._parts(_job(probe))

    def _result(self, probe: Probe, build: RuntimeInfo, child: Child, directory: Path) -> Result:
        """Also counts the calls, and notes which cases are suspects."""
        result, told = super()._result(probe, build, child, directory), read_journal(child.messages)
        self._tally.add(build, next((ledger.called() for ledger in ledgers(directory)), frozenset()), told)
        if _troubles(result):
            rising = {
                case
                for case, gains in told.gains.items()
                if len(gains) > _REPETITIONS and min(gains[-_REPETITIONS:]) > 0
            }
            self._suspects.setdefault(result.name, set()).update(
                [told.in_progress] if told.in_progress else rising
            )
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
