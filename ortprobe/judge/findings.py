"""Turns causes, misuses and crashes into findings, merging those that one change would mend."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np

from ortprobe.judge import sizes
from ortprobe.judge.causes import Cause
from ortprobe.judge.diagnosis import Diagnosis, HasText, diagnose, party
from ortprobe.judge.evidence import Amount, Key, Misuse, NodeFinder, Site, among, distinct
from ortprobe.judge.stacks import Stacks
from ortprobe.judge.verdict import Observation, SiteVerdict
from ortprobe.report.data import Finding, Kind, Node, Rate

_OTHER_ACTION: dict[Kind, str] = {
    "double-release": "first released",
    "wrong-release": "created",
    "borrowed-release": "borrowed",
    "use-after-release": "released",
    "release-order": "still needed",
    "mismatched-free": "allocated",
}


def _during(site: Site) -> str | None:
    """The outermost API call in progress, unless that call itself made the handle."""
    call = site.call.outer if site.call and site.is_handle else site.call
    return call.outermost.function if call else None


def _rounded(value: float) -> float:
    rounded = round(value, 3) or value
    return int(rounded) if rounded == int(rounded) else rounded


def _leader(causes: list[Cause]) -> SiteVerdict:
    """The cause that stands for the others: the one with the strongest evidence, then the largest."""
    return max(
        (cause.head for cause in causes),
        key=lambda h: (h.evidence == "lost", h.shape in ("stranded", "more"), h.amount[not h.site.is_handle]),
    )


def _finding(causes: list[Cause], diagnosis: Diagnosis, seen: Observation) -> Finding:
    stacks, head = seen.stacks, _leader(causes)
    heads, each = [cause.head for cause in causes], [sizes.size(cause, seen) for cause in causes]
    # A buffer that two calls regrow in turn is one buffer.
    regrown = all(
        h.shape == "larger" and h.given_back and h.site.native[:1] == head.site.native[:1] for h in heads
    )
    total = max(each) if regrown else sum(each)
    count = head.amount.number if regrown else sum(h.amount.number for h in heads)
    rate, waiting = sizes.rate(causes, total, seen), 0
    if head.evidence == "finalized":
        total, rate = sizes.most_waiting(causes, seen), None
        waiting = sum(h.amount.number for h in heads if not h.given_back)
    # What ORT gives back by itself in the end needs no call of anyone's.
    cached = head.kind == "growth" and head.site.by_runtime
    others = {stacks.source_place(h.site) for h in heads} - {stacks.source_place(head.site)}
    return Finding(
        head.kind,
        head.site.resource,
        count - waiting,
        total or None,
        fails=head.kind != "retained",
        per_iteration=rate and Rate(_rounded(rate.count), _rounded(rate.bytes or 0) if total else None),
        created_by=head.site.created_by,
        release_with=head.site.release_with if head.site.is_handle or not cached else None,
        during=_during(head.site),
        held_until=head.held_until,
        owner=head.owner.name if head.owner else None,
        detail=seen.live.details.get(head.key) or seen.paths.get(head.key),
        stack=stacks.whole(head.site),
        evidence=head.evidence,
        estimated=any(
            key in seen.live.estimated for cause in causes for key in (cause.head.key, *cause.parts)
        ),
        language=stacks.language(head.site),
        at_fault=diagnosis.at_fault,
        diagnosis=diagnosis.name,
        distinct_shapes=diagnosis.distinct_shapes,
        waiting=waiting or None,
        also_at=tuple(sorted({frames[0] for frames in others if frames and head.site.is_handle}, key=str)),
    )


def _same_fix(head: SiteVerdict, stacks: Stacks) -> Hashable:
    """A key that is equal for causes that one change would mend."""
    site = head.site
    if site.resource == "OrtEnv":
        return head.kind, site.resource, site.call.runtime if site.call else None
    context = head.kind, site.resource, head.owner
    if head.shape == "larger" and not site.by_runtime:
        return context, site.native[:1]
    if site.resource in ("heap", "arena") and head.evidence == "rising":
        # A container and its elements have different stacks. ORT's runs have several names.
        return context, head.held_until, site.in_run or _during(site)
    return context, head.held_until, site.created_by, _during(site), stacks.source_place(site)


def _with_nodes(finding: Finding, keys: Iterable[Key], nodes_of: NodeFinder) -> Finding:
    """Adds the graph nodes of all the sites that a finding stands for. If one has no node, it gets none."""
    each = [nodes_of(key) for key in keys]
    nodes = tuple({id_: node for found in each for id_, node in found.items()}.values()) if all(each) else ()
    return replace(finding, node=nodes[0]) if len(nodes) == 1 else replace(finding, nodes=nodes)


def resource_findings(
    causes: Iterable[Cause], seen: Observation, nodes_of: NodeFinder, has_text: HasText
) -> list[Finding]:
    """The findings for leaks, growth and open handles. The one that costs most comes first."""
    causes = [cause for cause in causes if cause.head.evidence and not cause.head.group.excused]
    stacks = seen.stacks
    stacks.prepare(cause.head.site for cause in causes)
    alike: dict[Hashable, list[Cause]] = {}
    for cause in causes:
        alike.setdefault(_same_fix(cause.head, stacks), []).append(cause)
    found = [
        _with_nodes(
            _finding(same, diagnose(_leader(same), seen, has_text), seen),
            (cause.head.key for cause in same),
            nodes_of,
        )
        for same in alike.values()
    ]
    return sorted(
        found, key=lambda finding: (finding.kind == "retained", -(finding.bytes or 0), -finding.count)
    )


def retained_findings(causes: list[Cause], seen: Observation) -> list[Finding]:
    """A summary of the memory that belongs to no cause: a finding for each resource and owner."""
    explained = [key for cause in causes for key in (cause.head.key, *cause.parts)]
    array = seen.live.keys[~among(seen.live.keys, explained)]
    traits, amounts = seen.groups.traits(array), seen.live.amounts(array)
    rows = np.flatnonzero(~traits.is_buffer & ~traits.is_handle)
    # Thousands of groups of heap differ only in their stack, so the largest of each library stands for them.
    alike = np.where(
        traits.is_heap & (traits.owners > 0), traits.owners, -np.where(traits.is_heap, traits.calls, array)
    )
    summary: dict[Hashable, list[SiteVerdict]] = {}
    for likeness in distinct(alike[rows]).tolist():
        own = rows[alike[rows] == likeness]
        key = int(array[own[amounts[own, 1].argmax()]])
        head = SiteVerdict(
            key, seen.groups.group(key), "retained", None, Amount(*amounts[own].sum(axis=0).tolist())
        )
        owner = head.owner if head.site.resource != "library" else seen.live.details.get(key)
        summary.setdefault((head.site.resource, owner), []).append(head)
    largest = [max(heads, key=lambda head: head.amount.bytes) for heads in summary.values()]
    seen.stacks.prepare(head.site for head in largest)
    return [
        replace(
            _finding([Cause(head)], Diagnosis(None, "made-once"), seen),
            count=sum(h.amount.number for h in heads),
            bytes=sum(h.amount.bytes for h in heads) or None,
            per_iteration=None,
        )
        for head, heads in zip(largest, summary.values(), strict=True)
    ]


def _is_operator(stacks: Stacks, site: Site | None) -> bool:
    """Whether the code is a replacement `operator new` or `delete`, which may pass on to any allocator."""
    frames = stacks.raw(site) if site else []
    return bool(frames) and any(
        f"operator {word}" in (frames[0].function or "") for word in ("new", "delete")
    )


def _diagnose_misuse(misuse: Misuse) -> str | None:
    if misuse.kind == "use-after-release" and misuse.borrowed:
        return "borrowed"
    return "harmless-order" if misuse.harmless else None


def misuse_findings(misuses: list[Misuse], stacks: Stacks, nodes_of: NodeFinder) -> list[Finding]:
    """A finding for each place that misuses a resource in one way."""
    stacks.prepare(site for m in misuses for site in (m.offender, m.other) if site)
    found: dict[Hashable, Finding] = {}
    offenders: dict[Hashable, list[Key]] = {}
    for misuse in misuses:
        offender, other = misuse.offender, misuse.other
        if misuse.kind == "mismatched-free" and (
            _is_operator(stacks, offender) or _is_operator(stacks, other)
        ):
            continue
        key = (
            misuse.kind,
            misuse.resource,
            misuse.harmless,
            offender.created_by,
            stacks.source_place(offender),
        )
        owner = offender.owner
        offenders.setdefault(key, []).append(misuse.offender_key)
        found[key] = Finding(
            misuse.kind,
            misuse.resource,
            misuse.count + (found[key].count if key in found else 0),
            fails=not misuse.harmless,
            created_by=misuse.created_by,
            release_with=None if misuse.borrowed else misuse.release_with,
            during=_during(offender),
            owner=owner.name if owner else None,
            stack=stacks.whole(offender),
            misused_by=offender.created_by,
            other_action=_OTHER_ACTION[misuse.kind] if other else None,
            other_stack=stacks.whole(other) if other else (),
            language=stacks.language(offender),
            at_fault=party(owner),
            diagnosis=_diagnose_misuse(misuse),
        )
    return [_with_nodes(finding, offenders[key], nodes_of) for key, finding in found.items()]


def explains_crash(misuses: Iterable[Misuse], during: str | None) -> bool:
    """Whether the call that crashed had just been given something that was already released."""
    for misuse in misuses:
        user = {"use-after-release": misuse.offender, "release-order": misuse.other}.get(misuse.kind)
        if user and user.call and not misuse.harmless and user.call.outermost.function == during:
            return True
    return False


def crash_finding(site: Site, during: str | None, node: Node | None, signal: str, stacks: Stacks) -> Finding:
    """The finding for a crash. The code that faults need not be the code at fault, so none is named."""
    return Finding(
        "crash",
        None,
        during=during,
        owner=site.owner.name if site.owner else None,
        detail=signal,
        stack=stacks.whole(site),
        node=node,
        language=stacks.language(site),
    )
