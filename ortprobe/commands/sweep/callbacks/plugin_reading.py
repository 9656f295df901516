"""Scenarios in which a plug-in reads and builds graphs, kernel definitions, schemas, devices and events.

Each public function is a scenario, and gives a probe its name.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.callbacks import device
from ortprobe.commands.sweep.callbacks.device import version
from ortprobe.commands.sweep.callbacks.harness import Harness, copying_operator
from ortprobe.commands.sweep.callbacks.plugin import (
    Factory,
    PluginMode,
    plugin_options,
    plugin_session,
    register,
)
from ortprobe.commands.sweep.callbacks.queries import TOO_GREAT, handles, query
from ortprobe.errors import OrtError


def _read_graph(h: Harness, graph: Any) -> None:
    found = query(h, graph)
    values = handles(found, "Graph_GetInputs", "Graph_GetOutputs", "Graph_GetInitializers")
    nodes = handles(found, "Graph_GetNodes")
    for node in nodes:
        found = query(h, node, ["int"])
        values += handles(found, "Node_GetInputs", "Node_GetOutputs")
        for attribute in handles(found, "Node_GetAttributes"):
            query(h, attribute)
    for value in dict.fromkeys(values):
        query(h, value)
        if external := h.api.ValueInfo_GetExternalInitializerInfo(value):
            query(h, h.own(external))
    for part in (nodes[:1], nodes, []):
        h.release(h.attempt(h.api.Graph_GetGraphView, graph, part))


def graph_reading(h: Harness) -> None:
    """Read all of each graph that the plug-in is offered, and then which provider got each node."""
    api = h.api
    h.watch("OrtEp.GetCapability", lambda this, graph, support: _read_graph(h, graph))
    options = plugin_options(h, register(h), {"session.record_ep_graph_assignment_info": 1})
    if not h.ort.has("GetHardwareDeviceEpIncompatibilityDetails"):  # a factory cannot bring operators yet
        api.AddCustomOpDomain(options, h.once(copying_operator))
    session = h.new_session(models.write_varied(h.folder), options)
    for part in api.Session_GetEpGraphAssignmentInfo(session) if h.ort.has("EpAssignedNode_GetName") else ():
        for node in handles(query(h, part), "EpAssignedSubgraph_GetNodes"):
            query(h, node)


def wrong_claims(h: Harness) -> None:
    """Claim no node, and the same node twice."""

    def claim(this: Any, graph: Any, support: Any) -> None:
        (node,) = api.Graph_GetNodes(graph, 1)
        for nodes in ([], [node, node]):
            h.attempt(api.EpGraphSupportInfo_AddNodesToFuse, support, nodes, None)

    api = h.api
    h.watch("OrtEp.GetCapability", claim)
    with suppress(OrtError):
        plugin_session(h, PluginMode(), models.chain("Abs"))


def kernel_reading(h: Harness) -> None:
    """Read the info and the context of a plug-in's kernel, and make control flow of a node that has none."""

    def read_info(state: Any, info: Any, out: Any) -> None:
        query(h, info)
        for helper, create in (
            (device.LoopHelper, h.api.CreateLoopKernel),
            (device.ScanHelper, h.api.CreateScanKernel),
        ):
            with suppress(OrtError):
                h.release(device.with_helper(helper(h), create, info))

    h.watch("OrtKernelCreateFunc", read_info)
    h.watch("OrtKernelImpl.Compute", lambda this, context: query(h, context))
    h.run(plugin_session(h, PluginMode(has_kernels=True), models.chain("Mul")))


def unused_kernels(h: Harness) -> None:
    """Make If, Loop and Scan kernels, and release them without giving them to ORT."""
    h.watch("OrtKernelCreateFunc", lambda state, info, out: _drop_kernel(h, info))
    plugin_session(h, PluginMode(has_kernels=True), models.control_flow())


def _drop_kernel(h: Harness, info: Any) -> None:
    h.api.ReleaseKernelImpl(device.create_kernel(h, info))


def kernel_definitions(h: Harness) -> None:
    """Build kernel definitions, read them, and add one to a registry twice."""
    api = h.api
    registry = h.own(api.CreateKernelRegistry())
    builder = device.describe(h, h.stack, "Abs")
    api.KernelDefBuilder_AddInputOutputAliases(builder, [0], [0])
    api.KernelDefBuilder_AddInputOutputMutableAliases(builder, [0], [0])
    h.attempt(api.KernelDefBuilder_AddTypeConstraint, builder, "T", [])
    h.attempt(api.KernelDefBuilder_AddInputOutputAliases, builder, [], [])
    h.attempt(api.KernelDefBuilder_AddInputOutputMutableAliases, builder, [], [])
    h.attempt(api.KernelDefBuilder_SetInputMemType, builder, TOO_GREAT, TOO_GREAT)
    h.attempt(api.KernelDefBuilder_SetOutputMemType, builder, TOO_GREAT, TOO_GREAT)
    h.attempt(api.GetTensorDataType, TOO_GREAT)
    definition = h.own(api.KernelDefBuilder_Build(builder))
    query(h, definition)
    api.KernelRegistry_AddKernel(registry, definition, h.once(device.kernel_creator), None)
    h.attempt(api.KernelRegistry_AddKernel, registry, definition, h.once(device.kernel_creator), None)


def schemas(h: Harness) -> None:
    """Read the schemas of operators, and ask for some that do not exist."""
    assert h.env  # which registers the schemas
    for name, opset, domain in (
        ("Mul", 13, ""),
        ("Loop", 13, ""),
        ("Mul", -1, ""),
        ("None", 13, "no.domain"),
    ):
        if schema := h.api.GetOpSchema(name, opset, domain):
            for constraint in handles(query(h, h.own(schema)), "OpSchema_GetTypeConstraint"):
                query(h, constraint)


def devices(h: Harness) -> None:
    """Describe hardware and memory as a factory does, and ask the plug-in's device all that it can answer."""
    api, ep_device = h.api, register(h)
    query(h, ep_device)
    own, pinned = map(api.MemoryInfo_GetMemoryDevice, h.once(device.memory_infos))
    query(h, own)
    api.MemoryDevice_AreEqual(pinned, api.Value_GetMemoryDevice(h.new_tensor()))

    pairs, hardware = h.own(api.CreateKeyValuePairs()), api.EpDevice_Device(ep_device)
    api.AddKeyValuePair(pairs, "key", "value")
    if h.ort.has("CreateHardwareDevice"):
        h.own(api.GetEnvConfigEntries())
        hardware = h.own(api.CreateHardwareDevice(api.OrtHardwareDeviceType_NPU, 1, 1, "ortprobe", pairs))
        for name in (device.PROVIDER, "no such provider"):
            h.own(h.attempt(api.GetHardwareDeviceEpIncompatibilityDetails, h.env, name, hardware))
    factory = Factory(h, PluginMode())
    h.stack.callback(factory.Release)
    unlisted = h.own(api.CreateEpDevice(factory.pointer, hardware, pairs, pairs))
    api.EpDevice_AddAllocatorInfo(unlisted, h.once(device.memory_infos)[0])


def wrong_devices(h: Harness) -> None:
    """Register unfit files, and ask a device for memory and copies that it does not have."""
    api, env, ep_device = h.api, h.env, register(h)
    (h.folder / "text.so").write_text("no library")
    on_cpu = h.new_tensor()
    h.attempt(api.RegisterExecutionProviderLibrary, env, "missing", h.folder / "missing.so")
    h.attempt(api.RegisterExecutionProviderLibrary, env, "text", h.folder / "text.so")
    h.attempt(api.UnregisterExecutionProviderLibrary, env, "no such provider")
    h.attempt(api.CreateSharedAllocator, env, ep_device, TOO_GREAT, api.OrtDeviceAllocator, None)
    h.attempt(api.CreateSharedAllocator, env, ep_device, 0, api.OrtArenaAllocator, None)
    h.attempt(api.ReleaseSharedAllocator, env, ep_device, TOO_GREAT)
    h.attempt(api.CopyTensors, env, [], [], None)
    h.attempt(api.CopyTensors, env, [h.new_tensor()], [on_cpu], None)
    h.attempt(api.GetModelCompatibilityForEpDevices, [], "")
    h.attempt(api.GetModelCompatibilityForEpDevices, api.GetEpDevices(env), "of several providers")


def wrong_imports(h: Harness) -> None:
    """Ask the CPU's device for streams and graphics, and import with a wrong version and type."""
    h.require("ImportMemory")
    api, ffi, ep_device = h.api, h.ffi, register(h)
    cpu = next(each for each in api.GetEpDevices(h.env) if each != ep_device)
    query(h, cpu)
    importer = h.own(api.CreateExternalResourceImporterForDevice(ep_device))
    for function, struct in (
        (api.ImportMemory, "OrtExternalMemoryDescriptor*"),
        (api.ImportSemaphore, "OrtExternalSemaphoreDescriptor*"),
    ):
        for fields in ([0, 0], [version(h), TOO_GREAT]):
            h.release(h.attempt(function, importer, ffi.new(struct, fields)))
    if h.ort.has("InitGraphicsInteropForEpDevice"):
        h.attempt(api.InitGraphicsInteropForEpDevice, cpu, ffi.new("OrtGraphicsInteropConfig*", [version(h)]))


def events(h: Harness) -> None:
    """Make profiling events and read them."""
    api = h.api
    for category in (api.OrtProfilingEventCategory_API, TOO_GREAT):
        with suppress(OrtError):
            event = api.CreateProfilingEvent(category, 1, 1, "event", 0, 1, ["key"], ["value"])
            query(h, h.own(event), ["key"])


def context_data(h: Harness) -> None:
    """Set a model's bytes and the callbacks for compiled data, and read them as a provider does."""
    api, options = h.api, h.own(h.api.CreateSessionOptions())
    api.SessionOptionsSetWeightlessSourceModelBuffer(options, models.ONES)
    api.SessionOptionsGetWeightlessSourceModelBuffer(options)
    if h.ort.has("SessionOptionsGetEpContextConfig"):
        api.SessionOptionsSetEpContextDataReadFunc(options, lambda *arguments: None, None)
        query(h, h.own(api.SessionOptionsGetEpContextConfig(options)))
        job = h.own(api.CreateModelCompilationOptionsFromSessionOptions(h.env, options))
        api.ModelCompilationOptions_SetEpContextDataWriteFunc(job, lambda *arguments: None, None)
