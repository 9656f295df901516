"""`Runtime`, which `ortprobe.load` returns: one ORT build, to call and to measure."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from ortprobe.api.allocator import Allocator
from ortprobe.api.custom_op import CustomOp
from ortprobe.api.errors import must_fail
from ortprobe.api.library import Library
from ortprobe.api.lifetime import releasing
from ortprobe.api.search import find_library
from ortprobe.api.session import AnyPath, Session
from ortprobe.api.values import Tensor
from ortprobe.contract import read_pairs
from ortprobe.errors import UsageError
from ortprobe.ledger.in_process import attach
from ortprobe.measure.probing import measure_step
from ortprobe.measure.scope import Policy
from ortprobe.measure.tracking import Tracker
from ortprobe.report.data import Report
from ortprobe.types import (
    OrtKernelContext,
    OrtKernelInfo,
    OrtMemoryInfo,
    OrtSessionOptions,
    OrtShapeInferContext,
)

T = TypeVar("T")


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

    def session(
        self,
        model: AnyPath | bytes | bytearray | memoryview,
        *,
        arena: bool | None = None,
        mem_pattern: bool | None = None,
        threads: int | None = None,
        profiling: bool | AnyPath | None = None,
        log_level: int | None = None,
        config: Mapping[str, object] | None = None,
        provider: str | None = None,
        provider_library: AnyPath | None = None,
        provider_options: Mapping[str, object] | None = None,
        custom_ops: CustomOp | AnyPath | Iterable[CustomOp | AnyPath] | None = None,
        configure: Callable[[OrtSessionOptions], object] | None = None,
        options: OrtSessionOptions | None = None,
    ) -> Session:
        """Creates a session from a model's path or bytes. A keyword left out keeps the runtime's default."""
        return Session(
            self,
            model,
            arena=arena,
            mem_pattern=mem_pattern,
            threads=threads,
            profiling=profiling,
            log_level=log_level,
            config=config,
            provider=provider,
            provider_library=provider_library,
            provider_options=provider_options,
            custom_ops=custom_ops,
            configure=configure,
            options=options,
        )

    def tensor(self, array: Any) -> Tensor:
        """Creates an `OrtValue` with a copy of the array."""
        return Tensor(self, array)

    def custom_op(
        self,
        domain: str,
        name: str,
        compute: Callable[[OrtKernelContext], object],
        *,
        inputs: Sequence[object] = ("float32",),
        outputs: Sequence[object] = ("float32",),
        infer_shapes: Callable[[OrtShapeInferContext], object] | None = None,
        create_kernel: Callable[[OrtKernelInfo], object] | None = None,
        destroy_kernel: Callable[[Any], object] | None = None,
    ) -> CustomOp:
        """Creates an operator whose kernel is `compute(context)`, for the sessions made in its block."""
        return CustomOp(
            self, domain, name, compute, inputs, outputs, infer_shapes, create_kernel, destroy_kernel
        )

    def allocator(
        self,
        memory_info: OrtMemoryInfo | None = None,
        *,
        shared: bool = False,
        fail_if: Callable[[str, int], object] | None = None,
    ) -> Allocator:
        """Creates an `OrtAllocator` of your own, which counts its blocks and fails when told to."""
        return Allocator(self, memory_info, shared=shared, fail_if=fail_if)

    def releasing(self, owned: T, allocator: object = None) -> AbstractContextManager[T]:
        """Releases a handle, or a list of them, at the end of a block; with `allocator`, frees its blocks."""
        return releasing(self, owned, allocator)

    must_fail = staticmethod(must_fail)

    def track(self, *, suppress: Any = None, fail_on: str | Collection[str] = "growth") -> Tracker:
        """Tracks this runtime's handles, whoever makes them: `with ort.track() as tracker`."""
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
        """Calls `step()` repeatedly, and reports the handles and memory that pile up."""
        return measure_step(step, iterations, warmup, Policy(suppress, fail_on), self.path)


_open = functools.cache(Runtime)


def load(path: str | os.PathLike[str] | None = None) -> Runtime:
    """Loads a library as `ortprobe.load` does, but with the C++ library that the process already has."""
    return _open(find_library(path))


def add_pairs(path: str | os.PathLike[str]) -> None:
    """Follows the create/destroy pairs of a TOML file from now on."""
    pairs = read_pairs(Path(path))
    attach().add_pairs(pairs)
