"""Stand-ins for NVIDIA's and AMD's libraries, so that real providers and fixtures run with no GPU.

Handles are host memory. Device memory is as a driver's: addresses that cannot be read, each with a note on
the library's heap. Every other function returns 0. Kernels and copies to the device do nothing, so a model's
outputs are meaningless, but the caller's own handling of resources is real.

The calling conventions here are written from the vendors' signatures, not read from cdefs/, so that they can
expose a mistake there.
"""

import functools
import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass

from elftools.elf.elffile import ELFFile

from support import build, cache


@dataclass(frozen=True)
class Call:
    """`arguments` is C text in which `&h` receives the handle. `undo` is the destroy function's.
    Arguments that are left out are 0.

    `style` is "block" (the handle is a heap block), "small" (a 32-bit number), "given" (the caller's own
    pointer), "counted" (a reference to device 0's context) or "object" (returned, and part of a C++ object).
    """

    library: str
    create: str
    arguments: str
    destroy: str | None
    undo: str = "h"
    style: str = "block"

    @property
    def is_on_device(self):
        """Whether the block is device memory instead."""
        return bool(re.fullmatch(r"(cuda|cuMem|cublas|hip)Free(Async)?(_\w+)?", self.destroy or ""))


SIZE = 4096
OBJECT_OFFSET = 0x228  # where TensorRT 11.4 has the public part of its runtime

_CUDNN = (
    "Tensor Filter Convolution Activation Pooling LRN Dropout ReduceTensor RNN RNNData "
    "TensorTransform OpTensor SpatialTransformer SeqData Attn CTCLoss"
)
_FUSED = ("FusedOpsConstParamPack", "FusedOpsVariantParamPack", "FusedOpsPlan")
_LT = {"MatmulDesc": "&h, 0, 0", "MatrixLayout": "&h, 0, 1, 1, 1", "MatmulPreference": "&h"}
_LT |= {"MatrixTransformDesc": "&h, 0", "EmulationDesc": "&h"}
_GRAPHICS = (
    "GLRegisterBuffer GLRegisterImage EGLRegisterImage VDPAURegisterVideoSurface VDPAURegisterOutputSurface"
)


def _cuda(creates, arguments, destroy, undo="h", style="block"):
    """Calls of the runtime or the driver. A `*` in the names stands for both `cuda` and `cu`."""
    prefixes = ("cuda", "cu") if "*" in creates else ("",)
    names = [(c.replace("*", p), destroy.replace("*", p)) for c in creates.split() for p in prefixes]
    return [
        Call("cudart" if c.startswith("cuda") else "cuda", c, arguments, d, undo, style) for c, d in names
    ]


def _hip(creates, arguments, destroy, undo="h", style="block"):
    return [Call("amdhip64", f"hip{c}", arguments, f"hip{destroy}", undo, style) for c in creates.split()]


# ZEROS is a descriptor or an out-parameter that the test does not care about.
CALLS = (
    *_cuda("cudaMalloc cudaMallocManaged", "&h, SIZE", "cudaFree"),
    *_cuda("cuMemAlloc_v2 cuMemAllocManaged", "&h, SIZE", "cuMemFree_v2"),
    *_cuda("cudaMallocPitch", "&h, ZEROS, 8, 8", "cudaFree"),
    *_cuda("cuMemAllocPitch_v2", "&h, ZEROS, 8, 8, 4", "cuMemFree_v2"),
    *_cuda("cudaMalloc3D", "&h", "cudaFree"),
    *_cuda("cudaMallocAsync cudaMallocFromPoolAsync", "&h, SIZE", "cudaFreeAsync"),
    *_cuda("cudaMallocAsync_ptsz cudaMallocFromPoolAsync_ptsz", "&h, SIZE", "cudaFreeAsync_ptsz"),
    *_cuda("cuMemAllocAsync cuMemAllocFromPoolAsync", "&h, SIZE", "cuMemFreeAsync"),
    *_cuda("cuMemAllocAsync_ptsz cuMemAllocFromPoolAsync_ptsz", "&h, SIZE", "cuMemFreeAsync_ptsz"),
    *_cuda("cudaMemPoolImportPointer cudaExternalMemoryGetMappedBuffer", "&h", "cudaFree"),
    *_cuda("cuMemPoolImportPointer cuExternalMemoryGetMappedBuffer", "&h", "cuMemFree_v2"),
    *_cuda("cudaMallocHost cudaHostAlloc", "&h, SIZE", "cudaFreeHost"),
    *_cuda("cuMemAllocHost_v2 cuMemHostAlloc", "&h, SIZE", "cuMemFreeHost"),
    *_cuda("cudaHostRegister", "h, SIZE", "cudaHostUnregister", style="given"),
    *_cuda("cuMemHostRegister cuMemHostRegister_v2", "h, SIZE", "cuMemHostUnregister", style="given"),
    *_cuda("*IpcOpenMemHandle", "&h", "*IpcCloseMemHandle"),
    *_cuda("cuIpcOpenMemHandle_v2", "&h", "cuIpcCloseMemHandle"),
    *_cuda("*MemPoolCreate *MemPoolImportFromShareableHandle", "&h", "*MemPoolDestroy"),
    *_cuda("cudaMallocArray cudaMalloc3DArray", "&h, ZEROS", "cudaFreeArray"),
    *_cuda("cuArrayCreate_v2 cuArray3DCreate_v2", "&h, ZEROS", "cuArrayDestroy"),
    *_cuda("cudaMallocMipmappedArray", "&h, ZEROS", "cudaFreeMipmappedArray"),
    *_cuda("cuMipmappedArrayCreate", "&h, ZEROS", "cuMipmappedArrayDestroy"),
    *_cuda("*ExternalMemoryGetMappedMipmappedArray", "&h", "cudaFreeMipmappedArray"),
    *_cuda("cuMemMap", "h, SIZE", "cuMemUnmap", "h, SIZE", "given"),
    *_cuda("cuMemCreate cuMemImportFromShareableHandle", "&h", "cuMemRelease"),
    *_cuda("cuMemRetainAllocationHandle cuMulticastCreate", "&h", "cuMemRelease"),
    *_cuda("cuMemAddressReserve", "&h, SIZE", "cuMemAddressFree", "h, SIZE"),
    *_cuda("*StreamCreate *StreamCreateWithPriority", "&h", "*StreamDestroy"),
    *_cuda("cudaStreamCreateWithFlags cudaExecutionCtxStreamCreate", "&h", "cudaStreamDestroy"),
    *_cuda("cuGreenCtxStreamCreate", "&h", "cuStreamDestroy_v2"),
    *_cuda("*EventCreate *EventCreateFromEGLSync *IpcOpenEventHandle", "&h", "*EventDestroy"),
    *_cuda("cudaEventCreateWithFlags", "&h", "cuEventDestroy_v2"),
    *_cuda("*GraphCreate *GraphClone", "&h", "*GraphDestroy"),
    *_cuda("*StreamEndCapture *StreamEndCapture_ptsz", "0, &h", "*GraphDestroy"),
    *_cuda("*GraphInstantiate *GraphInstantiateWithFlags", "&h", "*GraphExecDestroy"),
    *_cuda("*GraphInstantiateWithParams *GraphInstantiateWithParams_ptsz", "&h", "*GraphExecDestroy"),
    *_cuda("cuGraphInstantiate_v2", "&h", "cuGraphExecDestroy"),
    *_cuda("cudaCreateTextureObject cudaCreateTextureObject_v2", "&h", "cudaDestroyTextureObject"),
    *_cuda("cuTexObjectCreate", "&h", "cuTexObjectDestroy"),
    *_cuda("cudaCreateSurfaceObject", "&h", "cudaDestroySurfaceObject"),
    *_cuda("cuSurfObjectCreate", "&h", "cuSurfObjectDestroy"),
    *_cuda("cuTexRefCreate", "&h", "cuTexRefDestroy"),
    *_cuda("*ImportExternalMemory", "&h", "*DestroyExternalMemory"),
    *_cuda("*ImportExternalSemaphore", "&h", "*DestroyExternalSemaphore"),
    *_cuda(" ".join(f"*Graphics{x}" for x in _GRAPHICS.split()), "&h", "*GraphicsUnregisterResource"),
    *_cuda("*EGLStreamConsumerConnect", "&h", "*EGLStreamConsumerDisconnect", "&h"),
    *_cuda("*EGLStreamConsumerConnectWithFlags", "&h", "*EGLStreamConsumerDisconnect", "&h"),
    *_cuda("*EGLStreamProducerConnect", "&h", "*EGLStreamProducerDisconnect", "&h"),
    *_cuda("*LibraryLoadData *LibraryLoadFromFile", "&h, 1, 2, 3, 4, 5, 6, 7", "*LibraryUnload"),
    *_cuda("cuModuleLoad cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary", "&h", "cuModuleUnload"),
    *_cuda("cuLinkCreate cuLinkCreate_v2", "0, 0, 0, &h", "cuLinkDestroy"),
    *_cuda("cuDevicePrimaryCtxRetain", "&h, 0", "cuDevicePrimaryCtxRelease_v2", "0", "counted"),
    *_cuda("cuCtxCreate_v2 cuCtxCreate_v3 cuCtxCreate_v4", "&h", "cuCtxDestroy_v2"),
    *_cuda("cuCtxCreate cuGLCtxCreate cuVDPAUCtxCreate", "&h", "cuCtxDestroy"),
    *_cuda("cuGLCtxCreate_v2 cuVDPAUCtxCreate_v2", "&h", "cuCtxDetach"),
    *_cuda("cuGreenCtxCreate", "&h", "cuGreenCtxDestroy"),
    *_cuda("cudaGreenCtxCreate", "&h", "cudaExecutionCtxDestroy"),
    *_cuda("cuLogicalEndpointIdReserve", "&h, 1", "cuLogicalEndpointIdRelease", "h, 1", "small"),
    *_cuda("cuLogicalEndpointCreate cuLogicalEndpointImport", "h", "cuLogicalEndpointDestroy", style="given"),
    *_cuda("*DeviceRegisterAsyncNotification", "0, 0, 0, &h", "*DeviceUnregisterAsyncNotification", "0, h"),
    *_cuda("*LogsRegisterCallback", "0, 0, &h", "*LogsUnregisterCallback"),
    *_cuda("cuCoredumpRegisterStartCallback", "0, 0, &h", "cuCoredumpDeregisterStartCallback"),
    *_cuda("cuCoredumpRegisterCompleteCallback", "0, 0, &h", "cuCoredumpDeregisterCompleteCallback"),
    *_hip("Malloc ExtMallocWithFlags MallocManaged", "&h, SIZE", "Free"),
    *_hip("MallocPitch MemAllocPitch", "&h, ZEROS, 8, 8", "Free"),
    *_hip("Malloc3D MemPoolImportPointer ExternalMemoryGetMappedBuffer", "&h", "Free"),
    *_hip("MallocAsync MallocFromPoolAsync", "&h, SIZE", "FreeAsync"),
    *_hip("HostMalloc HostAlloc", "&h, SIZE", "HostFree"),
    *_hip("MallocHost", "&h, SIZE", "FreeHost"),
    *_hip("MemAllocHost", "&h, SIZE", "Free"),
    *_hip("HostRegister", "h, SIZE", "HostUnregister", style="given"),
    *_hip("IpcOpenMemHandle", "&h", "IpcCloseMemHandle"),
    *_hip("MemPoolCreate MemPoolImportFromShareableHandle", "&h", "MemPoolDestroy"),
    *_hip("MallocArray Malloc3DArray", "&h, ZEROS", "FreeArray"),
    *_hip("ArrayCreate Array3DCreate", "&h, ZEROS", "ArrayDestroy"),
    *_hip("MallocMipmappedArray ExternalMemoryGetMappedMipmappedArray", "&h, ZEROS", "FreeMipmappedArray"),
    *_hip("MipmappedArrayCreate", "&h, ZEROS", "MipmappedArrayDestroy"),
    *_hip("MemMap", "h, SIZE", "MemUnmap", "h, SIZE", "given"),
    *_hip("MemCreate MemImportFromShareableHandle MemRetainAllocationHandle", "&h", "MemRelease"),
    *_hip("MemAddressReserve", "&h, SIZE", "MemAddressFree", "h, SIZE"),
    *_hip("StreamCreate StreamCreateWithFlags StreamCreateWithPriority", "&h", "StreamDestroy"),
    *_hip("ExtStreamCreateWithCUMask", "&h", "StreamDestroy"),
    *_hip("EventCreate EventCreateWithFlags IpcOpenEventHandle", "&h", "EventDestroy"),
    *_hip("GraphCreate GraphClone", "&h", "GraphDestroy"),
    *_hip("StreamEndCapture StreamEndCapture_spt", "0, &h", "GraphDestroy"),
    *_hip("GraphInstantiate GraphInstantiateWithFlags GraphInstantiateWithParams", "&h", "GraphExecDestroy"),
    *_hip("CreateTextureObject", "&h", "DestroyTextureObject"),
    *_hip("TexObjectCreate", "&h", "TexObjectDestroy"),
    *_hip("CreateSurfaceObject", "&h", "DestroySurfaceObject"),
    *_hip("ImportExternalMemory", "&h", "DestroyExternalMemory"),
    *_hip("ImportExternalSemaphore", "&h", "DestroyExternalSemaphore"),
    *_hip("GraphicsGLRegisterBuffer GraphicsGLRegisterImage", "&h", "GraphicsUnregisterResource"),
    *_hip("LibraryLoadData LibraryLoadFromFile", "&h, 1, 2, 3, 4, 5, 6, 7", "LibraryUnload"),
    *_hip("ModuleLoad ModuleLoadData ModuleLoadDataEx ModuleLoadFatBinary", "&h", "ModuleUnload"),
    *_hip("LinkCreate", "0, 0, 0, &h", "LinkDestroy"),
    Call("rocblas", "rocblas_create_handle", "&h", "rocblas_destroy_handle"),
    Call("hipblas", "hipblasCreate", "&h", "hipblasDestroy"),
    Call("hipblaslt", "hipblasLtCreate", "&h", "hipblasLtDestroy"),
    *(Call("MIOpen", create, "&h", "miopenDestroy") for create in ("miopenCreate", "miopenCreateWithStream")),
    Call("cublas", "cublasCreate_v2", "&h", "cublasDestroy_v2"),
    Call("cublas", "cublasAlloc", "1, 1, &h", "cublasFree"),
    Call("cublas", "cublasXtCreate", "&h", "cublasXtDestroy"),
    Call("cublasLt", "cublasLtCreate", "&h", "cublasLtDestroy"),
    *(Call("cublasLt", f"cublasLt{x}Create", args, f"cublasLt{x}Destroy") for x, args in _LT.items()),
    Call("cublasLt", "cublasLtGroupedMatrixLayoutCreate", "&h", "cublasLtMatrixLayoutDestroy"),
    Call("cudnn", "cudnnCreate", "&h", "cudnnDestroy"),
    *(Call("cudnn", f"cudnnCreate{x}Descriptor", "&h", f"cudnnDestroy{x}Descriptor") for x in _CUDNN.split()),
    *(Call("cudnn", f"cudnnCreate{x}", "&h, 0", f"cudnnDestroy{x}") for x in _FUSED),
    Call("cudnn", "cudnnBackendCreateDescriptor", "0, &h", "cudnnBackendDestroyDescriptor"),
    Call("cufft", "cufftCreate", "&h", "cufftDestroy", style="small"),
    *(
        Call("cufft", f"cufftPlan{x}", "&h", "cufftDestroy", style="small")
        for x in ("1d", "2d", "3d", "Many")
    ),
    Call("curand", "curandCreateGenerator", "&h, 100", "curandDestroyGenerator"),
    Call("curand", "curandCreatePoissonDistribution", "&h", "curandDestroyDistribution"),
    Call("nvrtc", "nvrtcCreateProgram", "&h, 0, 0, 0, 0, 0", "nvrtcDestroyProgram", "&h"),
    Call("curand", "curandCreateGeneratorHost", "&h, 100", "curandDestroyGenerator"),
    Call("nvfatbin", "nvFatbinCreate", "&h, 0, 0", "nvFatbinDestroy", "&h"),
    Call("nvinfer", "createInferRuntime_INTERNAL", "0, 1", None, style="object"),
    Call("nvinfer", "createInferBuilder_INTERNAL", "0, 1", None, style="object"),
    Call("nvinfer", "createInferRefitter_INTERNAL", "0, 0, 1", None, style="object"),
    Call("nvonnxparser", "createNvOnnxParser_INTERNAL", "0, 0, 1", None, style="object"),
    Call("nvonnxparser", "createNvOnnxParserRefitter_INTERNAL", "0, 0, 1", None, style="object"),
    Call("nvonnxparser", "_ZN12nvonnxparser16createONNXConfigEv", "0", None, style="object"),
)

_PRELUDE = f"""
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#define SIZE {SIZE}
#define OFFSET {OBJECT_OFFSET}
#define FAILING (getenv("STANDIN_FAIL") != NULL)
typedef intptr_t word;
static __attribute__((unused)) int next_number;
static inline void delete_object(word self) {{ free((char*)self - OFFSET); }}
"""

# The system calls are direct, so that no hook takes device memory for a mapping.
_DEVICE = """
typedef struct note { struct note* next; word start, size; } note;
static note* notes;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static inline word device_allocate(word size) {
    note* new = malloc(sizeof *new);
    word start = syscall(SYS_mmap, 0, size + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_mutex_lock(&mutex);
    *new = (note){notes, start, size + 1}, notes = new;
    pthread_mutex_unlock(&mutex);
    return start;
}
static inline int on_device(word address, int release) {
    pthread_mutex_lock(&mutex);
    note** at = &notes;
    while (*at && (size_t)(address - (*at)->start) >= (size_t)(*at)->size) at = &(*at)->next;
    note* found = *at;
    if (found && release) syscall(SYS_munmap, found->start, found->size), *at = found->next, free(found);
    pthread_mutex_unlock(&mutex);
    return found != NULL;
}
static inline void fill(word to, int byte, word size) {
    if (size && !on_device(to, 0)) memset((void*)to, byte, size);
}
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
_COPY = """
    if (on_device(a0, 0) || on_device(a1, 0)) fill(a0, 0, a2);
    else if (a2) memmove((void*)a0, (void*)a1, a2);
"""
_FILL = "fill(a0, (int)a1, a2);"
_BODIES = {
    "hipDeviceReset": "while (notes) on_device(notes->start, 1);",
    "cudaGetDeviceCount": "*(int*)a0 = 1;",
    "cudaRuntimeGetVersion": "*(int*)a0 = 13000;",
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
        "small": f"*(int*){out} = next_number++;",
        "counted": f"static char context; *(void**){out} = &context;",
        "given": "",
        "device": f"*(word*){out} = device_allocate({size});",
    }["device" if call.is_on_device else call.style]
    # A failed call may leave anything in its out-parameter.
    garbage = "" if call.style == "given" else f"*(int*){out} = 0x7ead00;"
    return f"{intact} if (FAILING) {{ {garbage} return 35; }} {success}"


def _destroy_body(call):
    if call.style != "block":
        return ""
    if call.is_on_device:
        return "on_device(a0, 1);"
    if call.undo == "&h":
        return "free(*(void**)a0); *(void**)a0 = NULL;"
    return f"free((void*)a{_position(call.undo, 'h')});"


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
    text = (
        _PRELUDE
        + _DEVICE
        + "".join(
            f"word {name}({parameters}) {{ {bodies.get(name, '')} return 0; }}\n"
            for name in sorted(functions)
        )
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


@functools.cache
def _imports_and_strings(provider):
    """The provider's imports from NVIDIA's libraries that have symbol versions, as (soname, function)."""
    with open(provider, "rb") as file:
        elf = ELFFile(file)
        files = {
            version["vna_other"]: needed.name
            for needed, versions in elf.get_section_by_name(".gnu.version_r").iter_versions()
            for version in versions
        }
        versions = elf.get_section_by_name(".gnu.version")
        imports = [
            (files.get(versions.get_symbol(index)["ndx"], ""), symbol.name)
            for index, symbol in enumerate(elf.get_section_by_name(".dynsym").iter_symbols())
        ]
        strings = b"".join(elf.get_section_by_name(name).data() for name in (".dynstr", ".rodata"))
    return [(soname, name) for soname, name in imports if soname.startswith("libcu")], strings


def for_providers(providers, also=None):
    """Stand-ins for all that the real libraries `providers` import from NVIDIA's.

    `also` maps the sonames that they open by themselves, or need without symbol versions, to a pattern for
    their functions. The pattern is looked for among all of the providers' strings.
    """
    functions, strings = defaultdict(set), b""
    for imports, own_strings in map(_imports_and_strings, providers):
        strings += own_strings
        for soname, name in imports:
            functions[soname].add(name)
    versioned = set(functions)
    for soname, pattern in (also or {}).items():
        functions[soname] |= {name.decode() for name in re.findall(f"({pattern})\0".encode(), strings)}
    return [library(soname, names, versioned=soname in versioned) for soname, names in functions.items()]


def linking(*libraries):
    """Compiler flags that link `libraries`, and find them again at run time."""
    return [flag for library in libraries for flag in (library, f"-Wl,-rpath,{library.parent}")]
