"""What to do about each cause of growth. A test follows every remedy, and sees memory fall."""

from __future__ import annotations

from dataclasses import dataclass

from ortprobe.report import changes
from ortprobe.report.changes import Change, Line
from ortprobe.report.memory import Cause, Language

_NATIVE: tuple[Language, ...] = ("c", "c++")
_NOT_NODE: tuple[Language, ...] = ("python", *_NATIVE)
_ALL: tuple[Language, ...] = (*_NOT_NODE, "javascript")


@dataclass(frozen=True)
class Remedy:
    """`sentence` has a `{}` for each line of its changes."""

    cause: Cause
    languages: tuple[Language, ...]
    sentence: str
    changes: tuple[Change, ...]

    def lines(self, language: Language) -> list[Line]:
        return [line for change in self.changes for line in change.lines[language]]

    def text(self, language: Language) -> str:
        return self.sentence.format(*(line.code for line in self.lines(language)))


_SHRINK = "to give it back after each run, pass run options with: {}"
_TURNS = "to keep it from growing, let runs take turns on one"

# The best remedy for a cause comes first. Node needs none for concurrent runs: there they never overlap.
REMEDIES = (
    Remedy("larger-input", _NOT_NODE, _SHRINK, (changes.SHRINKAGE,)),
    Remedy(
        "larger-input",
        ("javascript",),
        "onnxruntime-node cannot shrink an arena; to give it back after each run, create the session with: "
        "{} and start node after: {}",
        (changes.NO_ARENA, changes.MMAP_THRESHOLD),
    ),
    Remedy("concurrent-runs", ("python",), _TURNS + " threading.Lock(): {}", (changes.TAKE_TURNS,)),
    Remedy("concurrent-runs", ("c",), _TURNS + " mutex; before Run: {} after it: {}", (changes.TAKE_TURNS,)),
    Remedy("concurrent-runs", ("c++",), _TURNS + " mutex; before Run: {}", (changes.TAKE_TURNS,)),
    # With shrinkage alone, the regions that the arena frees often stay in each thread's own heap of malloc.
    Remedy(
        "concurrent-runs",
        _NOT_NODE,
        _SHRINK + " and start the program after: {}",
        (changes.SHRINKAGE, changes.MMAP_THRESHOLD),
    ),
    Remedy(
        "new-shapes",
        _ALL,
        "to stop keeping a memory pattern for each shape, create the session with: {}",
        (changes.NO_PATTERNS,),
    ),
    Remedy("freed-not-returned", ("python",), "to give it back, call after freeing: {}", (changes.TRIM,)),
    Remedy(
        "freed-not-returned",
        _NATIVE,
        "to give it back, include <malloc.h> and call after freeing: {}",
        (changes.TRIM,),
    ),
    Remedy(
        "freed-not-returned",
        _ALL,
        "to have large blocks go back as they are freed, at some cost in speed, start the program after: {}",
        (changes.MMAP_THRESHOLD,),
    ),
    Remedy(
        "outputs-kept",
        ("python",),
        "drop each output, or keep a copy of only the part that you need, since a slice holds the whole: {}",
        (changes.RELEASE_OUTPUT,),
    ),
    Remedy(
        "outputs-kept",
        (*_NATIVE, "javascript"),
        "copy out what you need, then release each output: {}",
        (changes.RELEASE_OUTPUT,),
    ),
    Remedy(
        "sessions-kept",
        ("python",),
        "create one session and reuse it, or drop every reference to each when done with it: {}",
        (changes.RELEASE_SESSION,),
    ),
    Remedy(
        "sessions-kept",
        (*_NATIVE, "javascript"),
        "create one session and reuse it, or release each when done with it: {}",
        (changes.RELEASE_SESSION,),
    ),
)


def advice(cause: Cause, language: Language) -> list[str]:
    """Sentences that hold the lines to paste, best first. Each works alone. Empty if none is known to."""
    return [each.text(language) for each in REMEDIES if each.cause == cause and language in each.languages]
