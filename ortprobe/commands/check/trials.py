"""Tries changed cases on the build that has the fault, and keeps the last one that still has it."""

from __future__ import annotations

import functools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ortprobe.commands.check import child_jobs
from ortprobe.commands.check.case import Case, ancestors, extract_part, save, with_model
from ortprobe.commands.check.target import Sighting, find_again
from ortprobe.errors import UsageError
from ortprobe.probes.catalog import Probe
from ortprobe.probes.pool import Pool
from ortprobe.probes.runner import Runner, RunOptions
from ortprobe.probes.settings import Settings
from ortprobe.report.data import Result, RuntimeInfo
from ortprobe.system.child import Child, Limits
from ortprobe.text import plural

T = TypeVar("T")

# For cutting, and again for replacing values. A fault that needs a whole large model would take hours.
STAGE_MINUTES = 10
_QUIET_SECONDS = 20


class Children:
    """The child processes of a bug report: probes, questions to a runtime, and commands, one at a time."""

    def __init__(self, pool: Pool, options: RunOptions, probe_timeout: float) -> None:
        self._pool, self._limits = pool, Limits(options.timeout)
        for_probes = replace(options, timeout=probe_timeout)
        self._runner = functools.cache(lambda build: Runner(pool, [Path(build.path)], for_probes))

    def new_folder(self) -> Path:
        """An empty folder that goes away with the pool."""
        return Path(tempfile.mkdtemp(dir=self._pool.folders.files))

    def probe(self, build: RuntimeInfo, probe: Probe) -> Result | None:
        """Runs one probe. None if the build refuses the model or its inputs."""
        try:
            return self._runner(build).run([probe])[0]
        except UsageError:
            return None

    def ask(self, build: RuntimeInfo, job: Callable[..., T], *arguments: Any) -> T | None:
        """What `job(ort, *arguments)` returns in an untraced child, or None if it fails in any way."""
        child = self._pool.server.start(functools.partial(child_jobs.call, job, build.path, *arguments))
        value: T | None = child.wait(self._limits).result
        return value

    def command(self, words: Sequence[object], **environment: str) -> Child:
        """Runs a program to its end."""
        return self._pool.server.start_command(list(map(str, words)), environment).wait(self._limits)


class Trials:
    """Holds the smallest `case` so far that has the fault, and the `sighting` of the fault in it."""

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
        """Restarts the time limit."""
        self._began = time.monotonic()

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() - self._began > STAGE_MINUTES * 60

    @contextmanager
    def saved(self, case: Case) -> Iterator[Settings]:
        """Writes the case to a temporary folder, and gives the settings with which a probe runs it."""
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
        model = extract_part(case.model, ancestors(case.model.graph, names), {}, names)
        with self.saved(with_model(case, model)) as settings:
            return self.children.ask(self.sighting.build, child_jobs.output_values, settings) or {}
