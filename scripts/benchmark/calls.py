"""calls.py LIBRARY WAY CALL: API calls from Python, in slices. It speaks the protocol described in loop.c."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import ortprobe
from ortprobe.api.library import open_library
from ortprobe.api.search import find_library

_FLOAT = 1


def _steps(ort: Any, way: str, tensor: Any) -> dict[str, Callable[[], object]]:
    allocator = ort.api.GetAllocatorWithDefaultOptions()
    if way.startswith("api"):
        api = ort.api
        return {
            "query": lambda: api.IsTensor(tensor),
            "pair": lambda: api.ReleaseValue(api.CreateTensorAsOrtValue(allocator, [4], _FLOAT)),
        }
    raw, new = ort.raw, ort.ffi.new

    # The least that a correct caller does: make the out-parameter, check the status, read the result.
    def query() -> object:
        out = new("int*")
        if raw.IsTensor(tensor, out):
            raise RuntimeError("IsTensor failed")
        return out[0]

    def pair() -> None:
        out = new("OrtValue**")
        if raw.CreateTensorAsOrtValue(allocator, [4], 1, _FLOAT, out):
            raise RuntimeError("CreateTensorAsOrtValue failed")
        raw.ReleaseValue(out[0])

    return {"query": query, "pair": pair}


def main(library: str, way: str, call: str) -> None:
    ort: Any = open_library(find_library(library)) if way == "bare" else ortprobe.load(library)
    tensor = ort.api.CreateTensorAsOrtValue(ort.api.GetAllocatorWithDefaultOptions(), [4], _FLOAT)
    step = _steps(ort, way, tensor)[call]
    with ort.track() if way == "api-tracked" else nullcontext():
        print("ready", os.getpid(), flush=True)
        for count in map(int, sys.stdin):
            start = time.process_time_ns()
            for _ in range(count):
                step()
            print("cpu", (time.process_time_ns() - start) / count, flush=True)
    ort.api.ReleaseValue(tensor)


if __name__ == "__main__":
    main(*sys.argv[1:])
