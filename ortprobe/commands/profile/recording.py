"""The children that run the model: one records runs through the tracer's log, and others measure RSS."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import default_rng  # now, or its import would count as memory that a run adds

from ortprobe.api.ffi import address
from ortprobe.api.values import create_feeds
from ortprobe.commands.profile.runs import HEAP, Buffer, Free, Pool, Run, Step, Tensor
from ortprobe.errors import OrtError, UsageError
from ortprobe.inputs.types import element_type, type_name
from ortprobe.ledger.in_process import attach
from ortprobe.probes.ranges import Sizes
from ortprobe.probes.workload import LoadedModel, RunPlan, ShapeRun, failure_of, resident
from ortprobe.report.frames import Node
from ortprobe.system import tracer_library
from ortprobe.system.child import reset_peak_rss

# The kinds of entries, and the functions that the log calls, as in native/ort/run_log.c.
_ALLOC, _FREE, _ENTER, _OUTPUT, _LEAVE = range(5)
_FUNCTIONS = (
    "ReleaseStatus",
    "KernelContext_GetInputCount",
    "KernelContext_GetOutputCount",
    "KernelContext_GetInput",
    "HasValue",
    "IsTensor",
    "GetTensorMutableData",
    "GetTensorTypeAndShape",
    "GetTensorElementType",
    "GetDimensionsCount",
    "GetDimensions",
    "ReleaseTensorTypeAndShapeInfo",
)
# A node takes about 25 words of the log, and 1 kB once it is read.
_MOST_NODES = 200_000
_LOG_WORDS = 25 * _MOST_NODES
# ORT asks for up to this much more than a tensor takes, to align it and to let kernels read past its end.
_PADDING = 512
# The second run of a shape allocates its memory pattern, and the third finds the arena as all later ones do.
REPEATS = 3
# An input with no more values than this, in a fixed shape, is a setting such as a sample rate, and not data.
_LONGEST_SETTING = 4


class Scrambled(Sizes):
    """A shape that is to be run with other values than the usual ones."""


@dataclass(frozen=True)
class Recording:
    """A run. `placed` has the bytes of outputs that lay in no buffer of their own, by the subgraph's node.

    Those are in a memory pattern, or from an allocator that the tracer does not see.
    """

    run: Run
    placed: dict[Node | None, int]


class _Log:
    """The tracer's log. Make it before the runtime is opened."""

    def __init__(self) -> None:
        self._switch = tracer_library.load().ortprobe_log_run
        self._switch.restype = ctypes.c_size_t
        self._switch.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
        self._words = (ctypes.c_size_t * _LOG_WORDS).from_buffer(mmap.mmap(-1, 8 * _LOG_WORDS))
        self._switch(None, 0, None)
        attach()

    def start(self, functions: Any = None) -> None:
        """Without the API's `functions`, it logs the arenas alone."""
        self._switch(self._words, _LOG_WORDS, functions)

    def stop(self) -> list[int]:
        if (count := self._switch(None, 0, None)) > _LOG_WORDS:
            raise UsageError(
                f"a run executes more than about {_MOST_NODES:,} nodes, which is too many to record",
                "choose sizes with --dim that make its loops shorter",
            )
        return list(self._words[:count])


def _entries(words: list[int]) -> Iterator[tuple[int, list[int]]]:
    at = 0
    while at < len(words):
        end = at + 2 + words[at + 1]
        yield words[at], words[at + 2 : end]
        at = end


def read_log(words: list[int], pools: dict[int, Pool]) -> Recording:
    """Builds the tree. Buffers of arenas that are not in `pools` are left out."""
    run, placed = Run(Step(None), {}, {}), dict[Node | None, int]()
    path = [run.root]
    alive: dict[int, tuple[Buffer, Step]] = {}  # by address, with the step that allocated it
    for kind, entry in _entries(words):
        step = path[-1]
        # Outside nodes the heap has only the run's own tables, and a memory pattern if there is no arena.
        if kind == _ALLOC and entry[0] in pools and (entry[0] or step.node):
            buffer = Buffer(pools[entry[0]])
            alive[entry[1]], run.sizes[buffer] = (buffer, step), entry[2]
            step.events.append(buffer)
        elif kind == _FREE and entry[0] in alive:
            step.events.append(Free(alive.pop(entry[0])[0]))
        elif kind == _ENTER:
            texts = [ctypes.string_at(*entry[at : at + 2]) for at in (0, 2)] if entry else [b"", b"?"]
            path.append(Step(Node(*(text.decode(errors="replace") for text in texts))))
            step.events.append(path[-1])
        elif kind == _LEAVE:
            path.pop()
        elif kind == _OUTPUT:
            where, type_code, *shape = entry
            size = tensor_bytes(type_name(type_code), tuple(shape))
            if where not in alive or alive[where][1] is path[-2]:
                placed[path[-2].node] = placed.get(path[-2].node, 0) + size
            if where in alive and not any(alive[where][1] is each for each in step.steps()[1:]):
                tensor = Tensor(alive[where][0], type_name(type_code))
                step.outputs.append(tensor)
                run.shapes[tensor] = tuple(shape)
                if 0 < run.sizes[tensor.buffer] - size < _PADDING and alive[where][1] is step:
                    run.sizes[tensor.buffer] = size
    return Recording(run, placed)


def tensor_bytes(kind: str, shape: tuple[int, ...]) -> int:
    """0 for a type that is newer than ortprobe."""
    with suppress(UsageError):
        return element_type(kind).size(shape)
    return 0


class _TracedModel(LoadedModel):
    def __init__(self, plan: RunPlan) -> None:
        self._log = _Log()
        self._log.start()
        super().__init__(plan)
        self._loading = self._log.stop()
        pointers = [address(getattr(self.library.raw, name)) for name in _FUNCTIONS]
        self._functions = (ctypes.c_size_t * len(pointers))(*pointers)
        self._pools = {0: HEAP}

    def _feeds(self, stack: ExitStack, shape: Sizes) -> tuple[dict[str, Any], int]:
        """Makes the inputs and counts their bytes. RSS peaks from here, when their first copy has gone."""
        arrays = self.arrays(shape)
        if isinstance(shape, Scrambled):
            arrays |= {name: _scrambled(arrays[name]) for name in self._data_inputs(arrays)}
        size = sum(getattr(array, "nbytes", 0) for array in arrays.values())
        feeds = create_feeds(self.library, stack, arrays, self.session.inputs)
        del arrays
        reset_peak_rss()
        return feeds, size

    def _data_inputs(self, arrays: dict[str, Any]) -> Iterator[str]:
        """The generated tensors of numbers, other than settings."""
        chosen = set(self._workload.values)
        if self._workload.inputs:
            with np.load(self._workload.inputs) as archive:
                chosen |= set(archive.files)
        for info in self.session.inputs:
            array, is_open = arrays[info.name], not all(isinstance(size, int) for size in info.shape)
            is_numbers = isinstance(array, np.ndarray) and array.dtype.kind in "fiub"
            if is_numbers and info.name not in chosen and (is_open or array.size > _LONGEST_SETTING):
                yield info.name

    def _record(self, feeds: dict[str, Any]) -> Recording:
        self._log.start(self._functions)
        try:
            result = self.run_alone(feeds)
        finally:
            words = self._log.stop()
        self.release([result])
        for arena in {entry[0] for kind, entry in _entries(words) if kind == _ALLOC} - self._pools.keys():
            self._pools[arena] = self._pool(arena)
        return read_log(words, self._pools)

    def _pool(self, arena: int) -> Pool:
        """Every allocator of ORT's has its `OrtMemoryInfo` right after the pointer to its vtable."""
        api, has = self.library.api, self.library.has
        info = self.library.ffi.cast("OrtMemoryInfo*", arena + 8)
        name = api.MemoryInfoGetName(info)
        is_host = (
            name == "Cpu"
            or api.MemoryInfoGetMemType(info) != api.OrtMemTypeDefault  # pinned
            or (has("MemoryInfoGetDeviceMemType") and api.MemoryInfoGetDeviceMemType(info))  # the same
            or (has("MemoryInfoGetDeviceType") and not api.MemoryInfoGetDeviceType(info))
        )
        return Pool(name, None if is_host else f"{name}:{api.MemoryInfoGetId(info)}")


def _scrambled(array: Any) -> Any:
    """Floats of either sign and many magnitudes, with zeros. Integers stay valid as indices and masks."""
    random = default_rng(0)
    if array.dtype.kind != "f":
        return array ^ np.resize(np.array([1, 0, 0], array.dtype), array.shape)
    pattern = random.standard_normal(1021) * 10 ** random.uniform(-2, 2, 1021)
    pattern[::3] = 0
    return np.resize(pattern.astype(array.dtype), array.shape)


class Recorder(_TracedModel):
    """Runs each shape once. Its output is a `Recording`, or the `Failure` of a shape that does not run."""

    def run(self, shape: Sizes) -> ShapeRun:
        with ExitStack() as stack:
            feeds, input_bytes = self._feeds(stack, shape)
            try:
                recording = self._record(feeds)
                result: object = replace(recording, run=replace(recording.run, input_bytes=input_bytes))
            except OrtError as error:
                result = failure_of(error)
        return ShapeRun(0, resident("VmRSS"), resident("VmHWM"), [result])


class Measurer(_TracedModel):
    """Runs a shape again and again. Its output is the peak of RSS in the first run."""

    def run(self, shape: Sizes) -> ShapeRun:
        peaks = []
        with ExitStack() as stack:
            feeds, _ = self._feeds(stack, shape)
            for _ in range(REPEATS):
                self.release(self.run_together(feeds))
                peaks.append(resident("VmHWM"))
            return ShapeRun(0, resident("VmRSS"), peaks[-1], [peaks[0], *self._more(feeds)])

    def _more(self, feeds: dict[str, Any]) -> list[Any]:
        return []


class Calibrator(Measurer):
    """Also gives the nodes whose subgraphs have memory patterns, and what loading did in the arenas."""

    def _more(self, feeds: dict[str, Any]) -> list[Any]:
        return [set(self._record(feeds).placed), read_log(self._loading, self._pools).run]
