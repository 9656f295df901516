"""What Python users pay: for one API call, for one test under `--ortprobe`, and for a verdict."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Mapping, Sequence

from . import markdown, paired
from .bench import HERE, ORTPROBE, Bench, output_of, progress

_CALLS = {"query": "`IsTensor`", "pair": "create and release a small tensor"}
_WAYS = {
    "bare": "CFFI, no tracer",
    "raw": "`ort.raw`",
    "api": "`ort.api`",
    "api-tracked": "`ort.api` inside `track()`",
}
_TESTS = {
    "never touches ORT": "(number):\n    assert number >= 0",
    "uses one handle": "(ort, number):\n    ort.api.ReleaseRunOptions(ort.api.CreateRunOptions())",
}


def calls_section(bench: Bench) -> str:
    rows = {way: [label] for way, label in _WAYS.items()}
    for call, label in _CALLS.items():
        progress(f"{label} from Python")
        program = [sys.executable, str(HERE / "calls.py"), str(bench.library)]
        samples = paired.measure(bench, {way: [*program, way, call] for way in _WAYS})
        for way, values in samples.items():
            ratio = statistics.median(paired.over(values, samples["bare"]))
            rows[way].append(f"{markdown.duration(statistics.median(values))} ({ratio:.2f} times)")
    return "## Calls from Python\n\nCPU time.\n\n" + markdown.table(["", *_CALLS.values()], rows.values())


def pytest_section(bench: Bench) -> str:
    rows = []
    (bench.folder / "pytest.ini").write_text("[pytest]\n")
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_many.py"]
    for label, test in _TESTS.items():
        progress(f"pytest: a test that {label}")
        header = f"import pytest\n@pytest.mark.parametrize('number', range({bench.tests}))\ndef test_one"
        (bench.folder / "test_many.py").write_text(f"{header}{test}\n")
        seconds = _wall_seconds(bench, {"without": pytest, "with": [*pytest, "--ortprobe"]})
        extra = (seconds["with"] - seconds["without"]) / bench.tests
        rows.append([label, *map(markdown.duration, (seconds["without"], seconds["with"], extra))])
    header_row = ["each test", f"{bench.tests} tests", "with `--ortprobe`", "added per test"]
    return "## pytest\n\nWall time, start-up included.\n\n" + markdown.table(header_row, rows)


def verdict_section(bench: Bench) -> str:
    progress("time to a verdict")
    short = [bench.program("faults"), str(bench.library), bench.custom_op_model(), "none"]
    commands = {
        "`ortprobe check`": [*ORTPROBE, "check"],
        "`ortprobe check --only inference`": [*ORTPROBE, "check", "--only", "inference"],
        "`ortprobe check` on MiniLM": [*ORTPROBE, "check", bench.minilm()],
        "a short C program": short,
        "the same under `ortprobe watch`": [*ORTPROBE, "watch", "--", *short],
        "`ortprobe watch --keep-status -- true`": [*ORTPROBE, "watch", "--keep-status", "--", "true"],
    }
    rows = [[label, markdown.duration(seconds)] for label, seconds in _wall_seconds(bench, commands).items()]
    return "## Time to a verdict\n\n" + markdown.table(["command", "wall time"], rows)


def _wall_seconds(bench: Bench, commands: Mapping[str, Sequence[str]]) -> dict[str, float]:
    """The median time of each command. They take turns, and each must succeed."""
    samples: dict[str, list[float]] = {label: [] for label in commands}
    for _ in range(bench.launches):
        for label, command in commands.items():
            start = time.perf_counter()
            output_of(command, cwd=bench.folder)
            samples[label].append(time.perf_counter() - start)
    return {label: statistics.median(values) for label, values in samples.items()}
