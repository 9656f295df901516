"""Looks after the processes while they run, and gives results at each interval and to whoever asks."""

from __future__ import annotations

import math
import select
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ortprobe.commands.watch.descendants import Descendants
from ortprobe.commands.watch.live_outputs import LiveOutputs
from ortprobe.commands.watch.processes import ProcessTable
from ortprobe.commands.watch.watcher_process import SupervisorLink, Watched
from ortprobe.contract.pairs import Pair
from ortprobe.ledger.bell import Bell
from ortprobe.ledger.requests import Requests
from ortprobe.report.data import Report
from ortprobe.system.out_of_memory import MemoryGroup

# Short programs get a timeline too, and a server is sampled at a cost that does not show.
_FASTEST_SAMPLE, _SLOWEST_SAMPLE = 0.01, 0.25
# The pause between two samples is this part of the time since something last happened.
_SLOWING = 1 / 50


class Schedule:
    """Answers snapshots, and calls `interim` every `interval` seconds."""

    def __init__(
        self,
        processes: ProcessTable,
        requests: Requests,
        interim: Callable[[Report], None],
        interval: float | None,
    ) -> None:
        self._processes, self._requests, self._interim = processes, requests, interim
        self._interval = interval or math.inf
        self._last_event = time.monotonic()
        self._due = self._last_event + self._interval

    def look_more_often(self) -> None:
        self._last_event = time.monotonic()

    def attend(self) -> float:
        """Does what is due. Returns the seconds until the processes should be looked at again."""
        self._requests.answer(self._processes.running)
        if time.monotonic() >= self._due:
            self._interim(self._processes.so_far())
            # Counted from the end, so that slow scans do not follow one another without a break.
            self._due = time.monotonic() + self._interval
        if self._processes.has_backlog:
            return 0
        now = time.monotonic()
        pause = min(max((now - self._last_event) * _SLOWING, _FASTEST_SAMPLE), _SLOWEST_SAMPLE)
        return max(min(pause, self._due - now), 0)


def watch_until_over(
    supervisor: SupervisorLink,
    directory: Path,
    bell: Bell,
    requests: Requests,
    outputs: LiveOutputs,
    pairs: tuple[Pair, ...],
    descendants: Descendants,
    group: MemoryGroup,
) -> Watched:
    """All that the watcher's process does."""
    processes = ProcessTable(
        directory, pairs, outputs.suppressions, supervisor.pid, supervisor.open_memory, descendants, group
    )
    schedule = Schedule(processes, requests, outputs.interim, outputs.interval)
    poller = select.poll()
    for descriptor in (bell.descriptor, *requests.descriptors):
        poller.register(descriptor, select.POLLIN)
    with outputs:
        while not (news := processes.update(supervisor.news)).is_over or processes.has_backlog:
            if processes.look_for_unseen():
                schedule.look_more_often()
            poller.poll(schedule.attend() * 1000)
            if bell.has_rung():
                schedule.look_more_often()
        results = [
            replace(result, notes=[*result.notes, news.killed[result.pid]])
            if result.pid in news.killed
            else result
            for result in processes.finish()
        ]
    notes, service = list(processes.sightings.notes()), processes.peak_service(results)
    return Watched(results, notes, has_loaded_runtime=processes.seen > 0, service=service)
