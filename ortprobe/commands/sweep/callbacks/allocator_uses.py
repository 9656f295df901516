"""What programs do with an allocator of their own."""

from __future__ import annotations

from typing import Any

from ortprobe.commands.sweep import models
from ortprobe.commands.sweep.callbacks.bench import (
    Bench,
    Use,
    members,
    new_options,
    new_session,
    new_tensor,
    returns_status,
    run,
    run_shrinking,
)
from ortprobe.errors import InconclusiveError
from ortprobe.inputs.models import FLOAT

# Those that fail with a status, or with NULL for a block.
CALLBACKS = [
    f"OrtAllocator.{name}"
    for name, ctype in members("OrtAllocator").items()
    if returns_status(ctype) or ctype.result.cname == "void *"
]

_MODEL = models.chain("Abs", "Mul")


def new_allocator(bench: Bench, *, shared: bool = False) -> Any:
    def fail_if(callback: str, size: int) -> bool:
        return bench.strikes(f"OrtAllocator.{callback}")

    assert bench.env  # which sets the log level, so it must come first
    return bench.stack.enter_context(bench.ort.allocator(shared=shared, fail_if=fail_if))


def tensors(bench: Bench) -> None:
    """Make tensors in the allocator's memory, and ask for its statistics."""
    api, allocator = bench.api, new_allocator(bench)
    new_tensor(bench, allocator)
    if bench.ort.has("AllocatorGetStats"):
        bench.own(api.AllocatorGetStats(allocator))
    if bench.ort.has("CreateTensorWithDataAndDeleterAsOrtValue"):
        size = len(models.ONES)
        if block := api.AllocatorAlloc(allocator, size):
            bench.own(
                api.CreateTensorWithDataAndDeleterAsOrtValue(allocator, block, size, [size // 4], FLOAT)
            )


def shared(bench: Bench) -> None:
    """Run a session whose memory comes from the allocator, and have a run shrink it."""
    allocator = new_allocator(bench, shared=True)
    options = new_options(
        bench, {"session.use_env_allocators": 1, "session.use_device_allocator_for_initializers": 1}
    )
    session = new_session(bench, _MODEL, options)
    run(bench, session)
    if not (allocator.outstanding or bench.struck):
        raise InconclusiveError("the session did not use the allocator that was registered for it")
    run_shrinking(bench, session, "cpu:0")


def names(bench: Bench) -> None:
    """Have names and lists of names put into the allocator's memory."""
    api, allocator = bench.api, new_allocator(bench)
    session = new_session(bench, _MODEL, new_options(bench))
    api.AllocatorFree(allocator, api.SessionGetInputName(session, 0, allocator))
    keys, count = api.ModelMetadataGetCustomMetadataMapKeys(
        bench.own(api.SessionGetModelMetadata(session)), allocator
    )
    for block in (*keys[0:count], keys):
        api.AllocatorFree(allocator, block)


def bound_outputs(bench: Bench) -> None:
    """Have a binding's outputs and their names put into the allocator's memory."""
    api, allocator = bench.api, new_allocator(bench)
    binding = bench.own(api.CreateIoBinding(new_session(bench, _MODEL, new_options(bench))))
    api.BindOutput(binding, "y", new_tensor(bench))
    for block in api.GetBoundOutputNames(binding, allocator)[:2]:
        api.AllocatorFree(allocator, block)
    values, _ = api.GetBoundOutputValues(binding, allocator)
    bench.own(values[0])
    api.AllocatorFree(allocator, values)


USES: tuple[Use, ...] = (tensors, shared, names, bound_outputs)
