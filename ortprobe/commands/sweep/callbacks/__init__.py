"""The sweep's probes in which ORT calls back: a provider plug-in, an operator, an allocator and hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from inspect import isfunction
from types import ModuleType
from typing import Any

from ortprobe.commands.sweep.callbacks import (
    hook_scenarios,
    operator_scenarios,
    plugin_reading,
    plugin_scenarios,
    registration,
)
from ortprobe.commands.sweep.callbacks.device import Struct
from ortprobe.commands.sweep.callbacks.harness import Probe, Scenario, failing, healthy, status_callbacks
from ortprobe.commands.sweep.callbacks.hook_scenarios import ALLOCATOR_CALLBACKS, ALLOCATOR_SCENARIOS
from ortprobe.commands.sweep.callbacks.plugin import ENTRY_POINTS
from ortprobe.contract import functions

_ALLOC = "OrtAllocator.Alloc"
_PLUGIN_CALLBACKS = (
    *ENTRY_POINTS,
    *status_callbacks(*(struct.C_TYPE for struct in Struct.__subclasses__())),
    "OrtKernelCreateFunc",
    "EpSelectionDelegate",
    *(f"OrtEp.{name}" for name in ALLOCATOR_CALLBACKS),
)


def _scenarios_in(module: ModuleType) -> list[Scenario]:
    own = (each for each in vars(module).values() if isfunction(each) and each.__module__ == module.__name__)
    return [each for each in own if not each.__name__.startswith("_")]


def _name(scenario: Scenario) -> str:
    return scenario.__name__.replace("_", "-")


def _healthy(group: str, scenarios: Iterable[Scenario]) -> dict[str, Probe]:
    return {f"{group}-{_name(scenario)}": healthy(scenario) for scenario in scenarios}


def _failing(callbacks: Iterable[str], scenarios: Sequence[Scenario]) -> dict[str, Probe]:
    return {
        f"failing-{callback}": failing(
            callback, plugin_scenarios.SCENARIOS_OF.get(callback.split(".")[0], scenarios)
        )
        for callback in callbacks
    }


def _failing_apart(callback: str, scenarios: Sequence[Scenario]) -> dict[str, Probe]:
    """Makes a probe for each scenario. A callback that returns NULL may crash one, and hide the others."""
    return {f"failing-{callback}-{_name(scenario)}": failing(callback, [scenario]) for scenario in scenarios}


PROBES: dict[str, Callable[..., Any]] = {
    **_healthy("plugin", (*_scenarios_in(plugin_scenarios), *_scenarios_in(plugin_reading))),
    **_healthy("operator", _scenarios_in(operator_scenarios)),
    **_healthy("allocator", ALLOCATOR_SCENARIOS),
    **_healthy("hook", hook_scenarios.HOOK_SCENARIOS),
    **{name: healthy(scenario) for name, scenario in registration.SCENARIOS.items()},
    **_failing(_PLUGIN_CALLBACKS, _scenarios_in(plugin_scenarios)),
    **_failing(status_callbacks("OrtCustomOp"), [operator_scenarios.kernels]),
    **_failing((name for name in ALLOCATOR_CALLBACKS if name != _ALLOC), ALLOCATOR_SCENARIOS),
    **_failing_apart(_ALLOC, ALLOCATOR_SCENARIOS),
    **_failing_apart(
        hook_scenarios.CREATE_THREAD, [hook_scenarios.session_threads, hook_scenarios.global_threads]
    ),
    **_failing(hook_scenarios.WRITERS, [hook_scenarios.model_writing]),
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
