"""A report as one HTML page that needs no network and runs no script."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from importlib import resources

from ortprobe.model import messages
from ortprobe.model.report import Report, Result
from ortprobe.render import summary
from ortprobe.render.comparison import Builds
from ortprobe.render.plot import plots
from ortprobe.render.source import Sources
from ortprobe.util.text import paragraph, plural, printable

_MOST_FINDINGS = 200
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render(report: Report, sources: Sources) -> str:
    builds = Builds(report)
    found = summary.groups(report)
    style = resources.files("ortprobe.render").joinpath("page.css").read_text(encoding="utf-8")
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">',
        f"<title>ortprobe: {report.verdict}</title><style>\n{style}</style></head><body>",
        f'<header><h1>ortprobe: <span class="tone {report.verdict}">{report.verdict}</span></h1>',
        _tag("p", summary.conclusion(report, found), "faint"),
        *(_message("note: " + note) for note in report.notes),
        "</header><main>",
        *_comparison(builds),
        *_findings(found, builds, sources),
        *_results(report, builds),
        "</main></body></html>\n",
    ]
    return "\n".join(parts)


def _tag(name: str, text: str, classes: str = "") -> str:
    """The one way in which a report's strings enter the page."""
    opening = f'{name} class="{classes}"' if classes else name
    return f"<{opening}>{escape(printable(text))}</{name}>"


def _message(text: str, classes: str = "") -> str:
    return "".join(_tag("p", line, classes) for line in paragraph(text))


def _comparison(builds: Builds) -> Iterator[str]:
    rows = builds.table()
    if not rows:
        return
    yield '<h2>Builds compared</h2><div class="card scroll"><table class="comparison"><thead><tr>'
    yield "".join(_tag("th", label) for label in ("Probe", *builds.labels.values()))
    yield "<td></td></tr></thead><tbody>"
    for row in rows:
        cells = "".join(_tag("td", cell.text, f"tone {cell.tone}") for cell in row.cells)
        kind = "probe" if row.is_probe else "finding"
        yield f'<tr class="{kind}">{_tag("th", row.label)}{cells}{_tag("td", row.course, "course")}</tr>'
    yield '</tbody></table><details><summary class="faint">libraries</summary>'
    yield from (_tag("p", f"{label}: {build.path}", "faint") for build, label in builds.labels.items())
    yield "</details></div>"


def _findings(found: list[summary.Group], builds: Builds, sources: Sources) -> Iterator[str]:
    retained = [group for group in found if group.finding.kind == "retained"]
    others = [group for group in found if group.finding.kind != "retained"]
    if found:
        yield "<h2>Findings</h2>"
    yield from _cards(others, builds, sources)
    if retained:
        label = (
            plural(len(retained), "retained finding") + ": one-time memory such as caches, never a failure"
        )
        yield f"<details>{_tag('summary', label, 'faint')}"
        yield from _cards(retained, builds, sources)
        yield "</details>"


def _cards(found: list[summary.Group], builds: Builds, sources: Sources) -> Iterator[str]:
    for group in found[:_MOST_FINDINGS]:
        finding = group.finding
        rest = messages.title(finding, group.result.signal).removeprefix(finding.kind)
        yield f'<article class="card {"failed" if finding.fails else "excused"}">'
        yield f"<h3>{_tag('span', finding.kind, 'tone')}{_tag('span', rest)}</h3>"
        for line in messages.body(finding):
            yield _tag("p", line.text, line.role)
            if code := sources.line(line.frame):
                yield _tag("pre", code)
        yield _tag("p", group.where(builds, every=True), "faint")
        for heading, stack in messages.stacks(finding):
            summary = _tag("summary", f"{heading} ({plural(len(stack), 'frame')})")
            frames = "".join(_tag("li", str(frame)) for frame in stack)
            yield f'<details>{summary}<ol class="stack" start="0">{frames}</ol></details>'
        yield "</article>"
    if len(found) > _MOST_FINDINGS:
        yield _tag("p", f"and {len(found) - _MOST_FINDINGS:,} more; --json saves all", "faint")


def _results(report: Report, builds: Builds) -> Iterator[str]:
    if report.results:
        yield _tag("h2", "Processes" if any(r.pid is not None for r in report.results) else "Probes")
    order = ("failed", "inconclusive", "clean", "skipped")
    for result in sorted(report.results, key=lambda result: order.index(result.verdict)):
        yield '<details class="card" open><summary>'
        yield _tag("span", result.verdict, f"badge tone {result.verdict}")
        yield f"{_tag('b', builds.name(result))} {_tag('span', summary.summary(result), 'faint')}</summary>"
        if result.error is not None:
            yield _message(result.error, "tone inconclusive")
        yield plots(result.timeline, in_seconds=result.pid is not None)
        yield from (_message(note, "faint") for note in result.notes)
        yield from _counts(result)
        yield "</details>"


def _counts(result: Result) -> Iterator[str]:
    if not result.counts:
        return
    yield '<details><summary>handles created and released</summary><div class="scroll"><table class="counts">'
    yield "<thead><tr><th>Type</th><th>Created</th><th>Released</th><th>Outstanding</th></tr></thead><tbody>"
    for resource, counts in sorted(result.counts.items()):
        cells = "".join(f"<td>{n:,}</td>" for n in (counts.created, counts.released, counts.outstanding))
        yield f"<tr>{_tag('th', resource)}{cells}</tr>"
    yield "</tbody></table></div></details>"
