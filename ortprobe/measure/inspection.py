"""Turns the state that is read from a process, a service or a core file into results."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from ortprobe.judge.account import account
from ortprobe.judge.state import device_holdings, holdings, session_memory
from ortprobe.measure.explanation import worded
from ortprobe.report import causes
from ortprobe.report.command_line import without_values
from ortprobe.report.data import Result
from ortprobe.report.memory import DeviceMemory, Memory, Service, Usage
from ortprobe.report.state import State, by_model
from ortprobe.state import read_state
from ortprobe.system.process import ProcessMemory

_NOT_JUDGED = "no leak was judged, since only the memory's state was read; `ortprobe watch` finds leaks"


def memory() -> Memory:
    """Says where this process's memory is: its parts, its sessions, and the causes with their remedies.

    It reads the state of every ONNX Runtime in the process, and needs no preparation.
    """
    with closing(ProcessMemory(os.getpid())) as own:
        return memory_of(read_state(own))


def memory_of(state: State) -> Memory:
    usage = Usage(state.rss, state.parts)
    facts = holdings(state)
    process = causes.Process(facts.models, state.managed or state.language, is_traced=False)
    found = worded(account(facts), process, has_threshold=bool(state.malloc))
    found += worded(account(device_holdings(state)), replace(process, on_device=True), has_threshold=True)
    on_device = [arena for session in state.sessions for arena in session.arenas if arena.on_device]
    used = sum(arena.weights + arena.used for arena in on_device)
    taken = used + sum(arena.free for arena in on_device)
    return Memory(
        usage,
        usage,
        sessions=[session_memory(sessions) for sessions in by_model(state.sessions)],
        notes=causes.notes(state),
        device=DeviceMemory(taken, taken, used) if on_device else None,
    ).with_causes(found)


def inspected(state: State, arguments: Sequence[str], pid: int) -> Result:
    """Its name has only the program and the script: reports get uploaded, and arguments hold secrets."""
    program, *rest = shlex.split(without_values(arguments))
    words = [program, *(word for word in rest if not word.startswith(("-", "...")))]
    name = " ".join(map(os.path.basename, words))
    return Result(name, notes=[_NOT_JUDGED], skipped=True, pid=pid, memory=memory_of(state), inspected=True)


def service_of(states: Sequence[State], limit: int | None) -> Service:
    """The states must have been read with their shares."""
    parts: Counter[str] = Counter()
    for state in states:
        parts.update(state.shares)
    return Service(parts.total(), dict(parts), limit, len(states), sum(state.rss for state in states))
