"""What counts as resident in a range of addresses."""

import mmap
import os
from contextlib import closing

import numpy as np
import pytest

from ortprobe.system.process import PAGE, ProcessMemory


def test_pages_that_were_only_read_are_not_resident():
    pages = mmap.mmap(-1, 4000 * PAGE, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    data = np.frombuffer(pages, np.uint8)
    data[:: 2 * PAGE] = 1
    assert data.sum() == 2000
    start, end = data.ctypes.data, data.ctypes.data + len(data)
    with closing(ProcessMemory(os.getpid())) as memory:
        if not memory._skips_holes:
            pytest.skip("only Linux 6.7 and later tell the page of zeros from a shared page")
        assert memory.resident_bytes(start, end) == 2000 * PAGE
        assert memory.resident_bytes(start + 100, end - 100) == 2000 * PAGE - 100
