"""Scenarios in which a program uses a provider plug-in. Between them, they reach each of its callbacks.

Each public function is a scenario, and gives a probe its name.
"""

from __future__ import annotations

import json
from typing import Any

from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.callbacks.device import PROVIDER, version
from ortprobe.commands.sweep.callbacks.harness import Harness, Scenario
from ortprobe.commands.sweep.callbacks.plugin import (
    COMPATIBILITY,
    ENTRY_POINTS,
    PluginMode,
    plugin_options,
    plugin_session,
    register,
)
from ortprobe.commands.sweep.callbacks.queries import query
from ortprobe.commands.sweep.callbacks.registration import unloading
from ortprobe.inputs.models import FLOAT


def _shared_allocator(h: Harness, ep_device: Any) -> Any:
    api = h.api
    return api.GetSharedAllocator(h.env, api.EpDevice_MemoryInfo(ep_device, 0))


def registration(h: Harness) -> None:
    """Register the plug-in, ask about its device, and replace its shared allocator."""
    api, env, ep_device = h.api, h.env, register(h)
    api.GetModelCompatibilityForEpDevices([ep_device], COMPATIBILITY)
    allocator = api.CreateSharedAllocator(env, ep_device, 0, api.OrtDeviceAllocator, None)
    h.stack.callback(api.ReleaseSharedAllocator, env, ep_device, 0)
    h.own(api.AllocatorGetStats(allocator))
    if h.ort.has("GetHardwareDeviceEpIncompatibilityDetails"):
        hardware = api.EpDevice_Device(ep_device)
        query(h, h.own(api.GetHardwareDeviceEpIncompatibilityDetails(env, PROVIDER, hardware)))


def compiled_nodes(h: Harness) -> None:
    """Run a model that the plug-in compiles, directly and through a binding."""
    api, session = h.api, plugin_session(h, PluginMode(prefers_nhwc=True))
    h.watch("OrtNodeComputeInfo.Compute", lambda *arguments: None)
    h.run(session)
    api.SetEpDynamicOptions(session, ["key"], ["value"])
    binding, output = h.own(api.CreateIoBinding(session)), h.new_tensor()
    api.BindInput(binding, "x", h.new_tensor())
    api.BindOutput(binding, "y", output)
    api.SynchronizeBoundInputs(binding)
    api.RunWithBinding(session, None, binding)


def kernels(h: Harness) -> None:
    """Run a model with the plug-in's kernels on both sides of one of the CPU's."""
    h.watch("OrtKernelImpl.Compute", lambda *arguments: None)
    h.run(plugin_session(h, PluginMode(has_kernels=True), models.chain("Abs", "Relu", "Mul")))


def device_memory(h: Harness) -> None:
    """Have the device's allocator reserve a session's weights, and shrink it after a run."""
    session = plugin_session(h, PluginMode(), config={"session.use_device_allocator_for_initializers": 1})
    h.run_shrinking(session, "gpu:0")


def packed_weights(h: Harness) -> None:
    """Run kernels that pack their weights and share them."""
    mode = PluginMode(has_kernels=True, has_device=False)
    h.run(plugin_session(h, mode, models.chain("Mul", "Mul")))


def control_flow(h: Harness) -> None:
    """Run If, Loop and Scan on the plug-in."""
    h.run(plugin_session(h, PluginMode(has_kernels=True), models.control_flow()))


def two_streams(h: Harness) -> None:
    """Run two nodes on a stream each."""
    plan = h.folder / "streams.json"
    plan.write_text(
        json.dumps({"type": "DeviceBasedPartitioner", "streams": [["0"], ["y"]], "devices": ["1"] * 2})
    )
    config = {"session.node_partition_config_file": plan}
    h.run(plugin_session(h, PluginMode(has_kernels=True), config=config))


def profiling(h: Harness) -> None:
    """Profile a session with the plug-in's profiler."""
    h.require("CreateProfilingEvent")
    api, options = h.api, plugin_options(h, register(h))
    api.EnableProfiling(options, h.folder / "profile")
    session, allocator = h.new_session(models.ABS_MUL, options), api.GetAllocatorWithDefaultOptions()
    h.run(session)
    api.AllocatorFree(allocator, api.SessionEndProfiling(session, allocator))


def graph_capture(h: Harness) -> None:
    """Capture a graph and replay it."""
    api, session = h.api, plugin_session(h, PluginMode(captures_graphs=True))
    inputs, outputs = [h.new_tensor()], [h.new_tensor()]
    for _ in range(2):
        api.Run(session, None, ["x"], inputs, ["y"], outputs)
    if h.ort.has("SessionReleaseCapturedGraph"):
        api.SessionReleaseCapturedGraph(session, 0)


def streams(h: Harness) -> None:
    """Copy tensors to the device and back on the caller's own streams, and run on one."""
    api, ep_device = h.api, register(h)
    first, second = (h.own(api.CreateSyncStreamForEpDevice(ep_device, None)) for _ in range(2))
    there, back = h.new_tensor(_shared_allocator(h, ep_device)), h.new_tensor()
    api.CopyTensors(h.env, [h.new_tensor()], [there], first)
    api.CopyTensors(h.env, [there], [back], None)
    h.check_ones(back)
    query(h, first)
    api.SyncStream_GetHandle(first)
    api.GetSyncIdForLastWaitOnSyncStream(first, second)
    if h.ort.has("RunOptionsSetSyncStream"):
        session = h.new_session(models.ABS_MUL, plugin_options(h, ep_device))
        run_options = h.own(api.CreateRunOptions())
        api.RunOptionsSetSyncStream(run_options, first)
        h.run(session, run_options)


def interop(h: Harness) -> None:
    """Import memory and a semaphore from a graphics API, and use them."""
    h.require("ImportMemory")
    api, ffi, ep_device = h.api, h.ffi, register(h)
    if h.ort.has("InitGraphicsInteropForEpDevice"):
        config = ffi.new("OrtGraphicsInteropConfig*", [version(h), api.ORT_GRAPHICS_API_VULKAN])
        api.InitGraphicsInteropForEpDevice(ep_device, config)
        h.stack.callback(api.DeinitGraphicsInteropForEpDevice, ep_device)
    importer = h.own(api.CreateExternalResourceImporterForDevice(ep_device))
    query(h, importer)

    ones, shape = ffi.from_buffer(models.ONES), ffi.new("int64_t[]", [models.SIDE] * 2)
    source = ffi.new("OrtExternalMemoryDescriptor*", [version(h), 0, ones, len(ones)])
    layout = ffi.new("OrtExternalTensorDescriptor*", [version(h), FLOAT, shape, len(shape)])
    memory = h.own(api.ImportMemory(importer, source))
    h.check_ones(h.own(api.CreateTensorFromMemory(importer, memory, layout)))

    stream = h.own(api.CreateSyncStreamForEpDevice(ep_device, None))
    fence = ffi.new("OrtExternalSemaphoreDescriptor*", [version(h), 0, ones])
    semaphore = h.own(api.ImportSemaphore(importer, fence))
    api.SignalSemaphore(importer, semaphore, stream, 1)
    api.WaitSemaphore(importer, semaphore, stream, 1)


def compiled_model(h: Harness) -> None:
    """Have the plug-in compile a model into a file, and run that."""
    api, path = h.api, h.folder / "compiled.onnx"
    ep_device = register(h, PluginMode(writes_context=True))
    job = api.CreateModelCompilationOptionsFromSessionOptions(h.env, plugin_options(h, ep_device))
    h.own(job)
    path.unlink(missing_ok=True)
    api.ModelCompilationOptions_SetInputModelFromBuffer(job, models.ABS_MUL)
    api.ModelCompilationOptions_SetOutputModelPath(job, path)
    api.ModelCompilationOptions_SetEpContextEmbedMode(job, True)
    api.CompileModel(h.env, job)
    h.run(h.new_session(path, plugin_options(h, ep_device)))
    if h.ort.has("GetCompatibilityInfoFromModel"):
        allocator = api.GetAllocatorWithDefaultOptions()
        for name in (PROVIDER, "no such provider"):
            api.AllocatorFree(allocator, api.GetCompatibilityInfoFromModel(path, name, allocator))
            api.AllocatorFree(
                allocator, api.GetCompatibilityInfoFromModelBytes(path.read_bytes(), name, allocator)
            )


def selection(h: Harness) -> None:
    """Choose the plug-in through a selection policy of the program's."""

    def select(
        devices: Any, count: int, model: Any, runtime: Any, out: Any, room: int, out_count: Any, state: Any
    ) -> None:
        out[0], out_count[0] = ep_device, 1

    ep_device, options = register(h), h.new_options()
    delegate = h.c_function("EpSelectionDelegate", select)
    h.api.SessionOptionsSetEpSelectionPolicyDelegate(options, delegate, None)
    h.run(h.new_session(models.ABS_MUL, options))


# A probe of a failing callback first tries each scenario. It saves time to name the few that reach a struct.
SCENARIOS_OF: dict[str, tuple[Scenario, ...]] = {
    "OrtExternalResourceImporterImpl": (interop,),
    "OrtEpProfilerImpl": (profiling,),
    "OrtLoopKernelHelper": (control_flow,),
    "OrtScanKernelHelper": (control_flow,),
    "OrtKernelImpl": (kernels, packed_weights),
    "OrtKernelCreateFunc": (control_flow,),
    "OrtNodeComputeInfo": (compiled_nodes,),
    "OrtSyncNotificationImpl": (kernels, two_streams),
    "OrtSyncStreamImpl": (compiled_nodes, kernels, streams),
    "OrtEpFactory": (unloading, registration, streams, interop, compiled_model, selection),
    "EpSelectionDelegate": (selection,),
    **dict.fromkeys(ENTRY_POINTS, (unloading,)),
}
