"""The plug-in's provider, which either compiles its nodes or has kernels for them."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ortprobe.api.plugin_library import handed_over
from ortprobe.commands.sweep.probes.callbacks.bench import Bench
from ortprobe.commands.sweep.probes.callbacks.plugin import device, kernels
from ortprobe.commands.sweep.probes.callbacks.plugin.structs import Given, Struct, find, version
from ortprobe.commands.sweep.probes.callbacks.sessions import copy_input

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
    words = {"name": kernels.PROVIDER, "vendor": "ortprobe", "version": "1.0.0", "compiled": COMPATIBILITY}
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
        out[0] = self.bench.once(kernels.registry) if self._mode.has_kernels else self.ffi.NULL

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
                for name, text in (("source", kernels.PROVIDER), ("ep_cache_context", "copy"))
            ]
            name = api.Node_GetName(fused)
            node = api.CreateNode("EPContext", "com.microsoft", name, inputs, outputs, attributes)
            unless_taken.pop_all()
        return node
