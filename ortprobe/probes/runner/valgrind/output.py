"""Reads what memcheck wrote. A killed process leaves the files cut short, and what is whole still counts."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_RECORDS = ("error", "clientmsg", "errorcounts")
_ANNOUNCEMENT = re.compile(r"<text>\s*ortprobe: (?:enter (\S+)|leave)")
_LOADED = re.compile(r"Reading syms from (.*)\n--[^ ]*-- +svma (0x\w+), avma (0x\w+)")
_NOTE_OR_STACK = re.compile(r"<(auxwhat|stack)>(.*?)</\1>", re.DOTALL)


@dataclass(frozen=True)
class RawFrame:
    """`address` is where the code was loaded, and lies inside the instruction."""

    address: int
    path: str
    function: str | None
    file: str | None
    line: int | None


@dataclass
class Error:
    """`related` holds memcheck's remarks, each with its stack if it has one: the block, or the origin."""

    kind: str
    what: str
    stack: list[RawFrame]
    related: list[tuple[str, list[RawFrame]]]
    during: str | None
    count: int = 1


def read_errors(path: Path) -> list[Error]:
    errors: dict[str | None, Error] = {}
    calls: dict[str | None, str] = {}  # by thread, the latest last
    for tag, text in _records(path):
        thread = _field(text, "tid")
        if tag == "error":
            # A pool thread makes no calls of its own: it works for the latest call in progress.
            during = calls.get(thread) or next(reversed(calls.values()), None)
            errors[_field(text, "unique")] = _error(text, during)
        elif tag == "errorcounts":
            for pair in _fields(text, "pair"):
                if error := errors.get(_field(pair, "unique")):
                    error.count = int(_field(pair, "count") or 1)
        elif announced := _ANNOUNCEMENT.search(text):
            calls.pop(thread, None)
            if announced[1]:
                calls[thread] = announced[1]
    return list(errors.values())


def read_load_biases(path: Path) -> dict[str, int]:
    """What to subtract from an address to get the ELF address, for libraries that had one place only."""
    biases = defaultdict(set)
    for library, stated, actual in _LOADED.findall("".join(_lines(path))):
        biases[_unescape(library)].add(int(actual, 16) - int(stated, 16))
    return {library: found.pop() for library, found in biases.items() if len(found) == 1}


def _records(path: Path) -> Iterator[tuple[str, str]]:
    """No XML parser will do: valgrind copies control characters and invalid UTF-8 into its output."""
    openers = {f"<{tag}>\n": tag for tag in _RECORDS}
    tag = None
    lines: list[str] = []
    for line in _lines(path):
        if line in openers:
            tag, lines = openers[line], []
        elif tag and line == f"</{tag}>\n":
            yield tag, "".join(lines)
            tag = None
        elif tag:
            lines.append(line)


def _lines(path: Path) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8", errors="surrogateescape", newline="\n") as file:
            yield from file
    except FileNotFoundError:  # valgrind did not start, which the exit status shows
        return


def _error(text: str, during: str | None) -> Error:
    # The first stack is the error's own. Each later one belongs to the remark before it.
    parts: list[tuple[str, list[RawFrame]]] = [(_field(text, "what") or "", [])]
    for tag, inner in _NOTE_OR_STACK.findall(text):
        if tag == "auxwhat":
            parts.append((_unescape(inner), []))
        else:
            parts[-1][1].extend(map(_frame, _fields(inner, "frame")))
    return Error(_field(text, "kind") or "", *parts[0], parts[1:], during)


def _frame(text: str) -> RawFrame:
    folder, file, line = (_field(text, tag) for tag in ("dir", "file", "line"))
    return RawFrame(
        address=int(_field(text, "ip") or "0", 16),
        path=_field(text, "obj") or "",
        function=_field(text, "fn"),
        file=str(Path(folder or "", file)) if file else None,
        line=int(line) if line else None,
    )


def _fields(text: str, tag: str) -> list[str]:
    return re.findall(f"<{tag}>(.*?)</{tag}>", text, re.DOTALL)


def _field(text: str, tag: str) -> str | None:
    return next(map(_unescape, _fields(text, tag)), None)


def _unescape(text: str) -> str:
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
