"""How many bytes releasing a cause would give back, and how fast it grows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from ortprobe.judge import rising
from ortprobe.judge.causes import Cause
from ortprobe.judge.evidence import Ids, Key, Traits, distinct
from ortprobe.judge.verdict import Observation
from ortprobe.report.data import Rate

# One or two are no rate.
_REPEATED = 3

Size = TypeVar("Size", int, float)


def _counted(cause: Cause, seen: Observation) -> Ids:
    """The parts whose bytes count. An arena counts once: as its regions, or as the buffers in them.

    A value keeps its arena alive once the session has gone. Counting that one arena would make the size
    depend on how the process ended, so arenas count for sessions, for allocators, and where they pile up.
    """
    keys = np.array(cause.parts, np.int64)
    traits, site = seen.groups.traits(keys), cause.head.site
    whole = traits.of_arena.any() and (
        site.is_session or site.resource == "OrtAllocator" or _outlives_sessions(traits, seen)
    )
    return keys[(~traits.is_handle | traits.on_device) & ~(traits.is_buffer if whole else traits.of_arena)]


def _outlives_sessions(parts: Traits, seen: Observation) -> bool:
    """Whether the parts include what was made with a session, from a stack that has made more than one."""
    sessions = seen.groups.sessions()
    for id_ in distinct(parts.calls).tolist():
        call = seen.groups.call(id_)
        setting_up = call and (call.origin in sessions or call.function.endswith("initialize_session"))
        if setting_up and seen.groups.exact_calls(id_) > 1:
            return True
    return False


def _with_parts(cause: Cause, own: Size, parts: Size) -> Size:
    """Adds a head's bytes to its parts'. A handle's own are among those.

    Arena buffers and vendors' blocks count alone: a driver's reserved addresses take no memory.
    """
    if cause.head.site.resource == "arena" or cause.head.site.is_block:
        return own
    return max(own, parts) if cause.head.site.is_handle else own + parts


def size(cause: Cause, seen: Observation) -> int:
    """The bytes that releasing a cause would give back, or did."""
    head, keys = cause.head, _counted(cause, seen)
    live = seen.live.amounts(keys)[:, 1]
    if head.given_back:
        traits = seen.groups.traits(keys)
        # The call that makes a handle also has scratch memory, which no release frees.
        released = (traits.freed_with != 0) | (traits.calls == 0) | head.site.is_python_object
        parts = int((traits.peak_sizes - live)[released].sum())
    else:
        parts = int(live.sum()) * head.amount.number // seen.live.amount(head.key).number

    return _with_parts(cause, head.amount.bytes, parts)


def most_waiting(causes: Sequence[Cause], seen: Observation) -> int:
    """The most bytes that waited for a finalizer at once.

    One line has several groups as its code is compiled again, and their peaks come one after another.
    """
    keys = {cause.head.key for cause in causes}
    peaks = [max(seen.groups.group(key).peak.number, seen.live.amount(key).number) for key in keys]
    sampled = zip(*(seen.series[key].numbers.tolist() for key in keys if key in seen.series), strict=False)
    most = max([*peaks, *map(sum, sampled)])
    return sum(size(cause, seen) for cause in causes) * most // max(sum(peaks), 1)


def _per_iteration(cause: Cause, seen: Observation) -> Rate | None:
    def rate_of(key: Key) -> Rate | None:
        return rising.rate(seen.series[key]) if key in seen.series else None

    own = rate_of(cause.head.key)
    if own is None:
        return None
    parts = sum(found.bytes or 0 for key in _counted(cause, seen).tolist() if (found := rate_of(key)))
    return Rate(own.count, _with_parts(cause, own.bytes or 0, parts))


def rate(causes: Sequence[Cause], total: int, seen: Observation) -> Rate | None:
    """What one iteration of a probe adds, or one call in a watched program. `total` is the causes' size."""
    heads = [cause.head for cause in causes]
    number = sum(head.amount.number for head in heads)
    if seen.mode != "watch":
        rates = [
            found
            for cause in causes
            if (cause.head.shape or number > 1) and (found := _per_iteration(cause, seen))
        ]
        return Rate(sum(r.count for r in rates), sum(r.bytes or 0 for r in rates)) if rates else None
    if number < _REPEATED and not any(head.shape for head in heads):
        return None
    # Outside any API call, each making counts as an iteration.
    calls = sum(
        {
            head.site.outermost: seen.groups.exact_calls(head.key) if head.site.call else number
            for head in heads
        }.values()
    )
    calls = max(calls, 1)
    return Rate(0 if all(head.shape == "larger" for head in heads) else number / calls, total / calls)
