"""The leak checkers: how each wraps a command, and how its records are read."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .bench import ORTPROBE, BenchmarkError, output_of

NAMES = ("ortprobe", "valgrind", "lsan-stacks", "lsan", "heaptrack")


@dataclass(frozen=True)
class Tool:
    """`prefix` goes before the command, which runs in an empty folder.

    `records` reads from that folder the text of each thing reported, with its stack's function names.
    """

    label: str
    prefix: Sequence[str]
    records: Callable[[Path], list[str]]


def ortprobe_watch() -> Tool:
    prefix = [*ORTPROBE, "watch", "--fail-on", "growth", "--json", "report.json", "--"]
    return Tool("ortprobe", prefix, _ortprobe_records)


def find_tool(name: str) -> Tool | None:
    """None if it is not installed."""
    if name == "ortprobe":
        return ortprobe_watch()
    if name == "valgrind" and shutil.which(name):
        label = output_of([name, "--version"]).strip().replace("-", " ")
        options = ["--leak-check=full", "--track-fds=yes", "--num-callers=30"]
        return Tool(label, [name, *options, "--xml=yes", "--xml-file=report.xml"], _valgrind_records)
    if name == "heaptrack" and shutil.which(name) and shutil.which("heaptrack_print"):
        return Tool(output_of([name, "--version"]).strip(), [name, "-o", "report"], _heaptrack_records)
    if name in ("lsan", "lsan-stacks"):
        library = output_of(["cc", "-print-file-name=liblsan.so"]).strip()
        if os.path.isabs(library):
            fast = name == "lsan"
            setting = f"LSAN_OPTIONS=log_path=report:exitcode=0:fast_unwind_on_malloc={fast:d}"
            label = "LeakSanitizer, default" if fast else "LeakSanitizer, full stacks"
            return Tool(label, ["env", setting, f"LD_PRELOAD={library}"], _lsan_records)
    return None


def _ortprobe_records(folder: Path) -> list[str]:
    report = json.loads((folder / "report.json").read_text())
    results = report["results"]
    if report["verdict"] == "inconclusive":
        raise BenchmarkError(f"ortprobe was inconclusive: {[result['error'] for result in results]}")
    return [json.dumps(finding) for result in results for finding in result["findings"] if finding["fails"]]


def _valgrind_records(folder: Path) -> list[str]:
    return re.findall(r"<error>.*?</error>", (folder / "report.xml").read_text(), re.DOTALL)


def _lsan_records(folder: Path) -> list[str]:
    text = "".join(path.read_text() for path in folder.glob("report.*"))
    return re.findall(r"(?:Direct|Indirect) leak of .*?\n\n", text, re.DOTALL)


def _heaptrack_records(folder: Path) -> list[str]:
    """Each distinct stack with bytes that were never freed."""
    (data,) = folder.glob("report.*")
    stacks = folder / "stacks"
    command = ["heaptrack_print", str(data), "--flamegraph-cost-type=leaked", f"--print-flamegraph={stacks}"]
    subprocess.run(command, capture_output=True, check=True)
    return [line for line in stacks.read_text().splitlines() if not line.endswith(" 0")]
