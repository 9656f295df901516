"""One way to create each type of handle that a CPU build can create, and the check of its tracking."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from cases import calls
from cases.calls import Scope
from support import models

import ortprobe


def _in_kernel(scope, create):
    """What `create(info)` gives for the `OrtKernelInfo` of a custom operator, once its session has gone.

    While the session lives, what its kernels hold is part of the session's finding.
    """
    ort, made, ffi = scope.ort, [], scope.ffi

    def create_kernel(_op, _api, info):
        made.append(create(info))
        return ffi.NULL

    name = ffi.new("char[]", b"Copy")
    op = ffi.new("OrtCustomOp*", {"version": 8})
    callbacks = calls.implement(
        ort,
        op,
        CreateKernel=create_kernel,
        GetName=lambda op: name,
        GetExecutionProviderType=lambda op: ffi.NULL,
        GetInputType=lambda op, index: calls.FLOAT,
        GetInputTypeCount=lambda op: 1,
        GetInputCharacteristic=lambda op, index: 0,
        GetOutputType=lambda op, index: calls.FLOAT,
        GetOutputTypeCount=lambda op: 1,
        GetOutputCharacteristic=lambda op, index: 0,
        KernelDestroy=lambda kernel: None,
    )
    scope.callback(list, [name, op, callbacks])  # keeps them alive until the domain has gone
    domain = scope.own(ort.api.CreateCustomOpDomain("test.ops"))
    ort.api.CustomOpDomain_Add(domain, op)
    options = scope.options()
    ort.api.AddCustomOpDomain(options, domain)
    ort.api.ReleaseSession(ort.api.CreateSessionFromArray(scope.env(), models.custom_op(), options))
    (handle,) = made
    return handle


def _op(scope):
    def create(info):
        copy = scope.own(scope.api.CopyKernelInfo(info))
        return scope.api.CreateOp(copy, "Relu", "", 14, ["T"], [calls.FLOAT], [], 1, 1)

    return _in_kernel(scope, create)


def _lora_adapter(scope):
    import onnxruntime

    adapter = onnxruntime.AdapterFormat()
    adapter.set_parameters({"w": onnxruntime.OrtValue.ortvalue_from_numpy(np.ones(4, np.float32))})
    path = Path(scope.enter_context(tempfile.TemporaryDirectory())) / "adapter.onnx_adapter"
    adapter.export_adapter(str(path))
    return scope.api.CreateLoraAdapterFromArray(path.read_bytes(), None)


def _hardware_device(scope):
    return scope.api.CreateHardwareDevice(0, 1, 2, "vendor", None)


def _ep_device(scope):
    name = scope.ffi.new("char[]", b"1.0.0")
    factory = scope.ffi.new("OrtEpFactory*", {"ort_version_supported": 22})
    texts = dict.fromkeys(["GetName", "GetVendor", "GetVersion"], lambda factory: name)
    scope.callback(list, [factory, calls.implement(scope.ort, factory, **texts)])
    return scope.api.CreateEpDevice(factory, scope.own(_hardware_device(scope)), None, None)


def _incompatibility_details(scope):
    env = scope.env()
    devices = scope.api.GetHardwareDevices(env, scope.api.GetNumHardwareDevices(env))
    return scope.api.GetHardwareDeviceEpIncompatibilityDetails(env, "CPUExecutionProvider", devices[0])


def _kernel_def(scope):
    builder = scope.own(scope.api.CreateKernelDefBuilder())
    scope.api.KernelDefBuilder_SetOperatorType(builder, "Relu")
    return scope.api.KernelDefBuilder_Build(builder)


def _relu(scope):
    return scope.session(models.relu())


# type: the creating function, and a call of it. What else the call needs belongs to the scope.
CREATORS = {
    "OrtAllocator": ("CreateAllocator", lambda s: s.api.CreateAllocator(_relu(s), s.cpu())),
    "OrtArenaCfg": ("CreateArenaCfg", lambda s: s.api.CreateArenaCfg(0, -1, -1, -1)),
    "OrtCustomOpDomain": ("CreateCustomOpDomain", lambda s: s.api.CreateCustomOpDomain("test.ops")),
    "OrtDeviceEpIncompatibilityDetails": (
        "GetHardwareDeviceEpIncompatibilityDetails",
        _incompatibility_details,
    ),
    "OrtEnv": ("CreateEnv", lambda s: s.api.CreateEnv(calls.FATAL, "test")),
    "OrtEpContextConfig": (
        "SessionOptionsGetEpContextConfig",
        lambda s: s.api.SessionOptionsGetEpContextConfig(s.options()),
    ),
    "OrtEpDevice": ("CreateEpDevice", _ep_device),
    "OrtExternalInitializerInfo": (
        "CreateExternalInitializerInfo",
        lambda s: s.api.CreateExternalInitializerInfo("weights.bin", 0, 16),
    ),
    "OrtGraph": ("CreateGraph", lambda s: s.api.CreateGraph()),
    "OrtHardwareDevice": ("CreateHardwareDevice", _hardware_device),
    "OrtIoBinding": ("CreateIoBinding", lambda s: s.api.CreateIoBinding(_relu(s))),
    "OrtKernelDef": ("KernelDefBuilder_Build", _kernel_def),
    "OrtKernelDefBuilder": ("CreateKernelDefBuilder", lambda s: s.api.CreateKernelDefBuilder()),
    "OrtKernelInfo": ("CopyKernelInfo", lambda s: _in_kernel(s, s.api.CopyKernelInfo)),
    "OrtKernelRegistry": ("CreateKernelRegistry", lambda s: s.api.CreateKernelRegistry()),
    "OrtKeyValuePairs": ("CreateKeyValuePairs", lambda s: s.api.CreateKeyValuePairs()),
    "OrtLoraAdapter": ("CreateLoraAdapterFromArray", _lora_adapter),
    "OrtMemoryInfo": ("CreateCpuMemoryInfo", lambda s: s.api.CreateCpuMemoryInfo(0, 0)),
    "OrtModel": ("CreateModel", lambda s: s.api.CreateModel([""], [13])),
    "OrtModelCompilationOptions": (
        "CreateModelCompilationOptionsFromSessionOptions",
        lambda s: s.api.CreateModelCompilationOptionsFromSessionOptions(s.env(), s.options()),
    ),
    "OrtModelMetadata": ("SessionGetModelMetadata", lambda s: s.api.SessionGetModelMetadata(_relu(s))),
    "OrtNode": ("CreateNode", lambda s: s.api.CreateNode("Relu", "", "relu", ["x"], ["y"], [])),
    "OrtOp": ("CreateOp", _op),
    "OrtOpAttr": ("CreateOpAttr", lambda s: calls.int_attribute(s.ort, "axis", 0)),
    "OrtOpSchema": ("GetOpSchema", lambda s: (s.env(), s.api.GetOpSchema("Relu", 14, ""))[1]),
    "OrtPrepackedWeightsContainer": (
        "CreatePrepackedWeightsContainer",
        lambda s: s.api.CreatePrepackedWeightsContainer(),
    ),
    "OrtProfilingEvent": (
        "CreateProfilingEvent",
        lambda s: s.api.CreateProfilingEvent(0, 1, 1, "event", 0, 1, [], []),
    ),
    "OrtRunOptions": ("CreateRunOptions", lambda s: s.api.CreateRunOptions()),
    "OrtSession": (
        "CreateSessionFromArray",
        lambda s: s.api.CreateSessionFromArray(s.env(), models.relu(), s.options()),
    ),
    "OrtSessionOptions": ("CreateSessionOptions", lambda s: s.api.CreateSessionOptions()),
    "OrtStatus": ("CreateStatus", lambda s: s.api.CreateStatus(1, "test")),
    "OrtTensorTypeAndShapeInfo": (
        "GetTensorTypeAndShape",
        lambda s: s.api.GetTensorTypeAndShape(s.tensor(4)),
    ),
    "OrtThreadingOptions": ("CreateThreadingOptions", lambda s: s.api.CreateThreadingOptions()),
    "OrtTypeInfo": ("GetTypeInfo", lambda s: s.api.GetTypeInfo(s.tensor(4))),
    "OrtValue": ("CreateTensorAsOrtValue", lambda s: calls.new_tensor(s.ort, 4)),
    "OrtValueInfo": ("CreateValueInfo", lambda s: s.api.CreateValueInfo("x", calls.type_info(s, 4))),
}


def assert_leak_is_found(ort, resource):
    function, create = CREATORS[resource]
    with Scope(ort) as scope:
        with ort.track() as tracker:
            scope.own(create(scope))
        assert tracker.outstanding()[resource] == 1
        (finding,) = [finding for finding in tracker.report.findings if finding.resource == resource]
    assert (finding.kind, finding.count, finding.fails) == ("leak", 1, True)
    assert (finding.created_by, finding.release_with) == (function, "Release" + resource.removeprefix("Ort"))
    assert Path(finding.stack[0].file).parent == Path(__file__).parent
    with pytest.raises(ortprobe.LeakError, match=finding.release_with):
        tracker.report.assert_clean()


def assert_release_is_seen(ort, resource):
    with ort.track() as tracker, Scope(ort) as scope:
        scope.own(CREATORS[resource][1](scope))
    counts = tracker.counts()[resource]
    assert (counts.created, counts.released, counts.outstanding) == (1, 1, 0)
    assert tracker.outstanding() == {}
    assert tracker.report.findings == []
    tracker.report.assert_clean()
