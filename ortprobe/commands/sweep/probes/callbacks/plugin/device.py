"""The plug-in's device: its allocators, copies, streams, and memory and semaphores from outside."""

from __future__ import annotations

from typing import Any

from ortprobe.api.plugin_library import address
from ortprobe.commands.sweep.probes.callbacks.bench import Bench
from ortprobe.commands.sweep.probes.callbacks.plugin.structs import Given, Struct, find
from ortprobe.commands.sweep.probes.callbacks.sessions import copy_tensor

VENDOR_ID = 0x0B0E  # any number that is not one of ORT's known vendors


def memory_infos(bench: Bench) -> list[Any]:
    """The device's own memory, and that which the host can reach too. For `Bench.once`."""
    api = bench.api
    gpu, plain = api.OrtMemoryInfoDeviceType_GPU, api.OrtDeviceAllocator
    kinds = {"Probe": api.OrtDeviceMemoryType_DEFAULT, "ProbePinned": api.OrtDeviceMemoryType_HOST_ACCESSIBLE}
    return [
        bench.own(api.CreateMemoryInfo_V2(name, gpu, VENDOR_ID, 0, kind, 0, plain), bench.lasting)
        for name, kind in kinds.items()
    ]


def create_allocator(bench: Bench, memory_info: Any) -> Any:
    allocator = bench.ort.allocator(
        memory_info, fail_if=lambda callback, size: bench.strikes(f"OrtEp.OrtAllocator.{callback}")
    )
    bench.once(_allocators)[address(allocator.handle)] = allocator, Given(bench)
    return allocator.handle


def release_allocator(bench: Bench, pointer: Any) -> None:
    allocator, given = bench.once(_allocators).pop(address(pointer))
    given.Release()
    allocator.close()


def _allocators(bench: Bench) -> dict[int, tuple[Any, Given]]:
    return {}


class DataTransfer(Struct):
    C_TYPE = "OrtDataTransferImpl"

    def CanCopy(self, source: Any, target: Any) -> bool:
        return VENDOR_ID in map(self.api.MemoryDevice_GetVendorId, (source, target))

    def CopyTensors(self, sources: Any, targets: Any, streams: Any, count: int) -> None:
        for index in range(count):
            copy_tensor(self.bench, sources[index], targets[index])


class Notification(Struct):
    """All work is done at once, so there is never anything to wait for."""

    C_TYPE = "OrtSyncNotificationImpl"

    def Activate(self) -> None:
        pass

    def WaitOnDevice(self, stream: Any) -> None:
        pass

    def WaitOnHost(self) -> None:
        pass


class Stream(Struct):
    C_TYPE = "OrtSyncStreamImpl"

    def GetHandle(self) -> Any:
        return self.pointer

    def CreateNotification(self, out: Any) -> None:
        out[0] = Notification(self.bench).pointer

    def Flush(self) -> None:
        pass

    def OnSessionRunEnd(self) -> None:
        pass


class _ImportedMemory(Struct):
    C_TYPE = "OrtExternalMemoryHandle"


class _ImportedSemaphore(Struct):
    C_TYPE = "OrtExternalSemaphoreHandle"


class Importer(Struct):
    """The `native_handle` of imported memory is its address."""

    C_TYPE = "OrtExternalResourceImporterImpl"

    def __init__(self, bench: Bench, ep_device: Any) -> None:
        super().__init__(bench)
        self._ep_device = ep_device

    def CanImportMemory(self, kind: int) -> bool:
        return bool(kind == self.api.ORT_EXTERNAL_MEMORY_HANDLE_TYPE_D3D12_RESOURCE)

    def CanImportSemaphore(self, kind: int) -> bool:
        return bool(kind == self.api.ORT_EXTERNAL_SEMAPHORE_D3D12_FENCE)

    def ImportMemory(self, descriptor: Any, out: Any) -> None:
        out[0] = self._describe(_ImportedMemory(self.bench).pointer, descriptor)

    def ImportSemaphore(self, descriptor: Any, out: Any) -> None:
        out[0] = self._describe(_ImportedSemaphore(self.bench).pointer, descriptor)

    def ReleaseMemory(self, handle: Any) -> None:
        find(self.bench, handle).Release()

    def ReleaseSemaphore(self, handle: Any) -> None:
        find(self.bench, handle).Release()

    def CreateTensorFromMemory(self, memory: Any, tensor: Any, out: Any) -> None:
        data = self.ffi.buffer(memory.descriptor.native_handle, memory.descriptor.size_bytes)
        info, shape = self.bench.once(memory_infos)[0], list(tensor.shape[0 : tensor.rank])
        out[0] = self.api.CreateTensorWithDataAsOrtValue(info, data, shape, tensor.element_type)

    def WaitSemaphore(self, handle: Any, stream: Any, value: int) -> None:
        pass

    def SignalSemaphore(self, handle: Any, stream: Any, value: int) -> None:
        pass

    def _describe(self, handle: Any, descriptor: Any) -> Any:
        handle.ep_device, handle.descriptor = self._ep_device, descriptor[0]
        return handle
