"""A profile in words, for the terminal and the page, and how two builds differ node by node."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from rich.text import Text

from ortprobe.commands.profile.fitting import UnpredictableError
from ortprobe.commands.profile.profiler import Profile
from ortprobe.commands.profile.replay import is_rough
from ortprobe.commands.profile.runs import Live, Timeline
from ortprobe.report.changes import NO_PATTERNS
from ortprobe.report.frames import Node
from ortprobe.report.outcome import round_size
from ortprobe.text import number, plural, printable

_MOST_LISTED = 8
# A tensor or a change that is less than this share of the peak is not worth a line.
_LEAST_SHARE = 0.01
# As in `tune`, a smaller saving is not worth a change to a program.
_LEAST_SAVING = 0.1
_DOUBTS = {
    "data": "sizes depend on the data{at}",
    "history": "sizes depend on earlier runs, or on the data{at}",
    "course": "which nodes run depends on the shape{at}",
    "missed": "sizes do not follow the dimensions as they do in smaller runs{at}",
    "room": "there is too little memory for the small runs that a prediction needs",
    "unseen": "much of the memory comes from an allocator that ortprobe does not see",
    "unread": "no node's outputs could be read",
}


@dataclass(frozen=True)
class NodeChange:
    """What a node itself takes on two builds. None where a build has no such node."""

    node: Node
    before: int | None
    after: int | None

    @property
    def difference(self) -> int:
        return (self.after or 0) - (self.before or 0)


def node_changes(before: Profile, after: Profile) -> list[NodeChange]:
    """The nodes whose own outputs and scratch differ, largest difference first."""
    if not (before.run and after.run and before.dims == after.dims):
        return []
    old, new = _own_bytes(before), _own_bytes(after)
    found = []
    # Each build names and numbers fused nodes in its own way, so equal ones pair off before names count.
    keys: list[Callable[[Node, int], object]] = [
        lambda node, size: (node, size),
        lambda node, size: (node.op_type, size),
        lambda node, size: node,
        lambda node, size: node.op_type,
    ]
    for key in keys:
        waiting: defaultdict[object, deque[tuple[Node, int]]] = defaultdict(deque)
        for each in old:
            waiting[key(*each)].append(each)
        unmatched = []
        for node, size in new:
            if same := waiting[key(node, size)]:
                found.append(NodeChange(node, same.popleft()[1], size))
            else:
                unmatched.append((node, size))
        old, new = list(chain(*waiting.values())), unmatched
    found += [NodeChange(node, size, None) for node, size in old]
    found += [NodeChange(node, None, size) for node, size in new]
    return sorted((each for each in found if each.difference), key=lambda each: -abs(each.difference))


def _own_bytes(profile: Profile) -> list[tuple[Node, int]]:
    """The most that each node took, on the host and the devices together."""
    own: dict[object, tuple[Node, int]] = {}
    for index, uses in enumerate(zip(*(each.nodes for each in profile.timelines()), strict=False)):
        if node := uses[0].node:
            key, size = node if node.name else index, sum(use.own for use in uses)
            own[key] = (node, max(size, own.get(key, (node, 0))[1]))
    return list(own.values())


def node_name(node: Node | None) -> str:
    if node is None:
        return "outside the nodes"
    return f"{node.name} ({node.op_type})" if node.name else f"an unnamed {node.op_type}"


def kind(live: Live) -> str:
    """Such as "float32 [32, 512]"."""
    if live.element_type is None:
        return "scratch"
    return live.element_type + ("" if live.shape is None else f" {list(live.shape)}")


def title(profile: Profile) -> str:
    parts = [f"{name}={size}" for name, size in profile.dims.items()]
    parts += [f"{profile.workload.concurrency} runs at once"] * (profile.workload.concurrency > 1)
    parts += [profile.setting.name] * bool(profile.setting.changes)
    return ", ".join([f"{profile.workload.model} on ONNX Runtime {profile.loaded.runtime.version}", *parts])


def headlines(profile: Profile, fit_in: int | None) -> Iterator[str]:
    loaded = profile.loaded
    if profile.fits and fit_in:
        names, size = ",".join(profile.fits), max(profile.fits.values())
        yield (
            f"{names}={size} fits in {round_size(fit_in)}"
            if size
            else f"no {names} fits in {round_size(fit_in)}"
        )
    if not profile.run:
        yield f"needs {round_size(loaded.rss)} once loaded; what a run adds is not predicted"
        return
    when = "from the second run on" if _patterns_cost(profile) else "to run"
    loading = f"{round_size(loaded.peak)} while loading, then " if _loading_is_the_peak(profile) else ""
    yield (
        f"needs {round_size(profile.need)}: {loading}{round_size(loaded.rss)} once loaded, and "
        f"{round_size(profile.added)} more {when} ({'predicted' if profile.predicted else 'measured'})"
    )


def _loading_is_the_peak(profile: Profile) -> bool:
    return profile.loaded.peak > profile.loaded.rss + profile.added


def _patterns_cost(profile: Profile) -> bool:
    is_on = NO_PATTERNS not in profile.setting.changes
    return is_on and profile.added - profile.first_added >= _LEAST_SAVING * profile.need


def peak(profile: Profile, timeline: Timeline) -> str:
    where = f"at {node_name(timeline.peak.node)}" if timeline.peak.node else node_name(None)
    sentence = f"the peak is {where}, with {round_size(timeline.peak.most)} of tensors alive"
    sentence += " in each run" * (profile.workload.concurrency > 1)
    if timeline.device:
        reserved = round_size(profile.reserved[timeline.device])
        return f"on {timeline.device}, arenas reserve {reserved}; {sentence}"
    return f"on the host {sentence}" if profile.reserved else sentence


def listed(timeline: Timeline) -> tuple[list[Live], list[Live]]:
    """The tensors at the peak that get a line each, and the rest."""
    alive = timeline.at_peak()
    count = sum(each.bytes >= _LEAST_SHARE * timeline.peak.most for each in alive[:_MOST_LISTED]) or 1
    return alive[:count], alive[count:]


def remarks(profile: Profile) -> Iterator[str]:
    loaded = profile.loaded
    if profile.growth:
        powers = (name + f"^{power}" * (power > 1) for name, power in profile.growth.items())
        yield f"the largest grows with {' x '.join(powers)}"
    if profile.run and profile.run.input_bytes >= _LEAST_SAVING * profile.added > 0:
        yield f"the inputs take another {round_size(profile.run.input_bytes)}"
    if not (profile.run and _loading_is_the_peak(profile)):
        yield f"loading peaks at {round_size(loaded.peak)}"
    if _patterns_cost(profile):
        without = round_size(max(loaded.peak, loaded.rss + profile.first_added))
        yield f"with memory patterns off it needs about {without}: --apply {NO_PATTERNS.name}"


def doubt(error: UnpredictableError) -> str:
    return _DOUBTS[error.cause].format(at=f", first at {node_name(error.node)}" if error.node else "")


def notes(profile: Profile) -> Iterator[str]:
    if profile.doubt and not profile.run:
        yield doubt(profile.doubt)
    elif profile.doubt and profile.doubt.cause in ("unseen", "unread"):
        yield f"{doubt(profile.doubt)}, so tensors are missing"
    elif profile.doubt:
        yield f"{doubt(profile.doubt)}, so the figures hold for these inputs alone"
    if profile.predicted and is_rough(profile.setting):
        yield "without an arena malloc's heap fragments, so RSS is a rough figure, and more likely too high"
    yield from profile.notes


def next_step(profile: Profile, fit_in: int | None) -> str:
    """Why a profile has no run, and what to do."""
    assert profile.doubt
    if fit_in:
        return (
            f"nothing is predicted: {doubt(profile.doubt)}\n  leave out --fit, and measure one size at a time"
        )
    more = "raise --max-memory" if profile.workload.max_memory else "make more memory available"
    return (
        f"the shape may not fit in memory, so it was not run, and {doubt(profile.doubt)}\n"
        f"  to measure it, choose smaller sizes with --dim, or {more}"
    )


def comparison(before: Profile, after: Profile) -> Iterator[str]:
    """A heading, and a line for each node that changed."""
    versions = [each.loaded.runtime.version for each in (before, after)]
    if versions[0] == versions[1]:
        versions = [each.loaded.runtime.path for each in (before, after)]
    heading = f"from {versions[0]} to {versions[1]}"
    if before.fits != after.fits:
        yield f"{heading}, another size fits; leave out --fit to compare the nodes at one size"
    elif before.run and after.run:
        least = _LEAST_SHARE * max(line.peak.most for each in (before, after) for line in each.timelines())
        changes = [each for each in node_changes(before, after) if abs(each.difference) >= least]
        count = plural(len(changes), "node") if changes else "no node"
        needs = f"{round_size(before.need)} -> {round_size(after.need)}"
        yield f"{heading}: {needs}, and {count} changed by {_LEAST_SHARE:.0%} of the peak or more"
        for each in changes[:_MOST_LISTED]:
            sizes = ("no such node" if n is None else round_size(n) for n in (each.before, each.after))
            difference = "+" * (each.difference > 0) + round_size(each.difference)
            yield f"{difference:>9}  {node_name(each.node)}: {' -> '.join(sizes)}"


def render(profiles: Sequence[Profile], fit_in: int | None) -> list[Text]:
    """The lines for the terminal."""
    lines: list[tuple[str, str]] = []
    for profile in profiles:
        lines += [("", ""), (title(profile), "dim"), *((line, "bold") for line in headlines(profile, fit_in))]
        for timeline in profile.timelines():
            lines += [(f"  {peak(profile, timeline)}", ""), *((f"    {row}", "") for row in _rows(timeline))]
        lines += [(f"  {remark}", "") for remark in remarks(profile)]
        lines += [(f"note: {note}", "dim") for note in notes(profile)]
    for before, after in pairwise(profiles):
        for index, line in enumerate(comparison(before, after)):
            lines += [(f"  {line}", "")] if index else [("", ""), (line, "bold")]
    return [Text(printable(text), style) for text, style in lines[1:]]


def _rows(timeline: Timeline) -> Iterator[str]:
    shown, rest = listed(timeline)
    width = max((len(kind(each)) for each in shown), default=0)
    for each in shown:
        origin = "from " * bool(each.node) + node_name(each.node)
        yield f"{round_size(each.bytes):>8}  {kind(each):{width}}  {origin}"
    if rest:
        yield f"{round_size(sum(each.bytes for each in rest)):>8}  in {number(len(rest))} more"
