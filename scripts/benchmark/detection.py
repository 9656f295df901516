"""Which tool finds which planted fault, and in how many records."""

from __future__ import annotations

import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import markdown
from .bench import Bench, BenchmarkError, output_of, progress
from .tools import Tool


@dataclass(frozen=True)
class Outcome:
    records: list[str]
    finished: bool
    seconds: float


def section(bench: Bench, tools: Sequence[Tool], only: Sequence[str]) -> str:
    program = bench.program("faults")
    faults = dict(line.split("\t") for line in output_of([program]).splitlines())
    del faults["none"]
    if unknown := set(only) - faults.keys():
        raise BenchmarkError(f"no fault named {min(unknown)}; choose from {', '.join(faults)}")
    command = [program, str(bench.library), bench.custom_op_model()]
    chosen = list(only or faults)
    columns = []
    for tool in tools:
        progress(f"planted faults under {tool.label}")
        control = _run(bench, tool, [*command, "none"])
        if not control.finished:
            raise BenchmarkError(f"{program} does not finish under {tool.label}")
        outcomes = [_run(bench, tool, [*command, fault]) for fault in chosen]
        seconds = markdown.duration(statistics.median(outcome.seconds for outcome in outcomes))
        columns.append([str(len(control.records)), *(cell(each, control) for each in outcomes), seconds])
    labels = ["no fault (records to ignore)", *(faults[fault] for fault in chosen), "median time to a report"]
    return (
        "## Detection\n\n"
        "Records that a repeated fault adds to the report; 1 is ideal. "
        '"No line" means that no stack shows the faulty function. '
        "ortprobe runs as `watch --fail-on growth`, valgrind with `--leak-check=full --track-fds=yes`.\n\n"
        + markdown.table(["fault", *(tool.label for tool in tools)], zip(labels, *columns, strict=True))
    )


def cell(outcome: Outcome, control: Outcome) -> str:
    located = sum("plant_" in record for record in outcome.records)
    if not located and not outcome.finished:
        return "crashes"
    added = max(located, len(outcome.records) - len(control.records))
    if not added:
        return "missed"
    return str(added) if located else f"{added}, no line"


def _run(bench: Bench, tool: Tool, command: Sequence[str]) -> Outcome:
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        start = time.perf_counter()
        done = subprocess.run(
            [*tool.prefix, *command], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True
        )
        try:
            records = tool.records(Path(folder))
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            said = done.stderr.decode(errors="replace")[-2000:]
            raise BenchmarkError(f"{tool.label} left no readable report ({error}):\n{said}") from None
        return Outcome(records, b"finished" in done.stdout.splitlines(), time.perf_counter() - start)
