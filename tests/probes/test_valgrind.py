"""Reading memcheck's output: real output for a C program, and written output for the rules on noise."""

import os
import shutil
import subprocess

import pytest
from support import build, downloads

from ortprobe.errors import UsageError
from ortprobe.probes import valgrind

ANNOUNCER = "valgrind/announcer.c"


def run(program, directory, *arguments, system=False):
    """The process's id. `system` takes the distribution's valgrind in place of the current one."""
    directory.mkdir(exist_ok=True)
    command = [*valgrind.command(directory), program, *arguments]
    path = os.defpath if system else str(downloads.valgrind().parent)
    with subprocess.Popen(command, env={**os.environ, **valgrind.ENVIRONMENT, "PATH": path}) as process:
        return process.pid


def announcer(*flags):
    headers = downloads.valgrind().parents[1] / "include"
    return build.compile_program(ANNOUNCER, flags=[f"-I{headers}", "-w", *flags])


def summary(findings):
    return [(finding.during, finding.count, finding.stack[0].line) for finding in findings]


def expected(pool_count=3):
    return [
        ("CreateSession", 1, build.line_of(ANNOUNCER, "fault: calling thread")),
        ("Run", pool_count, build.line_of(ANNOUNCER, "fault: pool thread")),
        (None, 1, build.line_of(ANNOUNCER, "fault: outside")),
    ]


@pytest.mark.downloads
@pytest.mark.parametrize("system", [False, True])
def test_errors_have_their_call_count_line_and_origin(tmp_path, system):
    directory = tmp_path / "100%p <a&b> é\x01"
    directory.mkdir()
    program = shutil.copy(announcer(), directory / "a&b \x01é")
    found = valgrind.findings(directory, run(program, directory, system=system))
    assert summary(found) == expected()
    assert {(finding.kind, finding.fails, finding.owner) for finding in found} == {
        ("memory-error", True, "a&b \x01é")
    }
    in_memset, _, second_free = found
    assert in_memset.detail.splitlines() == [
        "Invalid write of size 1 in memset",
        "Address is 0 bytes after a block of size 10 alloc'd",
    ]
    assert [(finding.other_action, finding.other_stack[0].line) for finding in (in_memset, second_free)] == [
        ("allocated", build.line_of(ANNOUNCER, "/* origin")),
        ("freed", build.line_of(ANNOUNCER, "first free")),
    ]


@pytest.mark.downloads
@pytest.mark.parametrize("flags", [[], ["-no-pie"]])
def test_stripped_frames_have_the_offset_that_leads_to_the_line(tmp_path, flags):
    stripped = tmp_path / "stripped"
    subprocess.run(["strip", "-o", stripped, announcer(*flags)], check=True)
    frames = [finding.stack[0] for finding in valgrind.findings(tmp_path, run(stripped, tmp_path))]
    assert {(frame.module, frame.function) for frame in frames} == {("stripped", None)}
    offsets = [hex(frame.offset) for frame in frames]
    places = subprocess.check_output(["addr2line", "-e", announcer(*flags), *offsets], text=True).splitlines()
    assert [int(place.split(":")[1].split()[0]) for place in places] == [line for _, _, line in expected()]


@pytest.mark.downloads
def test_a_program_deleted_since_keeps_its_lines(tmp_path):
    program = shutil.copy(announcer(), tmp_path / "program")
    pid = run(program, tmp_path)
    os.unlink(program)
    assert summary(valgrind.findings(tmp_path, pid)) == expected()


@pytest.mark.downloads
def test_a_killed_process_and_output_cut_anywhere(tmp_path):
    pid = run(announcer(), tmp_path, "be killed")
    xml = tmp_path / f"valgrind-{pid}.xml"
    whole = xml.read_bytes()
    assert b"</valgrindoutput>" not in whole
    # Memcheck writes the counts last.
    assert summary(valgrind.findings(tmp_path, pid)) == expected(pool_count=1)
    for size in range(0, len(whole), 37):
        xml.write_bytes(whole[:size])
        found = summary(valgrind.findings(tmp_path, pid))
        assert found == expected(pool_count=1)[: whole[:size].count(b"</error>\n")]


def test_no_output_gives_no_findings(tmp_path):
    assert valgrind.findings(tmp_path, 1) == []


def test_a_missing_valgrind_names_its_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="conda-forge valgrind"):
        valgrind.require()


MODULES = {
    "memcheck": "vgpreload_memcheck-amd64-linux.so",
    "libc": "libc.so.6",
    "loader": "ld-linux-x86-64.so.2",
    "tracer": "libortprobe.so",
    "python": "libpython3.11.so.1.0",
    "cffi": "_cffi_backend.cpython-311-x86_64-linux-gnu.so",
    "zlib-module": "zlib.cpython-311-x86_64-linux-gnu.so",
    "zlib": "libz.so.1",
    "ort": "libonnxruntime.so.1",
    "ort-module": "onnxruntime_pybind11_state.cpython-311-x86_64-linux-gnu.so",
    "ops": "libcustom.so",
    "ops-module": "_ops.cpython-311-x86_64-linux-gnu.so",
}


def written(tmp_path, kind, stack, block="", what="Something"):
    def frames(names):
        each = (f"<frame><ip>0x10</ip><obj>/gone/{MODULES[name]}</obj></frame>" for name in names.split())
        return f"<stack>{''.join(each)}</stack>\n"

    remark = f"<auxwhat>Address 0x20 is in a block alloc'd</auxwhat>{frames(block)}" if block else ""
    error = f"<error>\n<kind>{kind}</kind><what>{what}</what>{frames(stack)}{remark}</error>\n"
    (tmp_path / "valgrind-1.xml").write_text(error)
    return valgrind.findings(tmp_path, 1)


@pytest.mark.parametrize(
    ("kind", "stack", "block"),
    [
        ("UninitCondition", "python", "memcheck python"),
        ("UninitValue", "zlib zlib-module python", ""),
        ("InvalidRead", "memcheck python cffi ort tracer cffi python", "memcheck python"),
        ("InvalidRead", "loader libc ort tracer cffi python", "memcheck ort"),
        ("UninitCondition", "tracer ort tracer cffi python", "ort"),
        ("InvalidRead", "memcheck tracer ops ort", ""),
        ("Leak_DefinitelyLost", "memcheck ort", ""),
        ("MismatchedFree", "memcheck ort", ""),
    ],
)
def test_noise_is_left_out(tmp_path, kind, stack, block):
    assert written(tmp_path, kind, stack, block) == []


@pytest.mark.parametrize(
    ("kind", "stack", "block", "shown"),
    [
        ("InvalidRead", "memcheck ort tracer cffi python libc", "", "ort"),
        ("InvalidFree", "memcheck tracer ops ort tracer cffi python", "", "ops ort"),
        ("InvalidWrite", "ops-module ort tracer cffi python", "", "ops-module ort"),
        ("InvalidRead", "ops-module libc", "", "ops-module"),
        ("UninitCondition", "ort-module python", "", "ort-module"),
        ("UninitCondition", "ops loader libc ort", "", "ops loader libc ort"),
        ("InvalidRead", "memcheck cffi python", "memcheck tracer ort tracer cffi python", ""),
    ],
)
def test_errors_of_the_tested_code_are_kept(tmp_path, kind, stack, block, shown):
    (finding,) = written(tmp_path, kind, stack, block)
    assert [frame.module for frame in finding.stack] == [MODULES[name] for name in shown.split()]


def test_overlap_counts_except_where_memmove_is_mistaken_for_memcpy(tmp_path):
    what = "Source and destination overlap in {}(0x10, 0x12, 4)"
    assert written(tmp_path, "Overlap", "memcheck ort", what=what.format("memcpy_chk")) == []
    (finding,) = written(tmp_path, "Overlap", "memcheck ort", what=what.format("strncpy"))
    assert finding.detail == "Source and destination overlap in strncpy"
