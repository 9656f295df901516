"""Why memory grew, and its parts and sessions, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from ortprobe.report import outcome
from ortprobe.report.data import Report, Result
from ortprobe.report.formats import inspection, summary
from ortprobe.report.formats import memory as memory_words
from ortprobe.report.formats.comparison import Builds
from ortprobe.report.formats.lines import aligned, indented, labelled, styled
from ortprobe.report.memory import PARTS, Memory
from ortprobe.text import plural

_MOST_CAUSES = 6
_MOST_ANSWERS = 3
_MOST_ANSWERS_VERBOSE = 20


def memory_blocks(report: Report, builds: Builds, verbose: bool) -> Iterator[list[Text]]:
    """A block for each answer, and with `verbose` for each of its tables."""
    if report.inspected:
        yield from inspection.terminal_blocks(inspection.of_report(report, every=verbose))
        return
    is_wanted = verbose or any(map(_is_live, report.results))
    yield from inspection.terminal_blocks(inspection.of_service(report.service, with_parts=is_wanted))
    answers = [
        answer
        for answer in memory_words.answers(report)
        if verbose
        or answer.is_over_budget
        or memory_words.is_news(answer.memory)
        or _is_live(answer.results[0])
    ]
    most = _MOST_ANSWERS_VERBOSE if verbose else _MOST_ANSWERS
    for answer in answers[:most]:
        block = [Text(answer.headline, "bold")]
        block += _causes(answer.memory, verbose)
        block += [line for note in answer.memory.notes for line in labelled("  note: ", note)]
        if len(report.results) > 1:
            where = summary.seen_in(answer.results, builds, figures_differ=True, every=verbose)
            block.append(Text("  " + where, "dim"))
        yield block
        if verbose or _is_live(answer.results[0]):
            yield _parts(answer.memory, with_change=answer.results[0].since is not None)
        if verbose:
            yield list(_sessions(answer.memory))
    if len(answers) > most:
        hint = "--json saves all" if verbose else "-v shows more"
        yield [Text(f"and {len(answers) - most:,} more about memory; {hint}")]


def _causes(memory: Memory, verbose: bool) -> Iterator[Text]:
    causes = memory_words.causes(memory)
    shown = causes if verbose else causes[:_MOST_CAUSES]
    for lines in memory_words.cause_lines(shown):
        yield from indented(lines)
    if rest := causes[len(shown) :]:
        size = outcome.round_size(sum(cause.bytes for cause in rest))
        yield Text(f"  and {size} in {plural(len(rest), 'smaller cause')}; -v shows them", "dim")


def _is_live(result: Result) -> bool:
    """Whoever asks about a running process, or compares two of its reports, wants to see its memory."""
    return result.running or result.since is not None


def _parts(memory: Memory, *, with_change: bool) -> list[Text]:
    moments = memory_words.moments(memory)
    columns = [memory_words.parts(usage) | {"resident": usage.rss} for usage in moments.values()]
    rows = [[styled(title, "bold") for title in ("  part", *moments, *["change"] * with_change)]]
    for name in (*PARTS, "resident"):
        cells = [outcome.round_size(column[name]) for column in columns]
        if with_change:
            change = columns[-1][name] - columns[0][name]
            cells.append("+" * (change > 0) + outcome.round_size(change))
        rows.append([Text("  " + name), *map(Text, cells)])
    return aligned(rows, right=True)


def _sessions(memory: Memory) -> Iterator[Text]:
    sessions = memory_words.sessions(memory)
    shown = sessions[: memory_words.MOST_SESSIONS]
    if not shown:
        return
    rows = [[styled(title, "bold") for title in ("  sessions", *memory_words.SESSION_COLUMNS)]]
    for session in shown:
        cells = ("  " + memory_words.session_name(session, sessions), *memory_words.session_cells(session))
        rows.append([Text(cell) for cell in cells])
    header, *lines = aligned(rows, right=True)
    yield header
    for session, line in zip(shown, lines, strict=True):
        yield line
        if work := memory_words.session_work(session):
            yield Text("    " + work, "dim")
    if len(sessions) > len(shown):
        yield Text(f"  and {len(sessions) - len(shown):,} more; --json saves all", "dim")
