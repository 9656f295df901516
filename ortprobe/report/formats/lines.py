"""Styled lines and aligned columns, for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rich.text import Text

from ortprobe.report.messages import Line
from ortprobe.text import paragraph

STYLES = {
    "failed": "bold red",
    "inconclusive": "bold yellow",
    "clean": "green",
    "skipped": "dim",
    "absent": "dim",
    "excused": "yellow",
    "fact": "",
    "fix": "bold",
    "hint": "",
}


def labelled(label: str, text: str, style: str = "") -> Iterator[Text]:
    first, *rest = paragraph(text)
    yield Text.assemble((label, style), first)
    yield from (Text("    " + line) for line in rest)


def indented(lines: Iterable[Line]) -> Iterator[Text]:
    """Facts, each with its hints and fixes further in. A fix's lines to paste are never wrapped."""
    for line in lines:
        indent = "  " if line.role == "fact" else "    "
        for number, text in enumerate(paragraph(line.text)):
            is_code = line.role == "fix" and number > 0
            yield Text(indent + text, STYLES[line.role], no_wrap=is_code)


def aligned(rows: list[list[Text]], *, right: bool = False) -> list[Text]:
    """Aligned columns. With `right`, all but the first are numbers."""
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        line = Text()
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell.cell_len)
            line += Text.assemble(padding, cell, "  ") if right and index else cell + padding + "  "
        line.rstrip()
        lines.append(line)
    return lines


def styled(text: str, style: str) -> Text:
    """Text whose style does not spread to what is appended to it."""
    return Text.assemble((text, style))


def separated(blocks: Iterable[list[Text]]) -> list[Text]:
    """The lines of the blocks, with an empty one between two."""
    return [line for block in blocks if block for line in (Text(), *block)][1:]
