"""Where memory is at one moment, for a terminal, a page and a notebook: the causes, then the tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.text import Text

from ortprobe.report.causes import tensors_text
from ortprobe.report.data import Report, Result
from ortprobe.report.formats import memory as words
from ortprobe.report.formats.lines import aligned, indented, labelled, styled
from ortprobe.report.formats.markup import tag, with_code
from ortprobe.report.memory import Memory, Service, Usage
from ortprobe.report.messages import Line
from ortprobe.report.outcome import round_size
from ortprobe.text import plural, printable

# The first row has the headings. The first column is text, and the others are figures.
Table = list[list[str]]

_MOST_PIDS = 8


@dataclass(frozen=True)
class Section:
    headline: str
    lines: list[Line] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def of_memory(memory: Memory, name: str = "resident memory", *, every: bool = False) -> Section:
    """With `every`, also each group of live tensors."""
    lines = [line for some in words.cause_lines(words.causes(memory)) for line in some]
    if device := memory.device:
        used = f"of which {round_size(device.arena_used)} is in use in arenas"
        lines.append(Line("fact", f"{round_size(device.end)} more is on a device, {used}"))
    tables = [_parts(memory.end), _sessions(memory), *([_tensors(memory)] if every else [])]
    headline = f"{name}: {round_size(memory.end.rss)}"
    return Section(headline, lines, [table for table in tables if table[1:]], memory.notes)


def of_report(report: Report, *, every: bool) -> list[Section]:
    """The service, then each process. Unless `every` is asked for, the largest stands for those like it."""
    alike: dict[object, list[tuple[Result, Memory]]] = defaultdict(list)
    measured = [(result, result.memory) for result in report.results if result.memory]
    for result, memory in sorted(measured, key=lambda pair: -pair[1].end.rss):
        models = frozenset(session.path for session in memory.sessions)
        alike[result.pid if every else (result.name, models, memory.cause)].append((result, memory))
    sections = of_service(report.service)
    for (result, memory), *others in alike.values():
        pids = ", ".join(
            [*(str(other.pid) for other, _ in others[:_MOST_PIDS]), *["..."] * bool(others[_MOST_PIDS:])]
        )
        name = f"{result.name} (pid {result.pid}{f'; alike and no larger are {pids}' if others else ''})"
        sections.append(of_memory(memory, name, every=every))
    return sections


def notes_of(report: Report) -> Section:
    notes = [*(note for result in report.results for note in result.notes), *report.notes]
    return Section("", notes=list(dict.fromkeys(notes)))


def service_headline(service: Service) -> str:
    """Such as "5 processes: 410 MB of a limit of 2 GB"."""
    who = plural(service.processes, "process", "processes") if service.processes else "the service"
    limit = f" of a limit of {round_size(service.limit)}" if service.limit else ""
    return f"{who}{', at their peak' * service.at_peak}: {round_size(service.pss)}{limit}"


def of_service(service: Service | None, *, with_parts: bool = True) -> list[Section]:
    if not service:
        return []
    text = "a shared page counts once here"
    if service.rss:
        text += f"; counted in each process, they add up to {round_size(service.rss)}"
    tables = [_parts(Usage(service.pss, service.parts))] if with_parts else []
    return [Section(service_headline(service), [Line("fact", text)], tables)]


def _parts(usage: Usage) -> Table:
    parts = sorted(words.parts(usage).items(), key=lambda part: -part[1])
    return [
        ["part", "size"],
        *([f"{name}: {words.MEANINGS[name]}", round_size(size)] for name, size in parts if size),
    ]


def _sessions(memory: Memory) -> Table:
    table, sessions = (
        [["model", *words.SESSION_COLUMNS, "arena peak", "live tensors"]],
        words.sessions(memory),
    )
    for session in sessions[: words.MOST_SESSIONS]:
        peak = "no arena" if session.arena_peak is None else round_size(session.arena_peak)
        tensors = f"{sum(group.count for group in session.tensors):,}"
        table.append([words.model_name(session, sessions), *words.session_cells(session), peak, tensors])
    return _cut(table, len(sessions))


def _tensors(memory: Memory) -> Table:
    groups = [(group, session) for session in memory.sessions for group in session.tensors]
    table = [["live tensors", "count", "size"]]
    for group, session in sorted(groups, key=lambda pair: -pair[0].bytes)[: words.MOST_SESSIONS]:
        name = f"{tensors_text(group)}, from {words.model_name(session, memory.sessions)}"
        table.append([name, f"{group.count:,}", round_size(group.bytes)])
    return _cut(table, len(groups))


def _cut(table: Table, count: int) -> Table:
    left_out = count + 1 - len(table)
    return table + [[f"and {left_out:,} more; --json saves all", *[""] * len(table[0][1:])]] * bool(left_out)


def terminal_blocks(sections: list[Section]) -> Iterator[list[Text]]:
    for section in sections:
        lines = [Text(printable(section.headline), "bold")] if section.headline else []
        lines += indented(section.lines)
        label = "  note: " if lines else "note: "
        yield lines + [line for note in section.notes for line in labelled(label, note)]
        for headings, *rows in section.tables:
            cells = [[styled(text, "bold") for text in headings]]
            cells += [[Text(printable(text)) for text in row] for row in rows]
            yield [Text("  ") + line for line in aligned(cells, right=True)]


def html_parts(sections: list[Section]) -> Iterator[str]:
    """They need no style sheet, since a notebook has its own."""
    for section in sections:
        yield '<section class="card memory">'
        yield tag("h3", section.headline) if section.headline else ""
        yield from (with_code(line.text, line.role) for line in section.lines)
        yield from (tag("p", f"note: {note}", "faint") for note in section.notes)
        for headings, *rows in section.tables:
            yield '<div class="scroll"><table class="figures sessions"><thead><tr>'
            yield "".join(tag("th", text) for text in headings) + "</tr></thead><tbody>"
            for name, *figures in rows:
                yield f"<tr>{tag('th', name)}{''.join(tag('td', figure) for figure in figures)}</tr>"
            yield "</tbody></table></div>"
        yield "</section>"
