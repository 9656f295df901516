"""Notices kills by the kernel's out-of-memory killer, which sends a SIGKILL like any other."""

from __future__ import annotations

import math
import re
import time
from contextlib import suppress
from pathlib import Path

from ortprobe.system import linux

# The kernel counts a kill at once. A large process then takes seconds to end.
_RECENT_SECONDS = 10.0
# By the controller's name in /proc/PID/cgroup, which is empty in version 2: the folder and the file.
_COUNTERS = {"memory": ("memory", "memory.oom_control"), "": ("", "memory.events")}
_WHOLE_MACHINE = Path("/proc/vmstat")
_COUNT = re.compile(rb"^oom_kill (\d+)$", re.MULTILINE)


def _count_in(path: Path) -> int | None:
    with suppress(OSError):
        if found := _COUNT.search(path.read_bytes()):
            return int(found[1])
    return None


def _counter_of(membership: str, root: Path) -> Path:
    """The file of the nearest cgroup that counts kills. In a container only the top one may be visible."""
    for line in membership.splitlines():
        _, controller, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for each in (own, *own.parents) if controller in _COUNTERS else ():
            mount, name = _COUNTERS[controller]
            if _count_in(root / mount / each / name) is not None:
                return root / mount / each / name
    return _WHOLE_MACHINE


class MemoryGroup:
    """The cgroup of a process: its `limit`, and its kills from now on. Both are kept if the cgroup goes."""

    def __init__(self, membership: str) -> None:
        self.membership, self._root = membership, linux.cgroup_root()
        self._counter = _counter_of(membership, self._root)
        self._count = _count_in(self._counter) or 0
        self._latest_kill = -math.inf
        self._limit = linux.cgroup_limit(membership, self._root, self._root)

    @classmethod
    def of_this_process(cls) -> MemoryGroup:
        return cls(membership_of("self") or "0::/")

    @property
    def limit(self) -> int | None:
        if self._counter.exists():
            self._limit = linux.cgroup_limit(self.membership, self._root, self._root)
        return self._limit

    def look(self) -> None:
        """Call it often, so that an old kill is not taken for a new one."""
        count = _count_in(self._counter) or 0
        if count > self._count:
            self._count, self._latest_kill = count, time.monotonic()

    def has_killed(self, last_seen: float | None = None) -> bool:
        """Whether a kill came after a process was `last_seen` alive, or just before. The default is now."""
        self.look()
        return self._latest_kill > (last_seen or time.monotonic()) - _RECENT_SECONDS


def membership_of(pid: int | str) -> str | None:
    """A process's list of cgroups, or None if it has gone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cgroup").read_text(errors="surrogateescape")
    return None
