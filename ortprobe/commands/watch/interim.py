"""What running programs hold now: lines for a log, or a table for a terminal.

`before` has the figures of the last time, by process id and type.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rich.text import Text

from ortprobe.report import messages, outcome
from ortprobe.report.data import Finding, Report, Result
from ortprobe.report.formats import memory as memory_words
from ortprobe.report.formats.comparison import Builds
from ortprobe.report.formats.inspection import service_headline
from ortprobe.report.formats.lines import aligned
from ortprobe.report.formats.terminal import is_shown
from ortprobe.report.frames import place
from ortprobe.text import paragraph, printable, size

Held = Mapping[tuple[int | None, str], int]

_MOST_FINDINGS = 5
_MOST_PARTS = 3
_NOTHING_YET = "no process has used ONNX Runtime yet"


def _handles(result: Result, before: Held) -> str:
    held = []
    for resource, counts in sorted(result.counts.items(), key=lambda item: -item[1].outstanding):
        change = counts.outstanding - before.get((result.pid, resource), counts.outstanding)
        if counts.outstanding or change:
            held.append(
                f"{counts.outstanding:,} {printable(resource)}" + (f" ({change:+,})" if change else "")
            )
    return ", ".join(held) or "no handles"


def _findings(result: Result) -> list[Finding]:
    return sorted(filter(is_shown, result.findings), key=messages.importance)[:_MOST_FINDINGS]


def _headline(finding: Finding, result: Result) -> str:
    return f"{finding.kind}: {messages.headline(finding, result.signal)}"


def _why_not_looked(result: Result) -> list[str]:
    return paragraph(f"inconclusive: {result.error}") if result.error else []


def lines(report: Report, before: Held, seconds: float) -> list[Text]:
    builds = Builds(report)
    prefix = Text.assemble((f"ortprobe at {seconds:,.1f} s: ", "bold"))
    found = [] if report.results else [prefix + _NOTHING_YET]
    found += [prefix + service_headline(report.service)] if report.service else []
    for result in report.results:
        live = f"; {size(result.timeline[-1].bytes)} live" if result.timeline else ""
        found.append(prefix + f"{builds.name(result)} holds {_handles(result, before)}{live}")
        found += [Text("  " + line, "yellow") for line in _why_not_looked(result)]
        for finding in _findings(result):
            found.append(Text("  " + _headline(finding, result), "yellow"))
            found += [Text("    " + line.text) for line in messages.body(finding) if line.role == "fact"]
    return found


def _details(result: Result) -> Iterator[Text]:
    for finding in _findings(result):
        frame = messages.own_frame(finding.stack)
        where = f", at {place(frame)}" if frame else ""
        yield Text(_headline(finding, result) + where, "red" if finding.fails else "yellow")
    if result.memory and result.memory.cause:
        yield Text(f"{outcome.memory_change(result.memory)} ({result.memory.cause})", "yellow")
    yield from (Text(line, "yellow") for line in _why_not_looked(result))


def table(report: Report, before: Held, seconds: float) -> list[Text]:
    """A title, a row for each process, then the findings and the largest parts of their memory."""
    state = outcome.sentence(report) if report.results else _NOTHING_YET
    title = Text(f"ortprobe at {seconds:,.1f} s: {state}", "reverse")
    if not report.results:
        return [title]
    rows = [[Text.assemble((name, "bold")) for name in ("pid", "resident", "holds")]]
    below = []
    for result in report.results:
        resident = outcome.round_size(result.memory.end.rss) if result.memory else ""
        rows.append([Text(cell) for cell in (str(result.pid), resident, _handles(result, before))])
        below += [Text(f"{result.pid}  ") + line for line in _details(result)]
    for result in report.results:
        if result.memory:
            parts = sorted(memory_words.parts(result.memory.end).items(), key=lambda item: -item[1])
            largest = ", ".join(f"{name} {outcome.round_size(part)}" for name, part in parts[:_MOST_PARTS])
            below.append(Text(f"{result.pid}  most memory: {largest}", "dim"))
    total = [Text(service_headline(report.service))] if report.service else []
    return [title, *total, *aligned(rows), *below]
