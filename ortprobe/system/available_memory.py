"""How much more memory this process and its children can take."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By the controller's name in /proc/self/cgroup, which is empty in version 2:
# the folder, the files with the limit and the usage, and the prefix of the totals in memory.stat.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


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
