"""The built-in pairs agree with the vendors' headers, and leave out no create that those declare."""

import dataclasses
import re

import pytest
from elftools.elf.elffile import ELFFile
from providers import vendor_headers
from support import downloads

from ortprobe import contract
from ortprobe.contract.pairs import Location

pytestmark = pytest.mark.downloads

PAIRS = contract.vendor_pairs()
# A function needs a decision if its name has one of these, or if it can write a handle or an address.
VERBS = re.compile(
    "Create|[Aa]lloc(?!ation)|Destroy|Free|Release|Retain|[Rr]egister|Import|Open|Close|Load(?![ie])|Unload"
    "|Instantiate|Clone|Reset|Reserve|(?<!Tensor)Map(?!p)|Unmap|Attach|Detach|[Cc]onnect|Acquire|GenerateDesc|cufftPlan"
)
# By name without `cu`, `cuda` or `hip`, and without `_v2` or `_ptsz`.
NOT_PAIRED = {
    "it ends a context, which vendor_contexts.c follows": "DeviceReset DevicePrimaryCtxReset",
    "it hands out functions, which vendor_lookup.c follows": """
        GetDriverEntryPoint GetDriverEntryPointByVersion GetProcAddress""",
    "what it hands out belongs to another object": """
        ArrayGetPlane CtxFromGreenCtx CtxGetCurrent CtxPopCurrent DeviceGetDefaultMemPool
        DeviceGetExecutionCtx DeviceGetMemPool FuncGetModule GetExportTable GetMipmappedArrayLevel
        GetSymbolAddress GraphChildGraphNodeGetGraph GraphConditionalHandleCreate
        GraphEventRecordNodeGetEvent GraphEventWaitNodeGetEvent GraphMemAllocNodeGetParams
        GraphMemFreeNodeGetParams GraphNodeFindInClone GraphNodeGetContainingGraph
        GraphicsResourceGetMappedMipmappedArray GraphicsResourceGetMappedPointer
        GraphicsSubResourceGetMappedArray HostGetDevicePointer KernelGetLibrary LibraryGetGlobal
        LibraryGetManaged LibraryGetModule LibraryGetUnifiedFunction LinkComplete MemGetAddressRange
        MemGetDefaultMemPool MemGetMemPool MemHostGetDevicePointer MipmappedArrayGetLevel
        ModuleGetGlobal ModuleGetTexRef StreamGetCaptureInfo StreamGetCtx StreamGetGreenCtx
        SurfRefGetArray TexRefGetAddress TexRefGetArray TexRefGetMipmappedArray cublasGetStream
        cudnnGetAttnDescriptor cudnnGetCallback cudnnGetDropoutDescriptor cudnnGetMultiHeadAttnWeights
        cudnnGetRNNDescriptor cudnnGetRNNWeightParams cudnnGetStream TexRefGetMipMappedArray""",
    "a node ends with its graph, and allocates when the graph runs": """
        DrvGraphAddMemFreeNode GraphAddMemAllocNode GraphAddMemFreeNode GraphDestroyNode""",
    "its references move to graphs, which drop them unseen": """
        GraphReleaseUserObject GraphRetainUserObject UserObjectCreate UserObjectRelease UserObjectRetain""",
    "the headers have no function that undoes it": "DevResourceGenerateDesc cublasLtLoggerOpenFile",
    "it changes the state of a resource that is paired": """
        EGLStreamConsumerAcquireFrame EGLStreamConsumerReleaseFrame EGLStreamProducerPresentFrame
        EGLStreamProducerReturnFrame FuncLoad GraphicsMapResources GraphicsResourceSetMapFlags
        GraphicsUnmapResources MemMapArrayAsync StreamAttachMemAsync""",
    "it is deprecated, and the end of the context undoes it": """
        CtxAttach GLMapBufferObject GLMapBufferObjectAsync GLRegisterBufferObject
        GLSetBufferObjectMapFlags GLUnmapBufferObject GLUnmapBufferObjectAsync GLUnregisterBufferObject""",
    "it makes nothing": """
        CreateChannelDesc CtxResetPersistingL2Cache LaunchCooperativeKernel LaunchKernel LaunchKernelEx
        LaunchKernelExC LinkAddData LinkAddFile MemDiscardAndPrefetchBatchAsync MemDiscardBatchAsync
        MemPrefetchBatchAsync MemRangeGetAttributes MemcpyBatchAsync PointerGetAttributes
        SignalExternalSemaphoresAsync WaitExternalSemaphoresAsync cudnnDropoutGetReserveSpaceSize
        cudnnGetBatchNormalizationTrainingExReserveSpaceSize
        cudnnGetNormalizationTrainingReserveSpaceSize cufftResetPlanProperty DrvLaunchKernelEx
        DrvPointerGetAttributes ExtLaunchKernel ModuleLaunchCooperativeKernel ModuleLaunchKernel""",
}
# These exact spellings take 32-bit addresses. No header since CUDA 3.2 lets a program call them.
NARROW = {"cuMemAlloc", "cuMemAllocPitch", "cuMemFree", "cuMemAllocHost", "cuArrayCreate", "cuArray3DCreate"}
# HIP has contexts only for CUDA's sake. They are deprecated, and own nothing.
HIP_CONTEXTS = {"hipCtxCreate", "hipCtxDestroy", "hipDevicePrimaryCtxRetain", "hipDevicePrimaryCtxRelease"}
# The names of one type in the runtime and in the driver differ in more than their prefix.
ALIASES = {"deviceptr": "void*", "pitchedptr": "void*", "memorypool": "mempool", "device": "int"}
ALIASES |= {"texobject": "textureobject", "surfobject": "surfaceobject"}


def short(name):
    return re.sub(r"^(cu|cuda|hip)(?=[A-Z])|(_v\d)?(_ptsz|_ptds|_spt)?$", "", name)


def type_at(function, where):
    """The type of the value at a `Location`, the same for the runtime and the driver."""
    ctype = vendor_headers.functions()[function][where.index][0]
    if where.indirect:
        ctype = ctype.removesuffix("*") if ctype.endswith("*") else "no pointer"
    ctype = re.sub("^(cuda|CU|hip)|_t$", "", ctype).lower()
    return ALIASES.get(ctype, ctype)


def declared(pairs):
    return [pair for pair in pairs if pair.create in vendor_headers.functions()]


def unpaired(pairs):
    """The functions that may create or destroy something, and are in none of `pairs`."""
    functions = vendor_headers.functions()
    handles = {functions[d][p.destroy_handle.index][0] for p in declared(PAIRS) for d in p.destroy}
    outputs = {f"{handle}*" for handle in handles - {"int", "CUdevice"}}
    outputs |= {handle for handle in handles if handle.endswith("Connection*")}
    suspects = {
        name
        for name, parameters in functions.items()
        if VERBS.search(name) or any(ctype in outputs for ctype, _ in parameters)
    }
    return (
        suspects
        - NARROW
        - HIP_CONTEXTS
        - {symbol for pair in pairs for symbol in (pair.create, *pair.destroy)}
    )


def mistakes(pair):
    """Where the pair contradicts the signatures."""
    made = type_at(pair.create, pair.handle)
    found = [destroy for destroy in pair.destroy if type_at(destroy, pair.destroy_handle) != made]
    if (made in ("int", "logicalendpointid", "cuffthandle")) != (pair.handle.bits == 32):
        found.append("bits")
    parameters = vendor_headers.functions()[pair.create]
    if isinstance(pair.size, str) and pair.create.startswith("hip"):
        if len(parameters) < len(vendor_headers.functions()[pair.size]):
            found.append("size")
    elif isinstance(pair.size, str):
        model = vendor_headers.functions().get(f"{pair.size}_v2", vendor_headers.functions()[pair.size])
        if any(ours[0] != theirs[0] for ours, theirs in zip(parameters[1:], model[1:], strict=False)):
            found.append("size")
    elif pair.size is not None and parameters[pair.size][1] not in ("size", "bytesize", "sizeBytes"):
        found.append("size")
    return found


def test_every_create_and_destroy_is_paired_or_has_a_reason():
    assert {short(name) for name in unpaired(PAIRS)} == set(" ".join(NOT_PAIRED.values()).split())


@pytest.mark.parametrize(
    "missing", ["cudaMallocAsync_ptsz", "cuStreamEndCapture", "cudnnCreateAttnDescriptor"]
)
def test_a_missing_pair_is_noticed(missing):
    assert missing in unpaired([pair for pair in PAIRS if pair.create != missing]) - unpaired(PAIRS)


def test_every_pair_of_these_libraries_is_declared():
    ours = {s for pair in PAIRS for s in (pair.create, *pair.destroy) if re.match("cu|hip[A-Z]", s)}
    # CUDA 11.8's headers have it.
    assert ours - vendor_headers.functions().keys() == {"cudaCreateTextureObject_v2"}


def test_handles_and_sizes_are_where_the_pairs_say():
    assert {pair.create: wrong for pair in declared(PAIRS) if (wrong := mistakes(pair))} == {}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"handle": Location(1, indirect=True), "destroy": ("cudaFree",)}, "cudaFree"),
        ({"destroy": ("cudaFreeArray",)}, "cudaFreeArray"),
        ({"size": 2}, "size"),
        ({"size": "cudaMalloc3D"}, "size"),
    ],
)
def test_a_wrong_pair_is_noticed(change, expected):
    (pitched,) = (pair for pair in PAIRS if pair.create == "cudaMallocPitch")
    assert mistakes(dataclasses.replace(pitched, **change)) == [expected]


def test_the_spellings_of_a_driver_function_agree():
    """cuGetProcAddress is asked for a name without its ending, and any spelling's hook is used."""
    meanings = {}
    for pair in PAIRS:
        meaning = dataclasses.replace(pair, create="")
        assert meanings.setdefault(re.sub(r"_v\d$|_ptsz$", "", pair.create), meaning) == meaning, pair.create


def test_the_factories_that_tensorrt_exports_or_its_provider_imports_are_paired():
    """TensorRT's headers are in no package, so its symbols stand in for them."""
    files = [
        downloads.find("nvidia-tensorrt-lean", "libnvinfer_lean.so.11"),
        downloads.find("onnxruntime-gpu-1.32.0", "libonnxruntime_providers_tensorrt.so"),
    ]
    factories = set()
    for path in files:
        with open(path, "rb") as file:
            symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
            factories |= {symbol.name for symbol in symbols if symbol.name.startswith("create")}
    # No public header declares it.
    assert factories - {pair.create for pair in PAIRS} == {"createLeanRuntime"}
