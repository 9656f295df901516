"""`ort.api`: every function of the C API under its C name, called in Python's manner (docs/api.md)."""

from __future__ import annotations

import contextlib
from typing import Any

from ortprobe.api.calls.codegen import build_wrapper, refusing, table_getters
from ortprobe.api.calls.special import ADAPTORS
from ortprobe.api.ffi import compiled_ffi
from ortprobe.contract import functions
from ortprobe.contract.types import Function


class Api:
    """Functions and enum constants by their C names. Each wrapper is built when it is first asked for."""

    def __init__(self, table: Any, version: str, api_version: int) -> None:
        self._table = table
        self._version = version
        self._api_version = api_version

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = self._wrap(functions()[name]) if name in functions() else self._constant(name)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        names = list(functions())
        ffi = compiled_ffi()
        for typedef in ffi.list_types()[0]:
            with contextlib.suppress(AttributeError):
                names += ffi.typeof(typedef).relements
        return names

    def __repr__(self) -> str:
        return f"<C API of ONNX Runtime {self._version}>"

    def _constant(self, name: str) -> int:
        try:
            return int(compiled_ffi().integer_const(name))
        except (AttributeError, compiled_ffi().error):
            message = f"the C API has no function or constant named {name}"
            raise AttributeError(message, name=name, obj=self) from None

    def _wrap(self, function: Function) -> Any:
        wrapper = build_wrapper(function, self._table)
        if adapt := ADAPTORS.get(function.name):
            plain, wrapper = wrapper, adapt(wrapper, self._table)
            wrapper.__name__ = wrapper.__qualname__ = function.name
            wrapper.__doc__ = plain.__doc__
        reason = self._why_missing(function)
        return refusing(wrapper, *reason) if reason else wrapper

    def _why_missing(self, function: Function) -> tuple[str, str] | None:
        if function.since > self._api_version:
            needed = f"1.{function.since}"
            return (
                f"{function.name} needs ONNX Runtime {needed} (API version {function.since}), "
                f"and this is {self._version}",
                f"load release {needed} or a newer one",
            )
        getter = table_getters().get(function.table)
        if getter and not getattr(self._table, getter)():
            problem = (
                f"{function.name} is in {function.table}, which this build of {self._version} leaves out"
            )
            return problem, "load a full build, not a minimal one"
        return None
