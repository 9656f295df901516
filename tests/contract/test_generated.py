"""The generated files agree with each other and with ONNX Runtime's headers."""

import re
import subprocess
import sys

import cffi
import pytest
from support import build, downloads

from ortprobe import contract
from ortprobe.api.ffi import compiled_ffi

GENERATOR = build.ROOT / "scripts" / "generate_cdefs.py"
HEADER_VERSION = int(re.search(r"ORT_API_VERSION (\d+)", (build.CDEFS / "ort_api.h").read_text())[1])


def layout(ffi):
    """Every named type, with the place and type of each member or the value of each constant."""
    found = {}
    for name in ffi.list_types()[0]:
        ctype = ffi.typeof(name)
        if ctype.kind == "struct":
            found[name] = [(member, each.offset, spelling(each.type)) for member, each in fields(ffi, ctype)]
        else:
            found[name] = ctype.relements if ctype.kind == "enum" else spelling(ctype)
    return found


def fields(ffi, struct):
    try:
        ffi.sizeof(struct)
    except (ValueError, compiled_ffi().error):
        return []  # opaque; CFFI 2.1 aborts if a precompiled FFI is asked for its fields
    return struct.fields


def spelling(ctype):
    return "union" if ctype.kind == "union" else re.sub(r"\b(struct|enum) ", "", ctype.cname)


def test_the_precompiled_ffi_is_the_header():
    parsed = cffi.FFI()
    parsed.cdef(contract.declarations())
    assert len(layout(parsed)["OrtApi"]) == max(contract.tables()[0].slots.values())
    assert layout(compiled_ffi()) == layout(parsed)


def test_the_function_list_is_the_header():
    ffi = compiled_ffi()
    for table in contract.tables():
        members = ffi.typeof(table.name).fields
        assert [name for name, each in members if each.type.kind == "function"] == [
            f.name for f in table.functions
        ]
        for function in table.functions:
            member = members[function.slot][1]
            assert member.offset == function.slot * ffi.sizeof("void*")
            assert member.type.result is ffi.typeof(function.returns)
            assert member.type.args == tuple(ffi.typeof(each.ctype) for each in function.parameters)


def test_the_header_compiles_without_warnings(tmp_path):
    source = tmp_path / "twice.c"
    source.write_text('#include "ort_api.h"\n#include "ort_api.h"\nint main(void) { return ORT_OK; }\n')
    assert subprocess.call([build.compile_program(source, flags=["-std=c11", "-Werror"])]) == 0


def test_the_generator_names_a_missing_header(tmp_path):
    done = subprocess.run([sys.executable, GENERATOR, tmp_path], capture_output=True, text=True)
    assert done.returncode == 2
    assert f"no onnxruntime_c_api.h in {tmp_path}" in done.stderr


@pytest.mark.downloads
def test_the_generated_files_are_fresh(tmp_path):
    subprocess.run([sys.executable, GENERATOR, downloads.headers(), "--output", tmp_path], check=True)
    # The text of ort_ffi.py depends on CFFI's version; its meaning is tested against ort_api.h above.
    for name in ("ort_api.h", "ort_functions.json"):
        assert (tmp_path / name).read_text() == (build.CDEFS / name).read_text(), name


@pytest.mark.downloads
def test_the_c_compiler_finds_the_same_layout_in_the_real_headers(tmp_path):
    ffi, claims = compiled_ffi(), []
    lengths = {table.name: table.slots[HEADER_VERSION] for table in contract.tables()}
    later = re.findall(r"typedef enum (\w+)", (build.CDEFS / "later-slots.h").read_text())
    for name, members in layout(ffi).items():
        kind = ffi.typeof(name).kind
        if kind == "enum" and name not in later:
            claims += [f"(int){constant} == (int){value}LL" for constant, value in members.items()]
        elif kind == "struct" and members:
            size = lengths[name] * ffi.sizeof("void*") if name in lengths else ffi.sizeof(name)
            claims.append(f"sizeof({name}) == {size}")
            claims += [f"offsetof({name}, {member}) == {at}" for member, at, _ in members if at < size]
    assert len(claims) > 900

    def compiles(claims):
        source = tmp_path / "layout.c"
        lines = [f'_Static_assert({claim}, "{claim}");' for claim in claims]
        source.write_text("\n".join(["#include <stddef.h>", "#include <onnxruntime_c_api.h>", *lines]))
        command = ["cc", "-std=c11", "-fsyntax-only", f"-I{downloads.headers()}", source]
        return subprocess.run(command, capture_output=True, text=True)

    done = compiles(claims)
    assert done.returncode == 0, done.stderr
    assert compiles(["offsetof(OrtApi, Run) == 0"]).returncode != 0
