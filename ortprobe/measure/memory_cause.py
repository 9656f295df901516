"""Why memory grew: the one cause that accounts for most of it, with the evidence in words."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from ortprobe.judge import rising, sizes
from ortprobe.judge.causes import Cause as FoundCause
from ortprobe.judge.evidence import Call, Namer, SessionUse, Site
from ortprobe.judge.stacks import whole_stacks
from ortprobe.judge.verdict import Observation
from ortprobe.measure.reading import Reading, Readings, SessionBytes
from ortprobe.report.advice import advice
from ortprobe.report.frames import Frame
from ortprobe.report.languages import Binding, beyond_binding, language_of
from ortprobe.report.memory import Cause, DeviceMemory, Language, Memory, SessionMemory
from ortprobe.report.outcome import round_size
from ortprobe.text import plural

# Less growth than both of these is what any program does as it warms up.
NOTABLE_BYTES, NOTABLE_SHARE = 8_000_000, 0.05
_HOLD_OUTPUTS = ("OrtValue", "OrtIoBinding", "IOBinding", "output-array")
_KEPT = {"outputs-kept": "OrtValue", "sessions-kept": "OrtSession"}


class _Candidate(NamedTuple):
    """`stack` is the code that is to take the advice."""

    size: int
    cause: Cause
    explanation: list[str]
    stack: tuple[Frame, ...] = ()
    has_remedy: bool = True
    binding: Binding | None = None


@dataclass(frozen=True)
class _Session:
    """Its bytes `before` the growth and `after` it. `left` is the heap of its runs at the very end."""

    shown: SessionMemory
    use: SessionUse
    before: SessionBytes
    after: SessionBytes
    left: int = 0

    def added(self, *names: str) -> int:
        return sum(getattr(self.after, name) - getattr(self.before, name) for name in names)

    def __str__(self) -> str:
        which = "the session" if self.shown.count <= 1 else f"the {self.shown.count:,} sessions"
        made = f" made at {_where(self.shown.stack)}" if self.shown.stack else " made before tracing began"
        return which + made + (f" ({self.shown.model})" if self.shown.model else "")


def _where(stack: Sequence[Frame]) -> str:
    frame = next((frame for frame in beyond_binding(stack) or stack if frame.line), stack[0])
    if frame.file:
        return f"{os.path.basename(frame.file)}:{frame.line}"
    return frame.function or f"{frame.module}+{frame.offset or 0:#x}"


def _language(stack: Sequence[Frame]) -> Language:
    """The language in which to give advice."""
    language = language_of(stack)
    return language if language in ("python", "c++", "javascript") else "c"


def _remedies(found: _Candidate) -> list[str]:
    """Lines to paste. Where there are none in the caller's language, its binding's words for releasing."""
    binding, resource = found.binding, _KEPT.get(found.cause, "")
    if binding and resource in binding.releases and binding.language not in get_args(Language):
        return [binding.releases[resource].advice]
    return advice(found.cause, _language(found.stack)) if found.has_remedy else []


def _sessions(start: Reading, grown: Reading, seen: Observation, namer: Namer) -> list[_Session]:
    uses = seen.groups.sessions()
    calls = [call for use in uses.values() for call in (use.made_by, use.largest_run) if call]
    sites: dict[Call | None, Site] = {call: Site("OrtSession", call.function, call=call) for call in calls}
    stacks = whole_stacks(sites.values(), namer)
    found = []
    for origin, use in uses.items():
        now = grown.sessions.get(origin, SessionBytes())
        shown = SessionMemory(
            use.model,
            stacks[sites[use.made_by]],
            now.count,
            now.weights,
            now.arena_used,
            now.arena_free,
            ", ".join(f"{name} {shape}" for name, shape in use.largest_input.items()) or None,
            stacks[sites[use.largest_run]] if use.largest_run else (),
            use.distinct_shapes,
            use.most_runs,
        )
        found.append(_Session(shown, use, start.sessions.get(origin, SessionBytes()), now))
    return sorted(found, key=lambda s: -(s.after.weights + s.after.arena_used + s.after.arena_free))


def _of_causes(
    cause: Cause, found: list[FoundCause], words: str, seen: Observation, namer: Namer
) -> _Candidate:
    """`words` has a place for the bytes, the number and type, and the place of the largest."""
    if not found:
        return _Candidate(0, cause, [])
    sized = [(sizes.size(each, seen), each.head) for each in found]
    size, head = max(sized, key=lambda pair: pair[0])
    stack = seen.stacks.whole(head.site)
    what = (
        plural(head.amount.number, "block")
        if head.site.resource in ("heap", "arena")
        else f"{head.amount.number:,} {head.site.resource}"
    )
    sentence = words.format(round_size(size), what, _where(stack) if stack else "an unknown place")
    return _Candidate(
        sum(size for size, _ in sized), cause, [sentence], stack, binding=seen.stacks.binding(head.site)
    )


def _of_finalized(found: list[FoundCause], seen: Observation) -> _Candidate:
    if not found:
        return _Candidate(0, "outputs-kept", [])
    site = max(found, key=lambda each: sizes.size(each, seen)).head.site
    line = seen.stacks.source_place(site)
    size = sizes.most_waiting(
        [each for each in found if seen.stacks.source_place(each.head.site) == line], seen
    )
    stack = seen.stacks.whole(site)
    where = _where(stack) if stack else "an unknown place"
    sentence = f"{round_size(size)} was held by {site.resource} from {where}, which waited for a finalizer"
    cause: Cause = "sessions-kept" if site.is_session else "outputs-kept"
    return _Candidate(size, cause, [sentence], stack, binding=seen.stacks.binding(site))


def _of_runs(session: _Session, size: int, *, in_arena: bool) -> _Candidate:
    use, shown = session.use, session.shown
    at = f", at {_where(shown.largest_run)}" if shown.largest_run else ""
    if not in_arena:
        first = f"{round_size(size)} was taken by runs of {session}, and given back after them"
    elif 2 * session.after.arena_free >= size:
        first = f"{round_size(session.after.arena_free)} is free space in the arena of {session}"
    else:
        first = f"{round_size(size)} is in the arena of {session}"
    kept = "and is kept for the next {}" if in_arena else ""
    if use.grown_for_overlap > use.grown_for_input or (use.most_runs > 1 and use.distinct_shapes == 1):
        why = f"it grew for {use.most_runs:,} runs at once{at}" + (", " + kept.format("time") if kept else "")
        return _Candidate(size, "concurrent-runs", [first, why], shown.largest_run, in_arena)
    why = f"it grew for {shown.largest_input or 'the largest input'}{at}" + (
        ", " + kept.format("run of that size") if kept else ""
    )
    return _Candidate(size, "larger-input", [first, why], shown.largest_run, in_arena)


def _of_sessions(sessions: list[_Session], held: int, waited: int, *, at_peak: bool) -> list[_Candidate]:
    """`held` bytes of what runs took are explained already, as outputs or as findings.

    `waited` bytes are those of handles that waited for a finalizer, whose space is in use or free by now.
    """
    if not sessions:
        return []
    arena = max(sessions, key=lambda s: s.added("arena_used", "arena_free"))
    heap = max(sessions, key=lambda s: s.added("run_heap"))
    used, free, run_heap = (
        sum(s.added(name) for s in sessions) for name in ("arena_used", "arena_free", "run_heap")
    )
    found = [_of_runs(arena, free + max(used - held, 0) - waited, in_arena=True)]
    run_heap -= max(held - used, 0)
    run = heap.use.largest_run
    if at_peak and heap.after.run_heap > 2 * heap.left:
        found.append(_of_runs(heap, run_heap, in_arena=False))
    elif run and not run.profiling and heap.use.distinct_shapes >= rising.RISES:
        keeper = "a memory pattern, or a provider's cache," if run.mem_pattern else "a provider's cache"
        words = [
            f"{round_size(run_heap)} was added by runs of {heap}",
            f"it has seen {heap.use.distinct_shapes:,} distinct input shapes, and keeps {keeper} for each",
        ]
        found.append(_Candidate(run_heap, "new-shapes", words, heap.shown.largest_run, run.mem_pattern))
    return found


def _candidates(
    start: Reading,
    grown: Reading,
    sessions: list[_Session],
    causes: list[FoundCause],
    seen: Observation,
    namer: Namer,
    *,
    at_peak: bool,
) -> list[_Candidate]:
    def added(part: str) -> int:
        return grown.usage.parts[part] - start.usage.parts[part]

    waited = _of_finalized([cause for cause in causes if cause.head.evidence == "finalized"], seen)
    causes = [c for c in causes if c.head.evidence != "finalized" and (at_peak or not c.head.given_back)]
    device = {
        cause
        for cause in causes
        if cause.head.site.call and cause.head.site.is_handle and not cause.head.site.call.runtime
    }
    leaks = [
        c
        for c in causes
        if c not in device
        and (c.head.evidence == "lost" or (c.head.kind == "leak" and not c.head.site.is_handle))
    ]
    kept = [cause for cause in causes if cause not in leaks]
    outputs = [cause for cause in kept if cause.head.site.resource in _HOLD_OUTPUTS]
    several = [cause for cause in kept if cause.head.site.is_session and cause.head.amount.number > 1]
    found = [
        _of_causes("leak", leaks, "{} is leaked: {} from {}", seen, namer),
        _of_causes("outputs-kept", outputs, "{} is held by {} from {}, which the program keeps", seen, namer),
        _of_causes(
            "sessions-kept", several, "{} is held by {} from {}, which the program keeps", seen, namer
        ),
    ]
    # The arenas of kept sessions are part of those.
    made_by = {
        cause.head.site.call.origin
        for cause in (*several, *leaks)
        if cause.head.site.call and cause.head.shape
    }
    single = [session for session in sessions if session.use.made_by.origin not in made_by]
    stack = sessions[0].shown.stack if sessions else ()
    freed = f"{round_size(grown.usage.parts['allocator-free'])} has been freed, and malloc keeps it for reuse"
    # What a client loses lies in the application's part.
    application = added("application") - sum(c.head.amount.bytes for c in leaks if c.head.site.is_clients_own)
    own = f"{round_size(application)} is the program's own or its interpreter's, and not ORT's"
    return [
        *found,
        waited,
        *_of_sessions(single, found[0].size + found[1].size, waited.size, at_peak=at_peak),
        _Candidate(added("allocator-free"), "freed-not-returned", [freed], stack),
        _Candidate(application, "application", [own]),
    ]


def explain(readings: Readings, causes: list[FoundCause], seen: Observation, namer: Namer) -> Memory:
    start, end = readings.start, readings.end
    device = (
        DeviceMemory(readings.device_peak, end.device, end.device_arena_used)
        if readings.device_peak
        else None
    )
    memory = Memory(
        readings.peak.usage,
        end.usage,
        start=start.usage,
        timeline=readings.timeline,
        notes=readings.notes,
        device=device,
    )
    grown = end if memory.grown_to is end.usage else readings.peak
    sessions = [
        replace(s, left=end.sessions.get(s.use.made_by.origin, SessionBytes()).run_heap)
        for s in _sessions(start, grown, seen, namer)
    ]
    memory = replace(memory, sessions=[session.shown for session in sessions])
    # Code that is paged in is no growth, and nor is loading each of the program's models once.
    loading = sum(max(s.added("weights", "setup_heap"), 0) for s in sessions if s.after.count == 1)
    # What malloc keeps of a built-in probe's frees says nothing about the model, or about the user's program.
    ignored = ("files", "allocator-free") if readings.frees_on_purpose else ("files",)
    added = (
        sum(grown.usage.parts[part] - size for part, size in start.usage.parts.items() if part not in ignored)
        - loading
    )
    if added < max(NOTABLE_BYTES, NOTABLE_SHARE * start.usage.rss):
        return memory
    candidates = _candidates(start, grown, sessions, causes, seen, namer, at_peak=grown is not end)
    best = max(
        (c for c in candidates if not (readings.frees_on_purpose and c.cause == "freed-not-returned")),
        key=lambda c: c.size,
    )
    rest = {part: grown.usage.parts[part] - start.usage.parts[part] for part in ("other", "ort-heap")}
    part = max(rest, key=lambda name: rest[name])
    if 2 * best.size < rest[part] or best.size <= 0:
        return replace(
            memory,
            cause="unknown",
            explanation=[f"{round_size(rest[part])} was added to `{part}`", *readings.notes],
        )
    return replace(memory, cause=best.cause, explanation=best.explanation, advice=_remedies(best))
