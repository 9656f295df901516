"""The copy that a scan reads while the process goes on."""

import subprocess
import sys
from contextlib import closing

import pytest

from ortprobe.ledger import memory_copy
from ortprobe.system.process import PAGE

# Writes to the first and the third page, then protects the third, then changes the first when told to.
PROGRAM = """
import ctypes, mmap
pages = mmap.mmap(-1, 3 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
pages[0], pages[2 * mmap.PAGESIZE] = 1, 3
address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
ctypes.CDLL(None).mprotect(ctypes.c_void_p(address + 2 * mmap.PAGESIZE), mmap.PAGESIZE, 0)
print(address, flush=True)
input()
pages[0] = 9
print(flush=True)
input()
"""


@pytest.mark.parametrize(
    ("free", "copied", "seen"), [(1 << 40, True, [1, 0, 3]), (1 << 20, False, [9, 0, 3])]
)
def test_it_keeps_the_moment_unless_memory_is_short(monkeypatch, free, copied, seen):
    monkeypatch.setattr(memory_copy, "available_memory", lambda: free)
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdin=-1, stdout=-1, text=True) as program:
        address = int(program.stdout.readline())
        with closing(memory_copy.MemoryCopy(program.pid)) as memory:
            memory.make_room()
            assert memory.take() == copied
            print(file=program.stdin, flush=True)
            program.stdout.readline()
            assert list(memory.read(address, 3 * PAGE)[::PAGE]) == seen
        program.kill()
