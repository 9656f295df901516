"""Tries changed cases on the build that has the fault, and keeps the last one that still has it."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from ortprobe.commands.check.bug_report import jobs
from ortprobe.commands.check.bug_report.children import Children
from ortprobe.commands.check.bug_report.reduce import graph
from ortprobe.commands.check.bug_report.reduce.case import Case, save
from ortprobe.commands.check.bug_report.target import Sighting, find_again
from ortprobe.probes.runner.tasks import Probe
from ortprobe.probes.settings import Settings
from ortprobe.text import plural

T = TypeVar("T")

# For cutting, and again for replacing values. A fault that needs a whole large model would take hours.
STAGE_MINUTES = 10
_QUIET_SECONDS = 20


class Trials:
    def __init__(
        self, children: Children, probe: Probe, sighting: Sighting, case: Case, say: Callable[[str], None]
    ) -> None:
        self.children, self.sighting, self.case = children, sighting, case
        self.count = 0
        self._probe, self._say = probe, say
        self._said = self._began = time.monotonic()

    def say(self, text: str) -> None:
        self._say(f"  {text}")
        self._said = time.monotonic()

    def begin_stage(self) -> None:
        self._began = time.monotonic()

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() - self._began > STAGE_MINUTES * 60

    @contextmanager
    def saved(self, case: Case) -> Iterator[Settings]:
        folder = self.children.new_folder()
        try:
            yield save(case, folder)
        finally:
            shutil.rmtree(folder)

    def attempt(self, case: Case | None) -> bool:
        """Whether `case` has the fault. If so, it is the case from now on."""
        if case is None:
            return False
        if time.monotonic() - self._said > _QUIET_SECONDS:
            self.say(f"still at {plural(self.case.size, 'node')}, after {plural(self.count, 'trial')}")
        self.count += 1
        with self.saved(case) as settings:
            result = self.children.probe(self.sighting.build, replace(self._probe, settings=settings))
        again = result and find_again(self.sighting, result)
        if again:
            self.case, self.sighting = case, again
        return bool(again)

    def refused(self, changes: Sequence[T], apply: Callable[[Case, Sequence[T]], Case]) -> list[T]:
        """Makes as many of the changes as the fault survives, and gives the rest."""
        if not changes or self.out_of_time:
            return list(changes)
        if self.attempt(apply(self.case, changes)):
            return []
        if len(changes) == 1:
            return list(changes)
        half = len(changes) // 2
        return self.refused(changes[:half], apply) + self.refused(changes[half:], apply)

    def values(self, names: Sequence[str]) -> dict[str, Any]:
        """What the model computes for these names, or nothing if it does not run that far."""
        if not names:
            return {}
        case = self.case
        model = graph.part(case.model, graph.ancestors(case.model.graph, names), {}, names)
        feeds = {info.name: case.feeds[info.name] for info in model.graph.input if info.name in case.feeds}
        with self.saved(Case(model, feeds, case.settings)) as settings:
            return self.children.ask(self.sighting.build, jobs.output_values, settings) or {}
