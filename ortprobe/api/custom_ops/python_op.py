"""Custom operators whose kernel is a Python function."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ortprobe.api.custom_ops.structs import Kernel, OpStructs, op_structs
from ortprobe.api.values.convert import read_value
from ortprobe.api.values.element_types import element_type
from ortprobe.api.values.tensor import prepare
from ortprobe.errors import UnsupportedError, UsageError

if TYPE_CHECKING:
    from ortprobe.api.library.open import Library

_in_blocks: list[CustomOp] = []
_lock = threading.Lock()  # guards the users of every operator: sessions close on any thread


class CustomOp:
    """One operator in an `OrtCustomOpDomain` of its own, until `close()` or the end of its `with` block.

    `compute(context)` gets the raw `OrtKernelContext*`, and `infer_shapes(context)` the raw
    `OrtShapeInferContext*`. Either may return an `OrtStatus*`, which is handed to the runtime. An exception
    in either is raised by the session. `inputs` and `outputs` list element types: names, dtypes or numbers.

    `create_kernel(info)` gets the raw `OrtKernelInfo*` of each node, which is valid during that call. It may
    fail in the same ways. Any other result is the node's `state(context)`, and goes to `destroy_kernel`.

    Sessions made inside the `with` block get the operator without being told.
    """

    def __init__(
        self,
        library: Library,
        domain: str,
        name: str,
        compute: Callable[[Any], object],
        *,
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
        self._structs: OpStructs = op_structs(library)
        if infer_shapes and not library.has("ShapeInferContext_GetInputCount"):
            raise UnsupportedError(
                f"ONNX Runtime {library.version} has no shape inference for custom operators",
                "use version 1.17 or later",
            )
        self._kernel = Kernel(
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
            self._handle = _create_domain(library, stack, domain, [self])
            self._release = stack.pop_all()
        self._open = True
        self._users = 1  # this object and its sessions: the domain must outlive them all

    @property
    def handle(self) -> Any:
        """The `OrtCustomOpDomain*`, for `AddCustomOpDomain`. It stays this object's to release."""
        self._check_open()
        return self._handle

    def input(self, context: Any, index: int = 0) -> Any:
        """Inside `compute`: a copy of an input."""
        return read_value(self._library, self._library.api.KernelContext_GetInput(context, index))

    def state(self, context: Any) -> Any:
        """Inside `compute`: what `create_kernel` returned for this node, or None."""
        return self._kernel.states.get(int(self._library.ffi.cast("uintptr_t", context)))

    def set_output(self, context: Any, array: Any, index: int = 0) -> None:
        """Inside `compute`: makes an output a copy of `array`."""
        kind, shape, fill = prepare(self._library, array)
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
            was_open, self._open = self._open, False
            _in_blocks[:] = [op for op in _in_blocks if op is not self]
        if was_open:
            self._let_go()
            if not self._structs.can_fail:  # then a plain `Run` had no way to report it
                raise_kernel_error([self], failed=True)
            if self._kernel.destroy_errors:
                raise self._kernel.destroy_errors.pop()

    def __enter__(self) -> CustomOp:
        with _lock:
            self._check_open()
            _in_blocks.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if not self._open:
            raise UsageError(f"custom operator {self.name} is closed", "use it inside its `with` block")

    def _let_go(self) -> None:
        with _lock:
            self._users -= 1
            last = not self._users
        if last:
            self._release.close()


def add_custom_ops(
    library: Library, stack: ExitStack, options: Any, given: Iterable[CustomOp]
) -> list[CustomOp]:
    """Adds `given` and the operators of open `with` blocks, and returns them. `stack` keeps them alive."""
    domains: dict[str, list[CustomOp]] = {}
    with _lock:
        ambient = [op for op in _in_blocks if op._library.path == library.path]
        # An inner block's operator hides an outer one of the same name, and a given one hides both.
        ops = list({(op.domain, op.name): op for op in [*ambient, *given]}.values())
        for op in ops:
            op._check_open()
            if op._library.path != library.path:
                raise UsageError(
                    f"custom operator {op.name} belongs to the runtime {op._library.path}",
                    "create it on the session's own runtime",
                )
            op._users += 1
            stack.callback(op._let_go)
            domains.setdefault(op.domain, []).append(op)
    for name, members in domains.items():  # the runtime refuses two domains of one name
        domain = members[0]._handle if len(members) == 1 else _create_domain(library, stack, name, members)
        library.api.AddCustomOpDomain(options, domain)
    return ops


def forget_kernel_errors(ops: Iterable[CustomOp]) -> None:
    """Drops what an earlier call on this thread left, such as a plain `Run` that got it as a status."""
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
