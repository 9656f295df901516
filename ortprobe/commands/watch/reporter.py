"""Gives results while the processes run: at each interval, and to whoever asks for a snapshot."""

from __future__ import annotations

import importlib
import math
import time
from collections.abc import Callable, Sequence

from ortprobe.commands.watch.process_table import ProcessTable
from ortprobe.ledger.requests import Requests
from ortprobe.report.data import Result
from ortprobe.system.imports import importing

Interim = Callable[[list[Result]], None]

# Short programs get a timeline too, and a server is sampled at a cost that does not show.
_FASTEST_SAMPLE, _SLOWEST_SAMPLE = 0.01, 0.25


class Reporter:
    """`imports` are modules that will be needed later. It imports them in place of its first waits."""

    def __init__(
        self,
        processes: ProcessTable,
        requests: Requests,
        interim: Interim,
        interval: float | None,
        imports: Sequence[str] = (),
    ) -> None:
        self._imports = list(imports)
        self._processes = processes
        self._requests = requests
        self._interim = interim
        self._interval = interval or math.inf
        self._began = time.monotonic()
        self._due = self._began + self._interval

    def attend(self) -> float:
        """Does what is due. Returns the seconds until the processes should be looked at again."""
        self._requests.answer(self._processes.running)
        if time.monotonic() >= self._due:
            self._interim(self._processes.so_far())
            # Counted from the end, so that a slow scan cannot keep the processes paused all the time.
            self._due = time.monotonic() + self._interval
        if self._imports:
            with importing():
                importlib.import_module(self._imports.pop(0))
            return 0
        now = time.monotonic()
        return min(max((now - self._began) / 50, _FASTEST_SAMPLE), _SLOWEST_SAMPLE, self._due - now)
