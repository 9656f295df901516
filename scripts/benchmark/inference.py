"""inference.py MODEL: MiniLM through the Python package, in slices. It speaks the protocol in loop.c."""

from __future__ import annotations

import os
import sys
import time

import numpy as np
import onnxruntime  # type: ignore[import-untyped]


def main(model: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Idle pool threads spin, which would blur CPU time.
    session = onnxruntime.InferenceSession(model, options)
    tokens = {"input_ids": 2000, "attention_mask": 1, "token_type_ids": 0}
    feeds = {name: np.full((1, 32), token, np.int64) for name, token in tokens.items()}
    print("ready", os.getpid(), flush=True)
    for count in map(int, sys.stdin):
        start = time.process_time_ns()
        for _ in range(count):
            session.run(None, feeds)
        print("cpu", (time.process_time_ns() - start) / count, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
