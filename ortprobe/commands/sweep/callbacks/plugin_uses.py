"""What programs do with a provider plug-in. Between them, these reach each of its callbacks."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.callbacks.bench import (
    Bench,
    Use,
    check_ones,
    new_options,
    new_session,
    new_tensor,
    run,
    run_shrinking,
)
from ortprobe.commands.sweep.callbacks.device import PROVIDER, version
from ortprobe.commands.sweep.callbacks.plugin import COMPATIBILITY, ENTRY_POINTS, Mode, register
from ortprobe.commands.sweep.callbacks.queries import query
from ortprobe.inputs.models import FLOAT

_MODEL = models.chain("Abs", "Mul")


def plugin_options(bench: Bench, ep_device: Any, config: Mapping[str, object] | None = None) -> Any:
    options = new_options(bench, config)
    bench.api.SessionOptionsAppendExecutionProvider_V2(options, bench.env, [ep_device], ["key"], ["value"])
    return options


def plugin_session(
    bench: Bench, mode: Mode, model: bytes = _MODEL, config: Mapping[str, object] | None = None
) -> Any:
    return new_session(bench, model, plugin_options(bench, register(bench, mode), config))


def _shared_allocator(bench: Bench, ep_device: Any) -> Any:
    api = bench.api
    return api.GetSharedAllocator(bench.env, api.EpDevice_MemoryInfo(ep_device, 0))


def registration(bench: Bench) -> None:
    """Register the plug-in, ask about its device, and replace its shared allocator."""
    api, env, ep_device = bench.api, bench.env, register(bench, Mode())
    api.GetModelCompatibilityForEpDevices([ep_device], COMPATIBILITY)
    allocator = api.CreateSharedAllocator(env, ep_device, 0, api.OrtDeviceAllocator, None)
    bench.stack.callback(api.ReleaseSharedAllocator, env, ep_device, 0)
    bench.own(api.AllocatorGetStats(allocator))
    if bench.ort.has("GetHardwareDeviceEpIncompatibilityDetails"):
        hardware = api.EpDevice_Device(ep_device)
        query(bench, bench.own(api.GetHardwareDeviceEpIncompatibilityDetails(env, PROVIDER, hardware)))


def compiled_nodes(bench: Bench) -> None:
    """Run a model that the plug-in compiles, directly and through a binding."""
    api, session = bench.api, plugin_session(bench, Mode(prefers_nhwc=True))
    bench.watch("OrtNodeComputeInfo.Compute", lambda *arguments: None)
    run(bench, session)
    api.SetEpDynamicOptions(session, ["key"], ["value"])
    binding, output = bench.own(api.CreateIoBinding(session)), new_tensor(bench)
    api.BindInput(binding, "x", new_tensor(bench))
    api.BindOutput(binding, "y", output)
    api.SynchronizeBoundInputs(binding)
    api.RunWithBinding(session, None, binding)


def kernels(bench: Bench) -> None:
    """Run a model with the plug-in's kernels on both sides of one of the CPU's."""
    bench.watch("OrtKernelImpl.Compute", lambda *arguments: None)
    run(bench, plugin_session(bench, Mode(has_kernels=True), models.chain("Abs", "Relu", "Mul")))


def device_memory(bench: Bench) -> None:
    """Have the device's allocator reserve a session's weights, and shrink it after a run."""
    session = plugin_session(bench, Mode(), config={"session.use_device_allocator_for_initializers": 1})
    run_shrinking(bench, session, "gpu:0")


def packed_weights(bench: Bench) -> None:
    """Run kernels that pack their weights and share them."""
    mode = Mode(has_kernels=True, has_device=False)
    run(bench, plugin_session(bench, mode, models.chain("Mul", "Mul")))


def control_flow(bench: Bench) -> None:
    """Run If, Loop and Scan on the plug-in."""
    run(bench, plugin_session(bench, Mode(has_kernels=True), models.control_flow()))


def two_streams(bench: Bench) -> None:
    """Run two nodes on a stream each."""
    plan = bench.folder / "streams.json"
    plan.write_text(
        json.dumps({"type": "DeviceBasedPartitioner", "streams": [["0"], ["y"]], "devices": ["1"] * 2})
    )
    config = {"session.node_partition_config_file": plan}
    run(bench, plugin_session(bench, Mode(has_kernels=True), config=config))


def profiling(bench: Bench) -> None:
    """Profile a session with the plug-in's profiler."""
    bench.need("CreateProfilingEvent")
    api, options = bench.api, plugin_options(bench, register(bench, Mode()))
    api.EnableProfiling(options, bench.folder / "profile")
    session, allocator = new_session(bench, _MODEL, options), api.GetAllocatorWithDefaultOptions()
    run(bench, session)
    api.AllocatorFree(allocator, api.SessionEndProfiling(session, allocator))


def graph_capture(bench: Bench) -> None:
    """Capture a graph and replay it."""
    api, session = bench.api, plugin_session(bench, Mode(captures_graphs=True))
    inputs, outputs = [new_tensor(bench)], [new_tensor(bench)]
    for _ in range(2):
        api.Run(session, None, ["x"], inputs, ["y"], outputs)
    if bench.ort.has("SessionReleaseCapturedGraph"):
        api.SessionReleaseCapturedGraph(session, 0)


def streams(bench: Bench) -> None:
    """Copy tensors to the device and back on the caller's own streams, and run on one."""
    api, ep_device = bench.api, register(bench, Mode())
    first, second = (bench.own(api.CreateSyncStreamForEpDevice(ep_device, None)) for _ in range(2))
    there, back = new_tensor(bench, _shared_allocator(bench, ep_device)), new_tensor(bench)
    api.CopyTensors(bench.env, [new_tensor(bench)], [there], first)
    api.CopyTensors(bench.env, [there], [back], None)
    check_ones(bench, back)
    query(bench, first)
    api.SyncStream_GetHandle(first)
    api.GetSyncIdForLastWaitOnSyncStream(first, second)
    if bench.ort.has("RunOptionsSetSyncStream"):
        session = new_session(bench, _MODEL, plugin_options(bench, ep_device))
        run_options = bench.own(api.CreateRunOptions())
        api.RunOptionsSetSyncStream(run_options, first)
        run(bench, session, run_options)


def interop(bench: Bench) -> None:
    """Import memory and a semaphore from a graphics API, and use them."""
    bench.need("ImportMemory")
    api, ffi, ep_device = bench.api, bench.ffi, register(bench, Mode())
    if bench.ort.has("InitGraphicsInteropForEpDevice"):
        config = ffi.new("OrtGraphicsInteropConfig*", [version(bench), api.ORT_GRAPHICS_API_VULKAN])
        api.InitGraphicsInteropForEpDevice(ep_device, config)
        bench.stack.callback(api.DeinitGraphicsInteropForEpDevice, ep_device)
    importer = bench.own(api.CreateExternalResourceImporterForDevice(ep_device))
    query(bench, importer)

    ones, shape = ffi.from_buffer(models.ONES), ffi.new("int64_t[]", [models.SIDE] * 2)
    source = ffi.new("OrtExternalMemoryDescriptor*", [version(bench), 0, ones, len(ones)])
    layout = ffi.new("OrtExternalTensorDescriptor*", [version(bench), FLOAT, shape, len(shape)])
    memory = bench.own(api.ImportMemory(importer, source))
    check_ones(bench, bench.own(api.CreateTensorFromMemory(importer, memory, layout)))

    stream = bench.own(api.CreateSyncStreamForEpDevice(ep_device, None))
    fence = ffi.new("OrtExternalSemaphoreDescriptor*", [version(bench), 0, ones])
    semaphore = bench.own(api.ImportSemaphore(importer, fence))
    api.SignalSemaphore(importer, semaphore, stream, 1)
    api.WaitSemaphore(importer, semaphore, stream, 1)


def compiled_model(bench: Bench) -> None:
    """Have the plug-in compile a model into a file, and run that."""
    api, path = bench.api, bench.folder / "compiled.onnx"
    ep_device = register(bench, Mode(writes_context=True))
    job = api.CreateModelCompilationOptionsFromSessionOptions(bench.env, plugin_options(bench, ep_device))
    bench.own(job)
    path.unlink(missing_ok=True)
    api.ModelCompilationOptions_SetInputModelFromBuffer(job, _MODEL)
    api.ModelCompilationOptions_SetOutputModelPath(job, path)
    api.ModelCompilationOptions_SetEpContextEmbedMode(job, True)
    api.CompileModel(bench.env, job)
    run(bench, new_session(bench, path, plugin_options(bench, ep_device)))
    if bench.ort.has("GetCompatibilityInfoFromModel"):
        allocator = api.GetAllocatorWithDefaultOptions()
        for name in (PROVIDER, "no such provider"):
            api.AllocatorFree(allocator, api.GetCompatibilityInfoFromModel(path, name, allocator))
            api.AllocatorFree(
                allocator, api.GetCompatibilityInfoFromModelBytes(path.read_bytes(), name, allocator)
            )


def selection(bench: Bench) -> None:
    """Choose the plug-in through a selection policy of the program's."""

    def select(
        devices: Any, count: int, model: Any, runtime: Any, out: Any, room: int, out_count: Any, state: Any
    ) -> None:
        out[0], out_count[0] = ep_device, 1

    ep_device, options = register(bench, Mode()), new_options(bench)
    delegate = bench.c_function("EpSelectionDelegate", select)
    bench.api.SessionOptionsSetEpSelectionPolicyDelegate(options, delegate, None)
    run(bench, new_session(bench, _MODEL, options))


USES: tuple[Use, ...] = (
    registration,
    compiled_nodes,
    kernels,
    device_memory,
    packed_weights,
    control_flow,
    two_streams,
    profiling,
    graph_capture,
    streams,
    interop,
    compiled_model,
    selection,
)

# A probe of a failing callback first tries each use. It saves time to name the few that reach a struct.
USES_OF: dict[str, tuple[Use, ...]] = {
    "OrtExternalResourceImporterImpl": (interop,),
    "OrtEpProfilerImpl": (profiling,),
    "OrtLoopKernelHelper": (control_flow,),
    "OrtScanKernelHelper": (control_flow,),
    "OrtKernelImpl": (kernels, packed_weights),
    "OrtKernelCreateFunc": (control_flow,),
    "OrtNodeComputeInfo": (compiled_nodes,),
    "OrtSyncNotificationImpl": (kernels, two_streams),
    "OrtSyncStreamImpl": (compiled_nodes, kernels, streams),
    "OrtEpFactory": (registration, streams, interop, compiled_model, selection),
    "EpSelectionDelegate": (selection,),
    **dict.fromkeys(ENTRY_POINTS, (registration,)),
}
