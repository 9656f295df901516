"""Words causes, misuses and crashes as findings, merging those that a reader would take for the same."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace

from ortprobe.analysis import hints
from ortprobe.analysis.causes import Cause, fold
from ortprobe.analysis.holdings import Holding, owner_of
from ortprobe.analysis.stacks import Stacks, place
from ortprobe.model.report import Finding, Kind, Rate
from ortprobe.model.snapshot import Misuse, Namer, Site

# More stacks than this, leaking in one library during one call, are one structure rather than separate bugs.
_SEPARATE_LEAKS = 3
_OTHER_ACTION: dict[Kind, str] = {
    "double-release": "first released",
    "wrong-release": "created",
    "borrowed-release": "borrowed",
    "use-after-release": "released",
    "release-order": "still needed",
    "mismatched-free": "allocated",
}


def _during(site: Site) -> str | None:
    call = site.call.outer if site.call and site.is_handle else site.call
    return call.outermost.function if call else None


def _whole(value: float) -> float:
    rounded = round(value, 3) or value
    return int(rounded) if rounded == int(rounded) else rounded


def _goes_with(head: Holding, part: Holding) -> bool:
    """An arena's regions, for one, are part of a pile's story but are given back at another time."""
    return not part.given_back or (head.given_back and part.held_until in (head.held_until, "teardown"))


def _size(cause: Cause) -> tuple[int, float]:
    """Its bytes and their rate. A block's own size and the heap behind it are the same bytes, and so are an
    arena's bytes in use and its regions."""
    head = cause.head
    # An arena goes with its session, but until then it has the head's data.
    arenas = [p for p in cause.parts if p.site.resource == "arena" and p.rate]
    kept = [p for p in cause.parts if p.site.resource != "arena" and _goes_with(head, p)]
    stepwise = sum(p.amount.bytes for p in kept if not p.steady)
    total = sum(p.amount.bytes for p in kept if p.steady) + max(stepwise, sum(p.amount.bytes for p in arenas))
    rate = sum(
        p.rate.bytes or 0 for p in (*arenas, *kept) if p.rate and (p.steady or p in arenas or not arenas)
    )
    own_rate = (head.rate.bytes or 0) if head.rate else 0
    if head.site.resource == "arena":
        return head.amount.bytes, own_rate
    if head.site.is_handle:
        total = max(head.amount.bytes, total)
        if head.rate and head.calls and any(p.outermost is not head.outermost for p in kept):
            # The parts were made by other calls, and their rates are for those.
            return total, total * head.rate.count / head.amount.number
        return total, max(own_rate, rate)
    return head.amount.bytes + total, own_rate + rate


def _shares(heads: list[Holding]) -> list[float]:
    """What each head's rate counts for. In a watched program, calls from several stacks take turns."""
    clocks = {head.outermost: head.calls for head in heads if head.rate and head.calls}
    return [head.calls / sum(clocks.values()) if head.rate and head.calls else 1 for head in heads]


def _finding(causes: list[Cause], stacks: Stacks, *, handles_leak: bool = False) -> Finding:
    heads = [cause.head for cause in causes]
    leading = max(causes, key=lambda c: (c.head.steady, c.head.amount[not c.head.site.is_handle]))
    head, sizes = leading.head, [_size(cause) for cause in causes]
    total, per_iteration = sum(size for size, _ in sizes), None
    if any(h.rate for h in heads):
        shares = _shares(heads)
        number = sum(share * h.rate.count for share, h in zip(shares, heads, strict=True) if h.rate)
        size = sum(share * rate for share, (_, rate) in zip(shares, sizes, strict=True))
        per_iteration = Rate(_whole(number), _whole(size) if total else None)
    hint = hints.hint(leading, handles_leak=handles_leak)
    # What ORT gives back by itself in the end needs no call of anyone's.
    cached = head.kind == "growth" and head.owner and head.owner.runtime
    others = {stacks.identity(h.site) for h in heads} - {stacks.identity(head.site)}
    if others and head.site.is_handle:
        places = ", ".join(sorted({place(frames[0]) for frames in others if frames}))
        hint = f"{hint}; references are interchangeable, and others were taken at {places}"
    return Finding(
        head.kind or "retained",
        head.site.resource,
        sum(h.amount.number for h in heads),
        total or None,
        per_iteration=per_iteration,
        created_by=head.site.created_by,
        release_with=head.site.release_with if head.site.is_handle or not cached else None,
        during=_during(head.site),
        held_until=head.held_until,
        owner=head.owner.name if head.owner else None,
        detail=head.detail,
        hint=hint,
        stack=stacks.whole(head.site),
    )


def _context(head: Holding) -> Hashable:
    site = head.site
    if site.resource == "OrtEnv":
        return head.kind, site.resource, site.call.runtime if site.call else None
    creator = site.created_by if site.is_handle else None
    return head.kind, site.resource, creator, head.owner, _during(site), head.held_until


def _apart(causes: list[Cause], stacks: Stacks) -> list[list[Cause]]:
    """Splits causes with the same context into those that need fixes of their own."""
    head = causes[0].head
    if head.site.resource == "OrtEnv" or (head.site.resource == "heap" and head.kind == "growth"):
        return [causes]
    by_stack: dict[Hashable, list[Cause]] = {}
    # An object's constructor allocates under the very line that allocates the object.
    for cause in sorted(causes, key=lambda c: len(stacks.identity(c.head.site))):
        frames = stacks.identity(cause.head.site)
        suffixes = [frames[i:] for i in range(len(frames))] if head.site.resource == "heap" else []
        key = next((suffix for suffix in suffixes if suffix in by_stack), frames)
        by_stack.setdefault(key if frames or not head.site.native else (), []).append(cause)
    if head.site.resource == "heap" and len(by_stack) > _SEPARATE_LEAKS:
        return [causes]
    return list(by_stack.values())


def _retained(holdings: Iterable[Holding], namer: Namer) -> list[Finding]:
    groups: dict[Hashable, list[Holding]] = {}
    for holding in holdings:
        if holding.amount.number and holding.site.resource != "arena":
            owner = holding.owner if holding.site.resource != "library" else holding.detail
            groups.setdefault((holding.site.resource, owner), []).append(holding)
    largest = [max(group, key=lambda h: h.amount.bytes) for group in groups.values()]
    stacks = Stacks((head.site for head in largest), namer)
    return [
        replace(
            _finding([Cause(head)], stacks),
            count=sum(h.amount.number for h in group),
            bytes=sum(h.amount.bytes for h in group) or None,
            fails=False,
            hint=hints.RETAINED,
        )
        for head, group in zip(largest, groups.values(), strict=True)
    ]


def resource_findings(holdings: Iterable[Holding], namer: Namer, *, retained: bool) -> list[Finding]:
    """Leaks and growth, largest first; then, if asked for, a summary of one-time memory."""
    causes, rest = fold(holdings)
    handles_leak = any(cause.head.site.is_handle and cause.head.kind == "leak" for cause in causes)
    causes = [cause for cause in causes if not cause.head.excused]
    stacks = Stacks((cause.head.site for cause in causes), namer)
    alike: dict[Hashable, list[Cause]] = {}
    for cause in causes:
        alike.setdefault(_context(cause.head), []).append(cause)
    found = [
        _finding(same, stacks, handles_leak=handles_leak)
        for group in alike.values()
        for same in _apart(group, stacks)
    ]
    found.sort(key=lambda finding: (-(finding.bytes or 0), -finding.count))
    return found + (_retained(rest, namer) if retained else [])


def _is_operator(stacks: Stacks, site: Site | None) -> bool:
    """An operator that forwards to another is entitled to."""
    frames = stacks.raw(site) if site else []
    return bool(frames) and any(
        f"operator {word}" in (frames[0].function or "") for word in ("new", "delete")
    )


def misuse_findings(misuses: list[Misuse], namer: Namer) -> list[Finding]:
    stacks = Stacks((site for m in misuses for site in (m.offender, m.other) if site), namer)
    found: dict[Hashable, Finding] = {}
    for misuse in misuses:
        offender, other = misuse.offender, misuse.other
        if misuse.kind == "mismatched-free" and (
            _is_operator(stacks, offender) or _is_operator(stacks, other)
        ):
            continue
        key = misuse.kind, misuse.resource, misuse.harmless, offender.created_by, stacks.identity(offender)
        owner = owner_of(offender)
        found[key] = Finding(
            misuse.kind,
            misuse.resource,
            misuse.count + (found[key].count if key in found else 0),
            fails=not misuse.harmless,
            created_by=misuse.created_by,
            release_with=None if misuse.borrowed else misuse.release_with,
            during=_during(offender),
            owner=owner.name if owner else None,
            hint=hints.for_misuse(misuse),
            stack=stacks.whole(offender),
            misused_by=offender.created_by,
            other_action=_OTHER_ACTION[misuse.kind] if other else None,
            other_stack=stacks.whole(other) if other else (),
        )
    return list(found.values())


def explains_crash(misuses: Iterable[Misuse], during: str | None) -> bool:
    """Whether the call that crashed had just been given something that was already released."""
    for misuse in misuses:
        user = {"use-after-release": misuse.offender, "release-order": misuse.other}.get(misuse.kind)
        if user and user.call and not misuse.harmless and user.call.outermost.function == during:
            return True
    return False


def crash_finding(site: Site, during: str | None, signal: str, namer: Namer) -> Finding:
    owner = owner_of(site)
    stack = Stacks([site], namer).whole(site)
    return Finding(
        "crash", None, during=during, owner=owner.name if owner else None, detail=signal, stack=stack
    )
