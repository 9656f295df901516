"""The objects that calls are given, where the first function that makes their type would not do."""

from __future__ import annotations

import functools
import queue
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ortprobe.commands.sweep.probes import samples
from ortprobe.commands.sweep.probes.samples import WIDTH
from ortprobe.commands.sweep.probes.supply import Made, Supply
from ortprobe.inputs.onnx.writer import FLOAT, INT64, STRING

Maker = Callable[[Supply], Any]

KEY = "purpose"  # the one key of every map that the sweep makes, the sample models' metadata included
# For data whose length a call does not take. It is more than any shape and type of the sweep's need.
AMPLE_BYTES = 4096


def _tensor(s: Supply, shape: list[int], element_type: int = FLOAT) -> Any:
    return s.call("CreateTensorWithDataAsOrtValue", shape=shape, type=element_type)


def _strings(s: Supply) -> Any:
    value = s.call("CreateTensorAsOrtValue", shape=[2], type=STRING)
    s.call("FillStringTensor", value=value)
    return value


def _map(s: Supply) -> Any:
    parts = [_tensor(s, [1], INT64), _tensor(s, [1])]
    return s.call("CreateValue", **{"in": parts}, value_type=s.api.ONNX_TYPE_MAP)


def _filled_sparse(s: Supply) -> Any:
    value = s.call("CreateSparseTensorAsOrtValue")
    s.call("FillSparseTensorCoo", ort_value=value)
    return value


def _options(s: Supply) -> Any:
    """Quiet, on one thread, and with no arena to hide a leak."""
    options = s.call("CreateSessionOptions")
    s.api.SetSessionLogSeverityLevel(options, s.api.ORT_LOGGING_LEVEL_FATAL)
    s.api.SetIntraOpNumThreads(options, 1)
    s.api.DisableCpuMemArena(options)
    s.api.AddSessionConfigEntry(options, "session.intra_op.allow_spinning", "0")
    s.api.AddSessionConfigEntry(options, KEY, "probing")
    return options


def _session(s: Supply, *, profiled: bool = False) -> Any:
    options = _options(s)
    s.api.SetIntraOpNumThreads(options, 2)  # RunAsync needs a pool
    s.api.AddSessionConfigEntry(options, "session.record_ep_graph_assignment_info", "1")
    if profiled:
        s.call("EnableProfiling", options=options)
    return s.call("CreateSession", options=options)


def _saved_model(s: Supply) -> bytes:
    options = _options(s)
    s.api.SetOptimizedModelFilePath(options, "saved.ort")
    s.call("CreateSession", options=options)
    return Path("saved.ort").read_bytes()


def _zeroed(struct: str, s: Supply) -> Any:
    return s.ort.ffi.new(f"{struct}*")


def _run_options(s: Supply) -> Any:
    options = s.call("CreateRunOptions")
    s.api.RunOptionsSetRunLogSeverityLevel(options, s.api.ORT_LOGGING_LEVEL_FATAL)
    s.api.AddRunConfigEntry(options, KEY, "probing")
    return options


def _binding(s: Supply) -> Any:
    binding = s.call("CreateIoBinding")
    s.call("BindInput", binding_ptr=binding)
    s.call("BindOutputToDevice", binding_ptr=binding)
    s.call("RunWithBinding", binding_ptr=binding)
    return binding


def _pairs(s: Supply) -> Any:
    pairs = s.call("CreateKeyValuePairs")
    s.api.AddKeyValuePair(pairs, KEY, "probing")
    return pairs


def _shape_info(s: Supply) -> Any:
    info = s.call("CreateTensorTypeAndShapeInfo")
    s.api.SetTensorElementType(info, FLOAT)
    s.api.SetDimensions(info, [1, WIDTH])
    return info


def _type_info(index: int, s: Supply) -> Any:
    return s.call("SessionGetInputTypeInfo", session=s.lasting.get("typed session"), index=index)


def _model(s: Supply, operator: str = "Relu", names: tuple[str, str] = ("x", "y")) -> Any:
    """A model of the editor's, with one node between two names."""
    graph, model = s.call("CreateGraph"), s.call("CreateModel")
    s.call("SetGraphInputs", graph=graph, inputs=[s.call("CreateValueInfo", name=names[0])])
    s.call("SetGraphOutputs", graph=graph, outputs=[s.call("CreateValueInfo", name=names[1])])
    node = s.call(
        "CreateNode", operator_name=operator, input_names=[names[0]], output_names=[names[1]], attributes=[]
    )
    s.call("AddNodeToGraph", graph=graph, node=node)
    s.call("AddGraphToModel", model=model, graph=graph)
    return model


def _compilation(s: Supply, *, with_input: bool = True) -> Any:
    options = s.call("CreateModelCompilationOptionsFromSessionOptions")
    if with_input:
        s.call("ModelCompilationOptions_SetInputModelPath", model_compile_options=options)
    s.call("ModelCompilationOptions_SetOutputModelPath", model_compile_options=options)
    return options


def _env_options(s: Supply) -> Any:
    log_id = s.ort.ffi.new("char[]", b"ortprobe")
    s.stack.callback(len, log_id)  # keeps it alive
    fields = {"version": s.ort.api_version, "logging_severity_level": s.api.ORT_LOGGING_LEVEL_FATAL}
    return s.ort.ffi.new("OrtEnvCreationOptions*", {**fields, "log_id": log_id})


def _threading(s: Supply) -> Any:
    options = s.call("CreateThreadingOptions")
    s.api.SetGlobalIntraOpNumThreads(options, 2)
    s.api.SetGlobalInterOpNumThreads(options, 1)
    s.api.SetGlobalSpinControl(options, 0)
    return options


def _shared_memory_info(s: Supply) -> Any:
    s.call("CreateAndRegisterAllocator")
    return s.get("OrtMemoryInfo")


def _on_async_end(s: Supply) -> Callable[..., None]:
    statuses = s.get("statuses")
    return lambda user_data, outputs, count, status: statuses.put(status)


MAKERS: dict[str, Maker] = {
    # These last for the whole probe, so that what piles up inside them shows.
    "OrtEnv": lambda s: s.lasting.get("lasting env"),
    "lasting env": lambda s: s.call("CreateEnv"),
    "OrtSession": lambda s: s.lasting.get("lasting session"),
    "lasting session": _session,
    "typed session": lambda s: s.call("CreateSessionFromArray", model_data=samples.typed()),
    "profiled session": functools.partial(_session, profiled=True),
    "editor session": lambda s: s.call("CreateModelEditorSession"),
    "OrtSessionOptions": _options,
    "OrtRunOptions": _run_options,
    "OrtIoBinding": _binding,
    "empty binding": lambda s: s.call("CreateIoBinding"),
    "OrtStatus": lambda s: s.own(s.call("CreateStatus"), s.api.ReleaseStatus),
    "OrtAllocator": lambda s: s.api.GetAllocatorWithDefaultOptions(),
    "session allocator": lambda s: s.call("CreateAllocator"),
    "OrtMemoryInfo": lambda s: s.call("CreateCpuMemoryInfo"),
    "arena memory": lambda s: s.call("CreateCpuMemoryInfo", type=s.api.OrtArenaAllocator),
    "device memory": lambda s: s.call("CreateMemoryInfo", name="Cuda"),
    "shared memory info": _shared_memory_info,
    "OrtKeyValuePairs": _pairs,
    "OrtThreadingOptions": _threading,
    "OrtEnvCreationOptions": _env_options,
    "OrtEpDevice": lambda s: s.call("GetEpDevices")[0],
    "OrtValue": lambda s: _tensor(s, [1, WIDTH]),
    "matrix": lambda s: _tensor(s, [WIDTH, WIDTH]),
    "integers": lambda s: _tensor(s, [1, WIDTH], INT64),
    "scalar": lambda s: _tensor(s, []),
    "empty tensor": lambda s: _tensor(s, [0, WIDTH]),
    "strings": _strings,
    "sequence": lambda s: s.call("CreateValue", **{"in": [Made("OrtValue")] * 2}),
    "map": _map,
    "sparse": _filled_sparse,
    "unfilled sparse": lambda s: s.call("CreateSparseTensorAsOrtValue"),
    "sparse values": lambda s: s.call("CreateSparseTensorWithValuesAsOrtValue"),
    "sparse blocks": lambda s: s.call("CreateSparseTensorWithValuesAsOrtValue", values_shape=[1, 1, 2]),
    "owned matrix": lambda s: s.call("CreateTensorAsOrtValue", shape=[WIDTH, WIDTH]),
    "OrtTensorTypeAndShapeInfo": _shape_info,
    "blank shape": lambda s: s.call("CreateTensorTypeAndShapeInfo"),
    "OrtTypeInfo": lambda s: s.get("tensor type"),
    **{f"{name} type": functools.partial(_type_info, index) for index, name in enumerate(samples.TYPES)},
    "OrtModel": _model,
    "empty model": lambda s: s.call("CreateModel"),
    "unknown operator": lambda s: _model(s, "NoSuchOperator"),
    "further model": lambda s: _model(s, names=("before", "x")),
    "OrtModelCompilationOptions": _compilation,
    "compilation without input": functools.partial(_compilation, with_input=False),
    "saved model": lambda s: s.lasting.get("model in ORT format"),
    "half a saved model": lambda s: s.get("saved model")[: len(s.get("saved model")) // 2],
    "model in ORT format": _saved_model,
    # No function makes these. They are plain structs, in which zero asks for the default.
    **{
        name: functools.partial(_zeroed, name)
        for name in (f"Ort{each}ProviderOptions" for each in ("CUDA", "MIGraphX", "OpenVINO", "TensorRT"))
    },
    "buffer": lambda s: bytearray(AMPLE_BYTES),
    "block": lambda s: s.call("AllocatorAlloc", size=AMPLE_BYTES),
    "OrtLoggingFunction": lambda s: s.lasting.get("logger"),
    "logger": lambda s: s.ort.ffi.callback("OrtLoggingFunction", lambda *message: None),
    "statuses": lambda s: queue.SimpleQueue(),
    "RunAsyncCallbackFn": _on_async_end,
}
