"""Runs a model on one candidate after another, until it finds inputs that the model takes.

A kernel may crash or hang on a size that it did not expect. So the search has a child of its own, which tells
each attempt before it makes it, and a new child can go on from there.
"""

from __future__ import annotations

import math
import shlex
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ortprobe.api.errors import model_name, plain_message
from ortprobe.api.library import open_library
from ortprobe.api.search import find_library
from ortprobe.api.session import Session
from ortprobe.errors import OrtError, UnsupportedError, UsageError
from ortprobe.inputs.candidates import Candidates, Choice, with_values
from ortprobe.inputs.dimensions import settable_names
from ortprobe.inputs.types import ValueInfo
from ortprobe.probes.fixture import session_keywords
from ortprobe.probes.settings import INPUTS_REMEDY, Settings
from ortprobe.probes.workload import Workload
from ortprobe.system.child import Limits, change_limits, limit_allocations, tell
from ortprobe.system.fork_server import ForkServer
from ortprobe.system.linux import available_memory
from ortprobe.text import plural, printable

# The models tried took under 100 attempts. The other limits are for large models and fragile kernels.
_MOST_ATTEMPTS = 500
_MOST_DEATHS = 5
_MOST_SECONDS = 120.0
# A candidate that takes longer or more than this is of no use to probes, which repeat it many times.
_LONGEST_RUN = 60.0
_MOST_MEMORY = 4 << 30
# `check` makes some 70 runs. If each takes more CPU time than this, shorter ones are worth a search.
_SLOW_RUN = 0.5
# A decoder has two inputs for each layer, and `input_shapes` has them all.
_MOST_SHOWN = 6
_LONGEST_ERROR = 400


@dataclass(frozen=True)
class Attempt:
    """One try. `failure` is None if it ran, or is about to. `died`: it crashed or hung its process.

    `seconds` is the CPU time of its run, and `elements` counts what that gave out.
    """

    choice: Choice
    failure: str | None = None
    died: bool = False
    seconds: float = 0
    elements: int = 0


@dataclass(frozen=True)
class Search:
    """How a search ended. `choice` is None if nothing ran. `note` is None if the first guess did."""

    choice: Choice | None
    shapes: dict[str, list[int]] = field(default_factory=dict)
    note: str | None = None


class _OutOfAttemptsError(Exception):
    pass


def find_inputs(
    server: ForkServer,
    models: Sequence[Settings],
    library: Path,
    jobs: int,
    timeout: float,
    *,
    quick: bool = False,
) -> dict[Path, Search]:
    """Searches for the inputs of the one model in each of `models`. `timeout` is for loading, and for a run.

    A model is left out if the build is too old for it, or died while loading it or on the first guess. Its
    probes then meet the same, and report it. Looking for inputs that avoid that crash would hide it.

    With `quick`, a slow model gets the values on which it gives the shortest outputs.
    """
    searches = {}
    waiting: list[tuple[Settings, list[Attempt]]] = [(settings, []) for settings in models]
    while waiting:
        batch, waiting = waiting, []
        starts = (server.start(partial(_search, library, *each, timeout, quick)) for each in batch)
        for index, child in server.in_parallel(starts, jobs, Limits(timeout)):
            settings = batch[index][0]
            if child.refusal:
                raise child.refusal
            if child.result:
                searches[settings.models[0]] = child.result
            elif not child.has_answered and child.messages and len(child.messages[-1]) > 1:
                *made, last = child.messages[-1]
                how = (
                    "the run took too long, and was stopped"
                    if child.exceeded
                    else f"the process {child.ending}"
                )
                waiting.append((settings, [*made, replace(last, failure=how, died=True)]))
    return searches


def dimensions_of(library: Path, model: Path, settings: Settings) -> set[str] | None:
    """A child's job: loads the model, and lists the names that --dim takes. None if it does not load."""
    keywords = session_keywords(settings)
    with suppress(UsageError), Session(open_library(find_library(library)), model, **keywords) as session:
        tensors = [info.innermost() for info in session.inputs]
        return {name for tensor in tensors for name in settable_names(tensor.name, tensor.shape)}
    return None


def search_for_inputs(workload: Workload, dims: dict[str, int]) -> Choice | None:
    """What else to change so that a workload's model runs with these dimensions, if anything helps."""
    settings = replace(workload.settings(), dims=dims)
    with workload.fork_server() as server:
        search = find_inputs(server, [settings], workload.library, 1, workload.timeout).get(workload.model)
    return search.choice if search and search.choice != Choice() else None


def search_note(found: Choice) -> str:
    changes = [f"{name}={size}" for name, size in found.dims.items()]
    changes += [f"{name} filled with {value}" for name, value in found.values.items()]
    return f"the model does not run on the first guess at its inputs, so all runs had {', '.join(changes)}"


def _search(
    library: Path, settings: Settings, earlier: Sequence[Attempt], timeout: float, quick: bool
) -> Search | None:
    """The child's job. `earlier` attempts are not made again. None if the build is too old for the model."""
    path, runtime = settings.models[0], open_library(find_library(library))
    keywords = session_keywords(settings)
    keywords["arena"] = False
    with suppress(UnsupportedError), Session(runtime, path, **keywords) as session:
        candidates = Candidates(session.inputs, settings.dims, settings.inputs, model_name(path))
        attempts: list[Attempt] = []
        deadline = time.monotonic() + _MOST_SECONDS

        def failure_of(choice: Choice, most_elements: float = math.inf) -> str | None:
            if len(attempts) < len(earlier):
                attempts.append(earlier[len(attempts)])
                return attempts[-1].failure
            deaths = sum(attempt.died for attempt in attempts)
            late = bool(attempts) and time.monotonic() > deadline
            if len(attempts) >= _MOST_ATTEMPTS or deaths >= _MOST_DEATHS or late:
                raise _OutOfAttemptsError
            if attempts and len(attempts) == max(len(earlier), 1):
                # A small input can ask for a huge tensor. That allocation then fails, and the search goes on.
                limit_allocations(min(_MOST_MEMORY, available_memory() // 2))
            tell([*attempts, Attempt(choice)])
            change_limits(seconds=min(timeout, _LONGEST_RUN))
            attempts.append(_attempt(session, settings, choice, most_elements))
            return attempts[-1].failure

        def best() -> Attempt | None:
            return next((each for each in reversed(attempts) if each.failure is None), None)

        with suppress(_OutOfAttemptsError):
            candidates.search(failure_of)
        if (found := best()) is None:
            return Search(None, note=_none_ran_note(settings, candidates, attempts))
        notes = [_found_note(settings, candidates, found.choice, attempts)] if len(attempts) > 1 else []
        if quick and found.seconds > _SLOW_RUN:
            with suppress(_OutOfAttemptsError):
                candidates.shorten(
                    found.choice, lambda each: not failure_of(each, (best() or found).elements - 1)
                )
        shortest = best() or found
        if shortest is not found:
            notes.append(_shortened_note(settings, candidates, shortest.choice))
        return Search(shortest.choice, candidates.shapes(shortest.choice), "\n".join(notes) or None)
    return None


def _attempt(session: Session, settings: Settings, choice: Choice, most_elements: float) -> Attempt:
    """Runs the model on one choice of inputs. The attempt has a `failure` if that is of no use."""
    feeds = with_values(session.example_inputs(settings.dims | choice.dims, settings.inputs), choice.values)
    began = time.process_time()
    try:
        outputs = session.run(feeds)
    except OrtError as error:
        return Attempt(choice, plain_message(error))
    except MemoryError:
        return Attempt(choice, "its outputs do not fit in memory")
    seconds = time.process_time() - began
    elements = sum(math.prod(getattr(output, "shape", ())) for output in outputs)
    has_zero = 0 in (*choice.dims.values(), *choice.values.values())
    if has_zero and all(map(_is_empty, outputs)):
        return Attempt(choice, "every output is empty")
    if most_elements < math.inf and (elements > most_elements or any(map(_is_empty, outputs))):
        return Attempt(choice, "its outputs are no shorter, or one is empty")
    return Attempt(choice, seconds=seconds, elements=elements)


def _is_empty(output: Any) -> bool:
    return 0 in getattr(output, "shape", ())


def _found_note(
    settings: Settings, candidates: Candidates, choice: Choice, attempts: Sequence[Attempt]
) -> str:
    lines = [
        f"model {settings.models[0]} does not run on the first guess at its inputs, "
        f"so the probes use {_inputs(candidates, choice)}"
    ]
    if choice.dims:
        lines.append("the sizes found are " + _flags(choice))
    return _text([*lines, *_deaths(candidates, attempts)])


def _shortened_note(settings: Settings, candidates: Candidates, choice: Choice) -> str:
    return printable(
        f"model {settings.models[0]} is slow, so the probes shorten its runs with "
        f"{_inputs(candidates, choice)}; --inputs sets other values"
    )


def _none_ran_note(settings: Settings, candidates: Candidates, attempts: Sequence[Attempt]) -> str:
    sizes: dict[str, set[int]] = defaultdict(set)
    values: dict[str, set[int]] = defaultdict(set)
    for attempt in attempts:
        for tried, new in ((sizes, candidates.sizes(attempt.choice)), (values, attempt.choice.values)):
            for name, number in new.items():
                tried[name].add(number)
    lines = [f"model {settings.models[0]} ran on no inputs in {plural(len(attempts), 'attempt')}"]
    for info in candidates.inputs:
        source = f"from {settings.inputs}" if info.name in candidates.given else "generated"
        filled = f", then filled with {_numbers(values[info.name])}" if info.name in values else ""
        lines.append(f"input {info.name}: {_declared(info)}, {source}{filled}")
    for name, size in candidates.fixed.items():
        source = "--dim" if name in settings.dims else str(settings.inputs)
        lines.append(f"dimension {name}: {size}, from {source}")
    lines += [f"dimension {name}: tried {_numbers(tried)}" for name, tried in sizes.items()]
    error = (attempts[0].failure or "")[-_LONGEST_ERROR:]
    lines.append(f"on {_inputs(candidates, Choice())} it said: {error}")
    return _text([*lines, *_deaths(candidates, attempts), INPUTS_REMEDY])


def _text(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def _numbers(numbers: set[int]) -> str:
    return ", ".join(map(str, sorted(numbers)))


def _few(parts: Sequence[str], separator: str) -> str:
    more = f" and {len(parts) - _MOST_SHOWN:,} more" if len(parts) > _MOST_SHOWN else ""
    return separator.join(parts[:_MOST_SHOWN]) + more


def _flags(choice: Choice) -> str:
    return _few([f"--dim {shlex.quote(f'{name}={size}')}" for name, size in choice.dims.items()], " ")


def _inputs(candidates: Candidates, choice: Choice) -> str:
    """Words a choice, as in "length [1] filled with 8, ids [1, 8]". Filled ones come first."""
    shapes = sorted(candidates.shapes(choice).items(), key=lambda pair: pair[0] not in choice.values)
    parts = [
        f"{name} {shape}" + (f" filled with {choice.values[name]}" if name in choice.values else "")
        for name, shape in shapes
    ]
    return _few(parts, ", ") or "those"


def _declared(info: ValueInfo) -> str:
    """An input's type and shape, with each open dimension named as --dim takes it."""
    if info.kind != "tensor":
        return f"{info.kind} of {_declared(info.item)}" if info.item else info.kind
    axes = (f"{info.name}:{axis}" if size is None else str(size) for axis, size in enumerate(info.shape))
    return f"{info.element_type} [{', '.join(axes)}]"


def _deaths(candidates: Candidates, attempts: Sequence[Attempt]) -> Iterator[str]:
    return (f"on {_inputs(candidates, each.choice)} {each.failure}" for each in attempts if each.died)
