"""Tells the tracer which Python line is making an API call."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType

# As in native/calls/call_context.h.
_HELPER, INTERRUPTED = 1 << 30, 1 << 29
# Enough to see past a user's own wrappers; each frame costs about 0.1 µs a call.
_DEPTH = 6
_USER, _TRANSPARENT, _BINDING, _HELPING, _MEASURING, _DRIVER = range(6)

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_LIBRARY = os.path.dirname(os.__file__) + os.sep


# The first prefix that fits a file of this package gives its role. A test checks that each exists.
PACKAGE_ROLES = {
    "probes/": _USER,
    "bindings/api/": _BINDING,
    "bindings/library/": _BINDING,
    "bindings/": _HELPING,
    "measure/": _MEASURING,
    "runtime.py": _MEASURING,
    "": _DRIVER,
}


def _role(file: str) -> int:
    if file.startswith(_PACKAGE):
        return next(role for prefix, role in PACKAGE_ROLES.items() if file.startswith(_PACKAGE + prefix))
    if "/onnxruntime/capi/" in file:
        return _BINDING
    if "/_pytest/" in file or "/pluggy/" in file or file in (_LIBRARY + "threading.py", "<frozen runpy>"):
        return _DRIVER
    return (
        _TRANSPARENT
        if file in (_LIBRARY + "contextlib.py", _LIBRARY + "functools.py") or file.startswith("<frozen")
        else _USER
    )


def is_users(file: str) -> bool:
    return _role(file) == _USER and file != "<string>"


class PythonFrames:
    """Calling it returns the ledger's id for the caller's stack of user frames."""

    def __init__(self, intern: Callable[[bytes], int]) -> None:
        self._intern = intern
        self._roles: dict[str, int] = {}
        # Keyed by id(), as hashing a code object is slow. The value keeps the objects, and so their ids.
        self._known: dict[tuple[int, ...], tuple[int, list[CodeType]]] = {}

    def __call__(self) -> int:
        roles = self._roles
        frame: FrameType | None = sys._getframe().f_back
        frames: list[FrameType] = []
        key: tuple[int, ...] = ()
        helper = 0
        while frame is not None:
            code = frame.f_code
            role = roles.get(code.co_filename)
            if role is None:
                role = roles[code.co_filename] = _role(code.co_filename)
            if role == _USER:
                frames.append(frame)
                key += (id(code), frame.f_lasti)
                if len(frames) == _DEPTH:
                    break
            elif role == _DRIVER or (frames and role != _TRANSPARENT):
                break
            elif role == _HELPING:
                helper = _HELPER
            frame = frame.f_back
        known = self._known.get(key)
        if known is None:
            text = "".join(
                f"{f.f_lineno or 0}\x1f{f.f_code.co_name}\x1f{f.f_code.co_filename}\x1e" for f in frames
            )
            known = self._known[key] = (
                self._intern(os.fsencode(text)) if frames else 0,
                [f.f_code for f in frames],
            )
        return known[0] | helper
