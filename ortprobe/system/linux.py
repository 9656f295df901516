"""What ortprobe needs from Linux and the standard library lacks: process controls, and resource limits."""

from __future__ import annotations

import ctypes
import fcntl
import glob
import math
import os
import re
import signal
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ortprobe.errors import UsageError
from ortprobe.text import signal_name

# How servers are stopped.
STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})

_PIDFD_GET_INFO, _INFO_EXIT = 0xC040FF0B, 1 << 3
_CPUCLOCK_SCHED = 2
_SHORTEST_TICK = 1_000_000
_SYS_FUTEX, _FUTEX_WAIT, _FUTEX_WAKE = {"x86_64": 202, "aarch64": 98}, 0, 1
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


def is_stop(returncode: int) -> bool:
    """Whether a signal to stop ended a process. Shells and the JVM turn signal N into the status 128 + N."""
    return -returncode in STOP_SIGNALS or returncode - 128 in STOP_SIGNALS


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
    return min([psutil.virtual_memory().available, *cgroup_room(membership, cgroup_root())])


def cgroup_root() -> Path:
    """Where cgroups are mounted."""
    return Path(os.environ.get("ORTPROBE_CGROUPS") or "/sys/fs/cgroup")


def _limited_cgroups(membership: str, root: Path) -> Iterator[tuple[int, Path, str]]:
    """The limit, folder and controller of each of a process's groups, and their parents, that has one."""
    for line in membership.splitlines():
        _, controller, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for each in (own, *own.parents) if controller in _CGROUPS else ():
            mount, limit_file, *_ = _CGROUPS[controller]
            with suppress(OSError, ValueError):  # not visible in a container, or "max"
                yield int((root / mount / each / limit_file).read_text()), root / mount / each, controller


def cgroup_room(membership: str, root: Path) -> Iterator[int]:
    """What is left under each limit of this process's groups and their parents. Cached files can go."""
    for limit, folder, controller in _limited_cgroups(membership, root):
        *_, usage_file, prefix = _CGROUPS[controller]
        with suppress(OSError, ValueError):
            usage, cached = int((folder / usage_file).read_text()), 0
            with suppress(OSError):
                stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(stat.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
            yield max(limit - usage + cached, 0)


def memory_limit(pid: int) -> int | None:
    """The lowest limit on a process's memory, of its cgroup and those above it."""
    with suppress(OSError):
        membership = Path(f"/proc/{pid}/cgroup").read_text(errors="surrogateescape")
        return cgroup_limit(membership, cgroup_root(), as_seen_by(pid, "/sys/fs/cgroup"))
    return None


def cgroup_limit(membership: str, ours: Path, theirs: Path) -> int | None:
    """`ours` and `theirs` are where cgroups are mounted, for this process and for the member.

    A group outside our namespace has a path that starts with "..". In its container it is at the top.
    """
    root = theirs if ":/.." in membership else ours
    membership = re.sub(r":/\.\..*", ":/", membership)
    # Version 1 has a huge number for no limit.
    return min((limit for limit, *_ in _limited_cgroups(membership, root) if limit < 1 << 62), default=None)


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


def memory_totals(pid: int) -> dict[str, int]:
    """The kernel's sums over all of a process's mappings, such as Rss and Pss, in bytes."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return {name: 1024 * int(size) for name, size in re.findall(r"^(\w+): +(\d+) kB$", rollup, re.MULTILINE)}


def family_of(pid: int) -> bytes:
    """A key that a process shares with its forks, or nothing if it has gone.

    The kernel fills in auxv at each exec, with random addresses.
    """
    with suppress(OSError):
        return Path(f"/proc/{pid}/auxv").read_bytes()
    return b""


def reset_peak() -> None:
    """Makes this process's VmHWM begin again at its present size."""
    Path("/proc/self/clear_refs").write_text("5")


def name_of(pid: int) -> str | None:
    """A process's short name, or None if it has gone."""
    with suppress(OSError):
        return status_field(pid, "Name")
    return None


def descendants(pid: int, *, without: int | None = None) -> list[int]:
    """All processes below this one, less one and its own.

    The cost follows their number, not the machine's.
    """
    found, waiting = [], [pid]
    children_of = _listed_children if os.path.exists("/proc/thread-self/children") else _all_children()
    while waiting:
        children = [child for child in children_of(waiting.pop()) if child != without]
        found += children
        waiting += children
    return found


def _listed_children(pid: int) -> Iterator[int]:
    for listing in glob.glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError):
            yield from map(int, Path(listing).read_bytes().split())


def _all_children() -> Callable[[int], Iterable[int]]:
    """Asks every process for its parent, where the kernel lists no children, as in gVisor."""
    children = defaultdict(list)
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            children[int(status_field(name, "PPid") or 0)].append(int(name))
    return lambda pid: children.pop(pid, [])


def living_process(pid: int) -> int:
    """The id of the process that has this id or this thread. Raises `UsageError` if it has ended."""
    try:
        pid = int(status_field(pid, "Tgid") or pid)
        if has_ended(pid):
            raise UsageError(f"process {pid} has ended", "find the id of a running one with ps or pgrep")
    except OSError:
        raise UsageError(f"there is no process {pid}", "find its id with ps or pgrep") from None
    return pid


def has_ended(pid: int) -> bool:
    """Whether all threads of a process have ended, even if its parent has yet to reap it."""
    with suppress(OSError):
        return status_field(pid, "State") in ("Z", "X") and status_field(pid, "Threads") in ("0", "1")
    return True


def arguments_of(pid: int) -> list[str]:
    """A process's command line."""
    return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).rstrip("\0").split("\0")


def initial_environment(pid: int) -> dict[str, str]:
    """A process's environment as it was given, before the process added to it."""
    entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return dict(entry.partition("=")[::2] for entry in entries)


def descriptor_path(descriptor: int) -> str:
    """A short path that stands for an open file or folder of this process."""
    return f"/proc/self/fd/{descriptor}"


def as_seen_by(pid: int, path: str) -> Path:
    """A path of another process's, as this one can open it. This also reaches into a container."""
    return Path(f"/proc/{pid}/root{path}")


def open_files(pid: int) -> list[str]:
    """The paths that a process has open."""
    paths = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            paths.append(os.readlink(link))
    return paths


def mapped_files(pid: int) -> set[str]:
    """The paths that a process has mapped. It takes less permission than reading its memory does."""
    lines = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines()
    return {line[line.index("/") :].removesuffix(" (deleted)") for line in lines if " /" in line}


def shares_namespace(pid: int, kind: str) -> bool:
    """Whether a process is in this one's namespace of that kind, such as "mnt", or there is none."""
    own = f"/proc/self/ns/{kind}"
    return not os.path.lexists(own) or os.readlink(f"/proc/{pid}/ns/{kind}") == os.readlink(own)


def have_different_programs(one: int, other: int) -> bool:
    """Whether one of two processes that shared their memory has called exec. That changes its auxv."""
    first, second = (Path(f"/proc/{pid}/auxv").read_bytes() for pid in (one, other))
    return any(first) and any(second) and first != second


def reopen(pid: int, descriptor: int) -> int:
    """A descriptor of this process's for what another has open."""
    return os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDONLY)


def wait_status(pidfd: int) -> int:
    """How a process ended that has been reaped. It is 0 before Linux 6.15, which does not tell."""
    info = bytearray(struct.pack("<Q56x", _INFO_EXIT))
    with suppress(OSError):
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
    return int(struct.unpack("<60xi", info)[0])


def cpu_time(pid: int) -> int | None:
    """The nanoseconds that all threads of a process have run. None where only ticks count, as in gVisor."""
    ran = time.clock_gettime_ns(~pid << 3 | _CPUCLOCK_SCHED)
    return ran if ran % _SHORTEST_TICK else None


def volunteer_for_out_of_memory_killer() -> None:
    """Makes this process the first to be killed when memory runs out."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def futex_wait(address: int, value: int, seconds: float) -> None:
    """Sleeps while the shared word at `address` has this value, until it is woken or the time is over."""
    timeout = (ctypes.c_long * 2)(int(seconds), int(seconds % 1 * 1e9))
    _futex(address, _FUTEX_WAIT, value, ctypes.addressof(timeout))


def futex_wake(address: int) -> None:
    """Wakes a thread of any process that waits on the shared word at `address`."""
    _futex(address, _FUTEX_WAKE, 1, 0)


def _futex(*arguments: int) -> None:
    ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_SYS_FUTEX[os.uname().machine], *arguments)))


def open_memory(pid: int) -> int:
    """A descriptor from which a process's memory can be read."""
    return os.open(f"/proc/{pid}/mem", os.O_RDONLY)
