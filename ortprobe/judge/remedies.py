"""The remedies that are true for a cause in one process: not on already, and able to work there.

A cause has its remedies best first. They add to each other, so its `settings` are those of them all.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

from ortprobe.judge.account import footprint, is_one_node, is_ordinary, notable
from ortprobe.report.frames import is_python, is_standard
from ortprobe.report.holdings import Holder, Model, Reason

# glibc takes a block of this size from the kernel, and gives it back when freed. It may keep smaller ones.
ALWAYS_MAPPED = 32 << 20
# With no memory pattern an arena is about this many times what its runs need, since it rounds and fragments.
ARENA_SLACK = 1.15
# `small-caches` leaves this many entries in the caches of these providers' libraries.
SMALL_CACHE, _HAVE_SMALL_CACHES = 64, ("openvino", "dnnl")

# The changes that need no change of code, by the names that --apply takes.
Setting = Literal[
    "shrinkage",
    "gpu-shrinkage",
    "no-arena",
    "no-patterns",
    "no-prepacking",
    "no-folding",
    "one-thread",
    "no-model-bytes",
    "small-caches",
    "trim",
    "mmap-threshold",
]
CodeChange = Literal[
    "smaller-input",  # half the batch, or half the rows
    "change-node",  # the model itself must make less in that node
    "take-turns",
    "gpu-same-as-requested",
    "fewer-shapes",  # pad inputs to a few sizes, since a provider's cache has no switch
    "release-output",
    "release-session",  # or reuse one
    "reuse-session",  # make it once, and not for each request
    "load-from-file",  # or drop the model's bytes
    "keep-less",  # the program's own objects or shared mappings, at the cause's line
]


@dataclass(frozen=True)
class Remedy:
    """`changes` are made together, and give back about `bytes`.

    What `lowers` the `idle` memory gives it back between runs, and leaves the peak as it is. What lowers the
    `peak` also lowers idle memory, where the cause is still there at the end. What lowers `private` memory
    turns it into pages of a file: those still count in RSS, but processes share them and Linux can drop them.
    """

    changes: tuple[Setting | CodeChange, ...]
    lowers: Literal["idle", "peak", "private", "device-idle", "device-peak"]
    bytes: int

    @property
    def settings(self) -> list[str]:
        """The names for --apply. There are none if it takes a change of code."""
        return list(self.changes) if set(self.changes) <= set(get_args(Setting)) else []


def remedies(reason: Reason, *, can_lower_threshold: bool = True, on_device: bool = False) -> list[Remedy]:
    """Best first. `can_lower_threshold`: malloc is glibc's, and its threshold for mapping is not set yet."""
    threshold: tuple[Setting, ...] = ("mmap-threshold",) if can_lower_threshold else ()
    if reason.is_more:
        return []
    found = _on_device(reason) if on_device else _remedies(reason, threshold)
    # One that gives back less than any cause has is not worth a change.
    return [each for each in found if 2 * each.bytes >= notable(0)]


def _remedies(reason: Reason, threshold: tuple[Setting, ...]) -> Iterator[Remedy]:
    size, model, holder = reason.bytes, reason.example.model, reason.example.holder
    is_left = reason.when != "peak" and not reason.is_gone
    match reason.cause:
        case "larger-input" | "large-tensor" | "concurrent-runs" if model:
            yield from _of_runs(reason, model, threshold)
        case "freed-not-returned" if model:
            yield from _of_idle_arena(size, model, threshold) if is_left else []
        case "freed-not-returned":
            yield from [Remedy(("trim",), "idle", size)] if is_left else []
            # Free blocks that are too small for the next ones stay resident beside them.
            if threshold and reason.when != "load" and 2 * reason.at_peak >= size:
                yield Remedy(threshold, "peak", reason.at_peak)
        case "new-shapes" if model and holder:
            yield _of_shapes(size, model, holder)
        case "outputs-kept":
            yield Remedy(("release-output",), "peak", size)
        case "sessions-kept" if model:
            yield Remedy(("release-session",), "peak", size - size // max(model.alive, 2))
        case "session-per-request" if model:
            yield Remedy(("reuse-session",), "peak", max(size - footprint(model), size // 2))
        case "threads":
            yield Remedy(("one-thread",), "peak", size)
        case "folded-constants" if model and any(map(is_python, model.stack)):
            # Each run then makes them again, one after another.
            yield Remedy(("no-folding",), "peak", size - 2 * model.load.largest_folded)
        case "folded-constants":
            # The C API cannot choose that order. A run makes them all at once, and an arena would keep them.
            yield Remedy(("no-folding", "no-arena", "no-patterns", *threshold), "idle", size)
        case "prepacking":
            yield Remedy(("no-prepacking",), "private", size)
        case "model-bytes" if model and holder:
            yield Remedy(("load-from-file",), "peak", size)
            yield from [Remedy(("no-model-bytes",), "idle", size)] if _is_only_passed(holder, model) else []
        case "application" | "shared-memory" if holder and holder.stack and reason.when == "growth":
            yield from [] if holder.by_binding else [Remedy(("keep-less",), "peak", size)]


def _on_device(reason: Reason) -> Iterator[Remedy]:
    """The host's remedies for the peak hold there too. An arena's free space has remedies of its own."""
    size, model = reason.bytes, reason.example.model
    of_peak = [replace(each, lowers="device-peak") for each in _remedies(reason, ()) if each.lowers == "peak"]
    if not model or reason.cause not in ("larger-input", "large-tensor", "concurrent-runs"):
        yield from of_peak
        return
    free, runs = model.arena_free, model.runs
    if reason.when != "peak" and reason.cause != "large-tensor" and free and not runs.has_shrunk:
        if 2 * model.shrinkable >= free:
            yield Remedy(("gpu-shrinkage",), "device-idle", size * model.shrinkable // free)
        else:  # shrinkage frees the first region only in an arena that grows as requested
            yield Remedy(("gpu-same-as-requested", "gpu-shrinkage"), "device-idle", size)
    yield from of_peak
    # By default each region is twice the last. Where inputs keep growing, exact regions would only pile up.
    slack = size - int(ARENA_SLACK * runs.together)
    if runs.count and is_ordinary(model) and 4 * slack >= size:
        yield Remedy(("gpu-same-as-requested",), "device-peak", slack)


def _is_only_passed(holder: Holder, model: Model) -> bool:
    """Whether Python read the bytes in the line that passes them on, so that only the session has them."""
    read_at = next((frame for frame in holder.stack if not is_standard(frame)), None)
    return bool(read_at and is_python(read_at) and read_at in model.stack)


def _of_shapes(size: int, model: Model, holder: Holder) -> Remedy:
    shapes = model.runs.distinct_shapes
    if model.runs.has_patterns and not holder.in_kernel and not holder.library:
        return Remedy(("no-patterns",), "peak", size)
    if shapes > 2 * SMALL_CACHE and any(name in (holder.library or "") for name in _HAVE_SMALL_CACHES):
        return Remedy(("small-caches",), "peak", size - size * SMALL_CACHE // shapes)
    return Remedy(("fewer-shapes",), "peak", size)


def _of_runs(reason: Reason, model: Model, threshold: tuple[Setting, ...]) -> Iterator[Remedy]:
    size, runs = reason.bytes, model.runs
    if reason.cause == "concurrent-runs":
        for_peak = [Remedy(("take-turns",), "peak", size - size * runs.need // runs.together)]
    else:
        for_peak = [Remedy(("smaller-input",), "peak", size // 2)]
    excess = size - int(ARENA_SLACK * runs.together * max(model.alive, 1))
    if reason.cause == "large-tensor":
        # Once a small tensor has split its region, it takes a second one, with or without a memory pattern.
        if model.arena_free and 4 * excess >= size:
            for_peak.append(Remedy(_without_arena(model, threshold), "peak", excess))
        # Every run takes it again, so giving it back in between would gain nothing.
        yield from (*for_peak, Remedy(("change-node",), "peak", min(size, runs.node_bytes)))
        return
    # A shape's second run takes one block for all its tensors, on top of what the first has left free.
    # If that is nearly all one tensor, the second run takes as much again with no pattern too.
    by_patterns = min(runs.pattern, excess)
    if runs.has_patterns and not is_one_node(model) and 4 * by_patterns >= size:
        for_peak.append(Remedy(("no-patterns",), "peak", by_patterns))
    for_idle = [] if reason.when == "peak" else list(_of_idle_arena(size, model, threshold))
    yield from (*for_peak, *for_idle) if is_ordinary(model) else (*for_idle, *for_peak)


def _of_idle_arena(size: int, model: Model, threshold: tuple[Setting, ...]) -> Iterator[Remedy]:
    """What gives an arena's free space back. Shrinkage leaves its first region, and any that is in use."""
    if 2 * model.shrinkable >= model.arena_free > 0 and not model.runs.has_shrunk:
        stays_in_malloc = 2 * model.small_regions > model.shrinkable
        changes: tuple[Setting, ...] = ("shrinkage", *(threshold if stays_in_malloc else ()))
        yield Remedy(changes, "idle", size * model.shrinkable // model.arena_free)
    elif model.arena_free:
        yield Remedy(_without_arena(model, threshold), "idle", size)


def _without_arena(model: Model, threshold: tuple[Setting, ...]) -> tuple[Setting, ...]:
    return ("no-arena", *(() if model.runs.node_bytes >= ALWAYS_MAPPED else threshold))
