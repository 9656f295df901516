"""A report as lines for a terminal: verdicts, findings, memory, then the closing verdict."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from rich.cells import cell_len
from rich.text import Text

from ortprobe.report import messages, outcome
from ortprobe.report.alike import for_showing
from ortprobe.report.data import Coverage, Finding, Report, Result
from ortprobe.report.formats import inspection, summary
from ortprobe.report.formats.comparison import Builds, verdict_cell
from ortprobe.report.formats.comparison_terminal import comparison
from ortprobe.report.formats.lines import STYLES, aligned, labelled, separated, styled
from ortprobe.report.formats.memory_terminal import memory_blocks
from ortprobe.report.formats.source import Sources
from ortprobe.text import paragraph, plural, printable

_MOST_FINDINGS = 10
_MOST_FINDINGS_VERBOSE = 100
_MOST_LEFT_OPEN = 5
_MOST_FUNCTIONS = 20
_WIDEST_NAME_COLUMN = 40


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
    if report.inspected:
        notes = inspection.terminal_blocks([inspection.notes_of(report)])
        return separated([*memory_blocks(report, Builds(report), verbose), *notes])
    streamed, said = shown is not None, shown or ()
    report = replace(report, results=for_showing(report.results))
    builds = Builds(report)
    found = summary.groups(report)
    watched = any(result.pid is not None for result in report.results)
    wanted = [group for group in found if verbose or is_shown(group.finding)]
    first = wanted[: _MOST_FINDINGS_VERBOSE if verbose or report.coverage else _MOST_FINDINGS]
    listed = builds if verbose or not report.coverage else Builds(_without_clean(report))
    blocks = [list(comparison(report, listed, width, verbose, streamed))]
    blocks.append([] if streamed else list(_verdicts(listed, is_alone=len(report.results) == 1)))
    for group in first:
        blocks.append(list(_finding(group.finding, group.result.signal, sources, verbose)))
        if len(report.results) > 1:
            blocks[-1].append(Text("  " + group.where(builds, every=verbose), "dim"))
    if len(wanted) > len(first):
        hint = "--json saves all" if verbose else "-v shows more, and --json saves all"
        blocks.append([Text(f"and {plural(len(wanted) - len(first), 'more finding')}; {hint}")])
    left_open = [] if verbose else [group for group in found if messages.is_left_open(group.finding)]
    blocks.append(list(_left_open(left_open, len(report.results))))
    blocks += memory_blocks(report, builds, verbose)
    if verbose:
        blocks += [list(_threads(result, builds)) for result in report.results]
        blocks += [list(_counts(result, builds)) for result in report.results]
    blocks += _coverage(report.coverage, verbose) if report.coverage else []
    blocks.append(list(_notes(report, builds, verbose or watched, said)))
    closing = [] if verbose else list(_hidden(report, len(found) - len(wanted) - len(left_open), watched))
    style = STYLES[verdict_cell(report.verdict, report.results).tone]
    said_last = outcome.sentence(report, with_memory=False)
    verdict = Text.assemble((said_last, style), ": ", summary.conclusion(report, found))
    blocks.append([*closing, verdict])
    return [Text()] * streamed + separated(blocks)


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


def _verdicts(builds: Builds, *, is_alone: bool) -> Iterator[Text]:
    results = builds.unplaced()
    names = [builds.name(result) for result in results]
    verdict_width = max((len(verdict_cell(each.verdict, [each]).text) for each in results), default=0)
    width = name_width(names)
    for result, name in zip(results, names, strict=True):
        yield from verdict_line(result, name, verdict_width, width, is_alone=is_alone)


def name_width(names: Iterable[str]) -> int:
    return min(max(map(cell_len, names), default=0), _WIDEST_NAME_COLUMN)


def verdict_line(
    result: Result, name: str, verdict_width: int, width: int, *, is_alone: bool = False
) -> Iterator[Text]:
    cell, reason = verdict_cell(result.verdict, [result]), messages.reason(result)
    first, *rest = [""] if reason is None else paragraph(reason)
    # A crash says itself how the process ended.
    crashed = any(finding.kind == "crash" and finding.fails for finding in result.findings)
    parts = (summary.summary(result, is_alone=is_alone), "" if crashed and result.signal else first)
    text = "; ".join(filter(None, parts if result.verdict == "failed" else parts[::-1]))
    line = Text.assemble((cell.text, STYLES[cell.tone]), _gap(cell.text, verdict_width), name)
    if text:
        line.append(_gap(name, width) + text, "dim" if cell.tone == "clean" else "")
    yield line
    yield from (Text("    " + text) for text in rest)


def note_lines(text: str) -> Iterator[Text]:
    return labelled("note: ", text, "bold")


def _gap(text: str, width: int) -> str:
    return " " * (max(width - cell_len(text), 0) + 2)


def _finding(finding: Finding, signal: int | None, sources: Sources, verbose: bool) -> Iterator[Text]:
    title = styled(messages.title(finding, signal), "bold")
    title.stylize("red" if finding.fails else "yellow", 0, len(finding.kind))
    yield title
    for line in messages.body(finding):
        yield Text("  " + line.text, STYLES[line.role])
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


def _counts(result: Result, builds: Builds) -> Iterator[Text]:
    if not result.counts:
        return
    rows = [[styled(text, "bold") for text in (builds.name(result), "created", "released", "outstanding")]]
    for resource, counts in sorted(result.counts.items()):
        left = styled(f"{counts.outstanding:,}", "yellow" if counts.outstanding else "")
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
        yield from labelled(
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
