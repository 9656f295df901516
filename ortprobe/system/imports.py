"""Keeps the cost of imports down. It is most of what a short command takes."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector during imports, and keeps it off their objects for good.

    It is for ortprobe's own processes only.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
