"""Makes the objects that a call needs, makes the call, and releases what the ownership rules say is ours."""

from __future__ import annotations

import functools
import inspect
import queue
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.calls.arguments import AMPLE_BYTES, KEY, Made
from ortprobe.commands.sweep.models import WIDTH
from ortprobe.contract import functions, release_functions
from ortprobe.contract.c_api import Function, Rule
from ortprobe.errors import OrtError, UnsupportedError
from ortprobe.inputs.models import FLOAT, INT64, STRING

if TYPE_CHECKING:
    from ortprobe.runtime import Runtime


class Supply:
    """The objects of one case. Each is made when it is first asked for, and `stack` releases it.

    `makers` make objects by name. A handle type without a maker comes from a function that hands it out.
    `describe` gives the usual argument for a function's parameter. `lasting` outlives this supply.
    """

    def __init__(
        self,
        ort: Runtime,
        stack: ExitStack,
        makers: Mapping[str, Callable[[Supply], Any]],
        describe: Callable[[Function, str], Any],
        lasting: Supply | None = None,
    ) -> None:
        self.ort, self.api, self.stack = ort, ort.api, stack
        self._makers, self._describe = makers, describe
        self.lasting = lasting or self
        self._objects: dict[str, Any] = {}
        self._ours: dict[Any, object] = {}  # a pointer's owner, as its address may be used again

    def get(self, name: str) -> Any:
        if name not in self._objects:
            self._objects[name] = self._makers[name](self) if name in self._makers else self._produce(name)
        return self._objects[name]

    def _produce(self, resource: str) -> Any:
        function = _producers().get(resource)
        if function is None:
            raise UnsupportedError(f"the sweep cannot make an {resource}")
        try:
            made = self.call(function)
        except OrtError as error:
            raise UnsupportedError(f"it needs an {resource}, and {error}") from None
        if not made:
            raise UnsupportedError(f"it needs an {resource}, and {function} gave none")
        return made[0] if isinstance(made, list) else made

    def resolve(self, value: Any) -> Any:
        if isinstance(value, Made):
            return self.get(value)
        return [self.resolve(each) for each in value] if isinstance(value, list) else value

    def arguments(self, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """By their C names, in order. `given` replaces the usual ones."""
        function = functions()[name]
        return {
            each: self.resolve(given[each] if each in given else self._describe(function, each))
            for each in _parameters(getattr(self.api, name))
        }

    def call(self, name: str, /, **given: Any) -> Any:
        return self.invoke(name, self.arguments(name, given))

    def invoke(self, name: str, arguments: Mapping[str, Any]) -> Any:
        function, passed = functions()[name], dict(arguments)
        nulled = [rule for rule in function.rules if rule.ownership == "consumed-if-nulled"]
        for rule in nulled:
            passed[rule.parameter] = self.ort.ffi.new(f"{rule.resource}*[]", arguments[rule.parameter])
        try:
            result = getattr(self.api, name)(*passed.values())
        finally:
            for rule in nulled:
                for before, after in zip(arguments[rule.parameter], passed[rule.parameter], strict=True):
                    if not after:
                        del self._ours[before]
        results = _by_name(function, result)
        for rule in function.rules:
            if rule.ownership in ("consumed", "released"):
                self._ours.pop(arguments[rule.parameter], None)
            elif rule.parameter in results:
                self._take(rule, results, arguments)
        return result

    def own(self, pointer: Any, release: Callable[[Any], object]) -> Any:
        """Releases it at the end of the case, unless a call takes it over before then."""
        owner = self._ours[pointer] = object()
        self.stack.callback(lambda: pointer and self._ours.get(pointer) is owner and release(pointer))
        return pointer

    def _take(self, rule: Rule, results: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        value, kind = results[rule.parameter], rule.ownership
        release = functions().get(release_functions().get(rule.resource or "", ""))
        given = arguments.get(rule.parameter) or ()
        if kind.startswith("block"):
            allocator = next(value for name, value in arguments.items() if name.endswith("allocator"))
            free = functools.partial(self.api.AllocatorFree, allocator)
            if kind == "block-deferred":
                self.stack.callback(lambda: value[0] and free(value[0]))
                return
            self.own(value, free)
            for index in range(results[rule.count] if rule.count and value else 0):
                self.own(value[index], free if kind == "block-of-blocks" else self.api.ReleaseValue)
        elif kind == "owned-async":
            self.api.ReleaseStatus(self.get("statuses").get())  # waits for the callback
            self.stack.callback(lambda: [self.api.ReleaseValue(each) for each in value if each not in given])
        elif release and kind in ("owned", "counted", "owned-if-null"):
            # A release that takes a second argument takes the count that came with the pointer.
            count = list(results.values())[1 : len(release.parameters)]
            for each in value if isinstance(value, list) else [value]:
                if each and each not in given:
                    self.own(each, lambda pointer: getattr(self.api, release.name)(pointer, *count))


@functools.cache
def _parameters(wrapper: Callable[..., Any]) -> list[str]:
    return [name.removesuffix("_") for name in inspect.signature(wrapper, follow_wrapped=False).parameters]


def _by_name(function: Function, result: Any) -> dict[str, Any]:
    """What a wrapper returned, by the names of the C parameters."""
    filled = {rule.parameter for rule in function.rules if rule.ownership.startswith("owned-")}
    names = [each.name for each in function.parameters if each.direction == "out" or each.name in filled]
    values = result if isinstance(result, tuple) else (result,)
    if len(names) > len(values):
        names = [name for name in names if all(each.length != name for each in function.parameters)]
    return dict(zip(names, values, strict=False))


@functools.cache
def _producers() -> dict[str, str]:
    """For each handle type, the first function that creates one, or else the first that hands one out."""
    found: dict[str, str] = {}
    for function in sorted(functions().values(), key=lambda each: not each.name.startswith("Create")):
        for rule in function.rules:
            if rule.resource and rule.ownership in ("owned", "counted", "borrowed"):
                found.setdefault(rule.resource, function.name)
    return found


Maker = Callable[[Supply], Any]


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
    "typed session": lambda s: s.call("CreateSessionFromArray", model_data=models.typed()),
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
    **{f"{name} type": functools.partial(_type_info, index) for index, name in enumerate(models.TYPES)},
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
