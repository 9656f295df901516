"""`Runtime`, which `ortprobe.load` returns: one ORT build, to call and to measure."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ortprobe.api.allocator import Allocator
from ortprobe.api.custom_op import CustomOp
from ortprobe.api.errors import must_fail
from ortprobe.api.library import Library
from ortprobe.api.lifetime import releasing
from ortprobe.api.search import find_library
from ortprobe.api.session import Session
from ortprobe.api.values import Tensor
from ortprobe.contract import read_pairs
from ortprobe.errors import UsageError
from ortprobe.ledger import attach
from ortprobe.measure.probing import measure_step
from ortprobe.measure.scope import Policy
from ortprobe.measure.tracking import Tracker
from ortprobe.report.data import Report


class Runtime(Library):
    """A traced ONNX Runtime. `api`, `raw` and `ffi` call it; `session` and `tensor` do the usual work."""

    def __init__(self, path: Path) -> None:
        # First, so that the library's constructors are seen.
        attach()
        super().__init__(path)
        for info, _, refusal in attach().runtimes():
            if refusal and os.path.realpath(info.path) == os.path.realpath(path):
                raise UsageError(
                    f"{path} cannot be probed: {refusal}", "use a released build of ONNX Runtime"
                )

    def session(self, model: Any, *args: Any, **options: Any) -> Session:
        """A session for a model's path or bytes, with its own reference to the environment."""
        return Session(self, model, *args, **options)

    def tensor(self, array: Any) -> Tensor:
        """An `OrtValue` with the array's contents."""
        return Tensor(self, array)

    def custom_op(
        self, domain: str, name: str, compute: Callable[[Any], Any], *args: Any, **options: Any
    ) -> CustomOp:
        """An operator whose kernel is `compute(context)`, for the sessions made while it is open."""
        return CustomOp(self, domain, name, compute, *args, **options)

    def allocator(
        self,
        memory_info: Any = None,
        *,
        shared: bool = False,
        fail_if: Callable[[str, int], object] | None = None,
    ) -> Allocator:
        """An `OrtAllocator` of your own, which counts its blocks and fails when told to."""
        return Allocator(self, memory_info, shared=shared, fail_if=fail_if)

    def releasing(self, owned: Any, allocator: Any = None) -> AbstractContextManager[Any]:
        """Releases a handle, or a list of them, at the end of a block; with `allocator`, frees its blocks."""
        return releasing(self, owned, allocator)

    must_fail = staticmethod(must_fail)

    def track(self, *, suppress: Any = None, fail_on: str | Collection[str] = "growth") -> Tracker:
        """Track this runtime's handles, whoever makes them: `with ort.track() as tracker`."""
        return Tracker(Policy(suppress, fail_on), self.path)

    def probe(
        self,
        step: Callable[[], object],
        iterations: int | None = None,
        warmup: int | None = None,
        *,
        suppress: Any = None,
        fail_on: str | Collection[str] = "growth",
    ) -> Report:
        """Call `step()` repeatedly, and report the handles and memory that pile up."""
        return measure_step(step, iterations, warmup, Policy(suppress, fail_on), self.path)


_open = functools.cache(Runtime)


def load(path: str | os.PathLike[str] | None = None) -> Runtime:
    """Loads a library as `ortprobe.load` does, but with the C++ library that the process already has."""
    return _open(find_library(path))


def add_pairs(path: str | os.PathLike[str]) -> None:
    """Follow the create/destroy pairs of a TOML file from now on."""
    pairs = read_pairs(Path(path))
    attach().add_pairs(pairs)
