"""What the search for a model's inputs tried and found, in words."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ortprobe.inputs.candidates import Candidates, Choice
from ortprobe.inputs.types import ValueInfo
from ortprobe.probes.settings import Settings
from ortprobe.text import plural, printable

REMEDY = "set its dimensions with --dim NAME=N, or give real inputs with --inputs FILE.npz"

# A decoder has two inputs for each layer, and `input_shapes` has them all.
_MOST_SHOWN = 6
_LONGEST_ERROR = 400


@dataclass(frozen=True)
class Attempt:
    """`failure` is None for one that ran, or is about to. `died`: it crashed or hung its process."""

    choice: Choice
    failure: str | None = None
    died: bool = False


def found(settings: Settings, candidates: Candidates, choice: Choice, attempts: Sequence[Attempt]) -> str:
    lines = [
        f"model {settings.models[0]} does not run on the first guess at its inputs, "
        f"so the probes use {_inputs(candidates, choice)}"
    ]
    if choice.dims:
        lines.append("the sizes found are " + _flags(choice))
    return _text([*lines, *_deaths(candidates, attempts)])


def none_ran(settings: Settings, candidates: Candidates, attempts: Sequence[Attempt]) -> str:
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
    return _text([*lines, *_deaths(candidates, attempts), REMEDY])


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
    """Such as "ids [1, 8], length [1] filled with 8". Those with a value come first, so that none is cut."""
    shapes = sorted(candidates.shapes(choice).items(), key=lambda pair: pair[0] not in choice.values)
    parts = [
        f"{name} {shape}" + (f" filled with {choice.values[name]}" if name in choice.values else "")
        for name, shape in shapes
    ]
    return _few(parts, ", ") or "those"


def _declared(info: ValueInfo) -> str:
    """An open dimension is written as --dim takes it."""
    if info.kind != "tensor":
        return f"{info.kind} of {_declared(info.item)}" if info.item else info.kind
    axes = (f"{info.name}:{axis}" if size is None else str(size) for axis, size in enumerate(info.shape))
    return f"{info.element_type} [{', '.join(axes)}]"


def _deaths(candidates: Candidates, attempts: Sequence[Attempt]) -> Iterator[str]:
    return (f"on {_inputs(candidates, each.choice)} {each.failure}" for each in attempts if each.died)
