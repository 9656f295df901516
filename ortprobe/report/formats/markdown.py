"""A report as GitHub-flavoured Markdown, for a job summary or a comment on a pull request.

Escapes cannot keep users' text from becoming a link or a mention, since those are found after parsing.
Only code is left alone, so every word that is not plainly harmless is written as code.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from ortprobe.report import messages, outcome
from ortprobe.report.alike import for_showing
from ortprobe.report.command_line import without_arguments
from ortprobe.report.data import Report, Result
from ortprobe.report.formats import summary, terminal
from ortprobe.report.formats.comparison import Builds, verdict_cell
from ortprobe.report.formats.memory_terminal import memory_blocks
from ortprobe.report.formats.source import Sources
from ortprobe.text import paragraph, plural, printable

# GitHub refuses a comment of more than 65,536 characters. This leaves room for words around the report.
MOST_BYTES = 60_000
# A line of a report can be as long as a program's output, and must not take the room of all the others.
_LONGEST_LINE = 1000
_MOST_ROWS = 30
_WORST_FIRST = ("failed", "inconclusive", "clean", "skipped")
# Letters, or a number, with the punctuation of a sentence around them.
_HARMLESS = re.compile(r"[(\[]?([A-Za-z]+(['-][A-Za-z]+)*|\d+([,.]\d+)*%?)[)\]]?[,.;:]?")
# At the start of a line, these begin a list, a task or the definition of a link.
_MARKER = re.compile(r"\d+[.)]$|\[")


def render(report: Report, sources: Sources, room: int = MOST_BYTES) -> str:
    """At most `room` bytes: the verdict, then what fits of the rest. Empty if not even the verdict fits."""
    report = without_arguments(replace(report, results=for_showing(report.results)))
    builds, found = Builds(report), summary.groups(report)
    shown = [group for group in found if terminal.is_shown(group.finding)]
    head = f"## ortprobe: {inline(outcome.sentence(report))}\n\n{inline(summary.conclusion(report, found))}\n"
    about_memory = memory_blocks(report, builds, verbose=False)
    memory = [_section([line.plain for line in block]) for block in about_memory]
    findings = (_finding(group, builds, sources, several=len(report.results) > 1) for group in shown)

    # The findings come before memory and the notes, but may take only the room that those leave.
    left = room - _size(head) - _size(_left_out(len(shown)))
    if left < 0:
        return ""
    table = _fitting([_results(report.results, builds, left // 4)], left)
    closing = _fitting([*memory, *_notes(report)], (left - _size(*table)) // 2)
    fitting = _fitting(findings, left - _size(*table, *closing))
    rest = [_left_out(len(shown) - len(fitting))] if len(fitting) < len(shown) else []
    return "\n".join([head, *table, *fitting, *rest, *closing])


def _size(*blocks: str) -> int:
    """Their bytes, with the empty line between two."""
    return sum(len(block.encode()) + 1 for block in blocks)


def _fitting(blocks: Iterable[str], room: int) -> list[str]:
    """The first blocks, as many as fit."""
    taken = []
    for block in filter(None, blocks):
        room -= _size(block)
        if room < 0:
            break
        taken.append(block)
    return taken


def _left_out(count: int) -> str:
    return f"and {plural(count, 'more finding')}; `--json` saves all\n"


def _results(results: list[Result], builds: Builds, room: int) -> str:
    """A table, the worst first, whose rows take at most `room` bytes."""
    rows = []
    for result in sorted(results, key=lambda result: _WORST_FIRST.index(result.verdict))[:_MOST_ROWS]:
        reason = " ".join(paragraph(messages.reason(result) or ""))
        cells = (
            verdict_cell(result.verdict, [result]).text,
            _code(_line(builds.name(result))),
            inline("; ".join(filter(None, (summary.summary(result), reason)))),
        )
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    rows = _fitting(rows, room)
    rest = [f"| | and {len(results) - len(rows):,} more | |"] if len(rows) < len(results) else []
    return "\n".join(["| Verdict | Name | Result |", "|---|---|---|", *rows, *rest, ""]) if rows else ""


def _finding(group: summary.Group, builds: Builds, sources: Sources, *, several: bool) -> str:
    lines = [messages.title(group.finding, group.result.signal)]
    for line in messages.body(group.finding):
        lines.append("  " + line.text)
        if code := sources.line(line.frame):
            lines.append("    " + code)
    if several:
        lines.append("  " + group.where(builds))
    stacks = []
    for heading, stack in messages.stacks(group.finding):
        stacks += [f"{heading}:", *(f"  #{index} {frame}" for index, frame in enumerate(stack))]
    details = f"\n<details><summary>stack</summary>\n\n{_fenced(stacks)}\n</details>\n" if stacks else ""
    return _section(lines) + details


def _notes(report: Report) -> Iterator[str]:
    """Those that the terminal shows."""
    of_processes = (note for result in report.results if result.pid is not None for note in result.notes)
    for note in dict.fromkeys([*report.notes, *of_processes]):
        yield inline("note: " + " ".join(paragraph(note))) + "\n"


def _section(lines: list[str]) -> str:
    """Lines that are laid out as for a terminal: a heading, then what belongs to it, indented by two.

    Sentences become a list. Code and columns, which are indented further or have gaps, keep their layout.
    """
    parts = []
    if lines and not lines[0].startswith(" "):
        parts.append(f"### {inline(lines[0])}\n")
        lines = lines[1:]
    for has_layout, run in groupby((line.removeprefix("  ") for line in lines), lambda line: "  " in line):
        texts = list(run)
        parts.append(_fenced(texts) if has_layout else "".join(f"- {inline(text)}\n" for text in texts))
    return "\n".join(parts)


def inline(text: str) -> str:
    """Markdown that shows a line of text as it is."""
    words = _line(text).strip(" ").split(" ")
    is_plain = [_HARMLESS.fullmatch(word) is not None for word in words]
    is_plain[0] &= _MARKER.match(words[0]) is None
    runs = groupby(zip(is_plain, words, strict=True), lambda pair: pair[0])
    texts = ((plain, " ".join(word for _, word in run)) for plain, run in runs)
    return " ".join(text if plain or not text.strip() else _code(text) for plain, text in texts)


def _line(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 3] + "..."


def _backticks(text: str, least: int) -> str:
    """More backticks than `text` has in a row."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    # A parser takes away one space at each end.
    padding = " " if re.search(r"^[` ]|[` ]$|^$", text) else ""
    return f"{_backticks(text, 1)}{padding}{text}{padding}{_backticks(text, 1)}"


def _fenced(lines: list[str]) -> str:
    text = "\n".join(map(_line, lines))
    return f"{_backticks(text, 3)}text\n{text}\n{_backticks(text, 3)}\n"
