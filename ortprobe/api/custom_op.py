"""Implements custom operators whose kernel is a Python function.

The callbacks and structs are reused and never freed. A session that wrongly outlives its operator then gets
an error, where freed memory would crash the process before it could be reported.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortprobe.api.calls.codegen import error_from
from ortprobe.api.ffi import address
from ortprobe.api.library import Library
from ortprobe.api.lifetime import Helper
from ortprobe.api.values import prepare_copy, read_value
from ortprobe.errors import UnsupportedError, UsageError
from ortprobe.inputs.types import element_type
from ortprobe.types import OrtCustomOpDomain, OrtKernelContext

if TYPE_CHECKING:
    from typing_extensions import Self


_VERSION = 17  # the newest version of the struct whose required callbacks are all filled in here
_STATUS_VERSION = 16  # the first with KernelComputeV2
_LAST_OPSET = 2**31 - 1

_by_runtime: dict[Path, _Structs] = {}
_in_blocks: list[CustomOp] = []  # those whose `with` block is open
_lock = threading.Lock()  # an operator must not close on one thread as a session takes it on another


class CustomOp(Helper[OrtCustomOpDomain]):
    """One operator in an `OrtCustomOpDomain` of its own, until `close()` or the end of its `with` block.

    `compute(context)` gets the raw `OrtKernelContext*`, and `infer_shapes(context)` the raw
    `OrtShapeInferContext*`. Either may return an `OrtStatus*`, which is handed to the runtime. An exception
    in either is raised by the session. `inputs` and `outputs` list element types: names, dtypes or numbers.

    `create_kernel(info)` gets the raw `OrtKernelInfo*` of each node, which is valid during that call. It may
    fail in the same ways. Any other result is the node's `state(context)`, and goes to `destroy_kernel`.

    Sessions made inside the `with` block get the operator. `handle` is the `OrtCustomOpDomain*`.
    """

    def __init__(
        self,
        library: Library,
        domain: str,
        name: str,
        compute: Callable[[Any], object],
        inputs: Sequence[Any] = ("float32",),
        outputs: Sequence[Any] = ("float32",),
        infer_shapes: Callable[[Any], object] | None = None,
        create_kernel: Callable[[Any], object] | None = None,
        destroy_kernel: Callable[[Any], object] | None = None,
    ) -> None:
        for callback in (compute, infer_shapes, create_kernel, destroy_kernel):
            if callback is not None and not callable(callback):
                raise TypeError(f"the callbacks of operator {name} must be functions, not {callback!r}")
        if destroy_kernel and not create_kernel:
            raise UsageError(
                f"operator {name} has destroy_kernel= without create_kernel=",
                "give both: the first gets what the second returned",
            )
        self.domain, self.name = domain, name
        self._library = library
        self._structs: _Structs = _structs_of(library)
        if infer_shapes and not library.has("ShapeInferContext_GetInputCount"):
            raise UnsupportedError(
                f"ONNX Runtime {library.version} has no shape inference for custom operators",
                "use version 1.17 or later",
            )
        self._kernel = _Operator(
            library.ffi.new("char[]", name.encode()),
            [element_type(kind).code for kind in inputs],
            [element_type(kind).code for kind in outputs],
            compute,
            infer_shapes,
            create_kernel,
            destroy_kernel,
        )
        with ExitStack() as stack:
            self._struct = self._structs.take(self._kernel)
            stack.callback(self._structs.give_back, self._struct)
            handle = _create_domain(library, stack, domain, [self])
            super().__init__(f"custom operator {name}", handle, stack.pop_all().close)

    def input(self, context: OrtKernelContext, index: int = 0) -> Any:
        """Returns a copy of an input. For use inside `compute`."""
        return read_value(self._library, self._library.api.KernelContext_GetInput(context, index))

    def state(self, context: OrtKernelContext) -> Any:
        """Returns what `create_kernel` returned for this node, or None. For use inside `compute`."""
        return self._kernel.states.get(address(context))

    def set_output(self, context: OrtKernelContext, array: Any, index: int = 0) -> None:
        """Makes an output a copy of `array`. For use inside `compute`."""
        kind, shape, fill = prepare_copy(self._library, array)
        declared = self._kernel.outputs
        if not 0 <= index < len(declared) or kind.code != declared[index]:
            raise UsageError(
                f"operator {self.name} has no {kind.name} output {index}",
                "convert the array, or declare the type with outputs=",
            )
        fill(self._library.api.KernelContext_GetOutput(context, index, shape))

    def close(self) -> None:
        """Releases the domain, once the last session that was given this operator has closed too."""
        with _lock:
            was_open = self._open
            _in_blocks[:] = [op for op in _in_blocks if op is not self]
        super().close()
        if was_open and not self._structs.can_fail:  # then a plain `Run` had no way to report it
            raise_kernel_error([self], failed=True)
        if was_open and self._kernel.destroy_errors:
            raise self._kernel.destroy_errors.pop()

    def __enter__(self) -> Self:
        with _lock:
            if self.handle:  # which raises if it is closed
                _in_blocks.append(self)
        return self


def add_custom_ops(
    library: Library, stack: ExitStack, options: Any, given: Iterable[CustomOp]
) -> list[CustomOp]:
    """Adds `given` and the operators of open `with` blocks, and returns them. `stack` keeps them alive."""
    domains: dict[str, list[CustomOp]] = {}
    with _lock:
        open_blocks = [op for op in _in_blocks if op._library.path == library.path]
        # An inner block's operator hides an outer one of the same name, and a given one hides both.
        ops = list({(op.domain, op.name): op for op in [*open_blocks, *given]}.values())
        for op in ops:
            op._hold(stack)
            if op._library.path != library.path:
                raise UsageError(
                    f"custom operator {op.name} belongs to the runtime {op._library.path}",
                    "create it on the session's own runtime",
                )
            domains.setdefault(op.domain, []).append(op)
    for name, members in domains.items():  # the runtime refuses two domains of one name
        domain = members[0]._handle if len(members) == 1 else _create_domain(library, stack, name, members)
        library.api.AddCustomOpDomain(options, domain)
    return ops


def forget_kernel_errors(ops: Iterable[CustomOp]) -> None:
    """Drops the exceptions of earlier calls on this thread, which a plain `Run` got as statuses."""
    for op in ops:
        if op._structs.can_fail:
            op._kernel.errors.pop(threading.get_ident(), None)


def raise_kernel_error(ops: Sequence[CustomOp], *, failed: bool) -> None:
    """Raises what a callback raised on this thread, or, for a call that `failed`, on a pool's thread."""
    for op in ops:
        if error := op._kernel.errors.pop(threading.get_ident(), None):
            raise error
    for op in ops:
        if failed or not op._structs.can_fail:
            for thread in list(op._kernel.errors):
                if error := op._kernel.errors.pop(thread, None):
                    raise error


def _create_domain(library: Library, stack: ExitStack, name: str, ops: Sequence[CustomOp]) -> Any:
    domain = library.api.CreateCustomOpDomain(name)
    stack.callback(library.api.ReleaseCustomOpDomain, domain)
    for op in ops:
        library.api.CustomOpDomain_Add(domain, op._struct)
    return domain


@dataclass
class _Operator:
    """The Python side of one `OrtCustomOp`. `errors` holds the latest exception of each thread."""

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
class _NodeKernel:
    """The kernel of one node, for an operator with `create`. The address of `token` is its kernel pointer."""

    token: Any
    op: Any
    state: object
    kernel: _Operator


class _Structs:
    """Lends out one runtime's `OrtCustomOp`s. A stateless kernel's pointer is its struct's address."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self.can_fail = library.api_version >= _STATUS_VERSION
        self._kernels: dict[int, _Operator] = {}
        self._nodes: dict[int, _NodeKernel] = {}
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

    def take(self, kernel: _Operator) -> Any:
        """Returns an `OrtCustomOp*` that calls `kernel`'s functions."""
        ffi = self._library.ffi
        with self._lock:
            if not self._spare:
                self._structs.append(ffi.new("OrtCustomOp*", self._callbacks))
                self._spare.append(self._structs[-1])
            struct = self._spare.pop(0)
        struct.version = min(self._library.api_version, _VERSION)
        struct.InferOutputShapeFn = self._callbacks["InferOutputShapeFn"] if kernel.infer_shapes else ffi.NULL
        self._kernels[address(struct)] = kernel
        return struct

    def give_back(self, struct: Any) -> None:
        old = self._kernel(struct)
        self._kernels[address(struct)] = _Operator(old.name, old.inputs, old.outputs, _closed, _closed)
        with self._lock:
            self._spare.append(struct)

    def _kernel(self, op: Any) -> _Operator:
        return self._kernels[address(op)]

    def _create_kernel(self, op: Any, api: Any, info: Any, pointer: Any) -> Any:
        kernel, ffi = self._kernel(op), self._library.ffi
        create, pointer[0] = kernel.create, op

        def create_node(info: Any) -> object:
            state = create(info) if create else None
            if not self._is_status(state):
                node = _NodeKernel(ffi.new("char*"), op, state, kernel)
                self._nodes[address(node.token)] = node
                pointer[0] = node.token
            return state

        return self._call(op, create_node if create else None, info)

    def _destroy_kernel(self, pointer: Any) -> None:
        node = self._nodes.pop(address(pointer), None)
        if node and node.kernel.destroy:
            try:
                node.kernel.destroy(node.state)
            except BaseException as error:
                node.kernel.destroy_errors[:] = [error]

    def _compute(self, pointer: Any, context: Any) -> Any:
        node = self._nodes.get(address(pointer))
        if node is None:
            return self._call(pointer, self._kernel(pointer).compute, context)
        kernel = self._kernel(node.op)
        kernel.states[address(context)] = node.state
        try:
            return self._call(node.op, kernel.compute, context)
        finally:
            del kernel.states[address(context)]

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
        node = self._nodes.get(address(pointer))
        self._keep_error(node.op if node else pointer, "KernelCompute", self._compute(pointer, context))

    def _keep_error(self, op: Any, callback: str, status: Any) -> None:
        """Saves the status of a callback that cannot return one, for the session to raise."""
        if status:
            error = error_from(self._library.raw, callback, status)
            self._kernel(op).errors[threading.get_ident()] = error


def _closed(context: Any) -> None:
    raise RuntimeError("this custom operator is closed, and had to outlive its sessions")


def _structs_of(library: Library) -> _Structs:
    return _by_runtime.get(library.path) or _by_runtime.setdefault(library.path, _Structs(library))
