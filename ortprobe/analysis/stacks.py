"""A site's stack in words, starting at the user's own code."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import replace

from ortprobe.model.report import Frame
from ortprobe.model.snapshot import Call, Module, Namer, Site

# ORT's C++ wrappers and the standard library's templates are compiled into the user's module.
_WRAPPER = re.compile(
    r"(?:[\w:<>,*& ]+ )?(?:Ort|std|__gnu_cxx)::|<*(?:alloc::(?:alloc|boxed|raw_vec|string|vec)|std)::"
)
_WRAPPER_FILE = re.compile(r"/onnxruntime_(?:cxx_api|cxx_inline|lite_custom_op)\.h$|/include/c\+\+/|^/rustc/")


class Stacks:
    """Names the addresses of all the given sites in one go."""

    def __init__(self, sites: Iterable[Site], namer: Namer) -> None:
        natives = [native for site in sites for native in (site.native, *(c.native for c in _chain(site)))]
        self._names = namer({(module.path, offset) for native in natives for module, offset in native})
        self._system = {module.name for native in natives for module, _ in native if module.system}

    def _frames(self, native: Iterable[tuple[Module, int]]) -> list[Frame]:
        return [frame for module, offset in native for frame in self._names[module.path, offset]]

    def _caller(self, call: Call) -> list[Frame]:
        python = list(call.python)
        # A Python callback's stack runs on into the outer call's, which is shown with that call.
        if call.outer and call.outer.python and call.outer.python[0] in python[1:]:
            del python[python.index(call.outer.python[0], 1) :]
        return self._frames(call.native) + python

    def _is_plumbing(self, frame: Frame) -> bool:
        return bool(
            frame.module in self._system
            or _WRAPPER.match(frame.function or "")
            or _WRAPPER_FILE.search(frame.file or "")
        )

    def raw(self, site: Site) -> list[Frame]:
        """The code that made the resource, up to the nearest API call."""
        return self._caller(site.call) if site.is_handle and site.call else self._frames(site.native)

    def inner(self, site: Site) -> list[Frame]:
        frames = self.raw(site)
        start = next((i for i, frame in enumerate(frames) if not self._is_plumbing(frame)), 0)
        return frames[start:]

    def identity(self, site: Site) -> tuple[Frame, ...]:
        """Equal for sites that differ only in how the compiler copied the code, or in what called ORT."""
        return tuple(replace(frame, offset=None) if frame.line else frame for frame in self.inner(site))

    def whole(self, site: Site) -> tuple[Frame, ...]:
        frames = self.inner(site)
        for call in _chain(site)[site.is_handle :]:
            # The table says which function was entered, however stripped the library is.
            if call.runtime and not (frames and (frames[-1].function or "").endswith(f"::{call.function}")):
                frames.append(Frame(call.runtime.name, call.function))
            outer = self._caller(call)
            frames = [f for f in frames if f.module not in self._system] or frames
            frames += outer[next((i for i, f in enumerate(outer) if not self._is_plumbing(f)), 0) :]
        while len(frames) > 1 and (frames[-1].module in self._system or frames[-1].function == "_start"):
            frames.pop()
        return tuple(frames)


def _chain(site: Site) -> list[Call]:
    return site.call.chain if site.call else []


def place(frame: Frame) -> str:
    if frame.file:
        return f"{os.path.basename(frame.file)}:{frame.line}"
    return frame.function or f"{frame.module}+{frame.offset or 0:#x}"
