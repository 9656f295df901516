"""Runs a model on one candidate after another, until it finds inputs that the model takes.

A kernel may crash or hang on a size that it did not expect. So this has a process of its own, which records
each attempt before it makes it, and a new process can go on from that record.
"""

from __future__ import annotations

import resource
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from ortprobe.api.errors import model_name, plain_message
from ortprobe.api.session import Session
from ortprobe.errors import OrtError
from ortprobe.inputs.candidates import Candidates, Choice, with_values
from ortprobe.probes import search_notes
from ortprobe.probes.fixture import session_keywords
from ortprobe.probes.search_notes import Attempt
from ortprobe.probes.settings import Settings
from ortprobe.system.linux import available_memory

if TYPE_CHECKING:
    from ortprobe.api.library import Library

# The models tried took under 100 attempts. The other limits are for large models and fragile kernels.
_MOST_ATTEMPTS = 500
_MOST_DEATHS = 5
MOST_SECONDS = 120.0
# A candidate that takes longer or more than this is of no use to probes, which repeat it many times.
LONGEST_RUN = 60.0
_MOST_MEMORY = 4 << 30


@dataclass(frozen=True)
class Search:
    """How a search ended. `choice` is None if nothing ran. `note` is None if the first guess did."""

    choice: Choice | None
    shapes: dict[str, list[int]] = field(default_factory=dict)
    note: str | None = None


class _OutOfAttemptsError(Exception):
    pass


def search(
    library: Library,
    settings: Settings,
    earlier: Sequence[Attempt],
    timeout: float,
    record: Callable[[list[Attempt]], object],
) -> Search:
    """`earlier` are not made again. The process dies of SIGALRM if loading or a run takes too long."""
    path = settings.models[0]
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    _alarm(timeout)
    keywords = session_keywords(settings)
    keywords["arena"] = False
    with Session(library, path, **keywords) as session:
        candidates = Candidates(session.inputs, settings.dims, settings.inputs, model_name(path))
        attempts: list[Attempt] = []
        deadline = time.monotonic() + MOST_SECONDS

        def failure_of(choice: Choice) -> str | None:
            if len(attempts) < len(earlier):
                attempts.append(earlier[len(attempts)])
                return attempts[-1].failure
            deaths = sum(attempt.died for attempt in attempts)
            late = bool(attempts) and time.monotonic() > deadline
            if len(attempts) >= _MOST_ATTEMPTS or deaths >= _MOST_DEATHS or late:
                raise _OutOfAttemptsError
            if attempts and len(attempts) == max(len(earlier), 1):
                _protect_the_machine()
            record([*attempts, Attempt(choice)])
            _alarm(min(timeout, LONGEST_RUN))
            attempts.append(Attempt(choice, _failure(session, settings, choice)))
            return attempts[-1].failure

        with suppress(_OutOfAttemptsError):
            candidates.search(failure_of)
        found = next((each.choice for each in reversed(attempts) if each.failure is None), None)
        if found is None:
            return Search(None, note=search_notes.none_ran(settings, candidates, attempts))
        note = search_notes.found(settings, candidates, found, attempts) if len(attempts) > 1 else None
        return Search(found, candidates.shapes(found), note)


def _alarm(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e6))  # the timer takes no endless time


def _failure(session: Session, settings: Settings, choice: Choice) -> str | None:
    feeds = with_values(session.example_inputs(settings.dims | choice.dims, settings.inputs), choice.values)
    try:
        outputs = session.run(feeds)
    except OrtError as error:
        return plain_message(error)
    except MemoryError:
        return "its outputs do not fit in memory"
    has_zero = 0 in (*choice.dims.values(), *choice.values.values())
    return "every output is empty" if has_zero and all(map(_is_empty, outputs)) else None


def _is_empty(output: Any) -> bool:
    return 0 in getattr(output, "shape", ())


def _protect_the_machine() -> None:
    """A small input can ask for a huge tensor. That allocation then fails, and the search goes on."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().vms + min(_MOST_MEMORY, available_memory() // 2)
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
