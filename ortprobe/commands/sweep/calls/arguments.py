"""Chooses the argument with which a call should succeed: by function, else by name, else by type.

Paths are relative, as the calls are made in the probe's own temporary folder.
"""

from __future__ import annotations

import functools
from fnmatch import fnmatchcase
from typing import Any

from ortprobe.api.calls.codegen import kind_of
from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.models import WIDTH
from ortprobe.contract.c_api import Function, Parameter
from ortprobe.errors import UnsupportedError
from ortprobe.inputs.models import FLOAT, INT64


class Fixture(str):
    """Names an object of `fixtures.MAKERS`, or a handle type, where there is no runtime yet to make it."""


KEY = "purpose"  # the one key of every map that the sweep makes, the sample models' metadata included
# For data whose length a call does not take. It is more than any shape and type of the sweep's need.
AMPLE_BYTES = 4096
_FATAL, _SEQUENCE, _INT_ATTRIBUTE = 4, 2, 1
_TEXTS = ["a text that is too long to be stored in place", "another"]
# By OrtOpAttrType, for those whose data is not numbers.
_ATTRIBUTE_DATA = {5: _TEXTS[0], 6: _TEXTS, 8: Fixture("OrtValue")}

# The first pattern that fits the function and has the parameter counts.
_BY_FUNCTION: dict[str, dict[str, Any]] = {
    "*StringTensor*": {"value": Fixture("strings"), "s_len": AMPLE_BYTES, "offsets_len": 2},
    "FillStringTensor": {"s": _TEXTS},
    "GetValue": {"value": Fixture("sequence")},
    "GetValueCount": {"value": Fixture("sequence")},
    "TensorAt": {"location_values": [0, 1]},
    "CreateTensorWithDataAndDeleterAsOrtValue": {"p_data": Fixture("block"), "p_data_len": AMPLE_BYTES},
    "*BlockSparse*": {"values_shape": [1, 1, 2], "indices_data": [0, 1, 0, 1]},
    "UseBlockSparseIndices": {"ort_value": Fixture("sparse blocks")},
    "Use*Indices": {"ort_value": Fixture("sparse values")},
    "FillSparseTensor*": {"ort_value": Fixture("unfilled sparse")},
    "GetSparseTensor*": {"ort_value": Fixture("sparse")},
    "CastTypeInfoToMapTypeInfo": {"type_info": Fixture("map type")},
    "CastTypeInfoToSequenceTypeInfo": {"type_info": Fixture("sequence type")},
    "CastTypeInfoToOptionalTypeInfo": {"type_info": Fixture("optional type")},
    "CreateMemoryInfo*": {"name": "Cpu", "vendor_id": 0},
    "AllocatorFree": {"p": Fixture("block")},
    "AllocatorGetStats": {"ort_allocator": Fixture("session allocator")},
    "CreateAndRegisterAllocatorV2": {"provider_type": "CPUExecutionProvider"},
    "UnregisterAllocator": {"mem_info": Fixture("shared memory info")},
    "CreateArenaCfg": {"max_mem": 0, "initial_chunk_size_bytes": 1024},
    "CreateArenaCfgV2": {"arena_config_keys": ["max_mem"], "arena_config_values": [1 << 20]},
    "SessionEndProfiling": {"session": Fixture("profiled session")},
    "AddFreeDimensionOverrideByName": {"dim_name": "batch"},
    "AddInitializer": {"name": "w", "val": Fixture("matrix")},
    "AddExternalInitializers": {"initializer_names": ["w"], "initializers": [Fixture("matrix")]},
    "AddExternalInitializersFromFilesInMemory": {
        "external_initializer_file_names": [models.WEIGHTS_FILE],
        "external_initializer_file_buffer_array": [models.WEIGHTS],
    },
    "SessionOptionsAppendExecutionProvider": {"provider_name": "CPU"},
    "SetGlobalIntraOpThreadAffinity": {"affinity_string": "1"},
    "SetEpDynamicOptions": {"keys": ["ep.dynamic.workload_type"], "values": ["Default"]},
    "BindInput": {"name": "x", "binding_ptr": Fixture("empty binding")},
    "BindOutput*": {"name": "y"},
    "CreateLoraAdapter*": {"allocator": None, "bytes": models.adapter()},
    "*OpAttr": {"data": 1, "len": 1, "type": _INT_ATTRIBUTE},
    "CreateMapTypeInfo": {"map_key_type": INT64},
    "CreateNode": {"operator_name": "Relu", "domain_name": "", "attributes": [Fixture("OrtOpAttr")]},
    "CreateModel": {"domain_names": [""], "opset_versions": [13]},
    "AddGraphToModel": {"model": Fixture("empty model")},
    "AddInitializerToGraph": {"tensor": Fixture("owned matrix"), "data_is_external": False},
    "SessionGetOpsetForDomain": {"session": Fixture("editor session"), "domain": ""},
    "ApplyModelToModelEditorSession": {"model": Fixture("further model")},
    "*ModelEditorSession": {"session": Fixture("editor session")},
    "ModelCompilationOptions_SetInput*": {"model_compile_options": Fixture("compilation without input")},
    "ModelCompilationOptions_SetFlags": {"flags": 0},
    "GetHardwareDeviceEpIncompatibilityDetails": {"ep_name": "CPUExecutionProvider"},
    "GetModelCompatibilityForEpDevices": {"compatibility_info": "none"},
    "SessionGet*ForInputs": {"num_inputs": 1},
}

# The first pattern that fits the parameter's name counts, unless the parameter is a handle.
_BY_NAME: dict[str, Any] = {
    "input_names": ["x"],
    "output_names": ["y"],
    "output_model_path": "compiled.onnx",
    "*model_path": "model.onnx",
    "*model_data": models.affine(),
    "adapter_file_path": "sound.onnx_adapter",
    "output_directory": "folder/",
    "optimized_model_filepath": "optimized.onnx",
    "*key": KEY,
    "*_keys": [],
    "provider_options_values": [],
    "ep_option_vals": [],
    "dense_shape": [2, 2],
    "values_shape": [2],
    "indices_shape*": [2, 2],
    "shape": [1, WIDTH],
    "dim_values": [1, WIDTH],
    "dim_params": ["batch", ""],
    "dim_*_length": 2,
    "indices_data": [0, 3],
    "inner*data": [0, 1],
    "outer*data": [0, 1, 2],
    "*severity_level": _FATAL,
    "*num_threads": 2,
    "*index": 0,
    "*id": 0,
    "*alignment": 64,
    "cancel": False,
}

_BY_TYPE: dict[str, Any] = {
    "ONNXTensorElementDataType": FLOAT,
    "ONNXType": _SEQUENCE,
    "OrtErrorCode": 1,
    "bool": True,
}


def usual_argument(function: Function, name: str) -> Any:
    return _usual_argument(function.name, function.parameter(name))


def with_dependents(function: Function, name: str | None, value: Any) -> dict[str, Any]:
    """Returns the argument, and those that must agree with it for the call to keep its contract."""
    if name is None:
        return {}
    if isinstance(value, dict):
        return value
    given, parameter = {name: value}, function.parameter(name)
    for other in function.parameters:
        if other.name == "data" and parameter.base == "OrtOpAttrType":
            given[other.name] = _ATTRIBUTE_DATA.get(value, bytes(8))
        elif other != parameter and other.length and other.length == parameter.length:
            good = usual_argument(function, other.name) if other.direction == "in" and other.depth else None
            if isinstance(good, list):
                given[other.name] = ((good or [KEY]) * len(value))[: len(value)]
    return given


@functools.cache
def _usual_argument(function: str, parameter: Parameter) -> Any:
    for pattern, values in _BY_FUNCTION.items():
        if parameter.name in values and fnmatchcase(function, pattern):
            return values[parameter.name]
    kind, is_array = kind_of(parameter), parameter.length is not None
    if kind == "struct":
        if parameter.direction == "inout" and parameter.base == "OrtValue" and is_array:
            return None  # outputs, for ORT to create
        return [Fixture(parameter.base)] if is_array else Fixture(parameter.base)
    for pattern, value in _BY_NAME.items():
        if fnmatchcase(parameter.name, pattern) and (kind != "char" or not isinstance(value, int)):
            return value
    if kind == "function":
        return Fixture(parameter.base)
    if kind == "void":
        return None if parameter.optional else Fixture("buffer")
    if kind == "char":
        return [KEY] if is_array else KEY
    if parameter.depth:
        if not is_array:
            raise UnsupportedError(f"the sweep cannot tell how long {parameter.name} must be")
        return [1]
    return _BY_TYPE.get(parameter.base, 0 if kind == "enum" else 1)
