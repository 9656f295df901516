"""Tells the errors of ORT, its plug-ins and the probe from those of Python, the loader and the tracer."""

from __future__ import annotations

import os
import re
import sys
from itertools import takewhile
from typing import Literal

from ortprobe.probes.runner.valgrind.output import Error, RawFrame

Role = Literal["system", "loader", "tracer", "interpreter", "ffi", "extension", "other"]

_KINDS = re.compile(r"Invalid(Read|Write|Free|Jump)|Uninit(Condition|Value)|SyscallParam|Overlap|FishyValue")
_ROLES: dict[Role, re.Pattern[str]] = {
    "system": re.compile(r"vgpreload_|lib(c|m|dl|rt|pthread)[.-]|lib(stdc\+\+|c\+\+|gcc_s)"),
    "loader": re.compile(r"ld-(linux|2\.)"),
    "tracer": re.compile(r"libortprobe\b"),
    "interpreter": re.compile(r"libpython\d"),
    "ffi": re.compile(r"libffi[.-]|_cffi_backend\.|_ctypes\."),
    "extension": re.compile(r"(?!onnxruntime_pybind).*\.(cpython-[^.]*|abi3)\.so$"),
}
# What the tracer's hooks pass on for their callers: the allocator's functions, and system calls.
_FORWARDED = ("InvalidFree", "FishyValue", "SyscallParam")


def role(frame: RawFrame) -> Role:
    name = os.path.basename(frame.path)
    for found, pattern in _ROLES.items():
        if pattern.match(name):
            return found
    return "interpreter" if frame.path == os.path.realpath(sys.executable) else "other"


def native_part(stack: list[RawFrame]) -> list[RawFrame]:
    """The frames inside the innermost call from Python."""
    return list(takewhile(lambda frame: role(frame) != "interpreter", stack))


def is_noise(error: Error) -> bool:
    if not _KINDS.fullmatch(error.kind):
        return True
    # glibc's memcpy_chk and memmove_chk are one function. Old valgrinds take each for the first.
    if error.kind == "Overlap" and "memcpy_chk" in error.what:
        return True
    actor = next((found for found in map(role, error.stack) if found != "system"), None)
    if actor == "loader" or (actor == "tracer" and error.kind not in _FORWARDED):
        return True
    # An error in Python counts if the memory is the tested code's, as when a probe reads a released tensor.
    return not any(map(_is_under_test, [error.stack, *(stack for _, stack in error.related)]))


def _is_under_test(stack: list[RawFrame]) -> bool:
    native = [role(frame) for frame in native_part(stack)]
    # A custom-op library may be an extension module too, but then it is ORT that calls it.
    if len(native) < len(stack) and native[-1:] == ["extension"]:
        return False
    return "other" in native or "extension" in native
