"""The plug-in's factory, and its registration."""

from __future__ import annotations

from typing import Any

from ortprobe.api.plugin_library import forward_entry_points, handed_over, plugin_path
from ortprobe.commands.sweep.probes.callbacks.bench import Bench
from ortprobe.commands.sweep.probes.callbacks.plugin import device
from ortprobe.commands.sweep.probes.callbacks.plugin.kernels import PROVIDER
from ortprobe.commands.sweep.probes.callbacks.plugin.provider import Mode, Provider, texts
from ortprobe.commands.sweep.probes.callbacks.plugin.structs import Struct, find
from ortprobe.commands.sweep.probes.callbacks.sessions import copying_operator
from ortprobe.errors import InconclusiveError, OrtError, UnsupportedError

ENTRY_POINTS = ("CreateEpFactories", "ReleaseEpFactory")


class Factory(Struct):
    C_TYPE = "OrtEpFactory"

    def __init__(self, bench: Bench, mode: Mode) -> None:
        super().__init__(bench)
        self._mode = mode

    def GetName(self) -> Any:
        return self.bench.once(texts)["name"]

    def GetVendor(self) -> Any:
        return self.bench.once(texts)["vendor"]

    def GetVersion(self) -> Any:
        return self.bench.once(texts)["version"]

    def GetVendorId(self) -> int:
        return device.VENDOR_ID

    def GetSupportedDevices(self, hardware: Any, count: int, out: Any, room: int, out_count: Any) -> None:
        api = self.api
        cpu = next(each for each in hardware[0:count] if api.HardwareDevice_Type(each) == 0)
        out[0], out_count[0] = handed_over(api.CreateEpDevice(self.pointer, cpu, None, None)), 1
        for info in self.bench.once(device.memory_infos) if self._mode.has_device else ():
            api.EpDevice_AddAllocatorInfo(out[0], info)

    def CreateEp(self, hardware: Any, metadata: Any, count: int, options: Any, logger: Any, out: Any) -> None:
        out[0] = Provider(self.bench, self._mode).pointer

    def ReleaseEp(self, provider: Any) -> None:
        find(self.bench, provider).Release()

    def ValidateCompiledModelCompatibilityInfo(self, hardware: Any, count: int, info: Any, out: Any) -> None:
        out[0] = self.api.OrtCompiledModelCompatibility_EP_SUPPORTED_OPTIMAL

    def CreateAllocator(self, memory_info: Any, options: Any, out: Any) -> None:
        out[0] = device.create_allocator(self.bench, memory_info)

    def ReleaseAllocator(self, allocator: Any) -> None:
        device.release_allocator(self.bench, allocator)

    def CreateDataTransfer(self, out: Any) -> None:
        out[0] = device.DataTransfer(self.bench).pointer if self._mode.has_device else self.ffi.NULL

    def IsStreamAware(self) -> bool:
        return self._mode.has_device

    def CreateSyncStreamForDevice(self, memory_device: Any, options: Any, out: Any) -> None:
        out[0] = device.Stream(self.bench).pointer

    def GetHardwareDeviceIncompatibilityDetails(self, hardware: Any, details: Any) -> None:
        reason = self.api.OrtDeviceEpIncompatibility_DRIVER_INCOMPATIBLE
        self.api.DeviceEpIncompatibilityDetails_SetDetails(details, reason, 1, "the driver is made up, too")

    def CreateExternalResourceImporterForDevice(self, ep_device: Any, out: Any) -> None:
        out[0] = device.Importer(self.bench, ep_device).pointer

    def GetNumCustomOpDomains(self, out: Any) -> None:
        out[0] = 1

    def GetCustomOpDomains(self, out: Any, count: int) -> None:
        out[0] = self.bench.once(copying_operator)

    def InitGraphicsInterop(self, ep_device: Any, config: Any) -> None:
        pass

    def DeinitGraphicsInterop(self, ep_device: Any) -> None:
        pass


class _Library:
    """The two functions that the library's file forwards to. `mode` is that of the next factory."""

    def __init__(self, bench: Bench) -> None:
        self.mode = Mode()
        self._bench = bench
        self._create = bench.c_function("CreateEpApiFactoriesFn", self._create_factories, ENTRY_POINTS[0])
        self._release = bench.ffi.callback("ReleaseEpApiFactoryFn", self._release_factory)
        forward_entry_points(self._create, self._release)

    def _create_factories(self, name: Any, base: Any, logger: Any, out: Any, room: int, count: Any) -> None:
        out[0], count[0] = Factory(self._bench, self.mode).pointer, 1

    def _release_factory(self, factory: Any) -> Any:
        """Even when it fails it releases the factory, which would otherwise be the plug-in's own leak."""
        bench = self._bench
        find(bench, factory).Release()
        return bench.status("it fails on purpose") if bench.strikes(ENTRY_POINTS[1]) else bench.ffi.NULL


def _check_undone(bench: Bench, before: list[Any]) -> None:
    """A device that stays listed has been freed, and what later uses do with it would be left to chance."""
    for ep_device in bench.api.GetEpDevices(bench.env):
        if ep_device not in before:
            bench.api.EpDevice_Device(ep_device)  # as a program would, which the tracer reports
            raise InconclusiveError("a registration failed, and GetEpDevices still lists its freed device")


def register(bench: Bench, mode: Mode) -> Any:
    """Registers the plug-in until the use ends, and gives its `OrtEpDevice*`."""
    api, ort = bench.api, bench.ort
    if not ort.has("CreateKernelRegistry" if mode.has_kernels else "EpGraphSupportInfo_AddNodesToFuse"):
        kind = "have kernels" if mode.has_kernels else "run nodes"
        raise UnsupportedError(f"a provider plug-in cannot {kind} in ONNX Runtime {ort.version}")
    bench.once(_Library).mode = mode
    before = api.GetEpDevices(bench.env)
    try:
        api.RegisterExecutionProviderLibrary(bench.env, PROVIDER, plugin_path())
    except OrtError:
        _check_undone(bench, before)
        raise
    bench.stack.callback(api.UnregisterExecutionProviderLibrary, bench.env, PROVIDER)
    for ep_device in api.GetEpDevices(bench.env):
        if api.EpDevice_EpName(ep_device) == PROVIDER:
            return ep_device
    raise InconclusiveError("the runtime registered the sweep's plug-in, but does not list its device")
