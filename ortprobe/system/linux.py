"""What the runner needs from Linux and the standard library lacks."""

from __future__ import annotations

import ctypes
import os
import signal
from collections.abc import Iterable

from ortprobe.text import signal_name

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    # A sandbox may refuse either option. Both only tighten clean-up, so the run goes on without them.
    ctypes.CDLL(None).prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


def die_with(parent: int) -> None:
    """Have the kernel kill this process when `parent` ends, however it ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def adopt_orphans(enabled: bool = True) -> None:
    """Become the parent of every descendant whose own parent ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, enabled)


def signal_descriptor(numbers: Iterable[int]) -> int:
    """A descriptor that is readable while one of these blocked signals is pending."""
    libc = ctypes.CDLL(None, use_errno=True)
    mask = ctypes.create_string_buffer(128)  # an empty sigset_t
    for number in numbers:
        libc.sigaddset(mask, number)
    descriptor: int = libc.signalfd(-1, mask, os.O_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "signalfd failed")
    return descriptor


def return_free_memory() -> None:
    """Give the system what malloc keeps free. Otherwise a scan's arrays would stay resident."""
    ctypes.CDLL(None).malloc_trim(0)


def describe_exit(returncode: int) -> str:
    """Word a return code, which is negative for a signal, to follow the name of a process."""
    if returncode >= 0:
        return f"exited with status {returncode}"
    return f"was killed by {signal_name(-returncode)}"
