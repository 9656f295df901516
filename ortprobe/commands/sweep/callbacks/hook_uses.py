"""The callbacks that programs give to ORT one by one: for threads, logs, compiled models and `RunAsync`."""

from __future__ import annotations

import ctypes
import queue
from contextlib import suppress
from typing import Any

from ortprobe.api.allocator import handed_over
from ortprobe.api.calls.codegen import error_from
from ortprobe.api.ffi import address
from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.callbacks.bench import (
    FATAL,
    Bench,
    Use,
    check_ones,
    new_options,
    new_session,
    new_tensor,
    run,
)
from ortprobe.commands.sweep.callbacks.device import version
from ortprobe.errors import InconclusiveError, OrtError

CREATE_THREAD = "OrtCustomCreateThreadFn"
WRITERS = ("OrtWriteBufferFunc", "OrtGetInitializerLocationFunc")

_MODEL = models.chain("Abs", "Mul")
_THREADS = 3  # the caller's and two more, so that one can fail when another has started


class _ThreadHooks:
    """For `Bench.once`. Each thread holds a handle, which shows as a leak if ORT never joins that thread."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._libc = bench, ctypes.CDLL(None)
        self._held: dict[int, Any] = {}
        self.create = bench.c_function(CREATE_THREAD, self._create)
        self.join = bench.c_function("OrtCustomJoinThreadFn", self._join)
        self.options = bench.ffi.new("int*")
        self.created = 0

    def _create(self, options: Any, work: Any, argument: Any) -> Any:
        bench, thread = self._bench, ctypes.c_size_t()
        start = (ctypes.c_void_p(address(each)) for each in (work, argument))
        if bench.strikes(CREATE_THREAD) or self._libc.pthread_create(ctypes.byref(thread), None, *start):
            return bench.ffi.NULL
        self._held[thread.value] = handed_over(bench.api.CreateRunOptions())
        self.created += 1
        return bench.ffi.cast("OrtCustomThreadHandle", thread.value)

    def _join(self, thread: Any) -> None:
        self._bench.release(self._held.pop(address(thread)))
        self._libc.pthread_join(ctypes.c_size_t(address(thread)), None)


def _expect(happened: object, what: str) -> None:
    if not happened:
        raise InconclusiveError(f"the runtime never called {what}")


def session_threads(bench: Bench) -> None:
    """Run a session whose threads the program starts and joins."""
    api, hooks, options = bench.api, bench.once(_ThreadHooks), new_options(bench)
    api.SetIntraOpNumThreads(options, _THREADS)
    api.SessionOptionsSetCustomCreateThreadFn(options, hooks.create)
    api.SessionOptionsSetCustomJoinThreadFn(options, hooks.join)
    api.SessionOptionsSetCustomThreadCreationOptions(options, hooks.options)
    run(bench, new_session(bench, _MODEL, options))
    _expect(hooks.created, CREATE_THREAD)


def _run_in(bench: Bench, env: Any, options: Any) -> None:
    """For a use that makes the environment itself, and so must not ask for `bench.env`."""
    run(bench, bench.own(bench.api.CreateSessionFromArray(bench.own(env), _MODEL, options)))


def _logger(bench: Bench) -> tuple[Any, list[int]]:
    """For `Bench.once`: an `OrtLoggingFunction`, and the levels that it has been given."""
    levels: list[int] = []
    return bench.c_function("OrtLoggingFunction", lambda state, level, *texts: levels.append(level)), levels


def global_threads(bench: Bench) -> None:
    """Run in an environment whose threads the program starts and joins, and whose log it takes."""
    api, hooks = bench.api, bench.once(_ThreadHooks)
    threading = bench.own(api.CreateThreadingOptions())
    api.SetGlobalIntraOpNumThreads(threading, _THREADS)
    api.SetGlobalInterOpNumThreads(threading, 1)
    api.SetGlobalSpinControl(threading, 0)
    api.SetGlobalCustomCreateThreadFn(threading, hooks.create)
    api.SetGlobalCustomJoinThreadFn(threading, hooks.join)
    api.SetGlobalCustomThreadCreationOptions(threading, hooks.options)
    options, log = new_options(bench), bench.once(_logger)[0]
    api.DisablePerSessionThreads(options)
    _run_in(
        bench, api.CreateEnvWithCustomLoggerAndGlobalThreadPools(log, None, FATAL, "", threading), options
    )
    _expect(hooks.created, CREATE_THREAD)


def _work_callbacks(bench: Bench) -> dict[str, Any]:
    """For `Bench.once`."""
    return {
        "on_enqueue": bench.c_function("OrtThreadPoolWorkEnqueueFn", lambda context: bench.ffi.NULL),
        "on_start_work": bench.c_function("OrtThreadPoolWorkStartFn", lambda context, data: None),
        "on_stop_work": bench.c_function("OrtThreadPoolWorkStopFn", lambda context, data: None),
        "on_abandon": bench.c_function("OrtThreadPoolWorkAbandonFn", lambda context, data: None),
    }


def pool_work(bench: Bench) -> None:
    """Run with callbacks around each piece of a thread pool's work, which most builds refuse."""
    config = bench.ffi.new("OrtThreadPoolCallbacksConfig*", bench.once(_work_callbacks))
    config.version = version(bench)
    with suppress(OrtError):
        bench.api.SetPerSessionThreadPoolCallbacks(bench.env, config)
    run_async(bench)


def logging(bench: Bench) -> None:
    """Take the log of an environment, and of a session."""
    api, options, (log, levels) = bench.api, new_options(bench), bench.once(_logger)
    levels.clear()
    api.SetSessionLogSeverityLevel(options, api.ORT_LOGGING_LEVEL_INFO)
    env = api.CreateEnvWithCustomLogger(log, None, api.ORT_LOGGING_LEVEL_INFO, "ortprobe")
    _run_in(bench, env, options)
    if bench.ort.has("SetUserLoggingFunction"):
        api.SetUserLoggingFunction(options, log, None)
        run(bench, bench.own(api.CreateSessionFromArray(env, _MODEL, options)))
    _expect(levels, "the logging function")


def run_async(bench: Bench) -> None:
    """Run with `RunAsync`: once rightly, and once for an output that the model lacks."""
    api, options = bench.api, new_options(bench)
    api.SetIntraOpNumThreads(options, 2)
    session, feeds = new_session(bench, _MODEL, options), [new_tensor(bench)]
    statuses: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for name in ("y", "no such output"):
        outputs = api.RunAsync(session, None, ["x"], feeds, [name], lambda *given: statuses.put(given[-1]))
        if status := statuses.get():
            error = error_from(bench.ort.raw, "RunAsync", status)
            if name == "y":
                raise error
        else:
            check_ones(bench, bench.own(outputs[0]))


def model_writing(bench: Bench) -> None:
    """Compile a model into the program's callbacks, which put its weights into another file."""

    def locate(state: Any, name: Any, value: Any, old: Any, out: Any) -> None:
        out[0] = handed_over(api.CreateExternalInitializerInfo("weights.bin", 0, len(models.ONES)))

    api = bench.api
    job = bench.own(api.CreateModelCompilationOptionsFromSessionOptions(bench.env, new_options(bench)))
    write, place = bench.c_function(WRITERS[0], lambda *data: None), bench.c_function(WRITERS[1], locate)
    api.ModelCompilationOptions_SetInputModelFromBuffer(job, _MODEL)
    api.ModelCompilationOptions_SetOutputModelWriteFunc(job, write, None)
    api.ModelCompilationOptions_SetOutputModelGetInitializerLocationFunc(job, place, None)
    for callback in WRITERS:
        bench.watch(callback, lambda *arguments: None)
    api.CompileModel(bench.env, job)
    with suppress(OrtError):
        bench.own(api.CreateExternalInitializerInfo("weights.bin", -1, 0))


USES: tuple[Use, ...] = (session_threads, global_threads, pool_work, logging, run_async, model_writing)
