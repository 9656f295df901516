"""The other arguments that each kind of parameter is tried with, most of them wrong.

None breaks the caller's side of the contract: every pointer is valid, and every buffer as long as it is said
to be. So ORT can check each, and a crash is ORT's fault.
"""

from __future__ import annotations

import re
from typing import Any

from ortprobe.api.ffi import compiled_ffi
from ortprobe.commands.sweep.probes import samples
from ortprobe.commands.sweep.probes.arguments import kind_of, usual
from ortprobe.commands.sweep.probes.config_keys import CONFIG_KEYS
from ortprobe.commands.sweep.probes.supply import Made
from ortprobe.contract.types import Function, Parameter

UNKNOWN = "no such name, and long enough to be on the heap"
_FAR = 12345  # past every enum and every index

_OTHERS = {
    "OrtValue": (
        *("OrtValue", "integers", "scalar", "empty tensor", "strings"),
        *("sequence", "map", "sparse", "unfilled sparse"),
    ),
    "OrtTypeInfo": tuple(f"{name} type" for name in samples.TYPES),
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
    """For each way to differ from the usual argument, by name, the values to try. A dict sets several."""
    good, kind = usual(function, parameter.name), kind_of(parameter)
    if kind == "enum" and not parameter.depth:
        return {"each": [each for each in _members(parameter) if each != good], "unknown": [_FAR]}
    if parameter.name == "config_key" and function.name in CONFIG_KEYS:
        return {
            key: [{"config_key": key, "config_value": each} for each in (value, UNKNOWN)]
            for key, value in CONFIG_KEYS[function.name].items()
        } | {name: [text] for name, text in _texts(parameter, good).items()}
    if kind == "struct":
        found = _handles(parameter, good)
    elif kind == "char" and parameter.ctype.startswith("const"):
        found = _texts(parameter, good)
    elif kind in ("void", "char"):
        found = _data(parameter, good)
    else:
        found = _numbers(parameter, good) if kind == "number" else {}
    return {
        name: _with_each_mode(function, parameter, value) for name, value in found.items() if value != good
    }


def _with_each_mode(function: Function, parameter: Parameter, value: Any) -> list[Any]:
    """An enum beside a value says how to read it, so each kind of value is tried with each member."""
    modes = [each for each in function.parameters if kind_of(each) == "enum" and not each.depth]
    if parameter.base != "OrtValue" or not modes:
        return [value]
    return [{parameter.name: value, modes[0].name: member} for member in _members(modes[0])]


def _members(parameter: Parameter) -> list[int]:
    return sorted(compiled_ffi().typeof(parameter.base).elements)


def _handles(parameter: Parameter, good: Any) -> dict[str, Any]:
    others = {
        "tensor" if name == "OrtValue" else name.replace(" ", "-"): Made(name)
        for name in _OTHERS.get(parameter.base, ())
    }
    if parameter.length is None:
        return others | ({"null": None} if parameter.optional else {})
    lists = {name: [made] for name, made in others.items()}
    if not good:
        return lists
    # A list that goes wrong half-way leaves the most to clean up.
    return lists | {f"then-{name}": [*good, made] for name, made in others.items()} | {"none": []}


def _data(parameter: Parameter, good: Any) -> dict[str, Any]:
    if parameter.name.endswith("model_data"):
        saved = {"ort-format": Made("saved model"), "ort-format-cut-short": Made("half a saved model")}
        return {**samples.unfit_models(), **saved}
    if isinstance(good, bytes):
        return {"empty": b"", "garbage": samples.GARBAGE, "cut-short": good[: len(good) // 2]}
    if isinstance(good, list):
        return {"none": [], "cut-short": [each[: len(each) // 2] for each in good]}
    return {"short": bytes(1)} if parameter.length else {}


def _texts(parameter: Parameter, good: Any) -> dict[str, Any]:
    if parameter.depth > 1:
        lists = {"unknown": [UNKNOWN], "empty": [""], "none": []}
        return lists | ({"then-unknown": [*good, UNKNOWN], "repeated": good * 2} if good else {})
    if not _PATH.search(parameter.name):
        return {"unknown": UNKNOWN, "empty": ""}
    found = {"missing": "no such folder/file.onnx", "folder": "folder", "blank": ""}
    if _WRITTEN.search(parameter.name):
        return found
    names = samples.unfit_models() if "model" in parameter.name else ("empty", "garbage")
    return found | {name: f"{name}.onnx" for name in names}


def _numbers(parameter: Parameter, good: Any) -> dict[str, Any]:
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
