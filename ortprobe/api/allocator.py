"""Implements an `OrtAllocator` in Python.

The callbacks and structs are reused and never freed. A tensor that outlives its allocator can then still give
its block back, where freed memory would crash the process.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortprobe.api.ffi import address, compiled_ffi
from ortprobe.api.library import Library
from ortprobe.api.lifetime import Helper, hold_environment
from ortprobe.errors import UsageError
from ortprobe.ledger.in_process import attach
from ortprobe.system.tracer_library import library_path
from ortprobe.types import OrtAllocator

if TYPE_CHECKING:
    pass


_VERSION = 25  # the newest version of the struct whose callbacks are all filled in here
_SPARE_BYTES = 256  # zeros after the struct, for a newer runtime that reads its members unasked

_by_address: dict[int, Allocator] = {}
_lock = threading.Lock()  # two threads must not take the same spare struct


class Allocator(Helper[OrtAllocator]):
    """An `OrtAllocator` that hands out host memory, until `close()` or the end of its `with` block.

    `memory_info` is an `OrtMemoryInfo*` that stays yours and must outlive it; the default is the CPU's.
    `shared` registers it with the environment, for sessions that have `session.use_env_allocators`.
    `fail_if(callback, size)` is asked before each callback that can fail, by its C name. If the answer is
    true, that callback returns NULL or a status. If it raises, so does `close()`.
    """

    def __init__(
        self,
        library: Library,
        memory_info: Any = None,
        *,
        shared: bool = False,
        fail_if: Callable[[str, int], object] | None = None,
    ) -> None:
        api, ffi = library.api, library.ffi
        if fail_if is not None and not callable(fail_if):
            raise TypeError(f"fail_if must be a function of (callback, size), not {type(fail_if).__name__}")
        self._library, self._fail_if, self._plugin = library, fail_if, plugin_library()
        self._cpu = api.AllocatorGetInfo(api.GetAllocatorWithDefaultOptions())
        self._info = self._cpu if memory_info is None else getattr(memory_info, "handle", memory_info)
        api.MemoryInfoGetId(self._info)  # refuses what is no memory info
        self._blocks: set[int] = set()
        self._error: BaseException | None = None
        self._retired = False
        with _lock:
            spare = (old._memory for old in _by_address.values() if old._retired and not old._blocks)
            self._memory: Any = next(spare, None) or _new_struct()
            struct = ffi.cast("OrtAllocator*", self._memory)
            _by_address[address(struct)] = self
        struct.version = min(library.api_version, _VERSION)
        with ExitStack() as stack:
            stack.callback(self._retire)
            if shared:
                env = hold_environment(library, stack)
                api.RegisterAllocator(env, struct)
                stack.callback(api.UnregisterAllocator, env, self._info)
            super().__init__("the allocator", struct, stack.pop_all().close)

    @property
    def outstanding(self) -> int:
        """How many of its blocks have not been given back."""
        return len(self._blocks)

    def close(self) -> None:
        super().close()
        error, self._error = self._error, None
        if error:
            raise error

    def _retire(self) -> None:
        self._info, self._fail_if, self._retired = self._cpu, None, True

    def _fails(self, callback: str, size: int = 0) -> bool:
        try:
            return bool(self._fail_if and self._fail_if(callback, size))
        except BaseException as error:
            self._error = error
            return True

    def _allocate(self, callback: str, size: int) -> Any:
        block = None if self._fails(callback, size) else self._plugin.ortprobe_plugin_allocate(size)
        if block:
            self._blocks.add(block)
        return self._library.ffi.cast("void*", block or 0)

    def _free(self, pointer: Any) -> None:
        if (block := address(pointer)) in self._blocks:
            self._blocks.remove(block)
            self._plugin.ortprobe_plugin_free(block)
        elif block:
            self._error = UsageError(
                f"the allocator was given {block:#x} to free, which is not one of its live blocks",
                "free each block once, with the allocator that it came from",
            )

    def _status(self, callback: str) -> Any:
        api = self._library.api
        if self._fails(callback):
            return handed_over(api.CreateStatus(api.ORT_FAIL, f"the allocator's {callback} was told to fail"))
        return self._library.ffi.NULL

    def _get_stats(self, out: Any) -> Any:
        api = self._library.api
        if not (status := self._status("GetStats")):
            out[0] = api.CreateKeyValuePairs()
            api.AddKeyValuePair(out[0], "NumAllocs", str(self.outstanding))
        return status


def _new_struct() -> Any:
    ffi = compiled_ffi()
    memory = ffi.new("char[]", ffi.sizeof("OrtAllocator") + _SPARE_BYTES)
    ffi.cast("OrtAllocator*", memory)[0] = _callbacks()
    return memory


@functools.cache
def _callbacks() -> dict[str, Any]:
    def of(this: Any) -> Allocator:
        return _by_address[address(this)]

    functions: dict[str, Callable[..., Any]] = {
        "Alloc": lambda this, size: of(this)._allocate("Alloc", size),
        "Free": lambda this, block: of(this)._free(block),
        "Info": lambda this: of(this)._info,
        "Reserve": lambda this, size: of(this)._allocate("Reserve", size),
        "GetStats": lambda this, out: of(this)._get_stats(out),
        "AllocOnStream": lambda this, size, stream: of(this)._allocate("AllocOnStream", size),
        "Shrink": lambda this: of(this)._status("Shrink"),
    }
    ffi = compiled_ffi()
    fields = dict(ffi.typeof("OrtAllocator").fields)
    return {name: ffi.callback(fields[name].type, function) for name, function in functions.items()}


def plugin_path() -> Path:
    return library_path().with_name("libortprobe_plugin.so")


@functools.cache
def plugin_library() -> Any:
    """Loads native/plugin/library/plugin.c, which has the parts of callbacks that must be in a C library."""
    library = ctypes.CDLL(str(plugin_path()))
    library.ortprobe_plugin_allocate.restype = ctypes.c_void_p
    library.ortprobe_plugin_allocate.argtypes = [ctypes.c_size_t]
    library.ortprobe_plugin_free.restype = None
    library.ortprobe_plugin_free.argtypes = [ctypes.c_void_p]
    attach()  # to have it followed
    return library


def handed_over(handle: Any) -> Any:
    """Tells the tracer that a callback gives this handle to ORT, so that a leak of it is blamed on ORT."""
    _tracer().hand_over(address(handle))
    return handle


_tracer = functools.cache(attach)
