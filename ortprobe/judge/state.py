"""Turns a process's state into the facts of its account, as far as they need no history."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ortprobe.report.holdings import Holder, Holdings, Model, Runs
from ortprobe.report.state import Session, State, by_model, merged_tensors


def holdings(state: State) -> Holdings:
    groups = list(enumerate(by_model(state.sessions), 1))
    models = [_model(key, sessions) for key, sessions in groups]
    return Holdings(
        state.parts, models, [each for key, sessions in groups for each in _holders(key, sessions)]
    )


def _total(sessions: Sequence[Session], name: str) -> int:
    return sum(getattr(session, name) for session in sessions)


def _model(key: int, sessions: Sequence[Session]) -> Model:
    arenas = [arena for session in sessions for arena in session.arenas if not arena.on_device]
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


def _holders(key: int, sessions: Sequence[Session]) -> Iterator[Holder]:
    yield Holder(
        "outputs", _total(sessions, "tensor_bytes"), key, model=key, tensors=merged_tensors(sessions)
    )
    yield Holder("patterns", _total(sessions, "pattern_bytes"), key, model=key)
    if _total(sessions, "alive") <= 1:
        profiling = any(session.profiling for session in sessions)
        yield Holder("ort-heap", _total(sessions, "heap"), key, model=key, profiling=profiling)
