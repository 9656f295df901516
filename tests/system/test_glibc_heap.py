"""The chunks that malloc holds free, read from another process."""

import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from ortprobe.system import glibc_heap
from ortprobe.system.process import ProcessMemory

# Frees every other block of a size for the fastbins, and of one for the ordinary bins.
PROGRAM = """
import ctypes, mmap, os, sys, threading
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
libc.sbrk.restype = ctypes.c_void_p
def work():
    if sys.argv[1] == "scattered":  # a mapping where the heap would grow makes malloc go on elsewhere
        end, fixed = ctypes.c_void_p(libc.sbrk(0) + 4095 & -4096), 16
        libc.mmap(end, 4096, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | fixed, -1, 0)
    blocks = [libc.malloc(size) for size in (100, 700) for _ in range(2000)]
    print(blocks, flush=True)
    freed = blocks[1::2]
    for block in freed:
        libc.free(block)
    if sys.argv[1] == "circle":
        first, later = freed[100], freed[900]
        ctypes.c_size_t.from_address(first).value = (later - 16) ^ first >> 12
    if sys.argv[1] == "torn":
        ctypes.c_size_t.from_address(blocks[2050] - 8).value = 1 << 50
    os.write(1, b"\\n")
    os.read(0, 1)
threading.Thread(target=work).start() if sys.argv[1] == "thread" else work()
"""


# Debian's Python is no PIE, so its heap lies at a low address.
@pytest.mark.parametrize(
    "python",
    [sys.executable, pytest.param("/usr/bin/python3", marks=pytest.mark.downloads)],
    ids=["own", "low"],
)
@pytest.mark.parametrize("heap", ["sound", "thread", "scattered", "torn", "circle"])
def test_freed_blocks_are_free_and_no_others(monkeypatch, heap, python):
    monkeypatch.setattr(glibc_heap, "_BATCH", 4096 if heap == "circle" else 10)
    with subprocess.Popen([python, "-S", "-c", PROGRAM, heap], stdin=-1, stdout=-1, text=True) as program:
        blocks = np.array(json.loads(program.stdout.readline()))
        program.stdout.readline()
        with closing(ProcessMemory(program.pid)) as memory:
            starts, ends = glibc_heap.GlibcHeap(memory).free_ranges().T
        program.kill()
    is_free = ((starts <= blocks[:, None]) & (blocks[:, None] < ends)).any(axis=1)
    assert len(set(starts.tolist())) == len(starts)
    assert not is_free[::2].any()
    # The first few of each size stay in the thread's cache.
    assert is_free[2101::2].all()
    assert not is_free[101:2000:2].any() if heap == "circle" else is_free[101:2000:2].all()
