"""Tells the tracer which Python line is making an API call."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FrameType

# As in native/calls/call_context.h.
_HELPER, INTERRUPTED = 1 << 30, 1 << 29
# Enough to see past a user's own wrappers; each frame costs time on every call.
_DEPTH = 6
_USER, _TRANSPARENT, _BINDING, _HELPING, _MEASURING, _DRIVER = range(6)

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_LIBRARY = os.path.dirname(os.__file__) + os.sep


# The first prefix that fits a file of this package gives its role. A test checks that each exists.
PACKAGE_ROLES = {
    "probes/child.py": _DRIVER,
    "probes/": _USER,
    "commands/sweep/child.py": _DRIVER,
    "commands/sweep/": _USER,
    "api/calls/": _BINDING,
    "api/library.py": _BINDING,
    "api/": _HELPING,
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
    """Calling it returns the ledger's id for the caller's stack of user frames.

    The upper half says how many frames decided that. native/python/stack.c remembers the answer for them.
    """

    def __init__(self, intern: Callable[[bytes], int]) -> None:
        self._intern = intern
        self._roles: dict[str, int] = {}

    def __call__(self) -> int:
        roles = self._roles
        frame: FrameType | None = sys._getframe().f_back
        frames: list[FrameType] = []
        helper, depth = 0, 1
        while frame is not None:
            file = frame.f_code.co_filename
            role = roles.get(file)
            if role is None:
                role = roles[file] = _role(file)
            if role == _USER:
                frames.append(frame)
                if len(frames) == _DEPTH:
                    break
            elif role == _DRIVER or (frames and role != _TRANSPARENT):
                break
            elif role == _HELPING:
                helper = _HELPER
            frame, depth = frame.f_back, depth + 1
        text = "".join(
            f"{f.f_lineno or 0}\x1f{f.f_code.co_name}\x1f{f.f_code.co_filename}\x1e" for f in frames
        )
        return depth << 32 | helper | (self._intern(os.fsencode(text)) if frames else 0)
