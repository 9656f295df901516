"""The tracer in this process."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import _cffi_backend
import numpy as np
from numpy.typing import NDArray

from ortprobe import contract
from ortprobe.contract.pairs import Pair
from ortprobe.errors import UsageError
from ortprobe.ledger import layout
from ortprobe.ledger.folder import ledger_files, why_not_made
from ortprobe.ledger.python_frames import INTERRUPTED, PythonFrames
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.tables import TABLES
from ortprobe.ledger.vendor_pairs import encode
from ortprobe.system import tracer_library

_PYTHON_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"


class Tracer(Ledger):
    def __init__(self, directory: Path | None) -> None:
        self.directory = directory
        self._library = tracer_library.load()
        if self._library.ortprobe_header_size() != layout.LEDGER_HEADER.itemsize:
            raise UsageError(
                "the tracer was built from other sources", "install the package again: pip install ."
            )
        address = self._library.ortprobe_attach(os.fsencode(directory) if directory else None)
        if not address:
            for failure in filter(None, map(why_not_made, ledger_files(directory) if directory else ())):
                raise UsageError(f"the process cannot be traced: {failure.problem}", failure.remedy)
            raise UsageError(
                f"the ledger could not be created in {directory or 'memory'}",
                "make room there, or set TMPDIR to another folder",
            )
        super().__init__(memoryview((ctypes.c_char * layout.LOG_END).from_address(address)).cast("B"))
        self._sizes = dict.fromkeys(TABLES, 64)
        self.add_pairs(contract.vendor_pairs())
        self._follow_python_lines()
        self._follow_python_module()

    def _follow_python_lines(self) -> None:
        # The backend alone: cffi.FFI() would bring in the C parser.
        ffi: Any = _cffi_backend.FFI()
        self._finder = ffi.callback(
            "uint64_t(*)(void)", PythonFrames(self._library.ortprobe_text), onerror=_on_error
        )
        self._library.ortprobe_set_place_finder(int(ffi.cast("uintptr_t", self._finder)))
        atexit.register(self._library.ortprobe_set_place_finder, None)

    def _follow_python_module(self) -> None:
        """Names the calls of an onnxruntime imported already. The tracer sees a later one by itself."""
        module = sys.modules.get(_PYTHON_MODULE)
        members = list(vars(module).values()) if module else []
        members += [m for owner in members if isinstance(owner, type) for m in vars(owner).values()]
        for member in members:
            function = getattr(member, "__func__", member)
            if isinstance(function, types.BuiltinFunctionType):
                # A built-in function starts with a pointer to its PyMethodDef.
                definition = ctypes.c_size_t.from_address(id(function) + object.__basicsize__).value
                self._library.ortprobe_hook_method(definition)

    def add_pairs(self, pairs: Iterable[Pair]) -> None:
        if not self._library.ortprobe_add_pairs(encode(pairs)):
            raise UsageError(
                "there are too many pairs to follow", "keep to about 90 resource types and 200 pairs"
            )

    def scan(self) -> None:
        """Catches up with libraries that were loaded without announcing themselves."""
        self._library.ortprobe_scan()

    def listen_for_time_out(self, stop: int, show_python: int) -> None:
        """See native/hooks/time_out.h."""
        self._library.ortprobe_listen_for_time_out(stop, show_python)

    def hand_over(self, handle: int) -> None:
        """A callback gives this handle to ORT, which is to blame if it is never released."""
        self._library.ortprobe_hand_over(handle)

    def next_epoch(self) -> int:
        """Whatever is made from now on has at least this epoch."""
        return int(self._library.ortprobe_next_epoch())

    def restart_peak(self) -> None:
        """Has the tracer note the highest peak from now on. See native/ledger/moments.h."""
        self._library.ortprobe_restart_peak()

    def refresh(self) -> None:
        """Counts what is live, and drops descriptors that were closed unseen."""
        self._library.ortprobe_refresh()

    def records(self, table: str) -> Iterator[NDArray[Any]]:
        while True:
            room = np.empty(self._sizes[table], TABLES[table])
            count = self._library.ortprobe_copy(list(TABLES).index(table), room.ctypes.data, len(room))
            self._sizes[table] = count + count // 8 + 64
            if count <= len(room):
                yield room[:count]
                return


def _on_error(kind: type[BaseException], _error: BaseException, _traceback: object) -> int:
    return INTERRUPTED if issubclass(kind, KeyboardInterrupt) else 0


_lock = threading.Lock()
_tracer: Tracer | None = None


def attach(directory: Path | None = None) -> Tracer:
    """Starts tracing, once. With a `directory`, the ledger is a file there."""
    global _tracer
    with _lock:
        if _tracer is None:
            os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
            _tracer = Tracer(directory)
    _tracer.scan()
    return _tracer
