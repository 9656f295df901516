"""The sweep's probes in which ORT calls back: a provider plug-in, an operator, an allocator and hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ortprobe.contract import functions

PROBES: dict[str, Callable[..., Any]] = {}

# The functions that these probes take care of, as fnmatch patterns.
FUNCTIONS: tuple[str, ...] = (
    *(name for name, each in functions().items() if each.table in ("OrtEpApi", "OrtInteropApi")),
    *("Graph_*", "Node_*", "ValueInfo_*", "OpAttr_*", "*ExternalInitializerInfo*", "EpAssigned*"),
    *("Session_GetEpGraphAssignmentInfo", "*KernelInfo*", "KernelContext_*", "ShapeInferContext_*"),
    *("CreateOp", "InvokeOp", "ReleaseOp", "Logger_*", "RegisterAllocator", "*Custom*Thread*Fn"),
    *("*CustomThreadCreationOptions", "SetPerSessionThreadPoolCallbacks", "*SyncStream*", "CopyTensors"),
    *("*egisterExecutionProviderLibrary", "*SharedAllocator", "*DeviceEpIncompatibilityDetails*"),
    *("SessionOptionsSetEpSelectionPolicyDelegate", "CreateEnvWithCustomLogger*", "SetUserLoggingFunction"),
    *("RunAsync", "*WriteFunc", "*ReadFunc", "*LocationFunc", "SetEpDynamicOptions", "EpDevice_Memory*"),
    *("GetModelCompatibilityForEpDevices", "SessionReleaseCapturedGraph", "EpDevice_GetMemoryCapacity"),
    *("GetCompatibilityInfoFromModel*", "CreateTensorWithDataAndDeleterAsOrtValue"),
)
