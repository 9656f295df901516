"""What the sweep's own custom operator does in its callbacks."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any

from ortprobe.api.allocator import handed_over
from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.callbacks.bench import (
    Bench,
    Use,
    copy_input,
    new_options,
    new_session,
    new_tensor,
    run,
)
from ortprobe.commands.sweep.callbacks.queries import TOO_GREAT, cpu_and_absent, handles, query
from ortprobe.errors import OrtError
from ortprobe.inputs.models import DOMAIN, FLOAT, OPERATOR, STRING

CREATE, COMPUTE, INFER = (
    f"OrtCustomOp.{name}" for name in ("CreateKernelV2", "KernelComputeV2", "InferOutputShapeFn")
)

_MODEL = models.custom()
_SCRATCH = "KernelContext_GetScratchBuffer"


def _operator(bench: Bench) -> Any:
    """For `Bench.once`. Each kernel holds a handle, which is a leak if ORT never destroys it."""
    api = bench.api

    def create(info: Any) -> Any:
        return begin(info) or handed_over(api.CreateRunOptions())

    def infer(context: Any) -> None:
        api.ShapeInferContext_SetOutputTypeShape(
            context, 0, api.ShapeInferContext_GetInputTypeShape(context, 0)
        )

    begin = bench.guard(CREATE, lambda info: None)
    op = bench.ort.custom_op(
        DOMAIN,
        OPERATOR,
        bench.guard(COMPUTE, lambda context: copy_input(bench, context)),
        inputs=[FLOAT] * 2,
        infer_shapes=bench.guard(INFER, infer) if bench.ort.has("ShapeInferContext_GetInputCount") else None,
        create_kernel=create,
        destroy_kernel=api.ReleaseRunOptions,
    )
    bench.lasting.callback(op.close)
    return op


def kernels(bench: Bench, threads: int = 1) -> None:
    """Infer shapes for, create, run and destroy two kernels."""
    options = new_options(bench)
    bench.api.SetIntraOpNumThreads(options, threads)
    bench.api.AddCustomOpDomain(options, bench.once(_operator).handle)
    run(bench, new_session(bench, _MODEL, options))


def _log(bench: Bench, logger: Any) -> None:
    bench.api.Logger_GetLoggingSeverityLevel(logger)
    bench.api.Logger_LogMessage(logger, bench.api.ORT_LOGGING_LEVEL_VERBOSE, "message", "file", 1, "function")


def kernel_info(bench: Bench) -> None:
    """Read all of a kernel's info: each attribute as each type, and inputs and outputs that are not there."""

    def read(info: Any) -> None:
        for logger in handles(query(bench, info, models.ATTRIBUTE_NAMES), "KernelInfo_GetLogger"):
            _log(bench, logger)

    bench.watch(CREATE, read)
    kernels(bench)


def kernel_context(bench: Bench) -> None:
    """Read all of a kernel's context, ask it for wrong outputs, and share work among its threads."""

    def read(context: Any) -> None:
        for logger in handles(query(bench, context, without=_SCRATCH), "KernelContext_GetLogger"):
            _log(bench, logger)
        for index, shape in ((TOO_GREAT, [1]), (0, [-1])):
            with suppress(OrtError):
                api.KernelContext_GetOutput(context, index, shape)
        if bench.ort.has("KernelContext_ParallelFor"):
            for batches in (0, 2):
                api.KernelContext_ParallelFor(context, lambda data, index: None, 4, batches, None)

    api = bench.api
    bench.watch(COMPUTE, read)
    kernels(bench, threads=2)


def scratch_buffer(bench: Bench) -> None:
    """Take scratch memory in a kernel. It has a probe of its own, as a crash here would hide other calls."""

    def take(context: Any) -> None:
        cpu, absent = bench.once(cpu_and_absent)
        with ExitStack() as stack:
            allocator = bench.own(api.KernelContext_GetAllocator(context, cpu), stack)
            api.AllocatorFree(allocator, api.KernelContext_GetScratchBuffer(context, cpu, 1000))
        with suppress(OrtError):
            api.KernelContext_GetScratchBuffer(context, absent, 1000)

    api = bench.api
    bench.need(_SCRATCH)
    bench.watch(COMPUTE, take)
    kernels(bench)


def shape_inference(bench: Bench) -> None:
    """Read all of a shape inference context."""

    def read(context: Any) -> None:
        for attribute in handles(
            query(bench, context, models.ATTRIBUTE_NAMES), "ShapeInferContext_GetAttribute"
        ):
            for kind in range(api.ORT_OP_ATTR_STRINGS + 1):
                with suppress(OrtError):
                    api.ReadOpAttr(attribute, kind)

    api = bench.api
    bench.need("ShapeInferContext_GetInputCount")
    bench.watch(INFER, read)
    kernels(bench)


def wrong_output_index(bench: Bench) -> None:
    """Infer the shape of an output that is not there."""

    def infer(context: Any) -> None:
        shape = api.ShapeInferContext_GetInputTypeShape(context, 0)
        with suppress(OrtError):
            api.ShapeInferContext_SetOutputTypeShape(context, TOO_GREAT, shape)

    api = bench.api
    bench.need("ShapeInferContext_GetInputCount")
    bench.watch(INFER, infer)
    kernels(bench)


def built_in_operators(bench: Bench) -> None:
    """Create and call one of ORT's own operators inside a kernel, rightly and wrongly."""

    def create(info: Any) -> None:
        copy = bench.own(api.CopyKernelInfo(info), stack)
        made.append(bench.own(api.CreateOp(copy, "Mul", "", 14, ["T"], [FLOAT], [], 2, 1), stack))
        for name, opset, kind, inputs in (
            ("None", 14, FLOAT, 2),
            ("Mul", 0, FLOAT, 2),
            ("Mul", 14, STRING, 2),
        ):
            with suppress(OrtError):
                bench.own(api.CreateOp(copy, name, "", opset, ["T"], [kind], [], inputs, 1), stack)

    def invoke(context: Any) -> None:
        source, output = api.KernelContext_GetInput(context, 0), new_tensor(bench)
        api.InvokeOp(context, made[0], [source, source], [output])
        with suppress(OrtError):
            api.InvokeOp(context, made[0], [source], [output])

    api = bench.api
    made: list[Any] = []
    bench.need("CreateOp")
    bench.watch(CREATE, create)
    bench.watch(COMPUTE, invoke)
    with ExitStack() as stack:  # closes while the session still lives
        kernels(bench)


USES: tuple[Use, ...] = (
    kernels,
    kernel_info,
    kernel_context,
    scratch_buffer,
    shape_inference,
    wrong_output_index,
    built_in_operators,
)
