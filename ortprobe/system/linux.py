"""What ortprobe needs from Linux and the standard library lacks: process controls, and resource limits."""

from __future__ import annotations

import ctypes
import math
import os
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ortprobe.text import signal_name

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# By the controller's name in /proc/self/cgroup, which is empty in version 2:
# the folder, the files with the limit and the usage, and the prefix of the totals in memory.stat.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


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


def available_memory() -> int:
    """The least that the machine, a container or a service's limit has left, in bytes."""
    import psutil

    membership = "0::/"
    with suppress(OSError):
        membership = Path("/proc/self/cgroup").read_text(errors="surrogateescape")
    return min([psutil.virtual_memory().available, *cgroup_room(membership, Path("/sys/fs/cgroup"))])


def cgroup_room(membership: str, root: Path) -> Iterator[int]:
    """What is left under each limit of this process's groups and their parents. Cached files can go."""
    for line in membership.splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_file, usage_file, prefix = _CGROUPS[controller]
        own = Path(group.lstrip("/"))
        for each in (own, *own.parents):
            folder = root / mount / each
            with suppress(OSError, ValueError):  # not visible in a container, or "max"
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                cached = 0
                with suppress(OSError):
                    stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    cached = sum(int(stat.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
                yield max(limit - usage + cached, 0)


def available_cpus() -> int:
    """How many CPUs this process may use. A container sees all the host's, and may use only its quota."""
    cpus = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = min(cpus, math.ceil(quota / period))
    return cpus


def status_field(task: int | str, name: str) -> str | None:
    """The first word of a field such as "VmHWM" in the status of a process, a thread, or "self"."""
    status = Path(f"/proc/{task}/status").read_bytes()
    found = re.search(rf"^{name}:\s*(\S+)".encode(), status, re.MULTILINE)
    return found[1].decode() if found else None
