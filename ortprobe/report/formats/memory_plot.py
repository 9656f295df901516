"""Memory in stacked layers as inline SVG, and the plot of its parts over time.

Positions are percentages, so that the plot fills any width while its labels keep their size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ortprobe.report.formats.markup import tag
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
    "managed-heap",
    "shared-memory",
    "ort-heap",
    "arena-used",
    "arena-free",
    "allocator-free",
)
# Room above the peak for its label.
_HEADROOM = 1.08


@dataclass(frozen=True)
class Layer:
    """`colour` is a class of the style sheet. `title` shows under the pointer."""

    colour: str
    title: str
    values: Sequence[int]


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
    amounts = list(map(parts, usages))
    layers = [Layer(name, name, [max(each[name], 0) for each in amounts]) for name in LAYERS]
    peak = max(zip(xs, (usage.rss for usage in usages), strict=True), key=lambda point: point[1])
    axis = (first, last, "seconds" if in_seconds else "iterations")
    return stacked("Resident memory by part over time", xs, layers, axis, peak)


def stacked(
    subject: str,
    xs: Sequence[float],
    layers: Sequence[Layer],
    axis: tuple[float, float, str],
    peak: tuple[float, int],
) -> str:
    """Draws `layers` from the bottom up. `axis` is its first and last value and its unit, in fixed words."""
    top = _HEADROOM * max(1, peak[1], *map(sum, zip(*(layer.values for layer in layers), strict=True)))
    label = f"peak {round_size(peak[1])}"
    drawing = [
        *_y_axis(top),
        *_x_axis(*axis),
        '<svg viewBox="0 0 100 100" preserveAspectRatio="none">',
        *_layers(xs, layers, top),
        "</svg>",
        *_peak(peak[0], 100 - 100 * peak[1] / top, label),
    ]
    svg = f'<svg role="img" aria-label="{subject}; {label}">{"".join(drawing)}</svg>'
    return f'<figure class="stacked">{svg}</figure>'


def _with_peak(memory: Memory) -> list[Usage]:
    """A long run's timeline is thinned, and may have lost the peak."""
    missed = memory.peak.rss > max(usage.rss for usage in memory.timeline)
    return sorted([*memory.timeline, *([memory.peak] if missed else [])], key=lambda usage: usage.at)


def _layers(xs: Sequence[float], layers: Sequence[Layer], top: float) -> Iterator[str]:
    below = [0] * len(xs)
    for layer in layers:
        above = [edge + value for edge, value in zip(below, layer.values, strict=True)]
        if filled := [index for index, value in enumerate(layer.values) if value]:
            span = range(max(filled[0] - 1, 0), min(filled[-1] + 2, len(xs)))
            outline = [*((xs[i], above[i]) for i in span), *((xs[i], below[i]) for i in reversed(span))]
            points = " ".join(f"{x:.2f},{100 - 100 * edge / top:.1f}" for x, edge in outline)
            yield f'<polygon class="{layer.colour}" points="{points}">{tag("title", layer.title)}</polygon>'
        below = above


def _y_axis(top: float) -> Iterator[str]:
    for tick in round_ticks(0, top, whole=True, steps=6):
        if tick <= top:
            y = f"{100 - 100 * tick / top:.1f}%"
            yield f'<line class="grid" x1="0" x2="100%" y1="{y}" y2="{y}"/>'
            yield f'<text x="-8" y="{y}" dy="4" text-anchor="end">{short_size(tick) if tick else 0}</text>'


def _x_axis(first: float, last: float, unit: str) -> Iterator[str]:
    for tick in round_ticks(first, last, whole=unit != "seconds", steps=7) if last > first else ():
        if first <= tick <= last:
            x = f"{100 * (tick - first) / (last - first):.1f}%"
            yield f'<text x="{x}" y="100%" dy="17" text-anchor="middle">{number(tick)}</text>'
    yield f'<text x="50%" y="100%" dy="33" text-anchor="middle">{unit}</text>'


def _peak(x: float, y: float, label: str) -> Iterator[str]:
    anchor = "start" if x < 20 else "end" if x > 80 else "middle"
    yield f'<circle cx="{x:.2f}%" cy="{y:.1f}%" r="3.5"/>'
    yield f'<text class="peak" x="{x:.2f}%" y="{y:.1f}%" dy="-9" text-anchor="{anchor}">{label}</text>'
