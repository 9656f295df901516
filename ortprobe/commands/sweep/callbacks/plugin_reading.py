"""What a provider plug-in reads and builds: graphs, kernel definitions, schemas, devices and events."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ortprobe.api.allocator import plugin_path
from ortprobe.api.errors import must_fail
from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.callbacks import device
from ortprobe.commands.sweep.callbacks.bench import Bench, Use, copying_operator, new_session, new_tensor, run
from ortprobe.commands.sweep.callbacks.device import version
from ortprobe.commands.sweep.callbacks.plugin import Factory, Mode, register
from ortprobe.commands.sweep.callbacks.plugin_uses import plugin_options, plugin_session
from ortprobe.commands.sweep.callbacks.queries import TOO_GREAT, handles, query
from ortprobe.errors import OrtError


def _read_graph(bench: Bench, graph: Any) -> None:
    found = query(bench, graph)
    values = handles(found, "Graph_GetInputs", "Graph_GetOutputs", "Graph_GetInitializers")
    nodes = handles(found, "Graph_GetNodes")
    for node in nodes:
        found = query(bench, node, ["int"])
        values += handles(found, "Node_GetInputs", "Node_GetOutputs")
        for attribute in handles(found, "Node_GetAttributes"):
            query(bench, attribute)
    for value in dict.fromkeys(values):
        query(bench, value)
        if external := bench.api.ValueInfo_GetExternalInitializerInfo(value):
            query(bench, bench.own(external))
    for part in (nodes[:1], nodes, []):
        with suppress(OrtError):
            bench.release(bench.api.Graph_GetGraphView(graph, part))


def graph_reading(bench: Bench) -> None:
    """Read all of each graph that the plug-in is offered, and then which provider got each node."""
    api = bench.api
    bench.watch("OrtEp.GetCapability", lambda this, graph, support: _read_graph(bench, graph))
    options = plugin_options(bench, register(bench, Mode()), {"session.record_ep_graph_assignment_info": 1})
    if not bench.ort.has("GetHardwareDeviceEpIncompatibilityDetails"):  # a factory cannot bring operators yet
        api.AddCustomOpDomain(options, bench.once(copying_operator))
    session = new_session(bench, models.write_varied(bench.folder), options)
    for part in (
        api.Session_GetEpGraphAssignmentInfo(session) if bench.ort.has("EpAssignedNode_GetName") else ()
    ):
        for node in handles(query(bench, part), "EpAssignedSubgraph_GetNodes"):
            query(bench, node)


def wrong_claims(bench: Bench) -> None:
    """Claim no node, and the same node twice."""

    def claim(this: Any, graph: Any, support: Any) -> None:
        (node,) = api.Graph_GetNodes(graph, 1)
        for nodes in ([], [node, node]):
            with suppress(OrtError):
                api.EpGraphSupportInfo_AddNodesToFuse(support, nodes, None)

    api = bench.api
    bench.watch("OrtEp.GetCapability", claim)
    with suppress(OrtError):
        plugin_session(bench, Mode(), models.chain("Abs"))


def kernel_reading(bench: Bench) -> None:
    """Read the info and the context of a plug-in's kernel, and make control flow of a node that has none."""

    def read_info(state: Any, info: Any, out: Any) -> None:
        query(bench, info)
        for helper, create in (
            (device.LoopHelper, bench.api.CreateLoopKernel),
            (device.ScanHelper, bench.api.CreateScanKernel),
        ):
            with suppress(OrtError):
                bench.release(device.with_helper(helper(bench), create, info))

    bench.watch("OrtKernelCreateFunc", read_info)
    bench.watch("OrtKernelImpl.Compute", lambda this, context: query(bench, context))
    run(bench, plugin_session(bench, Mode(has_kernels=True), models.chain("Mul")))


def unused_kernels(bench: Bench) -> None:
    """Make If, Loop and Scan kernels, and release them without giving them to ORT."""
    bench.watch("OrtKernelCreateFunc", lambda state, info, out: _drop_kernel(bench, info))
    plugin_session(bench, Mode(has_kernels=True), models.control_flow())


def _drop_kernel(bench: Bench, info: Any) -> None:
    bench.api.ReleaseKernelImpl(device.create_kernel(bench, info))


def kernel_definitions(bench: Bench) -> None:
    """Build kernel definitions, read them, and add one to a registry twice."""
    api = bench.api
    registry = bench.own(api.CreateKernelRegistry())
    builder = device.describe(bench, bench.stack, "Abs")
    api.KernelDefBuilder_AddInputOutputAliases(builder, [0], [0])
    api.KernelDefBuilder_AddInputOutputMutableAliases(builder, [0], [0])
    for function, arguments in (
        (api.KernelDefBuilder_AddTypeConstraint, (builder, "T", [])),
        (api.KernelDefBuilder_AddInputOutputAliases, (builder, [], [])),
        (api.KernelDefBuilder_AddInputOutputMutableAliases, (builder, [], [])),
        (api.KernelDefBuilder_SetInputMemType, (builder, TOO_GREAT, TOO_GREAT)),
        (api.KernelDefBuilder_SetOutputMemType, (builder, TOO_GREAT, TOO_GREAT)),
        (api.GetTensorDataType, (TOO_GREAT,)),
    ):
        with suppress(OrtError):
            function(*arguments)
    definition = bench.own(api.KernelDefBuilder_Build(builder))
    query(bench, definition)
    api.KernelRegistry_AddKernel(registry, definition, bench.once(device.kernel_creator), None)
    with suppress(OrtError):
        api.KernelRegistry_AddKernel(registry, definition, bench.once(device.kernel_creator), None)


def schemas(bench: Bench) -> None:
    """Read the schemas of operators, and ask for some that do not exist."""
    assert bench.env  # which registers the schemas
    for name, opset, domain in (
        ("Mul", 13, ""),
        ("Loop", 13, ""),
        ("Mul", -1, ""),
        ("None", 13, "no.domain"),
    ):
        if schema := bench.api.GetOpSchema(name, opset, domain):
            for constraint in handles(query(bench, bench.own(schema)), "OpSchema_GetTypeConstraint"):
                query(bench, constraint)


def devices(bench: Bench) -> None:
    """Describe hardware and memory as a factory does, and ask the plug-in's device all that it can answer."""
    api, ep_device = bench.api, register(bench, Mode())
    query(bench, ep_device)
    own, pinned = map(api.MemoryInfo_GetMemoryDevice, bench.once(device.memory_infos))
    query(bench, own)
    api.MemoryDevice_AreEqual(pinned, api.Value_GetMemoryDevice(new_tensor(bench)))

    pairs, hardware = bench.own(api.CreateKeyValuePairs()), api.EpDevice_Device(ep_device)
    api.AddKeyValuePair(pairs, "key", "value")
    if bench.ort.has("CreateHardwareDevice"):
        bench.own(api.GetEnvConfigEntries())
        hardware = bench.own(api.CreateHardwareDevice(api.OrtHardwareDeviceType_NPU, 1, 1, "ortprobe", pairs))
        for name in (device.PROVIDER, "no such provider"):
            with suppress(OrtError):
                bench.own(api.GetHardwareDeviceEpIncompatibilityDetails(bench.env, name, hardware))
    factory = Factory(bench, Mode())
    bench.stack.callback(factory.Release)
    unlisted = bench.own(api.CreateEpDevice(factory.pointer, hardware, pairs, pairs))
    api.EpDevice_AddAllocatorInfo(unlisted, bench.once(device.memory_infos)[0])


def registered_twice(bench: Bench) -> None:
    """Register the plug-in again under the name that it has."""
    register(bench, Mode())
    with must_fail("a second registration"):
        bench.api.RegisterExecutionProviderLibrary(bench.env, device.PROVIDER, plugin_path())


def wrong_devices(bench: Bench) -> None:
    """Register unfit files, and ask a device for memory and copies that it does not have."""
    api, env, ep_device = bench.api, bench.env, register(bench, Mode())
    (bench.folder / "text.so").write_text("no library")
    on_cpu = new_tensor(bench)
    for function, arguments in (
        (api.RegisterExecutionProviderLibrary, (env, "missing", bench.folder / "missing.so")),
        (api.RegisterExecutionProviderLibrary, (env, "text", bench.folder / "text.so")),
        (api.UnregisterExecutionProviderLibrary, (env, "no such provider")),
        (api.CreateSharedAllocator, (env, ep_device, TOO_GREAT, api.OrtDeviceAllocator, None)),
        (api.CreateSharedAllocator, (env, ep_device, 0, api.OrtArenaAllocator, None)),
        (api.ReleaseSharedAllocator, (env, ep_device, TOO_GREAT)),
        (api.CopyTensors, (env, [], [], None)),
        (api.CopyTensors, (env, [new_tensor(bench)], [on_cpu], None)),
        (api.GetModelCompatibilityForEpDevices, ([], "")),
        (api.GetModelCompatibilityForEpDevices, (api.GetEpDevices(env), "of several providers")),
    ):
        with suppress(OrtError):
            function(*arguments)


def wrong_imports(bench: Bench) -> None:
    """Ask the CPU's device for streams and graphics, and import with a wrong version and type."""
    bench.need("ImportMemory")
    api, ffi, ep_device = bench.api, bench.ffi, register(bench, Mode())
    cpu = next(each for each in api.GetEpDevices(bench.env) if each != ep_device)
    query(bench, cpu)
    importer = bench.own(api.CreateExternalResourceImporterForDevice(ep_device))
    for function, struct in (
        (api.ImportMemory, "OrtExternalMemoryDescriptor*"),
        (api.ImportSemaphore, "OrtExternalSemaphoreDescriptor*"),
    ):
        for fields in ([0, 0], [version(bench), TOO_GREAT]):
            with suppress(OrtError):
                bench.release(function(importer, ffi.new(struct, fields)))
    if bench.ort.has("InitGraphicsInteropForEpDevice"):
        with suppress(OrtError):
            api.InitGraphicsInteropForEpDevice(cpu, ffi.new("OrtGraphicsInteropConfig*", [version(bench)]))


def events(bench: Bench) -> None:
    """Make profiling events and read them."""
    api = bench.api
    for category in (api.OrtProfilingEventCategory_API, TOO_GREAT):
        with suppress(OrtError):
            event = api.CreateProfilingEvent(category, 1, 1, "event", 0, 1, ["key"], ["value"])
            query(bench, bench.own(event), ["key"])


def context_data(bench: Bench) -> None:
    """Set a model's bytes and the callbacks for compiled data, and read them as a provider does."""
    api, options = bench.api, bench.own(bench.api.CreateSessionOptions())
    api.SessionOptionsSetWeightlessSourceModelBuffer(options, models.ONES)
    api.SessionOptionsGetWeightlessSourceModelBuffer(options)
    if bench.ort.has("SessionOptionsGetEpContextConfig"):
        api.SessionOptionsSetEpContextDataReadFunc(options, lambda *arguments: None, None)
        query(bench, bench.own(api.SessionOptionsGetEpContextConfig(options)))
        job = bench.own(api.CreateModelCompilationOptionsFromSessionOptions(bench.env, options))
        api.ModelCompilationOptions_SetEpContextDataWriteFunc(job, lambda *arguments: None, None)


USES: tuple[Use, ...] = (
    graph_reading,
    wrong_claims,
    kernel_reading,
    unused_kernels,
    kernel_definitions,
    schemas,
    devices,
    registered_twice,
    wrong_devices,
    wrong_imports,
    events,
    context_data,
)
