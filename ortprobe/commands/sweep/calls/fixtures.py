"""Makes the objects that a call needs, makes the call, and releases what the ownership rules say is ours."""

from __future__ import annotations

import functools
import inspect
import queue
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ortprobe.api.calls.codegen import visible_parameters
from ortprobe.api.ffi import pointee_name
from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.calls.arguments import AMPLE_BYTES, KEY, Fixture, usual_argument
from ortprobe.commands.sweep.models import WIDTH
from ortprobe.contract import functions, release_functions
from ortprobe.contract.c_api import OwnershipRule
from ortprobe.errors import OrtError, UnsupportedError
from ortprobe.inputs.models import FLOAT, INT64, STRING
from ortprobe.runtime import Runtime


class Fixtures:
    """Makes the objects of one case, each when it is first asked for, and has `stack` release them.

    `MAKERS` has most. Another handle comes from a function that hands it out. `lasting` outlives the case.
    """

    def __init__(self, ort: Runtime, stack: ExitStack, lasting: Fixtures | None = None) -> None:
        self.ort, self.api, self.stack = ort, ort.api, stack
        self.lasting = lasting or self
        self._objects: dict[str, Any] = {}
        self._ours: dict[Any, object] = {}  # a token for each pointer to release, as addresses are reused

    def get(self, name: str) -> Any:
        if name not in self._objects:
            self._objects[name] = MAKERS[name](self) if name in MAKERS else self._produce(name)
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
        if isinstance(value, Fixture):
            return self.get(value)
        return [self.resolve(each) for each in value] if isinstance(value, list) else value

    def arguments(self, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a call's arguments by their C names, in order. `given` replaces the usual ones."""
        function = functions()[name]
        return {
            each: self.resolve(given[each] if each in given else usual_argument(function, each))
            for each in python_parameters(getattr(self.api, name))
        }

    def call(self, name: str, /, **given: Any) -> Any:
        return self.invoke(name, self.arguments(name, given))

    def invoke(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """Makes the call, and has `stack` release what its rules say is the caller's."""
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
        results = dict(
            zip(_result_names(name), result if isinstance(result, tuple) else [result], strict=False)
        )
        for rule in function.rules:
            if rule.ownership in ("consumed", "released"):
                self._ours.pop(arguments[rule.parameter], None)
            elif rule.parameter in results:
                self._own_result(rule, results, arguments)
        return result

    def own(self, pointer: Any, release: Callable[[Any], object]) -> Any:
        """Releases it at the end of the case, unless a call takes it over before then."""
        owner = self._ours[pointer] = object()
        self.stack.callback(lambda: pointer and self._ours.get(pointer) is owner and release(pointer))
        return pointer

    def _own_result(
        self, rule: OwnershipRule, results: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> None:
        value, kind = results[rule.parameter], rule.ownership
        release = functions().get(release_functions().get(rule.resource or "", ""))
        given = arguments.get(rule.parameter) or ()
        if kind.startswith("block"):
            allocators = [value for name, value in arguments.items() if name.endswith("allocator")]
            free = functools.partial(self.api.AllocatorFree, next(iter(allocators), self.get("OrtAllocator")))
            if kind == "block-deferred":
                self.stack.callback(lambda: value[0] and free(value[0]))
                return
            self.own(value, free)
            for index in range(results[rule.count] if rule.count and value else 0):
                self.own(value[index], free if kind == "block-of-blocks" else self.api.ReleaseValue)
        elif kind == "owned-async":
            self.api.ReleaseStatus(self.get("statuses").get())  # waits for the callback
            for each in value:
                if each not in given:
                    self.own(each, self.api.ReleaseValue)
        elif release and kind in ("owned", "counted", "owned-if-null"):
            # A release that takes a second argument takes the count that came with the pointer.
            count = list(results.values())[1 : len(release.parameters)]
            for each in value if isinstance(value, list) else [value]:
                if each and each not in given:
                    self.own(each, lambda pointer: getattr(self.api, release.name)(pointer, *count))


@functools.cache
def python_parameters(wrapper: Callable[..., Any]) -> list[str]:
    """Lists the C parameters that a function of `ort.api` takes."""
    return [name.removesuffix("_") for name in inspect.signature(wrapper, follow_wrapped=False).parameters]


@functools.cache
def _result_names(name: str) -> list[str]:
    """Lists the C parameters that a function of `ort.api` returns."""
    function = functions()[name]
    filled = {rule.parameter for rule in function.rules if rule.ownership.startswith("owned-")}
    return [
        each.name for each in visible_parameters(function) if each.direction == "out" or each.name in filled
    ]


@functools.cache
def _producers() -> dict[str, str]:
    """Maps each handle type to the first function that creates one, or else that hands one out."""
    found: dict[str, str] = {}
    for function in sorted(functions().values(), key=lambda each: not each.name.startswith("Create")):
        for rule in function.rules:
            if rule.resource and rule.ownership in ("owned", "counted", "borrowed"):
                found.setdefault(rule.resource, function.name)
    return found


def _filled(create: str, *calls: str, **given: Any) -> Callable[[Fixtures], Any]:
    """Returns a maker that calls `create`, and then passes the new object to each of `calls`."""

    def make(f: Fixtures) -> Any:
        made = f.call(create, **given)
        for name in calls:
            receiver = next(each for each in functions()[name].parameters if each.base == pointee_name(made))
            f.call(name, **{receiver.name: made})
        return made

    return make


def _tensor(f: Fixtures, shape: list[int], element_type: int = FLOAT) -> Any:
    return f.call("CreateTensorWithDataAsOrtValue", shape=shape, type=element_type)


def _map(f: Fixtures) -> Any:
    parts = [_tensor(f, [1], INT64), _tensor(f, [1])]
    return f.call("CreateValue", **{"in": parts}, value_type=f.api.ONNX_TYPE_MAP)


def _options(f: Fixtures) -> Any:
    """Makes session options that are quiet, have one thread, and have no arena to hide a leak."""
    options = f.call("CreateSessionOptions")
    f.api.SetSessionLogSeverityLevel(options, f.api.ORT_LOGGING_LEVEL_FATAL)
    f.api.SetIntraOpNumThreads(options, 1)
    f.api.DisableCpuMemArena(options)
    f.api.AddSessionConfigEntry(options, "session.intra_op.allow_spinning", "0")
    f.api.AddSessionConfigEntry(options, KEY, "probing")
    return options


def _session(f: Fixtures, *, profiled: bool = False) -> Any:
    options = _options(f)
    f.api.SetIntraOpNumThreads(options, 2)  # RunAsync needs a pool
    f.api.AddSessionConfigEntry(options, "session.record_ep_graph_assignment_info", "1")
    if profiled:
        f.call("EnableProfiling", options=options)
    return f.call("CreateSession", options=options)


def _saved_model(f: Fixtures) -> bytes:
    options = _options(f)
    f.api.SetOptimizedModelFilePath(options, "saved.ort")
    f.call("CreateSession", options=options)
    return Path("saved.ort").read_bytes()


def _zeroed(struct: str, f: Fixtures) -> Any:
    return f.ort.ffi.new(f"{struct}*")


def _type_info(index: int, f: Fixtures) -> Any:
    return f.call("SessionGetInputTypeInfo", session=f.lasting.get("typed session"), index=index)


def _model(f: Fixtures, operator: str = "Relu", names: tuple[str, str] = ("x", "y")) -> Any:
    """Builds a model with the model editor, with one node between two names."""
    graph, model = f.call("CreateGraph"), f.call("CreateModel")
    f.call("SetGraphInputs", graph=graph, inputs=[f.call("CreateValueInfo", name=names[0])])
    f.call("SetGraphOutputs", graph=graph, outputs=[f.call("CreateValueInfo", name=names[1])])
    node = f.call(
        "CreateNode", operator_name=operator, input_names=[names[0]], output_names=[names[1]], attributes=[]
    )
    f.call("AddNodeToGraph", graph=graph, node=node)
    f.call("AddGraphToModel", model=model, graph=graph)
    return model


def _env_options(f: Fixtures) -> Any:
    log_id = f.ort.ffi.new("char[]", b"ortprobe")
    f.stack.callback(len, log_id)  # keeps it alive
    fields = {"version": f.ort.api_version, "logging_severity_level": f.api.ORT_LOGGING_LEVEL_FATAL}
    return f.ort.ffi.new("OrtEnvCreationOptions*", {**fields, "log_id": log_id})


def _threading(f: Fixtures) -> Any:
    options = f.call("CreateThreadingOptions")
    f.api.SetGlobalIntraOpNumThreads(options, 2)
    f.api.SetGlobalInterOpNumThreads(options, 1)
    f.api.SetGlobalSpinControl(options, 0)
    return options


def _shared_memory_info(f: Fixtures) -> Any:
    f.call("CreateAndRegisterAllocator")
    return f.get("OrtMemoryInfo")


def _on_async_end(f: Fixtures) -> Callable[..., None]:
    statuses = f.get("statuses")
    return lambda user_data, outputs, count, status: statuses.put(status)


_COMPILATION = (
    "CreateModelCompilationOptionsFromSessionOptions",
    "ModelCompilationOptions_SetOutputModelPath",
)

# Makes each object for which the first function that creates its type would not do.
MAKERS: dict[str, Callable[[Fixtures], Any]] = {
    # These last for the whole probe, so that what piles up inside them shows.
    "OrtEnv": lambda f: f.lasting.get("lasting env"),
    "lasting env": lambda f: f.call("CreateEnv"),
    "OrtSession": lambda f: f.lasting.get("lasting session"),
    "lasting session": _session,
    "typed session": lambda f: f.call("CreateSessionFromArray", model_data=models.typed()),
    "profiled session": functools.partial(_session, profiled=True),
    "editor session": lambda f: f.call("CreateModelEditorSession"),
    "OrtSessionOptions": _options,
    "OrtRunOptions": _filled("CreateRunOptions", "RunOptionsSetRunLogSeverityLevel", "AddRunConfigEntry"),
    "OrtIoBinding": _filled("CreateIoBinding", "BindInput", "BindOutputToDevice", "RunWithBinding"),
    "empty binding": lambda f: f.call("CreateIoBinding"),
    "OrtStatus": lambda f: f.own(f.call("CreateStatus"), f.api.ReleaseStatus),
    "OrtAllocator": lambda f: f.api.GetAllocatorWithDefaultOptions(),
    "session allocator": lambda f: f.call("CreateAllocator"),
    "OrtMemoryInfo": lambda f: f.call("CreateCpuMemoryInfo"),
    "arena memory": lambda f: f.call("CreateCpuMemoryInfo", type=f.api.OrtArenaAllocator),
    "device memory": lambda f: f.call("CreateMemoryInfo", name="Cuda"),
    "shared memory info": _shared_memory_info,
    "OrtKeyValuePairs": _filled("CreateKeyValuePairs", "AddKeyValuePair"),
    "OrtThreadingOptions": _threading,
    "OrtEnvCreationOptions": _env_options,
    "OrtEpDevice": lambda f: f.call("GetEpDevices")[0],
    "OrtValue": lambda f: _tensor(f, [1, WIDTH]),
    "matrix": lambda f: _tensor(f, [WIDTH, WIDTH]),
    "integers": lambda f: _tensor(f, [1, WIDTH], INT64),
    "scalar": lambda f: _tensor(f, []),
    "empty tensor": lambda f: _tensor(f, [0, WIDTH]),
    "strings": _filled("CreateTensorAsOrtValue", "FillStringTensor", shape=[2], type=STRING),
    "sequence": lambda f: f.call("CreateValue", **{"in": [Fixture("OrtValue")] * 2}),
    "map": _map,
    "sparse": _filled("CreateSparseTensorAsOrtValue", "FillSparseTensorCoo"),
    "unfilled sparse": lambda f: f.call("CreateSparseTensorAsOrtValue"),
    "sparse values": lambda f: f.call("CreateSparseTensorWithValuesAsOrtValue"),
    "sparse blocks": lambda f: f.call("CreateSparseTensorWithValuesAsOrtValue", values_shape=[1, 1, 2]),
    "owned matrix": lambda f: f.call("CreateTensorAsOrtValue", shape=[WIDTH, WIDTH]),
    "OrtTensorTypeAndShapeInfo": _filled(
        "CreateTensorTypeAndShapeInfo", "SetTensorElementType", "SetDimensions"
    ),
    "blank shape": lambda f: f.call("CreateTensorTypeAndShapeInfo"),
    "OrtTypeInfo": lambda f: f.get("tensor type"),
    **{f"{name} type": functools.partial(_type_info, index) for index, name in enumerate(models.TYPES)},
    "OrtModel": _model,
    "empty model": lambda f: f.call("CreateModel"),
    "unknown operator": lambda f: _model(f, "NoSuchOperator"),
    "further model": lambda f: _model(f, names=("before", "x")),
    "OrtModelCompilationOptions": _filled(*_COMPILATION, "ModelCompilationOptions_SetInputModelPath"),
    "compilation without input": _filled(*_COMPILATION),
    "saved model": lambda f: f.lasting.get("model in ORT format"),
    "half a saved model": lambda f: f.get("saved model")[: len(f.get("saved model")) // 2],
    "model in ORT format": _saved_model,
    # No function makes these. They are plain structs, in which zero asks for the default.
    **{
        name: functools.partial(_zeroed, name)
        for name in (f"Ort{each}ProviderOptions" for each in ("CUDA", "MIGraphX", "OpenVINO", "TensorRT"))
    },
    "buffer": lambda f: bytearray(AMPLE_BYTES),
    "block": lambda f: f.call("AllocatorAlloc", size=AMPLE_BYTES),
    "OrtLoggingFunction": lambda f: f.lasting.get("logger"),
    "logger": lambda f: f.ort.ffi.callback("OrtLoggingFunction", lambda *message: None),
    "statuses": lambda f: queue.SimpleQueue(),
    "RunAsyncCallbackFn": _on_async_end,
}
