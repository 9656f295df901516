"""Scenarios in which the sweep's own custom operator calls the API from its callbacks.

Each public function is a scenario, and gives a probe its name.
"""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any

from ortprobe.api.allocator import handed_over
from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.callbacks.harness import Harness
from ortprobe.commands.sweep.callbacks.queries import TOO_GREAT, cpu_and_absent, handles, query
from ortprobe.errors import OrtError
from ortprobe.inputs.models import DOMAIN, FLOAT, OPERATOR, STRING

CREATE, COMPUTE, INFER = (
    f"OrtCustomOp.{name}" for name in ("CreateKernelV2", "KernelComputeV2", "InferOutputShapeFn")
)

_MODEL = models.custom()
_SCRATCH = "KernelContext_GetScratchBuffer"


def _operator(h: Harness) -> Any:
    """Makes the operator, for `Harness.once`. Each kernel holds a handle until ORT destroys it."""
    api = h.api

    def create(info: Any) -> Any:
        return begin(info) or handed_over(api.CreateRunOptions())

    def infer(context: Any) -> None:
        api.ShapeInferContext_SetOutputTypeShape(
            context, 0, api.ShapeInferContext_GetInputTypeShape(context, 0)
        )

    begin = h.guard(CREATE, lambda info: None)
    op = h.ort.custom_op(
        DOMAIN,
        OPERATOR,
        h.guard(COMPUTE, h.copy_input),
        inputs=[FLOAT] * 2,
        infer_shapes=h.guard(INFER, infer) if h.ort.has("ShapeInferContext_GetInputCount") else None,
        create_kernel=create,
        destroy_kernel=api.ReleaseRunOptions,
    )
    h.lasting.callback(op.close)
    return op


def kernels(h: Harness, threads: int = 1) -> None:
    """Infer shapes for, create, run and destroy two kernels."""
    options = h.new_options()
    h.api.SetIntraOpNumThreads(options, threads)
    h.api.AddCustomOpDomain(options, h.once(_operator).handle)
    h.run(h.new_session(_MODEL, options))


def _log(h: Harness, logger: Any) -> None:
    h.api.Logger_GetLoggingSeverityLevel(logger)
    h.api.Logger_LogMessage(logger, h.api.ORT_LOGGING_LEVEL_VERBOSE, "message", "file", 1, "function")


def kernel_info(h: Harness) -> None:
    """Read all of a kernel's info: each attribute as each type, and inputs and outputs that are not there."""

    def read(info: Any) -> None:
        for logger in handles(query(h, info, models.ATTRIBUTE_NAMES), "KernelInfo_GetLogger"):
            _log(h, logger)

    h.watch(CREATE, read)
    kernels(h)


def kernel_context(h: Harness) -> None:
    """Read all of a kernel's context, ask it for wrong outputs, and share work among its threads."""

    def read(context: Any) -> None:
        for logger in handles(query(h, context, without=_SCRATCH), "KernelContext_GetLogger"):
            _log(h, logger)
        for index, shape in ((TOO_GREAT, [1]), (0, [-1])):
            h.attempt(api.KernelContext_GetOutput, context, index, shape)
        if h.ort.has("KernelContext_ParallelFor"):
            for batches in (0, 2):
                api.KernelContext_ParallelFor(context, lambda data, index: None, 4, batches, None)

    api = h.api
    h.watch(COMPUTE, read)
    kernels(h, threads=2)


def scratch_buffer(h: Harness) -> None:
    """Take scratch memory in a kernel. It has a probe of its own, as a crash here would hide other calls."""

    def take(context: Any) -> None:
        cpu, absent = h.once(cpu_and_absent)
        with ExitStack() as stack:
            allocator = h.own(api.KernelContext_GetAllocator(context, cpu), stack)
            api.AllocatorFree(allocator, api.KernelContext_GetScratchBuffer(context, cpu, 1000))
        h.attempt(api.KernelContext_GetScratchBuffer, context, absent, 1000)

    api = h.api
    h.require(_SCRATCH)
    h.watch(COMPUTE, take)
    kernels(h)


def shape_inference(h: Harness) -> None:
    """Read all of a shape inference context."""

    def read(context: Any) -> None:
        for attribute in handles(query(h, context, models.ATTRIBUTE_NAMES), "ShapeInferContext_GetAttribute"):
            for kind in range(api.ORT_OP_ATTR_STRINGS + 1):
                h.attempt(api.ReadOpAttr, attribute, kind)

    api = h.api
    h.require("ShapeInferContext_GetInputCount")
    h.watch(INFER, read)
    kernels(h)


def wrong_output_index(h: Harness) -> None:
    """Infer the shape of an output that is not there."""

    def infer(context: Any) -> None:
        shape = api.ShapeInferContext_GetInputTypeShape(context, 0)
        h.attempt(api.ShapeInferContext_SetOutputTypeShape, context, TOO_GREAT, shape)

    api = h.api
    h.require("ShapeInferContext_GetInputCount")
    h.watch(INFER, infer)
    kernels(h)


def built_in_operators(h: Harness) -> None:
    """Create and call one of ORT's own operators inside a kernel, rightly and wrongly."""

    def create(info: Any) -> None:
        copy = h.own(api.CopyKernelInfo(info), stack)
        made.append(h.own(api.CreateOp(copy, "Mul", "", 14, ["T"], [FLOAT], [], 2, 1), stack))
        for name, opset, kind, inputs in (
            ("None", 14, FLOAT, 2),
            ("Mul", 0, FLOAT, 2),
            ("Mul", 14, STRING, 2),
        ):
            with suppress(OrtError):
                h.own(api.CreateOp(copy, name, "", opset, ["T"], [kind], [], inputs, 1), stack)

    def invoke(context: Any) -> None:
        source, output = api.KernelContext_GetInput(context, 0), h.new_tensor()
        api.InvokeOp(context, made[0], [source, source], [output])
        h.attempt(api.InvokeOp, context, made[0], [source], [output])

    api = h.api
    made: list[Any] = []
    h.require("CreateOp")
    h.watch(CREATE, create)
    h.watch(COMPUTE, invoke)
    with ExitStack() as stack:  # closes while the session still lives
        kernels(h)
