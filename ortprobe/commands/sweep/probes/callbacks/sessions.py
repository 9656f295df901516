"""Sessions, tensors and kernels for the models of `models`. All that is made here ends with the use."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ortprobe.api.plugin_library import address
from ortprobe.commands.sweep.probes.callbacks.bench import FATAL, Bench
from ortprobe.commands.sweep.probes.callbacks.models import ONES, SIDE
from ortprobe.errors import InconclusiveError, OrtError
from ortprobe.inputs.onnx.embedded import DOMAIN, OPERATOR
from ortprobe.inputs.onnx.writer import FLOAT


def new_options(bench: Bench, config: Mapping[str, object] | None = None) -> Any:
    """Quiet, with one thread, with no arena to hide a leak, and with the nodes left as they are."""
    api = bench.api
    options = bench.own(api.CreateSessionOptions())
    api.SetSessionLogSeverityLevel(options, FATAL)
    api.SetIntraOpNumThreads(options, 1)
    api.DisableCpuMemArena(options)
    api.SetSessionGraphOptimizationLevel(options, api.ORT_DISABLE_ALL)
    for key, value in {"session.intra_op.allow_spinning": 0, **(config or {})}.items():
        api.AddSessionConfigEntry(options, key, str(value))
    return options


def new_session(bench: Bench, model: bytes | Path, options: Any) -> Any:
    create = bench.api.CreateSession if isinstance(model, Path) else bench.api.CreateSessionFromArray
    return bench.own(create(bench.env, model, options))


def new_tensor(bench: Bench, allocator: Any = None) -> Any:
    """Full of ones, in the memory of `allocator` or else of the CPU."""
    api = bench.api
    allocator = allocator or api.GetAllocatorWithDefaultOptions()
    tensor = bench.own(api.CreateTensorAsOrtValue(allocator, [SIDE, SIDE], FLOAT))
    bench.ffi.memmove(data(bench, tensor), ONES, len(ONES))
    return tensor


def run(bench: Bench, session: Any, run_options: Any = None) -> None:
    (output,) = bench.api.Run(session, run_options, ["x"], [new_tensor(bench)], ["y"])
    if output:
        check_ones(bench, bench.own(output))


def run_shrinking(bench: Bench, session: Any, device: str) -> None:
    run_options = bench.own(bench.api.CreateRunOptions())
    bench.api.AddRunConfigEntry(run_options, "memory.enable_memory_arena_shrinkage", device)
    with suppress(OrtError):  # some builds shrink only their own arenas
        run(bench, session, run_options)


def check_ones(bench: Bench, tensor: Any) -> None:
    if not bench.struck and bench.ffi.buffer(data(bench, tensor), len(ONES)) != ONES:
        raise InconclusiveError("a result is wrong, so the probe's callbacks were not used as it expects")


def data(bench: Bench, tensor: Any) -> Any:
    """The tensor's memory. ORT may pass on an allocator's NULL, and the probe must not crash on that."""
    pointer = bench.api.GetTensorMutableData(tensor)
    if not address(pointer):
        raise OrtError("GetTensorMutableData", bench.api.ORT_FAIL, "the tensor has no memory")
    return pointer


def shape(bench: Bench, tensor: Any) -> list[int]:
    api = bench.api
    info = api.GetTensorTypeAndShape(tensor)
    try:
        return list(api.GetDimensions(info, api.GetDimensionsCount(info)))
    finally:
        api.ReleaseTensorTypeAndShapeInfo(info)


def copy_tensor(bench: Bench, source: Any, target: Any) -> None:
    size = bench.api.GetTensorSizeInBytes(source) if bench.ort.has("GetTensorSizeInBytes") else len(ONES)
    bench.ffi.memmove(data(bench, target), data(bench, source), size)


def copy_input(bench: Bench, context: Any) -> None:
    """The work of every kernel here."""
    source = bench.api.KernelContext_GetInput(context, 0)
    copy_tensor(bench, source, bench.api.KernelContext_GetOutput(context, 0, shape(bench, source)))


def copying_operator(bench: Bench) -> Any:
    """The `OrtCustomOpDomain*` for the models' own operator. For `Bench.once`."""
    op = bench.ort.custom_op(DOMAIN, OPERATOR, lambda context: copy_input(bench, context), inputs=[FLOAT] * 2)
    bench.lasting.callback(op.close)
    return op.handle
