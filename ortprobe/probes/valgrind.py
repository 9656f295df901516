"""Runs a probe's child under memcheck, and turns the errors of the code under test into findings.

Errors of Python, the loader and the tracer are left out. A killed process leaves memcheck's files cut short,
and what is whole in them still counts.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Literal

from ortprobe.errors import UsageError
from ortprobe.measure.scope import name_addresses
from ortprobe.report.data import Finding, Frame
from ortprobe.system.symbols import method_name
from ortprobe.system.symbols.demangle import readable

# The first makes the tracer announce API calls. The second keeps valgrind from downloading debug files.
ENVIRONMENT = {"ORTPROBE_VALGRIND": "1", "DEBUGINFOD_URLS": ""}
_OPTIONS = (
    "--tool=memcheck",
    "--xml=yes",
    "--track-origins=yes",
    "--num-callers=40",
    "--error-limit=no",
    "--error-exitcode=0",
    # Leaks and mismatched frees are ortprobe's own findings.
    "--show-leak-kinds=none",
    "--show-mismatched-frees=no",
    # ortprobe names the frames, as it does for every other finding. Only --trace-redir logs where each
    # library was loaded without also logging every allocation.
    "--trace-redir=yes",
    "--read-inline-info=no",
    "--demangle=no",
    "--keep-debuginfo=yes",
    # Or a spinning pool thread starves the thread that it waits for.
    "--fair-sched=try",
    # A killed child would leave the debugger's pipes behind.
    "--vgdb=no",
    "--child-silent-after-fork=yes",
)
# How memcheck's remark ends, and what the stack after it shows.
_ACTIONS = (("free'd", "freed"), ("alloc'd", "allocated"), ("allocation", "allocated"))
_Role = Literal["system", "loader", "tracer", "interpreter", "ffi", "extension", "other"]

_KINDS = re.compile(r"Invalid(Read|Write|Free|Jump)|Uninit(Condition|Value)|SyscallParam|Overlap|FishyValue")
_ROLES: dict[_Role, re.Pattern[str]] = {
    "system": re.compile(r"vgpreload_|lib(c|m|dl|rt|pthread)[.-]|lib(stdc\+\+|c\+\+|gcc_s)"),
    "loader": re.compile(r"ld-(linux|2\.)"),
    "tracer": re.compile(r"libortprobe\b"),
    "interpreter": re.compile(r"libpython\d"),
    "ffi": re.compile(r"libffi[.-]|_cffi_backend\.|_ctypes\."),
    "extension": re.compile(r"(?!onnxruntime_pybind).*\.(cpython-[^.]*|abi3)\.so$"),
}
# What the tracer's hooks pass on for their callers: the allocator's functions, and system calls.
_FORWARDED = ("InvalidFree", "FishyValue", "SyscallParam")
_RECORDS = ("error", "clientmsg", "errorcounts")
_ANNOUNCEMENT = re.compile(r"<text>\s*ortprobe: (?:enter (\S+)|leave)")
_LOADED = re.compile(r"Reading syms from (.*)\n--[^ ]*-- +svma (0x\w+), avma (0x\w+)")
_NOTE_OR_STACK = re.compile(r"<(auxwhat|stack)>(.*?)</\1>", re.DOTALL)


@dataclass(frozen=True)
class _RawFrame:
    """A frame as memcheck gives it. `address` is where the code was loaded, inside the instruction."""

    address: int
    path: str
    function: str | None
    file: str | None
    line: int | None


@dataclass
class _Error:
    """One of memcheck's errors. `related` has its remarks, each with the stack of a block or an origin."""

    kind: str
    what: str
    stack: list[_RawFrame]
    related: list[tuple[str, list[_RawFrame]]]
    during: str | None
    count: int = 1


def require() -> None:
    """Raises `UsageError` unless valgrind is installed."""
    if shutil.which("valgrind") is None:
        raise UsageError(
            "--valgrind needs valgrind, which is not on PATH",
            "install it: conda install -c conda-forge valgrind (or apt install valgrind, which may be older)",
        )


def command(directory: Path) -> list[str]:
    """What to put before a command, with `ENVIRONMENT`, so that memcheck logs its errors in `directory`."""
    stem = str(directory).replace("%", "%%") + "/valgrind-%p"
    return ["valgrind", *_OPTIONS, f"--xml-file={stem}.xml", f"--log-file={stem}.log"]


def findings(directory: Path, pid: int) -> list[Finding]:
    """The `memory-error` findings of a process under memcheck that has ended, in whatever way."""
    stem = directory / f"valgrind-{pid}"
    errors = [error for error in _read_errors(stem.with_suffix(".xml")) if not _is_noise(error)]
    biases = _read_load_biases(stem.with_suffix(".log"))
    stacks = [stack for error in errors for stack in (error.stack, _other(error)[1])]
    named = _name({frame for stack in stacks for frame in _shown(stack)}, biases)
    merged: dict[object, Finding] = {}
    for error in errors:
        finding = _finding(error, named)
        # One bad value may fail many tests in a row, and a loop may be unrolled into many instructions.
        family = "Uninit" if error.kind.startswith("Uninit") else error.kind
        key = family, error.during, _place(finding.stack), _place(finding.other_stack)
        first = merged.get(key)
        merged[key] = replace(first, count=first.count + error.count) if first else finding
    return list(merged.values())


def _finding(error: _Error, named: Mapping[_RawFrame, tuple[Frame, ...]]) -> Finding:
    action, other = _other(error)
    stack, other_stack = (
        tuple(frame for raw in _shown(frames) for frame in named[raw]) for frames in (error.stack, other)
    )
    return Finding(
        kind="memory-error",
        resource=None,
        count=error.count,
        during=error.during,
        owner=stack[0].module if stack else None,
        detail=_detail(error),
        stack=stack,
        other_action=action if other_stack else None,
        other_stack=other_stack,
    )


def _other(error: _Error) -> tuple[str | None, list[_RawFrame]]:
    """What was done to the memory earlier, such as "freed", and where."""
    for remark, stack in error.related:
        for ending, action in _ACTIONS:
            if stack and remark.endswith(ending):
                return action, stack
    return None, []


def _detail(error: _Error) -> str:
    """Memcheck's words, less the addresses, which differ from run to run."""
    what = error.what
    system = list(takewhile(lambda frame: _role(frame) == "system", error.stack))
    if system and system[-1].function and error.kind.startswith(("Uninit", "InvalidRead", "InvalidWrite")):
        what += f" in {readable(system[-1].function)}"
    remarks = [remark for remark, _ in error.related if not remark.endswith(" at")]
    return re.sub(r"(?<=Address) 0x\w+|\(0x.*\)", "", "\n".join([what, *remarks]))


def _shown(stack: list[_RawFrame]) -> list[_RawFrame]:
    """The frames from the caller of the C library to the call from Python, without the tracer."""
    frames = [frame for frame in _native_part(stack) if _role(frame) not in ("tracer", "ffi")]
    own = [index for index, frame in enumerate(frames) if _role(frame) != "system"]
    return frames[own[0] : own[-1] + 1] if own else []


def _name(frames: set[_RawFrame], biases: Mapping[str, int]) -> dict[_RawFrame, tuple[Frame, ...]]:
    located = {raw: (raw.path, raw.address - biases[raw.path]) for raw in frames if raw.path in biases}
    symbols = name_addresses(located.values())
    named = {}
    for raw in frames:
        found = symbols[located[raw]] if raw in located else (Frame(os.path.basename(raw.path) or None),)
        if raw.function and not found[-1].function:  # The file has gone since, or was loaded twice.
            found = (replace(found[-1], function=readable(raw.function), file=raw.file, line=raw.line),)
        if raw in located and not found[-1].function:
            found = (replace(found[-1], function=method_name(*located[raw])),)
        named[raw] = found
    return named


def _place(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """The frames in the innermost module, by line where they have one."""
    own = takewhile(lambda frame: frame.module == stack[0].module, stack)
    return tuple(replace(frame, offset=None) if frame.line else frame for frame in own)


def _role(frame: _RawFrame) -> _Role:
    name = os.path.basename(frame.path)
    for found, pattern in _ROLES.items():
        if pattern.match(name):
            return found
    return "interpreter" if frame.path == os.path.realpath(sys.executable) else "other"


def _native_part(stack: list[_RawFrame]) -> list[_RawFrame]:
    """The frames inside the innermost call from Python."""
    return list(takewhile(lambda frame: _role(frame) != "interpreter", stack))


def _is_noise(error: _Error) -> bool:
    """Whether an error is no concern of ORT, its plug-ins or the probe."""
    if not _KINDS.fullmatch(error.kind):
        return True
    # glibc's memcpy_chk and memmove_chk are one function. Old valgrinds take each for the first.
    if error.kind == "Overlap" and "memcpy_chk" in error.what:
        return True
    actor = next((found for found in map(_role, error.stack) if found != "system"), None)
    if actor == "loader" or (actor == "tracer" and error.kind not in _FORWARDED):
        return True
    # An error in Python counts if the memory is the tested code's, as when a probe reads a released tensor.
    return not any(map(_is_under_test, [error.stack, *(stack for _, stack in error.related)]))


def _is_under_test(stack: list[_RawFrame]) -> bool:
    native = [_role(frame) for frame in _native_part(stack)]
    # A custom-op library may be an extension module too, but then it is ORT that calls it.
    if len(native) < len(stack) and native[-1:] == ["extension"]:
        return False
    return "other" in native or "extension" in native


def _read_errors(path: Path) -> list[_Error]:
    errors: dict[str | None, _Error] = {}
    calls: dict[str | None, str] = {}  # by thread, the latest last
    for tag, text in _records(path):
        thread = _field(text, "tid")
        if tag == "error":
            # A pool thread makes no calls of its own: it works for the latest call in progress.
            during = calls.get(thread) or next(reversed(calls.values()), None)
            errors[_field(text, "unique")] = _error(text, during)
        elif tag == "errorcounts":
            for pair in _fields(text, "pair"):
                if error := errors.get(_field(pair, "unique")):
                    error.count = int(_field(pair, "count") or 1)
        elif announced := _ANNOUNCEMENT.search(text):
            calls.pop(thread, None)
            if announced[1]:
                calls[thread] = announced[1]
    return list(errors.values())


def _read_load_biases(path: Path) -> dict[str, int]:
    """What to subtract from an address to get the ELF address, for libraries that had one place only."""
    biases = defaultdict(set)
    for library, stated, actual in _LOADED.findall("".join(_lines(path))):
        biases[_unescape(library)].add(int(actual, 16) - int(stated, 16))
    return {library: found.pop() for library, found in biases.items() if len(found) == 1}


def _records(path: Path) -> Iterator[tuple[str, str]]:
    """The tag and text of each record. No XML parser takes the control characters that may be in them."""
    openers = {f"<{tag}>\n": tag for tag in _RECORDS}
    tag = None
    lines: list[str] = []
    for line in _lines(path):
        if line in openers:
            tag, lines = openers[line], []
        elif tag and line == f"</{tag}>\n":
            yield tag, "".join(lines)
            tag = None
        elif tag:
            lines.append(line)


def _lines(path: Path) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8", errors="surrogateescape", newline="\n") as file:
            yield from file
    except FileNotFoundError:  # valgrind did not start, which the exit status shows
        return


def _error(text: str, during: str | None) -> _Error:
    # The first stack is the error's own. Each later one belongs to the remark before it.
    parts: list[tuple[str, list[_RawFrame]]] = [(_field(text, "what") or "", [])]
    for tag, inner in _NOTE_OR_STACK.findall(text):
        if tag == "auxwhat":
            parts.append((_unescape(inner), []))
        else:
            parts[-1][1].extend(map(_frame, _fields(inner, "frame")))
    return _Error(_field(text, "kind") or "", *parts[0], parts[1:], during)


def _frame(text: str) -> _RawFrame:
    folder, file, line = (_field(text, tag) for tag in ("dir", "file", "line"))
    return _RawFrame(
        address=int(_field(text, "ip") or "0", 16),
        path=_field(text, "obj") or "",
        function=_field(text, "fn"),
        file=str(Path(folder or "", file)) if file else None,
        line=int(line) if line else None,
    )


def _fields(text: str, tag: str) -> list[str]:
    return re.findall(f"<{tag}>(.*?)</{tag}>", text, re.DOTALL)


def _field(text: str, tag: str) -> str | None:
    return next(map(_unescape, _fields(text, tag)), None)


def _unescape(text: str) -> str:
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
