"""`track`: the handles that a block of code makes and does not release."""

from __future__ import annotations

import gc
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ortprobe.errors import UsageError
from ortprobe.judge.evidence import Snapshot
from ortprobe.judge.verdict import Observation
from ortprobe.ledger.in_process import attach
from ortprobe.measure.scanning import Scanned, scan_self
from ortprobe.measure.scope import Policy, Scope
from ortprobe.report.data import Counts, Report


class Tracker:
    """A context manager. Its window takes in every thread; trackers may nest and overlap."""

    def __init__(self, policy: Policy, runtime: Path | None = None) -> None:
        self._policy = policy
        self._runtime = runtime
        self._opened: tuple[Scope, int] | None = None
        self._closed: tuple[Report, bool] | None = None

    def __enter__(self) -> Tracker:
        tracer = attach()
        self._opened, self._closed = (Scope(tracer, self._runtime), tracer.next_epoch()), None
        return self

    def __exit__(self, *_: object) -> None:
        # A wrapper of the user's that waits in a reference cycle may yet release its handle.
        if self.outstanding():
            gc.collect()
        self._closed = self.report, self.used

    def _window(self) -> tuple[Scope, int]:
        if self._opened is None:
            raise UsageError("this tracker has not been started", "use it in a with statement")
        return self._opened

    def outstanding(self) -> dict[str, int]:
        """How many handles of each type were made in the window and are not released."""
        if self._closed:
            return {name: counts.outstanding for name, counts in self.counts().items() if counts.outstanding}
        scope, epoch = self._window()
        return scope.outstanding(scope.ledger.tables.snapshot(epoch, handles_only=True))

    def counts(self) -> dict[str, Counts]:
        """For each type made in the window: `created`, `released` and `outstanding`."""
        if self._closed:
            return dict(self._closed[0].results[0].counts)
        return self._window()[0].counts(self.outstanding())

    @property
    def used(self) -> bool:
        """Whether ORT was called in the window."""
        return self._closed[1] if self._closed else self._window()[0].used

    @property
    def report(self) -> Report:
        """The window so far, or as it was when it closed."""
        if self._closed:
            return self._closed[0]
        scope, epoch = self._window()
        outstanding = self.outstanding()
        made = scope.ledger.tables.snapshot(epoch) if outstanding else Snapshot()
        # A handle that is left fails either way, so the scan is worth its time only if the evidence decides.
        scanned = scan_self(scope.ledger) if outstanding and self._policy.needs_evidence else Scanned()
        seen = Observation(scope.ledger, scope.stacks, made, "window", reach=scanned.reach)
        findings = scope.findings(seen) if outstanding else scope.misuse_findings()
        return self._policy.report(
            scope.result("track", findings, outstanding, error=next(iter(scanned.notes), scanned.doubt))
        )


def track(*, suppress: Any = None, fail_on: str | Collection[str] = "growth") -> Tracker:
    """Track every ORT in this process: `with ortprobe.track() as tracker`."""
    return Tracker(Policy(suppress, fail_on))
