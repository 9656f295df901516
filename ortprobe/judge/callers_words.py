"""Rewords findings for those who reach ORT through a binding, and says when the fault is the binding's."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from ortprobe.judge.causes import Cause
from ortprobe.judge.snapshot import Module, Namer, Site
from ortprobe.judge.stacks import Stacks
from ortprobe.judge.verdict import Observation, SiteVerdict
from ortprobe.report import languages
from ortprobe.report.data import Finding, Rate
from ortprobe.report.languages import Binding
from ortprobe.report.messages import OUTSTANDING_KINDS


def _binding_of(site: Site, stacks: Stacks, modules: Callable[[], Iterable[Module]]) -> Binding | None:
    call = site.call
    if not call:
        return None
    if binding := languages.binding_of(stacks.raw(site)):
        return binding
    # Generated code lies in no module, and libffi's says nothing of who called it.
    if call.python or not all(module.calls_for_python for module, _ in call.native):
        return None
    names = [module.name for module in modules()]
    return next(
        (b for b in languages.BINDINGS if b.interpreter and any(re.search(b.interpreter, n) for n in names)),
        None,
    )


def _lacks(site: Site, method: str) -> bool:
    """A library registers each method by name, so the name is in the file, however stripped that is."""
    try:
        return site.owner is not None and f"{method}\0".encode() not in Path(site.owner.path).read_bytes()
    except OSError:
        return False


def _bindings_problem(finding: Finding, site: Site, binding: Binding, stacks: Stacks) -> str | None:
    if stacks.header_at_fault(site):
        return "which copies this block and never frees it; call the function's Allocated form, if it has one"
    if site.resource in binding.internal and finding.held_until:
        return "which releases it only later, along with its own object; drop your references to that"
    if site.resource in binding.internal:
        return f"which should call {finding.release_with}; try another version, or report it upstream"
    release = binding.releases.get(site.resource)
    if release and release.method and _lacks(site, release.method):
        return (
            f"which has no {release.method} method in this build, so only the garbage collector releases it; "
            "try a newer version"
        )
    return None


def _reworded(finding: Finding, site: Site, binding: Binding, stacks: Stacks) -> Finding:
    # A binding may keep a few handles of its own for the life of the process.
    if finding.kind == "retained" and site.resource in binding.internal:
        return replace(finding, hint=None)
    if problem := _bindings_problem(finding, site, binding, stacks):
        return replace(finding, hint=languages.bindings_hint(binding, problem))
    release = binding.releases.get(site.resource)
    # Users of the C++ header can call the C API, so a hint about that still holds for them.
    if release and not (binding is languages.CXX and finding.hint):
        return replace(finding, hint=languages.users_hint(binding, release))
    return finding


def _is_part(part: Finding, whole: Finding) -> bool:
    """A binding's object holds several handles, which one line of the user's makes and one call releases."""
    callers = languages.beyond_binding(whole.stack)
    same_fate = part.kind == whole.kind and part.count >= whole.count
    return bool(callers) and same_fate and languages.beyond_binding(part.stack) == callers


def _with_part(whole: Finding, part: Finding) -> Finding:
    rate, more = whole.per_iteration, part.per_iteration
    if rate and more:
        rate = Rate(rate.count, (rate.bytes or 0) + (more.bytes or 0) or None)
    return replace(whole, bytes=(whole.bytes or 0) + (part.bytes or 0) or None, per_iteration=rate)


def _left_open(finding: Finding, binding: Binding) -> Finding:
    """Where a binding drops its pointers at exit, a handle that was in use to the end looks lost."""
    if not binding.open_at_exit or finding.count > 1 or finding.evidence == "rising":
        return finding
    return replace(finding, kind="retained", fails=False, evidence="outstanding", per_iteration=None)


def _wraps(block: SiteVerdict, handle: SiteVerdict, seen: Observation) -> bool:
    """The binding's own object, which points to the handle and goes with it."""
    return (block.key, handle.key) in seen.reach.holders and block.owner == handle.owner


def in_callers_words(
    findings: list[Finding],
    causes: Iterable[Cause],
    seen: Observation,
    modules: Callable[[], Iterable[Module]],
    namer: Namer,
) -> list[Finding]:
    """`causes` are those that the findings were made from, and `modules` gives the process's libraries."""
    heads = [cause.head for cause in causes if cause.head.evidence and not cause.head.group.excused]
    stacks = Stacks((head.site for head in heads), namer)
    by_place = {(h.site.resource, h.site.created_by, stacks.whole(h.site)): h for h in heads}
    result = dict(enumerate(findings))
    bound: dict[int, tuple[SiteVerdict, Binding]] = {}
    blocks: dict[int, SiteVerdict] = {}
    for index, finding in enumerate(findings):
        head = by_place.get((finding.resource or "", finding.created_by, finding.stack))
        if (
            not head
            or finding.kind not in OUTSTANDING_KINDS
            or head.site.is_python_object
            or head.group.returned
        ):
            continue
        if not head.site.is_handle:
            blocks[index] = head
        elif binding := _binding_of(head.site, stacks, modules):
            bound[index] = head, binding

    held = [index for index, (head, binding) in bound.items() if head.site.resource in binding.releases]
    # Only such a binding loses its objects while their handles stay, and so gives the two different evidence.
    dropped = [index for index in held if bound[index][1].open_at_exit]
    wholes = {
        part: next((index for index in dropped if _wraps(block, bound[index][0], seen)), None)
        for part, block in blocks.items()
    } | {
        part: next((index for index in held if _is_part(findings[part], findings[index])), None)
        for part, (head, binding) in bound.items()
        if head.site.resource in binding.internal
    }
    for part, whole in wholes.items():
        if whole is not None:
            result[whole] = _with_part(result[whole], result.pop(part))

    for index in bound.keys() & result.keys():
        head, binding = bound[index]
        finding = _left_open(result[index], binding) if seen.exited else result[index]
        result[index] = _reworded(finding, head.site, binding, stacks)
    return list(result.values())
