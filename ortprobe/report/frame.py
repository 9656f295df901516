"""One frame of a stack."""

from __future__ import annotations

from dataclasses import dataclass

from ortprobe.report import messages


@dataclass(frozen=True)
class Frame:
    """One stack frame. `module` is a file name; a stripped frame has only that and `offset`."""

    module: str | None = None
    function: str | None = None
    file: str | None = None
    line: int | None = None
    offset: int | None = None

    def __str__(self) -> str:
        return messages.frame_text(self)
