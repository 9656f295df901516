"""holder.py ENDING: plays the parts in parts.json, each of which takes memory for one cause.

Each part is a function of that name. It is called with the part's model, a count and a size.
"""

from __future__ import annotations

import json
import mmap
import os
import signal
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]

kept: list[Any] = []


def load(model: str | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    kept.append(onnxruntime.InferenceSession(model, options))
    return kept[-1]


def run(session: Any, *shape: int, options: Any = None) -> Any:
    return session.run(None, {"x": np.ones(shape, np.float32)}, options)[0]


def large_request(model: str, batch: int, length: int, options: Any = None) -> None:
    session = load(model)
    for request in range(30):
        run(session, *((batch, length, 8) if request == 20 else (1, 16, 8)), options=options)


def large_request_with_shrinkage(model: str, batch: int, length: int) -> None:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    large_request(model, batch, length, options)


def large_node(model: str, _: int, rows: int) -> None:
    run(load(model), rows, 64)


def outputs(model: str, count: int, rows: int) -> None:
    session = load(model)
    kept.extend(run(session, rows, 64) for _ in range(count))


def sessions(model: str, count: int, width: int) -> None:
    for _ in range(count):
        run(load(model), 1, width)


def loaded(model: str, _: int, width: int) -> None:
    run(load(model), 1, width)


def from_bytes(model: str, _: int, width: int) -> None:
    run(load(Path(model).read_bytes()), 1, width)


def arrays(_: str, count: int, size: int) -> None:
    kept.extend(np.ones(size, np.uint8) for _ in range(count))


def strings(_: str, count: int, size: int) -> None:
    kept.extend(str(number).ljust(size) for number in range(count))


def shared(_: str, count: int, size: int) -> None:
    for _number in range(count):
        kept.append(mmap.mmap(-1, size))
        kept[-1].write(b"x" * size)


def holes(_: str, count: int, size: int) -> None:
    """The last block keeps malloc from giving the others back."""
    blocks = [b"x" * size for _ in range(count + 1)]
    kept.append(max(blocks, key=id))


if __name__ == "__main__":
    run(load("first.onnx"), 1, 64)
    for function, *arguments in json.loads(Path("parts.json").read_text()):
        globals()[function](*arguments)
    if sys.argv[1] == "_exit":
        os._exit(0)
    if sys.argv[1] != "return":
        signal.raise_signal(signal.Signals[sys.argv[1]])
