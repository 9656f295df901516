"""Who is at fault for a cause, and what its evidence shows beyond its kind. report/hints.py has the words."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ortprobe.judge import rising
from ortprobe.judge.evidence import Module
from ortprobe.judge.verdict import Observation, SiteVerdict
from ortprobe.report import languages
from ortprobe.report.data import Frame, Party

HasText = Callable[[Module, str], bool]
"""Whether a library's file holds a string."""

# The emergency pool for exceptions, which libstdc++ allocates at start-up: up to GCC 12, and from 13.
_EXCEPTION_POOLS = (72704, 73728)
_ALLOCATING_GETTERS = ("KernelContext_GetAllocator", "KernelInfoGetAllocator")


class Diagnosis(NamedTuple):
    at_fault: Party | None
    name: str | None = None
    distinct_shapes: int | None = None


def party(owner: Module | None) -> Party | None:
    """Whose code a module is. A program with an ORT linked in is both, and counts as the caller."""
    if not owner:
        return None
    if owner.runtime and not (owner.program or owner.client):
        return "runtime"
    return "plugin" if owner.owned and not owner.runtime else "caller"


def _of_c_handle(head: SiteVerdict) -> str | None:
    """The diagnosis of a handle, in terms of the C API."""
    if head.kind == "retained":
        return None
    if head.kind == "growth":
        return "piled-up"
    if head.site.created_by in _ALLOCATING_GETTERS:
        return "getter-allocates"
    return {"OrtEnv": "extra-reference", "OrtStatus": "status"}.get(head.site.resource)


def _of_handle(head: SiteVerdict, seen: Observation, has_text: HasText) -> Diagnosis:
    site = head.site
    if site.is_python_object:
        return Diagnosis("caller", "python-object")
    if head.group.returned:
        return Diagnosis("runtime", None if head.kind == "retained" else "returned-by-callback")
    plain, binding = Diagnosis(party(head.owner) or "caller", _of_c_handle(head)), seen.stacks.binding(site)
    if not binding:
        return plain
    if seen.stacks.is_bindings_own(site):
        if head.kind == "retained":
            return Diagnosis("binding")
        can_be_given = site.resource in binding.releases
        return Diagnosis("binding", "binding-loses-default" if can_be_given else "binding-never-releases")
    if seen.stacks.header_at_fault(site):
        return Diagnosis("binding", "header-copies-block")
    release = binding.releases.get(site.resource)
    # A library registers each method by name, so the name is in its file, however stripped that is.
    if release and release.method and site.owner and not has_text(site.owner, release.method):
        return Diagnosis("binding", "binding-lacks-method")
    # Users of the C++ header can call the C API, so a diagnosis in its terms still holds for them.
    if release and not (binding is languages.CXX and plain.name):
        return plain._replace(name="not-released-in-binding")
    return plain


def _of_runtimes_growth(head: SiteVerdict, seen: Observation) -> Diagnosis:
    """Which of ORT's own caches is growing."""
    call, sessions = head.site.outermost, seen.groups.sessions()
    if call and call.origin in sessions and head.held_until == "ReleaseSession":
        return Diagnosis("runtime", "outlives-sessions")
    if not call or not call.is_run:
        return Diagnosis("runtime")
    if call.profiling or call.profiled:
        return Diagnosis("runtime", "profiling" if call.profiling else "profiling-ended")
    use = sessions.get(call.subject or 0)
    # A cache of shapes grows only in the runs that bring a new one.
    if not use or use.distinct_shapes < rising.RISES:
        return Diagnosis("runtime")
    return Diagnosis(
        "runtime", "pattern-per-shape" if call.mem_pattern else "timing-per-shape", use.distinct_shapes
    )


def diagnose(head: SiteVerdict, seen: Observation, has_text: HasText) -> Diagnosis:
    """The diagnosis of a cause that is a finding."""
    site, owner = head.site, head.owner
    if not head.blames:
        return Diagnosis(None, "may-be-garbage")
    if site.is_handle:
        return _of_handle(head, seen, has_text)
    if head.evidence == "lost" and owner and languages.binding_of([Frame(owner.name)]):
        return Diagnosis("binding", "binding-never-releases")
    at_fault = "runtime" if site.by_runtime else party(owner)
    if site.resource == "thread" and not site.by_runtime:
        return Diagnosis(at_fault, "thread-not-joined")
    if site.created_by == "malloc" and any(
        head.amount.bytes == n * head.amount.number for n in _EXCEPTION_POOLS
    ):
        return Diagnosis(at_fault, "exception-pool")
    if site.resource == "arena" and head.kind == "growth":
        return Diagnosis(None, "arena-buffers")
    if head.kind == "growth":
        return _of_runtimes_growth(head, seen) if site.by_runtime else Diagnosis(at_fault)
    if site.by_runtime:
        return Diagnosis(at_fault, "inside-runtime")
    return Diagnosis(at_fault, "outside-runtime" if owner and not owner.owned else None)
