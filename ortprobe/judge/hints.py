"""What to do about a finding, from the evidence that came with it."""

from __future__ import annotations

from collections.abc import Mapping

from ortprobe.judge import growth
from ortprobe.judge.snapshot import Misuse, SessionUse
from ortprobe.judge.verdict import SiteVerdict
from ortprobe.report.data import Kind

# The emergency pool for exceptions, which libstdc++ allocates at start-up: up to GCC 12, and from 13.
_EXCEPTION_POOLS = (72704, 73728)
_ALLOCATING_GETTERS = ("KernelContext_GetAllocator", "KernelInfoGetAllocator")

_MISUSE: dict[Kind, str] = {
    "double-release": (
        "remove this release, or set the pointer to NULL after the first; it was not passed on to ORT"
    ),
    "wrong-release": "this call releases another type; it was not passed on to ORT",
    "borrowed-release": "ORT still owns this pointer, so remove the release; it was not passed on to ORT",
    "use-after-release": "release it after its last use",
    "release-order": "release it after the handles that depend on it",
    "mismatched-free": "memory must go back through the partner of the function that allocated it",
}
_HARMLESS_ORDER = (
    "the header wants it to outlive the handles that depend on it, though this order is known to work"
)
_PYTHON_OBJECTS = {
    "InferenceSession": "whole sessions pile up: drop the references to each, or reuse one",
    "IOBinding": "each binding keeps its inputs and outputs: drop the references to it, or reuse one",
    "OrtValue": "drop the references to each value once it is no longer needed",
    "output-array": "an array or any view of it keeps ORT's whole buffer: drop it, or copy what you need",
}
RETAINED = "made once and kept, as caches and statics are; it does not grow"


def for_misuse(misuse: Misuse) -> str:
    if misuse.kind == "use-after-release" and misuse.borrowed:
        return "it was only borrowed, and went with the handle that it came from; keep that one for longer"
    return _HARMLESS_ORDER if misuse.harmless else _MISUSE[misuse.kind]


def _for_handle(head: SiteVerdict) -> str | None:
    site = head.site
    if site.is_python_object:
        return _PYTHON_OBJECTS[site.resource]
    if head.kind == "retained":
        return None
    if head.group.returned:
        what = "status" if head.site.resource == "OrtStatus" else "object"
        return (
            f"a callback returned this {what} to ORT, which did not free it; the "
            "callback is right, so try a newer ORT"
        )
    if head.kind == "growth":
        return "they pile up as the work repeats; release each when done with it, or reuse one"
    if site.resource == "OrtEnv":
        return (
            "every CreateEnv call adds a reference to the one environment, and needs a ReleaseEnv of its own"
        )
    if site.resource == "OrtStatus":
        return "a status that is not NULL belongs to the caller"
    if site.created_by in _ALLOCATING_GETTERS:
        return f"despite its name, {site.created_by} makes a new allocator on every call"
    return None


def _for_runtimes_growth(head: SiteVerdict, sessions: Mapping[int, SessionUse]) -> str | None:
    call = head.site.outermost
    if call and call.origin in sessions and head.held_until == "ReleaseSession":
        return (
            "released sessions leave this behind until the last session goes; "
            "let them all go from time to time"
        )
    if not call or not call.is_run:
        return None
    if call.profiling:
        end = "end_profiling()" if call.is_method else "SessionEndProfiling"
        return f"profiling is on, and keeps events from every run; call {end}, or leave it off"
    if call.profiled:
        return "ORT goes on recording after profiling has ended; make a new session without profiling"
    use = sessions.get(call.subject or 0)
    # A cache of shapes grows only in the runs that bring a new one.
    if not use or use.distinct_shapes < growth.RISES:
        return None
    shapes = f"the session has seen {use.distinct_shapes:,} input shapes"
    if not call.mem_pattern:
        return f"{shapes}, and keeps a timing for each batch size, which it drops from time to time"
    remedy = "set options.enable_mem_pattern = False" if call.is_method else "call DisableMemPattern"
    return f"{shapes}, and keeps a memory pattern for each; {remedy}"


def hint(head: SiteVerdict, sessions: Mapping[int, SessionUse]) -> str | None:
    site, owner = head.site, head.owner
    if site.is_handle:
        return _for_handle(head)
    if site.resource == "thread" and not site.by_runtime:
        return "a thread stays until it has ended, and has been joined or detached"
    if site.created_by == "malloc" and any(
        head.amount.bytes == n * head.amount.number for n in _EXCEPTION_POOLS
    ):
        return (
            "a static libstdc++ loses its exception pool each time it is loaded; "
            "link it dynamically, or keep it loaded"
        )
    if site.resource == "arena" and head.kind == "growth":
        return "these stay in use in a session's arena: their values are kept, or a kernel never frees them"
    if head.kind == "growth":
        return _for_runtimes_growth(head, sessions) if site.by_runtime else None
    if site.by_runtime:
        return "this is inside ORT, and no call of yours frees it; try another build, or report it upstream"
    return None if not owner or owner.owned else f"this comes from {owner.name}, not from ORT"
