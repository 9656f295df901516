"""Adds an execution provider to session options: a built-in one by the call that it needs, or a plug-in."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortprobe.api.errors import plain_message
from ortprobe.api.library import Library
from ortprobe.api.lifetime import hold_environment
from ortprobe.errors import OrtError, UnsupportedError, UsageError
from ortprobe.system.library_check import check_shared_library

_SUFFIX = "ExecutionProvider"
_LOG_DECORATION = re.compile(r"\x1b\[[\d;]*m|\d{4}-\d\d-\d\d \S+ \[\w:[^]]*\] ")  # colours, time and place

# Providers with an options object of their own: its name in the C API, and the append function's ending.
WITH_OPTIONS = {
    "cuda": ("CUDA", "CUDA_V2"),
    "tensorrt": ("TensorRT", "TensorRT_V2"),
    "rocm": ("ROCM", "ROCM"),
    "cann": ("CANN", "CANN"),
    "dnnl": ("Dnnl", "Dnnl"),
}
# Providers with an append function of their own that takes keys and values.
WITH_PAIRS = {"openvino": "OpenVINO_V2", "vitisai": "VitisAI"}
# SessionOptionsAppendExecutionProvider wants these spellings, which differ from the providers' own names.
SHORT_NAMES = {
    name.lower(): name
    for name in ("AZURE", "CoreML", "DML", "JS", "QNN", "SNPE", "WEBNN", "WebGPU", "XNNPACK")
}


def provider_key(name: str) -> str:
    """Normalises a name, so that "cuda", "CUDA" and "CUDAExecutionProvider" are equal."""
    return name.lower().removesuffix(_SUFFIX.lower())


def available_providers(library: Library) -> list[str]:
    """Lists the providers that this runtime was built with."""
    names, count = library.api.GetAvailableProviders()
    try:
        return [library.ffi.string(names[index]).decode() for index in range(count)]
    finally:
        library.api.ReleaseAvailableProviders(names, count)


def append_provider(
    library: Library,
    stack: ExitStack,
    env: Any,
    options: Any,
    name: str | None,
    plugin: Path | None,
    settings: Mapping[str, object],
) -> None:
    """Adds a provider to the options. `stack` keeps a plug-in registered, and must outlive the sessions."""
    keys, values = list(settings), [str(value) for value in settings.values()]
    try:
        if plugin is not None:
            device = _plugin_device(library, stack, plugin, name)
            library.api.SessionOptionsAppendExecutionProvider_V2(options, env, [device], keys, values)
        elif name is not None and provider_key(name) != "cpu":
            _with_logged_cause(lambda: _append_built_in(library, options, name, keys, values))
        elif keys:
            raise UsageError(
                f"provider option {keys[0]!r} has no provider to go to",
                "name one other than the CPU with --provider",
            )
    except OrtError as error:
        raise UsageError(
            f"cannot start provider {name or plugin}: {plain_message(error)}",
            "check each --provider-option, and that the provider's libraries and driver are installed",
        ) from error


def _with_logged_cause(append: Callable[[], None]) -> None:
    """Calls `append`. ORT only logs why a provider's library did not load, so a second try captures that."""
    try:
        return append()
    except OrtError as error:
        if "Failed to load shared library" not in error.message:
            raise
    with open(os.memfd_create("log"), "w+b") as log:
        standard_error = os.dup(2)
        try:
            os.dup2(log.fileno(), 2)
            return append()
        except OrtError as error:
            log.seek(0)
            cause = _LOG_DECORATION.sub("", log.read().decode(errors="replace")).strip()
            raise OrtError(error.function, error.code, cause or error.message) from None
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)


def _plugin_device(library: Library, stack: ExitStack, plugin: Path, name: str | None) -> Any:
    devices = hold_plugin(library, stack, plugin, name)
    names = [library.api.EpDevice_EpName(device) for device in devices]
    for device, offered in zip(devices, names, strict=True):
        if name is None or provider_key(name) == provider_key(offered):
            return device
    raise UsageError(
        f"provider library {plugin} has no provider {name}", f"it has: {', '.join(dict.fromkeys(names))}"
    )


def _append_built_in(library: Library, options: Any, name: str, keys: list[str], values: list[str]) -> None:
    api, key = library.api, provider_key(name)
    available = {provider_key(full): full for full in available_providers(library)}
    if key not in available:
        raise UsageError(
            f"ONNX Runtime {library.version} at {library.path} has no provider {name}",
            f"it has: {', '.join(available.values())}; "
            "choose another build with --lib, or name a plug-in with --provider-library",
        )
    if key in WITH_OPTIONS and library.has(f"Create{WITH_OPTIONS[key][0]}ProviderOptions"):
        kind, ending = WITH_OPTIONS[key]
        own = getattr(api, f"Create{kind}ProviderOptions")()
        try:
            if keys:
                getattr(api, f"Update{kind}ProviderOptions")(own, keys, values)
            getattr(api, f"SessionOptionsAppendExecutionProvider_{ending}")(options, own)
        finally:
            getattr(api, f"Release{kind}ProviderOptions")(own)
    elif key in WITH_PAIRS and library.has(f"SessionOptionsAppendExecutionProvider_{WITH_PAIRS[key]}"):
        getattr(api, f"SessionOptionsAppendExecutionProvider_{WITH_PAIRS[key]}")(options, keys, values)
    elif key == "cuda":
        defaults = {"gpu_mem_limit": str(2**64 - 1), "do_copy_in_default_stream": "1"}
        _append_struct(library, options, "CUDA", defaults | dict(zip(keys, values, strict=True)))
    elif key == "openvino":
        _append_struct(library, options, "OpenVINO", dict(zip(keys, values, strict=True)))
    else:
        short = SHORT_NAMES.get(key, available[key].removesuffix(_SUFFIX))
        api.SessionOptionsAppendExecutionProvider(options, short, keys, values)


def _append_struct(library: Library, options: Any, kind: str, settings: dict[str, str]) -> None:
    """Adds a provider in the oldest way, in which each option is a field of a plain struct."""
    ffi = library.ffi
    struct, texts = ffi.new(f"Ort{kind}ProviderOptions*"), []
    fields = dict(ffi.typeof(struct).item.fields)
    for key, value in settings.items():
        try:
            if fields[key].type.cname == "char *":
                texts.append(ffi.new("char[]", value.encode()))
                setattr(struct, key, texts[-1])
            else:
                setattr(struct, key, int(value))
        except (KeyError, ValueError, TypeError, OverflowError):
            raise UnsupportedError(
                f"ONNX Runtime {library.version} cannot take the {kind} option {key}={value}",
                "use a newer build",
            ) from None
    getattr(library.api, f"SessionOptionsAppendExecutionProvider_{kind}")(options, struct)


@dataclass
class _Registration:
    devices: list[Any]
    undo: ExitStack
    users: int = 0


_registrations: dict[tuple[Path, Path], _Registration] = {}
_lock = threading.Lock()  # sessions come and go on any thread, and registering a name twice fails


def hold_plugin(library: Library, stack: ExitStack, path: Path, name: str | None = None) -> list[Any]:
    """Keeps a plug-in registered until `stack` closes, and returns its `OrtEpDevice*`s.

    It is registered once, however many sessions use it. Some plug-ins call their provider `name`.
    """
    key = (library.path, path.resolve())
    with _lock:
        if key not in _registrations:
            _registrations[key] = _register(library, path.absolute(), name or path.stem)
        _registrations[key].users += 1
        stack.callback(_unregister_if_unused, key)
        return _registrations[key].devices


def _register(library: Library, path: Path, name: str) -> _Registration:
    api = library.api
    check_shared_library(path, "provider library")
    if not library.has("RegisterExecutionProviderLibrary"):
        raise UnsupportedError(
            f"ONNX Runtime {library.version} cannot load provider library {path}",
            "plug-ins need 1.22 or later",
        )
    with ExitStack() as undo:
        env = hold_environment(library, undo)
        before = api.GetEpDevices(env)
        try:
            api.RegisterExecutionProviderLibrary(env, name, path)
        except OrtError as error:
            raise UsageError(
                f"cannot register provider library {path}: {plain_message(error)}",
                "it must export CreateEpFactories, suit this runtime's version, and find its dependencies",
            ) from error
        undo.callback(api.UnregisterExecutionProviderLibrary, env, name)
        devices = [device for device in api.GetEpDevices(env) if device not in before]
        if not devices:
            raise UsageError(
                f"provider library {path} found no device that it supports", "check the device and its driver"
            )
        return _Registration(devices, undo.pop_all())


def _unregister_if_unused(key: tuple[Path, Path]) -> None:
    with _lock:
        _registrations[key].users -= 1
        if not _registrations[key].users:
            _registrations.pop(key).undo.close()
