"""Names from vtables, against the symbols that the same library had before it was stripped."""

import subprocess
from collections import defaultdict

import pytest
from support import build, downloads

from ortprobe.system.symbols import method_name
from ortprobe.system.symbols.demangle import readable


def stripped(library, folder):
    subprocess.run(["strip", "-o", folder / library.name, library], check=True)
    return str(folder / library.name)


def functions(library):
    """Each function's first and last address, and all its names."""
    listing = subprocess.run(["nm", "-S", "--defined-only", library], capture_output=True, text=True).stdout
    found = defaultdict(set)
    for start, size, kind, symbol in (row for row in map(str.split, listing.splitlines()) if len(row) == 4):
        if kind in "tTwW":
            found[int(start, 16), int(start, 16) + int(size, 16) - 1].add(symbol)
    return found


def is_right(name, symbol):
    owner, _, method = name.rpartition("::")
    true = readable(symbol)
    return owner == true.rpartition("::")[0] if method.startswith("{virtual#") else name == true


def compare(library, folder):
    """The names that were given, and the readable symbols of the functions that got none."""
    bare, named, unnamed = stripped(library, folder), set(), set()
    for (first, last), symbols in functions(library).items():
        name = method_name(bare, first)
        assert name == method_name(bare, last)
        if name:
            assert all(is_right(name, symbol) for symbol in symbols), (name, symbols)
            named.add(name)
        else:
            unnamed |= set(map(readable, symbols))
    return named, unnamed


@pytest.mark.parametrize("linker", ["bfd", pytest.param("gold", marks=pytest.mark.downloads)])
def test_a_method_is_named_only_where_one_name_is_possible(tmp_path, linker):
    flags = ["-O2", "-fvisibility=hidden", "-w", f"-fuse-ld={linker}"]
    named, unnamed = compare(build.compile_library("tracer/kernels.cc", flags=flags), tmp_path)
    assert {name for name in named if "{" not in name} == {
        "onnxruntime::Plain::Compute",
        "onnxruntime::Parent::Compute",
        "onnxruntime::Typed<float>::Compute",
    }
    assert "onnxruntime::Child::{virtual#3}" in named
    assert {"onnxruntime::Twin::Compute", "onnxruntime::OtherTwin::Compute", "helper"} <= unnamed
    assert "onnxruntime::Hidden::Compute" in unnamed


def test_a_damaged_library_gives_no_name(tmp_path):
    library = build.compile_library("tracer/kernels.cc", flags=["-O2", "-fvisibility=hidden"])
    (first,) = [
        span[0] for span, names in functions(library).items() if any("5Plain7Comp" in n for n in names)
    ]
    data = library.read_bytes()
    assert method_name(str(library), first) == "onnxruntime::Plain::Compute"
    for index, damaged in enumerate([b"", data[: len(data) // 2], data.replace(b".eh_frame", b".xx_frame")]):
        (path := tmp_path / f"{index}.so").write_bytes(damaged)
        assert method_name(str(path), first) is None


@pytest.mark.downloads
def test_no_name_is_wrong_in_a_real_build_and_nearly_every_kernel_has_one(tmp_path):
    named, unnamed = compare(
        downloads.find("onnxruntime-with-symbols-1.24.2", "libonnxruntime.so*"), tmp_path
    )
    assert {"onnxruntime::contrib::QGemm::Compute", "onnxruntime::BFCArena::Alloc"} <= named
    assert sum(name.endswith("::Compute") for name in named) > 500
    # Its base has no vtable in this build, so the method might be the base's.
    assert "onnxruntime::Loop::Compute" in unnamed
