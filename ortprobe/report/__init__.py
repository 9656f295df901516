"""Reports: their data and JSON, the policy that says which findings fail, and last their words."""

from __future__ import annotations

# Gives findings and reports their `str`.
from ortprobe.report import outcome
from ortprobe.report.data import Report
from ortprobe.report.memory import Memory
from ortprobe.text import as_html, as_text

# The formats are imported only when one is asked for, since rich takes long to import.


@as_text.register(Memory)
def _memory_text(memory: Memory) -> str:
    from ortprobe.report.formats import inspection, lines

    blocks = inspection.terminal_blocks([inspection.of_memory(memory)])
    return "\n".join(line.plain for line in lines.separated(blocks))


@as_text.register(Report)
def _report_text(report: Report) -> str:
    return _as_on_a_terminal(report) if report.inspected else outcome.report_text(report)


@as_html.register(Memory)
def _memory_html(memory: Memory) -> str:
    from ortprobe.report.formats import inspection

    return "\n".join(inspection.html_parts([inspection.of_memory(memory, every=True)]))


@as_html.register(Report)
def _report_html(report: Report) -> str:
    from html import escape

    return f'<pre style="white-space: pre-wrap">{escape(_as_on_a_terminal(report))}</pre>'


def _as_on_a_terminal(report: Report) -> str:
    from ortprobe.report.formats import source, terminal

    lines = terminal.render(report, verbose=False, width=None, sources=source.Sources(None))
    return "\n".join(line.plain for line in lines)
