"""Follows the ledgers of a watched command's processes, and keeps the results of those that have ended."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ortprobe.commands.watch.descendants import Descendants
from ortprobe.commands.watch.image import Image
from ortprobe.commands.watch.watcher_process import News
from ortprobe.contract.pairs import Pair
from ortprobe.errors import UsageError
from ortprobe.ledger import run_folder
from ortprobe.ledger.file import LedgerFile, PairSightings
from ortprobe.ledger.folder import ledger_files, pid_of
from ortprobe.ledger.keeper import Keeper
from ortprobe.measure.other_process import Ending
from ortprobe.measure.service import ServiceMeter
from ortprobe.report.alike import AlikeResults
from ortprobe.report.data import Report, Result
from ortprobe.report.memory import Service, Usage
from ortprobe.report.suppressions import Suppression
from ortprobe.system import linux
from ortprobe.system.out_of_memory import MemoryGroup, membership_of

# So many ended processes may hold on to their memory while they wait for a scan. Further ones get none.
BACKLOG = 32
# The service is not asked more often whether a measurement is due, as that takes a look at every process.
_SERVICE_SECONDS = 0.05
_EVERYTHING = np.iinfo(np.uint32).max


@dataclass
class _Estate:
    """What the children that outlived a process have released of its handles, by type.

    A daemon's parent makes handles, forks and exits. They are then the child's to release.
    """

    released: NDArray[np.uint32] | int = 0
    ending: Ending | None = None


class ProcessTable:
    """A ledger is deleted as soon as it has been judged, so disk use follows the live processes.

    `supervisor` is the id of the command's parent, and `opener` opens a process's memory with its help.
    Without a supervisor, ortprobe has attached to one process. `group` is the command's cgroup.
    """

    def __init__(
        self,
        directory: Path,
        pairs: Sequence[Pair],
        suppressions: Sequence[Suppression] = (),
        supervisor: int | None = None,
        opener: Callable[[int], int] = linux.open_memory,
        descendants: Descendants | None = None,
        group: MemoryGroup | None = None,
    ) -> None:
        self._directory, self._suppressions = directory, suppressions
        self._supervisor, self._opener = supervisor, opener
        self._descendants = descendants or Descendants(supervisor or os.getpid())
        self._group = group or MemoryGroup.of_this_process()
        self._newest_group = self._group
        self._meter = ServiceMeter(supervisor, opener, self._read_usage) if supervisor else None
        self._service_due, self._has_result = 0.0, False
        self._began = time.monotonic()
        self._news = News()
        self._live: list[Image] = []
        self._returncodes: dict[Image, int] = {}
        self._estates: dict[Image, _Estate] = {}
        self._unreadable: dict[Path, str] = {}
        self._ended = AlikeResults()
        self.sightings = PairSightings(pairs)
        self.seen = 0

    @property
    def any_live(self) -> bool:
        return bool(self._live)

    def update(self, ask_for_news: Callable[[], News] = News) -> News:
        """Answers the processes, samples those that run, and judges some that have ended."""
        # In this order: the news has the status of each child that is gone, and each has a ledger by then.
        reaped = [image for image in self._live if image.is_reaped]
        self._news = ask_for_news()
        for group in self._groups():
            group.look()
        self._discover()
        newest = {image.pid: image for image in self._live}
        for pid, returncode in self._news.returncodes.items():
            if pid in newest:
                self._returncodes[newest[pid]] = returncode
        replaced = [image for image in self._live if newest[image.pid] is not image or image.is_replaced]
        self._attend(set(replaced))
        over = dict.fromkeys([*reaped, *self._returncodes, *replaced])
        for image in list(over)[:BACKLOG]:
            self._close(image, is_replaced=image in replaced)
        self._settle_estates()
        return self._news

    def _measure_service(self) -> None:
        """Comes between the readings of processes, since a service may not last as long as all of those."""
        if self._meter and time.monotonic() >= self._service_due:
            self._meter.measure_if_due(self._usages(), has_several=self._has_result)
            self._service_due = time.monotonic() + _SERVICE_SECONDS

    def _usages(self, ledgers: Collection[str] = ()) -> dict[int, Usage | None]:
        wanted = (image for image in self._live if image.ledger.path.name in ledgers or not ledgers)
        return {image.holder: image.usage for image in wanted if image.ledger.used and image.holds_memory}

    def _read_usage(self, pid: int) -> Usage | None:
        return next((image.read_usage() for image in self._live[::-1] if image.holder == pid), None)

    def _service(self, ledgers: Collection[str] = ()) -> Service | None:
        service = self._meter.now(self._usages(ledgers), only_these=bool(ledgers)) if self._meter else None
        return service and replace(service, limit=self.limit)

    def peak_service(self, results: Sequence[Result]) -> Service | None:
        """What the final report with these `results` says about the processes together."""
        peak = self._meter.peak if self._meter else None
        is_several = peak and max(peak.processes or 0, sum(result.processes for result in results)) > 1
        return replace(peak, limit=self.limit) if peak and is_several else None

    @property
    def limit(self) -> int | None:
        """That of the newest process's cgroup. A launcher may have moved it out of the command's."""
        return self._newest_group.limit

    @property
    def has_backlog(self) -> bool:
        """Whether the next update has work to do, even if nothing happens until then."""
        return any(image.is_reaped for image in self._live)

    def look_for_unseen(self) -> bool:
        """Returns whether a process without the tracer has appeared, which may soon load ORT."""
        return self._supervisor is not None and self._descendants.look_if_due(self._recorded())

    def _recorded(self) -> set[int]:
        return {image.pid for image in self._live}

    def _attend(self, replaced: Collection[Image]) -> None:
        ended = dict.fromkeys(image for image in self._live if image in replaced or image.has_ended)
        waiting = sum(image.holds_memory for image in ended) + sum(
            image.ledger.is_waiting for image in self._live
        )
        if any(image.holds_memory for image in ended):
            self._service_due = 0.0  # it may have ended at the peak
        for image in self._live:
            self._measure_service()
            if image in ended:
                image.let_go(in_a_hurry=waiting > BACKLOG)
            elif image.ledger.is_waiting:
                image.answer(self._suppressions, in_a_hurry=waiting > BACKLOG)
            else:
                image.sample()

    def _answer_waiting(self) -> None:
        """Answers the processes that wait to exit, which their parent may kill if that takes long."""
        waiting = [image for image in self._live if image.ledger.is_waiting and not image.has_ended]
        for image in waiting:
            image.answer(self._suppressions, in_a_hurry=len(waiting) > BACKLOG)

    def _discover(self) -> None:
        self._unreadable.clear()
        known = {image.ledger.path for image in (*self._live, *self._estates)}
        for path in ledger_files(self._directory):
            try:
                if path not in known:
                    self._add(LedgerFile(path))
            except UsageError as error:
                self._unreadable[path] = error.problem  # it may be half made: try again next time

    def _add(self, ledger: LedgerFile) -> None:
        keeper = Keeper(ledger, self._supervisor, self._opener)
        membership = membership_of(ledger.pid) or self._group.membership
        known = (group for group in self._groups() if group.membership == membership)
        group = self._newest_group = next(known, None) or MemoryGroup(membership)
        self._live.append(
            Image(self.seen, ledger, keeper, group, self._now, attached=self._supervisor is None)
        )
        self.seen += 1

    def _groups(self) -> set[MemoryGroup]:
        return {self._group, *(image.group for image in self._live)}

    def _now(self) -> float:
        return round(time.monotonic() - self._began, 3)

    def _close(self, image: Image, *, is_replaced: bool = False) -> None:
        self._live.remove(image)
        returncode = self._returncodes.pop(image, None)
        image.let_go()
        ending = image.close(None if is_replaced else returncode, asked_to_stop=self._news.asked_to_stop)
        if not is_replaced:
            run_folder.forget(self._directory, image.pid)
            ending = ending if image.pid in self._news.killed else image.note_kill(ending)
        # The supervisor learns the status only of orphans.
        if returncode is not None:
            self._bequeath(image, ending)
        if image.ledger.forked_while_holding_handles:
            self._estates.setdefault(image, _Estate()).ending = ending
        else:
            self._keep_result(image, ending)

    def _bequeath(self, heir: Image, ending: Ending) -> None:
        """Credits the parent of an orphan. One that was stopped had no chance to release anything."""
        header = heir.ledger.header
        released = header["inherited_releases"] if heir.ledger.finished and not ending.signal else _EVERYTHING
        for parent in (*self._live, *self._estates):
            if parent.pid == header["inherits_from"]:
                estate = self._estates.setdefault(parent, _Estate())
                estate.released = np.maximum(estate.released, released)

    def _settle_estates(self, *, at_last: bool = False) -> None:
        """Judges each parent that has ended and has no heir left.

        `at_last`, heirs that still run get everything.
        """
        waiting = [
            (parent, estate, estate.ending) for parent, estate in self._estates.items() if estate.ending
        ]
        if not waiting:
            return
        has_idle_fork = self._descendants.look(self._recorded())
        self._discover()
        parents = {int(image.ledger.header["inherits_from"]) for image in self._live}
        for parent, estate, ending in waiting:
            has_heir = has_idle_fork or parent.pid in parents
            if at_last or not has_heir or len(self._estates) > BACKLOG:
                estate.released = _EVERYTHING if has_heir else estate.released
                self._keep_result(parent, ending)

    def _keep_result(self, image: Image, ending: Ending) -> None:
        self.sightings.look_in(image.ledger)
        if estate := self._estates.pop(image, None):
            with suppress(UsageError), image.ledger.reading():  # judging reports a damaged ledger
                image.ledger.hand_over(estate.released)
        if image.ledger.used or self._supervisor is None:
            self._has_result = True
            self._ended.add(image.order, image.result(ending), alone=image.pid == self._news.command)
        image.discard()

    def running(self, ledgers: Collection[str] = ()) -> Report:
        """How things stand in the processes that have not ended, or in those with these `ledgers`."""
        results = [*self._running(ledgers).values(), *([] if ledgers else self._descendants.unseen.values())]
        return Report(results, service=self._service(ledgers))

    def so_far(self) -> Report:
        """The results of the running processes and of those that have ended, oldest first."""
        return Report(self._in_order(self._running()), service=self._service())

    def finish(self) -> list[Result]:
        """One result for each process image that used ONNX Runtime, oldest first."""
        running = self._running()
        for image in list(self._live):
            self.sightings.look_in(image.ledger)
            if image.order not in running and image.has_ended:
                self._close(image)
            else:
                image.leave()
        self._settle_estates(at_last=True)
        if self._supervisor is not None:
            running = {
                order: replace(each, error="the process is still running") for order, each in running.items()
            }
        unrecorded = [
            Result("unrecorded", error=problem, pid=pid_of(path) or None)
            for path, problem in self._unreadable.items()
        ]
        return [*self._in_order(running), *unrecorded]

    def _in_order(self, running: dict[int, Result]) -> list[Result]:
        results = [result for _, result in sorted((running | self._ended.by_order()).items())]
        return [*results, *self._descendants.unseen.values()]

    def _running(self, ledgers: Collection[str] = ()) -> dict[int, Result]:
        self._discover()
        results = {}
        for image in self._live:
            self._answer_waiting()
            is_wanted = image.ledger.path.name in ledgers or not ledgers
            if is_wanted and (image.ledger.used or self._supervisor is None) and not image.has_ended:
                result = image.result(None)
                # One that has ended meanwhile is judged at the next update, with its exit status.
                if not image.has_ended:
                    results[image.order] = result
        linux.return_free_memory()
        return results
