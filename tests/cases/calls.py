"""C API sequences that the cases share. Probe scripts import this too, so it must not import onnx."""

import contextlib
import ctypes
import threading

import numpy as np

from ortprobe import OrtError

FATAL = 4
DEVICE, ARENA = 0, 1
FLOAT, INT64, STRING = 1, 7, 8
SEQUENCE, MAP = 2, 3


class Scope(contextlib.ExitStack):
    """Releases the handles that it owns, the newest first."""

    def __init__(self, ort):
        super().__init__()
        self.ort, self.api, self.ffi = ort, ort.api, ort.ffi

    def own(self, handle):
        self.callback(release, self.ort, handle)
        return handle

    def env(self):
        return self.own(self.api.CreateEnv(FATAL, "cases"))

    def cpu(self, kind=ARENA):
        return self.own(self.api.CreateCpuMemoryInfo(kind, 0))

    def options(self, *, arena=True, threads=1, library=None):
        if library:
            close = self.enter_context(contextlib.ExitStack())
        options = self.own(self.api.CreateSessionOptions())
        self.api.SetIntraOpNumThreads(options, threads)
        self.api.SetSessionLogSeverityLevel(options, FATAL)
        if not arena:
            self.api.DisableCpuMemArena(options)
        if library:
            close.callback(dlclose, self.ort, self.api.RegisterCustomOpsLibrary(options, library))
        return options

    def session(self, model, options=None, **settings):
        """`model` is a path or bytes. Without `options`, `settings` make some."""
        env = self.env()
        create = self.api.CreateSessionFromArray if isinstance(model, bytes) else self.api.CreateSession
        return self.own(create(env, model, options or self.options(**settings)))

    def tensor(self, *shape):
        return self.own(new_tensor(self.ort, *shape))

    def run(self, session, x, run_options=None):
        (y,) = self.api.Run(session, run_options, ["x"], [x], ["y"])
        return self.own(y)


def new_tensor(ort, *shape):
    """A float tensor of zeros, which the caller owns."""
    value = ort.api.CreateTensorAsOrtValue(ort.api.GetAllocatorWithDefaultOptions(), list(shape), FLOAT)
    ort.ffi.memmove(ort.api.GetTensorMutableData(value), np.zeros(shape, np.float32), 4 * int(np.prod(shape)))
    return value


def type_name(ort, handle):
    return ort.ffi.typeof(handle).item.cname.removeprefix("struct ")


def release(ort, handle):
    getattr(ort.api, "Release" + type_name(ort, handle).removeprefix("Ort"))(handle)


def address(ort, pointer):
    return int(ort.ffi.cast("uintptr_t", pointer))


def dlclose(ort, handle):
    assert ctypes.CDLL(None).dlclose(ctypes.c_void_p(address(ort, handle))) == 0


def run(ort, session, x):
    with Scope(ort) as scope:
        scope.run(session, x)


@contextlib.contextmanager
def failing():
    try:
        yield
    except OrtError:
        return
    raise AssertionError("the call was meant to fail")


def need(ort, function):
    """Raise what calling `function` would, if this runtime lacks it: the probe is then shown as skipped."""
    if not ort.has(function):
        getattr(ort.api, function)()


def implement(ort, struct, **functions):
    """Point the struct's members at Python functions. The result must live as long as the struct is used."""
    callbacks = []
    for member, function in functions.items():
        callbacks.append(ort.ffi.callback(ort.ffi.typeof(getattr(struct, member)), function))
        setattr(struct, member, callbacks[-1])
    return callbacks


class AsyncRunner:
    """Calls `RunAsync` on a session with input x, and waits for the callback."""

    def __init__(self, ort, session, x):
        need(ort, "RunAsync")
        self.ort, self.session = ort, session
        self.inputs = ort.ffi.new("const OrtValue*[]", [x])
        self.done = threading.Event()
        self.callback = ort.ffi.callback("RunAsyncCallbackFn", self._finish)

    def _finish(self, _data, _outputs, _count, status):
        self.status = status
        self.done.set()

    def __call__(self, output="y", into=None):
        """The output and the callback's status; one of them is NULL and the caller owns the other."""
        ffi = self.ort.ffi
        self.texts = [ffi.new("char[]", name.encode()) for name in ("x", output)]
        self.names = [ffi.new("const char*[]", [text]) for text in self.texts]
        self.outputs = ffi.new("OrtValue*[]", [into or ffi.NULL])
        self.done.clear()
        arguments = (self.names[0], self.inputs, 1, self.names[1], 1, self.outputs, self.callback, ffi.NULL)
        assert not self.ort.raw.RunAsync(self.session, ffi.NULL, *arguments)
        assert self.done.wait(120)
        return self.outputs[0], self.status


class UserAllocator:
    """An `OrtAllocator` written in Python. `blocks` is what it has handed out and not got back."""

    def __init__(self, ort, info):
        self.ffi, self.blocks = ort.ffi, {}
        self.pointer = ort.ffi.new("OrtAllocator*", {"version": 9})
        self.callbacks = implement(
            ort, self.pointer, Alloc=self._allocate, Free=self._free, Info=lambda _self: info
        )

    def _allocate(self, _self, size):
        block = self.ffi.new("char[]", size + 64)
        aligned = (int(self.ffi.cast("uintptr_t", block)) + 63) & ~63
        self.blocks[aligned] = block
        return self.ffi.cast("void*", aligned)

    def _free(self, _self, pointer):
        if pointer:
            del self.blocks[int(self.ffi.cast("uintptr_t", pointer))]


def type_info(scope, *shape):
    shape_info = scope.own(scope.api.CreateTensorTypeAndShapeInfo())
    scope.api.SetTensorElementType(shape_info, FLOAT)
    scope.api.SetDimensions(shape_info, list(shape))
    return scope.own(scope.api.CreateTensorTypeInfo(shape_info))


def int_attribute(ort, name, value):
    return ort.api.CreateOpAttr(name, ort.ffi.new("int64_t*", value), 1, 1)


def edited_model(ort):
    """y = softmax(x + bias) from the model editor. Every part is handed on; the caller owns the model."""
    api = ort.api
    with Scope(ort) as scope:
        graph = api.CreateGraph()
        api.SetGraphInputs(graph, [api.CreateValueInfo("x", type_info(scope, 4))])
        api.SetGraphOutputs(graph, [api.CreateValueInfo("y", type_info(scope, 4))])
    api.AddInitializerToGraph(graph, "bias", new_tensor(ort, 4), False)
    api.AddNodeToGraph(graph, api.CreateNode("Add", "", "add", ["x", "bias"], ["sum"], []))
    axis = int_attribute(ort, "axis", 0)
    api.AddNodeToGraph(graph, api.CreateNode("Softmax", "", "softmax", ["sum"], ["y"], [axis]))
    model = api.CreateModel([""], [13])
    api.AddGraphToModel(model, graph)
    return model


def compile_to_buffer(ort, env, model):
    """The compiled model, in a block of the default allocator that the caller owns, and its size."""
    api, ffi = ort.api, ort.ffi
    buffer, size = ffi.new("void**"), ffi.new("size_t*")
    with Scope(ort) as scope:
        options = scope.own(api.CreateModelCompilationOptionsFromSessionOptions(env, scope.options()))
        api.ModelCompilationOptions_SetInputModelPath(options, model)
        allocator = api.GetAllocatorWithDefaultOptions()
        table = ort.raw.GetCompileApi()
        assert not table.ModelCompilationOptions_SetOutputModelBuffer(options, allocator, buffer, size)
        api.CompileModel(env, options)
    return buffer[0], size[0]
