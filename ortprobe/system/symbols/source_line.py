"""What every reader of debug information answers with."""

from typing import NamedTuple


class SourceLine(NamedTuple):
    """One level of inlining. `function` is mangled where the debug information has a mangled name."""

    function: str | None
    file: str | None
    line: int | None
