"""What a child process is asked to do, and what it answers. Both travel as pickles in its directory."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortprobe.contract.pairs import Pair
    from ortprobe.errors import UsageError
    from ortprobe.measure import Recording
    from ortprobe.probes.search import Search
    from ortprobe.probes.search_notes import Attempt
    from ortprobe.probes.settings import Settings
    from ortprobe.report.data import RuntimeInfo

TASK_FILE = "task.pickle"
ANSWER_FILE = "answer.pickle"
# In a child's output, this comes before the reason why it had no room for its answer.
UNSAVED = "\nortprobe: no answer: "

PREFIX = "probe_"


@dataclass(frozen=True)
class Probe:
    """`source` is the path of a user's script, or the name of a module of built-in probes.

    A probe that `runs_model` gets the `search` for that model's inputs.
    """

    name: str
    source: Path | str
    function: str
    settings: Settings
    runs_model: bool = False
    warmup: int | None = None
    search: Search | None = None


@dataclass(frozen=True)
class OpenLibrary:
    """Load a runtime and say which build it is. None asks for the default one."""

    library: Path | None


@dataclass(frozen=True)
class ListProbes:
    """Import a script and name its probes. `library` is what `ortprobe.load()` gives the script."""

    script: Path
    library: Path | None


@dataclass(frozen=True)
class FindInputs:
    """Search for inputs that the one model in `settings` runs on, going on after the `earlier` attempts."""

    settings: Settings
    library: Path
    timeout: float
    earlier: tuple[Attempt, ...] = ()


@dataclass(frozen=True)
class RunProbe:
    probe: Probe
    library: Path
    iterations: int | None
    pairs: tuple[Pair, ...]


@dataclass(frozen=True)
class Call:
    """Answer with what `function(ort, *arguments)` returns. Nothing is traced."""

    library: Path
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


Task = OpenLibrary | ListProbes | FindInputs | RunProbe | Call


@dataclass(frozen=True)
class Answer:
    """The result of a task, or one reason why there is none: `refusal`, `skipped` or `error`.

    A search that was cut short leaves its `attempts`, of which the last was in progress.
    """

    runtime: RuntimeInfo | None = None
    value: Any = None
    functions: tuple[str, ...] = ()
    recording: Recording | None = None
    refusal: UsageError | None = None
    skipped: str | None = None
    error: str | None = None
    traceback: str | None = None
    search: Search | None = None
    attempts: tuple[Attempt, ...] = ()


def save(path: Path, value: Task | Answer) -> None:
    """Write atomically, so that a child killed half-way leaves no answer instead of a broken one."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(value))
    partial.replace(path)


def load_task(directory: Path) -> Task:
    task: Task = pickle.loads((directory / TASK_FILE).read_bytes())
    return task


def load_answer(directory: Path) -> Answer | None:
    try:
        answer: Answer = pickle.loads((directory / ANSWER_FILE).read_bytes())
    except FileNotFoundError:
        return None
    return answer
