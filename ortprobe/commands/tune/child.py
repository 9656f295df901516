"""The process that runs one setting. It has no tracer in it, so its memory is that of a plain program."""

from __future__ import annotations

import ctypes
import os
import re
import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ortprobe.api.errors import plain_message
from ortprobe.api.library import Library, open_library
from ortprobe.api.lifetime import hold_environment
from ortprobe.api.session import Session
from ortprobe.api.values import create_feeds
from ortprobe.commands.tune.digests import digest_value
from ortprobe.commands.tune.jobs import Failure, Job, Loaded, Step
from ortprobe.commands.tune.mix import Shape
from ortprobe.errors import OrtError, UsageError
from ortprobe.inputs.candidates import with_values
from ortprobe.report import changes
from ortprobe.report.data import RuntimeInfo
from ortprobe.system.linux import die_with

_OUT_OF_MEMORY = re.compile(
    r"bad_alloc|Failed to allocate|Available memory of|[Ii]nteger overflow|overflowed"
)
_SAME_AS_REQUESTED = 1
# Threads' stacks and heaps are reserved and hardly touched. This is room for those of a few hundred.
_UNTOUCHED = 4 << 30


def main(descriptor: int, parent: int) -> None:
    die_with(parent)
    channel = Connection(descriptor)
    job: Job = channel.recv()
    _protect_the_machine(job.memory_limit)
    try:
        _measure(job, channel)
    except (UsageError, OrtError, MemoryError) as error:
        channel.send(_failure(error))
    os._exit(0)  # nothing more is measured, and releasing a large session takes time


def _protect_the_machine(limit: int) -> None:
    """The parent enforces `limit`. Here, hopeless allocations fail before any of their pages is touched."""
    with suppress(OSError):  # should the parent be too late, the kernel kills this process before any other
        Path("/proc/self/oom_score_adj").write_text("1000")
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    reserved = 2 * limit + _UNTOUCHED  # an arena that doubles reserves up to twice what it touches
    if soft == resource.RLIM_INFINITY or reserved < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (reserved, hard))


def _failure(error: UsageError | OrtError | MemoryError) -> Failure:
    if isinstance(error, MemoryError) or (
        isinstance(error, OrtError) and _OUT_OF_MEMORY.search(error.message)
    ):
        return Failure("memory", "")
    if isinstance(error, UsageError):
        return Failure("refused", error.problem, error.remedy)
    return Failure("run", plain_message(error))


def _measure(job: Job, channel: Connection) -> None:
    library = open_library(job.workload.library)
    session = _create_session(library, job)
    runner = _Runner(library, session, job)
    runtime = RuntimeInfo(str(library.path), library.version)
    channel.send(Loaded(runtime, session.inputs, _memory("VmRSS"), _memory("VmHWM")))
    for shape in job.shapes:
        channel.recv()  # its turn
        channel.send(runner.step(shape))


def _create_session(library: Library, job: Job) -> Session:
    api, chosen = library.api, job.setting.changes
    entries = [changes.NO_PREPACKING_ENTRY] if changes.NO_PREPACKING in chosen else []
    if changes.EXACT_GROWTH in chosen:
        cpu = api.CreateCpuMemoryInfo(api.OrtArenaAllocator, api.OrtMemTypeDefault)
        arena = api.CreateArenaCfg(0, _SAME_AS_REQUESTED, -1, -1)
        api.CreateAndRegisterAllocator(hold_environment(library, ExitStack()), cpu, arena)
        entries.append(changes.SHARED_ARENA_ENTRY)
    return Session(
        library,
        job.workload.model,
        arena=False if changes.NO_ARENA in chosen else None,
        mem_pattern=False if changes.NO_PATTERNS in chosen else None,
        config=dict(entries),
        threads=job.workload.threads,
        custom_ops=job.workload.custom_ops,
    )


class _Runner:
    def __init__(self, library: Library, session: Session, job: Job) -> None:
        self._library, self._session, self._workload = library, session, job.workload
        self._outputs = [info.name for info in session.outputs]
        self._options = library.api.CreateRunOptions()
        if changes.SHRINKAGE in job.setting.changes:
            library.api.AddRunConfigEntry(self._options, *changes.SHRINKAGE_ENTRY)
        self._trim = ctypes.CDLL(None).malloc_trim if changes.TRIM in job.setting.changes else None
        concurrency = job.workload.concurrency
        self._map = ThreadPoolExecutor(concurrency).map if concurrency > 1 else map

    def step(self, shape: Shape) -> Step:
        """Runs one shape on every calling thread. The time includes releasing the outputs, and trimming."""
        library, session = self._library, self._session
        with ExitStack() as stack:
            arrays = with_values(session.example_inputs(shape, self._workload.inputs), self._workload.values)
            feeds = create_feeds(library, stack, arrays, session.inputs)
            del arrays  # the runtime has its own copy, and only that is to be measured
            runs = list(self._map(self._run, [feeds] * self._workload.concurrency))
        outputs = [each for value in runs[0][1] for each in digest_value(library, value)]
        start = time.perf_counter()
        for _, values in runs:
            for value in filter(None, values):
                library.api.ReleaseValue(value)
        if self._trim:
            self._trim(0)
        seconds = time.perf_counter() - start + statistics.mean(seconds for seconds, _ in runs)
        return Step(seconds, _memory("VmRSS"), _memory("VmHWM"), outputs)

    def _run(self, feeds: dict[str, Any]) -> tuple[float, list[Any]]:
        start = time.perf_counter()
        values = self._library.api.Run(
            self._session.handle, self._options, list(feeds), list(feeds.values()), self._outputs
        )
        return time.perf_counter() - start, values


def _memory(field: str) -> int:
    """getrusage is only for sandboxes that lack VmHWM, because its peak can be the parent's."""
    found = re.search(rf"^{field}:\s*(\d+)".encode(), Path("/proc/self/status").read_bytes(), re.MULTILINE)
    return 1024 * (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
