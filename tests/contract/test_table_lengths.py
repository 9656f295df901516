"""The length of each table of functions in real builds, which store it nowhere."""

import itertools
import json

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from support import cli, downloads

from ortprobe import contract

AROUND_CHANGES = ("1.28.0", "1.29.0", "1.30.0", "1.31.0")

# In a process of its own, where no tracer has patched the tables. Prints where each is in the library,
# and how many pointers to code follow one another from there.
FIND_TABLES = """
import itertools, json, sys
from ortprobe import contract
from ortprobe.api.search import find_library
from ortprobe.api.library import open_library
library = open_library(sys.argv[1] if sys.argv[1:] else find_library())
maps = [line.split() for line in open("/proc/self/maps") if "libonnxruntime.so" in line]
spans = [(*(int(end, 16) for end in fields[0].split("-")), "x" in fields[1]) for fields in maps]
found = {}
for table in contract.tables():
    if library.api_version in table.slots:
        pointer = library.raw if table.name == "OrtApi" else getattr(library.raw, f"Get{table.name[3:]}")()
        slots = library.ffi.cast("uintptr_t*", pointer)
        run = next(i for i in itertools.count() if not any(a <= slots[i] < b and x for a, b, x in spans))
        found[table.name] = int(library.ffi.cast("uintptr_t", pointer)) - spans[0][0], run
print(json.dumps([library.api_version, found]))
"""


def addresses_used(path):
    """Where x86-64 code refers to an object: by `lea`, or for a pointer that is a constant, by `movq`."""
    with open(path, "rb") as file:
        text = ELFFile(file).get_section_by_name(".text")
        code, start = np.frombuffer(text.data(), np.uint8), text["sh_addr"]
    # Each of these bytes could say "at the following distance from the next instruction".
    at = np.flatnonzero(code[:-4] & 0xC7 == 0x05)
    lea = (code[at - 2] & 0xFB == 0x48) & (code[at - 1] == 0x8D)
    movq = (code[at - 2] == 0x0F) & (code[at - 1] == 0x7E)
    at = at[lea | movq]
    distances = code[at[:, None] + np.arange(1, 5)].view("<i4").ravel()
    return set((start + at + 5 + distances).tolist())


def real_lengths(path):
    """A table ends where the pointers to code do, or where code refers to the start of the next object."""
    version, tables = json.loads(cli.run_python(FIND_TABLES, path))
    used = addresses_used(path)
    return version, {
        name: next(slot for slot in itertools.count(1) if slot == run or start + 8 * slot in used)
        for name, (start, run) in tables.items()
    }


def our_lengths(version):
    return {table.name: table.slots[version] for table in contract.tables() if version in table.slots}


def test_no_length_overshoots_in_the_installed_build():
    version, tables = json.loads(cli.run_python(FIND_TABLES))
    assert {name: length for name, length in our_lengths(version).items() if length > tables[name][1]} == {}


def test_every_slot_has_a_function():
    for table in contract.tables():
        assert [function.slot for function in table.functions] == list(range(max(table.slots.values())))


@pytest.mark.downloads
@pytest.mark.parametrize("release", [*downloads.RUNTIMES, *AROUND_CHANGES])
def test_each_table_is_as_long_as_ours(release):
    pin = f"tables-{release}" if release in AROUND_CHANGES else f"onnxruntime-{release}"
    version, lengths = real_lengths(downloads.find(pin, "libonnxruntime.so*"))
    assert version == int(release.split(".")[1])
    assert lengths == our_lengths(version)
