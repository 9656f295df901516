"""Names what keeps this process from reading another's memory, or from attaching to it."""

from __future__ import annotations

import os
import pwd
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ortprobe.system.linux import status_field

_CAP_SYS_PTRACE = 1 << 19
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


class Obstacle(NamedTuple):
    cause: str
    remedy: str


def obstacle(pid: int, *, as_ancestor: bool = False) -> Obstacle:
    """Goes through the kernel's checks in their order. Call it once access has been refused."""
    scope = 0
    with suppress(OSError, ValueError):
        scope = int(_YAMA.read_text())
    if scope == 3:
        return Obstacle(
            "kernel.yama.ptrace_scope is 3", "set it lower at boot; it cannot be lowered until then"
        )
    if not _capabilities("self", "CapEff") & _CAP_SYS_PTRACE:
        grant = "run as root" if os.geteuid() else "give the container that capability: --cap-add SYS_PTRACE"
        if difference := _difference(pid):
            return Obstacle(f"{difference}, and ortprobe lacks the capability SYS_PTRACE", grant)
        if scope > as_ancestor:
            grant = "run as root" if os.geteuid() else "start the container with --cap-add SYS_PTRACE"
            return Obstacle(f"kernel.yama.ptrace_scope is {scope}", f"{grant}, or set that to 0")
    return Obstacle(
        "a sandbox or a security module forbids it",
        "allow ptrace in its AppArmor, SELinux or seccomp profile",
    )


def _capabilities(task: int | str, field: str) -> int:
    return int(status_field(task, field) or "0", 16)


def _difference(pid: int) -> str | None:
    """What sets a process apart from this one, so that only a privileged one may look at it."""
    try:
        user, group = (int(status_field(pid, field) or 0) for field in ("Uid", "Gid"))
        if user != os.geteuid():
            return f"it runs as another user ({_user_name(user)})"
        if group != os.getegid():
            return "it runs in another group"
        if _capabilities(pid, "CapPrm") & ~_capabilities("self", "CapEff"):
            return "it has capabilities of its own"
        # Yama does not guard this file.
        os.close(os.open(f"/proc/{pid}/auxv", os.O_RDONLY))
    except PermissionError:
        return "it is not dumpable, as after a change of user"
    except OSError:
        return None
    return None


def _user_name(user: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(user).pw_name
    return str(user)
