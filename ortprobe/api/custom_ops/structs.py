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

from ortprobe.api.calls.codegen import error_from

if TYPE_CHECKING:
    from ortprobe.api.library.open import Library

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
    create: Callable[[Any], object] | None = None
    destroy: Callable[[Any], object] | None = None
    errors: dict[int, BaseException] = field(default_factory=dict)
    destroy_errors: list[BaseException] = field(default_factory=list)  # no call of the runtime reports these
    states: dict[int, object] = field(default_factory=dict)  # by the address of each context in progress


@dataclass
class _Node:
    """The kernel of one node, for an operator with `create`. The address of `token` is its kernel pointer."""

    token: Any
    op: Any
    state: object
    kernel: Kernel


class OpStructs:
    """One runtime's structs. Where kernels have no state, a struct's address serves as their pointer."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self.can_fail = library.api_version >= _STATUS_VERSION
        self._kernels: dict[int, Kernel] = {}
        self._nodes: dict[int, _Node] = {}
        self._structs: list[Any] = []
        self._spare: list[Any] = []
        self._lock = threading.Lock()  # two threads must not take the same spare struct
        null = library.ffi.NULL
        functions: dict[str, Callable[..., Any]] = {
            "CreateKernel": self._create_without_status,
            "CreateKernelV2": self._create_kernel,
            "KernelDestroy": self._destroy_kernel,
            "KernelCompute": self._compute_without_status,
            "KernelComputeV2": self._compute,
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

    def _create_kernel(self, op: Any, api: Any, info: Any, pointer: Any) -> Any:
        kernel, ffi = self._kernel(op), self._library.ffi
        create, pointer[0] = kernel.create, op

        def create_node(info: Any) -> object:
            state = create(info) if create else None
            if not self._is_status(state):
                node = _Node(ffi.new("char*"), op, state, kernel)
                self._nodes[self._address(node.token)] = node
                pointer[0] = node.token
            return state

        return self._call(op, create_node if create else None, info)

    def _destroy_kernel(self, pointer: Any) -> None:
        node = self._nodes.pop(self._address(pointer), None)
        if node and node.kernel.destroy:
            try:
                node.kernel.destroy(node.state)
            except BaseException as error:
                node.kernel.destroy_errors[:] = [error]

    def _compute(self, pointer: Any, context: Any) -> Any:
        node = self._nodes.get(self._address(pointer))
        if node is None:
            return self._call(pointer, self._kernel(pointer).compute, context)
        kernel = self._kernel(node.op)
        kernel.states[self._address(context)] = node.state
        try:
            return self._call(node.op, kernel.compute, context)
        finally:
            del kernel.states[self._address(context)]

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
        return result if self._is_status(result) else ffi.NULL

    def _is_status(self, value: object) -> bool:
        ffi = self._library.ffi
        return isinstance(value, ffi.CData) and ffi.typeof(value) is ffi.typeof("OrtStatus*") and bool(value)

    def _create_without_status(self, op: Any, api: Any, info: Any) -> Any:
        pointer = self._library.ffi.new("void**")
        self._keep_error(op, "CreateKernel", self._create_kernel(op, api, info, pointer))
        return pointer[0]

    def _compute_without_status(self, pointer: Any, context: Any) -> None:
        node = self._nodes.get(self._address(pointer))
        self._keep_error(node.op if node else pointer, "KernelCompute", self._compute(pointer, context))

    def _keep_error(self, op: Any, callback: str, status: Any) -> None:
        """For a callback that cannot return its status."""
        if status:
            error = error_from(self._library.raw, callback, status)
            self._kernel(op).errors[threading.get_ident()] = error


def _closed(context: Any) -> None:
    raise RuntimeError("this custom operator is closed, and had to outlive its sessions")


_by_runtime: dict[Path, OpStructs] = {}


def op_structs(library: Library) -> OpStructs:
    return _by_runtime.get(library.path) or _by_runtime.setdefault(library.path, OpStructs(library))
