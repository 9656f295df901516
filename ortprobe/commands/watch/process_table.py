"""Follows the ledgers of a watched command's processes, and judges each when its process ends."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ortprobe.commands.watch.fork_brake import ForkBrake
from ortprobe.errors import UsageError
from ortprobe.ledger import LedgerFile, ledger_files
from ortprobe.ledger.keeper import Keeper
from ortprobe.ledger.scan import ScanError
from ortprobe.ledger.vendor_pairs import PairSightings
from ortprobe.ledger.watches import ledger_of
from ortprobe.measure.attached import after_attach, without_application
from ortprobe.measure.memory_log import MemoryLog, Timeline
from ortprobe.measure.other_process import Ending, judge_running, judge_watched
from ortprobe.report.alike import AlikeResults
from ortprobe.report.data import Phase, Point, Result
from ortprobe.system import linux
from ortprobe.system.process import ProcessMemory

# With this many processes waiting to be judged, new forks wait too. One that ended before it was ever
# sampled then gets no memory parts, which are half the cost of judging it.
_BACKLOG = 32


@dataclass
class _Image:
    """One program in one process. A process that calls exec has several, one after another."""

    order: int
    ledger: LedgerFile
    keeper: Keeper
    process: psutil.Process | None
    first_seen: float
    timeline: Timeline[Point] = field(default_factory=Timeline)
    memory: MemoryLog | None = None
    recording: str = field(default_factory=lambda: os.urandom(8).hex())


class ProcessTable:
    """A ledger is deleted as soon as it has been judged, so disk use follows the live processes.

    `command` is the id of the process that was started, whose result never stands for others.
    `attached`: the process was running before, has no keeper, and is meant to go on.
    """

    def __init__(
        self,
        directory: Path,
        sightings: PairSightings,
        brake: ForkBrake | None = None,
        *,
        attached: bool = False,
    ) -> None:
        self._sightings, self._brake = sightings, brake
        self._attached = attached
        self._directory = directory
        self._began = time.monotonic()
        self._live: dict[Path, _Image] = {}
        self._unreadable: dict[Path, str] = {}
        self._ended = AlikeResults()
        self.seen = 0
        self.command: int | None = None

    @property
    def any_live(self) -> bool:
        return bool(self._live)

    def update(self, returncodes: Mapping[int, int]) -> None:
        """Sample the live processes and judge the ended ones, given the children just reaped, by pid."""
        self._discover()
        newest = {image.ledger.pid: path for path, image in self._live.items()}
        ended: dict[Path, Ending | None] = {}
        for path, image in self._live.items():
            pid = image.ledger.pid
            if newest[pid] != path or (pid not in returncodes and image.keeper.has_outlived(pid)):
                ended[path] = None
            elif pid in returncodes:
                code = returncodes[pid]
                ended[path] = Ending(exit_code=code) if code >= 0 else Ending(signal=-code)
            elif (
                image.process is None
                or not image.process.is_running()
                or (self._attached and not _still_records(image))
            ):  # an unreaped child still is
                ended[path] = None
            else:
                self._sample(image, "run")
        running = len(self._live) - len(ended)
        for path, ending in ended.items():
            if self._brake and len(ledger_files(self._directory)) - running >= _BACKLOG:
                self._brake.apply()
            self._close(path, ending)
        if self._brake:
            self._brake.release()

    def running(self, ledgers: Collection[str] = ()) -> list[Result]:
        """How things stand in the processes that have not ended, or in those with these `ledgers`."""
        return list(self._running(ledgers).values())

    def so_far(self) -> list[Result]:
        """The results of the running processes and of those that have ended, oldest first."""
        return [result for _, result in sorted((self._running() | self._ended.by_order()).items())]

    def finish(self) -> list[Result]:
        """One result for each process image that used ONNX Runtime, oldest first."""
        running = {
            order: result
            if self._attached
            else dataclasses.replace(result, error="the process is still running")
            for order, result in self._running().items()
        }
        for path, image in list(self._live.items()):
            self._sightings.look_in(image.ledger)
            if image.order not in running and is_defunct(image.process):
                self._close(path, None)
        results = [result for _, result in sorted((running | self._ended.by_order()).items())]
        return results + [_unrecorded(path, problem) for path, problem in self._unreadable.items()]

    def _running(self, ledgers: Collection[str] = ()) -> dict[int, Result]:
        self._discover()
        results = {}
        for path, image in self._live.items():
            if image.ledger.used and (not ledgers or path.name in ledgers) and not is_defunct(image.process):
                self._sample(image, "run")
                result = self._judge(image, None, running=True)
                # One that has ended meanwhile is judged at the next update, with its exit status.
                if not (result.error and is_defunct(image.process)):
                    results[image.order] = result
        linux.return_free_memory()
        return results

    def _discover(self) -> None:
        self._unreadable.clear()
        for path in ledger_files(self._directory):
            if path in self._live:
                continue
            try:
                ledger = LedgerFile(path)
            except UsageError as error:
                self._unreadable[path] = error.problem  # it may be half made: try again next time
                continue
            try:
                process = psutil.Process(ledger.pid)
            except psutil.Error:
                process = None
            self._live[path] = _Image(self.seen, ledger, Keeper(ledger), process, self._now())
            self.seen += 1

    def _now(self) -> float:
        return round(time.monotonic() - self._began, 3)

    def _sample(self, image: _Image, phase: Phase) -> None:
        rss = None
        if phase == "run" and image.process is not None:
            with suppress(psutil.Error):
                rss = image.process.memory_info().rss or None
            self._read_memory(image, now=False)
        with suppress(UsageError):  # judging will report a damaged ledger
            handles, size = image.ledger.totals()
            image.timeline.add(Point(self._now(), phase, handles, size, rss))

    def _read_memory(self, image: _Image, *, now: bool) -> None:
        """The keeper is opened early, since a program that drops privileges becomes unreadable."""
        with suppress(ScanError, UsageError), image.ledger.reading():  # judging will report either
            if image.memory is None:
                memory = ProcessMemory(image.ledger.pid) if self._attached else image.keeper.memory()
                image.memory = MemoryLog(image.ledger, memory)
            (image.memory.read if now else image.memory.read_if_due)(self._now())

    def _close(self, path: Path, ending: Ending | None) -> None:
        image = self._live.pop(path)
        self._sightings.look_in(image.ledger)
        if image.ledger.used:
            self._sample(image, "exit")
            result = self._judge(image, ending, running=False)
            self._ended.add(image.order, result, alone=result.pid == self.command)
        image.keeper.close()
        path.unlink(missing_ok=True)

    def _judge(self, image: _Image, ending: Ending | None, *, running: bool) -> Result:
        if running or image.memory or len(self._live) < _BACKLOG:
            self._read_memory(image, now=True)
        try:
            readings = image.memory.readings() if image.memory else None
            readings = without_application(readings) if readings and self._attached else readings
            result = (
                judge_running(image.ledger, readings)
                if running
                else judge_watched(image.ledger, image.keeper, ending, readings)
            )
        except Exception as error:  # a ledger that the program has scribbled on must not end the program
            problem = (
                error.problem if isinstance(error, UsageError) else f"cannot judge the ledger: {error!r}"
            )
            result = Result(image.ledger.command, error=problem, pid=image.ledger.pid)
        if self._attached:
            result = after_attach(result, vanished=not (running or image.ledger.finished))
        seconds = round(self._now() - image.first_seen, 3)
        return dataclasses.replace(
            result,
            timeline=image.timeline.points(),
            seconds=seconds,
            recording=image.recording,
            running=running,
        )


def _unrecorded(path: Path, problem: str) -> Result:
    """A ledger's name is a time, a dash and the process id."""
    pid = path.name.partition(".")[0].rpartition("-")[2]
    return Result("unrecorded", error=problem, pid=int(pid) if pid.isdecimal() else None)


def _still_records(image: _Image) -> bool:
    """For a process with no keeper: it has neither ended nor replaced its program."""
    with suppress(OSError):
        return not is_defunct(image.process) and ledger_of(image.ledger.pid) is not None
    return False


def is_defunct(process: psutil.Process | None) -> bool:
    try:
        return process is None or (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    except psutil.Error:
        return True
