"""The one probe function of a sweep's child process. It runs a job under a watchdog, and keeps a journal."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ortprobe.commands.sweep import journal
from ortprobe.commands.sweep.calls import probe_calls
from ortprobe.commands.sweep.plan import Job, probe_function
from ortprobe.commands.sweep.watchdog import Watchdog
from ortprobe.ledger import attach
from ortprobe.probes.fixture import Steps
from ortprobe.probes.runner.scripts import as_step
from ortprobe.probes.settings import Settings

if TYPE_CHECKING:
    from ortprobe.runtime import Runtime

# The sweep's own calls take milliseconds and wait for nothing outside the process.
_OWN_ASLEEP, _OWN_BUSY = 5, 10
# A user's provider may wait for a device, and a user's model may compute for as long as it likes.
_USERS_ASLEEP = 30


@dataclass(frozen=True)
class Order(Settings):
    """The settings that carry a job to the child. `is_slowed`: it runs under valgrind."""

    job: Job | None = None
    is_slowed: bool = False


class _Observer:
    def __init__(self, writer: journal.Writer, watchdog: Watchdog) -> None:
        self._write, self._watchdog = writer.write, watchdog
        self._tracer = attach()
        self._errors: dict[str, str | None] = {}
        self._live = 0

    @contextmanager
    def case(self, name: str) -> Iterator[None]:
        self._watchdog.moved_on()
        self._write("begin", name)
        yield
        before, self._live = self._live, sum(self._tracer.totals())
        self._write("end", name, self._live - before)

    def not_called(self, function: str, reason: str) -> None:
        self._write("not-called", function, reason)

    def outcome(self, function: str, error: str | None) -> None:
        """Keeps the first error, which is the usual call's, until a call succeeds."""
        if function not in self._errors or (error is None and self._errors[function] is not None):
            self._errors[function] = error
            self._write("outcome", function, error)


def probe(ort: Runtime, order: Order) -> Steps:
    job, directory = order.job, attach().directory
    assert job is not None and directory is not None
    writer = journal.Writer(directory)
    if job.is_own:  # a user's paths may be relative
        os.chdir(tempfile.gettempdir())
    busy = _OWN_BUSY if job.is_own and not order.is_slowed else None
    asleep = _OWN_ASLEEP if job.is_own else _USERS_ASLEEP
    with Watchdog(asleep, busy, lambda how: writer.write("hang", how)) as watchdog:
        if job.probe is None:
            yield from probe_calls(ort, job.cases, _Observer(writer, watchdog))
            return
        with as_step(probe_function(job.probe), job.probe, ort, order) as step:

            def watched() -> None:
                watchdog.moved_on()
                step()

            yield watched
