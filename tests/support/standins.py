"""Stand-ins for NVIDIA's libraries, so that real providers and fixtures run on a machine with no GPU.

Handles and device memory are host memory, and every other function returns 0. Kernels do nothing, so a
model's outputs are meaningless, but the caller's own handling of resources is real.

The calling conventions here are written from the vendors' signatures, not read from cdefs/, so that they can
expose a mistake there.
"""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass

from elftools.elf.elffile import ELFFile

from support import build, cache


@dataclass(frozen=True)
class Call:
    """`arguments` is C text in which `&h` receives the handle. `undo` is the destroy function's.

    `style` is "block" (the handle is a heap block), "small" (a 32-bit number), "given" (the caller's own
    pointer), "counted" (a reference to device 0's context) or "object" (returned, and part of a C++ object).
    """

    library: str
    create: str
    arguments: str
    destroy: str | None
    undo: str = "h"
    style: str = "block"


SIZE = 4096
OBJECT_OFFSET = 0x228  # where TensorRT 11.4 has the public part of its runtime

_CUDNN = "Tensor Filter Convolution Activation Pooling LRN Dropout ReduceTensor RNN RNNData"
_LT = {"MatmulDesc": "&h, 0, 0", "MatrixLayout": "&h, 0, 1, 1, 1", "MatmulPreference": "&h"}
_LT["MatrixTransformDesc"] = "&h, 0"

CALLS = (
    Call("cudart", "cudaMalloc", "&h, SIZE", "cudaFree"),
    Call("cudart", "cudaMallocFromPoolAsync", "&h, SIZE, 0, 0", "cudaFreeAsync", "h, 0"),
    Call("cudart", "cudaMallocHost", "&h, SIZE", "cudaFreeHost"),
    Call("cudart", "cudaHostAlloc", "&h, SIZE, 0", "cudaFreeHost"),
    Call("cudart", "cudaHostRegister", "h, SIZE, 0", "cudaHostUnregister", style="given"),
    Call("cudart", "cudaMemPoolCreate", "&h, 0", "cudaMemPoolDestroy"),
    Call("cudart", "cudaStreamCreate", "&h", "cudaStreamDestroy"),
    Call("cudart", "cudaStreamCreateWithFlags", "&h, 1", "cudaStreamDestroy"),
    Call("cudart", "cudaStreamCreateWithPriority", "&h, 1, 0", "cudaStreamDestroy"),
    Call("cudart", "cudaEventCreate", "&h", "cudaEventDestroy"),
    Call("cudart", "cudaEventCreateWithFlags", "&h, 2", "cudaEventDestroy"),
    Call("cudart", "cudaStreamEndCapture", "0, &h", "cudaGraphDestroy"),
    Call("cudart", "cudaGraphInstantiate", "&h, 0, 0, 0, 0", "cudaGraphExecDestroy"),
    Call("cudart", "cudaLibraryLoadData", "&h, 1, 2, 3, 4, 5, 6, 7", "cudaLibraryUnload"),
    Call("cuda", "cuDevicePrimaryCtxRetain", "&h, 0", "cuDevicePrimaryCtxRelease_v2", "0", "counted"),
    Call("cuda", "cuModuleLoadData", "&h, 0", "cuModuleUnload"),
    Call("cuda", "cuLinkCreate_v2", "0, 0, 0, &h", "cuLinkDestroy"),
    Call("cublas", "cublasCreate_v2", "&h", "cublasDestroy_v2"),
    Call("cublasLt", "cublasLtCreate", "&h", "cublasLtDestroy"),
    *(Call("cublasLt", f"cublasLt{x}Create", args, f"cublasLt{x}Destroy") for x, args in _LT.items()),
    Call("cudnn", "cudnnCreate", "&h", "cudnnDestroy"),
    *(Call("cudnn", f"cudnnCreate{x}Descriptor", "&h", f"cudnnDestroy{x}Descriptor") for x in _CUDNN.split()),
    Call("cudnn", "cudnnBackendCreateDescriptor", "0, &h", "cudnnBackendDestroyDescriptor"),
    Call("cufft", "cufftCreate", "&h", "cufftDestroy", style="small"),
    Call("nvrtc", "nvrtcCreateProgram", "&h, 0, 0, 0, 0, 0", "nvrtcDestroyProgram", "&h"),
    Call("curand", "curandCreateGeneratorHost", "&h, 100", "curandDestroyGenerator"),
    Call("nvfatbin", "nvFatbinCreate", "&h, 0, 0", "nvFatbinDestroy", "&h"),
    Call("nvinfer", "createInferRuntime_INTERNAL", "0, 1", None, style="object"),
    Call("nvinfer", "createInferBuilder_INTERNAL", "0, 1", None, style="object"),
    Call("nvinfer", "createInferRefitter_INTERNAL", "0, 0, 1", None, style="object"),
    Call("nvonnxparser", "createNvOnnxParser_INTERNAL", "0, 0, 1", None, style="object"),
    Call("nvonnxparser", "createNvOnnxParserRefitter_INTERNAL", "0, 0, 1", None, style="object"),
)

_PRELUDE = f"""
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#define SIZE {SIZE}
#define OFFSET {OBJECT_OFFSET}
#define FAILING (getenv("STANDIN_FAIL") != NULL)
typedef intptr_t word;
static inline void delete_object(word self) {{ free((char*)self - OFFSET); }}
"""

# Byte offsets in cudaDeviceProp: memory, shared memory, warp size, threads per block, the block and grid
# limits, the major version, and the number of multiprocessors (at one place in CUDA 11, another in 13).
_PROPERTIES = """
    char* p = (char*)a0;
    memset(p, 0, 400);
    strcpy(p, "stand-in");
    *(size_t*)(p + 288) = 1ul << 32, *(size_t*)(p + 296) = 49152, *(int*)(p + 308) = 32;
    for (int at = 320; at < 348; at += 4) *(int*)(p + at) = 1024;
    *(int*)(p + 360) = 8, *(int*)(p + 384) = *(int*)(p + 388) = 4;
"""
_COPY = "if (a2) memmove((void*)a0, (void*)a1, a2);"
_FILL = "if (a2) memset((void*)a0, (int)a1, a2);"
_BODIES = {
    "cudaGetDeviceCount": "*(int*)a0 = 1;",
    "cudaGetDevice": "*(int*)a0 = 0;",
    "cudaDeviceGetAttribute": "*(int*)a0 = 1;",
    "cudaGetDeviceProperties": _PROPERTIES,
    "cudaMemGetInfo": "*(size_t*)a0 = *(size_t*)a1 = 1ul << 32;",
    "cudaMemcpy": _COPY,
    "cudaMemcpyAsync": _COPY,
    "cudaMemset": _FILL,
    "cudaMemsetAsync": _FILL,
    "cudaLaunchHostFunc": "((void (*)(word))a1)(a2);",
    "cudaStreamIsCapturing": "*(int*)a1 = 0;",
    "cudaGetErrorName": 'return (word)"stand-in";',
    "cudaGetErrorString": 'return (word)"stand-in";',
    "__cudaRegisterFatBinary": "static void* binary; return (word)&binary;",
}


def _position(arguments, *names):
    return next(index for index, each in enumerate(arguments.split(", ")) if each in names)


def _create_body(call):
    if call.style == "object":
        return """
            if (FAILING) return OFFSET;
            word* object = calloc(1, OFFSET + 64);
            object[OFFSET / sizeof(word)] = (word)delete_object;
            return (word)object + OFFSET;"""
    out = f"a{_position(call.arguments, '&h', 'h')}"
    arguments = call.arguments.split(", ")
    size = f"a{arguments.index('SIZE')}" if "SIZE" in arguments else "256"
    # The numbers passed on the stack must arrive as they were sent.
    intact = "".join(f"if ((int)a{n} != {arguments[n]}) abort();" for n in range(6, len(arguments)))
    success = {
        "block": f"if (posix_memalign((void**){out}, 256, {size})) return 2;",
        "small": f"static int next; *(int*){out} = next++;",
        "counted": f"static char context; *(void**){out} = &context;",
        "given": "",
    }[call.style]
    # A failed call may leave anything in its out-parameter.
    garbage = "" if call.style == "given" else f"*(int*){out} = 0x7ead00;"
    return f"{intact} if (FAILING) {{ {garbage} return 35; }} {success}"


def _destroy_body(call):
    if call.style != "block":
        return ""
    return "free(*(void**)a0); *(void**)a0 = NULL;" if call.undo == "&h" else "free((void*)a0);"


def _bodies():
    bodies = {call.create: _create_body(call) for call in CALLS} | _BODIES
    return bodies | {call.destroy: _destroy_body(call) for call in CALLS if call.destroy}


def source_file(name, text):
    """A generated file in the cache, at a path that depends only on its text."""
    key = f"generated/{hashlib.sha256(text.encode()).hexdigest()[:20]}-{name}"
    return cache.entry(key, lambda folder: (folder / name).write_text(text)) / name


def library(soname, functions, *, versioned=False):
    """A stand-in that exports `functions`; if `versioned`, with its soname as their symbol version."""
    bodies = _bodies()
    parameters = ", ".join(f"word a{n}" for n in range(8))
    text = _PRELUDE + "".join(
        f"word {name}({parameters}) {{ {bodies.get(name, '')} return 0; }}\n" for name in sorted(functions)
    )
    flags = [
        "-Wno-unused-parameter",
        f"-Wl,-z,nodelete,-soname,{soname}",
        *(["-Wl,--default-symver"] * versioned),
    ]
    return build.compile_library(source_file("standin.c", text), flags=flags, name=soname)


def every_pair():
    """One stand-in for each vendor library, by its short name, with all its functions from `CALLS`."""
    functions = defaultdict(set)
    for call in CALLS:
        functions[call.library] |= {call.create, call.destroy} - {None}
    return {name: library(f"lib{name}.so.1", each, versioned=True) for name, each in functions.items()}


def for_provider(provider, also=None):
    """Stand-ins for all that the real library `provider` imports from NVIDIA's.

    `also` maps the sonames that it opens by itself, or needs without symbol versions, to a pattern for their
    functions. The pattern is looked for among all of the provider's strings.
    """
    functions = defaultdict(set)
    with open(provider, "rb") as file:
        elf = ELFFile(file)
        files = {
            version["vna_other"]: needed.name
            for needed, versions in elf.get_section_by_name(".gnu.version_r").iter_versions()
            for version in versions
        }
        versions = elf.get_section_by_name(".gnu.version")
        for index, symbol in enumerate(elf.get_section_by_name(".dynsym").iter_symbols()):
            soname = files.get(versions.get_symbol(index)["ndx"], "")
            if soname.startswith("libcu"):
                functions[soname].add(symbol.name)
        strings = b"".join(elf.get_section_by_name(name).data() for name in (".dynstr", ".rodata"))
    versioned = set(functions)
    for soname, pattern in (also or {}).items():
        functions[soname] |= {name.decode() for name in re.findall(f"({pattern})\0".encode(), strings)}
    return [library(soname, names, versioned=soname in versioned) for soname, names in functions.items()]


def linking(*libraries):
    """Compiler flags that link `libraries`, and find them again at run time."""
    return [flag for library in libraries for flag in (library, f"-Wl,-rpath,{library.parent}")]
