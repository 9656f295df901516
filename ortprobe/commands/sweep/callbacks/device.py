"""The device of the sweep's plug-in, which is host memory: its allocators, copies, streams and kernels."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar

from ortprobe.api.allocator import handed_over
from ortprobe.api.ffi import address
from ortprobe.commands.sweep.callbacks.harness import Harness, members
from ortprobe.commands.sweep.models import ONES
from ortprobe.errors import InconclusiveError, OrtError
from ortprobe.inputs.models import FLOAT

# The API version of cdefs/ort_api.h's structs. A newer runtime must not expect more members of them.
_VERSION = 26
# Zeros after a struct, for a newer runtime that reads its members unasked.
_SPARE_BYTES = 512
# Some structs are handles too, and two handles cannot have one address.
_OFFSET = 64


def version(h: Harness) -> int:
    return min(h.ort.api_version, _VERSION)


class TrackedBlock:
    """A tracked block that ORT must give back through a callback, and a leak if it does not."""

    def __init__(self, h: Harness, size: int = 1) -> None:
        self.h, self.api, self.ffi = h, h.api, h.ffi
        self._size = _OFFSET + size
        self._allocator = self.api.GetAllocatorWithDefaultOptions()
        self._block = handed_over(self.api.AllocatorAlloc(self._allocator, self._size))
        self._clear()
        self.pointer: Any = self.ffi.cast("char*", self._block) + _OFFSET
        h.once(_live)[address(self.pointer)] = self

    def Release(self) -> None:
        del self.h.once(_live)[address(self.pointer)]
        self._clear()  # a use after this then fails at once, and not by chance
        self.api.AllocatorFree(self._allocator, self._block)

    def _clear(self) -> None:
        self.ffi.memmove(self._block, bytes(self._size), self._size)


class Struct(TrackedBlock):
    """A C struct of callbacks, whose members are the methods of the same names.

    A method gets the C arguments after `this`. Where the member returns a status, it raises to fail.
    """

    C_TYPE: ClassVar[str]

    def __init__(self, h: Harness) -> None:
        super().__init__(h, h.ffi.sizeof(self.C_TYPE) + _SPARE_BYTES)
        self.pointer = self.ffi.cast(f"{self.C_TYPE}*", self.pointer)
        self.pointer[0] = h.once(type(self)._callbacks)
        self.ffi.cast("uint32_t*", self.pointer)[0] = version(h)

    @classmethod
    def _callbacks(cls, h: Harness) -> dict[str, Any]:
        def method(name: str) -> Callable[..., object]:
            return lambda this, *arguments: getattr(find(h, this), name)(*arguments)

        return {
            name: h.c_function(ctype, method(name), f"{cls.C_TYPE}.{name}")
            for name, ctype in members(cls.C_TYPE).items()
            if hasattr(cls, name)
        }


def do_nothing(*arguments: Any) -> None:
    """Serves as each callback that has no work to do, but can be made to fail."""


def find(h: Harness, pointer: Any) -> Any:
    """Returns the object behind a pointer that ORT was given."""
    if found := h.once(_live).get(address(pointer)):
        return found
    raise InconclusiveError(
        "the runtime used an object of the plug-in that it was not given, or had released"
    )


def _live(h: Harness) -> dict[int, TrackedBlock]:
    return {}


VENDOR_ID = 0x0B0E  # any number that is not one of ORT's known vendors


def memory_infos(h: Harness) -> list[Any]:
    """Describes the device's own memory, and that which the host can reach too. For `Harness.once`."""
    api = h.api
    gpu, plain = api.OrtMemoryInfoDeviceType_GPU, api.OrtDeviceAllocator
    kinds = {"Probe": api.OrtDeviceMemoryType_DEFAULT, "ProbePinned": api.OrtDeviceMemoryType_HOST_ACCESSIBLE}
    return [
        h.own(api.CreateMemoryInfo_V2(name, gpu, VENDOR_ID, 0, kind, 0, plain), h.lasting)
        for name, kind in kinds.items()
    ]


def create_allocator(h: Harness, memory_info: Any) -> Any:
    allocator = h.ort.allocator(
        memory_info, fail_if=lambda callback, size: h.should_fail(f"OrtEp.OrtAllocator.{callback}")
    )
    h.once(_allocators)[address(allocator.handle)] = allocator, TrackedBlock(h)
    return allocator.handle


def release_allocator(h: Harness, pointer: Any) -> None:
    allocator, given = h.once(_allocators).pop(address(pointer))
    given.Release()
    allocator.close()


def _allocators(h: Harness) -> dict[int, tuple[Any, TrackedBlock]]:
    return {}


class DataTransfer(Struct):
    C_TYPE = "OrtDataTransferImpl"

    def CanCopy(self, source: Any, target: Any) -> bool:
        return VENDOR_ID in map(self.api.MemoryDevice_GetVendorId, (source, target))

    def CopyTensors(self, sources: Any, targets: Any, streams: Any, count: int) -> None:
        for index in range(count):
            self.h.copy_tensor(sources[index], targets[index])


class Notification(Struct):
    """A stream's notification. All work is done at once, so there is never anything to wait for."""

    C_TYPE = "OrtSyncNotificationImpl"
    Activate = WaitOnDevice = WaitOnHost = do_nothing


class SyncStream(Struct):
    C_TYPE = "OrtSyncStreamImpl"
    Flush = OnSessionRunEnd = do_nothing

    def GetHandle(self) -> Any:
        return self.pointer

    def CreateNotification(self, out: Any) -> None:
        out[0] = Notification(self.h).pointer


class _ImportedMemory(Struct):
    C_TYPE = "OrtExternalMemoryHandle"


class _ImportedSemaphore(Struct):
    C_TYPE = "OrtExternalSemaphoreHandle"


class Importer(Struct):
    """Imports memory, whose `native_handle` is its address, and semaphores."""

    C_TYPE = "OrtExternalResourceImporterImpl"
    WaitSemaphore = SignalSemaphore = do_nothing

    def __init__(self, h: Harness, ep_device: Any) -> None:
        super().__init__(h)
        self._ep_device = ep_device

    def CanImportMemory(self, kind: int) -> bool:
        return bool(kind == self.api.ORT_EXTERNAL_MEMORY_HANDLE_TYPE_D3D12_RESOURCE)

    def CanImportSemaphore(self, kind: int) -> bool:
        return bool(kind == self.api.ORT_EXTERNAL_SEMAPHORE_D3D12_FENCE)

    def ImportMemory(self, descriptor: Any, out: Any) -> None:
        out[0] = self._describe(_ImportedMemory(self.h).pointer, descriptor)

    def ImportSemaphore(self, descriptor: Any, out: Any) -> None:
        out[0] = self._describe(_ImportedSemaphore(self.h).pointer, descriptor)

    def ReleaseMemory(self, handle: Any) -> None:
        find(self.h, handle).Release()

    def ReleaseSemaphore(self, handle: Any) -> None:
        find(self.h, handle).Release()

    def CreateTensorFromMemory(self, memory: Any, tensor: Any, out: Any) -> None:
        data = self.ffi.buffer(memory.descriptor.native_handle, memory.descriptor.size_bytes)
        info, shape = self.h.once(memory_infos)[0], list(tensor.shape[0 : tensor.rank])
        out[0] = self.api.CreateTensorWithDataAsOrtValue(info, data, shape, tensor.element_type)

    def _describe(self, handle: Any, descriptor: Any) -> Any:
        handle.ep_device, handle.descriptor = self._ep_device, descriptor[0]
        return handle


PROVIDER = "OrtprobeExecutionProvider"

_LAST_OPSET = 99
_OPERATORS = ("Abs", "Mul", "MemcpyFromHost", "MemcpyToHost", "If", "Loop", "Scan")
_HOST_INPUTS = {"MemcpyFromHost": [0], "If": [0], "Loop": [0, 1]}
_HOST_OUTPUTS = {"MemcpyToHost": [0]}


class Kernel(Struct):
    C_TYPE = "OrtKernelImpl"
    SetSharedPrePackedWeight = do_nothing

    def Compute(self, context: Any) -> None:
        self.h.copy_input(context)

    def PrePackWeight(self, tensor: Any, index: int, allocator: Any, cache: Any, is_packed: Any) -> None:
        """Packs only what it can share, which leaves ORT to free it."""
        api = self.api
        is_packed[0] = False
        on_host = (
            api.MemoryInfoGetDeviceType(api.AllocatorGetInfo(allocator)) == api.OrtMemoryInfoDeviceType_CPU
        )
        if cache and on_host:
            block = api.AllocatorAlloc(allocator, len(ONES))
            self.ffi.memmove(block, ONES, len(ONES))
            try:
                api.SharedPrePackedWeightCache_StoreWeightData(cache, [block], [len(ONES)])
            except OrtError:
                api.AllocatorFree(allocator, block)
                raise
            is_packed[0] = True


class LoopHelper(Struct):
    C_TYPE = "OrtLoopKernelHelper"

    def ConcatOutput(self, stream: Any, parts: Any, count: int, output: Any, size: int) -> None:
        for index in range(count if output else 0):
            target = self.ffi.cast("char*", output) + index * size // count
            self.ffi.memmove(target, self.h.data(parts[index]), size // count)


class ScanHelper(Struct):
    C_TYPE = "OrtScanKernelHelper"

    def Transpose(self, order: Any, axes: int, source: Any, stream: Any, target: Any) -> None:
        self.h.copy_tensor(source, target)


def with_helper(helper: Struct, create: Callable[[Any, Any], Any], info: Any) -> Any:
    """Creates a Loop or Scan kernel, which owns the helper only once it has been made."""
    try:
        return create(info, helper.pointer)
    except OrtError:
        helper.Release()
        raise


def create_kernel(h: Harness, info: Any) -> Any:
    api = h.api
    match api.KernelInfo_GetOperatorType(info):
        case "If":
            return handed_over(api.CreateIfKernel(info))
        case "Loop":
            return handed_over(with_helper(LoopHelper(h), api.CreateLoopKernel, info))
        case "Scan":
            return handed_over(with_helper(ScanHelper(h), api.CreateScanKernel, info))
    return Kernel(h).pointer


def kernel_creator(h: Harness) -> Any:
    """Makes the `OrtKernelCreateFunc`. For `Harness.once`."""

    def create(state: Any, info: Any, out: Any) -> None:
        out[0] = create_kernel(h, info)

    return h.c_function("OrtKernelCreateFunc", create)


def describe(h: Harness, stack: ExitStack, operator: str) -> Any:
    """Makes an `OrtKernelDefBuilder*` that is ready to build."""
    api = h.api
    builder = h.own(api.CreateKernelDefBuilder(), stack)
    api.KernelDefBuilder_SetOperatorType(builder, operator)
    api.KernelDefBuilder_SetDomain(builder, "")
    api.KernelDefBuilder_SetSinceVersion(builder, 1, _LAST_OPSET)
    api.KernelDefBuilder_SetExecutionProvider(builder, PROVIDER)
    for index in _HOST_INPUTS.get(operator, ()):
        api.KernelDefBuilder_SetInputMemType(builder, index, api.OrtMemTypeCPUInput)
    for index in _HOST_OUTPUTS.get(operator, ()):
        api.KernelDefBuilder_SetOutputMemType(builder, index, api.OrtMemTypeCPUOutput)
    if operator == "Abs":
        api.KernelDefBuilder_AddTypeConstraint(builder, "T", [api.GetTensorDataType(FLOAT)])
    return builder


def registry(h: Harness) -> Any:
    """Makes the `OrtKernelRegistry*`. For `Harness.once`."""
    api = h.api
    made = h.own(api.CreateKernelRegistry(), h.lasting)
    with ExitStack() as stack:
        for operator in _OPERATORS:
            definition = h.own(api.KernelDefBuilder_Build(describe(h, stack, operator)), stack)
            api.KernelRegistry_AddKernel(made, definition, h.once(kernel_creator), None)
    return made
