"""The plug-in's kernel registry, and the kernels in it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ortprobe.api.plugin_library import handed_over
from ortprobe.commands.sweep.probes.callbacks.bench import Bench
from ortprobe.commands.sweep.probes.callbacks.models import ONES
from ortprobe.commands.sweep.probes.callbacks.plugin.structs import Struct
from ortprobe.commands.sweep.probes.callbacks.sessions import copy_input, copy_tensor, data
from ortprobe.errors import OrtError
from ortprobe.inputs.onnx.writer import FLOAT

PROVIDER = "OrtprobeExecutionProvider"

_LAST_OPSET = 99
_OPERATORS = ("Abs", "Mul", "MemcpyFromHost", "MemcpyToHost", "If", "Loop", "Scan")
_HOST_INPUTS = {"MemcpyFromHost": [0], "If": [0], "Loop": [0, 1]}
_HOST_OUTPUTS = {"MemcpyToHost": [0]}


class Kernel(Struct):
    C_TYPE = "OrtKernelImpl"

    def Compute(self, context: Any) -> None:
        copy_input(self.bench, context)

    def PrePackWeight(self, tensor: Any, index: int, allocator: Any, cache: Any, is_packed: Any) -> None:
        """Packs only what it can share, which leaves ORT to free it."""
        api = self.api
        is_packed[0] = False
        on_host = (
            api.MemoryInfoGetDeviceType(api.AllocatorGetInfo(allocator)) == api.OrtMemoryInfoDeviceType_CPU
        )
        if cache and on_host:
            block = api.AllocatorAlloc(allocator, len(ONES))
            self.ffi.memmove(block, ONES, len(ONES))
            try:
                api.SharedPrePackedWeightCache_StoreWeightData(cache, [block], [len(ONES)])
            except OrtError:
                api.AllocatorFree(allocator, block)
                raise
            is_packed[0] = True

    def SetSharedPrePackedWeight(self, buffers: Any, sizes: Any, count: int, index: int) -> None:
        pass


class LoopHelper(Struct):
    C_TYPE = "OrtLoopKernelHelper"

    def ConcatOutput(self, stream: Any, parts: Any, count: int, output: Any, size: int) -> None:
        for index in range(count if output else 0):
            target = self.ffi.cast("char*", output) + index * size // count
            self.ffi.memmove(target, data(self.bench, parts[index]), size // count)


class ScanHelper(Struct):
    C_TYPE = "OrtScanKernelHelper"

    def Transpose(self, order: Any, axes: int, source: Any, stream: Any, target: Any) -> None:
        copy_tensor(self.bench, source, target)


def with_helper(helper: Struct, create: Callable[[Any, Any], Any], info: Any) -> Any:
    """A Loop or Scan kernel. It owns the helper only once it has been made."""
    try:
        return create(info, helper.pointer)
    except OrtError:
        helper.Release()
        raise


def create_kernel(bench: Bench, info: Any) -> Any:
    api = bench.api
    match api.KernelInfo_GetOperatorType(info):
        case "If":
            return handed_over(api.CreateIfKernel(info))
        case "Loop":
            return handed_over(with_helper(LoopHelper(bench), api.CreateLoopKernel, info))
        case "Scan":
            return handed_over(with_helper(ScanHelper(bench), api.CreateScanKernel, info))
    return Kernel(bench).pointer


def kernel_creator(bench: Bench) -> Any:
    """For `Bench.once`."""

    def create(state: Any, info: Any, out: Any) -> None:
        out[0] = create_kernel(bench, info)

    return bench.c_function("OrtKernelCreateFunc", create)


def describe(bench: Bench, stack: ExitStack, operator: str) -> Any:
    """An `OrtKernelDefBuilder*` that is ready to build."""
    api = bench.api
    builder = bench.own(api.CreateKernelDefBuilder(), stack)
    api.KernelDefBuilder_SetOperatorType(builder, operator)
    api.KernelDefBuilder_SetDomain(builder, "")
    api.KernelDefBuilder_SetSinceVersion(builder, 1, _LAST_OPSET)
    api.KernelDefBuilder_SetExecutionProvider(builder, PROVIDER)
    for index in _HOST_INPUTS.get(operator, ()):
        api.KernelDefBuilder_SetInputMemType(builder, index, api.OrtMemTypeCPUInput)
    for index in _HOST_OUTPUTS.get(operator, ()):
        api.KernelDefBuilder_SetOutputMemType(builder, index, api.OrtMemTypeCPUOutput)
    if operator == "Abs":
        api.KernelDefBuilder_AddTypeConstraint(builder, "T", [api.GetTensorDataType(FLOAT)])
    return builder


def registry(bench: Bench) -> Any:
    """For `Bench.once`."""
    api = bench.api
    made = bench.own(api.CreateKernelRegistry(), bench.lasting)
    with ExitStack() as stack:
        for operator in _OPERATORS:
            definition = bench.own(api.KernelDefBuilder_Build(describe(bench, stack, operator)), stack)
            api.KernelRegistry_AddKernel(made, definition, bench.once(kernel_creator), None)
    return made
