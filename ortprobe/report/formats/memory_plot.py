"""The parts of memory over time, stacked, as inline SVG. It holds nothing but numbers and fixed words.

Positions are percentages, so that the plot fills any width while its labels keep their size.
"""

from __future__ import annotations

from collections.abc import Iterator

from ortprobe.report.formats.memory import parts
from ortprobe.report.formats.plot import round_ticks, short_size, thinned
from ortprobe.report.memory import Memory, Usage
from ortprobe.report.outcome import round_size
from ortprobe.text import number

# From the bottom up. What seldom changes lies below, so that it does not bend the layers that do.
LAYERS = (
    "files",
    "weights",
    "other",
    "application",
    "ort-heap",
    "arena-used",
    "arena-free",
    "allocator-free",
)
# Room above the peak for its label.
_HEADROOM = 1.08


def memory_plot(memory: Memory, *, in_seconds: bool) -> str:
    """Empty if there are fewer than two points."""
    if len(memory.timeline) < 2:
        return ""
    usages = _with_peak(memory)
    usages = [usages[index] for index in thinned([usage.rss for usage in usages])]
    first, last = usages[0].at, usages[-1].at
    xs = [
        100 * ((usage.at - first) / (last - first) if last > first else index / (len(usages) - 1))
        for index, usage in enumerate(usages)
    ]
    stacks = [_edges(usage) for usage in usages]
    top = _HEADROOM * max(1, memory.peak.rss, *(edges[-1] for edges in stacks))
    highest = max(range(len(usages)), key=lambda index: usages[index].rss)
    peak = f"peak {round_size(usages[highest].rss)}"
    drawing = [
        *_y_axis(top),
        *_x_axis(first, last, in_seconds),
        '<svg viewBox="0 0 100 100" preserveAspectRatio="none">',
        *_layers(xs, stacks, top),
        "</svg>",
        *_peak(xs[highest], 100 - 100 * usages[highest].rss / top, peak),
    ]
    label = f"Resident memory by part over time; {peak}"
    return f'<figure class="stacked"><svg role="img" aria-label="{label}">{"".join(drawing)}</svg></figure>'


def _with_peak(memory: Memory) -> list[Usage]:
    """A long run's timeline is thinned, and may have lost the peak."""
    missed = memory.peak.rss > max(usage.rss for usage in memory.timeline)
    return sorted([*memory.timeline, *([memory.peak] if missed else [])], key=lambda usage: usage.at)


def _edges(usage: Usage) -> list[int]:
    """Zero, then the upper edge of each layer."""
    amounts, edges = parts(usage), [0]
    for name in LAYERS:
        edges.append(edges[-1] + max(amounts[name], 0))
    return edges


def _layers(xs: list[float], stacks: list[list[int]], top: float) -> Iterator[str]:
    def edge(index: int) -> list[str]:
        return [f"{x:.2f},{100 - 100 * edges[index] / top:.1f}" for x, edges in zip(xs, stacks, strict=True)]

    for index, name in enumerate(LAYERS):
        if any(edges[index + 1] > edges[index] for edges in stacks):
            points = " ".join([*edge(index + 1), *reversed(edge(index))])
            yield f'<polygon class="{name}" points="{points}"><title>{name}</title></polygon>'


def _y_axis(top: float) -> Iterator[str]:
    for tick in round_ticks(0, top, whole=True, steps=6):
        if tick <= top:
            y = f"{100 - 100 * tick / top:.1f}%"
            yield f'<line class="grid" x1="0" x2="100%" y1="{y}" y2="{y}"/>'
            yield f'<text x="-8" y="{y}" dy="4" text-anchor="end">{short_size(tick) if tick else 0}</text>'


def _x_axis(first: float, last: float, in_seconds: bool) -> Iterator[str]:
    for tick in round_ticks(first, last, whole=not in_seconds, steps=7) if last > first else ():
        if first <= tick <= last:
            x = f"{100 * (tick - first) / (last - first):.1f}%"
            yield f'<text x="{x}" y="100%" dy="17" text-anchor="middle">{number(tick)}</text>'
    unit = "seconds" if in_seconds else "iterations"
    yield f'<text x="50%" y="100%" dy="33" text-anchor="middle">{unit}</text>'


def _peak(x: float, y: float, label: str) -> Iterator[str]:
    anchor = "start" if x < 20 else "end" if x > 80 else "middle"
    yield f'<circle cx="{x:.2f}%" cy="{y:.1f}%" r="3.5"/>'
    yield f'<text class="peak" x="{x:.2f}%" y="{y:.1f}%" dy="-9" text-anchor="{anchor}">{label}</text>'
