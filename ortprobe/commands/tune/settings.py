"""The combinations of changes that are worth measuring."""

from __future__ import annotations

from dataclasses import dataclass

from ortprobe.report.changes import (
    EXACT_GROWTH,
    MMAP_THRESHOLD,
    NO_ARENA,
    NO_PATTERNS,
    NO_PREPACKING,
    ONE_HEAP,
    SHRINKAGE,
    TRIM,
    Change,
    Line,
)
from ortprobe.report.memory import Language


@dataclass(frozen=True)
class Setting:
    changes: tuple[Change, ...] = ()

    @property
    def name(self) -> str:
        return "+".join(change.name for change in self.changes) or "default"

    @property
    def environment(self) -> dict[str, str]:
        return dict(change.environment for change in self.changes if change.environment)

    def lines(self, language: Language) -> list[Line]:
        return [line for change in self.changes for line in change.lines[language]]


DEFAULT = Setting()

# Each of ORT's settings alone, then those that work together: without patterns less is allocated, with
# shrinkage or without the arena it is freed, and glibc's settings pass what is freed on to the system.
_COMBINATIONS = (
    (NO_PATTERNS,),
    (EXACT_GROWTH,),
    (NO_PREPACKING,),
    (SHRINKAGE,),
    (NO_ARENA,),
    (SHRINKAGE, NO_PATTERNS),
    (SHRINKAGE, NO_PATTERNS, TRIM),
    (NO_ARENA, NO_PATTERNS, TRIM),
    (NO_ARENA, NO_PATTERNS, MMAP_THRESHOLD),
)
# glibc gives each thread that allocates a heap of its own, and `malloc_trim` leaves the top of those alone.
_FOR_THREADS = ((SHRINKAGE, NO_PATTERNS, MMAP_THRESHOLD), (NO_ARENA, NO_PATTERNS, ONE_HEAP))


def settings_for(language: Language, concurrency: int) -> list[Setting]:
    """The default, then every setting that a program in `language` can have."""
    combinations = _COMBINATIONS + (_FOR_THREADS if concurrency > 1 else ())
    usable = [each for each in combinations if all(language in change.lines for change in each)]
    return [DEFAULT, *map(Setting, usable)]
