"""A site's stack with names, starting at the user's own code; and what that stack says about the caller."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import dropwhile, takewhile

from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.judge.evidence import Address, Call, Module, Namer, Site
from ortprobe.report import languages
from ortprobe.report.frames import Frame, bare_function, is_javascript
from ortprobe.report.languages import Binding, Language

# ORT's C++ wrappers and the standard library's templates are compiled into the user's module.
_WRAPPER = re.compile(
    r"(?:[\w:<>,*& ]+ )?(?:Ort|std|__gnu_cxx)::|<*(?:alloc::(?:alloc|boxed|raw_vec|string|vec)|std)::"
)
_WRAPPER_FILE = re.compile(r"/onnxruntime_(?:cxx_api|cxx_inline|lite_custom_op)\.h$|/include/c\+\+/|^/rustc/")
# What cgo generates, and Go's runtime, lie between a Go function and the C function that it calls.
_GO_GLUE = re.compile(r"_cgo_\w+_C2?func_|runtime\.\w|[^ ]*\._C2?func_")
# The libraries of Java and .NET, whose frames change with reflection and with the way that a task is resumed.
_PLATFORM = re.compile(
    r"(?:java|javax|jdk|sun|com\.sun|System|Microsoft\.AspNetCore)\.|InvokeStub_|lambda_method"
)
# The functions in which GCC and Clang initialise the statics of a file, and Java and .NET those of a class.
_STATIC_INITIALISER = re.compile(
    r"_GLOBAL__sub_I_|__static_initialization_and_destruction|__cxx_global_var_init"
    r"|\.<clinit>$|\.\.cctor$|^System\.Lazy`"
)


class Stacks:
    """Names the stacks of sites as they are asked for."""

    def __init__(self, namer: Namer) -> None:
        self._namer = namer
        self._names: dict[Address, tuple[Frame, ...]] = {}
        self._system: set[str] = set()
        self._scripts: set[tuple[Frame, ...]] = set()

    def prepare(self, sites: Iterable[Site], *, name_system: bool = True) -> None:
        """Names the addresses of many sites in one go, which is far quicker than one by one."""
        sites = list(sites)
        natives = [native for site in sites for native in (site.native, *(c.native for c in site.chain))]
        frames = {(module, offset) for native in natives for module, offset in native}
        new = [(module, offset) for module, offset in frames if (module.path, offset) not in self._names]
        self._names |= {(m.path, offset): (Frame(m.name, offset=offset),) for m, offset in new}
        self._names |= self._namer({(m.path, offset) for m, offset in new if name_system or not m.system})
        self._system |= {module.name for module, _ in frames if module.system}
        self._scripts |= {_users_frames(call) for site in sites for call in site.chain} - {()}

    def _frames(self, native: Iterable[tuple[Module, int]]) -> list[Frame]:
        frames = [frame for module, offset in native for frame in self._names[module.path, offset]]
        return [frame for frame in frames if not _GO_GLUE.match(frame.function or "")] or frames

    def _shortest(self, frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
        """The shortest known form of a stack. An async function loses its callers at `await`."""
        return next((frames[:n] for n in range(1, len(frames)) if frames[:n] in self._scripts), frames)

    def _before_inlining(self, frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
        """The one known stack that has these frames and more. .NET leaves out the methods that it inlines."""
        fuller = [known for known in self._scripts if _is_inlined_form(frames, known)]
        fullest = max(fuller, key=len, default=frames)
        return fullest if all(_is_inlined_form(known, fullest) for known in fuller) else frames

    def _script(self, call: Call) -> list[Frame]:
        """A call's frames that are not native, in a form that stays the same as the program runs."""
        frames = [frame for frame in call.python if not _PLATFORM.match(frame.function or "")]
        if not (users := _users_frames(call)):
            return frames
        above = list(takewhile(languages.CSHARP.has_frame, frames))
        return [*above, *self._shortest(self._before_inlining(users) if call.language else users)]

    def _caller(self, call: Call) -> list[Frame]:
        python = self._script(call)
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
        self.prepare([site])
        return self._caller(site.call) if site.is_handle and site.call else self._frames(site.native)

    def header_at_fault(self, site: Site) -> Frame | None:
        """The function of ORT's C++ header that took a block from an allocator, and handed it to nobody."""
        if site.resource != ALLOCATOR_BLOCK:
            return None
        header = list(takewhile(languages.CXX.has_frame, self.raw(site)))
        names = [bare_function(frame.function or "") for frame in header]
        kept = header and all(name and not languages.CXX_HANDS_OUT_BLOCK.search(name) for name in names)
        return header[0] if kept else None

    def inner(self, site: Site) -> list[Frame]:
        """As `raw`, without the wrappers and the standard library on top."""
        frames = self.raw(site)
        start = next((i for i, frame in enumerate(frames) if not self._is_plumbing(frame)), 0)
        return frames if self.header_at_fault(site) else frames[start:]

    def source_place(self, site: Site) -> tuple[Frame, ...]:
        """The place in the source. It is the same where the compiler has copied the code."""
        frames = list(dropwhile(languages.CSHARP.has_frame, self.inner(site)))
        return tuple(replace(frame, offset=None) if frame.line else frame for frame in frames)

    def whole(self, site: Site) -> tuple[Frame, ...]:
        """The stack to show: from the code that made the resource, out through each API call."""
        frames = self.inner(site)
        for call in site.chain[site.is_handle :]:
            # The table says which function was entered, however stripped the library is.
            if call.runtime and not (frames and (frames[-1].function or "").endswith(f"::{call.function}")):
                frames.append(Frame(call.runtime.name, call.function))
            outer = self._caller(call)
            frames = [f for f in frames if f.module not in self._system] or frames
            frames += outer[next((i for i, f in enumerate(outer) if not self._is_plumbing(f)), 0) :]
        while len(frames) > 1 and (frames[-1].module in self._system or frames[-1].function == "_start"):
            frames.pop()
        return tuple(frames)

    def binding(self, site: Site) -> Binding | None:
        """The binding through which a handle's call was made."""
        call = site.call
        if not call or site.is_python_object:
            return None
        return languages.BY_LANGUAGE.get(call.language) or languages.binding_of(self.raw(site))

    def is_bindings_own(self, site: Site) -> bool:
        """Whether a binding made this handle for itself, so that its users cannot release it."""
        binding = self.binding(site)
        return bool(binding and binding.keeps_to_itself(site.resource, self.raw(site)))

    def language(self, site: Site) -> Language | None:
        """The language of the code that asked for a handle. For memory, that of the outermost caller."""
        if site.outermost and not site.is_handle:
            site = Site("handle", None, call=site.outermost)
        elif not (site.call or site.is_clients_own):
            return None
        if binding := self.binding(site):
            return binding.language
        native = site.call.native if site.call else ()
        names = (
            frame.function or "" for module, at in native for frame in self._names.get((module.path, at), ())
        )
        # Where Go's own frames could not be read, the glue is all that there is to know it by.
        return "go" if any(map(_GO_GLUE.match, names)) else languages.language_of(self.raw(site))

    def is_in_static_initialiser(self, site: Site) -> bool:
        """Whether a handle was made as a static was initialised, which happens once."""
        if site.call and site.call.once:
            return True
        frames = (*self.whole(site), *(frame for call in site.chain for frame in call.python))
        return any(_STATIC_INITIALISER.search(frame.function or "") for frame in frames)


def whole_stacks(sites: Collection[Site], namer: Namer) -> dict[Site, tuple[Frame, ...]]:
    """The stacks of sites, without naming the C library's frames where those are cut off anyway.

    Its debug information is slow to read.
    """
    stacks = Stacks(namer)
    stacks.prepare(sites, name_system=False)
    if any(frame.module in stacks._system for site in sites for frame in stacks.whole(site)):
        stacks = Stacks(namer)
        stacks.prepare(sites)
    return {site: stacks.whole(site) for site in sites}


def _users_frames(call: Call) -> tuple[Frame, ...]:
    """The user's own frames in JavaScript and C#, where one place in the source can have several stacks."""
    if call.language != "c#":
        return call.python if call.python and is_javascript(call.python[0]) else ()
    frames = (frame for frame in call.python if not _PLATFORM.match(frame.function or ""))
    return tuple(dropwhile(languages.CSHARP.has_frame, frames))


def _is_inlined_form(frames: tuple[Frame, ...], full: tuple[Frame, ...]) -> bool:
    """Whether `full` has all of `frames`, in their order."""
    rest = iter(full)
    return all(frame in rest for frame in frames)
