"""A report as lines for a terminal: verdicts, findings, memory, then the closing verdict."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from rich.cells import cell_len
from rich.text import Text

from ortprobe.analysis.alike import for_showing
from ortprobe.model import messages, outcome
from ortprobe.model.memory import PARTS, Memory
from ortprobe.model.report import Coverage, Finding, Report, Result
from ortprobe.render import memory as memory_words
from ortprobe.render import summary
from ortprobe.render.comparison import Builds, Row, verdict_cell
from ortprobe.render.source import Sources
from ortprobe.util.text import paragraph, plural, printable

_MOST_FINDINGS = 10
_MOST_FINDINGS_VERBOSE = 100
_MOST_LEFT_OPEN = 5
_MOST_FUNCTIONS = 20
_MOST_ANSWERS = 3
_MOST_ANSWERS_VERBOSE = 20
_MOST_ROWS_PER_PROBE = 6
_WIDEST_NAME_COLUMN = 40
_STYLES = {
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


def render(
    report: Report,
    *,
    verbose: bool,
    width: int | None,
    sources: Sources,
    shown: Collection[str] | None = None,
) -> list[Text]:
    """`width` is the terminal's, or None where lines may be of any length.

    `shown` is given if each result's line was printed as it came. It has the notes that were printed too.
    """
    streamed, said = shown is not None, shown or ()
    report = replace(report, results=for_showing(report.results))
    builds = Builds(report)
    found = summary.groups(report)
    watched = any(result.pid is not None for result in report.results)
    wanted = [group for group in found if verbose or is_shown(group.finding)]
    first = wanted[: _MOST_FINDINGS_VERBOSE if verbose or report.coverage else _MOST_FINDINGS]
    listed = builds if verbose or not report.coverage else Builds(_without_clean(report))
    blocks = [list(_comparison(report, listed, width, verbose, streamed))]
    blocks.append([] if streamed else list(_verdicts(listed)))
    for group in first:
        blocks.append(list(_finding(group.finding, group.result.signal, sources, verbose)))
        if len(report.results) > 1:
            blocks[-1].append(Text("  " + group.where(builds, every=verbose), "dim"))
    if len(wanted) > len(first):
        hint = "--json saves all" if verbose else "-v shows more, and --json saves all"
        blocks.append([Text(f"and {plural(len(wanted) - len(first), 'more finding')}; {hint}")])
    left_open = [] if verbose else [group for group in found if messages.is_left_open(group.finding)]
    blocks.append(list(_left_open(left_open, len(report.results))))
    blocks += _memory(report, builds, verbose)
    if verbose:
        blocks += [list(_threads(result, builds)) for result in report.results]
        blocks += [list(_counts(result, builds)) for result in report.results]
    blocks += _coverage(report.coverage, verbose) if report.coverage else []
    blocks.append(list(_notes(report, builds, verbose or watched, said)))
    closing = [] if verbose else list(_hidden(report, len(found) - len(wanted) - len(left_open), watched))
    style = _STYLES[verdict_cell(report.verdict, report.results).tone]
    verdict = Text.assemble((outcome.sentence(report), style), ": ", summary.conclusion(report, found))
    blocks.append([*closing, verdict])
    return [line for block in blocks if block for line in (Text(), *block)][0 if streamed else 1 :]


def is_shown(finding: Finding) -> bool:
    """What the user has excused is only counted. Growth is news even where it does not fail."""
    return finding.fails or not (finding.suppressed or finding.baseline or finding.kind == "retained")


def _without_clean(report: Report) -> Report:
    """A sweep has too many probes to list, so those that are clean or skipped on every build are counted."""
    notable = {
        result.name
        for result in report.results
        if result.verdict not in ("clean", "skipped") or any(map(is_shown, result.findings))
    }
    return replace(report, results=[result for result in report.results if result.name in notable])


def _coverage(coverage: Coverage, verbose: bool) -> Iterator[list[Text]]:
    parts = {"not called:": coverage.not_called, "called, but never with success:": coverage.only_failed}
    for heading, reasons in list(parts.items())[: 1 + verbose]:
        block = [Text(heading, "bold")] if reasons else []
        for reason, names in summary.by_reason(reasons).items():
            many = len(names) > _MOST_FUNCTIONS
            block.append(
                Text("  " + (plural(len(names), "function") if many else printable(", ".join(names))))
            )
            block.append(Text("    " + printable(reason), "dim"))
        yield block


def _labelled(label: str, text: str, style: str = "") -> Iterator[Text]:
    first, *rest = paragraph(text)
    yield Text.assemble((label, style), first)
    yield from (Text("    " + line) for line in rest)


def _verdicts(builds: Builds) -> Iterator[Text]:
    results = builds.unplaced()
    names = [builds.name(result) for result in results]
    verdict_width = max((len(verdict_cell(each.verdict, [each]).text) for each in results), default=0)
    width = name_width(names)
    for result, name in zip(results, names, strict=True):
        yield from verdict_line(result, name, verdict_width, width)


def name_width(names: Iterable[str]) -> int:
    return min(max(map(cell_len, names), default=0), _WIDEST_NAME_COLUMN)


def verdict_line(result: Result, name: str, verdict_width: int, width: int) -> Iterator[Text]:
    cell, reason = verdict_cell(result.verdict, [result]), messages.reason(result)
    first, *rest = [""] if reason is None else paragraph(reason)
    parts = (summary.summary(result), first)
    text = "; ".join(filter(None, parts if result.verdict == "failed" else parts[::-1]))
    line = Text.assemble((cell.text, _STYLES[cell.tone]), _gap(cell.text, verdict_width), name)
    if text:
        line.append(_gap(name, width) + text, "dim" if cell.tone == "clean" else "")
    yield line
    yield from (Text("    " + text) for text in rest)


def note_lines(text: str) -> Iterator[Text]:
    return _labelled("note: ", text, "bold")


def _gap(text: str, width: int) -> str:
    return " " * (max(width - cell_len(text), 0) + 2)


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


def _styled(text: str, style: str) -> Text:
    """Text whose style does not spread to what is appended to it."""
    return Text.assemble((text, style))


def _comparison(
    report: Report, builds: Builds, width: int | None, verbose: bool, streamed: bool
) -> Iterator[Text]:
    rows = builds.table() if verbose else list(_capped(builds.table()))
    yield from _table(list(_telling(rows)) if streamed else rows, builds, width)
    reasons: dict[str, list[str]] = {}
    for result in report.results if rows and not streamed else ():
        if result.pid is None and result.runtimes and (reason := messages.reason(result)) is not None:
            reasons.setdefault(reason, []).append(builds.name(result))
    for reason, names in reasons.items():
        yield from _labelled(", ".join(names) + ": ", reason, "dim")
    yield from (Text(f"{label}: {printable(build.path)}", "dim") for build, label in builds.labels.items())


def _telling(rows: list[Row]) -> Iterator[Row]:
    """Without the probes that have no finding and one verdict on every build: their lines said it all."""
    for row, below in zip(rows, [*rows[1:], None], strict=False):
        if not row.is_probe or len(set(row.cells)) > 1 or (below and not below.is_probe):
            yield row


def _table(rows: list[Row], builds: Builds, width: int | None) -> Iterator[Text]:
    if not rows:
        return
    labels = list(builds.labels.values())
    grid = [[_styled(text, "bold") for text in ("probe", *labels, "")]]
    for row in rows:
        cells = [_styled(cell.text, _STYLES[cell.tone]) for cell in row.cells] or [Text() for _ in labels]
        grid.append([Text(("" if row.is_probe else "  ") + row.label), *cells, _styled(row.course, "bold")])
    lines = aligned(grid)
    yield from (
        lines if width is None or all(line.cell_len <= width for line in lines) else _narrow(grid, width)
    )


def _capped(rows: list[Row]) -> Iterator[Row]:
    below = 0
    for row in rows:
        below = 0 if row.is_probe else below + 1
        if below <= _MOST_ROWS_PER_PROBE:
            yield row
        elif below == _MOST_ROWS_PER_PROBE + 1:
            yield Row("and more: -v shows them", [], False)


def _narrow(grid: list[list[Text]], width: int) -> Iterator[Text]:
    """Each label on a line above its cells; where even those do not fit, a line for each build."""
    header, *rows = grid
    cells = aligned([[Text("  "), *row[1:-1]] for row in grid])
    fits = all(line.cell_len <= width for line in cells)
    if fits:
        yield cells[0]
    for row, line in zip(rows, cells[1:], strict=True):
        yield Text.assemble(row[0], ", ", row[-1]) if row[-1] else row[0]
        pairs = zip(header[1:-1], row[1:-1], strict=True)
        yield from (
            [line] if fits else (Text.assemble("    ", name, ": ", cell) for name, cell in pairs if cell)
        )


def _finding(finding: Finding, signal: int | None, sources: Sources, verbose: bool) -> Iterator[Text]:
    title = _styled(messages.title(finding, signal), "bold")
    title.stylize("red" if finding.fails else "yellow", 0, len(finding.kind))
    yield title
    for line in messages.body(finding):
        yield Text("  " + line.text, _STYLES[line.role])
        if code := sources.line(line.frame):
            yield Text("    | " + code, "cyan")
    for heading, stack in messages.stacks(finding) if verbose else ():
        yield Text(f"  {heading}:", "dim")
        yield from (Text(f"    #{index} {frame}", "dim") for index, frame in enumerate(stack))


def _threads(result: Result, builds: Builds) -> Iterator[Text]:
    for threads in result.threads:
        yield Text(f"{builds.name(result)}: stack of {messages.threads_title(threads)}:", "dim")
        yield from (Text(f"  #{index} {frame}", "dim") for index, frame in enumerate(threads.stack))


def _left_open(found: list[summary.Group], results: int) -> Iterator[Text]:
    if found:
        yield Text("still open at the end, and neither lost nor rising:")
    for group in found[:_MOST_LEFT_OPEN]:
        share = f" (in {len(group.members):,} of {results:,} processes)" if results > 1 else ""
        yield Text.assemble("  " + messages.brief(group.finding), (share, "dim"))
    if len(found) > _MOST_LEFT_OPEN:
        yield Text(f"  and {len(found) - _MOST_LEFT_OPEN:,} more; -v shows them", "dim")


def _memory(report: Report, builds: Builds, verbose: bool) -> Iterator[list[Text]]:
    """A block for each answer, and with `verbose` for each of its tables."""
    answers = [
        answer
        for answer in memory_words.answers(report)
        if verbose or answer.memory.cause or _is_live(answer.results[0])
    ]
    most = _MOST_ANSWERS_VERBOSE if verbose else _MOST_ANSWERS
    for answer in answers[:most]:
        block = [Text(answer.headline, "bold")]
        block += [Text("  " + line.text, _STYLES[line.role]) for line in answer.lines()]
        block += [line for note in answer.memory.notes for line in _labelled("  note: ", note)]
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


def _is_live(result: Result) -> bool:
    """Whoever asks about a running process, or compares two of its reports, wants to see its memory."""
    return result.running or result.since is not None


def _parts(memory: Memory, *, with_change: bool) -> list[Text]:
    moments = memory_words.moments(memory)
    columns = [memory_words.parts(usage) | {"resident": usage.rss} for usage in moments.values()]
    rows = [[_styled(title, "bold") for title in ("  part", *moments, *["change"] * with_change)]]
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
    rows = [[_styled(title, "bold") for title in ("  sessions", *memory_words.SESSION_COLUMNS)]]
    for session in shown:
        cells = ("  " + memory_words.session_name(session), *memory_words.session_cells(session))
        rows.append([Text(cell) for cell in cells])
    header, *lines = aligned(rows, right=True)
    yield header
    for session, line in zip(shown, lines, strict=True):
        yield line
        if work := memory_words.session_work(session):
            yield Text("    " + work, "dim")
    if len(sessions) > len(shown):
        yield Text(f"  and {len(sessions) - len(shown):,} more; --json saves all", "dim")


def _counts(result: Result, builds: Builds) -> Iterator[Text]:
    if not result.counts:
        return
    rows = [[_styled(text, "bold") for text in (builds.name(result), "created", "released", "outstanding")]]
    for resource, counts in sorted(result.counts.items()):
        left = _styled(f"{counts.outstanding:,}", "yellow" if counts.outstanding else "")
        rows.append(
            [
                Text("  " + printable(resource)),
                Text(f"{counts.created:,}"),
                Text(f"{counts.released:,}"),
                left,
            ]
        )
    yield from aligned(rows, right=True)


def _result_notes(report: Report) -> dict[str, list[Result]]:
    """Each note that the report lacks, once. A skipped probe's are its reason, shown with its verdict."""
    notes: dict[str, list[Result]] = {}
    for result in report.results:
        for note in [] if result.skipped and result.error is None else dict.fromkeys(result.notes):
            notes.setdefault(note, []).append(result)
    return {text: results for text, results in notes.items() if text not in report.notes}


def _notes(report: Report, builds: Builds, every: bool, said: Collection[str]) -> Iterator[Text]:
    for note, results in _result_notes(report).items() if every else ():
        names = ", ".join(map(builds.name, results))
        yield from _labelled(
            "note: " if len(results) == len(report.results) else f"note ({names}): ", note, "bold"
        )
    for note in report.notes:
        yield from () if note in said else note_lines(note)


def _hidden(report: Report, findings: int, watched: bool) -> Iterator[Text]:
    notes = 0 if watched else len(_result_notes(report))
    parts = [
        *([plural(findings, "finding that does not fail", "findings that do not fail")] if findings else []),
        *([plural(notes, "note")] if notes else []),
    ]
    if parts:
        yield Text(f"-v also shows {' and '.join(parts)}", "dim")
