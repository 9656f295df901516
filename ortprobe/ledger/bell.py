"""The page through which watched processes call their watcher: see native/ledger/watcher.h."""

from __future__ import annotations

import ctypes
import mmap
import os
import threading
import time
from pathlib import Path

from ortprobe.system import linux
from ortprobe.system.temporary import needing_room

# Several times within the patience of a waiting process.
_BEAT_SECONDS = 0.25


class _Page(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint32) for name in ("rings", "heartbeat", "last_beat"))


class Bell:
    """The bell of a folder of ledgers. `descriptor` becomes readable when it rings, once somebody listens."""

    def __init__(self, directory: Path) -> None:
        with needing_room(), open(directory / "bell", "w+b", buffering=0) as file:
            # A worker may run as another user. The folder's name is the secret.
            os.fchmod(file.fileno(), 0o666)
            file.write(bytes(_Page()))
            self._page = _Page.from_buffer(mmap.mmap(file.fileno(), 0))
        self.descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def close(self) -> None:
        self.declare_absent()
        os.close(self.descriptor)

    def declare_absent(self) -> None:
        """Tells the processes not to wait for an answer, until somebody listens again."""
        self._page.last_beat = self._page.heartbeat

    def ring(self) -> None:
        os.eventfd_write(self.descriptor, 1)

    def has_rung(self) -> bool:
        """Whether it has rung since this was last asked."""
        try:
            return os.eventfd_read(self.descriptor) > 0
        except BlockingIOError:
            return False

    def listen(self) -> None:
        """Passes rings on to `descriptor`, and tells the processes to wait for the calling thread."""
        self._page.heartbeat += 1
        clock = time.pthread_getcpuclockid(threading.get_ident())
        threading.Thread(target=self._listen, args=(clock,), daemon=True).start()

    def _listen(self, clock: int) -> None:
        heard, worked = self._page.rings, 0
        while True:
            linux.futex_wait(ctypes.addressof(self._page), heard, _BEAT_SECONDS)
            if heard != (heard := self._page.rings):
                self.ring()
            # Nobody should wait for a watcher that is blocked, as on a full pipe. A symbolizer works for it.
            if worked != (worked := time.clock_gettime_ns(clock)) or linux.descendants(os.getpid()):
                self._page.heartbeat += 1
