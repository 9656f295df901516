"""What a checker costs a healthy program: peak memory over all processes, and the longest stall."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ortprobe.system.tracer_library import KEEPER

from . import markdown
from .bench import HERE, ORTPROBE, Bench, BenchmarkError, output_of, progress
from .tools import Tool

_WATCH = (*ORTPROBE, "watch", "--")
_WATCH_EACH_SECOND = (*ORTPROBE, "watch", "--interval", "1", "--")
# What ortprobe may add to a program.
_BOUND_BYTES, _BOUND_SHARE = 80e6, 0.05
# The input of loop.c: this many inferences. The other programs read none.
_INFERENCES = "200\n"
_SAMPLE_SECONDS = 0.02


def memory_section(bench: Bench, peers: Sequence[Tool], *, quick: bool) -> str:
    programs = {f"{count:,} blocks of its own": _steady(bench, count, 3) for count in bench.blocks}
    if not quick:
        programs["MiniLM inference"] = bench.loop("inference")
        programs["4 preloaded gunicorn workers"] = [
            sys.executable,
            str(HERE / "preloaded.py"),
            bench.minilm(),
        ]
    prefixes = {"ortprobe": _WATCH, "with `--interval 1`": _WATCH_EACH_SECOND}
    rows = []
    for label, command in programs.items():
        progress(f"peak memory with {label}")
        bare = _peak_pss(bench, command)
        peaks = [bare, bare * (1 + _BOUND_SHARE) + _BOUND_BYTES]
        peaks += [_peak_pss(bench, [*prefix, *command]) for prefix in prefixes.values()]
        peaks += [_peak_pss(bench, [*peer.prefix, *command]) for peer in peers]
        rows.append([label, *(f"{peak / 1e6:,.0f} MB" for peak in peaks)])
    header = ["program", "bare", "the bound", *prefixes, *(peer.label for peer in peers)]
    return "\n\n".join(
        [
            "## Peak memory",
            "The highest sum of the PSS of all processes, the checker's included, until it has reported.",
            markdown.table(header, rows),
        ]
    )


def stall_section(bench: Bench, *, quick: bool) -> str:
    blocks, seconds = bench.blocks[-1], 1 if quick else 8
    prefixes = {"bare": (), "`watch`": _WATCH, "`watch --interval 1`": _WATCH_EACH_SECOND}
    slowest: dict[str, list[float]] = {label: [] for label in prefixes}
    progress("the slowest request")
    for _ in range(bench.launches):
        for label, prefix in prefixes.items():
            said = output_of([*prefix, *_steady(bench, blocks, seconds)])
            slowest[label].append(float(said.split()[1]) * 1e-9)
    rows = [
        [label, markdown.duration(statistics.median(values)), markdown.duration(max(values))]
        for label, values in slowest.items()
    ]
    return "\n\n".join(
        [
            "## The slowest request",
            f"A server with {blocks:,} blocks takes a request each millisecond for {seconds} s.",
            markdown.table(["", f"median of {bench.launches} launches", "worst"], rows),
        ]
    )


def _steady(bench: Bench, blocks: int, seconds: int) -> list[str]:
    return [bench.program("steady", "-O2"), str(bench.library), str(blocks), str(seconds)]


def _peak_pss(bench: Bench, command: Sequence[str]) -> int:
    """Runs the command to its end, and gives the most memory that it and its descendants had at once."""
    with tempfile.TemporaryDirectory(dir=bench.folder) as name:
        given, said = Path(name, "input"), Path(name, "output")
        given.write_text(_INFERENCES)
        with given.open() as stdin, said.open("w") as output:
            process = psutil.Popen(command, cwd=name, stdin=stdin, stdout=output, stderr=subprocess.STDOUT)
        peak = 0
        while process.poll() is None:
            peak = max(peak, sum(map(_pss, [process, *process.children(recursive=True)])))
            time.sleep(_SAMPLE_SECONDS)
        if process.returncode:
            raise BenchmarkError(f"{' '.join(command)} failed:\n{said.read_text()[-2000:]}")
        return peak


def _pss(process: psutil.Process) -> int:
    """A keeper counts as nothing, because its address space is its program's."""
    with suppress(psutil.Error):
        return 0 if process.name() == KEEPER else process.memory_full_info().pss
    return 0
