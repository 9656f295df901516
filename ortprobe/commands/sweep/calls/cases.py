"""Derives the cases from cdefs/: each function as it should succeed, and with each argument spoilt.

No case breaks the caller's side of the contract: every pointer is valid, and every buffer as long as it is
said to be. So ORT can check each, and a crash is ORT's fault.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ortprobe.api.calls.codegen import kind_of, visible_parameters
from ortprobe.api.ffi import compiled_ffi
from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.calls.arguments import Fixture, usual_argument
from ortprobe.contract import functions
from ortprobe.contract.c_api import Function, Parameter
from ortprobe.errors import UnsupportedError

ENVIRONMENT = "calls-environment"
# A process costs as much as hundreds of calls, so related types share one.
_BATCHES = {
    "calls-session": r"OrtSession",
    "calls-session-options": r"OrtSessionOptions",
    "calls-runs": r"OrtRunOptions|OrtIoBinding|OrtLoraAdapter",
    "calls-values": r"OrtValue",
    "calls-types": r".*Type.*Info|OrtModelMetadata",
    "calls-memory": r"OrtMemoryInfo|OrtAllocator|OrtArenaCfg|OrtPrepacked.*",
    "calls-providers": r".*(ProviderOptions|Device|Stream).*",
    "calls-model-editor": r"Ort(ValueInfo|OpAttr|Node|Graph|Model)",
    "calls-compilation": r"OrtModelCompilationOptions",
}


@dataclass(frozen=True)
class CallCase:
    """Calls a function once for each of `values` in place of `parameter`, or once as it should succeed.

    With `twice`, the same call has been made on the same object before.
    """

    name: str
    function: str
    parameter: str | None = None
    values: tuple[Any, ...] = (None,)
    twice: bool = False


def why_left_out(function: Function) -> str | None:
    if function.name == "EnableTelemetryEvents":
        return "it would turn telemetry on"
    is_unmodelled = any(rule.ownership == "unmodelled" for rule in function.rules)
    if is_unmodelled and all(each.base != "char" for each in function.parameters):
        return "it hands out functions that ortprobe cannot follow"
    return None


def is_release(function: Function) -> bool:
    """Whether it releases a handle. Those functions get no cases: they release what the others make."""
    return function.name.startswith("Release") and any(r.ownership == "released" for r in function.rules)


@functools.cache
def cases_of(name: str) -> dict[str, CallCase]:
    function = functions()[name]
    return {case.name: case for case in (CallCase(name, name), *_spoilt_cases(function))}


def _spoilt_cases(function: Function) -> Iterator[CallCase]:
    for first in function.parameters[:1]:
        if kind_of(first) == "struct" and first.ctype == f"{first.base}*":
            yield CallCase(f"{function.name}:twice", function.name, twice=True)
    for parameter in (each for each in visible_parameters(function) if each.direction != "out"):
        try:
            found = variants(function, parameter)
        except UnsupportedError:  # the usual call says so
            return
        for label, values in found.items():
            name = f"{function.name}:{parameter.name}={label}"
            yield CallCase(name, function.name, parameter.name, tuple(values))


def case_named(name: str) -> CallCase:
    return cases_of(name.partition(":")[0])[name]


def batch_of(function: Function) -> str:
    """Names the probe that calls the function, after the type that it works on."""
    changes_env = any(
        each.ctype in ("OrtEnv*", "OrtEnv**") or each.base == "OrtThreadingOptions"
        for each in function.parameters
    )
    if changes_env:
        return ENVIRONMENT
    handles = [each for each in function.parameters if kind_of(each) == "struct"]
    made = [each for each in handles if each.direction == "out" and function.name.startswith("Create")]
    subject = (made or handles)[0].base if handles else ""
    return next((name for name, types in _BATCHES.items() if re.fullmatch(types, subject)), "calls-other")


# The config keys to try, each with a value that switches its feature on. A build ignores keys that it lacks.
CONFIG_KEYS: dict[str, dict[str, str]] = {
    "AddSessionConfigEntry": {
        "ep.context_enable": "1",
        "optimization.disable_specified_optimizers": "MatMulAddFusion",
        "optimization.enable_gelu_approximation": "1",
        "optimization.minimal_build_optimizations": "save",
        "session.collect_node_memory_stats_to_file": "statistics.csv",
        "session.debug_layout_transformation": "1",
        "session.disable_aot_function_inlining": "1",
        "session.disable_cpu_ep_fallback": "1",
        "session.disable_prepacking": "1",
        "session.dynamic_block_base": "4",
        "session.force_spinning_stop": "1",
        "session.intra_op_thread_affinities": "1",
        "session.load_model_format": "ORT",
        "session.model_external_initializers_file_folder_path": "folder",
        "session.node_partition_config_file": "partition.json",
        "session.resource_cuda_partitioning_settings": "1024,statistics.csv",
        "session.set_denormal_as_zero": "1",
        "session.strict_shape_type_inference": "1",
        "session.use_device_allocator_for_initializers": "1",
        "session.use_env_allocators": "1",
    },
    "AddRunConfigEntry": {
        "disable_synchronize_execution_providers": "1",
        "gpu_graph_id": "1",
        "memory.enable_memory_arena_shrinkage": "cpu:0",
    },
}


UNKNOWN = "no such name, and long enough to be on the heap"
_FAR = 12345  # past every enum and every index

_OTHER_FIXTURES = {
    "OrtValue": (
        *("OrtValue", "integers", "scalar", "empty tensor", "strings"),
        *("sequence", "map", "sparse", "unfilled sparse"),
    ),
    "OrtTypeInfo": tuple(f"{name} type" for name in models.TYPES),
    "OrtTensorTypeAndShapeInfo": ("blank shape",),
    "OrtMemoryInfo": ("arena memory", "device memory"),
    "OrtIoBinding": ("empty binding",),
    "OrtModel": ("unknown operator",),
    "OrtModelCompilationOptions": ("compilation without input",),
}
_WRITTEN = re.compile(r"output_|optimized_|external_initializers_file|prefix")
_PATH = re.compile(r"path$|directory$|prefix$|^library_name$")
_SHAPE = re.compile(r"shape|^dim_values$|^location_values$")


def variants(function: Function, parameter: Parameter) -> dict[str, list[Any]]:
    """Lists the values to try, by the name of how they differ from the usual one. A dict sets several."""
    good, kind = usual_argument(function, parameter.name), kind_of(parameter)
    if kind == "enum" and not parameter.depth:
        return {"each": [each for each in _enum_values(parameter) if each != good], "unknown": [_FAR]}
    if parameter.name == "config_key" and function.name in CONFIG_KEYS:
        return {
            key: [{"config_key": key, "config_value": each} for each in (value, UNKNOWN)]
            for key, value in CONFIG_KEYS[function.name].items()
        } | {name: [text] for name, text in _wrong_texts(parameter, good).items()}
    if kind == "struct":
        found = _wrong_handles(parameter, good)
    elif kind == "char" and parameter.ctype.startswith("const"):
        found = _wrong_texts(parameter, good)
    elif kind in ("void", "char"):
        found = _wrong_data(parameter, good)
    else:
        found = _wrong_numbers(parameter, good) if kind == "number" else {}
    return {
        name: _with_each_mode(function, parameter, value) for name, value in found.items() if value != good
    }


def _with_each_mode(function: Function, parameter: Parameter, value: Any) -> list[Any]:
    """Pairs an `OrtValue` with each member of the enum beside it, which says how to read it."""
    modes = [each for each in function.parameters if kind_of(each) == "enum" and not each.depth]
    if parameter.base != "OrtValue" or not modes:
        return [value]
    return [{parameter.name: value, modes[0].name: member} for member in _enum_values(modes[0])]


def _enum_values(parameter: Parameter) -> list[int]:
    return sorted(compiled_ffi().typeof(parameter.base).elements)


def _wrong_handles(parameter: Parameter, good: Any) -> dict[str, Any]:
    others = {
        "tensor" if name == "OrtValue" else name.replace(" ", "-"): Fixture(name)
        for name in _OTHER_FIXTURES.get(parameter.base, ())
    }
    if parameter.length is None:
        return others | ({"null": None} if parameter.optional else {})
    lists = {name: [made] for name, made in others.items()}
    if not good:
        return lists
    # A list that goes wrong half-way leaves the most to clean up.
    return lists | {f"then-{name}": [*good, made] for name, made in others.items()} | {"none": []}


def _wrong_data(parameter: Parameter, good: Any) -> dict[str, Any]:
    if parameter.name.endswith("model_data"):
        saved = {"ort-format": Fixture("saved model"), "ort-format-cut-short": Fixture("half a saved model")}
        return {**models.unfit_models(), **saved}
    if isinstance(good, bytes):
        return {"empty": b"", "garbage": models.GARBAGE, "cut-short": good[: len(good) // 2]}
    if isinstance(good, list):
        return {"none": [], "cut-short": [each[: len(each) // 2] for each in good]}
    return {"short": bytes(1)} if parameter.length else {}


def _wrong_texts(parameter: Parameter, good: Any) -> dict[str, Any]:
    if parameter.depth > 1:
        lists = {"unknown": [UNKNOWN], "empty": [""], "none": []}
        return lists | ({"then-unknown": [*good, UNKNOWN], "repeated": good * 2} if good else {})
    if not _PATH.search(parameter.name):
        return {"unknown": UNKNOWN, "empty": ""}
    found = {"missing": "no such folder/file.onnx", "folder": "folder", "blank": ""}
    if _WRITTEN.search(parameter.name):
        return found
    names = models.unfit_models() if "model" in parameter.name else ("empty", "garbage")
    return found | {name: f"{name}.onnx" for name in names}


def _wrong_numbers(parameter: Parameter, good: Any) -> dict[str, Any]:
    if parameter.base == "bool":
        return {str(not good).lower(): not good}
    is_signed = parameter.base.startswith("int")
    if not parameter.depth:
        far = {"unknown": _FAR} if re.search(r"index$|id$|level$|strategy$|flags$", parameter.name) else {}
        return far | {"zero": 0} | ({"negative": -1} if is_signed else {})
    if parameter.length is None:
        return {}
    found = {"none": [], "zero": [0] * len(good), "negative": [-1] * len(good) if is_signed else good}
    if _SHAPE.search(parameter.name):
        return found | {"other": [2, 3, 1, 2], "overflow": [1 << 62] * 2}
    return found | {"unknown": [_FAR] * len(good), "short": good[:-1]}
