"""What to do about a finding, from the evidence that came with it."""

from __future__ import annotations

from ortprobe.analysis.causes import PYTHON_SESSION, PYTHON_SESSIONS, Cause, makes_session
from ortprobe.analysis.holdings import Holding
from ortprobe.model.report import Kind
from ortprobe.model.snapshot import Misuse

# The emergency pool for exceptions, which libstdc++ allocates at start-up: up to GCC 12, and from 13.
_EXCEPTION_POOLS = (72704, 73728)
# A hash map's node with two numbers in it, and its share of the buckets.
_MAP_ENTRY = 48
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
RETAINED = "made once and kept, as caches and statics are; it does not grow"


def for_misuse(misuse: Misuse) -> str:
    if misuse.kind == "use-after-release" and misuse.borrowed:
        return "it was only borrowed, and went with the handle that it came from; keep that one for longer"
    return _HARMLESS_ORDER if misuse.harmless else _MISUSE[misuse.kind]


def _for_handle(head: Holding) -> str | None:
    site = head.site
    if head.returned:
        return (
            "a callback returned this status to ORT, which did not free it; the "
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


def _for_growth_in_run(head: Holding) -> str | None:
    call = head.outermost
    if not call or not head.in_run:
        return None
    if call.profiling:
        return "profiling is on, and keeps events from every run; call SessionEndProfiling, or leave it off"
    if call.function.startswith(PYTHON_SESSIONS):
        return (
            "either the arrays that it returns are being kept, or the session keeps events because profiling "
            "is on, or a memory pattern for each new input shape (enable_mem_pattern is DisableMemPattern)"
        )
    if not head.steady:
        return (
            "it grows in steps, as an arena does when blocks leak inside it; "
            "with the arena off they show one by one"
        )
    if call.mem_pattern and head.held_until in ("ReleaseSession", None):
        return (
            "a session keeps a memory pattern for each new input shape; if "
            "shapes vary, call DisableMemPattern"
        )
    if head.held_until != "exit" and head.amount.bytes <= _MAP_ENTRY * head.amount.number:
        return (
            "if batch sizes vary, this may be the timing that a session keeps for each one, "
            "and drops from time to time"
        )
    return None


def hint(cause: Cause, *, handles_leak: bool = False) -> str | None:
    head = cause.head
    site, owner, call = head.site, head.owner, head.outermost
    if site.is_handle:
        return _for_handle(head)
    if call and call.function == PYTHON_SESSION and cause.parts:
        return "whole sessions pile up: drop the references to each InferenceSession, or reuse one"
    if site.resource == "thread" and not (owner and owner.runtime):
        return "a thread stays until it has ended, and has been joined or detached"
    if site.resource == "arena":
        return (
            "bytes in use inside the session's arena; with the arena off "
            "(DisableCpuMemArena) they show with a stack"
        )
    if site.created_by == "malloc" and any(
        head.amount.bytes == n * head.amount.number for n in _EXCEPTION_POOLS
    ):
        return (
            "a static libstdc++ loses its exception pool each time it is loaded; "
            "link it dynamically, or keep it loaded"
        )
    if head.kind == "growth" and owner and owner.runtime and (found := _for_growth_in_run(head)):
        return found
    if (
        head.kind == "growth"
        and call
        and makes_session(call.function)
        and head.held_until == "ReleaseSession"
    ):
        return (
            "released sessions leave this behind until the last session goes; "
            "let them all go from time to time"
        )
    if not owner or head.kind == "growth":
        return None
    if owner.runtime and handles_leak and not head.lost:
        return "fix the leaked handles first, as they may be what keeps this; if it stays, it is ORT's own"
    if owner.runtime:
        return "this is inside ORT, and no call of yours frees it; try another build, or report it upstream"
    return None if owner.owned else f"this comes from {owner.name}, not from ORT"
