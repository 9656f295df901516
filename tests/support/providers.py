"""Real execution providers, set up to run on a machine with no GPU."""

import functools
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from support import build, clients, downloads, standins


@dataclass(frozen=True)
class Provider:
    """What `ortprobe check` needs. `env` must be in a process's environment when it starts."""

    name: str
    runtime: Path
    library: Path | None = None
    options: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)

    @property
    def arguments(self):
        chosen = ["--provider-library", self.library] if self.library else ["--provider", self.name]
        options = [f"--provider-option={key}={value}" for key, value in self.options.items()]
        return ["--lib", self.runtime, *chosen, *options]


_GPU = "onnxruntime-gpu-1.32.0"
_OPENED_BY_CUDA = {
    "libcuda.so.1": "cu[A-Z][A-Za-z0-9_]+",
    "libcudnn.so.9": "cudnn[A-Z][A-Za-z0-9_]+",
    "libcufft.so.12": "cufft[A-Z][A-Za-z0-9_]+",
    "libcurand.so.10": "curand[A-Z][A-Za-z0-9_]+",
}


@functools.cache
def cuda():
    """The CUDA provider of onnxruntime-gpu 1.32.0 over stand-ins."""
    env = _search_path(_standins(_GPU, ["cuda"], _OPENED_BY_CUDA))
    return Provider("cuda", downloads.find(_GPU, "libonnxruntime.so*"), env=env)


@functools.cache
def tensorrt():
    """The TensorRT provider of the same wheel over stand-ins. It can run `models.relu()` alone."""
    flags = ["-Wl,-z,nodelete,-soname,libnvinfer.so.10"]
    libraries = [
        build.compile_library("providers/nvinfer10.c", flags=flags, name="libnvinfer.so.10"),
        standins.library("libnvonnxparser.so.10", ()),
        standins.library("libnvinfer_plugin.so.10", {"initLibNvInferPlugins"}),
        # It gets its allocators from the CUDA provider.
        *_standins(_GPU, ["cuda", "tensorrt"], _OPENED_BY_CUDA),
    ]
    return Provider("tensorrt", downloads.find(_GPU, "libonnxruntime.so*"), env=_search_path(libraries))


@functools.cache
def cuda_package(version):
    """The interpreter and environment in which `import onnxruntime` is this old onnxruntime-gpu."""
    pin = f"onnxruntime-gpu-{version}"
    standing_in = _search_path(_standins(pin, ["cuda"], {"libcurand.so.10": "curand[A-Z][A-Za-z0-9_]+"}))
    return clients.python("3.10"), clients.packages("3.10", pin) | standing_in


def openvino():
    """The OpenVINO provider on the CPU. The wheel holds none of OpenVINO's Python tools or telemetry."""
    runtime = downloads.find("onnxruntime-openvino-1.24.1", "libonnxruntime.so*")
    return Provider("openvino", runtime, options={"device_type": "CPU"})


@functools.cache
def webgpu():
    """The WebGPU plug-in on ORT 1.32.0 over lavapipe, Mesa's software Vulkan driver."""
    folder = clients.merged([name for name in downloads.pins() if name.startswith("lavapipe-")]) / "lib"
    driver = {"api_version": "1.4.354", "library_path": str(folder / "libvulkan_lvp.so")}
    manifest = standins.source_file("lvp.json", json.dumps({"file_format_version": "1.0.1", "ICD": driver}))
    env = {
        "LD_LIBRARY_PATH": str(folder),
        "VK_ICD_FILENAMES": str(manifest),
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
    plugin = downloads.find("onnxruntime-ep-webgpu-0.4.0", "*.so")
    return Provider("webgpu", downloads.runtime("1.32.0"), plugin, env=env)


def _standins(pin, names, also):
    return standins.for_providers(
        [downloads.find(pin, f"libonnxruntime_providers_{n}.so") for n in names], also
    )


def _search_path(libraries):
    return {"LD_LIBRARY_PATH": os.pathsep.join(str(library.parent) for library in libraries)}
