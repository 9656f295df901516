"""ortprobe's time and memory with millions of live blocks, and over very many create and release pairs."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path

import psutil

from . import markdown, paired
from .bench import Bench, BenchmarkError, progress
from .tools import Tool


def section(bench: Bench, ortprobe: Tool) -> str:
    header = ["live blocks", "counted", "CPU a block, bare", "CPU a block, watched", "exit and report"]
    header += ["ledger a block", "added RSS a block", "report"]
    return "\n\n".join(
        [
            "## Scale",
            "A custom operator leaks blocks of 16 B under `ortprobe watch`. Added RSS includes the ledger.",
            markdown.table(header, [_blocks(bench, ortprobe, count) for count in bench.blocks]),
            "A loop creates and releases a small tensor under `ortprobe watch`.",
            markdown.table(
                ["pairs so far", "ledger", "program's RSS", "ortprobe's RSS"], _pairs(bench, ortprobe)
            ),
        ]
    )


def _blocks(bench: Bench, ortprobe: Tool, count: int) -> list[str]:
    progress(f"{count:,} live blocks")
    with paired.start(bench, bench.loop("blocks")) as bare:
        bare_seconds, bare_rss = bare.run(count), _rss(bare.pid)
    with paired.start(bench, [*ortprobe.prefix, *bench.loop("blocks")]) as watched:
        seconds = watched.run(count)
        ledger, rss = _ledger_bytes(watched.pid), _rss(watched.pid)
        start = time.perf_counter()
        report = watched.finish()
        report_seconds = time.perf_counter() - start
        findings = map(json.loads, ortprobe.records(watched.folder))
        counted = sum(finding["count"] for finding in findings)
    return [
        f"{count:,}",
        f"{counted:,}",
        *map(markdown.duration, (bare_seconds, seconds, report_seconds)),
        f"{ledger / count:.1f} B",
        f"{(rss - bare_rss) / count:.1f} B",
        f"{len(report.splitlines())} lines",
    ]


def _pairs(bench: Bench, ortprobe: Tool) -> list[list[str]]:
    progress(f"{bench.pairs:,} create and release pairs")
    rows = []
    done = 0
    with paired.start(bench, [*ortprobe.prefix, *bench.loop("tensor")]) as watched:
        for total in (bench.pairs // 100, bench.pairs // 10, bench.pairs):
            watched.run(total - done)
            done = total
            sizes = _ledger_bytes(watched.pid), _rss(watched.pid), _rss(watched.process.pid)
            rows.append([f"{total:,}", *(f"{size // 1024:,} KiB" for size in sizes)])
    return rows


def _rss(pid: int) -> int:
    return psutil.Process(pid).memory_info().rss


def _ledger_bytes(pid: int) -> int:
    """The space allotted to the sparse files that the process maps shared and writable: the ledger alone."""
    mappings = (line.split(maxsplit=5) for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    paths = {fields[-1] for fields in mappings if fields[1] == "rw-s" and os.path.isfile(fields[-1])}
    if not paths:
        raise BenchmarkError(f"process {pid} has no ledger file mapped")
    return sum(os.stat(path).st_blocks * 512 for path in paths)
