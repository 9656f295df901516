"""The CPU time of a program's loop under each tool, over the same loop run bare."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from . import markdown, paired
from .bench import Bench, progress
from .tools import Tool

WORKLOADS = {
    "tensor": "create and release a small tensor",
    "threads": "the same on 8 threads",
    "session": "create and release a MiniLM session",
    "inference": "MiniLM inference, 32 tokens",
    "python": "the same from Python",
}
_BARE, _CONTROL = "bare", "bare again (the noise)"


def section(bench: Bench, tools: Sequence[Tool], workloads: Sequence[str]) -> str:
    prefixes = {_BARE: (), _CONTROL: (), **{tool.label: tool.prefix for tool in tools}}
    rows = {label: [label] for label in prefixes}
    for workload in workloads:
        progress(WORKLOADS[workload])
        loop = bench.loop(workload)
        samples = paired.measure(bench, {label: [*prefix, *loop] for label, prefix in prefixes.items()})
        bare = samples.pop(_BARE)
        rows[_BARE].append(markdown.duration(statistics.median(bare)))
        for label, values in samples.items():
            rows[label].append(markdown.ratios(paired.over(values, bare)))
    return (
        "## Overhead\n\n"
        f"CPU time of the loop over bare: the median and quartiles of {bench.launches * bench.turns} pairs. "
        "Start-up, the report and helper processes are not counted.\n\n"
        + markdown.table(["", *(WORKLOADS[workload] for workload in workloads)], rows.values())
    )
