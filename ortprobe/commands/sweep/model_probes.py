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
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortprobe.api.session import Session
from ortprobe.api.values import create_feeds
from ortprobe.commands.sweep import models
from ortprobe.errors import OrtError, UnsupportedError
from ortprobe.probes.fixture import Steps, Subject, environment, subject
from ortprobe.probes.settings import Settings
from ortprobe.runtime import Runtime

_WORKERS = 2
_SIZE = 128  # large enough for a matrix product to be shared among threads


@dataclasses.dataclass
class _Runs:
    """Holds the `session` and run `options` of the plain runs that follow a feature."""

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


_Switch = Callable[[_Runs], None]  # turns a feature on and off, and opens the lasting session
_Setter = Callable[[_Runs, Any], None]  # changes the options of a session or of a run


def _profiling(runs: _Runs) -> None:
    runs.open(lambda options: runs.api.EnableProfiling(options, runs.folder / "profile"))
    allocator = runs.api.GetAllocatorWithDefaultOptions()
    runs.api.AllocatorFree(allocator, runs.api.SessionEndProfiling(runs.session.handle, allocator))


def _set(function: str, *arguments: Any) -> _Setter:
    """Returns a setter that makes this call. A `Path` is put into the probe's folder."""

    def setter(runs: _Runs, options: Any) -> None:
        values = (runs.folder / each if isinstance(each, Path) else each for each in arguments)
        getattr(runs.api, function)(options, *values)

    return setter


def _verbose(runs: _Runs, options: Any) -> None:
    runs.api.SetUserLoggingFunction(options, lambda *message: None, None)
    runs.api.SetSessionLogSeverityLevel(options, runs.api.ORT_LOGGING_LEVEL_VERBOSE)


def _parallel(runs: _Runs, options: Any) -> None:
    runs.api.SetSessionExecutionMode(options, runs.api.ORT_PARALLEL)
    runs.api.SetInterOpNumThreads(options, _WORKERS)


def _run_option(on: _Setter, off: _Setter, *, arena: bool = False) -> _Switch:
    """Turns a feature on for one run."""

    def switch(runs: _Runs) -> None:
        runs.open(arena=arena)
        on(runs, runs.options)
        with suppress(OrtError):
            runs.run()
        off(runs, runs.options)

    return switch


def _session_option(on: _Setter, *off: _Setter) -> _Switch:
    """Turns a feature on in an earlier session. With `off`, it goes on and off again in the lasting one."""

    def switch(runs: _Runs) -> None:
        with (
            suppress(OrtError),  # a provider may refuse the feature
            runs.model.session(arena=False, configure=functools.partial(on, runs)) as session,
        ):
            session.run(runs.model.feeds(session))
        runs.open(lambda options: [setter(runs, options) for setter in (on, *off) if off])

    return switch


def _binding(runs: _Runs) -> None:
    api = runs.api
    runs.open()
    with runs.ort.releasing(api.CreateIoBinding(runs.session)) as binding:
        for name, value in runs.inputs.items():
            api.BindInput(binding, name, value)
        for name in runs.outputs:
            api.BindOutputToDevice(binding, name, api.AllocatorGetInfo(api.GetAllocatorWithDefaultOptions()))
        api.RunWithBinding(runs.session, runs.options, binding)


def _shared_allocator(runs: _Runs) -> None:
    api = runs.api
    memory = api.AllocatorGetInfo(api.GetAllocatorWithDefaultOptions())
    api.CreateAndRegisterAllocator(runs.env, memory, None)
    runs.open(lambda options: api.AddSessionConfigEntry(options, "session.use_env_allocators", "1"))
    api.UnregisterAllocator(runs.env, memory)


def _adapter(runs: _Runs) -> None:
    api, plain = runs.api, runs.options
    runs.open()
    with (
        runs.ort.releasing(api.CreateLoraAdapterFromArray(models.adapter(), None)) as adapter,
        runs.ort.releasing(api.CreateRunOptions()) as runs.options,
    ):
        api.RunOptionsAddActiveLoraAdapter(runs.options, adapter)
        with suppress(OrtError):  # only a model with an input of the adapter's name takes it
            runs.run()
    runs.options = plain


def _workload_type(runs: _Runs) -> None:
    runs.open()
    for value in ("Efficient", "Default"):
        with suppress(OrtError):
            runs.api.SetEpDynamicOptions(runs.session.handle, ["ep.dynamic.workload_type"], [value])
        runs.run()


_PROFILE = Path("profile")
_SHRINK = ("AddRunConfigEntry", "memory.enable_memory_arena_shrinkage")
_NO_SYNC = ("AddRunConfigEntry", "disable_synchronize_execution_providers")
_CANCEL, _DETERMINISTIC = "SessionOptionsSetLoadCancellationFlag", "SetDeterministicCompute"
_SEQUENTIAL, _FATAL = 0, 4

_FEATURES: dict[str, _Switch] = {
    "profiling": _profiling,
    "run-profiling": _run_option(
        _set("RunOptionsEnableProfiling", _PROFILE), _set("RunOptionsDisableProfiling")
    ),
    "terminate": _run_option(_set("RunOptionsSetTerminate"), _set("RunOptionsUnsetTerminate")),
    "run-tag": _run_option(_set("RunOptionsSetRunTag", "on the heap" * 4), _set("RunOptionsSetRunTag", "")),
    "arena-shrinkage": _run_option(_set(*_SHRINK, "cpu:0"), _set(*_SHRINK, ""), arena=True),
    "no-synchronization": _run_option(_set(*_NO_SYNC, "1"), _set(*_NO_SYNC, "0")),
    "binding": _binding,
    "shared-allocator": _shared_allocator,
    "adapter": _adapter,
    "workload-type": _workload_type,
    "profiled-session": _session_option(_set("EnableProfiling", _PROFILE), _set("DisableProfiling")),
    "arena": _session_option(_set("EnableCpuMemArena"), _set("DisableCpuMemArena")),
    "memory-pattern": _session_option(_set("EnableMemPattern"), _set("DisableMemPattern")),
    "parallel-execution": _session_option(_parallel, _set("SetSessionExecutionMode", _SEQUENTIAL)),
    "deterministic-compute": _session_option(_set(_DETERMINISTIC, True), _set(_DETERMINISTIC, False)),
    "load-cancellation": _session_option(_set(_CANCEL, True), _set(_CANCEL, False)),
    "verbose-logging": _session_option(_verbose, _set("SetSessionLogSeverityLevel", _FATAL)),
    "saved-model": _session_option(_set("SetOptimizedModelFilePath", Path("optimized.onnx"))),
}


def _after_feature(switch: _Switch, ort: Runtime, settings: Settings) -> Steps:
    """Turns a feature on and off, then repeats plain runs on several threads, to show what it left."""
    together = threading.Barrier(_WORKERS)  # also makes each worker take exactly one task
    with environment(ort, settings) as env, ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ortprobe-")))
        (folder / "wide.onnx").write_bytes(models.wide(_SIZE))
        model = Subject(ort, settings, settings.models[0] if settings.models else folder / "wide.onnx")
        model.check_provider()
        runs = _Runs(ort, stack, env, model, folder)
        switch(runs)

        def run(worker: int) -> None:
            together.wait()
            runs.run()

        def step() -> None:
            runs.run()
            list(pool.map(run, range(_WORKERS)))

        with ThreadPoolExecutor(_WORKERS) as pool:
            list(pool.map(lambda worker: together.wait(), range(_WORKERS)))  # starts the threads
            yield step


AFTER_FEATURES: dict[str, Callable[..., object]] = {
    f"after-{name}": functools.partial(_after_feature, switch) for name, switch in _FEATURES.items()
}


def _resized(array: NDArray[Any], size: Callable[[int], int]) -> list[NDArray[Any]]:
    """Resizes the array along each axis in turn."""
    shape = array.shape
    return [np.resize(array, (*shape[:axis], size(n), *shape[axis + 1 :])) for axis, n in enumerate(shape)]


def _with_strings_cut(array: NDArray[Any], cut: Callable[[Any], Any]) -> list[NDArray[Any]]:
    """Cuts each string, which may hold data of its own, such as a document for an operator to parse."""
    if array.dtype.kind not in "OUS":
        return []
    return [np.array([cut(text) for text in array.flat], object).reshape(array.shape)]


def _empty(array: NDArray[Any]) -> list[NDArray[Any]]:
    return _resized(array, lambda size: 0) + _with_strings_cut(array, lambda text: text[:0])


def _cut_short(array: NDArray[Any]) -> list[NDArray[Any]]:
    return _resized(array, lambda size: size // 2) + _with_strings_cut(
        array, lambda text: text[: len(text) // 2]
    )


def _wrong_shape(array: NDArray[Any]) -> list[NDArray[Any]]:
    return [*_resized(array, lambda size: size + 1), array[np.newaxis], np.resize(array, ())]


def _wrong_type(array: NDArray[Any]) -> list[NDArray[Any]]:
    return [np.zeros(array.shape, np.int32 if array.dtype == np.float32 else np.float32)]


def _on_unfit_inputs(
    spoil: Callable[[NDArray[Any]], list[NDArray[Any]]], ort: Runtime, settings: Settings
) -> Steps:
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
