"""What a process was doing when it was killed, or when it was refused memory."""

from __future__ import annotations

from dataclasses import dataclass, field

from ortprobe.report.frames import Frame, Node


@dataclass(frozen=True)
class RunInProgress:
    """`model` is the name of the model's file, and `path` is as the program gave it.

    It had taken `bytes`, resident or not, and `pattern` of those for a memory pattern. `refused` is the size
    of the allocation that made it fail. `dims` has the size of each open dimension, if the model was found.
    """

    model: str | None = None
    input_shapes: dict[str, list[int]] | None = None
    node: Node | None = None
    stack: tuple[Frame, ...] = ()
    path: str | None = None
    bytes: int = 0
    pattern: int = 0
    refused: int | None = None
    dims: dict[str, int] | None = None

    @property
    def need(self) -> int:
        return self.bytes + (self.refused or 0)


@dataclass(frozen=True)
class Killed:
    """`out_of_memory` is never false, since only the kernel's own killer leaves a trace.

    The `runs` that need most come first. `refusals` counts the runs that failed for lack of memory, of which
    `runs` has the latest.
    """

    out_of_memory: bool | None = None
    limit: int | None = None
    runs: list[RunInProgress] = field(default_factory=list)
    refusals: int = 0
