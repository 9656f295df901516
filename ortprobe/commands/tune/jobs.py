"""What `tune` and its child processes send each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ortprobe.commands.tune.digests import Digest
from ortprobe.commands.tune.mix import Shape
from ortprobe.commands.tune.settings import Setting
from ortprobe.inputs.types import ValueInfo
from ortprobe.report.data import RuntimeInfo


@dataclass(frozen=True)
class Workload:
    """What is the same for every setting. `threads` is None for ORT's own choice.

    `values` has the inputs that are filled with one value.
    """

    library: Path
    model: Path
    custom_ops: tuple[Path, ...]
    inputs: Path | None
    threads: int | None
    concurrency: int
    values: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    workload: Workload
    setting: Setting
    shapes: Sequence[Shape]
    memory_limit: int


@dataclass(frozen=True)
class Loaded:
    """The first answer: the session is ready."""

    runtime: RuntimeInfo
    inputs: tuple[ValueInfo, ...]
    rss: int
    peak: int


@dataclass(frozen=True)
class Step:
    """The answer for one shape. `rss` is after its outputs are released; `peak` is the highest yet."""

    seconds: float
    rss: int
    peak: int
    outputs: list[Digest]


@dataclass(frozen=True)
class Failure:
    """Why a child did not finish. `refused` is bad input, which comes with its own words and remedy."""

    kind: Literal["refused", "memory", "run", "timeout", "crash"]
    problem: str
    remedy: str | None = None
