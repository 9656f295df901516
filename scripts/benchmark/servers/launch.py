"""Runs a scenario's server under a checker, and ends it."""

from __future__ import annotations

import os
import select
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

from ..bench import BenchmarkError, _support
from .scenario import Scenario

_PROGRAMS = Path(__file__).resolve().parent / "programs"
_PATIENCE_SECONDS = 300
_TENSOR_LENGTH = 256  # As in player.h.


def run(scenario: Scenario, library: Path, checker: Sequence[str], folder: Path) -> int:
    """Returns the checker's exit status.

    `folder` gets the server's input, the `command`, its `stderr`, and whatever the checker writes.
    """
    folder.mkdir(parents=True)
    _write_input(scenario, folder)
    command = [*checker, *_server(scenario, library)]
    (folder / "command").write_text(shlex.join(command) + "\n")
    # numpy's idle threads would only burn time.
    env = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
    with (folder / "stderr").open("wb") as stderr:
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
            )
        except OSError as error:
            raise BenchmarkError(f"cannot run {command[0]}: {error.strerror}") from None
    with process:
        try:
            finished = _see_out(process, scenario.ending)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    if not finished:
        said = (folder / "stderr").read_text(errors="replace")[-2000:]
        raise BenchmarkError(f"seed {scenario.seed} did not finish: {shlex.join(command)}\n{said}")
    return process.returncode


def _see_out(process: subprocess.Popen[bytes], ending: str) -> bool:
    """The server prints its id after the last request. A signal then comes from outside, as in real life."""
    assert process.stdout
    if not select.select([process.stdout], [], [], _PATIENCE_SECONDS)[0]:
        return False
    word, _, pid = process.stdout.readline().partition(b" ")
    if word == b"served" and ending.startswith("SIG"):
        os.kill(int(pid), signal.Signals[ending])
    try:
        process.wait(_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return word == b"served"


def _write_input(scenario: Scenario, folder: Path) -> None:
    models = _support("models")
    models.save(models.custom_op("servers", "Serve", (_TENSOR_LENGTH,)), folder / "model.onnx")
    for number in {step.size for part in scenario.parts if part.resource == "session" for step in part.steps}:
        models.save(_model_with_weights(number), folder / f"model-{number}.onnx")
    (folder / "rounds").write_text("".join("{} {} {}\n".format(*each) for each in scenario.rounds))
    for side in ("caller", "kernel"):
        steps = [(step, part) for part in scenario.parts if part.side == side for step in part.steps]
        lines = (
            f"{step.request} {part.function} {step.verb} {part.resource} {step.slot} {step.size}\n"
            for step, part in sorted(steps, key=lambda pair: pair[0].request)
        )
        (folder / f"{side}.steps").write_text("".join(lines))


def _model_with_weights(number: int) -> bytes:
    """It takes the same input as model.onnx. Each number gives weights of another shape."""
    models, width = _support("models"), 64 + 16 * number
    weights = numpy_helper.from_array(np.ones((_TENSOR_LENGTH, width), np.float32), "w")
    x, y = models.tensor("x", [_TENSOR_LENGTH]), models.tensor("y", [width])
    return bytes(models.serialize([helper.make_node("MatMul", ["x", "w"], ["y"])], [x], [y], [weights]))


def _server(scenario: Scenario, library: Path) -> list[str]:
    build, player = _support("build"), _PROGRAMS / "player.c"
    # The library stays loaded, or LeakSanitizer could not name its functions.
    flags = [scenario.optimization, "-fvisibility=hidden", "-Wl,-z,nodelete"]
    kernel = build.compile_library([_PROGRAMS / "kernel.c", player], flags=flags)
    if scenario.in_c:
        program = [build.compile_program([_PROGRAMS / "server.c", player], flags=[scenario.optimization])]
    else:
        program = [sys.executable, _PROGRAMS / "server.py", scenario.program]
    return [str(each) for each in (*program, library, kernel, scenario.workers, scenario.ending)]
