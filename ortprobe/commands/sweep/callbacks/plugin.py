"""The sweep's own provider plug-in: its provider, its factory and its registration. Each kernel is a copy."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortprobe.api.allocator import handed_over, plugin_library, plugin_path
from ortprobe.api.ffi import address
from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.callbacks import device
from ortprobe.commands.sweep.callbacks.device import PROVIDER, Struct, TrackedBlock, do_nothing, find, version
from ortprobe.commands.sweep.callbacks.harness import Harness, copying_operator
from ortprobe.errors import InconclusiveError, OrtError, UnsupportedError

COMPATIBILITY = "compiled by the plug-in of ortprobe"

_COMPILED = ("Abs", "Mul", "EPContext")


@dataclass(frozen=True)
class PluginMode:
    """What kind of plug-in it is."""

    has_kernels: bool = False
    has_device: bool = True
    prefers_nhwc: bool = False
    captures_graphs: bool = False
    writes_context: bool = False
    factories: int = 1


_PLAIN = PluginMode()


def texts(h: Harness) -> dict[str, Any]:
    """Makes the C strings that callbacks return. For `Harness.once`."""
    words = {"name": device.PROVIDER, "vendor": "ortprobe", "version": "1.0.0", "compiled": COMPATIBILITY}
    return {key: h.ffi.new("char[]", text.encode()) for key, text in words.items()}


class CompiledNode(Struct):
    C_TYPE = "OrtNodeComputeInfo"

    def CreateState(self, context: Any, out: Any) -> None:
        self.api.NodeComputeContext_NodeName(context)
        out[0] = TrackedBlock(self.h).pointer

    def Compute(self, state: Any, context: Any) -> None:
        self.h.copy_input(context)

    def ReleaseState(self, state: Any) -> None:
        if state:
            find(self.h, state).Release()


class Profiler(Struct):
    C_TYPE = "OrtEpProfilerImpl"
    StartProfiling = StartEvent = StopEvent = do_nothing

    def EndProfiling(self, container: Any) -> None:
        api = self.api
        event = api.CreateProfilingEvent(
            api.OrtProfilingEventCategory_KERNEL, 1, 1, "copy", 0, 1, ["a"], ["b"]
        )
        try:
            api.ProfilingEventsContainer_AddEvents(container, [event])
        finally:
            api.ReleaseProfilingEvent(event)


class Provider(Struct):
    C_TYPE = "OrtEp"
    SetDynamicOptions = OnRunStart = Sync = ReplayGraph = do_nothing

    def __init__(self, h: Harness, mode: PluginMode) -> None:
        super().__init__(h)
        self._mode = mode
        self._has_run = False

    def GetName(self) -> Any:
        return self.h.once(texts)["name"]

    def GetCapability(self, graph: Any, support: Any) -> None:
        api = self.api
        fusion = self.ffi.new("OrtNodeFusionOptions*", [version(self.h), False])
        for node in api.Graph_GetNodes(graph, api.Graph_GetNumNodes(graph)):
            if self._mode.has_kernels:
                if api.EpGraphSupportInfo_LookUpKernel(support, node):
                    api.EpGraphSupportInfo_AddSingleNode(support, node)
            elif api.Node_GetOperatorType(node) in _COMPILED:
                api.EpGraphSupportInfo_AddNodesToFuse(support, [node], fusion)

    def Compile(self, graphs: Any, fused: Any, count: int, compiled: Any, context_nodes: Any) -> None:
        for index in range(count):
            compiled[index] = CompiledNode(self.h).pointer
            if self._mode.writes_context:
                context_nodes[index] = handed_over(self._context_node(fused[index]))

    def ReleaseNodeComputeInfos(self, compiled: Any, count: int) -> None:
        for index in range(count):
            find(self.h, compiled[index]).Release()

    def GetKernelRegistry(self, out: Any) -> None:
        out[0] = self.h.once(device.registry) if self._mode.has_kernels else self.ffi.NULL

    def GetPreferredDataLayout(self, out: Any) -> None:
        out[0] = self.api.OrtEpDataLayout_NHWC if self._mode.prefers_nhwc else self.api.OrtEpDataLayout_NCHW

    def ShouldConvertDataLayoutForOp(self, domain: Any, operator: Any, layout: int, out: Any) -> None:
        out[0] = 0

    def OnRunEnd(self, run_options: Any, sync_stream: bool) -> None:
        self._has_run = True

    def CreateAllocator(self, memory_info: Any, out: Any) -> None:
        out[0] = device.create_allocator(self.h, memory_info)

    def CreateSyncStreamForDevice(self, memory_device: Any, out: Any) -> None:
        out[0] = device.SyncStream(self.h).pointer

    def GetCompiledModelCompatibilityInfo(self, graph: Any) -> Any:
        return self.h.once(texts)["compiled"]

    def IsConcurrentRunSupported(self, out: Any) -> None:
        out[0] = True

    def CreateProfiler(self, out: Any) -> None:
        out[0] = Profiler(self.h).pointer

    def IsGraphCaptureEnabled(self) -> bool:
        return self._mode.captures_graphs

    def IsGraphCaptured(self, annotation: int) -> bool:
        return self._has_run

    def GetGraphCaptureNodeAssignmentPolicy(self) -> Any:
        return self.api.OrtGraphCaptureNodeAssignmentPolicy_ALL_NODES_ON_EP

    def GetAvailableResource(self, out: Any) -> None:
        out.kind, out.value.total_bytes = self.api.OrtResourceCountKind_TotalBytes, 1 << 30

    def _context_node(self, fused: Any) -> Any:
        api = self.api
        inputs = map(api.GetValueInfoName, api.Node_GetInputs(fused, api.Node_GetNumInputs(fused)))
        outputs = map(api.GetValueInfoName, api.Node_GetOutputs(fused, api.Node_GetNumOutputs(fused)))
        with ExitStack() as unless_taken:
            attributes = [
                self.h.own(api.CreateOpAttr(name, text, len(text), api.ORT_OP_ATTR_STRING), unless_taken)
                for name, text in (("source", device.PROVIDER), ("ep_cache_context", "copy"))
            ]
            name = api.Node_GetName(fused)
            node = api.CreateNode("EPContext", "com.microsoft", name, inputs, outputs, attributes)
            unless_taken.pop_all()
        return node


ENTRY_POINTS = ("CreateEpFactories", "ReleaseEpFactory")


class Factory(Struct):
    C_TYPE = "OrtEpFactory"
    InitGraphicsInterop = DeinitGraphicsInterop = do_nothing

    def __init__(self, h: Harness, mode: PluginMode) -> None:
        super().__init__(h)
        self._mode = mode

    def GetName(self) -> Any:
        return self.h.once(texts)["name"]

    def GetVendor(self) -> Any:
        return self.h.once(texts)["vendor"]

    def GetVersion(self) -> Any:
        return self.h.once(texts)["version"]

    def GetVendorId(self) -> int:
        return device.VENDOR_ID

    def GetSupportedDevices(self, hardware: Any, count: int, out: Any, room: int, out_count: Any) -> None:
        api = self.api
        cpu = next(each for each in hardware[0:count] if api.HardwareDevice_Type(each) == 0)
        out[0], out_count[0] = handed_over(api.CreateEpDevice(self.pointer, cpu, None, None)), 1
        for info in self.h.once(device.memory_infos) if self._mode.has_device else ():
            api.EpDevice_AddAllocatorInfo(out[0], info)

    def CreateEp(self, hardware: Any, metadata: Any, count: int, options: Any, logger: Any, out: Any) -> None:
        out[0] = Provider(self.h, self._mode).pointer

    def ReleaseEp(self, provider: Any) -> None:
        find(self.h, provider).Release()

    def ValidateCompiledModelCompatibilityInfo(self, hardware: Any, count: int, info: Any, out: Any) -> None:
        out[0] = self.api.OrtCompiledModelCompatibility_EP_SUPPORTED_OPTIMAL

    def CreateAllocator(self, memory_info: Any, options: Any, out: Any) -> None:
        out[0] = device.create_allocator(self.h, memory_info)

    def ReleaseAllocator(self, allocator: Any) -> None:
        device.release_allocator(self.h, allocator)

    def CreateDataTransfer(self, out: Any) -> None:
        out[0] = device.DataTransfer(self.h).pointer if self._mode.has_device else self.ffi.NULL

    def IsStreamAware(self) -> bool:
        return self._mode.has_device

    def CreateSyncStreamForDevice(self, memory_device: Any, options: Any, out: Any) -> None:
        out[0] = device.SyncStream(self.h).pointer

    def GetHardwareDeviceIncompatibilityDetails(self, hardware: Any, details: Any) -> None:
        reason = self.api.OrtDeviceEpIncompatibility_DRIVER_INCOMPATIBLE
        self.api.DeviceEpIncompatibilityDetails_SetDetails(details, reason, 1, "the driver is made up, too")

    def CreateExternalResourceImporterForDevice(self, ep_device: Any, out: Any) -> None:
        out[0] = device.Importer(self.h, ep_device).pointer

    def GetNumCustomOpDomains(self, out: Any) -> None:
        out[0] = 1

    def GetCustomOpDomains(self, out: Any, count: int) -> None:
        out[0] = self.h.once(copying_operator)


class _EntryPoints:
    """The two functions that the library's file forwards to. `mode` is that of the next factory."""

    def __init__(self, h: Harness) -> None:
        self.mode = _PLAIN
        self._h = h
        self._create = h.c_function("CreateEpApiFactoriesFn", self._create_factories, ENTRY_POINTS[0])
        self._release = h.ffi.callback("ReleaseEpApiFactoryFn", self._release_factory)
        for name, function in (("create", self._create), ("release", self._release)):
            ctypes.c_void_p.in_dll(plugin_library(), f"ortprobe_plugin_{name}").value = address(function)

    def _create_factories(self, name: Any, base: Any, logger: Any, out: Any, room: int, count: Any) -> None:
        count[0] = self.mode.factories
        for index in range(count[0]):
            out[index] = Factory(self._h, self.mode).pointer

    def _release_factory(self, factory: Any) -> Any:
        """Releases the factory even when it must fail, or that would be the plug-in's own leak."""
        h = self._h
        find(h, factory).Release()
        return h.status("it fails on purpose") if h.should_fail(ENTRY_POINTS[1]) else h.ffi.NULL


def _check_undone(h: Harness, before: list[Any]) -> None:
    """Checks that a failed registration left no device listed. It would be freed memory."""
    for ep_device in h.api.GetEpDevices(h.env):
        if ep_device not in before:
            h.api.EpDevice_Device(ep_device)  # as a program would, which the tracer reports
            raise InconclusiveError("a registration failed, and GetEpDevices still lists its freed device")


def register(h: Harness, mode: PluginMode = _PLAIN, path: Path | None = None) -> Any:
    """Registers the plug-in until the scenario ends, and gives its `OrtEpDevice*`."""
    api, ort = h.api, h.ort
    if not ort.has("CreateKernelRegistry" if mode.has_kernels else "EpGraphSupportInfo_AddNodesToFuse"):
        kind = "have kernels" if mode.has_kernels else "run nodes"
        raise UnsupportedError(f"a provider plug-in cannot {kind} in ONNX Runtime {ort.version}")
    h.once(_EntryPoints).mode = mode
    before = api.GetEpDevices(h.env)
    try:
        api.RegisterExecutionProviderLibrary(h.env, PROVIDER, path or plugin_path())
    except OrtError:
        _check_undone(h, before)
        raise
    h.stack.callback(api.UnregisterExecutionProviderLibrary, h.env, PROVIDER)
    for ep_device in api.GetEpDevices(h.env):
        if api.EpDevice_EpName(ep_device) == PROVIDER:
            return ep_device
    raise InconclusiveError("the runtime registered the sweep's plug-in, but does not list its device")


def plugin_options(h: Harness, ep_device: Any, config: Mapping[str, object] | None = None) -> Any:
    options = h.new_options(config)
    h.api.SessionOptionsAppendExecutionProvider_V2(options, h.env, [ep_device], ["key"], ["value"])
    return options


def plugin_session(
    h: Harness, mode: PluginMode, model: bytes = models.ABS_MUL, config: Mapping[str, object] | None = None
) -> Any:
    return h.new_session(model, plugin_options(h, register(h, mode), config))
