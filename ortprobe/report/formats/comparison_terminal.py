"""The table that compares builds, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from ortprobe.report import messages
from ortprobe.report.data import Report
from ortprobe.report.formats.comparison import Builds, Row
from ortprobe.report.formats.lines import STYLES, aligned, labelled, styled
from ortprobe.text import printable

_MOST_ROWS_PER_PROBE = 6


def comparison(
    report: Report, builds: Builds, width: int | None, verbose: bool, streamed: bool
) -> Iterator[Text]:
    rows = builds.table() if verbose else list(_capped(builds.table()))
    yield from _table(list(_telling(rows)) if streamed else rows, builds, width)
    reasons: dict[str, list[str]] = {}
    for result in report.results if rows and not streamed else ():
        if result.pid is None and result.runtimes and (reason := messages.reason(result)) is not None:
            reasons.setdefault(reason, []).append(builds.name(result))
    for reason, names in reasons.items():
        yield from labelled(", ".join(names) + ": ", reason, "dim")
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
    grid = [[styled(text, "bold") for text in ("probe", *labels, "")]]
    for row in rows:
        cells = [styled(cell.text, STYLES[cell.tone]) for cell in row.cells] or [Text() for _ in labels]
        grid.append([Text(("" if row.is_probe else "  ") + row.label), *cells, styled(row.course, "bold")])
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
