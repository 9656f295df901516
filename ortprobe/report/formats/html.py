"""A report as one HTML page that needs no network and runs no script."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from ortprobe.report import messages, outcome
from ortprobe.report.data import Coverage, Frame, Report, Result
from ortprobe.report.formats import inspection, memory, memory_html, summary
from ortprobe.report.formats.comparison import Builds, verdict_cell
from ortprobe.report.formats.markup import page, paragraphs, tag
from ortprobe.report.formats.plot import plots
from ortprobe.report.formats.source import Sources
from ortprobe.text import plural

_MOST_FINDINGS = 200


def render(report: Report, sources: Sources) -> str:
    if report.inspected:
        sections = inspection.html_parts(
            [*inspection.of_report(report, every=True), inspection.notes_of(report)]
        )
        return page(
            "inspected", ["<header><h1>ortprobe: inspected</h1></header><main>", *sections, "</main>"]
        )
    return _judged(report, sources)


def _judged(report: Report, sources: Sources) -> str:
    builds = Builds(report)
    found = summary.groups(report)
    answers = memory.answers(report)
    several = len(report.results) > 1
    verdict = verdict_cell(report.verdict, report.results)
    leads = answers and answers[0].headline.startswith(outcome.NO_LEAK)
    heading = answers[0].headline if leads else outcome.sentence(report)
    sections = [
        memory_html.section(answers, builds, heading=heading, several=several),
        chain(_comparison(builds), _findings(found, builds, sources, several)),
    ]
    # A plot of memory that hardly grew must not push a failure off the first screen.
    if report.verdict == "failed" and not any(answer.memory.cause for answer in answers):
        sections.reverse()
    parts = [
        f"<header><h1>ortprobe: {tag('span', verdict.text, f'tone {verdict.tone}')}"
        f"{tag('span', heading.removeprefix(verdict.text))}</h1>",
        tag("p", summary.conclusion(report, found), "faint"),
        *(paragraphs("note: " + note) for note in report.notes),
        "</header><main>",
        *chain(*sections),
        *inspection.html_parts(inspection.of_service(report.service)),
        *(_coverage(report.coverage) if report.coverage else ()),
        *_results(report, builds, answers),
        "</main>",
    ]
    return page(verdict.text, parts)


def _coverage(coverage: Coverage) -> Iterator[str]:
    yield f'<h2>Coverage</h2><div class="card">{tag("p", summary.called(coverage))}'
    parts = {"not called": coverage.not_called, "called, but never with success": coverage.only_failed}
    for heading, reasons in parts.items():
        if reasons:
            yield f"<details>{tag('summary', f'{len(reasons):,} {heading}')}"
            for reason, names in summary.by_reason(reasons).items():
                yield tag("p", ", ".join(names)) + tag("p", reason, "faint")
            yield "</details>"
    yield "</div>"


def _comparison(builds: Builds) -> Iterator[str]:
    rows = builds.table()
    if not rows:
        return
    yield '<h2>Builds compared</h2><div class="card scroll"><table class="comparison"><thead><tr>'
    yield "".join(tag("th", label) for label in ("Probe", *builds.labels.values()))
    yield "<td></td></tr></thead><tbody>"
    for row in rows:
        cells = "".join(tag("td", cell.text, f"tone {cell.tone}") for cell in row.cells)
        kind = "probe" if row.is_probe else "finding"
        yield f'<tr class="{kind}">{tag("th", row.label)}{cells}{tag("td", row.course, "course")}</tr>'
    yield '</tbody></table><details><summary class="faint">libraries</summary>'
    yield from (tag("p", f"{label}: {build.path}", "faint") for build, label in builds.labels.items())
    yield "</details></div>"


def _findings(found: list[summary.Group], builds: Builds, sources: Sources, several: bool) -> Iterator[str]:
    retained = [group for group in found if messages.is_one_time(group.finding)]
    left_open = [group for group in found if messages.is_left_open(group.finding)]
    others = [g for g in found if not (messages.is_one_time(g.finding) or messages.is_left_open(g.finding))]
    if found:
        yield "<h2>Findings</h2>"
    yield from _cards(others, builds, sources, several)
    yield from _left_open(left_open, builds, sources, several)
    if retained:
        label = (
            plural(len(retained), "retained finding") + ": one-time memory such as caches, never a failure"
        )
        yield f"<details>{tag('summary', label, 'faint')}"
        yield from _cards(retained, builds, sources, several)
        yield "</details>"


def _cards(found: list[summary.Group], builds: Builds, sources: Sources, several: bool) -> Iterator[str]:
    for group in found[:_MOST_FINDINGS]:
        finding = group.finding
        rest = messages.title(finding, group.result.signal).removeprefix(finding.kind)
        yield f'<article class="card {"failed" if finding.fails else "excused"}">'
        yield f"<h3>{tag('span', finding.kind, 'tone')}{tag('span', rest)}</h3>"
        yield from _details(group, builds, sources, several)
        yield "</article>"
    yield from _more(found)


def _left_open(found: list[summary.Group], builds: Builds, sources: Sources, several: bool) -> Iterator[str]:
    if not found:
        return
    yield '<div class="card left-open"><h3>Still open at the end, and neither lost nor rising</h3>'
    for group in found[:_MOST_FINDINGS]:
        yield f"<details>{tag('summary', messages.brief(group.finding))}<div>"
        yield from _details(group, builds, sources, several)
        yield "</div></details>"
    yield from _more(found)
    yield "</div>"


def _details(group: summary.Group, builds: Builds, sources: Sources, several: bool) -> Iterator[str]:
    for line in messages.body(group.finding):
        yield tag("p", line.text, line.role)
        if code := sources.line(line.frame):
            yield tag("pre", code)
    if several:
        yield tag("p", group.where(builds, every=True), "faint")
    yield from (_stack(heading, stack) for heading, stack in messages.stacks(group.finding))


def _stack(heading: str, stack: tuple[Frame, ...]) -> str:
    label = tag("summary", f"{heading} ({plural(len(stack), 'frame')})")
    frames = "".join(tag("li", str(frame)) for frame in stack)
    return f'<details>{label}<ol class="stack" start="0">{frames}</ol></details>'


def _more(found: list[summary.Group]) -> Iterator[str]:
    if len(found) > _MOST_FINDINGS:
        yield tag("p", f"and {len(found) - _MOST_FINDINGS:,} more; --json saves all", "faint")


def _results(report: Report, builds: Builds, answers: list[memory.Answer]) -> Iterator[str]:
    stacked = [a.results[0] for a in answers[: memory_html.MOST_ANSWERS] if len(a.memory.timeline) > 1]
    if report.results:
        yield tag("h2", "Processes" if any(r.pid is not None for r in report.results) else "Probes")
    order = ("failed", "inconclusive", "clean", "skipped")
    for result in sorted(report.results, key=lambda result: order.index(result.verdict)):
        yield '<details class="card" open><summary>'
        verdict = verdict_cell(result.verdict, [result])
        yield tag("span", verdict.text, f"badge tone {verdict.tone}")
        # The findings are above. A line names one only to tell this result from the others.
        text = summary.summary(
            result if len(report.results) > 1 else replace(result, findings=[], memory=None)
        )
        yield f"{tag('b', builds.name(result))} {tag('span', text, 'faint')}</summary>"
        shapes = (f"{name} {shape}" for name, shape in (result.input_shapes or {}).items())
        if inputs := ", ".join(filter(None, (result.model, *shapes))):
            yield tag("p", inputs, "faint")
        if result.error is not None:
            yield paragraphs(messages.reason(result) or "", "tone inconclusive")
        for threads in result.threads:
            yield _stack(f"stack of {messages.threads_title(threads)}", threads.stack)
        is_stacked = any(result is other for other in stacked)
        yield plots(result.timeline, in_seconds=result.pid is not None, with_rss=not is_stacked)
        yield from (paragraphs(note, "faint") for note in result.notes)
        yield from _counts(result)
        yield "</details>"


def _counts(result: Result) -> Iterator[str]:
    if not result.counts:
        return
    yield '<details><summary>handles created and released</summary><div class="scroll"><table class="counts">'
    yield "<thead><tr><th>Type</th><th>Created</th><th>Released</th><th>Outstanding</th></tr></thead><tbody>"
    for resource, counts in sorted(result.counts.items()):
        cells = "".join(f"<td>{n:,}</td>" for n in (counts.created, counts.released, counts.outstanding))
        yield f"<tr>{tag('th', resource)}{cells}</tr>"
    yield "</tbody></table></div></details>"
