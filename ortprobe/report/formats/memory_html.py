"""The page's answer about memory: why it grew, the plot with its table of parts, and the sessions."""

from __future__ import annotations

from collections.abc import Iterator

from ortprobe.report.formats import memory as words
from ortprobe.report.formats import summary
from ortprobe.report.formats.comparison import Builds
from ortprobe.report.formats.markup import paragraphs, tag, with_code
from ortprobe.report.formats.memory_plot import LAYERS, memory_plot
from ortprobe.report.memory import Memory
from ortprobe.report.outcome import round_size
from ortprobe.text import plural

# Each plot takes up to 100 kB.
MOST_ANSWERS = 10
_WHEN = {"load": "from loading", "growth": "grew later", "peak": "only at the peak"}
# The part in which most of a cause usually lies.
_PART_OF = {
    **dict.fromkeys(("weights", "folded-constants", "prepacking", "sessions-kept"), "weights"),
    **dict.fromkeys(("outputs-kept", "runs-in-progress"), "arena-used"),
    **dict.fromkeys(("larger-input", "large-tensor", "concurrent-runs"), "arena-free"),
    **dict.fromkeys(("ort-heap", "new-shapes", "threads"), "ort-heap"),
    **dict.fromkeys(("freed-not-returned", "session-per-request"), "allocator-free"),
    **dict.fromkeys(("application", "model-bytes"), "application"),
    **{name: name for name in ("managed-heap", "shared-memory", "files")},
}


def section(answers: list[words.Answer], builds: Builds, *, heading: str, several: bool) -> Iterator[str]:
    """`heading` is what the top of the page says, which is not said again."""
    for answer in answers[:MOST_ANSWERS]:
        memory = answer.memory
        yield '<section class="card memory">'
        if answer.headline != heading:
            yield tag("h2", answer.headline)
        yield from _causes(memory)
        if several:
            yield tag("p", summary.seen_in(answer.results, builds, figures_differ=True), "faint")
        # Only the first plot is open, or a few would push the findings far down the page.
        is_folded = answer is not answers[0]
        if is_folded:
            yield '<details><summary class="faint">parts and sessions</summary>'
        yield '<div class="chart">'
        yield memory_plot(memory, in_seconds=answer.results[0].pid is not None)
        yield from _parts(memory)
        yield "</div>"
        yield from (paragraphs(note, "faint") for note in memory.notes)
        yield from _sessions(memory)
        yield "</details></section>" if is_folded else "</section>"
    if len(answers) > MOST_ANSWERS:
        yield tag("p", f"and {len(answers) - MOST_ANSWERS:,} more about memory; --json saves all", "faint")


def _causes(memory: Memory) -> Iterator[str]:
    """Each has a bar in the colour of its part, as long as its share of the largest."""
    causes = words.causes(memory)
    largest = max((cause.bytes for cause in causes), default=0)
    yield '<ol class="causes">' if causes else ""
    for cause, lines in zip(causes, words.cause_lines(causes), strict=True):
        width = 100 * max(cause.bytes, 0) / max(largest, 1)
        bar = f'<svg class="bar {_PART_OF.get(cause.cause, "other")}"><rect width="{width:.0f}%"/></svg>'
        title = tag("strong", cause.cause) + tag("small", _WHEN.get(cause.when, ""), "faint")
        yield f"<li><div>{title}{bar}</div><div>"
        yield from (with_code(line.text, line.role) for line in lines)
        yield "</div></li>"
    yield "</ol>" if causes else ""


def _parts(memory: Memory) -> Iterator[str]:
    """It is the plot's legend too, so it has the order of the layers. The part that grew most is bold."""
    moments = words.moments(memory)
    columns = [words.parts(usage) for usage in moments.values()]
    most = None
    if memory.cause and memory.start:
        before, after = words.parts(memory.start), words.parts(memory.grown_to)
        most = max(LAYERS, key=lambda name: after[name] - before[name])
    yield '<div class="scroll"><table class="figures parts"><thead><tr>'
    yield "".join(tag("th", title) for title in ("part", *moments)) + "</tr></thead><tbody>"
    for name in reversed(LAYERS):
        cells = "".join(tag("td", round_size(column[name])) for column in columns)
        label = f'<span class="swatch {name}"></span>{name}{tag("small", words.MEANINGS[name], "faint")}'
        yield ('<tr class="most">' if name == most else "<tr>") + f"<th>{label}</th>{cells}</tr>"
    totals = "".join(tag("td", round_size(usage.rss)) for usage in moments.values())
    yield f"</tbody><tfoot><tr><th>resident</th>{totals}</tr></tfoot></table></div>"


def _sessions(memory: Memory) -> Iterator[str]:
    sessions = words.sessions(memory)
    if not sessions:
        return
    yield '<div class="scroll"><table class="figures sessions"><thead><tr>'
    yield "".join(tag("th", title) for title in ("sessions", *words.SESSION_COLUMNS)) + "</tr></thead><tbody>"
    for session in sessions[: words.MOST_SESSIONS]:
        label = tag("span", words.session_name(session, sessions)) + tag(
            "small", words.session_work(session), "faint"
        )
        yield f"<tr><th>{label}</th>{''.join(tag('td', cell) for cell in words.session_cells(session))}</tr>"
    yield "</tbody></table></div>"
    if len(sessions) > words.MOST_SESSIONS:
        rest = plural(len(sessions) - words.MOST_SESSIONS, "smaller entry", "smaller entries")
        yield tag("p", f"and {rest}; --json saves all", "faint")
