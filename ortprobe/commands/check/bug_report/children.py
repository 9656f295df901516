"""The child processes of a bug report: probes, questions to a runtime, and commands."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ortprobe.errors import UsageError
from ortprobe.probes.runner.pool import Pool
from ortprobe.probes.runner.run import Options, Runner
from ortprobe.probes.runner.tasks import Call, OpenLibrary, Probe
from ortprobe.report.data import Result, RuntimeInfo
from ortprobe.system import linux

T = TypeVar("T")


@dataclass(frozen=True)
class Ended:
    """How a command ended. `status` is negative for a signal."""

    status: int
    how: str
    output: str


class _Silent:
    def start(self, name: str) -> None: ...

    def done(self, result: Result) -> None: ...

    def put_off(self, result: Result) -> None: ...

    def extend(self, more: int) -> None: ...


class Children:
    """One runs at a time. All end with ortprobe, and `folder` is removed."""

    def __init__(self, pool: Pool, folder: Path, options: Options, probe_timeout: float) -> None:
        self._pool, self._folder, self._timeout = pool, folder, options.timeout
        for_probes = replace(options, timeout=probe_timeout)
        self._runner = functools.cache(lambda build: Runner(pool, [Path(build.path)], for_probes))

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    def probe(self, build: RuntimeInfo, probe: Probe) -> Result | None:
        """None if the build refuses the model or its inputs."""
        try:
            (result,) = self._runner(build).run([probe], _Silent())
        except UsageError:
            return None
        return result

    def ask(self, build: RuntimeInfo, job: Callable[..., T], *arguments: Any) -> T | None:
        """What `job(ort, *arguments)` returns, or None if it fails in any way."""
        (finished,) = self._pool.run([Call(Path(build.path), job, arguments)], jobs=1, timeout=self._timeout)
        value: T | None = finished.answer.value if finished.answer else None
        return value

    def command(self, words: Sequence[object], **environment: str) -> Ended:
        command = list(map(str, words))
        # The command takes the place of the child, so the task is never read.
        (finished,) = self._pool.run(
            [OpenLibrary(None)],
            jobs=1,
            timeout=self._timeout,
            wrap=lambda child, folder: (command, environment),
        )
        status = finished.exit.returncode
        how = (
            f"timed out after {self._timeout:g} s" if finished.exit.timed_out else linux.describe_exit(status)
        )
        return Ended(status, how, finished.output)
