"""Words the causes that a process's state shows, each with advice in the program's language."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ortprobe.report.advice import advice
from ortprobe.report.memory import Language, LiveTensors, MemoryCause
from ortprobe.report.outcome import round_size
from ortprobe.report.state import Gap, Reason, Session, State, merged_tensors
from ortprobe.text import plural

_MOST_SHAPES = 3
_WATCH = "to see what adds to it, and from which line: ortprobe watch --pid PID"
_MANAGED = {
    "java": [
        "to see which objects fill it: jcmd PID GC.class_histogram",
        "the JVM lets its heap grow to a quarter of the memory; to bound it, start java with -Xmx or "
        "-XX:MaxRAMPercentage, and leave room for ONNX Runtime beside it",
    ],
    "c#": [
        "to see which objects fill it: dotnet-gcdump report -p PID",
        "to bound it, set DOTNET_GCHeapHardLimit (bytes, in hexadecimal), "
        "and leave room for ONNX Runtime beside it",
    ],
}
_UNRECOGNISED = "was not laid out as in any known release, or kept changing as it was read"
_GAPS: dict[Gap, str] = {
    "malloc": "{malloc} does not show which of its blocks are free, nor which are ONNX Runtime's",
    "session": f"a session is still loading, or {_UNRECOGNISED}",
    "arena": f"an arena {_UNRECOGNISED}",
    "tensors": f"a session's weights {_UNRECOGNISED}".replace("was", "were", 1),
    "provider": "what a provider's own libraries hold cannot be told from the program's memory",
    "managed-heap": "the garbage-collected heap was not found",
}


def notes(state: State) -> list[str]:
    """Says why memory could not be placed."""
    malloc = state.malloc or "this process's malloc"
    return [_GAPS[gap].format(malloc=malloc) + ", so the rest is counted as `other`" for gap in state.gaps]


def worded(reason: Reason, state: State, language: Language) -> MemoryCause:
    first, *rest = _explanation(reason, state)
    explanation = [f"{round_size(reason.bytes)} {first}", *rest]
    remedies = _advice(reason, state, language)
    return MemoryCause(reason.cause, reason.when, reason.bytes, explanation, remedies, list(reason.settings))


def _model(sessions: Sequence[Session], state: State) -> str:
    """A model's file name, or its whole path where another model has the same name."""
    path = sessions[0].path
    if path is None:
        return "a model that was loaded from bytes" if sessions[0].alive else "no live session"
    name = os.path.basename(path)
    namesakes = {each.path for each in state.sessions if each.path and os.path.basename(each.path) == name}
    return path if len(namesakes) > 1 else name


def tensors_text(tensors: LiveTensors) -> str:
    """Such as "float32 [4096, 64]"."""
    return f"{tensors.element_type} {'of other shapes' if tensors.shape is None else tensors.shape}"


def _explanation(reason: Reason, state: State) -> list[str]:
    """The first sentence follows the number of bytes."""
    sessions = reason.sessions
    model = _model(sessions, state) if sessions else ""
    match reason.cause:
        case "larger-input" | "freed-not-returned" if sessions:
            return _of_arenas(reason, model)
        case "outputs-kept":
            groups = merged_tensors(sessions)
            if users := _sharing(sessions):
                model = f"the {users:,} sessions that share an arena"
            live = plural(sum(group.count for group in groups), "live tensor")
            kept = ", and in the arenas that they keep alive" * (
                not sessions[0].alive and bool(sessions[0].arenas)
            )
            if len(groups) == 1:
                return [f"is in {live}, {tensors_text(groups[0])}, from {model}{kept}"]
            largest = (f"{group.count:,} of {tensors_text(group)}" for group in groups[:_MOST_SHAPES])
            return [f"is in {live} from {model}{kept}", f"the largest groups are {', '.join(largest)}"]
        case "weights":
            mapped = sessions[0].mapped_weights
            return [
                f"is the weights of {model}"
                + f", {round_size(mapped)} of it mapped from a file" * bool(mapped)
            ]
        case "sessions-kept":
            return [f"is the weights and graphs of {len(sessions):,} sessions of {model}"]
        case "runs-in-progress":
            return [
                f"is in use by {plural(sum(each.runs for each in sessions), 'run')} of {model}, in progress"
            ]
        case "threads":
            threads = plural(sum(each.threads for each in sessions), "thread")
            return [f"is the thread pools of {plural(len(sessions), 'session')} of {model}, with {threads}"]
        case "new-shapes":
            return [
                f"is the memory patterns of {model}, which keeps one for each input shape that it has seen"
            ]
        case "freed-not-returned":
            return ["has been freed, and malloc keeps it for reuse"]
        case "application":
            return ["is held by no session or tensor: it is the program's own, its interpreter's, or leaked"]
        case "shared-memory":
            return ["is shared memory, such as anonymous shared mappings and files in /dev/shm"]
        case "managed-heap":
            return [f"is the garbage-collected heap of {'the JVM' if state.managed == 'java' else '.NET'}"]
    if any(session.profiling for session in sessions):
        return [f"is the graph and the profile of {model}, which grows with each run while profiling is on"]
    return [f"is the graph and the caches of {model}" if sessions else "could not be placed"]


def _sharing(sessions: Sequence[Session]) -> int:
    """How many sessions share an arena of theirs, or 0."""
    return max(
        (arena.sessions for each in sessions for arena in each.arenas if arena.sessions > 1), default=0
    )


def _of_arenas(reason: Reason, model: str) -> list[str]:
    arenas = [arena for session in reason.sessions for arena in session.arenas if not arena.on_device]
    if users := _sharing(reason.sessions):
        which = f"the arena that {users:,} sessions share"
    else:
        which = f"the {'arena' if len(arenas) == 1 else f'{len(arenas):,} arenas'} of {model}"
    needed = round_size(max(arena.peak - arena.weights for arena in arenas))
    why = (
        "left by loading"
        if reason.when == "load"
        else f"which has needed up to {needed} at once beside the weights"
    )
    sentences = [f"is free space in {which}, {why}"]
    return sentences + ["shrinkage has been used on it, and has left this"] * any(
        a.shrinkages for a in arenas
    )


def _advice(reason: Reason, state: State, language: Language) -> list[str]:
    if reason.cause == "managed-heap" and state.managed:
        return _MANAGED[state.managed]
    if reason.cause == "unknown" and any(session.profiling for session in reason.sessions):
        return ["create the session without profiling"]
    if reason.cause in ("application", "unknown"):
        return [_WATCH]
    if "no-arena" in reason.settings:
        return advice("no-arena", language)
    return advice("larger-input" if "shrinkage" in reason.settings else reason.cause, language)
