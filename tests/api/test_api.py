"""The calling conventions of `ort.api`, on the installed runtime."""

import contextlib
import gc
import inspect
import queue
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import models

from ortprobe.api.calls import Wrappers
from ortprobe.api.custom_op import CustomOp
from ortprobe.api.library import open_library
from ortprobe.api.search import find_library
from ortprobe.api.session import Session
from ortprobe.contract import functions, release_functions
from ortprobe.errors import OrtError, UnsupportedError

SNAPSHOT = Path(__file__).with_name("api_signatures.txt")
FLOAT, STRING = 1, 8
INPUT, OUTPUT = [-1, 2, -3, 4], [0, 2, 0, 4]


@pytest.fixture(scope="module")
def library():
    return open_library(find_library())


@pytest.fixture
def api(library):
    return library.api


@pytest.fixture
def own(library):
    """Releases what it is given when the test ends, last first."""

    def own(handle):
        resource = library.ffi.typeof(handle).item.cname.removeprefix("struct ")
        stack.callback(getattr(library.api, release_functions()[resource]), handle)
        return handle

    with contextlib.ExitStack() as stack:
        yield own


@pytest.fixture
def env(api, own):
    return own(api.CreateEnv(api.ORT_LOGGING_LEVEL_FATAL, "test"))


@pytest.fixture
def session(api, own, env):
    options = own(api.CreateSessionOptions())
    api.SetIntraOpNumThreads(options, 2)
    return own(api.CreateSessionFromArray(env, models.relu(), options))


@pytest.fixture
def cpu(api, own):
    return own(api.CreateCpuMemoryInfo(api.OrtDeviceAllocator, api.OrtMemTypeDefault))


@pytest.fixture
def wrap(api, cpu):
    """A tensor over a new array that nothing else refers to, and a function telling if the array lives."""

    def wrap(numbers=INPUT):
        array = np.array(numbers, np.float32)
        reference = weakref.ref(array)
        return api.CreateTensorWithDataAsOrtValue(
            cpu, array, array.shape, FLOAT
        ), lambda: reference() is not None

    return wrap


def floats(library, value, count=4):
    return list(library.ffi.cast("float*", library.api.GetTensorMutableData(value))[0:count])


def describe(api, name):
    parameters = inspect.signature(getattr(api, name)).parameters.values()
    return f"{name}({', '.join(str(each.replace(annotation=each.empty)) for each in parameters)})"


def test_signatures_are_those_of_the_snapshot(api, tmp_path):
    current = [describe(api, name) for name in functions()]
    (tmp_path / SNAPSHOT.name).write_text("\n".join(current) + "\n")
    assert current == SNAPSHOT.read_text().splitlines(), (
        f"to accept: cp {tmp_path / SNAPSHOT.name} {SNAPSHOT}"
    )


def test_no_function_lets_a_wrong_type_through(library):
    for name in filter(library.has, functions()):
        wrapper = getattr(library.api, name)
        if count := len(inspect.signature(wrapper).parameters):
            with pytest.raises(TypeError, match=f"^{name}: "):
                wrapper(*[object()] * count)


def test_names_can_be_discovered(api):
    assert {"CreateEnv", "CompileModel", "ORT_ENABLE_ALL"} <= set(dir(api))
    assert (api.ORT_ENABLE_ALL, api.OrtMemTypeCPUInput) == (99, -2)
    assert "Release out with ReleaseEnv" in api.CreateEnv.__doc__
    for name in ("CreateEnvv", "OrtGetApiBase"):
        with pytest.raises(AttributeError, match=f"no function or constant named {name}"):
            getattr(api, name)


def test_a_function_of_a_later_version_has_a_signature_but_refuses(library):
    old = Wrappers(library.raw, "1.15.1", 15)
    assert inspect.signature(old.RunAsync) == inspect.signature(library.api.RunAsync)
    with pytest.raises(UnsupportedError, match=r"RunAsync needs ONNX Runtime 1\.16 .* this is 1\.15\.1"):
        old.RunAsync()


@pytest.fixture
def copied(library):
    """An `ort.api` over a copy of the table, whose slots a test may replace."""
    table = library.ffi.new("OrtApi*")
    known = max(
        each.slot for name, each in functions().items() if each.table == "OrtApi" and library.has(name)
    )
    library.ffi.memmove(table, library.raw, (known + 1) * library.ffi.sizeof("void*"))
    callbacks = []

    def spy(name):
        def forward(*arguments):
            calls.append(arguments)
            return getattr(library.raw, name)(*arguments)

        calls = []
        callbacks.append(library.ffi.callback(library.ffi.typeof(getattr(table, name)), forward))
        setattr(table, name, callbacks[-1])
        return calls

    return Wrappers(table, library.version, library.api_version), spy


def test_the_slot_is_read_at_each_call(copied):
    api, spy = copied
    api.ReleaseValue(None)
    calls = spy("ReleaseValue")
    api.ReleaseValue(None)
    assert len(calls) == 1


def test_a_failing_status_is_released_and_raised(copied, own):
    api, spy = copied
    released = spy("ReleaseStatus")
    with pytest.raises(OrtError, match="absent") as caught:
        api.GetSessionConfigEntry(own(api.CreateSessionOptions()), "absent")
    assert (caught.value.function, caught.value.code) == ("GetSessionConfigEntry", api.ORT_INVALID_ARGUMENT)
    assert len(released) == 1


def test_nothing_is_read_from_the_out_parameter_of_a_failing_call(copied):
    api, spy = copied
    released = spy("ReleaseOpAttr")
    with pytest.raises(OrtError):
        api.CreateOpAttr("a", bytes(8), 1, api.ORT_OP_ATTR_GRAPH)
    assert not released


def test_create_status_returns_its_status(api, own):
    status = own(api.CreateStatus(api.ORT_FAIL, "größe"))
    assert (api.GetErrorCode(status), api.GetErrorMessage(status)) == (api.ORT_FAIL, "größe")


def test_run(library, api, own, session, wrap):
    x = own(wrap()[0])
    (y,) = api.Run(session, None, ["x"], [x], ["y"])
    assert floats(library, own(y)) == OUTPUT
    given = own(wrap([0] * 4)[0])
    assert api.Run(session, None, (b"x",), [types.SimpleNamespace(handle=x)], ["y"], [given]) == [given]
    assert floats(library, given) == OUTPUT


def test_run_async(library, api, own, session, wrap):
    done = queue.Queue()
    x = own(wrap()[0])
    outputs = api.RunAsync(session, None, ["x"], [x], ["y"], lambda *arguments: done.put(arguments), "mine")
    data, _, count, status = done.get(timeout=60)
    assert (data, count, bool(status), floats(library, own(outputs[0]))) == ("mine", 1, False, OUTPUT)

    callback = library.ffi.callback("RunAsyncCallbackFn", lambda *arguments: done.put(arguments))
    api.RunAsync(session, None, ["x"], [x], ["absent"], callback)
    assert "absent" in api.GetErrorMessage(own(done.get(timeout=60)[3]))


def test_what_must_be_freed_is_a_pointer(library, api, session):
    allocator = api.GetAllocatorWithDefaultOptions()
    name = api.SessionGetInputName(types.SimpleNamespace(handle=session), 0, allocator)
    assert library.ffi.string(name) == b"x"
    api.AllocatorFree(allocator, name)
    providers, count = api.GetAvailableProviders()
    assert library.ffi.string(providers[count - 1]) == b"CPUExecutionProvider"
    api.ReleaseAvailableProviders(providers, count)


def test_what_is_borrowed_is_converted(api, own, env):
    pairs = own(api.CreateKeyValuePairs())
    assert api.GetKeyValuePairs(pairs) == ([], [])
    api.AddKeyValuePair(pairs, "ключ", Path("/a"))
    assert api.GetKeyValuePairs(pairs) == (["ключ"], ["/a"])
    assert api.GetKeyValue(pairs, "absent") is None
    assert "CPUExecutionProvider" in map(api.EpDevice_EpName, api.GetEpDevices(env))


def test_a_size_query_returns_the_text(api, own):
    options = own(api.CreateSessionOptions())
    api.AddSessionConfigEntry(options, config_key="key", config_value="välue")
    assert api.GetSessionConfigEntry(options, "key") == "välue"


@pytest.mark.parametrize("shape", [[2, 3], (2, 3), range(2, 4), np.array([2, 3]), np.array([2, 3], np.uint8)])
def test_arrays_go_in_and_come_out(api, own, shape):
    info = own(api.CreateTensorTypeAndShapeInfo())
    api.SetDimensions(info, shape)
    api.SetSymbolicDimensions(info, ["batch", ""])
    assert (api.GetDimensions(info, 2), api.GetSymbolicDimensions(info, 2)) == ([2, 3], ["batch", ""])


def test_string_tensors(api, own):
    value = own(api.CreateTensorAsOrtValue(api.GetAllocatorWithDefaultOptions(), [2], STRING))
    api.FillStringTensor(value, np.array(["ab", "ü"]))
    assert api.GetStringTensorContent(value, 4, 2) == ("abü".encode(), [0, 2])


@pytest.mark.parametrize(
    ("kind", "data", "length"),
    [
        ("INT", 7, 1),
        ("INTS", [1, 2], 2),
        ("FLOAT", 0.5, 1),
        ("FLOATS", [0.5], 1),
        ("STRING", "ab", 2),
        ("STRINGS", ["a", "bc"], 2),
    ],
)
def test_attributes_round_trip(api, own, kind, data, length):
    kind = getattr(api, f"ORT_OP_ATTR_{kind}")
    assert api.ReadOpAttr(own(api.CreateOpAttr("a", data, length, kind)), kind) == data


def test_the_compiled_model_arrives_in_the_deferred_outputs(library, api, own, env):
    allocator = api.GetAllocatorWithDefaultOptions()
    options = own(api.CreateModelCompilationOptionsFromSessionOptions(env, own(api.CreateSessionOptions())))
    api.ModelCompilationOptions_SetInputModelFromBuffer(options, bytearray(models.relu()))
    buffer, size = api.ModelCompilationOptions_SetOutputModelBuffer(options, allocator)
    assert size[0] == 0
    api.CompileModel(env, options)
    assert b"Relu" in library.ffi.buffer(buffer[0], size[0])[:]
    api.AllocatorFree(allocator, buffer[0])


def test_external_files_come_from_memory(api, own, env, tmp_path):
    model = models.external_data(tmp_path, 32).read_bytes()
    options = own(api.CreateSessionOptions())
    api.AddExternalInitializersFromFilesInMemory(
        options, ["weights.bin"], [(tmp_path / "weights.bin").read_bytes()]
    )
    assert api.SessionGetInputCount(own(api.CreateSessionFromArray(env, model, options))) == 1


def test_functions_newer_than_the_headers(library, api, own):
    options = own(api.CreateSessionOptions())
    api.DisableMemPattern(options)
    api.SetSessionExecutionMode(options, api.ORT_PARALLEL)
    assert (api.GetMemPatternEnabled(options), api.GetSessionExecutionMode(options)) == (0, api.ORT_PARALLEL)
    assert not api.GetExperimentalFunction("absent")
    api.SessionOptionsSetWeightlessSourceModelBuffer(options, bytearray(b"model"))
    assert library.ffi.buffer(*api.SessionOptionsGetWeightlessSourceModelBuffer(options))[:] == b"model"


def test_a_buffer_lives_exactly_as_long_as_its_value(library, api, wrap):
    value, alive = wrap()
    address = int(library.ffi.cast("uintptr_t", value))
    del value
    gc.collect()
    assert alive()
    api.ReleaseValue(library.ffi.cast("OrtValue*", address))
    assert not alive()


def test_a_sequence_keeps_the_buffers_of_its_tensors(api, wrap):
    value, alive = wrap()
    sequence = api.CreateValue([value], api.ONNX_TYPE_SEQUENCE)
    api.ReleaseValue(value)
    assert alive()
    api.ReleaseValue(sequence)
    assert not alive()


def test_a_binding_keeps_what_is_bound_and_passes_outputs_on(library, api, session, wrap):
    binding, allocator = api.CreateIoBinding(session), api.GetAllocatorWithDefaultOptions()
    alive = []
    for bind, name in [(api.BindInput, "x"), (api.BindInput, "x"), (api.BindOutput, "y")]:
        value, lives = wrap()
        bind(binding, name, value)
        api.ReleaseValue(value)
        alive.append(lives)
    assert [each() for each in alive] == [False, True, True]
    api.RunWithBinding(session, None, binding)
    values, _ = api.GetBoundOutputValues(binding, allocator)
    api.ReleaseIoBinding(binding)
    assert [each() for each in alive] == [False, False, True]
    assert floats(library, values[0]) == OUTPUT
    api.ReleaseValue(values[0])
    api.AllocatorFree(allocator, values)
    assert not alive[2]()


def test_a_buffer_follows_its_value_into_a_graph_and_a_model(api, wrap):
    (value, alive), graph, model = wrap(range(64)), api.CreateGraph(), api.CreateModel([""], [13])
    api.AddInitializerToGraph(graph, "w", value, True)
    api.AddGraphToModel(model, graph)
    assert alive()
    api.ReleaseModel(model)
    assert not alive()


def test_a_session_keeps_the_callback_of_its_options(library, api, env):
    messages = []

    def log(_data, _level, _category, _id, _place, message):
        messages.append(library.ffi.string(message))

    options, alive = api.CreateSessionOptions(), weakref.ref(log)
    api.SetUserLoggingFunction(options, log, None)
    api.SetSessionLogSeverityLevel(options, api.ORT_LOGGING_LEVEL_INFO)
    del log
    session = api.CreateSessionFromArray(env, models.relu(), options)
    api.ReleaseSessionOptions(options)
    assert messages and alive()
    api.ReleaseSession(session)
    assert not alive()


MISTAKES = [
    (TypeError, "missing 1 required positional argument: 'logid'", "api.CreateEnv(3)"),
    (TypeError, "takes 0 positional arguments", "api.CreateRunOptions(1)"),
    (TypeError, "log_severity_level must be an integer", "api.CreateEnv('error', 'id')"),
    (TypeError, "logid must be str, bytes or a path, not int", "api.CreateEnv(3, 4)"),
    (ValueError, "logid cannot be None", "api.CreateEnv(3, None)"),
    (ValueError, "logid holds a NUL", "api.CreateEnv(3, 'a\\0b')"),
    (ValueError, "session cannot be None", "api.SessionGetInputCount(ffi.NULL)"),
    (TypeError, r"session must be const OrtSession\*, not .*OrtValue", "api.SessionGetInputCount(x)"),
    (ValueError, "index is a size_t and cannot be -1", "api.SessionGetInputTypeInfo(session, -1)"),
    (ValueError, "same length, not 2 and 1", "api.Run(session, None, ['x', 'z'], [x], ['y'])"),
    (ValueError, "same length, not 1 and 0", "api.Run(session, None, ['x'], [x], ['y'], [])"),
    (TypeError, "input_names must be a list, not str", "api.Run(session, None, 'x', [x], ['y'])"),
    (TypeError, "inputs must be a list", "api.Run(session, None, ['x'], x, ['y'])"),
    (TypeError, "inputs must hold .*OrtValue", "api.Run(session, None, ['x'], [cpu], ['y'])"),
    (ValueError, "inputs cannot hold None", "api.Run(session, None, ['x'], [None], ['y'])"),
    (
        TypeError,
        "shape must hold only integers",
        "api.CreateTensorWithDataAsOrtValue(cpu, b'1234', [1.0], 1)",
    ),
    (ValueError, "must be contiguous", "api.CreateTensorWithDataAsOrtValue(cpu, np.ones(8)[::2], [4], 11)"),
    (TypeError, "Python objects", "api.CreateTensorWithDataAsOrtValue(cpu, np.array([None]), [1], 7)"),
    (TypeError, "needs a length", "api.CreateTensorWithDataAsOrtValue(cpu, ffi.new('float*'), [1], 1)"),
    (TypeError, "came from ORT", "api.AllocatorFree(api.GetAllocatorWithDefaultOptions(), b'mine')"),
    (ValueError, "len is 3, but data has 2", "api.CreateOpAttr('a', [1, 2], 3, api.ORT_OP_ATTR_INTS)"),
    (ValueError, "length cannot be -1", "api.GetStringTensorContent(x, -1, 0)"),
]


@pytest.mark.parametrize(("error", "message", "call"), MISTAKES, ids=[each[1] for each in MISTAKES])
def test_a_mistake_is_explained(library, own, session, cpu, wrap, error, message, call):
    names = {"api": library.api, "ffi": library.ffi, "np": np, "session": session, "cpu": cpu}
    with pytest.raises(error, match=message):
        eval(call, {**names, "x": own(wrap()[0])})


def test_a_kernel_sees_its_preallocated_output(library, api, own, wrap):
    seen = []

    def compute(context):
        seen.append(api.KernelContext_GetPreallocatedOutput(context, 0))
        seen[-1] = seen[-1] and floats(library, seen[-1])
        assert not api.KernelContext_GetSyncStream(context)
        api.KernelContext_GetOutput(context, 0, [4])

    with (
        CustomOp(library, "test.ops", "Copy", compute) as op,
        Session(library, models.custom_op(), custom_ops=[op]) as session,
    ):
        x = own(wrap()[0])
        own(*api.Run(session, None, ["x"], [x], ["y"]))
        api.Run(session, None, ["x"], [x], ["y"], [own(wrap([5, 6, 7, 8])[0])])
    assert not seen[0]
    assert seen[1] == [5, 6, 7, 8]
