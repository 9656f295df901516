"""Which functions the probes of a sweep have called, by the tracer's own record."""

from __future__ import annotations

import re
from collections import defaultdict

from ortprobe.commands.sweep.calls.cases import is_release, why_left_out
from ortprobe.commands.sweep.child import Journal
from ortprobe.contract import functions
from ortprobe.contract.c_api import Function
from ortprobe.report.data import Coverage, RuntimeInfo


class Tally:
    def __init__(self) -> None:
        self._called: dict[RuntimeInfo, set[str]] = defaultdict(set)
        self._reasons: dict[str, str] = {}
        self._errors: dict[str, str | None] = {}

    def add(self, build: RuntimeInfo, called: frozenset[str], journal: Journal) -> None:
        self._called[build].update(called)
        if not journal.errors:  # only batches tell how their calls ended
            self._errors.update(dict.fromkeys(called))
        self._reasons.update(journal.not_called)
        for function, error in journal.errors.items():
            self._errors[function] = error and self._errors.get(function, error)

    def coverage(self, *, is_partial: bool) -> Coverage:
        """With several builds, a function counts as called if it was on each build that has it."""
        missed: dict[str, str] = {}
        present = 0
        for name, function in functions().items():
            builds = [called for build, called in self._called.items() if _has(build, function)]
            present += bool(builds)
            if not all(name in called for called in builds):
                missed[name] = self._reasons.get(name) or _why(function, is_partial)
        failed = {name: error for name, error in self._errors.items() if error and name not in missed}
        return Coverage(present, present - len(missed), missed, dict(sorted(failed.items())))


def _has(build: RuntimeInfo, function: Function) -> bool:
    """Release 1.N has API version N."""
    minor = re.match(r"1\.(\d+)", build.version)
    return not minor or function.since <= int(minor[1])


def _why(function: Function, is_partial: bool) -> str:
    if is_partial:
        return "none of the probes chosen with --only calls it"
    if reason := why_left_out(function):
        return reason
    if is_release(function):
        return f"no call here hands out an {function.rules[0].resource} to release"
    return "no probe reached it on this build"
