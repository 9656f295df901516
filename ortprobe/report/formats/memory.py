"""What every format says about memory: one answer for each cause, and the rows of its tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ortprobe.report import messages, outcome
from ortprobe.report.data import Frame, Report, Result
from ortprobe.report.frames import place
from ortprobe.report.memory import PARTS, Memory, MemoryCause, SessionMemory, Usage
from ortprobe.text import plural, printable

MEANINGS = {
    "weights": "the models' weights, with prepacked copies",
    "arena-used": "buffers in use in the arenas",
    "arena-free": "kept by the arenas for later runs",
    "ort-heap": "the rest of ONNX Runtime's heap",
    "allocator-free": "freed, but kept by malloc",
    "application": "the program's and its interpreter's own",
    "managed-heap": "the heap of the JVM or of .NET",
    "shared-memory": "shared mappings that are no files on a disk",
    "files": "code and other mapped files",
    "other": "could not be placed",
}
SESSION_COLUMNS = ("alive", "weights", "arena-used", "arena-free")
MOST_SESSIONS = 20


@dataclass(frozen=True)
class Answer:
    """The memory of the first of `results`, which grew most and stands for the others."""

    headline: str
    memory: Memory
    results: list[Result]

    @property
    def is_over_budget(self) -> bool:
        return self.results[0].is_over_budget


def causes(memory: Memory) -> list[MemoryCause]:
    """The largest first. A report from before there was a list has one."""
    if memory.causes or not memory.cause:
        return memory.causes
    return [MemoryCause(memory.cause, "growth", memory.growth, memory.explanation, memory.advice)]


def is_news(memory: Memory) -> bool:
    """Whether memory grew, or loading took some that a remedy would give back."""
    return bool(memory.cause) or any(cause.advice for cause in memory.causes)


def cause_lines(some: Iterable[MemoryCause]) -> Iterator[list[messages.Line]]:
    """For each cause its first sentence as a fact, the others as hints, and the advice that is new."""
    said: set[str] = set()
    for cause in some:
        lines = [
            messages.Line("hint" if index else "fact", text) for index, text in enumerate(cause.explanation)
        ]
        yield lines + [messages.Line("fix", text) for text in cause.advice if text not in said]
        said.update(cause.advice)


def answers(report: Report) -> list[Answer]:
    """What is over its budget first, then the largest growth. Results whose memory hardly grew come last."""
    measured = [(result, result.memory) for result in report.results if result.memory]
    measured.sort(key=lambda pair: (pair[1].cause is None, not is_news(pair[1]), -pair[1].growth))
    measured.sort(key=lambda pair: not pair[0].is_over_budget)
    alike: dict[object, list[tuple[Result, Memory]]] = defaultdict(list)
    for result, memory in measured:
        alike[memory.cause, _subject(result, memory)].append((result, memory))
    found = []
    for members in alike.values():
        result, memory = members[0]
        headline = outcome.memory_headline(memory, result, report)
        found.append(Answer(headline, memory, [result for result, _ in members]))
    return found


def _subject(result: Result, memory: Memory) -> object:
    """A model's probes each make its session at a line of their own. A server's workers share their lines."""
    if result.pid is None:
        return frozenset([result.model] if result.model else (session.model for session in memory.sessions))
    return frozenset((session.model, _place(session.stack)) for session in memory.sessions)


def parts(usage: Usage) -> dict[str, int]:
    """Every part. One that a later ortprobe added counts as `other`, so that they still add up."""
    amounts = dict.fromkeys(PARTS, 0)
    for name, amount in usage.parts.items():
        amounts[name if name in amounts else "other"] += amount
    return amounts


def moments(memory: Memory) -> dict[str, Usage]:
    """The columns of the table of parts."""
    return ({"start": memory.start} if memory.start else {}) | {"peak": memory.peak, "end": memory.end}


def sessions(memory: Memory) -> list[SessionMemory]:
    """The largest first."""
    return sorted(memory.sessions, key=lambda s: -(s.weights + s.arena_used + s.arena_free))


def _place(stack: tuple[Frame, ...]) -> str | None:
    frame = messages.own_frame(stack)
    return place(frame) if frame else None


def session_name(session: SessionMemory, sessions: list[SessionMemory]) -> str:
    name = model_name(session, sessions) if session.model else "unnamed model"
    place = _place(session.stack)
    return printable(name) + (f", made at {place}" if place else "")


def model_name(session: SessionMemory, sessions: list[SessionMemory]) -> str:
    """The whole path, if another of the `sessions` has a model of the same name."""
    has_namesake = any(other.model == session.model and other.path != session.path for other in sessions)
    unnamed = "a model loaded from bytes" if session.count else "no live session"
    return (session.path if has_namesake else session.model) or unnamed


def session_cells(session: SessionMemory) -> list[str]:
    amounts = (session.weights, session.arena_used, session.arena_free)
    return [f"{session.count:,}", *map(outcome.round_size, amounts)]


def session_work(session: SessionMemory) -> str:
    """What made its arena as large as it is. Empty if it never ran."""
    facts = []
    if session.largest_input:
        place = _place(session.largest_run)
        facts.append(f"largest input: {printable(session.largest_input)}" + (f" at {place}" if place else ""))
    if session.distinct_shapes:
        facts.append(plural(session.distinct_shapes, "input shape"))
    if session.most_runs > 1:
        facts.append(f"up to {session.most_runs:,} runs at once")
    return "; ".join(facts)
