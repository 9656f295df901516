"""Times several live processes in turns, so that a change in the machine's speed hits all of them alike."""

from __future__ import annotations

import math
import random
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .bench import Bench, BenchmarkError


class Worker:
    """A program that speaks the protocol described in loop.c. It runs in `folder`."""

    def __init__(self, process: subprocess.Popen[str], folder: Path) -> None:
        self.process = process
        self.folder = folder
        self.pid = int(self._expect("ready"))

    def run(self, count: int) -> float:
        """CPU seconds for one of `count` iterations."""
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):
            print(count, file=self.process.stdin, flush=True)
        return float(self._expect("cpu")) * 1e-9

    def count_for(self, seconds: float) -> int:
        """Warms up, and gives the number of iterations that take about `seconds`."""
        self.run(1)
        count, before = 1, math.inf
        # Go on while a slice's fixed cost still shows, such as starting threads under valgrind.
        while (each := self.run(count)) * count < seconds / 4 or each < before / 2:
            count, before = 4 * count, each
        return max(count // 4, round(seconds / each))

    def finish(self) -> str:
        """Lets the program end, and gives what was written to standard error."""
        self.process.communicate()
        # 1 is ortprobe's status for a finding. A tracer that gave up would look fast, and exits with 3.
        if self.process.returncode not in (0, 1):
            raise BenchmarkError(f"{self.process.args!r} failed:\n{self._errors()[-2000:]}")
        return self._errors()

    def _expect(self, word: str) -> str:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            if line.startswith(f"{word} "):
                return line.split()[1]
        raise BenchmarkError(f"{self.process.args!r} ended early:\n{self._errors()[-2000:]}")

    def _errors(self) -> str:
        return (self.folder / "stderr").read_text(errors="replace")


@contextmanager
def start(bench: Bench, command: Sequence[str]) -> Iterator[Worker]:
    """On leaving, the program's input is closed, which ends it."""
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryDirectory(dir=bench.folder) as folder,
        Path(folder, "stderr").open("w") as errors,
        subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, stderr=errors, text=True) as process,
    ):
        worker = Worker(process, Path(folder))
        yield worker
        if process.returncode is None:
            worker.finish()


def measure(bench: Bench, commands: Mapping[str, Sequence[str]]) -> dict[str, list[float]]:
    """CPU seconds per iteration for each command. Samples with the same index were taken side by side.

    The programs are launched several times, because each launch has its own memory layout and speed.
    """
    samples: dict[str, list[float]] = {name: [] for name in commands}
    order = random.Random(0)
    for _ in range(bench.launches):
        with ExitStack() as stack:
            workers = {name: stack.enter_context(start(bench, command)) for name, command in commands.items()}
            counts = {name: worker.count_for(bench.slice_seconds) for name, worker in workers.items()}
            for _ in range(bench.turns):
                for name in order.sample(list(workers), len(workers)):
                    samples[name].append(workers[name].run(counts[name]))
    return samples


def over(samples: Sequence[float], bare: Sequence[float]) -> list[float]:
    return [sample / base for sample, base in zip(samples, bare, strict=True)]
