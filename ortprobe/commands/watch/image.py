"""One program in one watched process: samples it, answers what it asks, and judges it."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace

import psutil

from ortprobe.commands.watch import regions
from ortprobe.commands.watch.attached import after_attach, since_attach
from ortprobe.errors import UsageError
from ortprobe.ledger import layout
from ortprobe.ledger.file import LedgerFile
from ortprobe.ledger.folder import ledger_of
from ortprobe.ledger.keeper import Keeper
from ortprobe.ledger.scan import ScanError
from ortprobe.measure.kills import Kill, with_kill
from ortprobe.measure.memory_log import MemoryLog, Timeline
from ortprobe.measure.other_process import Ending, has_crashed, judge_watched
from ortprobe.measure.scanning import Scanned, Scanner
from ortprobe.report.command_line import process_result
from ortprobe.report.data import Phase, Point, Result
from ortprobe.report.memory import Usage
from ortprobe.report.suppressions import Suppression
from ortprobe.system import executables, linux
from ortprobe.system.out_of_memory import MemoryGroup
from ortprobe.system.symbols.lines import sparing_memory

# A signal reaches a thread as soon as that runs. One that it has not reached by then is taken to run on.
_PARKING_SECONDS = 0.2
_FAILED = Scanned(refusal="the scan failed")
_NO_TIME = Scanned(refusal="processes ended faster than ortprobe could scan them")


class Image:
    """A process that calls exec has several images, one after another.

    `order` is its place among the results, and `clock` gives the seconds since the watch began.
    `attached`: the process was running before, has no keeper, and is meant to go on.
    """

    def __init__(
        self,
        order: int,
        ledger: LedgerFile,
        keeper: Keeper,
        group: MemoryGroup,
        clock: Callable[[], float],
        *,
        attached: bool,
    ) -> None:
        self.order, self.ledger, self.pid = order, ledger, ledger.pid
        self._keeper, self._clock, self._attached = keeper, clock, attached
        self.group = group
        self._has_asked_to_end = False
        self._alive_at = time.monotonic()
        self._kill: Kill | None = None
        self._scanner = Scanner(ledger, keeper)
        self._first_seen = self._last_seen = clock()
        self._recording = os.urandom(8).hex()
        self._timeline: Timeline[Point] = Timeline()
        self._memory: MemoryLog | None = None
        # The scan of the memory as it was at the end, once there is one.
        self._last_scan: Scanned | None = None
        # How many API calls it had made when it last called exec, which may have failed.
        self._calls_at_exec: int | None = None
        self.holds_memory = True
        self._kept_code = ExitStack()
        self._process: psutil.Process | None = None
        with suppress(psutil.Error):
            self._process = psutil.Process(self.pid)
        if attached:
            keeper.follow_process()

    @property
    def is_reaped(self) -> bool:
        """Whether the process has ended, and its parent has been told how."""
        return not (self._process and self._process.is_running())

    @property
    def has_ended(self) -> bool:
        """Whether the process has ended, or does nothing any more but wait for its end."""
        is_exiting = self._last_scan is not None and self._calls_at_exec is None
        return is_exiting or not self.holds_memory or self.is_reaped or linux.has_ended(self.pid)

    @property
    def is_replaced(self) -> bool:
        """Whether the process has gone on to another program."""
        if self._calls_at_exec is None and not self._attached:
            return self._keeper.has_outlived_program()
        try:
            ledger = ledger_of(self.pid)
        except OSError:  # a setuid program cannot be looked at
            ledger = None
        return not (ledger and ledger.name == self.ledger.path.name)

    @property
    def holder(self) -> int:
        """The id of the process that has its memory: its own, or after its end the keeper's."""
        return int(self.ledger.header["keeper"]) if linux.has_ended(self.pid) else self.pid

    @property
    def usage(self) -> Usage | None:
        """Its memory when that was last read."""
        return self._memory.usage if self._memory else None

    def read_usage(self) -> Usage | None:
        if not self.has_ended:
            self._read_memory(MemoryLog.read, alive=True)
        return self.usage

    def sample(self) -> None:
        """Adds a point to the timelines of a process that runs."""
        rss = None
        with suppress(psutil.Error):
            rss = self._process and self._process.memory_info().rss
        self._alive_at = time.monotonic()
        self._add_point("run", rss or None)
        self._read_memory(MemoryLog.read_if_due, alive=True)

    def _add_point(self, phase: Phase, rss: int | None) -> None:
        self._last_seen = self._clock()
        self._timeline.add(Point(self._last_seen, phase, *self.ledger.totals(), rss))

    def _read_memory(self, read: Callable[[MemoryLog, float], None], *, alive: bool) -> None:
        """The first reading also opens the memory, which a program that drops privileges closes to us."""
        with suppress(ScanError, UsageError), self.ledger.reading():  # judging reports either
            memory = self._keeper.memory(alive=alive)
            has_past = self._attached or bool(self.ledger.header["inherits_from"])
            self._memory = self._memory or MemoryLog(
                self.ledger, memory, has_past=has_past, with_tensors=True
            )
            read(self._memory, self._clock())

    def answer(self, suppressions: Sequence[Suppression], *, in_a_hurry: bool) -> None:
        """Does what threads of the process are waiting for.

        `in_a_hurry` leaves out all that can be left out.
        """
        for request in filter(self.ledger.is_asking, range(layout.REQUEST_KINDS)):
            text = None
            with suppress(UsageError), self.ledger.reading():  # judging reports a damaged ledger
                if request == layout.REQUEST_REGION:
                    text = regions.answer(self.ledger, suppressions)
                elif request == layout.REQUEST_KEEP_CODE:
                    executables.keep_temporary_code(self.pid, self._kept_code)
                elif request in (layout.REQUEST_EXIT, layout.REQUEST_EXEC):
                    self._before_end(is_exec=request == layout.REQUEST_EXEC, in_a_hurry=in_a_hurry)
                elif not in_a_hurry:
                    self._before_shutdown(is_python=request == layout.REQUEST_PYTHON_SHUTDOWN)
            self.ledger.answer(request, text)

    def _before_shutdown(self, *, is_python: bool) -> None:
        """Notes what the program holds, before its exit handlers or its interpreter let go of that."""
        self._read_memory(MemoryLog.read_end, alive=True)
        self.sample()
        if is_python:
            self._scanner.note_held_handles()

    def _before_end(self, *, is_exec: bool, in_a_hurry: bool) -> None:
        """Scans the memory, and sees to it that nothing holds on to it afterwards."""
        self._has_asked_to_end = True
        try:
            self._calls_at_exec = self.ledger.calls() if is_exec else None
            if not in_a_hurry:
                self._read_memory(MemoryLog.read, alive=True)
            waiting = 1 if is_exec else self._wait_until_parked()
            self._last_scan = self._scan_at_end(waiting, in_a_hurry=in_a_hurry)
        finally:
            self._keeper.dismiss(wait=True)

    def _threads(self) -> int:
        with suppress(OSError):
            return int(linux.status_field(self.pid, "Threads") or 0)
        return 0

    def _wait_until_parked(self) -> int:
        """How many threads stand still, the exiting one included."""
        deadline = time.monotonic() + _PARKING_SECONDS
        while (
            waiting := int(self.ledger.header["parked"]) + 1
        ) < self._threads() and time.monotonic() < deadline:
            time.sleep(0.001)
        return waiting

    def _scan_at_end(self, waiting_threads: int, *, in_a_hurry: bool) -> Scanned:
        """`waiting_threads` is 0 for a process that is dead."""
        if not self._scanner.is_worth_a_scan():
            return Scanned()
        if in_a_hurry:
            return _NO_TIME
        if 0 < waiting_threads < self._threads():
            return self._scanner.running(waiting_threads=waiting_threads)
        return self._scanner.at_rest(alive=waiting_threads > 0)

    def let_go(self, *, in_a_hurry: bool = False) -> None:
        """Scans what the keeper has of a program that has ended, unless that is done.

        Then frees the memory.
        """
        if not self.holds_memory:
            return
        self.holds_memory = False
        with suppress(UsageError), self.ledger.reading():  # judging reports a damaged ledger
            if self._calls_at_exec not in (None, self.ledger.calls()):
                self._last_scan = None
            if self._last_scan is None and self.ledger.used:
                self._last_scan = _FAILED
                if not in_a_hurry:
                    self._read_memory(MemoryLog.read_remains, alive=False)
                if not has_crashed(self.ledger, Ending(signal=self.ledger.crash_signal)):
                    self._last_scan = self._scan_at_end(0, in_a_hurry=in_a_hurry)
        self._keeper.dismiss()

    def leave(self) -> None:
        """Leaves a process that runs on without a keeper."""
        self._keeper.dismiss(wait=True)

    def close(self, returncode: int | None, *, asked_to_stop: bool) -> Ending:
        """Closes its files, and says how it ended. Only the parent of a process learns its `returncode`."""
        if returncode is None:
            ending = Ending(signal=signal.SIGKILL if self._keeper.saw_sigkill() else self.ledger.crash_signal)
        else:
            ending = Ending(exit_code=returncode) if returncode >= 0 else Ending(signal=-returncode)
        self._add_point("exit", None)
        self._keeper.close()
        return replace(ending, asked_to_stop=asked_to_stop)

    def discard(self) -> None:
        """Lets go of what was kept for judging it."""
        self._kept_code.close()
        self.ledger.path.unlink(missing_ok=True)

    def note_kill(self, ending: Ending) -> Ending:
        """Decides whether it was killed, and by whom. Returns the ending with what that has added.

        The out-of-memory killer also takes the keeper, and with it the status of another process's child.
        """
        has_vanished = ending.exit_code is None and not (
            ending.signal or self._has_asked_to_end or self.ledger.finished
        )
        if ending.signal != signal.SIGKILL and not has_vanished:
            return ending
        by_kernel = self.group.has_killed(self._alive_at)
        if has_vanished and (self._keeper.has_outlived_process or not by_kernel):
            return ending
        self._kill = Kill(by_kernel, self.group.limit)
        return replace(ending, signal=signal.SIGKILL)

    def result(self, ending: Ending | None) -> Result:
        """Judges it. Without an `ending` it is still running, and is scanned now."""
        try:
            with self.ledger.reading(), sparing_memory() if ending is None else nullcontext():
                result = self._judge(ending)
        except (
            Exception
        ) as error:  # a ledger that its program has scribbled on must not cost the others' results
            problem = (
                error.problem if isinstance(error, UsageError) else f"cannot judge the ledger: {error!r}"
            )
            result = replace(process_result(self.ledger.arguments, self.pid), error=problem)
        if self._attached:
            result = after_attach(
                result, has_called=self.ledger.used, vanished=not (ending is None or self.ledger.finished)
            )
        with suppress(UsageError), self.ledger.reading():  # judging has reported a damaged ledger
            result = with_kill(result, self.ledger, self._kill, self.group.limit)
        return replace(
            result,
            timeline=self._timeline.points(),
            seconds=round(self._last_seen - self._first_seen, 3),
            recording=self._recording,
            running=ending is None,
        )

    def _judge(self, ending: Ending | None) -> Result:
        if ending is None:
            self._read_memory(MemoryLog.read, alive=True)
            self.sample()
            scanned = self._scanner.running()
        else:
            scanned = Scanned() if has_crashed(self.ledger, ending) else self._last_scan or Scanned()
        readings = self._memory.readings() if self._memory else None
        if readings and self._attached:
            readings = since_attach(readings)
        return judge_watched(self.ledger, scanned, ending, readings)
