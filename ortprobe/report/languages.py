"""Recognises the caller's language and binding, and says how that binding's users release each type.

Each binding was checked against the source that it names. A type that it leaves out gets no advice.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Literal, NamedTuple, cast

from ortprobe.report.frames import Frame, is_javascript, is_python

Language = Literal["python", "c", "c++", "javascript", "go", "java", "c#", "rust", "ruby"]

_BY_EXTENSION: dict[str, Language] = {
    ".c": "c",
    **dict.fromkeys((".cc", ".cpp", ".cxx", ".hpp", ".cu"), "c++"),
    ".go": "go",
    ".rs": "rust",
    ".java": "java",
    ".cs": "c#",
}


class Release(NamedTuple):
    """How a binding's users release a type.

    `method` is one that the binding's library must have, or else `advice` has no effect.
    """

    advice: str
    method: str | None = None


@dataclass(frozen=True)
class Binding:
    """One language's binding. `title` is the name of the language as people write it.

    `frames` matches the module, function or file of the binding's own code.
    `releases` has the types that its users hold. `internal` has those that it never hands to them.
    `own` has types that users may hold too, each with the functions that make one for its sessions.
    `open_at_exit`: it leaves what is still in use unreleased when the process exits, on purpose.
    `collected`: it releases the internal handles of its objects when the garbage collector takes those.
    `only_collected`: its users have no call that releases anything.
    `outputs_hold_session`: it releases a session only after the last of that session's outputs.
    `without_lines` says why its users' lines may be missing.
    """

    title: str
    name: str
    source: str
    frames: str | None = None
    releases: Mapping[str, Release] = field(default_factory=dict)
    internal: frozenset[str] = frozenset()
    own: Mapping[str, str] = field(default_factory=dict)
    open_at_exit: bool = False
    collected: bool = False
    only_collected: bool = False
    outputs_hold_session: bool = False
    without_lines: str | None = None

    @property
    def language(self) -> Language:
        return cast(Language, self.title.lower())

    def has_frame(self, frame: Frame) -> bool:
        parts = (frame.module, frame.function, frame.file)
        return self.frames is not None and any(re.search(self.frames, part) for part in parts if part)

    def keeps_to_itself(self, resource: str, stack: Sequence[Frame]) -> bool:
        """Whether its users never get this handle. With no names to tell by, they are not accused."""
        if resource not in self.own:
            return resource in self.internal
        names = [frame.function for frame in stack if frame.function]
        return not names or any(re.match(self.own[resource], name) for name in names)


def _each(advice: str, **classes: str) -> dict[str, Release]:
    return {resource: Release(advice.format(name)) for resource, name in classes.items()}


_QUERIES = frozenset({"OrtStatus", "OrtTypeInfo", "OrtTensorTypeAndShapeInfo", "allocator-block"})

CXX = Binding(
    "C++",
    "ORT's C++ header",
    "onnxruntime_cxx_api.h and onnxruntime_cxx_inline.h",
    frames=r"^(?:[\w:<>,*& ]+ )?Ort::|/onnxruntime_cxx_(?:api|inline)\.h$",
    releases=_each(
        "let the Ort::{} that holds it be destroyed; after release(), the pointer is yours to release",
        OrtAllocator="Allocator",
        OrtArenaCfg="ArenaCfg",
        OrtCUDAProviderOptionsV2="CUDAProviderOptions",
        OrtCustomOpDomain="CustomOpDomain",
        OrtEnv="Env",
        OrtIoBinding="IoBinding",
        OrtKernelInfo="KernelInfo",
        OrtLoraAdapter="LoraAdapter",
        OrtMemoryInfo="MemoryInfo",
        OrtModelMetadata="ModelMetadata",
        OrtOp="Op",
        OrtOpAttr="OpAttr",
        OrtPrepackedWeightsContainer="PrepackedWeightsContainer",
        OrtRunOptions="RunOptions",
        OrtSession="Session",
        OrtSessionOptions="SessionOptions",
        OrtTensorRTProviderOptionsV2="TensorRTProviderOptions",
        OrtTensorTypeAndShapeInfo="TensorTypeAndShapeInfo",
        OrtThreadingOptions="ThreadingOptions",
        OrtTypeInfo="TypeInfo",
        OrtValue="Value",
    ),
)
# The header's functions that hand an allocator's block to their caller. The others return copies.
CXX_HANDS_OUT_BLOCK = re.compile(r"(?:Allocated|\bAlloc|\bReserve|\bGetAllocation|\bCompileModel)\b")

NODE = Binding(
    "JavaScript",
    "onnxruntime-node",
    "microsoft/onnxruntime, js/node/src and js/common/lib",
    frames=r"^onnxruntime_binding\.node$",
    releases={"OrtSession": Release("call `await session.release()`", method="dispose")},
    internal=_QUERIES | {"OrtEnv", "OrtIoBinding", "OrtMemoryInfo", "OrtRunOptions", "OrtSessionOptions"},
    open_at_exit=True,
    collected=True,
)
GO = Binding(
    "Go",
    "onnxruntime_go",
    "yalue/onnxruntime_go, onnxruntime_go.go",
    frames=r"/onnxruntime_go[.@/]",
    releases={
        **_each(
            "call `Destroy()` on the {}",
            OrtArenaCfg="ArenaCfg",
            OrtCUDAProviderOptionsV2="CUDAProviderOptions",
            OrtIoBinding="IoBinding",
            OrtLoraAdapter="LoraAdapter",
            OrtModelMetadata="ModelMetadata",
            OrtRunOptions="RunOptions",
            OrtSession="session",
            OrtSessionOptions="SessionOptions",
            OrtTensorRTProviderOptionsV2="TensorRTProviderOptions",
            OrtValue="Value, and on each output that Run allocates; if you do, the binding has lost it",
        ),
        "OrtEnv": Release("call `DestroyEnvironment()`"),
    },
    internal=_QUERIES | {"OrtMemoryInfo"},
    without_lines="Go's frames could not be read; ortprobe knows those of Go 1.19 to 1.26, on x86-64",
)
JAVA = Binding(
    "Java",
    "ai.onnxruntime",
    "microsoft/onnxruntime, java/src/main",
    frames=r"^libonnxruntime4j_jni\.so$|^ai\.onnxruntime\.",
    releases=_each(
        "call `close()` on the {}, or make it in a try-with-resources statement",
        OrtRunOptions="OrtSession.RunOptions",
        OrtSession="OrtSession",
        OrtSessionOptions="OrtSession.SessionOptions",
        OrtValue="OnnxTensor or OrtSession.Result",
    ),
    internal=_QUERIES | {"OrtEnv", "OrtMemoryInfo", "OrtModelMetadata"},
    own={"OrtSessionOptions": r"ai\.onnxruntime\.OrtEnvironment\.create"},
    without_lines="Java's lines need a JVM that has JVMTI, and classes that were not compiled with -g:none",
)
_IN_CSHARP = r"^Microsoft\.ML\.OnnxRuntime\."
CSHARP = Binding(
    "C#",
    "Microsoft.ML.OnnxRuntime",
    "microsoft/onnxruntime, csharp/src/Microsoft.ML.OnnxRuntime",
    frames=_IN_CSHARP,
    releases=_each(
        "call `Dispose()` on the {}, or declare it with `using`",
        OrtIoBinding="OrtIoBinding",
        OrtMemoryInfo="OrtMemoryInfo",
        OrtRunOptions="RunOptions",
        OrtSession="InferenceSession",
        OrtSessionOptions="SessionOptions",
        OrtValue="OrtValue or the collection that Run returns",
    ),
    internal=_QUERIES | {"OrtEnv", "OrtModelMetadata"},
    own={
        "OrtMemoryInfo": _IN_CSHARP + r"OrtMemoryInfo\.(CreateCpuMemoryInfo|get_DefaultInstance)",
        **dict.fromkeys(("OrtRunOptions", "OrtSessionOptions"), _IN_CSHARP + r".*Session\."),
    },
    collected=True,
    without_lines=(
        "C#'s lines need the program's PDB, and .NET 8 or later; "
        "a self-contained single file or a trimmed program may have none"
    ),
)
RUST = Binding(
    "Rust",
    "the ort crate",
    "pykeio/ort, src",
    frames=r"^<?ort::|/ort-\d[^/]*/src/",
    releases=_each(
        "drop the {}: look for a collection that keeps it, `mem::forget`, `Box::leak` or a cycle of `Arc`",
        OrtAllocator="Allocator",
        OrtIoBinding="IoBinding",
        OrtMemoryInfo="MemoryInfo",
        OrtModelMetadata="ModelMetadata",
        OrtRunOptions="RunOptions",
        OrtSession="Session",
        OrtSessionOptions="SessionBuilder",
        OrtValue="Value or SessionOutputs",
    ),
    internal=frozenset({"OrtEnv"}),
    own={"OrtValueInfo": r"ort::session::"},
    outputs_hold_session=True,
)
RUBY = Binding(
    "Ruby",
    "the onnxruntime gem",
    "ankane/onnxruntime-ruby, lib/onnxruntime",
    releases=_each(
        "drop every reference to the {}; only the garbage collector releases it",
        OrtSession="OnnxRuntime::InferenceSession or Model",
        OrtValue="OnnxRuntime::OrtValue",
    ),
    internal=_QUERIES
    | {
        "OrtCUDAProviderOptionsV2",
        "OrtEnv",
        "OrtMemoryInfo",
        "OrtModelMetadata",
        "OrtRunOptions",
        "OrtSessionOptions",
    },
    collected=True,
    only_collected=True,
)

# The C++ header comes last, since other bindings are built on it.
BINDINGS = (NODE, GO, JAVA, CSHARP, RUST, RUBY, CXX)
BY_LANGUAGE: dict[Language | None, Binding] = {binding.language: binding for binding in BINDINGS}


def _binding_at(frame: Frame) -> Binding | None:
    return next((binding for binding in BINDINGS if binding.has_frame(frame)), None)


def _from_binding(stack: Sequence[Frame]) -> Sequence[Frame]:
    """Skips the C code below a Go binding, which may have no names to know it by."""
    first_go = next((i for i, frame in enumerate(stack) if (frame.file or "").endswith(".go")), 0)
    is_its_own = all(frame.module == stack[first_go].module for frame in stack[:first_go])
    return stack[first_go:] if first_go and is_its_own and GO.has_frame(stack[first_go]) else stack


def binding_of(stack: Sequence[Frame]) -> Binding | None:
    """The binding that the stack starts in."""
    return _binding_at(_from_binding(stack)[0]) if stack else None


def language_of(stack: Sequence[Frame]) -> Language | None:
    """The language of a caller, from its frames alone. An interpreter's frames count before native ones."""
    if any(map(is_python, stack)):
        return "python"
    if any(map(is_javascript, stack)):
        return "javascript"
    if binding := binding_of(stack):
        return binding.language
    by_file = [_BY_EXTENSION.get(os.path.splitext(frame.file or "")[1]) for frame in stack]
    # Go and Rust reach the API through a few lines of C.
    if found := next((each for each in by_file if each not in (None, "c")), None):
        return found
    names = [frame.function for frame in stack if frame.function]
    if any("(" in name for name in names):
        return "c++"
    return "c" if names else None


def beyond_binding(stack: Sequence[Frame]) -> tuple[Frame, ...]:
    """The stack from the first frame that is no binding's."""
    # The closures of Rust's standard library lie among the crate's own frames.
    return tuple(
        dropwhile(lambda f: _binding_at(f) or (f.file or "").startswith("/rustc/"), _from_binding(stack))
    )
