"""Probes of running one session again and again.

Where the arena is not the subject it is off: it would hide leaks, and its size would depend on timing.
"""

from __future__ import annotations

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from ortprobe.api.calls.codegen import error_from
from ortprobe.api.values import create_feeds
from ortprobe.errors import OrtError
from ortprobe.inputs import models as embedded
from ortprobe.probes.fixture import Steps, must_fail, subject
from ortprobe.probes.settings import Settings

if TYPE_CHECKING:
    from ortprobe.runtime import Runtime

_WORKERS = 2


def probe_inference(ort: Runtime, settings: Settings) -> Steps:
    with subject(ort, settings) as model, model.session(arena=True) as session:
        feeds = model.feeds(session)
        yield lambda: model.run(session, feeds)


def probe_inference_no_arena(ort: Runtime, settings: Settings) -> Steps:
    with subject(ort, settings) as model, model.session(arena=False) as session:
        feeds = model.feeds(session)
        yield lambda: model.run(session, feeds)


def probe_failing_run(ort: Runtime, settings: Settings) -> Steps:
    """Makes a refused run and a terminated one. On embedded models, a third fails in a kernel."""
    api = ort.api
    with subject(ort, settings) as model, ExitStack() as stack:
        session = stack.enter_context(model.session(arena=False))
        values = create_feeds(ort, stack, model.feeds(session), session.inputs)
        outputs = [info.name for info in session.outputs]
        stop = api.CreateRunOptions()
        stack.callback(api.ReleaseRunOptions, stop)
        api.RunOptionsSetTerminate(stop)
        reshape = (
            None
            if settings.models
            else stack.enter_context(ort.session(embedded.reshape(), arena=False, threads=1))
        )

        def step() -> None:
            with must_fail("asking for an unknown output"):
                session.run(values, ["no such output"])
            # A graph with nothing to execute finishes all the same.
            with suppress(OrtError):
                for value in api.Run(session.handle, stop, list(values), list(values.values()), outputs):
                    api.ReleaseValue(value)
            if reshape:
                with must_fail("reshaping 6 values into 5 by 5"):
                    reshape.run({"x": [1, 2, 3, 4, 5, 6], "shape": [5, 5]})

        yield step


def probe_io_binding(ort: Runtime, settings: Settings) -> Steps:
    api = ort.api
    with subject(ort, settings) as model, model.session(arena=False) as session, ExitStack() as stack:
        values = create_feeds(ort, stack, model.feeds(session), session.inputs)
        allocator = api.GetAllocatorWithDefaultOptions()
        memory = api.CreateCpuMemoryInfo(api.OrtDeviceAllocator, api.OrtMemTypeDefault)
        stack.callback(api.ReleaseMemoryInfo, memory)
        options = api.CreateRunOptions()  # old builds do not take NULL here
        stack.callback(api.ReleaseRunOptions, options)

        def step() -> None:
            binding = api.CreateIoBinding(session.handle)
            try:
                with model.running():
                    for name, value in values.items():
                        api.BindInput(binding, name, value)
                    for info in session.outputs:
                        api.BindOutputToDevice(binding, info.name, memory)
                    api.RunWithBinding(session.handle, options, binding)
                names, lengths, _ = api.GetBoundOutputNames(binding, allocator)
                api.AllocatorFree(allocator, names)
                api.AllocatorFree(allocator, lengths)
                results, count = api.GetBoundOutputValues(binding, allocator)
                for index in range(count):
                    api.ReleaseValue(results[index])
                api.AllocatorFree(allocator, results)
            finally:
                api.ReleaseIoBinding(binding)

        yield step


def probe_run_async(ort: Runtime, settings: Settings) -> Steps:
    api = ort.api
    statuses: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def finished(user_data: Any, outputs: Any, count: int, status: Any) -> None:
        statuses.put(status)

    with subject(ort, settings) as model, model.session(arena=False) as session, ExitStack() as stack:
        values = create_feeds(ort, stack, model.feeds(session), session.inputs)
        outputs = [info.name for info in session.outputs]

        def step() -> None:
            with model.running():
                results = api.RunAsync(
                    session.handle, None, list(values), list(values.values()), outputs, finished
                )
                status = statuses.get()
                for result in results:
                    api.ReleaseValue(result)
                if status:
                    raise error_from(ort.raw, "RunAsync", status)

        yield step


def probe_concurrent_runs(ort: Runtime, settings: Settings) -> Steps:
    together = threading.Barrier(_WORKERS)  # also makes each worker take exactly one task
    with (
        subject(ort, settings) as model,
        model.session(arena=False) as session,
        ThreadPoolExecutor(_WORKERS) as pool,
    ):
        feeds = model.feeds(session)

        def run(worker: int) -> None:
            together.wait()
            model.run(session, feeds)

        list(pool.map(lambda worker: together.wait(), range(_WORKERS)))  # starts the threads
        yield lambda: list(pool.map(run, range(_WORKERS)))
