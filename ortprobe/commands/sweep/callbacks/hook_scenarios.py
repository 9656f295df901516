"""Scenarios with a program's allocator, and its hooks for threads, logs, compiled models and `RunAsync`."""

from __future__ import annotations

import ctypes
import queue
from typing import Any

from ortprobe.api.allocator import handed_over
from ortprobe.api.calls.codegen import error_from
from ortprobe.api.ffi import address
from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.callbacks.device import version
from ortprobe.commands.sweep.callbacks.harness import FATAL, Harness, Scenario, members, returns_status
from ortprobe.errors import InconclusiveError
from ortprobe.inputs.models import FLOAT

CREATE_THREAD = "OrtCustomCreateThreadFn"
WRITERS = ("OrtWriteBufferFunc", "OrtGetInitializerLocationFunc")

_THREADS = 3  # the caller's and two more, so that one can fail when another has started


class _ThreadHooks:
    """Starts and joins ORT's threads. Each holds a handle, which leaks if ORT never joins that thread."""

    def __init__(self, h: Harness) -> None:
        self._h, self._libc = h, ctypes.CDLL(None)
        self._held: dict[int, Any] = {}
        self.create = h.c_function(CREATE_THREAD, self._create)
        self.join = h.c_function("OrtCustomJoinThreadFn", self._join)
        self.options = h.ffi.new("int*")
        self.created = 0

    def _create(self, options: Any, work: Any, argument: Any) -> Any:
        h, thread = self._h, ctypes.c_size_t()
        start = (ctypes.c_void_p(address(each)) for each in (work, argument))
        if h.should_fail(CREATE_THREAD) or self._libc.pthread_create(ctypes.byref(thread), None, *start):
            return h.ffi.NULL
        self._held[thread.value] = handed_over(h.api.CreateRunOptions())
        self.created += 1
        return h.ffi.cast("OrtCustomThreadHandle", thread.value)

    def _join(self, thread: Any) -> None:
        self._h.release(self._held.pop(address(thread)))
        self._libc.pthread_join(ctypes.c_size_t(address(thread)), None)


def _expect(happened: object, what: str) -> None:
    if not happened:
        raise InconclusiveError(f"the runtime never called {what}")


def session_threads(h: Harness) -> None:
    """Run a session whose threads the program starts and joins."""
    api, hooks, options = h.api, h.once(_ThreadHooks), h.new_options()
    api.SetIntraOpNumThreads(options, _THREADS)
    api.SessionOptionsSetCustomCreateThreadFn(options, hooks.create)
    api.SessionOptionsSetCustomJoinThreadFn(options, hooks.join)
    api.SessionOptionsSetCustomThreadCreationOptions(options, hooks.options)
    h.run(h.new_session(models.ABS_MUL, options))
    _expect(hooks.created, CREATE_THREAD)


def _run_in(h: Harness, env: Any, options: Any) -> None:
    """Runs a session in an environment that the scenario made itself, in place of `h.env`."""
    h.run(h.own(h.api.CreateSessionFromArray(h.own(env), models.ABS_MUL, options)))


def _logger(h: Harness) -> tuple[Any, list[int]]:
    """Makes an `OrtLoggingFunction`, and the list of levels that it is given. For `Harness.once`."""
    levels: list[int] = []
    return h.c_function("OrtLoggingFunction", lambda state, level, *texts: levels.append(level)), levels


def global_threads(h: Harness) -> None:
    """Run in an environment whose threads the program starts and joins, and whose log it takes."""
    api, hooks = h.api, h.once(_ThreadHooks)
    threading = h.own(api.CreateThreadingOptions())
    api.SetGlobalIntraOpNumThreads(threading, _THREADS)
    api.SetGlobalInterOpNumThreads(threading, 1)
    api.SetGlobalSpinControl(threading, 0)
    api.SetGlobalCustomCreateThreadFn(threading, hooks.create)
    api.SetGlobalCustomJoinThreadFn(threading, hooks.join)
    api.SetGlobalCustomThreadCreationOptions(threading, hooks.options)
    options, log = h.new_options(), h.once(_logger)[0]
    api.DisablePerSessionThreads(options)
    _run_in(h, api.CreateEnvWithCustomLoggerAndGlobalThreadPools(log, None, FATAL, "", threading), options)
    _expect(hooks.created, CREATE_THREAD)


def _work_callbacks(h: Harness) -> dict[str, Any]:
    """Makes the callbacks around a piece of a pool's work. For `Harness.once`."""
    return {
        "on_enqueue": h.c_function("OrtThreadPoolWorkEnqueueFn", lambda context: h.ffi.NULL),
        "on_start_work": h.c_function("OrtThreadPoolWorkStartFn", lambda context, data: None),
        "on_stop_work": h.c_function("OrtThreadPoolWorkStopFn", lambda context, data: None),
        "on_abandon": h.c_function("OrtThreadPoolWorkAbandonFn", lambda context, data: None),
    }


def pool_work(h: Harness) -> None:
    """Run with callbacks around each piece of a thread pool's work, which most builds refuse."""
    config = h.ffi.new("OrtThreadPoolCallbacksConfig*", h.once(_work_callbacks))
    config.version = version(h)
    h.attempt(h.api.SetPerSessionThreadPoolCallbacks, h.env, config)
    run_async(h)


def logging(h: Harness) -> None:
    """Take the log of an environment, and of a session."""
    api, options, (log, levels) = h.api, h.new_options(), h.once(_logger)
    levels.clear()
    api.SetSessionLogSeverityLevel(options, api.ORT_LOGGING_LEVEL_INFO)
    env = api.CreateEnvWithCustomLogger(log, None, api.ORT_LOGGING_LEVEL_INFO, "ortprobe")
    _run_in(h, env, options)
    if h.ort.has("SetUserLoggingFunction"):
        api.SetUserLoggingFunction(options, log, None)
        h.run(h.own(api.CreateSessionFromArray(env, models.ABS_MUL, options)))
    _expect(levels, "the logging function")


def run_async(h: Harness) -> None:
    """Run with `RunAsync`: once rightly, and once for an output that the model lacks."""
    api, options = h.api, h.new_options()
    api.SetIntraOpNumThreads(options, 2)
    session, feeds = h.new_session(models.ABS_MUL, options), [h.new_tensor()]
    statuses: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for name in ("y", "no such output"):
        outputs = api.RunAsync(session, None, ["x"], feeds, [name], lambda *given: statuses.put(given[-1]))
        if status := statuses.get():
            error = error_from(h.ort.raw, "RunAsync", status)
            if name == "y":
                raise error
        else:
            h.check_ones(h.own(outputs[0]))


def model_writing(h: Harness) -> None:
    """Compile a model into the program's callbacks, which put its weights into another file."""

    def locate(state: Any, name: Any, value: Any, old: Any, out: Any) -> None:
        out[0] = handed_over(api.CreateExternalInitializerInfo("weights.bin", 0, len(models.ONES)))

    api = h.api
    job = h.own(api.CreateModelCompilationOptionsFromSessionOptions(h.env, h.new_options()))
    write, place = h.c_function(WRITERS[0], lambda *data: None), h.c_function(WRITERS[1], locate)
    api.ModelCompilationOptions_SetInputModelFromBuffer(job, models.ABS_MUL)
    api.ModelCompilationOptions_SetOutputModelWriteFunc(job, write, None)
    api.ModelCompilationOptions_SetOutputModelGetInitializerLocationFunc(job, place, None)
    for callback in WRITERS:
        h.watch(callback, lambda *arguments: None)
    api.CompileModel(h.env, job)
    h.own(h.attempt(api.CreateExternalInitializerInfo, "weights.bin", -1, 0))


HOOK_SCENARIOS: tuple[Scenario, ...] = (
    session_threads,
    global_threads,
    pool_work,
    logging,
    run_async,
    model_writing,
)


# Those that fail with a status, or with NULL for a block.
ALLOCATOR_CALLBACKS = [
    f"OrtAllocator.{name}"
    for name, ctype in members("OrtAllocator").items()
    if returns_status(ctype) or ctype.result.cname == "void *"
]


def new_allocator(h: Harness, *, shared: bool = False) -> Any:
    def fail_if(callback: str, size: int) -> bool:
        return h.should_fail(f"OrtAllocator.{callback}")

    assert h.env  # which sets the log level, so it must come first
    return h.stack.enter_context(h.ort.allocator(shared=shared, fail_if=fail_if))


def tensors(h: Harness) -> None:
    """Make tensors in the allocator's memory, and ask for its statistics."""
    api, allocator = h.api, new_allocator(h)
    h.new_tensor(allocator)
    if h.ort.has("AllocatorGetStats"):
        h.own(api.AllocatorGetStats(allocator))
    if h.ort.has("CreateTensorWithDataAndDeleterAsOrtValue"):
        size = len(models.ONES)
        if block := api.AllocatorAlloc(allocator, size):
            h.own(api.CreateTensorWithDataAndDeleterAsOrtValue(allocator, block, size, [size // 4], FLOAT))


def shared(h: Harness) -> None:
    """Run a session whose memory comes from the allocator, and have a run shrink it."""
    allocator = new_allocator(h, shared=True)
    options = h.new_options(
        {"session.use_env_allocators": 1, "session.use_device_allocator_for_initializers": 1}
    )
    session = h.new_session(models.ABS_MUL, options)
    h.run(session)
    if not (allocator.outstanding or h.has_failed):
        raise InconclusiveError("the session did not use the allocator that was registered for it")
    h.run_shrinking(session, "cpu:0")


def names(h: Harness) -> None:
    """Have names and lists of names put into the allocator's memory."""
    api, allocator = h.api, new_allocator(h)
    session = h.new_session(models.ABS_MUL, h.new_options())
    api.AllocatorFree(allocator, api.SessionGetInputName(session, 0, allocator))
    keys, count = api.ModelMetadataGetCustomMetadataMapKeys(
        h.own(api.SessionGetModelMetadata(session)), allocator
    )
    for block in (*keys[0:count], keys):
        api.AllocatorFree(allocator, block)


def bound_outputs(h: Harness) -> None:
    """Have a binding's outputs and their names put into the allocator's memory."""
    api, allocator = h.api, new_allocator(h)
    binding = h.own(api.CreateIoBinding(h.new_session(models.ABS_MUL, h.new_options())))
    api.BindOutput(binding, "y", h.new_tensor())
    for block in api.GetBoundOutputNames(binding, allocator)[:2]:
        api.AllocatorFree(allocator, block)
    values, _ = api.GetBoundOutputValues(binding, allocator)
    h.own(values[0])
    api.AllocatorFree(allocator, values)


ALLOCATOR_SCENARIOS: tuple[Scenario, ...] = (tensors, shared, names, bound_outputs)
