"""Switches a feature on, uses it, switches it off, and then repeats plain runs on several threads.

Whatever the feature left behind in the session, its threads or the process then shows as growth.
"""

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

from ortprobe.api.session.session import Session
from ortprobe.api.values.convert import create_feeds
from ortprobe.commands.sweep.probes import samples
from ortprobe.errors import OrtError
from ortprobe.probes.fixture import Steps, Subject, environment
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
        bench.ort.releasing(api.CreateLoraAdapterFromArray(samples.adapter(), None)) as adapter,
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


def _probe(switch: Callable[[_Bench], None], ort: Runtime, settings: Settings) -> Steps:
    together = threading.Barrier(_WORKERS)  # also makes each worker take exactly one task
    with environment(ort, settings) as env, ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ortprobe-")))
        (folder / "wide.onnx").write_bytes(samples.wide(_SIZE))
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


PROBES: dict[str, Callable[..., object]] = {
    f"after-{name}": functools.partial(_probe, switch) for name, switch in _FEATURES.items()
}
