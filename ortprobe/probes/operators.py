"""Probes of custom operators: domains, libraries, and what a kernel's callbacks do."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from ortprobe.api.session import register_op_library
from ortprobe.errors import InconclusiveError, OrtError, UnsupportedError
from ortprobe.inputs.models import DOMAIN, OPERATOR, one_node
from ortprobe.probes.fixture import Steps, environment, must_fail
from ortprobe.probes.settings import Settings

if TYPE_CHECKING:
    from ortprobe.runtime import Runtime

_FEEDS = {"x": [1, 2, 3, 4]}


def probe_custom_op_domain(ort: Runtime) -> None:
    with ort.custom_op(DOMAIN, OPERATOR, lambda context: None) as op:
        options = ort.api.CreateSessionOptions()
        try:
            ort.api.AddCustomOpDomain(options, op.handle)
        finally:
            ort.api.ReleaseSessionOptions(options)


def probe_custom_ops(ort: Runtime, settings: Settings) -> Steps:
    """Registers each library. It makes no session, which a library that is too old might not survive."""

    def step() -> None:
        for path in settings.custom_ops:
            with ExitStack() as stack:
                options = ort.api.CreateSessionOptions()
                try:
                    register_op_library(ort, stack, options, path)
                finally:
                    ort.api.ReleaseSessionOptions(options)

    with environment(ort):
        yield step


def probe_kernel_allocator(ort: Runtime) -> Steps:
    api = ort.api

    def compute(context: Any) -> None:
        with ExitStack() as stack:
            memory = api.CreateCpuMemoryInfo(api.OrtArenaAllocator, api.OrtMemTypeDefault)
            stack.callback(api.ReleaseMemoryInfo, memory)
            allocator = api.KernelContext_GetAllocator(context, memory)
            stack.callback(api.ReleaseAllocator, allocator)
            api.AllocatorFree(allocator, api.AllocatorAlloc(allocator, 1024))
        op.set_output(context, op.input(context))

    with ort.custom_op(DOMAIN, OPERATOR, compute) as op, ort.session(one_node(), threads=1) as session:
        yield lambda: session.run(_FEEDS)


def probe_custom_op_callbacks(ort: Runtime) -> Steps:
    def infer_shapes(context: Any) -> None:
        shape = ort.api.ShapeInferContext_GetInputTypeShape(context, 0)  # borrowed, although not const
        ort.api.ShapeInferContext_SetOutputTypeShape(context, 0, shape)

    def compute(context: Any) -> None:
        op.set_output(context, op.input(context))

    def step() -> None:
        with ort.session(model, arena=False, threads=1) as session:
            session.run(_FEEDS)

    model = one_node()
    infer = infer_shapes if ort.has("ShapeInferContext_GetInputTypeShape") else None
    with environment(ort), ort.custom_op(DOMAIN, OPERATOR, compute, infer_shapes=infer) as op:
        yield step


def probe_kernel_error_status(ort: Runtime) -> Steps:
    if ort.api_version < 16:
        raise UnsupportedError(
            f"a kernel cannot return a status in ONNX Runtime {ort.version}; it needs 1.16"
        )

    def step() -> None:
        with must_fail("a run whose kernel returns an error"):
            session.run(_FEEDS)

    with (
        ort.custom_op(DOMAIN, OPERATOR, lambda context: ort.api.CreateStatus(ort.api.ORT_FAIL, "on purpose")),
        ort.session(one_node(), arena=False, threads=1) as session,
    ):
        yield step


def probe_shape_inference_error_status(ort: Runtime) -> Steps:
    calls = 0

    def infer_shapes(context: Any) -> Any:
        nonlocal calls
        calls += 1
        return ort.api.CreateStatus(ort.api.ORT_FAIL, "on purpose")

    def step() -> None:
        with suppress(OrtError):  # a build may refuse the model, or ignore the status
            ort.session(model, arena=False, threads=1).close()
        if not calls:
            raise InconclusiveError("the runtime never called the operator's shape inference")

    model = one_node()
    with environment(ort), ort.custom_op(DOMAIN, OPERATOR, lambda context: None, infer_shapes=infer_shapes):
        yield step
