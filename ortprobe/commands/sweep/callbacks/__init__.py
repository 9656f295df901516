"""The sweep's probes in which ORT calls back: a provider plug-in, an operator, an allocator and hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ortprobe.commands.sweep.callbacks import (
    allocator_uses,
    hook_uses,
    operator_uses,
    plugin_reading,
    plugin_uses,
)
from ortprobe.commands.sweep.callbacks.bench import Probe, Use, failing, healthy, status_callbacks
from ortprobe.commands.sweep.callbacks.device import Struct
from ortprobe.commands.sweep.callbacks.plugin import ENTRY_POINTS
from ortprobe.contract import functions

_ALLOC = "OrtAllocator.Alloc"
_PLUGIN_CALLBACKS = (
    *ENTRY_POINTS,
    *status_callbacks(*(struct.C_TYPE for struct in Struct.__subclasses__())),
    "OrtKernelCreateFunc",
    "EpSelectionDelegate",
    *(f"OrtEp.{name}" for name in allocator_uses.CALLBACKS),
)


def _name(use: Use) -> str:
    return use.__name__.replace("_", "-")


def _healthy(group: str, uses: Iterable[Use]) -> dict[str, Probe]:
    return {f"{group}-{_name(use)}": healthy(use) for use in uses}


def _failing(callbacks: Iterable[str], uses: Sequence[Use]) -> dict[str, Probe]:
    return {
        f"failing-{callback}": failing(callback, plugin_uses.USES_OF.get(callback.split(".")[0], uses))
        for callback in callbacks
    }


def _failing_apart(callback: str, uses: Sequence[Use]) -> dict[str, Probe]:
    """For a callback that fails by returning NULL: a crash or a hang in one use must not hide the others."""
    return {f"failing-{callback}-{_name(use)}": failing(callback, [use]) for use in uses}


PROBES: dict[str, Callable[..., Any]] = {
    **_healthy("plugin", (*plugin_uses.USES, *plugin_reading.USES)),
    **_healthy("operator", operator_uses.USES),
    **_healthy("allocator", allocator_uses.USES),
    **_healthy("hook", hook_uses.USES),
    **_failing(_PLUGIN_CALLBACKS, plugin_uses.USES),
    **_failing(status_callbacks("OrtCustomOp"), [operator_uses.kernels]),
    **_failing((name for name in allocator_uses.CALLBACKS if name != _ALLOC), allocator_uses.USES),
    **_failing_apart(_ALLOC, allocator_uses.USES),
    **_failing_apart(hook_uses.CREATE_THREAD, [hook_uses.session_threads, hook_uses.global_threads]),
    **_failing(hook_uses.WRITERS, [hook_uses.model_writing]),
}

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
