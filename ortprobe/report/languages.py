"""Each language's binding of ONNX Runtime: how to recognise it, and how its users release each type.

Each row was checked against the source that it names. A type that a row leaves out gets no advice.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ortprobe.report.frame import Frame


class Release(NamedTuple):
    """`method` is one that the binding's library must have, or else `advice` has no effect."""

    advice: str
    method: str | None = None


@dataclass(frozen=True)
class Binding:
    """`frames` matches the module, function or file of the binding's own code.

    `interpreter` matches a library of the process, for a binding that calls ORT from code that has no frames.
    `releases` has the types that its users hold. `internal` has those that it never hands to them.
    `open_at_exit`: it leaves what is still in use unreleased when the process exits, on purpose.
    """

    language: str
    name: str
    source: str
    frames: str | None = None
    interpreter: str | None = None
    releases: Mapping[str, Release] = field(default_factory=dict)
    internal: frozenset[str] = frozenset()
    open_at_exit: bool = False

    def has_frame(self, frame: Frame) -> bool:
        parts = (frame.module, frame.function, frame.file)
        return self.frames is not None and any(re.search(self.frames, part) for part in parts if part)


def _each(advice: str, **classes: str) -> dict[str, Release]:
    return {resource: Release(advice.format(name)) for resource, name in classes.items()}


_QUERIES = frozenset({"OrtStatus", "OrtTypeInfo", "OrtTensorTypeAndShapeInfo", "allocator-block"})

# Its objects are followed as objects, and not through the C API.
PYTHON = Binding(
    "Python",
    "onnxruntime",
    "the onnxruntime wheel, capi/onnxruntime_inference_collection.py",
    releases=_each(
        "drop every reference to the {}",
        InferenceSession="InferenceSession",
        IOBinding="IOBinding",
        OrtValue="OrtValue",
    ),
)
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
    internal=_QUERIES,
)
JAVA = Binding(
    "Java",
    "ai.onnxruntime",
    "microsoft/onnxruntime, java/src/main",
    frames=r"^libonnxruntime4j_jni\.so$",
    releases=_each(
        "call `close()` on the {}, or make it in a try-with-resources statement",
        OrtRunOptions="OrtSession.RunOptions",
        OrtSession="OrtSession",
        OrtSessionOptions="OrtSession.SessionOptions",
        OrtValue="OnnxTensor or OrtSession.Result",
    ),
)
CSHARP = Binding(
    "C#",
    "Microsoft.ML.OnnxRuntime",
    "microsoft/onnxruntime, csharp/src/Microsoft.ML.OnnxRuntime",
    interpreter=r"^libcoreclr\.so$",
    releases=_each(
        "call `Dispose()` on the {}, or declare it with `using`",
        OrtIoBinding="OrtIoBinding",
        OrtMemoryInfo="OrtMemoryInfo",
        OrtRunOptions="RunOptions",
        OrtSession="InferenceSession",
        OrtSessionOptions="SessionOptions",
        OrtValue="OrtValue or the collection that Run returns",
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
)
RUBY = Binding(
    "Ruby",
    "the onnxruntime gem",
    "ankane/onnxruntime-ruby, lib/onnxruntime",
    interpreter=r"^(?:libruby[-.]|ruby[\d.]*$)",
    releases=_each(
        "drop every reference to the {}; only the garbage collector releases it",
        OrtSession="OnnxRuntime::InferenceSession or Model",
        OrtValue="OnnxRuntime::OrtValue",
    ),
)

# The C++ header comes last, since other bindings are built on it.
BINDINGS = (PYTHON, NODE, GO, JAVA, CSHARP, RUST, RUBY, CXX)

_THEIR_FAULT = "the fault is in "


def users_hint(binding: Binding, release: Release) -> str:
    return f"in {binding.language}, {release.advice}"


def bindings_hint(binding: Binding, problem: str) -> str:
    return f"{_THEIR_FAULT}{binding.name}, {problem}"


def is_users_hint(hint: str | None) -> bool:
    """Whether it takes the place of the C function. Users of the C++ header can call that too."""
    return any((hint or "").startswith(f"in {b.language}, ") for b in BINDINGS if b is not CXX)


def is_bindings_hint(hint: str | None) -> bool:
    return (hint or "").startswith(_THEIR_FAULT)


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


def beyond_binding(stack: Sequence[Frame]) -> tuple[Frame, ...]:
    """The stack from the first frame that is no binding's."""
    return tuple(dropwhile(_binding_at, _from_binding(stack)))
