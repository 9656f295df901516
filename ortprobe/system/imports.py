"""Keeps the cost of imports down. It is most of what a short command takes."""

from __future__ import annotations

import gc
import importlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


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


def late_export(package: str, homes: Mapping[str, str], name: str) -> Any:
    """Imports a name on first use, for a package's `__getattr__`. `homes` has each name's module."""
    if name not in homes:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)
