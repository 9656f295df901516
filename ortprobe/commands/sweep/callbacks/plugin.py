"""The sweep's own provider plug-in: its provider, its factory and its registration. Each kernel is a copy."""

from __future__ import annotations

import ctypes
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ortprobe.api.allocator import handed_over, plugin_library, plugin_path
from ortprobe.api.ffi import address
from ortprobe.commands.sweep.callbacks import device
from ortprobe.commands.sweep.callbacks.bench import Bench, copy_input, copying_operator
from ortprobe.commands.sweep.callbacks.device import PROVIDER, Given, Struct, find, version
from ortprobe.errors import InconclusiveError, OrtError, UnsupportedError

COMPATIBILITY = "compiled by the plug-in of ortprobe"

_COMPILED = ("Abs", "Mul", "EPContext")


@dataclass(frozen=True)
class Mode:
    """What kind of plug-in it is."""

    has_kernels: bool = False
    has_device: bool = True
    prefers_nhwc: bool = False
    captures_graphs: bool = False
    writes_context: bool = False


def texts(bench: Bench) -> dict[str, Any]:
    """The C strings that callbacks return. For `Bench.once`."""
    words = {"name": device.PROVIDER, "vendor": "ortprobe", "version": "1.0.0", "compiled": COMPATIBILITY}
    return {key: bench.ffi.new("char[]", text.encode()) for key, text in words.items()}


class CompiledNode(Struct):
    C_TYPE = "OrtNodeComputeInfo"

    def CreateState(self, context: Any, out: Any) -> None:
        self.api.NodeComputeContext_NodeName(context)
        out[0] = Given(self.bench).pointer

    def Compute(self, state: Any, context: Any) -> None:
        copy_input(self.bench, context)

    def ReleaseState(self, state: Any) -> None:
        if state:
            find(self.bench, state).Release()


class Profiler(Struct):
    C_TYPE = "OrtEpProfilerImpl"

    def StartProfiling(self, offset: int) -> None:
        pass

    def StartEvent(self, number: int) -> None:
        pass

    def StopEvent(self, number: int, event: Any) -> None:
        pass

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

    def __init__(self, bench: Bench, mode: Mode) -> None:
        super().__init__(bench)
        self._mode = mode
        self._has_run = False

    def GetName(self) -> Any:
        return self.bench.once(texts)["name"]

    def GetCapability(self, graph: Any, support: Any) -> None:
        api = self.api
        fusion = self.ffi.new("OrtNodeFusionOptions*", [version(self.bench), False])
        for node in api.Graph_GetNodes(graph, api.Graph_GetNumNodes(graph)):
            if self._mode.has_kernels:
                if api.EpGraphSupportInfo_LookUpKernel(support, node):
                    api.EpGraphSupportInfo_AddSingleNode(support, node)
            elif api.Node_GetOperatorType(node) in _COMPILED:
                api.EpGraphSupportInfo_AddNodesToFuse(support, [node], fusion)

    def Compile(self, graphs: Any, fused: Any, count: int, compiled: Any, context_nodes: Any) -> None:
        for index in range(count):
            compiled[index] = CompiledNode(self.bench).pointer
            if self._mode.writes_context:
                context_nodes[index] = handed_over(self._context_node(fused[index]))

    def ReleaseNodeComputeInfos(self, compiled: Any, count: int) -> None:
        for index in range(count):
            find(self.bench, compiled[index]).Release()

    def GetKernelRegistry(self, out: Any) -> None:
        out[0] = self.bench.once(device.registry) if self._mode.has_kernels else self.ffi.NULL

    def GetPreferredDataLayout(self, out: Any) -> None:
        out[0] = self.api.OrtEpDataLayout_NHWC if self._mode.prefers_nhwc else self.api.OrtEpDataLayout_NCHW

    def ShouldConvertDataLayoutForOp(self, domain: Any, operator: Any, layout: int, out: Any) -> None:
        out[0] = 0

    def SetDynamicOptions(self, keys: Any, values: Any, count: int) -> None:
        pass

    def OnRunStart(self, run_options: Any) -> None:
        pass

    def OnRunEnd(self, run_options: Any, sync_stream: bool) -> None:
        self._has_run = True

    def CreateAllocator(self, memory_info: Any, out: Any) -> None:
        out[0] = device.create_allocator(self.bench, memory_info)

    def CreateSyncStreamForDevice(self, memory_device: Any, out: Any) -> None:
        out[0] = device.Stream(self.bench).pointer

    def GetCompiledModelCompatibilityInfo(self, graph: Any) -> Any:
        return self.bench.once(texts)["compiled"]

    def IsConcurrentRunSupported(self, out: Any) -> None:
        out[0] = True

    def Sync(self) -> None:
        pass

    def CreateProfiler(self, out: Any) -> None:
        out[0] = Profiler(self.bench).pointer

    def IsGraphCaptureEnabled(self) -> bool:
        return self._mode.captures_graphs

    def IsGraphCaptured(self, annotation: int) -> bool:
        return self._has_run

    def ReplayGraph(self, annotation: int) -> None:
        pass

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
                self.bench.own(api.CreateOpAttr(name, text, len(text), api.ORT_OP_ATTR_STRING), unless_taken)
                for name, text in (("source", device.PROVIDER), ("ep_cache_context", "copy"))
            ]
            name = api.Node_GetName(fused)
            node = api.CreateNode("EPContext", "com.microsoft", name, inputs, outputs, attributes)
            unless_taken.pop_all()
        return node


ENTRY_POINTS = ("CreateEpFactories", "ReleaseEpFactory")


class Factory(Struct):
    C_TYPE = "OrtEpFactory"

    def __init__(self, bench: Bench, mode: Mode) -> None:
        super().__init__(bench)
        self._mode = mode

    def GetName(self) -> Any:
        return self.bench.once(texts)["name"]

    def GetVendor(self) -> Any:
        return self.bench.once(texts)["vendor"]

    def GetVersion(self) -> Any:
        return self.bench.once(texts)["version"]

    def GetVendorId(self) -> int:
        return device.VENDOR_ID

    def GetSupportedDevices(self, hardware: Any, count: int, out: Any, room: int, out_count: Any) -> None:
        api = self.api
        cpu = next(each for each in hardware[0:count] if api.HardwareDevice_Type(each) == 0)
        out[0], out_count[0] = handed_over(api.CreateEpDevice(self.pointer, cpu, None, None)), 1
        for info in self.bench.once(device.memory_infos) if self._mode.has_device else ():
            api.EpDevice_AddAllocatorInfo(out[0], info)

    def CreateEp(self, hardware: Any, metadata: Any, count: int, options: Any, logger: Any, out: Any) -> None:
        out[0] = Provider(self.bench, self._mode).pointer

    def ReleaseEp(self, provider: Any) -> None:
        find(self.bench, provider).Release()

    def ValidateCompiledModelCompatibilityInfo(self, hardware: Any, count: int, info: Any, out: Any) -> None:
        out[0] = self.api.OrtCompiledModelCompatibility_EP_SUPPORTED_OPTIMAL

    def CreateAllocator(self, memory_info: Any, options: Any, out: Any) -> None:
        out[0] = device.create_allocator(self.bench, memory_info)

    def ReleaseAllocator(self, allocator: Any) -> None:
        device.release_allocator(self.bench, allocator)

    def CreateDataTransfer(self, out: Any) -> None:
        out[0] = device.DataTransfer(self.bench).pointer if self._mode.has_device else self.ffi.NULL

    def IsStreamAware(self) -> bool:
        return self._mode.has_device

    def CreateSyncStreamForDevice(self, memory_device: Any, options: Any, out: Any) -> None:
        out[0] = device.Stream(self.bench).pointer

    def GetHardwareDeviceIncompatibilityDetails(self, hardware: Any, details: Any) -> None:
        reason = self.api.OrtDeviceEpIncompatibility_DRIVER_INCOMPATIBLE
        self.api.DeviceEpIncompatibilityDetails_SetDetails(details, reason, 1, "the driver is made up, too")

    def CreateExternalResourceImporterForDevice(self, ep_device: Any, out: Any) -> None:
        out[0] = device.Importer(self.bench, ep_device).pointer

    def GetNumCustomOpDomains(self, out: Any) -> None:
        out[0] = 1

    def GetCustomOpDomains(self, out: Any, count: int) -> None:
        out[0] = self.bench.once(copying_operator)

    def InitGraphicsInterop(self, ep_device: Any, config: Any) -> None:
        pass

    def DeinitGraphicsInterop(self, ep_device: Any) -> None:
        pass


class _Library:
    """The two functions that the library's file forwards to. `mode` is that of the next factory."""

    def __init__(self, bench: Bench) -> None:
        self.mode = Mode()
        self._bench = bench
        self._create = bench.c_function("CreateEpApiFactoriesFn", self._create_factories, ENTRY_POINTS[0])
        self._release = bench.ffi.callback("ReleaseEpApiFactoryFn", self._release_factory)
        forward_entry_points(self._create, self._release)

    def _create_factories(self, name: Any, base: Any, logger: Any, out: Any, room: int, count: Any) -> None:
        out[0], count[0] = Factory(self._bench, self.mode).pointer, 1

    def _release_factory(self, factory: Any) -> Any:
        """Even when it fails it releases the factory, which would otherwise be the plug-in's own leak."""
        bench = self._bench
        find(bench, factory).Release()
        return bench.status("it fails on purpose") if bench.strikes(ENTRY_POINTS[1]) else bench.ffi.NULL


def _check_undone(bench: Bench, before: list[Any]) -> None:
    """A device that stays listed has been freed, and what later uses do with it would be left to chance."""
    for ep_device in bench.api.GetEpDevices(bench.env):
        if ep_device not in before:
            bench.api.EpDevice_Device(ep_device)  # as a program would, which the tracer reports
            raise InconclusiveError("a registration failed, and GetEpDevices still lists its freed device")


def register(bench: Bench, mode: Mode) -> Any:
    """Registers the plug-in until the use ends, and gives its `OrtEpDevice*`."""
    api, ort = bench.api, bench.ort
    if not ort.has("CreateKernelRegistry" if mode.has_kernels else "EpGraphSupportInfo_AddNodesToFuse"):
        kind = "have kernels" if mode.has_kernels else "run nodes"
        raise UnsupportedError(f"a provider plug-in cannot {kind} in ONNX Runtime {ort.version}")
    bench.once(_Library).mode = mode
    before = api.GetEpDevices(bench.env)
    try:
        api.RegisterExecutionProviderLibrary(bench.env, PROVIDER, plugin_path())
    except OrtError:
        _check_undone(bench, before)
        raise
    bench.stack.callback(api.UnregisterExecutionProviderLibrary, bench.env, PROVIDER)
    for ep_device in api.GetEpDevices(bench.env):
        if api.EpDevice_EpName(ep_device) == PROVIDER:
            return ep_device
    raise InconclusiveError("the runtime registered the sweep's plug-in, but does not list its device")


def forward_entry_points(create: Any, release: Any) -> None:
    """Makes the library's `CreateEpFactories` and `ReleaseEpFactory` call these C function pointers."""
    for name, function in (("ortprobe_plugin_create", create), ("ortprobe_plugin_release", release)):
        ctypes.c_void_p.in_dll(plugin_library(), name).value = address(function)
