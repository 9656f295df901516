"""Profiles as JSON, as a Chrome trace and as a page."""

from __future__ import annotations

import bisect
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from ortprobe.commands.profile import words
from ortprobe.commands.profile.profiler import Profile
from ortprobe.commands.profile.runs import Live, Step, Timeline
from ortprobe.report.formats.markup import page, tag
from ortprobe.report.formats.memory_plot import Layer, stacked
from ortprobe.report.formats.plot import thinned
from ortprobe.report.frames import Node
from ortprobe.report.outcome import round_size

# A prediction has no times, so in a trace each node takes this many microseconds.
_TICK = 1000
# Each layer of the plot adds to the page. The others are drawn as one.
_MOST_LAYERS = 300
# The style sheet's colours, for the tensors in the table.
_COLOURS = ("arena-used", "weights", "arena-free", "ort-heap", "application", "allocator-free")


def to_json(profiles: Sequence[Profile], fit_in: int | None) -> str:
    """The first build is at the top. With several, `builds` has them all."""
    builds = list(map(_build, profiles))
    for build, pair in zip(builds[1:], pairwise(profiles), strict=True):
        build["changes"] = list(map(asdict, words.node_changes(*pair)))
    document = {"model": str(profiles[0].workload.model), **builds[0]}
    return json.dumps(document | ({"builds": builds} if len(builds) > 1 else {}), indent=2) + "\n"


def _build(profile: Profile) -> dict[str, Any]:
    timelines = profile.timelines()
    run = {
        "dims": profile.dims,
        "predicted": profile.predicted,
        "added_rss": profile.added if profile.run else None,
        "first_run_added_rss": profile.first_added if profile.run else None,
        "input_bytes": profile.run and profile.run.input_bytes,
        "grows_with": profile.growth,
        "predicted_from_bytes": profile.largest_sample if profile.predicted else None,
        "unpredictable": profile.doubt and {"cause": profile.doubt.cause, "node": _node(profile.doubt.node)},
        **(
            _place(timelines[0])
            if timelines
            else {"tensor_bytes": None, "node": None, "tensors": [], "nodes": []}
        ),
        "devices": [
            {"name": each.device, "arena_bytes": profile.reserved[each.device], **_place(each)}
            for each in timelines
            if each.device
        ],
    }
    return {
        "runtime": {"path": profile.loaded.runtime.path, "version": profile.loaded.runtime.version},
        "settings": [change.name for change in profile.setting.changes],
        "concurrency": profile.workload.concurrency,
        "load": {"peak_rss": profile.loaded.peak, "rss": profile.loaded.rss},
        "run": run,
        **({"fits": profile.fits} if profile.fits else {}),
        "notes": list(words.notes(profile)),
    }


def _node(node: Node | None) -> dict[str, str] | None:
    return {"name": node.name, "op_type": node.op_type} if node else None


def _tensor(live: Live) -> dict[str, Any]:
    return {
        "node": _node(live.node),
        "element_type": live.element_type,
        "shape": live.shape,
        "bytes": live.bytes,
    }


def _place(timeline: Timeline) -> dict[str, Any]:
    return {
        "tensor_bytes": timeline.peak.most,
        "node": _node(timeline.peak.node),
        "tensors": list(map(_tensor, timeline.at_peak())),
        "nodes": [
            {"node": _node(use.node), "peak_bytes": use.most, "bytes_in_use": use.after, "own_bytes": use.own}
            for use in timeline.nodes
        ],
    }


def _spans(timeline: Timeline) -> Iterator[tuple[Live, range]]:
    """Each tensor, with the indices of the nodes at whose highest moment it is alive."""
    moments = [use.moment for use in timeline.nodes]
    for live in timeline.lives:
        end = len(moments) if live.end is None else bisect.bisect_left(moments, live.end)
        if span := range(bisect.bisect_left(moments, live.start), end):
            yield live, span


def to_trace(profiles: Sequence[Profile], fit_in: int | None) -> str:
    """A process for each build, with its nodes as slices, counters of bytes, and the tensors' lives."""
    events: list[dict[str, Any]] = []
    for pid, profile in enumerate(profiles, 1):
        found = [{"ph": "M", "name": "process_name", "ts": 0, "args": {"name": words.title(profile)}}]
        if profile.run:
            _add_slices(profile.run.root, 0, found)
        for timeline in profile.timelines():
            place = timeline.device or "host"
            for index, most in enumerate([*(use.most for use in timeline.nodes), 0]):
                found.append(
                    {"ph": "C", "name": f"in use on {place}", "ts": index * _TICK, "args": {"bytes": most}}
                )
            for live, span in _spans(timeline):
                name = f"{words.kind(live)} from {words.node_name(live.node)}"
                common = {"name": name, "cat": f"tensors on {place}", "id": f"{pid}.{len(found)}"}
                found.append({"ph": "b", "ts": span.start * _TICK, **common, "args": _tensor(live)})
                found.append({"ph": "e", "ts": span.stop * _TICK, **common})
        events += [{**event, "pid": pid, "tid": pid} for event in found]
    return json.dumps({"traceEvents": sorted(events, key=lambda event: event["ts"])}) + "\n"


def _add_slices(step: Step, start: int, events: list[dict[str, Any]]) -> int:
    """Returns when the step ends. A node with a subgraph ends a tick after the last node in it."""
    event = {
        "ph": "X",
        "name": words.node_name(step.node) if step.node else "run",
        "cat": "nodes",
        "ts": start,
    }
    events.append(event)
    end = start
    for inner in step.events:
        if isinstance(inner, Step):
            end = _add_slices(inner, end, events)
    end += _TICK * bool(step.node)
    event["dur"] = end - start
    return end


def to_html(profiles: Sequence[Profile], fit_in: int | None) -> str:
    body = [
        f"<header>{tag('h1', f'ortprobe: the memory of {profiles[0].workload.model.name}')}</header><main>"
    ]
    for pair in pairwise(profiles):
        lines = [tag("p" if index else "h2", line) for index, line in enumerate(words.comparison(*pair))]
        body += ['<section class="card memory">', *lines, "</section>"] if lines else []
    for profile in profiles:
        body += ['<section class="card memory">', tag("p", words.title(profile), "faint")]
        body += [tag("h2", line) for line in words.headlines(profile, fit_in)]
        for timeline in profile.timelines():
            body += [tag("p", words.peak(profile, timeline), "fact"), '<div class="chart tensors">']
            body += [_plot(timeline), *_table(timeline), "</div>"]
        body += [tag("p", remark) for remark in words.remarks(profile)]
        body += [*(tag("p", f"note: {note}", "faint") for note in words.notes(profile)), "</section>"]
    return page(f"profile of {profiles[0].workload.model.name}", [*body, "</main>"])


def _colours(timeline: Timeline) -> dict[Live, str]:
    return dict(zip(words.listed(timeline)[0], _COLOURS, strict=False))


def _plot(timeline: Timeline) -> str:
    """A layer for each large tensor, with those that live longest at the bottom."""
    nodes, colours = timeline.nodes, _colours(timeline)
    columns = thinned([use.most for use in nodes])
    spans = [(live, span) for live, span in _spans(timeline) if _drawn(span, columns)]
    spans.sort(key=lambda each: (each[0] not in colours, -each[0].bytes * len(each[1])))
    rest, layers = [nodes[column].most for column in columns], []
    for live, span in sorted(spans[:_MOST_LAYERS], key=lambda each: -len(each[1])):
        values = [live.bytes * (column in span) for column in columns]
        rest = [total - value for total, value in zip(rest, values, strict=True)]
        label = f"{round_size(live.bytes)}, {words.kind(live)}, from {words.node_name(live.node)}"
        layers.append(Layer(colours.get(live, "files"), label, _twice(values)))
    edges = [100 * column / len(nodes) for column in columns]
    xs = [x for pair in pairwise([*edges, 100]) for x in pair]
    middle = 100 * (nodes.index(timeline.peak) + 0.5) / len(nodes)
    layers.insert(0, Layer("other", "smaller tensors", _twice(rest)))
    axis = (0, len(nodes), "nodes, in the order that they run")
    return stacked("Live tensors over the run", xs, layers, axis, (middle, timeline.peak.most))


def _drawn(span: range, columns: list[int]) -> bool:
    return bisect.bisect_left(columns, span.start) < bisect.bisect_left(columns, span.stop)


def _twice(values: list[int]) -> list[int]:
    """For a column's two edges."""
    return [value for value in values for _ in "lr"]


def _table(timeline: Timeline) -> Iterator[str]:
    (shown, rest), colours = words.listed(timeline), _colours(timeline)
    yield '<div class="scroll"><table class="figures parts alive"><thead><tr>'
    yield "<th>alive at the peak</th><th>size</th></tr></thead><tbody>"
    for live in shown:
        swatch = f'<span class="swatch {colours.get(live, "files")}"></span>'
        label = swatch + tag("span", words.kind(live)) + tag("small", words.node_name(live.node), "faint")
        yield f"<tr><th>{label}</th>{tag('td', round_size(live.bytes))}</tr>"
    if rest:
        label = f'<span class="swatch files"></span>{len(rest):,} more'
        yield f"<tr><th>{label}</th>{tag('td', round_size(sum(each.bytes for each in rest)))}</tr>"
    total = tag("td", round_size(timeline.peak.most))
    yield f"</tbody><tfoot><tr><th>in use</th>{total}</tr></tfoot></table></div>"


WRITERS = {"json": to_json, "html": to_html, "trace": to_trace}
