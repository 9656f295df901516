"""The functions that the vendors' pinned headers declare, under every spelling that a program can call."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path

from support import downloads

HEADERS = (
    *("cuda.h", "cudaGL.h", "cudaEGL.h", "cudaVDPAU.h"),
    *("cuda_runtime_api.h", "cuda_gl_interop.h", "cuda_egl_interop.h", "cuda_vdpau_interop.h"),
    *("cublas_v2.h", "cublasLt.h", "cublasXt.h", "cufft.h", "curand.h"),
    *("cudnn.h", "cudnn_gnn_ops.h", "cudnn_subquadratic_ops.h"),
)
_HIP = """#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <hip/amd_detail/amd_hip_gl_interop.h>
"""
# They are included, but nothing of theirs is needed to preprocess.
_EMPTY = ("GL/gl.h", "EGL/egl.h", "EGL/eglext.h", "vdpau/vdpau.h", "nv/target", "cuda_fp16.h", "cuda_bf16.h")
# The last one makes the driver's headers declare the spellings of earlier releases.
_MODES = ([], ["-DCUDA_API_PER_THREAD_DEFAULT_STREAM"], ["-D__CUDA_API_VERSION_INTERNAL"])
# They travel in registers of their own, and a pair does not count them.
_FLOATS = ("float ", "double ")


def folders():
    return [
        downloads.find("nvidia-headers-cuda", "cuda.h").parent,
        downloads.find("nvidia-headers-crt", "host_defines.h").parents[1],
        downloads.find("nvidia-headers-cublas", "cublas_api.h").parent,
        downloads.find("nvidia-headers-cufft", "cufft.h").parent,
        downloads.find("nvidia-headers-curand", "curand.h").parent,
        downloads.find("nvidia-cudnn", "cudnn.h").parent,
        downloads.find("hip-headers", "hip_runtime_api.h").parents[1],
    ]


@functools.cache
def functions():
    """The parameters of each function, as (type, name). Types are without qualifiers and spaces."""
    found = {}
    with tempfile.TemporaryDirectory() as empty:
        for name in _EMPTY:
            Path(empty, name).parent.mkdir(exist_ok=True)
            Path(empty, name).touch()
        current = "".join(f"#include <{header}>\n" for header in HEADERS)
        includes = [f"-I{folder}" for folder in (empty, *folders())]
        # The first cuBLAS interface refuses to be included beside the second.
        apart = [("#include <cublas.h>\n", []), (_HIP, [])]
        for source, mode in [*((current, mode) for mode in _MODES), *apart]:
            command = ["cc", "-E", "-P", "-xc", "-D__attribute__(x)=", *includes, *mode, "-"]
            text = " ".join(subprocess.check_output(command, input=source, text=True).split())
            for name, parameters in re.findall(r"[\w*] ((?:cu|hip)\w+) ?\(([^;{}]*)\) ?;", text):
                whole = [each for each in parameters.split(",") if not each.strip().startswith(_FLOATS)]
                found.setdefault(name, [_parameter(each) for each in whole])
    return found


def _parameter(text):
    text = re.sub(r"\b(const|struct|enum)\b", "", text).strip()
    ctype, name = re.fullmatch(r"(.*?)(\w*)(?:\[\w*\])?", text).groups()
    return ctype.replace(" ", "").replace("GraphicsResource*", "GraphicsResource_t"), name
