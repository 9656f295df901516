"""The one probe function of a sweep's child, and the journal of what that child tells as it goes."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ortprobe.commands.sweep.calls import probe_calls
from ortprobe.commands.sweep.plan import Job, probe_function
from ortprobe.ledger import attach
from ortprobe.probes.child import as_step
from ortprobe.probes.fixture import Steps
from ortprobe.probes.settings import Settings
from ortprobe.system.child import change_limits, tell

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
    """Tells the parent about each case as it happens, since the next one may crash."""

    def __init__(self) -> None:
        self._tracer = attach()
        self._errors: dict[str, str | None] = {}
        self._live = 0

    @contextmanager
    def case(self, name: str) -> Iterator[None]:
        tell(("begin", name))
        yield
        before, self._live = self._live, sum(self._tracer.totals())
        tell(("end", name, self._live - before))

    def not_called(self, function: str, reason: str) -> None:
        tell(("not-called", function, reason))

    def outcome(self, function: str, error: str | None) -> None:
        """Keeps the first error, which is the usual call's, until a call succeeds."""
        if function not in self._errors or (error is None and self._errors[function] is not None):
            self._errors[function] = error
            tell(("outcome", function, error))


def probe(ort: Runtime, order: Order) -> Steps:
    """Runs the order's job, with limits that end a hang in it."""
    job = order.job
    assert job is not None
    if job.is_own:  # a user's paths may be relative
        os.chdir(tempfile.gettempdir())
    busy = _OWN_BUSY if job.is_own and not order.is_slowed else None
    change_limits(asleep=_OWN_ASLEEP if job.is_own else _USERS_ASLEEP, busy=busy)
    try:
        if job.probe is None:
            yield from probe_calls(ort, job.cases, _Observer())
            return
        with as_step(probe_function(job.probe), job.probe, ort, order) as step:

            def told_step() -> None:
                tell(("step",))
                step()

            yield told_step
    finally:
        change_limits(asleep=None, busy=None)


@dataclass
class Journal:
    """What a child told of its cases.

    `gains` are the handles and bytes that each repetition of a case left. `errors` has None after a success.
    """

    in_progress: str | None = None
    gains: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    not_called: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str | None] = field(default_factory=dict)


def read_journal(messages: Sequence[tuple[Any, ...]]) -> Journal:
    journal = Journal()
    for message in messages:
        match message:
            case ["begin", name]:
                journal.in_progress = name
            case ["end", name, gain]:
                journal.in_progress = None
                journal.gains[name].append(gain)
            case ["not-called", function, reason]:
                journal.not_called[function] = reason
            case ["outcome", function, error]:
                journal.errors[function] = error
    return journal
