"""Checks ortprobe's CUDA hooks against a real driver: python scripts/check_gpu.py [LIBONNXRUNTIME]

Needs an NVIDIA GPU, nvcc, ortprobe, and any build of ONNX Runtime, by default the installed package's. It
builds one program, with cudart linked statically and as a library, and watches each planted fault and its
fixed twin. The driver's own count of the memory that was taken is printed beside ortprobe's.

Exits with 0 if all is as expected, 1 if not, and 2 if it cannot run here.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

TIMES, BLOCK = 50, 2 << 20
MEMORY = "cuda-device-memory"

SOURCE = r"""
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void require(int error, const char *call) {
    if (error) printf("%s: error %d\n", call, error), exit(70);
}
#define OK(call) require((int)(call), #call)
#define CASE(name) extern "C" __attribute__((noinline)) void name(bool faulty, int turn)

__global__ void touch(char *block) { block[0] = 1; }

CASE(plain) {
    char *block;
    OK(cudaMalloc(&block, BLOCK));
    if (!faulty) OK(cudaFree(block));
}
CASE(used_by_kernel) {
    char *block;
    OK(cudaMalloc(&block, BLOCK));
    touch<<<1, 1>>>(block);
    OK(cudaDeviceSynchronize());
    if (!faulty) OK(cudaFree(block));
}
CASE(pitched) {
    void *block;
    size_t pitch;
    OK(cudaMallocPitch(&block, &pitch, 1000, BLOCK / 1024));
    if (!faulty) OK(cudaFree(block));
}
CASE(from_pool) {
    void *block;
    OK(cudaMallocAsync(&block, BLOCK, cudaStreamPerThread));
    if (!faulty) OK(cudaFreeAsync(block, cudaStreamPerThread));
}
CASE(by_driver) {
    CUdeviceptr block;
    OK(cuMemAlloc(&block, BLOCK));
    if (!faulty) OK(cudaFree((void *)block));
}
CASE(pinned) {
    void *block;
    OK(cudaMallocHost(&block, BLOCK));
    if (!faulty) OK(cudaFreeHost(block));
}
CASE(array) {
    cudaArray_t made;
    cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    OK(cudaMallocArray(&made, &format, 1024, BLOCK / 4096));
    if (!faulty) OK(cudaFreeArray(made));
}
CASE(mapped) {
    static CUdeviceptr range;
    if (!range) OK(cuMemAddressReserve(&range, TIMES * BLOCK, 0, 0, 0));
    CUmemAllocationProp where = {};
    where.type = CU_MEM_ALLOCATION_TYPE_PINNED, where.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CUmemGenericAllocationHandle memory;
    OK(cuMemCreate(&memory, BLOCK, &where, 0));
    OK(cuMemMap(range + turn * BLOCK, BLOCK, 0, memory, 0));
    OK(cuMemRelease(memory));
    if (!faulty) OK(cuMemUnmap(range + turn * BLOCK, BLOCK));
    if (!faulty && turn == TIMES - 1) OK(cuMemAddressFree(range, TIMES * BLOCK));
}
CASE(stream) {
    cudaStream_t made;
    OK(cudaStreamCreate(&made));
    if (!faulty) OK(cudaStreamDestroy(made));
}
CASE(event) {
    cudaEvent_t made;
    OK(cudaEventCreate(&made));
    if (!faulty) OK(cudaEventDestroy(made));
}
CASE(graph) {
    cudaGraph_t captured;
    cudaGraphExec_t made;
    OK(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeThreadLocal));
    touch<<<1, 1, 0, cudaStreamPerThread>>>(NULL);
    OK(cudaStreamEndCapture(cudaStreamPerThread, &captured));
    OK(cudaGraphInstantiateWithFlags(&made, captured, 0));
    OK(cudaGraphDestroy(captured));
    if (!faulty) OK(cudaGraphExecDestroy(made));
}
CASE(kept) {
    static void *volatile blocks[TIMES];
    OK(cudaMalloc((void **)&blocks[turn], BLOCK));
    if (!faulty) OK(cudaFree(blocks[turn]));
}
/* Only managed memory points to these blocks. */
CASE(managed) {
    static void **table;
    if (!table) OK(cudaMallocManaged(&table, TIMES * sizeof *table));
    OK(cudaMallocManaged(&table[turn], BLOCK));
    if (!faulty) OK(cudaFree(table[turn]));
    if (!faulty && turn == TIMES - 1) OK(cudaFree(table));
}
CASE(reset) {
    void *block;
    OK(cudaMalloc(&block, BLOCK));
    if (!faulty && turn == TIMES - 1) OK(cudaDeviceReset());
}
/* The fixed twin's free succeeds only if the reset has spared the blocks. */
CASE(reset_spares_pools) {
    static void *volatile blocks[TIMES];
    OK(cudaMallocAsync((void **)&blocks[turn], BLOCK, 0));
    if (turn < TIMES - 1) return;
    OK(cudaDeviceSynchronize());
    OK(cudaDeviceReset());
    for (int i = 0; i < TIMES && !faulty; i++) OK(cudaFree(blocks[i]));
}

static long taken(void) {
    size_t free, total;
    OK(cudaDeviceSynchronize());
    OK(cudaMemGetInfo(&free, &total));
    return (long)(total - free);
}

/* LIBONNXRUNTIME CASE faulty|fixed exit|signal */
int main(int, char **argv) {
    typedef void *(*function)(...);
    /* The first members of OrtApiBase and of OrtApi, and ReleaseStatus. */
    enum { GET_API = 0, CREATE_STATUS = 0, RELEASE_STATUS = 93 };
    function *base = (function *)((function)dlsym(dlopen(argv[1], RTLD_NOW), "OrtGetApiBase"))();
    function *api = (function *)base[GET_API](1);
    void (*run)(bool, int) = (void (*)(bool, int))dlsym(RTLD_DEFAULT, argv[2]);
    long before = taken();
    for (int turn = 0; turn < TIMES; turn++) {
        api[RELEASE_STATUS](api[CREATE_STATUS](1, "a request"));
        run(!strcmp(argv[3], "faulty"), turn);
    }
    printf("%ld\n", taken() - before);
    fflush(stdout);
    if (!strcmp(argv[4], "signal")) raise(SIGTERM);
}
"""


class Case(NamedTuple):
    """A function of the program, and the finding that its fault must give.

    One with `evidence` is ended by a signal, so that pairing at exit cannot stand in for that.
    """

    name: str
    resource: str
    bytes: int = TIMES * BLOCK
    evidence: str | None = None


CASES = (
    Case("plain", MEMORY, evidence="lost"),
    Case("used_by_kernel", MEMORY, evidence="lost"),
    Case("pitched", MEMORY, evidence="lost"),
    Case("from_pool", MEMORY, evidence="lost"),
    Case("by_driver", MEMORY, evidence="lost"),
    Case("pinned", "cuda-pinned-memory", evidence="lost"),
    Case("kept", MEMORY, evidence="rising"),
    Case("managed", MEMORY, evidence="rising"),
    Case("array", "cudaArray_t"),
    Case("mapped", "cuda-mapped-memory"),
    Case("stream", "cudaStream_t", 0),
    Case("event", "cudaEvent_t", 0),
    Case("graph", "cudaGraphExec_t", 0),
    Case("reset", MEMORY),
    Case("reset_spares_pools", MEMORY),
)


def refuse(problem: str, remedy: str) -> NoReturn:
    print(f"error: {problem}\n  {remedy}", file=sys.stderr)
    sys.exit(2)


def installed_runtime() -> Path | None:
    package = importlib.util.find_spec("onnxruntime")
    if not (package and package.origin):
        return None
    return next(Path(package.origin).parent.glob("capi/libonnxruntime.so*"), None)


def build(nvcc: str, folder: Path, cudart: str) -> Path:
    source, program = folder / "program.cu", folder / cudart
    source.write_text(SOURCE)
    libraries = Path(nvcc).resolve().parents[1] / "lib64"
    flags = ["-g", "-arch=native", f"-cudart={cudart}", f"-DTIMES={TIMES}", f"-DBLOCK={BLOCK}ul"]
    linking = [f"-L{libraries}/stubs", "-lcuda", "-ldl", f"-Xlinker=--export-dynamic,-rpath={libraries}"]
    done = subprocess.run([nvcc, *flags, source, "-o", program, *linking], capture_output=True, text=True)
    if done.returncode:
        refuse(f"nvcc failed:\n{done.stderr}", "use the nvcc of CUDA 11.6 or later, on a machine with a GPU")
    return program


def watch(program: Path, runtime: Path, case: Case, twin: str) -> tuple[list[dict[str, Any]], str, int]:
    """The findings other than retained ones, the verdict, and the bytes that the driver says were taken."""
    report = program.with_suffix(".json")
    arguments = [str(program), str(runtime), case.name, twin, "signal" if case.evidence else "exit"]
    command = [sys.executable, "-m", "ortprobe", "watch", "--json", str(report), "--", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout.strip().lstrip("-").isdigit():
        refuse(f"{case.name} did not run:\n{done.stdout}{done.stderr}", "check the driver with nvidia-smi")
    document = json.loads(report.read_text())
    findings = [finding for result in document["results"] for finding in result["findings"]]
    return [each for each in findings if each["kind"] != "retained"], document["verdict"], int(done.stdout)


def mistakes(case: Case, findings: list[dict[str, Any]]) -> Iterator[str]:
    """Where the findings on a planted fault are not the expected ones."""
    found = [finding for finding in findings if finding["resource"] == case.resource and finding["count"] > 1]
    # The cases leave some things that they make once, which is a fault too.
    yield from (
        f"also {each['count']} {each['resource']}"
        for each in findings
        if each["count"] > 1 and each not in found
    )
    if len(found) != 1:
        yield f"{len(found)} findings of {case.resource}"
        return
    (finding,) = found
    if finding["count"] != TIMES or (case.bytes and finding["bytes"] != case.bytes):
        yield f"{finding['count']} with {finding['bytes']} bytes"
    if case.evidence and finding["evidence"] != case.evidence:
        yield f"{finding['evidence']}, not {case.evidence}"
    if case.name not in (frame["function"] for frame in finding["stack"]):
        yield "its function is not in the stack"


def check(program: Path, runtime: Path, case: Case) -> bool:
    findings, _, taken = watch(program, runtime, case, "faulty")
    wrong = list(mistakes(case, findings))
    if (verdict := watch(program, runtime, case, "fixed")[1]) != "clean":
        wrong.append(f"its fixed twin is {verdict}")
    reported = sum(finding["bytes"] or 0 for finding in findings)
    figures = f"ortprobe {reported / 1e6:6.1f} MB, driver {taken / 1e6:6.1f} MB"
    print(f"{program.name:7}{case.name:20}{figures}  {'; '.join(wrong) or 'ok'}", flush=True)
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runtime", nargs="?", type=Path, help="a libonnxruntime.so")
    runtime, nvcc = parser.parse_args().runtime or installed_runtime(), shutil.which("nvcc")
    if not nvcc:
        refuse("nvcc is not on PATH", "install the CUDA toolkit, on a machine with an NVIDIA GPU")
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        refuse("no NVIDIA driver (libcuda.so.1 was not found)", "run this on a machine with an NVIDIA GPU")
    if not (runtime and runtime.is_file()):
        refuse("no ONNX Runtime library", "pass its path, or install one: pip install onnxruntime")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        programs = [build(nvcc, Path(folder), cudart) for cudart in ("shared", "static")]
        passed = [check(program, runtime.resolve(), case) for program in programs for case in CASES]
    print(f"{sum(passed)} of {len(passed)} as expected")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
