"""Decides the causes that follow from a process's state alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ortprobe.report.state import Reason, Session, State, by_model

# Less than either of these is what any program has.
NOTABLE_BYTES, NOTABLE_SHARE = 8_000_000, 0.02


def reasons(state: State) -> list[Reason]:
    """Every notable cause, largest first."""
    found = [reason for sessions in by_model(state.sessions) for reason in _of_model(sessions)]
    found += [
        Reason("freed-not-returned", "growth", state.parts["allocator-free"], (), ("trim",)),
        Reason("application", "growth", state.parts["application"]),
        Reason("shared-memory", "growth", state.parts["shared-memory"]),
        Reason("managed-heap", "growth", state.parts["managed-heap"]),
        Reason("unknown", "growth", state.parts["other"]),
    ]
    least = max(NOTABLE_BYTES, NOTABLE_SHARE * state.rss)
    return sorted((reason for reason in found if reason.bytes >= least), key=lambda reason: -reason.bytes)


def _of_model(sessions: Sequence[Session]) -> Iterator[Reason]:
    def total(name: str) -> int:
        return sum(getattr(session, name) for session in sessions)

    kept = total("tensor_bytes")
    if not sessions[0].alive and kept:  # the tensors are all that keeps these arenas
        kept += sessions[0].in_arenas("free")
    else:
        yield _of_free_space(sessions)
    if len(sessions) > 1:
        yield Reason("sessions-kept", "growth", total("weights") + total("heap"), sessions)
    else:
        yield Reason("weights", "load", total("weights"), sessions)
        yield Reason("unknown", "growth", total("heap"), sessions)
    yield Reason("outputs-kept", "growth", kept, sessions)
    yield Reason("runs-in-progress", "peak", total("run_bytes"), sessions)
    yield Reason("threads", "load", total("pool_bytes"), sessions)
    yield Reason("new-shapes", "growth", total("pattern_bytes"), sessions, ("no-patterns",))


def _of_free_space(sessions: Sequence[Session]) -> Reason:
    free, shrinkable, shrinkages, weights, peak = (
        sum(session.in_arenas(name) for session in sessions)
        for name in ("free", "shrinkable", "shrinkages", "weights", "peak")
    )
    settings = ("shrinkage",) if 2 * shrinkable >= free and not shrinkages else ("no-arena", "mmap-threshold")
    # Older releases load weights into the arena, and free them there once they are prepacked.
    left_by_loading = min(free - (peak - weights), weights)
    if 2 * left_by_loading > free:
        return Reason("freed-not-returned", "load", free, sessions, settings)
    return Reason("larger-input", "growth", free, sessions, settings)
