import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ortprobe.system.symbols import CodeLocation, symbolize
from ortprobe.system.symbols.demangle import readable

# Prints the ELF address of each call to here().
PRELUDE = """
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <link.h>
#include <stdio.h>
static int first(struct dl_phdr_info *info, size_t size, void *bias) {
    *(size_t *)bias = info->dlpi_addr;
    return 1;
}
__attribute__((noinline)) static void here(void) {
    size_t bias;
    dl_iterate_phdr(first, &bias);
    printf("%zu\\n", (size_t)__builtin_return_address(0) - 1 - bias);
}
"""
HEADER = """
static inline __attribute__((always_inline)) void wrapper(void) {
    here(); /* in wrapper */
    __asm__ volatile("");
}
"""
C_PROGRAM = f"""{PRELUDE}
#include "wrapper.h"
__attribute__((noinline)) void exported(void) {{
    wrapper(); /* in exported */
    __asm__ volatile("");
}}
__attribute__((noinline)) static void hidden(void) {{
    here(); /* in hidden */
    __asm__ volatile("");
}}
int main(void) {{
    exported();
    hidden();
    return 0;
}}
"""
CXX_PROGRAM = f"""{PRELUDE}
#include <string>
namespace Ort {{
struct Session {{
    __attribute__((always_inline)) Session(const std::string &, int) {{
        here(); /* in constructor */
        __asm__ volatile("");
    }}
}};
}}
namespace app {{
template <class T> __attribute__((noinline)) std::string load(T path) {{
    Ort::Session session(path, 1); /* in load */
    return path;
}}
}}
int main(int, char **argv) {{ return app::load(argv[0]).empty(); }}
"""

PROGRAMS = {name: shutil.which(name) for name in ("llvm-symbolizer", "addr2line")}
READERS = [pytest.param("llvm-symbolizer", marks=pytest.mark.downloads), "addr2line", "pyelftools"]


def build(folder, *flags, source=C_PROGRAM, name="program.c"):
    """The program's path, and the addresses that it prints."""
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(source)
    (folder / "wrapper.h").write_text(HEADER)
    compiler = "cc" if name.endswith(".c") else "c++"
    options = ["-O2", "-fno-toplevel-reorder", "-rdynamic", *flags]
    subprocess.run([compiler, *options, name, "-o", "program"], cwd=folder, check=True)
    return folder / "program", [int(word) for word in subprocess.check_output([folder / "program"]).split()]


def line_of(marker, source=C_PROGRAM):
    return source[: source.index(f"/* {marker} */")].count("\n") + 1


def frames(path, address):
    return symbolize([(str(path), address)])[str(path), address]


def inlined_call(folder, address):
    return (
        CodeLocation("program", "wrapper", str(folder / "wrapper.h"), line_of("in wrapper", HEADER), address),
        CodeLocation("program", "exported", str(folder / "program.c"), line_of("in exported"), address),
    )


def split_debug_file(program, debug, *, link=True):
    debug.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["objcopy", "--only-keep-debug", "--compress-debug-sections", program, debug], check=True)
    options = [f"--add-gnu-debuglink={debug}"] if link else []
    subprocess.run(["objcopy", "--strip-all", *options, program], check=True)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves one reader on the search path, and gives the folder. Call it after compiling."""

    def only(reader):
        folder = tmp_path / "bin"
        folder.mkdir()
        if reader != "pyelftools":
            assert PROGRAMS[reader], f"{reader} is not installed"
            (folder / reader).symlink_to(PROGRAMS[reader])
            monkeypatch.setattr("ortprobe.system.symbols.lines._read_dwarf", lambda *_: {})
        monkeypatch.setenv("PATH", str(folder))
        return folder

    return only


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("flags", ["-gdwarf-4", "-gdwarf-5", "-g -no-pie -fno-pie", "-g -gz"])
def test_lines_and_inlined_frames(tmp_path, install, reader, flags):
    program, (inlined, plain) = build(tmp_path, *flags.split())
    install(reader)
    assert symbolize((str(program), address) for address in (inlined, plain, inlined)) == {
        (str(program), inlined): inlined_call(tmp_path, inlined),
        (str(program), plain): (
            CodeLocation("program", "hidden", str(tmp_path / "program.c"), line_of("in hidden"), plain),
        ),
    }


@pytest.mark.parametrize("reader", READERS)
def test_awkward_paths(tmp_path, install, reader):
    folder = tmp_path / '-a "b" $c: é模型\nnext line'
    program, (inlined, _) = build(folder, "-g")
    install(reader)
    assert frames(program, inlined) == inlined_call(folder, inlined)


@pytest.mark.downloads
@pytest.mark.parametrize("reader", READERS)
def test_cxx_names_are_qualified_also_when_inlined(tmp_path, install, reader):
    program, (address,) = build(tmp_path, "-g", source=CXX_PROGRAM, name="program.cc")
    install(reader)
    assert [(frame.function, frame.line) for frame in frames(program, address)] == [
        ("Ort::Session::Session", line_of("in constructor", CXX_PROGRAM)),
        ("app::load<char*>", line_of("in load", CXX_PROGRAM)),
    ]


def test_symbol_table_alone_gives_functions(tmp_path):
    program, addresses = build(tmp_path)
    assert [frames(program, address) for address in addresses] == [
        (CodeLocation("program", "exported", offset=addresses[0]),),
        (CodeLocation("program", "hidden", offset=addresses[1]),),
    ]


def test_stripped_function_is_not_named_after_its_exported_neighbour(tmp_path):
    program, (exported, hidden) = build(tmp_path, "-s")
    assert exported < hidden
    assert frames(program, exported) == (CodeLocation("program", "exported", offset=exported),)
    assert frames(program, hidden) == (CodeLocation("program", offset=hidden),)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("build_id", ["sha1", "none"])
@pytest.mark.parametrize("place", ["program.debug", ".debug/program.debug"])
def test_debuglink(tmp_path, install, reader, build_id, place):
    program, (inlined, _) = build(tmp_path, "-g", f"-Wl,--build-id={build_id}")
    split_debug_file(program, tmp_path / place)
    install(reader)
    assert frames(program, inlined) == inlined_call(tmp_path, inlined)


def test_build_id(tmp_path, monkeypatch):
    program, (inlined, _) = build(tmp_path, "-g", "-Wl,--build-id=0x0123456789abcdef")
    split_debug_file(program, tmp_path / "debug/.build-id/01/23456789abcdef.debug", link=False)
    monkeypatch.setattr("ortprobe.system.symbols.DEBUG_ROOT", str(tmp_path / "debug"))
    assert frames(program, inlined) == inlined_call(tmp_path, inlined)


@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_debug_file_of_another_build_is_not_used(tmp_path, build_id):
    program, (_, hidden) = build(tmp_path, "-g", f"-Wl,--build-id={build_id}")
    split_debug_file(program, tmp_path / "program.debug")
    other, _ = build(tmp_path / "other", "-g", f"-Wl,--build-id={build_id}", source="\n\n" + C_PROGRAM)
    split_debug_file(other, tmp_path / "program.debug")
    assert frames(program, hidden) == (CodeLocation("program", offset=hidden),)


def test_one_offline_call_for_a_module_with_lines_and_none_for_others(tmp_path, install, monkeypatch):
    with_lines, addresses = build(tmp_path / "a", "-g")
    without, others = build(tmp_path / "b")
    monkeypatch.setenv("DEBUGINFOD_URLS", f"file://{tmp_path}")
    log = tmp_path / "calls"
    write_script(
        install("pyelftools") / "addr2line",
        f'echo "servers=$DEBUGINFOD_URLS" >> "{log}"; exec "{PROGRAMS["addr2line"]}" "$@"',
    )
    wanted = [(str(with_lines), at) for at in addresses] + [(str(without), at) for at in others]
    assert symbolize(wanted) == symbolize(wanted)
    assert log.read_text() == "servers=\n"


@pytest.mark.parametrize("body", ["exit 1", "echo nonsense", "echo old format >&2"])
def test_a_failing_program_is_passed_over(tmp_path, install, body):
    program, (inlined, _) = build(tmp_path, "-g")
    write_script(install("addr2line") / "llvm-symbolizer", body)
    assert frames(program, inlined) == inlined_call(tmp_path, inlined)


def test_rebuilt_file_is_read_again(tmp_path):
    program, (_, before) = build(tmp_path, "-g")
    assert frames(program, before)[0].line == line_of("in hidden")
    program, (_, after) = build(tmp_path, "-g", source="\n" + C_PROGRAM)
    assert after == before
    assert frames(program, after)[0].line == line_of("in hidden") + 1


def test_unreadable_modules_give_module_and_offset(tmp_path):
    (tmp_path / "empty.so").touch()
    (tmp_path / "text.so").write_text("INPUT(libother.so)\n" * 9)
    (tmp_path / "folder.so").mkdir()
    os.mkfifo(tmp_path / "pipe.so")
    for name in ("missing.so", "empty.so", "text.so", "folder.so", "pipe.so", "nul\0.so"):
        assert frames(tmp_path / name, 4096) == (CodeLocation(name, offset=4096),)
    assert frames(tmp_path / "gone.so (deleted)", 7) == (CodeLocation("gone.so", offset=7),)
    assert frames("", 7) == (CodeLocation(offset=7),)


@pytest.mark.parametrize("address", [-1, 0, 1 << 63, 1 << 70])
def test_address_outside_the_code(address):
    assert frames(sys.executable, address) == (CodeLocation(Path(sys.executable).name, offset=address),)


@pytest.mark.parametrize("reader", READERS)
def test_damaged_files_still_give_a_frame(tmp_path, install, reader):
    program, (inlined, _) = build(tmp_path, "-g")
    install(reader)
    whole = program.read_bytes()
    chance = random.Random(1)
    for attempt in range(40):
        damaged = bytearray(whole)
        if attempt % 8 == 0:
            del damaged[chance.randrange(len(whole)) :]
        else:
            # The debug sections, symbols and section headers are at the end.
            for _ in range(attempt):
                damaged[-chance.randrange(1, 7000)] = chance.randrange(256)
        path = tmp_path / f"damaged{attempt}"
        path.write_bytes(damaged)
        assert {(frame.module, frame.offset) for frame in frames(path, inlined)} == {(path.name, inlined)}


def test_real_runtime_has_its_entry_point_named_and_nothing_after_it():
    from importlib.util import find_spec

    library = next(Path(find_spec("onnxruntime").origin).parent.glob("capi/libonnxruntime.so*"))
    table = subprocess.check_output(["readelf", "-W", "--dyn-syms", library], text=True)
    start, size = re.search(r"(\w{16}) +(\d+) FUNC.* OrtGetApiBase", table).groups()
    end = int(start, 16) + int(size)
    assert frames(library, end - 1) == (CodeLocation(library.name, "OrtGetApiBase", offset=end - 1),)
    assert frames(library, end) == (CodeLocation(library.name, offset=end),)


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("main", "main"),
        ("main.(*Server).run", "main.(*Server).run"),
        ("step.part.0.cold", "step"),
        ("memcpy@@GLIBC_2.14", "memcpy"),
        ("_Znot mangled", "_Znot mangled"),
        ("_Znwm", "operator new"),
        ("_ZdaPvm", "operator delete[]"),
        ("_ZN3Ort7SessionC2ERKNS_3EnvEPKcRKNS_14SessionOptionsE", "Ort::Session::Session"),
        ("_ZN3Ort7SessionD2Ev.constprop.0", "Ort::Session::~Session"),
        ("_ZN12_GLOBAL__N_14stepEv", "(anonymous namespace)::step"),
        ("_ZN3app4nameB5cxx11Ev", "app::name"),
        ("_ZNK3app3BoxIiE3getIcEEPKcT_", "app::Box<int>::get<char>"),
        ("_ZNSt6vectorIP8OrtValueSaIS1_EE9push_backERKS1_", "std::vector<...>::push_back"),
        ("_ZZN3app3runEiENKUlPKcE0_clES1_", "app::run::{lambda#2}::operator()"),
        ("_ZZNK3app3Box3getEvENKUlvE_clEv", "app::Box::get::{lambda#1}::operator()"),
        ("_ZN3applsIcEERNS_3BoxES2_T_", "app::operator<< <char>"),
        ("_ZNK3app3BoxltERKS0_", "app::Box::operator<"),
        ("_ZNK3app3BoxptEv", "app::Box::operator->"),
        ("_ZNK3app3BoxcvP8OrtValueEv", "app::Box::operator OrtValue*"),
        ("_ZN3app11my_operatorEv", "app::my_operator"),
        ("_ZN3app9operatorsEv", "app::operators"),
        ("_ZThn8_N3app3Box3getEv", "app::Box::get"),
        ("_Z4lessIiEDTltfp_fp0_ET_S1_", "less<int>"),
        ("_Z4pickIiEPFvvET_", "void (*pick<int>(int))()"),
        ("_ZN3ort7session3run17h0123456789abcdefE", "ort::session::run"),
        ("_ZN3app3run28_$u7b$$u7b$closure$u7d$$u7d$17h0123456789abcdefE.12", "app::run::{{closure}}"),
        (
            "_ZN48_$LT$ort..Session$u20$as$u20$core..ops..Drop$GT$4drop17h0123456789abcdefE",
            "<ort::Session as core::ops::Drop>::drop",
        ),
        (
            "_ZN4core3ptr74drop_in_place$LT$anyhow..error..ErrorImpl$LT$std..io..error..Error$GT$$GT$17hee21dc636c8df87bE",
            "core::ptr::drop_in_place<...>",
        ),
        ("_RNvMs5_NtNtCsjrHSEGnQ3l9_3std2io5errorNtB5_5Error4kind", "<std::io::error::Error>::kind"),
        ("_RNvXs1g_NtCsgEmfK2I1SDS_4core3fmtRhNtB6_5Debug3fmtCs1_3app", "<&u8 as core::fmt::Debug>::fmt"),
        ("_RNCNvCs1_3app4mains_0B3_", "app::main::{closure#1}"),
        ("_RINvC3app3runNtB2_3BoxE", "app::run"),
        ("_RNvMC3appINtB2_3BoxAfj10_E3get", "<app::Box<[f32; 16]>>::get"),
        ("_RNvMC3appINtB2_3BoxTFUKChEuQSlEE3get", "<app::Box<...>>::get"),
        ("_RNvMC3appDNtB2_4Stepp4ItemhEL_3get", "<dyn app::Step<Item = u8>>::get"),
        ("_RNvC3appu8gdel_5qa", "app::gödel"),
        ("_RNvC3app9cut", "_RNvC3app9cut"),
        ("_RNvB_4loop", "_RNvB_4loop"),
        ("__invoke_impl<void, main(int, char**)::<lambda()> >", "__invoke_impl<...>"),
    ],
)
def test_readable_names(symbol, name):
    assert readable(symbol) == name
