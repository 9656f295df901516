"""Plug-in execution providers. A library is registered once, however many sessions use it."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortprobe.api.load_errors import plain_message
from ortprobe.api.session.environment import hold_environment
from ortprobe.errors import OrtError, UnsupportedError, UsageError
from ortprobe.system.library_check import check_shared_library

if TYPE_CHECKING:
    from ortprobe.api.library.open import Library


@dataclass
class _Registration:
    devices: list[Any]
    undo: ExitStack
    users: int = 0


_registrations: dict[tuple[Path, Path], _Registration] = {}
_lock = threading.Lock()  # sessions come and go on any thread, and registering a name twice fails


def hold_plugin(library: Library, stack: ExitStack, path: Path, name: str | None = None) -> list[Any]:
    """The plug-in's `OrtEpDevice*`s, valid until `stack` closes. Some plug-ins call their provider `name`."""
    key = (library.path, path.resolve())
    with _lock:
        if key not in _registrations:
            _registrations[key] = _register(library, path.absolute(), name or path.stem)
        _registrations[key].users += 1
        stack.callback(_let_go, key)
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


def _let_go(key: tuple[Path, Path]) -> None:
    with _lock:
        _registrations[key].users -= 1
        if not _registrations[key].users:
            _registrations.pop(key).undo.close()
