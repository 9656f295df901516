"""What a sweep's child tells beside its answer. It is written as it happens, as the child may crash."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

_FILE = "journal.jsonl"


class Writer:
    def __init__(self, directory: Path) -> None:
        self._descriptor = os.open(directory / _FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, *entry: str | int | None) -> None:
        os.write(self._descriptor, json.dumps(entry).encode() + b"\n")


@dataclass
class Journal:
    """`gains`: the handles and bytes that each repetition of a case left. `errors`: None after a success."""

    in_progress: str | None = None
    gains: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    not_called: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str | None] = field(default_factory=dict)
    hang: str | None = None


def read(directory: Path) -> Journal:
    journal, path = Journal(), directory / _FILE
    # What follows the last line break was cut off by the child's end.
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        match json.loads(line):
            case ["begin", name]:
                journal.in_progress = name
            case ["end", name, gain]:
                journal.in_progress = None
                journal.gains[name].append(gain)
            case ["not-called", function, reason]:
                journal.not_called[function] = reason
            case ["outcome", function, error]:
                journal.errors[function] = error
            case ["hang", how]:
                journal.hang = how
    return journal
