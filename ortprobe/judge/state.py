"""Turns a process's state into the facts of its account, as far as they need no history."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from ortprobe.report.holdings import Holder, Holdings, Model, Runs
from ortprobe.report.memory import PARTS, SessionMemory
from ortprobe.report.state import Session, State, by_model, merged_tensors

# An arena that has needed this many times what the runs that were seen needed has grown for an earlier one.
_UNSEEN_RUN = 2
# A model's fields that are current in a ledger's reading.
_RECORDED = (
    "weights",
    "arena_free",
    "shrinkable",
    "small_regions",
    "in_runs",
    "past_outputs",
    "past_outputs_stack",
)


def holdings(state: State) -> Holdings:
    groups = list(enumerate(by_model(state.sessions), 1))
    models = [_model(key, sessions) for key, sessions in groups]
    return Holdings(
        state.parts, models, [each for key, sessions in groups for each in _holders(key, sessions)]
    )


def with_earlier(recorded: Holdings, earlier: Sequence[Session]) -> Holdings:
    """Adds what only the state tells of the sessions from before a ledger. Its models have their amounts."""
    groups: dict[Hashable, list[Session]] = {sessions[0].model: sessions for sessions in by_model(earlier)}
    models, holders = [], list(recorded.holders)
    for model in recorded.models:
        if sessions := groups.get(model.key):
            read, seen = _model(model.key, sessions), model.runs
            # An arena's peak includes the outputs that are kept in it.
            need = read.runs.need - _total(sessions, "tensor_bytes")
            explains_arena = seen.count and _UNSEEN_RUN * seen.together >= need
            amounts = {name: getattr(model, name) for name in _RECORDED}
            models.append(replace(read, **amounts, runs=seen if explains_arena else _unseen(read.runs, seen)))
            unrecorded = [
                replace(each, tensors=each.earlier_tensors, tensor_bytes=each.earlier_bytes)
                for each in sessions
            ]
            holders += _holders(model.key, unrecorded)
        else:
            models.append(model)
    return Holdings(recorded.parts, models, holders)


def _unseen(read: Runs, seen: Runs) -> Runs:
    """The largest run came before those that were seen."""
    return replace(read, distinct_shapes=seen.distinct_shapes, has_patterns=seen.has_patterns)


def session_memory(sessions: Sequence[Session]) -> SessionMemory:
    """A report's entry for the sessions of one model."""
    path, peaks = sessions[0].path, [arena.peak for session in sessions for arena in session.arenas]
    return SessionMemory(
        model=sessions[0].name,
        count=sum(session.alive for session in sessions),
        weights=sum(session.weights for session in sessions),
        arena_used=sum(session.in_arenas("used") for session in sessions),
        arena_free=sum(session.in_arenas("free") for session in sessions),
        path=path,
        arena_peak=max(peaks, default=None),
        tensors=merged_tensors(sessions),
        threads=sum(session.threads for session in sessions),
    )


def device_holdings(state: State) -> Holdings:
    """The same for the arenas on GPUs. What is in use there during a run is taken to be the run's."""
    parts, models, holders = dict.fromkeys(PARTS, 0), [], []
    for key, sessions in enumerate(by_model(state.sessions), 1):
        weights, used, free = (
            sum(session.in_arenas(name, on_device=True) for session in sessions)
            for name in ("weights", "used", "free")
        )
        in_runs = sum(session.in_arenas("used", on_device=True) for session in sessions if session.runs)
        model = _model(key, sessions, on_device=True)
        kept = used - in_runs
        model = replace(model, mapped_weights=0, graph=0, pools=0)
        models.append(replace(model, weights=weights, in_runs=in_runs, past_outputs=kept))
        holders.append(Holder("outputs", kept, key, model=key))
        for part, size in (("weights", weights), ("arena-used", used), ("arena-free", free)):
            parts[part] += size
    return Holdings(parts, models, holders)


def _total(sessions: Sequence[Session], name: str) -> int:
    return sum(getattr(session, name) for session in sessions)


def _model(key: Hashable, sessions: Sequence[Session], *, on_device: bool = False) -> Model:
    arenas = [arena for session in sessions for arena in session.arenas if arena.on_device == on_device]
    alive, needs = _total(sessions, "alive"), [arena.peak - arena.weights for arena in arenas]
    return Model(
        key,
        sessions[0].path,
        alive=alive,
        made=alive,
        most_alive=alive,
        weights=_total(sessions, "weights"),
        mapped_weights=_total(sessions, "mapped_weights"),
        arena_weights=sum(arena.weights for arena in arenas),
        graph=_total(sessions, "heap") if alive > 1 else 0,
        pools=_total(sessions, "pool_bytes"),
        threads=_total(sessions, "threads"),
        arena_users=max((arena.sessions for arena in arenas), default=1),
        arena_free=sum(arena.free for arena in arenas),
        shrinkable=sum(arena.shrinkable for arena in arenas),
        in_runs=_total(sessions, "run_bytes"),
        runs=Runs(
            need=max(needs, default=0),
            together=sum(needs),
            most_at_once=_total(sessions, "runs"),
            has_shrunk=any(arena.shrinkages for arena in arenas),
        ),
    )


def _holders(key: Hashable, sessions: Sequence[Session]) -> Iterator[Holder]:
    yield Holder(
        "outputs", _total(sessions, "tensor_bytes"), key, model=key, tensors=merged_tensors(sessions)
    )
    yield Holder("patterns", _total(sessions, "pattern_bytes"), key, model=key)
    if _total(sessions, "alive") <= 1:
        profiling = any(session.profiling for session in sessions)
        yield Holder("ort-heap", _total(sessions, "heap"), key, model=key, profiling=profiling)
