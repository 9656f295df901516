"""Suppressions: reading them, and matching them against findings."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeAlias, get_args

from ortprobe.errors import UsageError
from ortprobe.report.data import Evidence, Finding, Frame, Kind
from ortprobe.report.frames import bare_function
from ortprobe.system.files import read_toml
from ortprobe.text import printable

_FINDING_KEYS = (
    "kind",
    "evidence",
    "resource",
    "created_by",
    "release_with",
    "misused_by",
    "during",
    "held_until",
    "owner",
    "detail",
    "hint",
    "language",
    "at_fault",
    "count",
    "bytes",
)
_FRAME_KEYS = ("function", "module", "file", "line", "offset")
_NUMBER_KEYS = frozenset({"count", "bytes", "line", "offset"})
_KEYS = (*_FINDING_KEYS, *_FRAME_KEYS, "probe", "reason")
_CHOICES = {"kind": get_args(Kind), "evidence": get_args(Evidence)}
_EXAMPLE = 'each entry is a [[suppress]] table, with lines such as resource = "OrtValue" and a reason'


@dataclass(frozen=True)
class Suppression:
    """Glob patterns that must all match. `origin` says where it was written, for messages."""

    patterns: tuple[tuple[str, str], ...]
    reason: str | None = None
    origin: str = field(default="suppress=", compare=False)

    def matches(self, finding: Finding, probe: str = "", command: str | None = None) -> bool:
        """Whether every pattern matches. Those on a frame's fields must all match one frame of the stack."""
        on_frame = []
        for key, pattern in self.patterns:
            if key in _FRAME_KEYS:
                on_frame.append((key, pattern))
            elif key == "probe":
                if not any(_matches(key, pattern, name) for name in (probe, command or probe)):
                    return False
            elif not _matches(key, pattern, getattr(finding, key)):
                return False
        if finding.evidence is None:
            keys = dict(self.patterns)
            # One-time memory never fails, and would keep a stale entry looking used.
            if "evidence" in keys or (finding.kind == "retained" and "kind" not in keys):
                return False
        return any(
            all(_matches(key, pattern, getattr(frame, key)) for key, pattern in on_frame)
            for frame in finding.stack or (Frame(),)
        )

    def __str__(self) -> str:
        patterns = ", ".join(f'{key} = "{pattern}"' for key, pattern in self.patterns)
        return printable(f"{patterns} ({self.origin})")


Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Suppression
Sources: TypeAlias = Source | Iterable[Source] | None


@functools.lru_cache(maxsize=4096)
def _matches(key: str, pattern: str, value: str | int | None) -> bool:
    text = "" if value is None else str(value)
    spellings = [text]
    if key == "function":
        spellings.append(bare_function(text))
    elif key in ("file", "detail"):
        spellings += [text[index + 1 :] for index, character in enumerate(text) if character == "/"]
    # A name copied from a report matches as it is, brackets and all.
    return any(spelling == pattern or fnmatchcase(spelling, pattern) for spelling in spellings)


def load_suppressions(sources: Sources) -> list[Suppression]:
    """Read None, a TOML file's path, a dict of patterns, a `Suppression`, or a list of those."""
    if sources is None:
        return []
    if isinstance(sources, Suppression):
        return [sources]
    if isinstance(sources, str | os.PathLike):
        return _from_file(Path(sources))
    if isinstance(sources, Mapping):
        return _from_table(sources, "suppress=") if "suppress" in sources else [_entry(sources, "suppress=")]
    if isinstance(sources, bytes) or not isinstance(sources, Iterable):
        raise UsageError(
            f"{sources!r} is not a suppression",
            "give a TOML file's path, a dict of patterns, or a list of those",
        )
    return [suppression for source in sources for suppression in load_suppressions(source)]


def project_suppressions(start: Path) -> list[Suppression]:
    """Those under `[tool.ortprobe]` in the nearest pyproject.toml at or above `start`."""
    start = Path(os.path.abspath(start))
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        try:
            return list(_from_project(path, path.read_bytes()))
        except OSError:
            continue
    return []


@functools.lru_cache(maxsize=4)
def _from_project(path: Path, contents: bytes) -> tuple[Suppression, ...]:
    """The suppressions in a pyproject.toml. Cached by `contents`, since every tracked test asks."""
    # A file that never mentions ortprobe is not ours to complain about. Dropping zeros covers UTF-16.
    if b"tool" not in (plain := contents.replace(b"\0", b"")) or b"ortprobe" not in plain:
        return ()
    return tuple(_from_table(_tool_table(read_toml(path)) or {}, f"{path} [tool.ortprobe]"))


def _tool_table(document: Mapping[str, Any]) -> Any:
    tool = document.get("tool")
    return tool.get("ortprobe") if isinstance(tool, Mapping) else None


def _from_file(path: Path) -> list[Suppression]:
    document = read_toml(path)
    table = _tool_table(document)
    if table is not None and "suppress" not in document:
        return _from_table(table, f"{path} [tool.ortprobe]")
    if path.name == "pyproject.toml":
        raise UsageError(
            f"{path} has no [tool.ortprobe] table", "write each entry as [[tool.ortprobe.suppress]]"
        )
    return _from_table(document, str(path))


def _from_table(table: object, origin: str) -> list[Suppression]:
    if not isinstance(table, Mapping):
        raise UsageError(f"{origin} is not a table", _EXAMPLE)
    for key in table:
        if key != "suppress":
            raise UsageError(f'{origin}: unknown key "{key}"', _suggest(str(key), ["suppress"]) or _EXAMPLE)
    entries = table.get("suppress", [])
    entries = entries if isinstance(entries, list | tuple) else [entries]
    return [_entry(entry, f"{origin}, entry {index}") for index, entry in enumerate(entries, 1)]


def _entry(entry: object, origin: str) -> Suppression:
    if not isinstance(entry, Mapping):
        raise UsageError(f"{origin} is not a table", _EXAMPLE)
    patterns = {key: _pattern(key, value, origin) for key, value in entry.items()}
    reason = patterns.pop("reason", None)
    if not patterns:
        raise UsageError(
            f"{origin} has no pattern, so it would hide every finding",
            'add one, such as resource = "OrtValue"; --print-suppressions writes them for you',
        )
    for key, choices in _CHOICES.items():
        pattern = patterns.get(key, "*")
        if not any(fnmatchcase(choice, pattern) for choice in choices):
            remedy = _suggest(pattern, choices) or f"use one of {', '.join(choices)}"
            raise UsageError(f'{origin}: there is no {key} "{pattern}"', remedy)
    return Suppression(tuple(patterns.items()), reason or None, origin)


def _pattern(key: object, value: object, origin: str) -> str:
    if key not in _KEYS:
        remedy = _suggest(str(key), _KEYS) or f"the keys are {', '.join(_KEYS)}"
        raise UsageError(f'{origin}: unknown key "{key}"', remedy)
    if key in _NUMBER_KEYS and type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise UsageError(
            f"{origin}: {key} should be one string, not {value!r}",
            "put it in quotes, and write one entry for each alternative",
        )
    if not value.strip() and key != "reason":
        raise UsageError(f"{origin}: {key} is empty", "give a pattern, or leave the key out")
    return value


def _suggest(word: str, choices: Iterable[str]) -> str | None:
    import difflib  # only a mistake pays for it

    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f'did you mean "{close[0]}"?' if close else None
