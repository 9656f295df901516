"""The keeper, which holds on to the memory of a process that has ended: see native/ledger/keeper.h."""

from __future__ import annotations

import errno
import fcntl
import os
import signal
import struct
from contextlib import suppress
from pathlib import Path

import psutil

from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.scan import ScanError
from ortprobe.system.process import ProcessMemory

NAME = "ortprobe-keeper"
_PIDFD_GET_INFO, _INFO_EXIT = 0xC040FF0B, 1 << 3


def is_keeper(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() == NAME
    return False


class Keeper:
    """Closing it ends the keeper, and so lets the memory go."""

    def __init__(self, ledger: Ledger, field: str = "keeper") -> None:
        self._ledger, self._field = ledger, field
        self._process: psutil.Process | None = None
        self._memory: ProcessMemory | None = None

    def _find(self) -> psutil.Process | None:
        if not self._process and self._ledger.header[self._field]:
            # The program could have written any number there, or one from a PID namespace of its own.
            with suppress(psutil.Error, OverflowError):
                process = psutil.Process(int(self._ledger.header[self._field]))
                if is_keeper(process) and psutil.Process() in process.parents():
                    self._process = process
        return self._process

    def memory(self) -> ProcessMemory:
        """Raises `ScanError` if it cannot be read."""
        if self._memory is None:
            process = self._find()
            if process is None:
                raise ScanError(self._why_missing())
            try:
                self._memory = ProcessMemory(process.pid)
            except PermissionError:
                raise ScanError(
                    "the system does not let ortprobe read it; see kernel.yama.ptrace_scope"
                ) from None
            except OSError:
                raise ScanError(self._why_missing()) from None
        return self._memory

    def before_shutdown(self) -> Keeper:
        """The keeper of the memory from before Python shut down. Most processes have none."""
        return Keeper(self._ledger, "copy_keeper")

    def _why_missing(self) -> str:
        error = int(self._ledger.header["keeper_error"])
        if error == errno.EISCONN:
            return "an attach does not keep the memory of a process that ends"
        if error == errno.ENOTSUP:
            return "it cannot be kept under valgrind, or for a process that adopts orphans"
        if error:
            return f"the process that keeps it could not be started ({os.strerror(error)})"
        return "it was gone, as after the out-of-memory killer"

    def has_outlived(self, pid: int) -> bool:
        """Whether that process has replaced its program. A new one has a new auxiliary vector."""
        with suppress(OSError):
            if process := self._find():
                kept, now = (Path(f"/proc/{each}/auxv").read_bytes() for each in (process.pid, pid))
                return bool(kept and any(now) and kept != now)
        return False

    def saw_sigkill(self) -> bool:
        """Whether the process is known to have died of SIGKILL, which Linux tells from 6.15."""
        info = bytearray(struct.pack("<Q56x", _INFO_EXIT))
        with suppress(OSError):
            if process := self._find():
                with open(f"/proc/{process.pid}/fd/1", "rb", buffering=0) as pidfd:
                    fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
        return bool(struct.unpack("<60xi", info)[0] == signal.SIGKILL)

    def close(self) -> None:
        if self._field == "keeper":
            self.before_shutdown().close()
        if self._memory:
            self._memory.close()
        if process := self._find():
            with suppress(psutil.Error):
                process.kill()
