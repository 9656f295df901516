"""`OrtCustomOp` structs that call into Python.

The callbacks and structs are reused and never freed. A session that wrongly outlives its operator then gets
an error, where freed memory would crash the process before it could be reported.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortprobe.bindings.api.codegen import error_from

if TYPE_CHECKING:
    from ortprobe.bindings.library.open import Library

_VERSION = 17  # the newest version of the struct whose required callbacks are all filled in here
_STATUS_VERSION = 16  # the first with KernelComputeV2
_LAST_OPSET = 2**31 - 1


@dataclass
class Kernel:
    """What stands behind one struct. `errors` holds the latest exception of each thread."""

    name: Any
    inputs: list[int]
    outputs: list[int]
    compute: Callable[[Any], object]
    infer_shapes: Callable[[Any], object] | None
    errors: dict[int, BaseException] = field(default_factory=dict)


class OpStructs:
    """One runtime's structs. A struct's address also serves as its kernel pointer."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self.can_fail = library.api_version >= _STATUS_VERSION
        self._kernels: dict[int, Kernel] = {}
        self._structs: list[Any] = []
        self._spare: list[Any] = []
        self._lock = threading.Lock()  # two threads must not take the same spare struct
        null = library.ffi.NULL
        functions: dict[str, Callable[..., Any]] = {
            "CreateKernel": lambda op, api, info: op,
            "CreateKernelV2": self._create_kernel,
            "KernelDestroy": lambda kernel: None,
            "KernelCompute": self._compute_without_status,
            "KernelComputeV2": lambda op, context: self._call(op, self._kernel(op).compute, context),
            "InferOutputShapeFn": lambda op, context: self._call(op, self._kernel(op).infer_shapes, context),
            "GetName": lambda op: self._kernel(op).name,
            "GetExecutionProviderType": lambda op: null,
            "GetInputTypeCount": lambda op: len(self._kernel(op).inputs),
            "GetOutputTypeCount": lambda op: len(self._kernel(op).outputs),
            "GetInputType": lambda op, index: self._kernel(op).inputs[index],
            "GetOutputType": lambda op, index: self._kernel(op).outputs[index],
            "GetInputCharacteristic": lambda op, index: 0,  # required
            "GetOutputCharacteristic": lambda op, index: 0,
            "GetInputMemoryType": lambda op, index: 0,  # the default
            "GetVariadicInputMinArity": lambda op: 1,
            "GetVariadicInputHomogeneity": lambda op: 1,
            "GetVariadicOutputMinArity": lambda op: 1,
            "GetVariadicOutputHomogeneity": lambda op: 1,
            "GetStartVersion": lambda op: 1,
            "GetEndVersion": lambda op: _LAST_OPSET,
        }
        if self.can_fail:
            # 1.16 uses the V2 members only where the older ones are NULL.
            del functions["KernelCompute"], functions["CreateKernel"]
        fields = dict(library.ffi.typeof("OrtCustomOp").fields)
        self._callbacks = {
            name: library.ffi.callback(fields[name].type, fn) for name, fn in functions.items()
        }

    def take(self, kernel: Kernel) -> Any:
        """An `OrtCustomOp*` for `kernel`."""
        ffi = self._library.ffi
        with self._lock:
            if not self._spare:
                self._structs.append(ffi.new("OrtCustomOp*", self._callbacks))
                self._spare.append(self._structs[-1])
            struct = self._spare.pop(0)
        struct.version = min(self._library.api_version, _VERSION)
        struct.InferOutputShapeFn = self._callbacks["InferOutputShapeFn"] if kernel.infer_shapes else ffi.NULL
        self._kernels[self._address(struct)] = kernel
        return struct

    def give_back(self, struct: Any) -> None:
        old = self._kernel(struct)
        self._kernels[self._address(struct)] = Kernel(old.name, old.inputs, old.outputs, _closed, _closed)
        with self._lock:
            self._spare.append(struct)

    def _address(self, op: Any) -> int:
        return int(self._library.ffi.cast("uintptr_t", op))

    def _kernel(self, op: Any) -> Kernel:
        return self._kernels[self._address(op)]

    def _create_kernel(self, op: Any, api: Any, info: Any, kernel: Any) -> Any:
        kernel[0] = op
        return self._library.ffi.NULL

    def _call(self, op: Any, function: Callable[[Any], object] | None, context: Any) -> Any:
        """Runs the user's function, and gives the status for the runtime."""
        api, ffi = self._library.api, self._library.ffi
        try:
            result: Any = function(context) if function else None
        except BaseException as error:
            self._kernel(op).errors[threading.get_ident()] = error
            if not self.can_fail:
                return ffi.NULL
            text = f"{type(error).__name__}: {error}".replace("\0", " ")
            return api.CreateStatus(api.ORT_RUNTIME_EXCEPTION, text.encode(errors="replace"))
        is_status = isinstance(result, ffi.CData) and ffi.typeof(result) is ffi.typeof("OrtStatus*")
        return result if is_status else ffi.NULL

    def _compute_without_status(self, op: Any, context: Any) -> None:
        if status := self._call(op, self._kernel(op).compute, context):
            error = error_from(self._library.raw, "KernelCompute", status)
            self._kernel(op).errors[threading.get_ident()] = error


def _closed(context: Any) -> None:
    raise RuntimeError("this custom operator is closed, and had to outlive its sessions")


_by_runtime: dict[Path, OpStructs] = {}


def op_structs(library: Library) -> OpStructs:
    return _by_runtime.get(library.path) or _by_runtime.setdefault(library.path, OpStructs(library))
