"""Find leaks around the ONNX Runtime C API: what is outstanding, who made it, and which call frees it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortprobe.errors import InconclusiveError, LeakError, OrtError, UnsupportedError, UsageError
    from ortprobe.loading import load
    from ortprobe.measure import Tracker, probe, track
    from ortprobe.report.data import Finding, Frame, Node, Report, Result
    from ortprobe.runtime import Runtime, add_pairs

__all__ = [
    "Finding",
    "Frame",
    "InconclusiveError",
    "LeakError",
    "Node",
    "OrtError",
    "Report",
    "Result",
    "Runtime",
    "Tracker",
    "UnsupportedError",
    "UsageError",
    "add_pairs",
    "load",
    "probe",
    "track",
]

# pytest imports this package in every project where it is installed, so the rest waits until it is used.
_HOMES = ("errors", "loading", "report.data", "measure", "runtime")


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        module = importlib.import_module(f"ortprobe.{home}")
        if hasattr(module, name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'ortprobe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
