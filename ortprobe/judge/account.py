"""The account of a process's memory: gives each byte that it has gained one cause, and ranks the causes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ortprobe.judge.rising import RISES
from ortprobe.report.holdings import Holder, HolderKind, Holdings, Model, Reason
from ortprobe.report.memory import Cause, When

# A cause is listed from this size, and from this share of the process. Less is any program's warming up.
NOTABLE_BYTES, NOTABLE_SHARE = 8_000_000, 0.02
# Up to this much data, and this much code, is what starting any program with ORT takes. The code of ORT's
# Python package and of the numpy that it imports comes to 33 MB.
STARTUP_BYTES, STARTUP_CODE_BYTES = 32_000_000, 48_000_000
# If the listed causes cover less than this share of the gain, the rest is listed as unexplained.
COVERED = 0.85
# A sample of the application's blocks that comes this near to the kernel's figure is scaled to it.
SAMPLING_ERROR = 0.2
# A node with more than this share of a run has most of it. One with an input and an output alike has half.
MOST_OF_A_RUN = 0.6
# Overlapping runs that need this many times what one needs are the cause. Two alike need twice as much.
OVERLAP = 1.5
# Where sessions come and go, malloc keeps up to this many times what they need at once: its space fragments.
FRAGMENTATION = 2

_STARTUP_CAUSES: tuple[Cause, ...] = ("application", "ort-heap", "managed-heap", "files", "unknown")
# The parts that holders are found in by sampling, or not at all, with the kinds of those holders.
_SAMPLED_PARTS: dict[HolderKind, tuple[HolderKind, ...]] = {
    "application": ("application", "model-bytes"),
    "shared-memory": ("shared-memory",),
    "managed-heap": (),
    "files": (),
}


def account(
    end: Holdings,
    *,
    peak: Holdings | None = None,
    start: Holdings | None = None,
    base: Mapping[str, int] | None = None,
) -> list[Reason]:
    """Every notable cause, largest first.

    `start` is when the first session was ready, and `base` has the parts from before ORT was loaded. Without
    a `base`, what no holder had at the start is left out. Without a `start` either, only the files are.
    """
    if base is None:
        base = _unheld(start) if start else {"files": end.parts["files"]}
    loaded = {(each.kind, each.place): each.bytes for each in _holders(start, base)} if start else {}
    found = list(_reasons(end, base, loaded))
    if peak and peak.total > end.total:
        found = _with_peak(
            found, list(_reasons(_outputs_as_runs(peak), base, loaded)), peak.total - end.total
        )
    return _ranked(found, notable(max(end.total, peak.total if peak else 0)))


def notable(process: int) -> float:
    """The smallest cause that is listed, in a process of this size."""
    return max(NOTABLE_BYTES, NOTABLE_SHARE * process)


def _size_of(part: str, parts: Mapping[str, int]) -> int:
    """Where memory could not be placed, the application's own lies in `other`."""
    return parts.get(part, 0) + (parts.get("other", 0) if part == "application" else 0)


def _unheld(moment: Holdings) -> dict[str, int]:
    return {
        part: max(_size_of(part, moment.parts) - sum(h.bytes for h in moment.holders if h.kind in kinds), 0)
        for part, kinds in _SAMPLED_PARTS.items()
    }


def _holders(moment: Holdings, base: Mapping[str, int]) -> Iterator[Holder]:
    """The holders, fitted into what their part has gained, and one for the rest of each part."""
    sampled = {kind for kinds in _SAMPLED_PARTS.values() for kind in kinds}
    yield from (holder for holder in moment.holders if holder.kind not in sampled)
    for part, kinds in _SAMPLED_PARTS.items():
        room = max(_size_of(part, moment.parts) - _size_of(part, base), 0)
        fitted = _fitted([holder for holder in moment.holders if holder.kind in kinds], room)
        yield from fitted
        is_unplaced = part == "application" and moment.parts.get("other")
        yield Holder("other" if is_unplaced else part, room - sum(holder.bytes for holder in fitted))


def _fitted(holders: Sequence[Holder], room: int) -> list[Holder]:
    """Blocks may be untouched, and a sample is a little off. The kernel's figure for them all is exact."""
    total, estimated = sum(h.bytes for h in holders), sum(h.bytes for h in holders if h.estimated)
    if abs(room - total) < SAMPLING_ERROR * estimated:
        change = room - total
        return [replace(h, bytes=h.bytes + h.estimated * h.bytes * change // estimated) for h in holders]
    return [replace(h, bytes=h.bytes * room // total) if total > room else h for h in holders]


def _reasons(
    moment: Holdings, base: Mapping[str, int], loaded: Mapping[tuple[HolderKind, Hashable], int]
) -> Iterator[Reason]:
    models = {model.key: model for model in moment.models}
    free = moment.parts["allocator-free"]
    for holder in _holders(moment, base):
        model = models.get(holder.model)
        cause = _cause_of(holder, model)
        always = holder.once or holder.kind in ("model-bytes", "files")
        early = holder.bytes if always else min(holder.bytes, loaded.get((holder.kind, holder.place), 0))
        yield Reason(cause, "load", early, model, holder)
        yield Reason(cause, "growth", holder.bytes - early, model, holder)
    for model in moment.models:
        if comes_and_goes(model):
            left = min(free, _left_by_sessions(model))
            free -= left
            held = model.weights + model.graph + model.pools + model.arena_free + model.in_runs
            yield Reason("session-per-request", "growth", left + held, model)
        else:
            yield from _of_sessions(model)
    loads = [model for model in moment.models if not comes_and_goes(model)]
    by_loads = min(
        sum(m.load.freed * m.most_alive for m in loads), max((m.load.left_free for m in loads), default=0)
    )
    # A program that releases its one session at the end has not grown by that.
    by_loads = min(free, by_loads + sum(m.load.size + m.load.folded for m in loads if not m.alive))
    yield Reason("freed-not-returned", "load", by_loads)
    yield Reason("freed-not-returned", "growth", free - by_loads)


def _cause_of(holder: Holder, model: Model | None) -> Cause:
    if holder.leaked:
        return "leak"
    match holder.kind:
        case "outputs":
            return "outputs-kept"
        case "patterns":
            return "new-shapes"
        case "run-heap":
            return "new-shapes" if model and model.runs.distinct_shapes >= RISES else "ort-heap"
        case "other":
            return "unknown"
    return holder.kind


def comes_and_goes(model: Model) -> bool:
    """Whether its sessions are made and dropped as the work repeats, and not all at one time."""
    return not model.finding and model.made - model.alive >= RISES and model.made >= 2 * model.most_alive


def footprint(model: Model) -> int:
    """About what one session takes from malloc in its life."""
    return model.load.size + model.load.folded + model.load.freed + model.runs.need


def _left_by_sessions(model: Model) -> int:
    return min(model.made - model.alive, FRAGMENTATION * model.most_alive) * footprint(model)


def _of_sessions(model: Model) -> Iterator[Reason]:
    loaded = model.weights + model.graph
    when: When = "growth" if model.finding or (model.alive > 1 and not model.several) else "load"
    yield Reason("threads", when, model.pools, model)
    if model.finding:  # releasing them gives their arenas back too
        cause: Cause = "leak" if model.finding == "lost" else "sessions-kept"
        yield Reason(cause, "growth", loaded + model.arena_free + model.in_runs, model)
        return
    if model.alive > 1 and not model.several:
        yield Reason("sessions-kept", when, loaded, model)
    elif model.alive:
        beyond_file = max(model.weights - model.mapped_weights - model.load.size, 0)
        folded = min(beyond_file, model.load.folded)
        copied = min(beyond_file - folded, model.load.mapped)
        yield Reason("folded-constants", "load", folded, model)
        yield Reason("prepacking", "load", copied, model)
        yield Reason("weights", "load", loaded - folded - copied, model)
    else:
        yield Reason("ort-heap", "growth" if model.made > 1 else "load", loaded, model)
    yield from _of_arena(model)


def _of_arena(model: Model) -> Iterator[Reason]:
    """Free space, and what the runs in progress have in use. That is free space a moment later."""
    free, runs = model.arena_free, model.runs
    # Older releases load weights into the arena, and free them there once they are prepacked.
    # Without a history, that shows only as far more free space than runs have needed.
    is_unused = 2 * min(free - runs.together, model.arena_weights) > free and not model.left_in_arena
    by_loading = free if is_unused else min(free, model.left_in_arena)
    yield Reason("freed-not-returned", "load", by_loading, model)
    free -= by_loading
    # An arena that outlives its session is kept by nothing but its outputs.
    by_outputs = min(max(free - runs.together, 0), model.past_outputs) if model.alive else free
    yield Reason("outputs-kept", "growth", by_outputs, model)
    if runs.unfinished:
        yield Reason("larger-input", "peak", free - by_outputs + model.in_runs, model)
    elif runs.count:
        yield Reason(_cause_of_runs(model), "growth", free - by_outputs + model.in_runs, model)
    else:
        yield Reason("larger-input", "growth", free - by_outputs, model)
        yield Reason("runs-in-progress", "peak", model.in_runs, model)


def is_ordinary(model: Model) -> bool:
    """Whether most of its runs are like the largest."""
    return 2 * model.runs.like_largest > model.runs.count


def is_one_node(model: Model) -> bool:
    """Whether one node takes most of what its run needs."""
    runs = model.runs
    return bool(runs.node and runs.node_bytes > MOST_OF_A_RUN * runs.node_need)


def _cause_of_runs(model: Model) -> Cause:
    runs = model.runs
    if runs.together >= OVERLAP * runs.need > 0:
        return "concurrent-runs"
    return "large-tensor" if is_one_node(model) and is_ordinary(model) else "larger-input"


def _outputs_as_runs(peak: Holdings) -> Holdings:
    """A peak comes just as a run has returned. The few outputs that are live then have not been kept."""
    at_once = {model.key: max(model.runs.most_at_once, 1) for model in peak.models}
    fresh = [
        holder
        for holder in peak.holders
        if holder.kind == "outputs"
        and not holder.leaked
        and holder.count < RISES * at_once.get(holder.model, 0)
    ]
    models = [
        replace(model, in_runs=model.in_runs + sum(each.bytes for each in fresh if each.model == model.key))
        for model in peak.models
    ]
    return Holdings(peak.parts, models, [holder for holder in peak.holders if holder not in fresh])


def _subject(reason: Reason) -> Hashable:
    """What is the same at the peak and at the end. Dropped outputs leave their space in the arena."""
    holder = None if reason.cause == "outputs-kept" else reason.holder
    return reason.cause, reason.model and reason.model.key, holder and (holder.kind, holder.place)


def _is_remainder(reason: Reason) -> bool:
    return not reason.model and not (reason.holder and reason.holder.place)


def _with_peak(at_end: list[Reason], at_peak: list[Reason], gone: int) -> list[Reason]:
    """Adds what had more at the peak than at the end, as far as RSS has fallen. malloc has the rest."""
    left: Counter[Hashable] = Counter()
    for reason in at_end:
        left[_subject(reason)] += reason.bytes
    extras = []
    for reason in at_peak:
        kept = min(reason.bytes, left[_subject(reason)])
        left[_subject(reason)] -= kept
        # While one more session loads, it takes more than it keeps.
        if not (kept and reason.cause == "sessions-kept"):
            when: When = "load" if reason.when == "load" else "peak"
            more = reason.bytes - kept
            is_more = kept >= max(more, NOTABLE_BYTES)
            extras.append(replace(reason, when=when, bytes=more, is_more=is_more, is_gone=True))
    found = list(at_end)
    # What has a name comes first. At a peak, the rest of a part is known less well.
    named = [reason for reason in extras if not _is_remainder(reason)]
    freed = sum(reason.bytes for reason in named) - gone
    # The weights of a released session, as far as malloc keeps them, are among what loading has left.
    named = _without_weights(named, min(freed, _left_by_loading(at_end) - _left_by_loading(at_peak)))
    for some in (named, [r for r in extras if _is_remainder(r) and r.cause != "files"]):
        total = sum(reason.bytes for reason in some)
        found += [replace(r, bytes=r.bytes * min(gone, total) // total) for r in some if r.bytes]
        gone -= min(gone, total)
    formerly = max(named, key=lambda reason: reason.bytes, default=None)
    free = _total(r for r in at_peak if (r.cause, r.when, r.model) == ("freed-not-returned", "growth", None))
    return [
        replace(r, formerly=formerly if 2 * freed >= r.bytes else None, at_peak=min(free, r.bytes))
        if r.cause == "freed-not-returned"
        else r
        for r in found
    ]


def _left_by_loading(reasons: Iterable[Reason]) -> int:
    return _total(r for r in reasons if (r.cause, r.when, r.model) == ("freed-not-returned", "load", None))


def _without_weights(reasons: Iterable[Reason], size: int) -> list[Reason]:
    """The reasons, with up to `size` bytes taken out of the weights."""
    found = []
    for reason in reasons:
        taken = min(max(size, 0), reason.bytes) if reason.cause == "weights" else 0
        found.append(replace(reason, bytes=reason.bytes - taken))
        size -= taken
    return found


def _is_startup(reason: Reason) -> bool:
    return reason.when == "load" and reason.cause in _STARTUP_CAUSES


def _total(reasons: Iterable[Reason]) -> int:
    return sum(reason.bytes for reason in reasons)


def _added_up(some: Sequence[Reason]) -> Reason:
    """One reason for several with one cause. The largest speaks for them, if it has most."""
    first, total = some[0], _total(some)
    if first.bytes >= COVERED * total:
        return replace(first, bytes=total)
    return Reason(first.cause, first.when, total, smaller=some)


def _ranked(reasons: Sequence[Reason], least: float) -> list[Reason]:
    """Small reasons with one cause are added up. If much is left over even then, smaller ones count too."""

    def is_notable(reason: Reason) -> bool:
        usual = STARTUP_CODE_BYTES if reason.cause == "files" else STARTUP_BYTES
        return reason.bytes >= max(least, usual * _is_startup(reason))

    listed = [reason for reason in reasons if is_notable(reason)]
    small: dict[tuple[Cause, When], list[Reason]] = defaultdict(list)
    for reason in sorted(reasons, key=lambda reason: -reason.bytes):
        if reason.bytes > 0 and not is_notable(reason):
            small[reason.cause, reason.when].append(reason)
    sums = [_added_up(some) for some in small.values()]
    listed += filter(is_notable, sums)
    left_out = [each for each in sums if not is_notable(each) and not _is_startup(each)]
    grown = [each for each in left_out if each.when == "growth"]
    still_there = _total(each for each in listed if each.when != "peak")
    if _total(grown) >= least and still_there < COVERED * (still_there + _total(grown)):
        listed += [each for each in grown if 2 * each.bytes >= least]
        rest = sorted((each for each in grown if 2 * each.bytes < least), key=lambda each: -each.bytes)
        listed += [Reason("unknown", "growth", _total(rest), smaller=rest)] * (2 * _total(rest) >= least)
    return sorted(listed, key=lambda reason: -reason.bytes)
