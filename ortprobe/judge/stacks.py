"""A site's stack in words, starting at the user's own code."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import takewhile

from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.judge.snapshot import Call, Module, Namer, Site
from ortprobe.report import languages, messages
from ortprobe.report.data import Frame

# ORT's C++ wrappers and the standard library's templates are compiled into the user's module.
_WRAPPER = re.compile(
    r"(?:[\w:<>,*& ]+ )?(?:Ort|std|__gnu_cxx)::|<*(?:alloc::(?:alloc|boxed|raw_vec|string|vec)|std)::"
)
_WRAPPER_FILE = re.compile(r"/onnxruntime_(?:cxx_api|cxx_inline|lite_custom_op)\.h$|/include/c\+\+/|^/rustc/")
# What cgo generates, and Go's runtime, lie between a Go function and the C function that it calls.
_GO_GLUE = re.compile(r"_cgo_\w+_C2?func_|runtime\.\w|[^ ]*\._C2?func_")


class Stacks:
    """Names the addresses of all the given sites in one go. The system's libraries can be left out."""

    def __init__(self, sites: Iterable[Site], namer: Namer, *, name_system: bool = True) -> None:
        sites = list(sites)
        natives = [native for site in sites for native in (site.native, *(c.native for c in _chain(site)))]
        frames = {frame for native in natives for frame in native}
        self._names = {(m.path, offset): (Frame(m.name, offset=offset),) for m, offset in frames} | dict(
            namer({(m.path, offset) for m, offset in frames if name_system or not m.system})
        )
        self._system = {module.name for native in natives for module, _ in native if module.system}
        self._scripts = {c.python for site in sites for c in _chain(site) if _is_javascript(c.python)}

    def _frames(self, native: Iterable[tuple[Module, int]]) -> list[Frame]:
        frames = [frame for module, offset in native for frame in self._names[module.path, offset]]
        return [frame for frame in frames if not _GO_GLUE.match(frame.function or "")] or frames

    def _script(self, frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
        """An async function loses its callers at its first `await`, and is still the same place."""
        if not _is_javascript(frames):
            return frames
        return next((frames[:n] for n in range(1, len(frames)) if frames[:n] in self._scripts), frames)

    def _caller(self, call: Call) -> list[Frame]:
        python = list(self._script(call.python))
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

    def header_at_fault(self, site: Site) -> Frame | None:
        """The function of ORT's C++ header that took a block from an allocator, and handed it to nobody."""
        if site.resource != ALLOCATOR_BLOCK:
            return None
        header = list(takewhile(languages.CXX.has_frame, self.raw(site)))
        names = [messages.bare_function(frame.function or "") for frame in header]
        kept = header and all(name and not languages.CXX_HANDS_OUT_BLOCK.search(name) for name in names)
        return header[0] if kept else None

    def inner(self, site: Site) -> list[Frame]:
        frames = self.raw(site)
        start = next((i for i, frame in enumerate(frames) if not self._is_plumbing(frame)), 0)
        return frames if self.header_at_fault(site) else frames[start:]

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


def whole_stacks(sites: Collection[Site], namer: Namer) -> dict[Site, tuple[Frame, ...]]:
    """The C library's debug information is slow to read, and its frames are usually cut off anyway."""
    stacks = Stacks(sites, namer, name_system=False)
    if any(frame.module in stacks._system for site in sites for frame in stacks.whole(site)):
        stacks = Stacks(sites, namer)
    return {site: stacks.whole(site) for site in sites}


def _is_javascript(frames: tuple[Frame, ...]) -> bool:
    return bool(frames) and messages.is_javascript(frames[0])


def _chain(site: Site) -> list[Call]:
    return site.call.chain if site.call else []


def place(frame: Frame) -> str:
    if frame.file:
        return f"{os.path.basename(frame.file)}:{frame.line}"
    return frame.function or f"{frame.module}+{frame.offset or 0:#x}"
