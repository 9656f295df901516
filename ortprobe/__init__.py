"""Find leaks around the ONNX Runtime C API: what is outstanding, who made it, and which call frees it."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortprobe.api.allocator import Allocator
    from ortprobe.api.custom_op import CustomOp
    from ortprobe.api.session import Session
    from ortprobe.api.values import Tensor
    from ortprobe.errors import InconclusiveError, OrtError, UnsupportedError, UsageError
    from ortprobe.inputs.types import RawArray, ValueInfo
    from ortprobe.measure.inspection import memory
    from ortprobe.measure.probing import probe
    from ortprobe.measure.tracking import Tracker, track
    from ortprobe.probes.settings import Settings
    from ortprobe.report.data import Finding, Frame, LeakError, Node, Report, Result
    from ortprobe.runtime import Runtime, add_pairs

__all__ = [
    "Allocator",
    "CustomOp",
    "Finding",
    "Frame",
    "InconclusiveError",
    "LeakError",
    "Node",
    "OrtError",
    "RawArray",
    "Report",
    "Result",
    "Runtime",
    "Session",
    "Settings",
    "Tensor",
    "Tracker",
    "UnsupportedError",
    "UsageError",
    "ValueInfo",
    "add_pairs",
    "load",
    "memory",
    "probe",
    "track",
]

# pytest imports this package in every project where it is installed, so the rest waits until it is used.
_HOMES = (
    "errors",
    "report.data",
    "measure.probing",
    "measure.tracking",
    "runtime",
    "inputs.types",
    "probes.settings",
    "measure.inspection",
)


def load(path: str | os.PathLike[str] | None = None) -> Runtime:
    """Loads an ONNX Runtime library, or the one in a folder.

    The default is $ORTPROBE_LIB, else the onnxruntime package's, else the system's.
    """
    from ortprobe.api.search import find_library, preload_libstdcxx

    library = find_library(path)
    preload_libstdcxx([library])
    from ortprobe import runtime  # only now, as it imports numpy

    return runtime.load(library)


if not TYPE_CHECKING:  # to a type checker, it would make every misspelt name exist

    def __getattr__(name: str) -> Any:
        for home in _HOMES if name in __all__ else ():
            module = importlib.import_module(f"ortprobe.{home}")
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'ortprobe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
