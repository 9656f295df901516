"""The remedies that are true for a cause in one process: not on already, and able to work there.

A cause has its remedies best first. They add to each other, so its `settings` are those of them all.
report/advice.py turns one `Remedy` and its `Caller` into a sentence.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from ortprobe.report.languages import Language

# The changes that need no change of code, by the names that --apply takes.
Setting = Literal[
    "shrinkage",
    "no-arena",
    "no-patterns",
    "no-prepacking",
    "no-folding",
    "one-thread",
    "trim",
    "mmap-threshold",
]
CodeChange = Literal[
    "smaller-input",  # half the batch, or half the rows
    "change-node",  # the model itself must make less in that node
    "take-turns",
    "fewer-shapes",  # pad inputs to a few sizes, since a provider's cache has no switch
    "release-output",
    "release-session",  # or reuse one
    "reuse-session",  # make it once, and not for each request
    "load-from-file",  # or drop the model's bytes
    "keep-less",  # the program's own objects or shared mappings, at the cause's line
    "bound-managed-heap",
]


@dataclass(frozen=True)
class Remedy:
    """`changes` are made together, and give back about `bytes`.

    What `lowers` the `idle` memory gives it back between runs, and leaves the peak as it is. What lowers the
    `peak` also lowers idle memory, where the cause is still there at the end. What lowers `private` memory
    turns it into pages of a file: those still count in RSS, but processes share them and Linux can drop them.
    """

    changes: tuple[Setting | CodeChange, ...]
    lowers: Literal["idle", "peak", "private"]
    bytes: int

    @property
    def settings(self) -> list[str]:
        """The names for --apply. There are none if it takes a change of code."""
        return list(self.changes) if set(self.changes) <= set(get_args(Setting)) else []


@dataclass(frozen=True)
class Caller:
    """The code that is to take the advice.

    `library` is the installed package that makes the call, such as fastembed, if the user's code does not.
    """

    language: Language | None = None
    library: str | None = None
