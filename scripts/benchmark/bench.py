"""What every section works with: the settings, the compiled programs and the models."""

from __future__ import annotations

import importlib
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ORTPROBE = (sys.executable, "-m", "ortprobe")


class BenchmarkError(Exception):
    """A program did not do what was to be measured."""


@dataclass(frozen=True)
class Bench:
    """Each figure is the median of `launches` times `turns` samples, of about `slice_seconds` each."""

    library: Path
    folder: Path
    launches: int
    turns: int
    slice_seconds: float
    blocks: Sequence[int]
    pairs: int
    tests: int

    def program(self, name: str, *flags: str) -> str:
        return str(_support("build").compile_program(HERE / f"{name}.c", flags=flags))

    def loop(self, workload: str) -> list[str]:
        if workload == "python":
            return [sys.executable, str(HERE / "inference.py"), self.minilm()]
        command = [self.program("loop", "-O2"), str(self.library), workload]
        if workload in ("session", "inference"):
            return [*command, self.minilm()]
        return [*command, self.custom_op_model()] if workload == "blocks" else command

    def minilm(self) -> str:
        return str(_support("downloads").minilm())

    def custom_op_model(self) -> str:
        models = _support("models")
        return str(models.save(models.custom_op(), self.folder / "custom_op.onnx"))


def _support(name: str) -> Any:
    """A module of tests/support, which compiles, downloads and builds models."""
    tests = str(HERE.parents[1] / "tests")
    if tests not in sys.path:
        sys.path.append(tests)
    return importlib.import_module(f"support.{name}")


def output_of(
    command: Sequence[str], *, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> str:
    done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode != 0:
        said = (done.stdout + done.stderr)[-2000:]
        raise BenchmarkError(f"{' '.join(command)} exited with status {done.returncode}:\n{said}")
    return done.stdout


def progress(text: str) -> None:
    print(f"... {text}", file=sys.stderr, flush=True)
