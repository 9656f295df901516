"""Reads the text in which the tracer keeps a caller's frames, where those are not native ones.

For Python, JavaScript and Java it has a line, a function and a file for each frame. For C# and Ruby it has
the name of the language, and then the runtime's own stack trace, if there is one.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ortprobe.report.frames import Frame
from ortprobe.report.languages import Language

_HEADINGS: dict[str, Language] = {"c#": "c#", "ruby": "ruby"}
_DOTNET_FRAME = re.compile(r"^ +at ([^(\n]+)\(.*?(?: in (.+):line (\d+))?$", re.MULTILINE)


class Place(NamedTuple):
    """`language` is set where its runtime calls the API by itself, and so shows in no native frame."""

    frames: tuple[Frame, ...]
    language: Language | None = None


def _frame(function: str, file: str, line: str) -> Frame:
    return Frame(os.path.basename(file) or None, function, file or None, int(line or 0) or None)


def read_place(text: str) -> Place:
    heading, _, trace = text.partition("\n")
    if heading in _HEADINGS:
        return Place(tuple(_frame(*found) for found in _DOTNET_FRAME.findall(trace)), _HEADINGS[heading])
    records = (record.split("\x1f", 2) for record in text.split("\x1e")[:-1])
    return Place(tuple(_frame(function, file, line) for line, function, file in records))
