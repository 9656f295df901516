"""Prints the RSS of a plain user of the onnxruntime package: once loaded, and at its peak in four runs.

Arguments: the model, an .npz file of inputs, the number of runs at once, and then any of no-arena and
no-patterns. Nothing of ortprobe is in this process.
"""

from __future__ import annotations

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]


def status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(model: str, inputs: str, concurrency: str, *settings: str) -> None:
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = "no-arena" not in settings
    options.enable_mem_pattern = "no-patterns" not in settings
    session = onnxruntime.InferenceSession(model, options)
    loaded, feeds = status("VmRSS"), dict(np.load(inputs))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    run_all = ThreadPoolExecutor(int(concurrency)).map if int(concurrency) > 1 else map
    for _ in range(4):
        list(run_all(lambda _: session.run(None, feeds), range(int(concurrency))))
    print(loaded, status("VmHWM"))


if __name__ == "__main__":
    main(*sys.argv[1:])
