"""A custom operator in Python that forgets `ReleaseAllocator`, beside its fix. Needs ONNX Runtime 1.15.

ortprobe run scripts/examples/kernel_allocator.py
"""

from collections.abc import Callable, Iterator
from typing import Any

from ortprobe import Runtime

# y = my.ops::Double(x) for four floats.
MODEL = bytes.fromhex(
    "08073a3d0a160a01781201792206446f75626c653a066d792e6f70731201675a0f0a0178120a0a08080112040a020804"
    "620f0a0179120a0a08080112040a02080442040a00100d420a0a066d792e6f70731001"
)


def run_operator(ort: Runtime, release: bool) -> Iterator[Callable[[], object]]:
    api = ort.api

    def compute(context: Any) -> None:
        memory = api.CreateCpuMemoryInfo(api.OrtArenaAllocator, api.OrtMemTypeDefault)
        allocator = api.KernelContext_GetAllocator(context, memory)  # a new object on every call
        api.AllocatorFree(allocator, api.AllocatorAlloc(allocator, 1024))
        if release:
            api.ReleaseAllocator(allocator)
        api.ReleaseMemoryInfo(memory)
        op.set_output(context, op.input(context) * 2)

    with ort.custom_op("my.ops", "Double", compute) as op, ort.session(MODEL) as session:
        yield lambda: session.run({"x": [1, 2, 3, 4]})


def probe_leaky(ort: Runtime) -> Iterator[Callable[[], object]]:
    yield from run_operator(ort, release=False)


def probe_fixed(ort: Runtime) -> Iterator[Callable[[], object]]:
    yield from run_operator(ort, release=True)
