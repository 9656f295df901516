"""Opens another process's memory, which a keeper holds after a sudden end: see native/ledger/keeper.h."""

from __future__ import annotations

import errno
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from ortprobe.ledger.file import LedgerFile
from ortprobe.ledger.folder import ledger_of
from ortprobe.ledger.scan import ScanError
from ortprobe.system import linux
from ortprobe.system.permission import obstacle
from ortprobe.system.process import ProcessMemory
from ortprobe.system.tracer_library import KEEPER

# The keeper's descriptor for the process whose memory it keeps.
_PIDFD = 1
_DYING_SECONDS = 10.0


class Keeper:
    """The memory of a ledger's process. Closing this ends the keeper, and so lets the memory go.

    `ancestor` is the process that has adopted the keeper, and `opener` is as for `ProcessMemory`.
    """

    def __init__(
        self,
        ledger: LedgerFile,
        ancestor: int | None = None,
        opener: Callable[[int], int] = linux.open_memory,
    ) -> None:
        self._ledger, self._ancestor, self._opener = ledger, ancestor or os.getpid(), opener
        self._process: psutil.Process | None = None
        self._memory: ProcessMemory | None = None
        self._pidfd: int | None = None
        self._was_dismissed = False
        self._refusal: str | None = None

    def _find(self) -> psutil.Process | None:
        pid = int(self._ledger.header["keeper"])
        if pid and not (self._process and self._process.pid == pid):
            # The program could have written any number there, or one from a PID namespace of its own.
            with suppress(psutil.Error, OSError, OverflowError):
                process = psutil.Process(pid)
                if process.name() == KEEPER and self._is_ours(process):
                    self._process = process
        return self._process

    def _is_ours(self, keeper: psutil.Process) -> bool:
        """A sandbox may not let the ancestor adopt it. It is then known by the ledger that it maps."""
        if self._ancestor in (each.pid for each in keeper.parents()):
            return True
        ledger = ledger_of(keeper.pid)
        return ledger is not None and ledger.name == self._ledger.path.name

    def memory(self, *, alive: bool = False) -> ProcessMemory:
        """The memory. A process that is `alive` needs no keeper. Raises `ScanError` if it cannot be read."""
        keeper = self._find()
        if self._memory is None and (source := self._ledger.pid if alive else keeper and keeper.pid):
            try:
                self._memory = ProcessMemory(source, self._opener)
            except PermissionError:
                raise ScanError(self._why_refused()) from None
            except (FileNotFoundError, ProcessLookupError):
                raise ScanError(self._why_missing()) from None
            except OSError as error:
                raise ScanError(f"it cannot be read ({error.strerror})") from None
        with suppress(OSError):
            if self._memory and keeper:
                self._memory.follow(keeper.pid)
        if not (self._memory and self._memory.resident()[0] and (alive or keeper)):
            raise ScanError(self._why_missing())
        return self._memory

    def _why_refused(self) -> str:
        """A keeper has the user that the process had at its first call, so the process itself tells more."""
        if not (self._refusal and linux.has_ended(self._ledger.pid)):
            keeper = self._process if linux.has_ended(self._ledger.pid) else None
            self._refusal = "; ".join(obstacle(keeper.pid if keeper else self._ledger.pid, as_ancestor=True))
        return self._refusal

    def _why_missing(self) -> str:
        error = int(self._ledger.header["keeper_error"])
        if error == errno.EISCONN:
            return "an attach does not keep the memory of a process that ends"
        if error == errno.ENOTSUP:
            return "it cannot be kept under valgrind, or for a process that adopts orphans"
        if error:
            return f"the process that keeps it could not be started ({os.strerror(error)})"
        return self._refusal or "it was gone before it could be read, with the process that keeps it"

    def has_outlived_program(self) -> bool:
        """Whether the process has replaced its program while the keeper still has the old one's memory."""
        with suppress(OSError):
            if keeper := self._find():
                return linux.have_different_programs(keeper.pid, self._ledger.pid)
        return False

    @property
    def has_outlived_process(self) -> bool:
        """Whether it was still there to be dismissed. The out-of-memory killer would have taken it too."""
        return self._was_dismissed

    def follow_process(self) -> None:
        """Lets `saw_sigkill` work for a process that has no keeper."""
        with suppress(OSError):
            self._pidfd = os.pidfd_open(self._ledger.pid)

    def saw_sigkill(self) -> bool:
        """Whether the process is known to have died of SIGKILL.

        It must have been reaped, and the keeper dismissed.
        """
        return self._pidfd is not None and linux.wait_status(self._pidfd) == signal.SIGKILL

    def dismiss(self, *, wait: bool = False) -> None:
        """Ends the keeper. With `wait`, it no longer has the memory when this returns."""
        with suppress(psutil.Error):
            if keeper := self._find():
                with suppress(OSError):
                    self._pidfd = self._pidfd or linux.reopen(keeper.pid, _PIDFD)
                    self._was_dismissed = True
                keeper.kill()
                deadline = time.monotonic() + _DYING_SECONDS
                while wait and keeper.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.0005)

    def close(self) -> None:
        self.dismiss()
        if self._memory:
            self._memory.close()
        if self._pidfd is not None:
            os.close(self._pidfd)
        self._memory = self._pidfd = None
