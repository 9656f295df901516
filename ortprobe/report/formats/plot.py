"""One series of a result's timeline as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from ortprobe.report.data import Point
from ortprobe.text import number, size

_WIDTH, _HEIGHT = 330, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 322, 20, 138
# About two per horizontal unit: more cannot be seen.
_MOST_POINTS = 500
_MOST_DOTS = 40
_LETTER_WIDTH = 5.4
_ENDINGS = ("teardown", "exit")
_TITLES = {"handles": "Outstanding handles", "bytes": "Live bytes", "rss": "RSS, for contrast"}


@dataclass(frozen=True)
class _Sample:
    x: float
    value: int
    point: Point


def plots(timeline: list[Point], *, in_seconds: bool, with_rss: bool = True) -> str:
    """Figures for handles, live bytes and RSS. Holds nothing but numbers and fixed words."""
    if not timeline:
        return ""
    positions = _positions(timeline)
    figures = []
    for series, title in _TITLES.items():
        pairs = zip(positions, timeline, strict=True)
        samples = [_Sample(x, value, p) for x, p in pairs if (value := getattr(p, series)) is not None]
        if samples and (with_rss or series != "rss"):
            parts = [*_bands(timeline, positions), *_x_axis(timeline, positions, in_seconds)]
            ticks, origin = _scale(samples, series)
            parts += _curve(samples, series, ticks, origin)
            last = samples[-1]
            final = number(last.value) if series == "handles" else short_size(last.value)
            when = {"exit": "at exit", "teardown": "after teardown"}.get(last.point.phase, "at the end")
            remark = f"{'zoomed; ' if origin else ''}{final} {when}"
            figures.append(
                f'<figure class="{series}"><figcaption>{title}'
                f' <span class="faint">{remark}</span></figcaption>'
                f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">'
                f"{''.join(parts)}</svg></figure>"
            )
    return f'<div class="plots">{"".join(figures)}</div>'


def _positions(timeline: list[Point]) -> list[float]:
    """Set-up, teardown and exit take no iterations, so each is given room of its own."""
    span = max(point.at for point in timeline) - min(point.at for point in timeline) or 1
    offsets = [0.0]
    for before, point in pairwise(timeline):
        step = max(point.at - before.at, 0)
        is_ending = point.phase != before.phase and point.phase in _ENDINGS
        offsets.append(
            offsets[-1] + (max(step, span * (0.13 if point.phase == "exit" else 0.26)) if is_ending else step)
        )
    return [_LEFT + (_RIGHT - _LEFT) * offset / (offsets[-1] or 1) for offset in offsets]


def _bands(timeline: list[Point], positions: list[float]) -> Iterator[str]:
    """A point closes the stretch before it, so a phase's band runs from the last point of the one before."""
    start = positions[0]
    for phase, members in groupby(zip(timeline, positions, strict=True), key=lambda pair: pair[0].phase):
        end = list(members)[-1][1]
        if phase != "run" and end > start:
            yield (
                f'<rect class="band {phase}" x="{start:.1f}" y="{_TOP}" width="{end - start:.1f}" '
                f'height="{_BOTTOM - _TOP}"><title>{phase}</title></rect>'
            )
            centre = max((start + end) / 2, _LEFT + _LETTER_WIDTH * len(phase) / 2)
            yield _text(centre, _TOP - 6, phase, "middle")
        start = end


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _x_axis(timeline: list[Point], positions: list[float], in_seconds: bool) -> Iterator[str]:
    working = [(p.at, x) for p, x in zip(timeline, positions, strict=True) if p.phase not in _ENDINGS]
    if working:
        (first, left), (last, right) = working[0], working[-1]
        for tick in round_ticks(first, max(last, first + 1e-3), whole=not in_seconds):
            if first <= tick <= last:
                x = left + (right - left) * (tick - first) / (last - first or 1)
                yield _text(x, _BOTTOM + 13, number(tick), "middle")
    yield _text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "seconds" if in_seconds else "iterations", "middle")


def round_ticks(low: float, high: float, *, whole: bool, steps: int = 4) -> list[float]:
    """Round values that cover `low` to `high` in about `steps` steps, or fewer."""
    rough = max((high - low) / steps, 1 if whole else 1e-3, abs(high) * 1e-9)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def short_size(value: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(value) >= scale:
            return f"{value / scale:.4g} {unit}"
    return f"{value:.0f} B"


def _scale(samples: list[_Sample], series: str) -> tuple[list[float], int]:
    """The ticks, and the value that they count from.

    A leak of kilobytes is invisible on top of a session of megabytes. Where it would be, the axis shows
    only the range of the measured iterations, and the rest of the curve runs off the plot.
    """
    values = [sample.value for sample in samples]
    low, high = min(0, *values), max(values)
    run = [sample.value for sample in samples if sample.point.phase == "run"]
    if series == "bytes" and run and 0 < run[-1] - run[0] <= max(run) - min(run) < (high - low) / 5:
        floor = min(run) - (max(run) - min(run))
        origin = min(s.value for s in samples if s.point.phase not in _ENDINGS and s.value >= floor)
        return round_ticks(0, max(run) - origin, whole=True), origin
    return round_ticks(low, high, whole=True), 0


def thinned(values: list[int]) -> list[int]:
    """The indices to draw: each stretch's lowest and highest point, so that no spike is lost."""
    stride = math.ceil(2 * len(values) / _MOST_POINTS)
    keep = {0, len(values) - 1}
    for start in range(0, len(values), stride):
        stretch = range(start, min(start + stride, len(values)))
        keep |= {pick(stretch, key=values.__getitem__) for pick in (min, max)}
    return sorted(keep)


def _curve(samples: list[_Sample], series: str, ticks: list[float], origin: int) -> Iterator[str]:
    def y(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0])

    for tick in ticks:
        label = number(tick) if series == "handles" else short_size(tick)
        label = (f"+{label}" if tick else short_size(origin)) if origin else label
        yield f'<line class="grid" x1="{_LEFT}" x2="{_RIGHT}" y1="{y(tick):.1f}" y2="{y(tick):.1f}"/>'
        yield _text(_LEFT - 5, y(tick) + 3, label, "end")
    samples = [samples[index] for index in thinned([sample.value for sample in samples])]
    points = " ".join(f"{s.x:.1f},{min(max(y(s.value - origin), -1e4), 1e4):.1f}" for s in samples)
    # A nested viewport clips the curve, and needs no id that would have to be unique in the page.
    box = f"0 {_TOP - 3} {_WIDTH} {_BOTTOM - _TOP + 6}"
    yield f'<svg y="{_TOP - 3}" width="{_WIDTH}" height="{_BOTTOM - _TOP + 6}" viewBox="{box}">'
    yield f'<polyline points="{points}"/>'
    for sample in samples if len(samples) <= _MOST_DOTS else ():
        value = number(sample.value) if series == "handles" else size(sample.value)
        yield (
            f'<circle cx="{sample.x:.1f}" cy="{y(sample.value - origin):.1f}" r="2.3">'
            f"<title>{sample.point.phase}, at {number(sample.point.at)}: {value}</title></circle>"
        )
    yield "</svg>"
