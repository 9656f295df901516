"""What `watch` adds to inference in Java and C#, where it also finds the caller's frames for each call."""

from __future__ import annotations

import statistics

from . import markdown, paired
from .bench import HERE, Bench, _support, progress
from .tools import ortprobe_watch


def section(bench: Bench) -> str:
    builder, rows = _support("managed"), []
    programs = {"Java": builder.java(HERE / "Inference.java"), "C#": builder.csharp(HERE / "Inference.cs")}
    for language, program in programs.items():
        progress(f"MiniLM inference in {language}")
        loop = [*map(str, program), bench.minilm()]
        samples = paired.measure(
            bench, {"bare": loop, "again": loop, "watch": [*ortprobe_watch().prefix, *loop]}
        )
        ratios = (markdown.ratios(paired.over(samples[name], samples["bare"])) for name in ("again", "watch"))
        rows.append([language, markdown.duration(statistics.median(samples["bare"])), *ratios])
    return (
        "## Java and C#\n\n"
        "CPU time of the thread that runs MiniLM on 32 tokens, over bare: the median and quartiles of "
        f"{bench.launches * bench.turns} pairs.\n\n"
        + markdown.table(["", "bare", "bare again (the noise)", "under `watch`"], rows)
    )
