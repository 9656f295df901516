"""The probes that run a model: after a feature was on (`after-*`), and on unfit inputs (`input-*`)."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ortprobe.api.session import Session
from ortprobe.api.values import create_feeds
from ortprobe.commands.sweep import models
from ortprobe.errors import OrtError, UnsupportedError
from ortprobe.probes.fixture import Steps, Subject, environment, subject
from ortprobe.probes.settings import Settings

if TYPE_CHECKING:
    from ortprobe.runtime import Runtime

_WORKERS = 2
_SIZE = 128  # large enough for a matrix product to be shared among threads


@dataclasses.dataclass
class _Bench:
    """`session` and `options` are those of the plain runs that follow."""

    ort: Runtime
    stack: ExitStack
    env: Any
    model: Subject
    folder: Path

    def __post_init__(self) -> None:
        self.api = self.ort.api
        self.options = self.stack.enter_context(self.ort.releasing(self.api.CreateRunOptions()))
        self.api.RunOptionsSetRunLogSeverityLevel(self.options, self.api.ORT_LOGGING_LEVEL_FATAL)

    def open(self, configure: Callable[[Any], object] | None = None, *, arena: bool = False) -> None:
        self.session: Session = self.stack.enter_context(self.model.session(arena=arena, configure=configure))
        feeds = self.model.feeds(self.session)
        self.inputs = create_feeds(self.ort, self.stack, feeds, self.session.inputs)
        self.outputs = [info.name for info in self.session.outputs]
        self.model.run(self.session, feeds)

    def run(self) -> None:
        names, values = list(self.inputs), list(self.inputs.values())
        for value in self.api.Run(self.session.handle, self.options, names, values, self.outputs):
            self.api.ReleaseValue(value)

    def earlier_session(self, configure: Callable[[Any], object]) -> None:
        """For a feature that lasts as long as its session. A provider may refuse it."""
        with suppress(OrtError), self.model.session(arena=False, configure=configure) as session:
            session.run(self.model.feeds(session))


def _profiling(bench: _Bench) -> None:
    bench.open(lambda options: bench.api.EnableProfiling(options, bench.folder / "profile"))
    allocator = bench.api.GetAllocatorWithDefaultOptions()
    bench.api.AllocatorFree(allocator, bench.api.SessionEndProfiling(bench.session.handle, allocator))


def _run_option(on: Callable[[_Bench], object], off: Callable[[_Bench], object]) -> Callable[[_Bench], None]:
    def switch(bench: _Bench) -> None:
        bench.open()
        on(bench)
        with suppress(OrtError):
            bench.run()
        off(bench)

    return switch


def _run_config(key: str, on: str, off: str, *, arena: bool = False) -> Callable[[_Bench], None]:
    def switch(bench: _Bench) -> None:
        bench.open(arena=arena)
        bench.api.AddRunConfigEntry(bench.options, key, on)
        with suppress(OrtError):
            bench.run()
        bench.api.AddRunConfigEntry(bench.options, key, off)

    return switch


def _session_option(
    on: Callable[[_Bench, Any], object], off: Callable[[_Bench, Any], object] | None = None
) -> Callable[[_Bench], None]:
    """An earlier session has it on. The lasting one has it switched on and off again, where that can be."""

    def switch(bench: _Bench) -> None:
        bench.earlier_session(lambda options: on(bench, options))
        bench.open(lambda options: off and (on(bench, options), off(bench, options)))

    return switch


def _binding(bench: _Bench) -> None:
    api, ort = bench.api, bench.ort
    bench.open()
    with (
        ort.releasing(api.CreateIoBinding(bench.session.handle)) as binding,
        ort.releasing(api.CreateCpuMemoryInfo(api.OrtDeviceAllocator, api.OrtMemTypeDefault)) as memory,
    ):
        for name, value in bench.inputs.items():
            api.BindInput(binding, name, value)
        for name in bench.outputs:
            api.BindOutputToDevice(binding, name, memory)
        api.RunWithBinding(bench.session.handle, bench.options, binding)


def _shared_allocator(bench: _Bench) -> None:
    api = bench.api
    with bench.ort.releasing(
        api.CreateCpuMemoryInfo(api.OrtDeviceAllocator, api.OrtMemTypeDefault)
    ) as memory:
        api.CreateAndRegisterAllocator(bench.env, memory, None)
        bench.open(lambda options: api.AddSessionConfigEntry(options, "session.use_env_allocators", "1"))
        api.UnregisterAllocator(bench.env, memory)


def _adapter(bench: _Bench) -> None:
    api, plain = bench.api, bench.options
    bench.open()
    with (
        bench.ort.releasing(api.CreateLoraAdapterFromArray(models.adapter(), None)) as adapter,
        bench.ort.releasing(api.CreateRunOptions()) as bench.options,
    ):
        api.RunOptionsAddActiveLoraAdapter(bench.options, adapter)
        with suppress(OrtError):  # only a model with an input of the adapter's name takes it
            bench.run()
    bench.options = plain


def _workload_type(bench: _Bench) -> None:
    bench.open()
    for value in ("Efficient", "Default"):
        with suppress(OrtError):
            bench.api.SetEpDynamicOptions(bench.session.handle, ["ep.dynamic.workload_type"], [value])
        bench.run()


def _verbose(bench: _Bench, options: Any) -> None:
    bench.api.SetUserLoggingFunction(options, lambda *message: None, None)
    bench.api.SetSessionLogSeverityLevel(options, bench.api.ORT_LOGGING_LEVEL_VERBOSE)


def _parallel(bench: _Bench, options: Any) -> None:
    bench.api.SetSessionExecutionMode(options, bench.api.ORT_PARALLEL)
    bench.api.SetInterOpNumThreads(options, _WORKERS)


_FEATURES: dict[str, Callable[[_Bench], None]] = {
    "profiling": _profiling,
    "run-profiling": _run_option(
        lambda b: b.api.RunOptionsEnableProfiling(b.options, b.folder / "profile"),
        lambda b: b.api.RunOptionsDisableProfiling(b.options),
    ),
    "terminate": _run_option(
        lambda b: b.api.RunOptionsSetTerminate(b.options),
        lambda b: b.api.RunOptionsUnsetTerminate(b.options),
    ),
    "run-tag": _run_option(
        lambda b: b.api.RunOptionsSetRunTag(b.options, "a tag that is long enough to be on the heap"),
        lambda b: b.api.RunOptionsSetRunTag(b.options, ""),
    ),
    "arena-shrinkage": _run_config("memory.enable_memory_arena_shrinkage", "cpu:0", "", arena=True),
    "no-synchronization": _run_config("disable_synchronize_execution_providers", "1", "0"),
    "binding": _binding,
    "shared-allocator": _shared_allocator,
    "adapter": _adapter,
    "workload-type": _workload_type,
    "profiled-session": _session_option(
        lambda b, options: b.api.EnableProfiling(options, b.folder / "profile"),
        lambda b, options: b.api.DisableProfiling(options),
    ),
    "arena": _session_option(
        lambda b, options: b.api.EnableCpuMemArena(options),
        lambda b, options: b.api.DisableCpuMemArena(options),
    ),
    "memory-pattern": _session_option(
        lambda b, options: b.api.EnableMemPattern(options),
        lambda b, options: b.api.DisableMemPattern(options),
    ),
    "parallel-execution": _session_option(
        _parallel, lambda b, options: b.api.SetSessionExecutionMode(options, b.api.ORT_SEQUENTIAL)
    ),
    "deterministic-compute": _session_option(
        lambda b, options: b.api.SetDeterministicCompute(options, True),
        lambda b, options: b.api.SetDeterministicCompute(options, False),
    ),
    "load-cancellation": _session_option(
        lambda b, options: b.api.SessionOptionsSetLoadCancellationFlag(options, True),
        lambda b, options: b.api.SessionOptionsSetLoadCancellationFlag(options, False),
    ),
    "verbose-logging": _session_option(
        _verbose, lambda b, options: b.api.SetSessionLogSeverityLevel(options, b.api.ORT_LOGGING_LEVEL_FATAL)
    ),
    "saved-model": _session_option(
        lambda b, options: b.api.SetOptimizedModelFilePath(options, b.folder / "optimized.onnx")
    ),
}


def _after_feature(switch: Callable[[_Bench], None], ort: Runtime, settings: Settings) -> Steps:
    together = threading.Barrier(_WORKERS)  # also makes each worker take exactly one task
    with environment(ort, settings) as env, ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ortprobe-")))
        (folder / "wide.onnx").write_bytes(models.wide(_SIZE))
        model = Subject(ort, settings, settings.models[0] if settings.models else folder / "wide.onnx")
        model.check_provider()
        bench = _Bench(ort, stack, env, model, folder)
        switch(bench)

        def run(worker: int) -> None:
            together.wait()
            bench.run()

        def step() -> None:
            bench.run()
            list(pool.map(run, range(_WORKERS)))

        with ThreadPoolExecutor(_WORKERS) as pool:
            list(pool.map(lambda worker: together.wait(), range(_WORKERS)))  # starts the threads
            yield step


AFTER_FEATURES: dict[str, Callable[..., object]] = {
    f"after-{name}": functools.partial(_after_feature, switch) for name, switch in _FEATURES.items()
}


Array = NDArray[Any]


def _resized(array: Array, size: Callable[[int], int]) -> list[Array]:
    """Once for each axis."""
    shape = array.shape
    return [np.resize(array, (*shape[:axis], size(n), *shape[axis + 1 :])) for axis, n in enumerate(shape)]


def _of_bytes(array: Array, cut: Callable[[Any], Any]) -> list[Array]:
    """Strings hold data of their own, such as a document for an operator to parse."""
    if array.dtype.kind not in "OUS":
        return []
    return [np.array([cut(text) for text in array.flat], object).reshape(array.shape)]


def _empty(array: Array) -> list[Array]:
    return _resized(array, lambda size: 0) + _of_bytes(array, lambda text: text[:0])


def _cut_short(array: Array) -> list[Array]:
    return _resized(array, lambda size: size // 2) + _of_bytes(array, lambda text: text[: len(text) // 2])


def _wrong_shape(array: Array) -> list[Array]:
    return [*_resized(array, lambda size: size + 1), array[np.newaxis], np.resize(array, ())]


def _wrong_type(array: Array) -> list[Array]:
    return [np.zeros(array.shape, np.int32 if array.dtype == np.float32 else np.float32)]


def _on_unfit_inputs(spoil: Callable[[Array], list[Array]], ort: Runtime, settings: Settings) -> Steps:
    """Spoils each input alone, and then all in the same way, as inputs often must agree with each other."""
    with subject(ort, settings) as model, model.session(arena=False) as session:
        feeds = model.feeds(session)
        model.run(session, feeds)
        spoilt = {name: spoil(value) for name, value in feeds.items() if isinstance(value, np.ndarray)}
        changes = [{name: value} for name, values in spoilt.items() for value in values]
        if len(spoilt) > 1:
            changes += [
                dict(zip(spoilt, values, strict=True)) for values in zip(*spoilt.values(), strict=False)
            ]
        if not changes:
            raise UnsupportedError("the model has no tensor input that can be changed in this way")

        def step() -> None:
            for change in changes:
                with suppress(OrtError):
                    session.run(feeds | change)

        yield step


UNFIT_INPUTS: dict[str, Callable[..., object]] = {
    "input-empty": functools.partial(_on_unfit_inputs, _empty),
    "input-cut-short": functools.partial(_on_unfit_inputs, _cut_short),
    "input-wrong-shape": functools.partial(_on_unfit_inputs, _wrong_shape),
    "input-wrong-type": functools.partial(_on_unfit_inputs, _wrong_type),
}
