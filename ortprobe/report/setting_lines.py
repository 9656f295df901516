"""The memory settings as lines to paste, in each language and as a patch for a Python library.

Each language's lines are for the binding that languages.py names. Tests paste them into bare programs.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from textwrap import indent
from typing import Literal, NamedTuple

from ortprobe.report.changes import (
    EXACT_GROWTH,
    MMAP_THRESHOLD,
    NO_ARENA,
    NO_FOLDING,
    NO_MODEL_BYTES,
    SHRINKAGE,
    TRIM,
    Call,
    Change,
    together,
)
from ortprobe.report.languages import Language

# Where a line goes, in the order that a program gets there.
Place = Literal["shell", "start", "session-options", "providers", "session", "run-options", "idle"]

PLACES: dict[Place, str] = {
    "shell": "in the shell, before the program starts",
    "start": "once, before any session is created",
    "session-options": "on the options that the session is created with",
    "providers": "among the options of its provider",
    "session": "once the session is created",
    "run-options": "on the run options, which every run must be given",
    "idle": "after each run, and after a session is created or released",
}


class Line(NamedTuple):
    place: Place
    code: str


# Each binding's form of a function of the C API. onnxruntime-node and the Ruby gem have no run entries.
_CALLS: dict[Language, dict[str, str]] = {
    "python": {
        "DisableMemPattern": "options.enable_mem_pattern = False",
        "DisableCpuMemArena": "options.enable_cpu_mem_arena = False",
        "SetIntraOpNumThreads": "options.intra_op_num_threads = {}",
        "AddSessionConfigEntry": "options.add_session_config_entry({}, {})",
        "AddRunConfigEntry": "run_options.add_run_config_entry({}, {})",
    },
    "c": {
        "DisableMemPattern": "status = api->DisableMemPattern(options);",
        "DisableCpuMemArena": "status = api->DisableCpuMemArena(options);",
        "SetIntraOpNumThreads": "status = api->SetIntraOpNumThreads(options, {});",
        "AddSessionConfigEntry": "status = api->AddSessionConfigEntry(options, {}, {});",
        "AddRunConfigEntry": "status = api->AddRunConfigEntry(run_options, {}, {});",
    },
    "c++": {
        "DisableMemPattern": "options.DisableMemPattern();",
        "DisableCpuMemArena": "options.DisableCpuMemArena();",
        "SetIntraOpNumThreads": "options.SetIntraOpNumThreads({});",
        "AddSessionConfigEntry": "options.AddConfigEntry({}, {});",
        "AddRunConfigEntry": "run_options.AddConfigEntry({}, {});",
    },
    "javascript": {
        "DisableMemPattern": "options.enableMemPattern = false;",
        "DisableCpuMemArena": "options.enableCpuMemArena = false;",
        "SetIntraOpNumThreads": "options.intraOpNumThreads = {};",
        "AddSessionConfigEntry": "options.extra = {{ ...options.extra, {}: {} }};",
    },
    "go": {
        "DisableMemPattern": "err = options.SetMemPattern(false)",
        "DisableCpuMemArena": "err = options.SetCpuMemArena(false)",
        "SetIntraOpNumThreads": "err = options.SetIntraOpNumThreads({})",
        "AddSessionConfigEntry": "err = options.AddSessionConfigEntry({}, {})",
        "AddRunConfigEntry": "err = runOptions.AddRunConfigEntry({}, {}) // for RunWithOptions",
    },
    "java": {
        "DisableMemPattern": "options.setMemoryPatternOptimization(false);",
        "DisableCpuMemArena": "options.setCPUArenaAllocator(false);",
        "SetIntraOpNumThreads": "options.setIntraOpNumThreads({});",
        "AddSessionConfigEntry": "options.addConfigEntry({}, {});",
        "AddRunConfigEntry": "runOptions.addRunConfigEntry({}, {});",
    },
    "c#": {
        "DisableMemPattern": "options.EnableMemoryPattern = false;",
        "DisableCpuMemArena": "options.EnableCpuMemArena = false;",
        "SetIntraOpNumThreads": "options.IntraOpNumThreads = {};",
        "AddSessionConfigEntry": "options.AddSessionConfigEntry({}, {});",
        "AddRunConfigEntry": "runOptions.AddRunConfigEntry({}, {});",
    },
    "rust": {
        "DisableMemPattern": "builder = builder.with_memory_pattern(false)?;",
        "DisableCpuMemArena": "builder = builder.with_execution_providers("
        "[ort::ep::CPU::default().with_arena_allocator(false).build()])?;",
        "SetIntraOpNumThreads": "builder = builder.with_intra_threads({})?;",
        "AddSessionConfigEntry": "builder = builder.with_config_entry({}, {})?;",
        "AddRunConfigEntry": "run_options.set({}, {})?; // add_config_entry before ort 2.0.0-rc.13",
    },
    "ruby": {
        "DisableMemPattern": "options[:enable_mem_pattern] = false",
        "DisableCpuMemArena": "options[:enable_cpu_mem_arena] = false",
        "SetIntraOpNumThreads": "options[:intra_op_num_threads] = {}",
        "AddSessionConfigEntry": "(options[:session_config_entries] ||= {{}})[{}] = {}",
    },
}


def _at(place: Place, *codes: str) -> list[Line]:
    return [Line(place, code) for code in codes]


# The settings that need more than such a call. A language that is left out cannot have them.
_NEEDED: dict[Change, dict[Language, list[Line]]] = {
    EXACT_GROWTH: {
        "python": _at(
            "start",
            'cpu = onnxruntime.OrtMemoryInfo("Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, '
            "onnxruntime.OrtMemType.DEFAULT)",
            "onnxruntime.create_and_register_allocator(cpu, onnxruntime.OrtArenaCfg(0, 1, -1, -1))",
        ),
        "c": _at(
            "start",
            "OrtMemoryInfo *cpu = NULL;",
            "OrtArenaCfg *arena = NULL;",
            "status = api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu);",
            "if (!status) status = api->CreateArenaCfg(0, 1, -1, -1, &arena);",
            "if (!status) status = api->CreateAndRegisterAllocator(env, cpu, arena);",
            "api->ReleaseArenaCfg(arena);",
            "api->ReleaseMemoryInfo(cpu);",
        ),
        "c++": _at(
            "start",
            "auto cpu = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);",
            "env.CreateAndRegisterAllocator(cpu, Ort::ArenaCfg(0, 1, -1, -1));",
        ),
        "go": _at(
            "start",
            "cpu, _ := ort.GetMemoryInfo()",
            "arena, _ := ort.NewArenaCfg(0, 1, -1, -1)",
            "err = ort.CreateAndRegisterAllocator(cpu, arena)",
            "arena.Destroy()",
        ),
        "c#": _at(
            "start",
            'using var cpu = new OrtMemoryInfo("Cpu", OrtAllocatorType.ArenaAllocator, 0, '
            "OrtMemType.Default);",
            "using var arena = new OrtArenaCfg(0, 1, -1, -1);",
            "OrtEnv.Instance().CreateAndRegisterAllocator(cpu, arena);",
        ),
    },
    NO_MODEL_BYTES: {"python": _at("session", "session._model_bytes = None  # set_providers() then fails")},
    TRIM: {
        "python": _at("idle", "import ctypes; ctypes.CDLL(None).malloc_trim(0)"),
        "c": _at("idle", "malloc_trim(0); /* from <malloc.h> */"),
        "c++": _at("idle", "malloc_trim(0); // from <malloc.h>"),
        "go": _at("idle", 'C.malloc_trim(0) // with "// #include <malloc.h>" above import "C"'),
        "c#": _at(
            "idle",
            '[System.Runtime.InteropServices.DllImport("libc")] static extern int malloc_trim(nuint pad);',
            "malloc_trim(0);",
        ),
        "rust": _at(
            "idle", 'unsafe extern "C" { fn malloc_trim(pad: usize) -> i32; }', "unsafe { malloc_trim(0) };"
        ),
        "ruby": _at(
            "idle",
            'trim = FFI::DynamicLibrary.open("libc.so.6", 0).find_function("malloc_trim")',
            "FFI::Function.new(:int, [:size_t], trim).call(0)",
        ),
    },
}
# In the usual order all constants are made first, and so are alive at once. Only Python can change it.
_ORDER = Line("session-options", "options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED")
# What does the same job where a binding cannot have a setting.
_INSTEAD = {
    SHRINKAGE: (NO_ARENA, MMAP_THRESHOLD),
    EXACT_GROWTH: (NO_ARENA, MMAP_THRESHOLD),
    TRIM: (MMAP_THRESHOLD,),
}


def _call_lines(place: Place, call: Call | None, language: Language) -> list[Line]:
    return (
        _at(place, _CALLS[language][call.function].format(*map(json.dumps, call.arguments))) if call else []
    )


def has_lines(change: Change, language: Language) -> bool:
    """Whether a program in this language can have the setting."""
    can_call = not change.run or change.run.function in _CALLS[language]
    return can_call and (change not in _NEEDED or language in _NEEDED[change])


def usable(changes: Iterable[Change], language: Language) -> list[Change]:
    """The settings, with others in place of those that the language cannot have."""
    found = [
        each
        for change in changes
        for each in ((change,) if has_lines(change, language) else _INSTEAD.get(change, ()))
    ]
    return [each for each in together(found) if not (each is SHRINKAGE and NO_ARENA in found)]


def lines_of(change: Change, language: Language) -> list[Line]:
    """The lines of a setting that the language can have."""
    lines = _at("shell", f"export {'='.join(change.environment)}") if change.environment else []
    lines += _NEEDED.get(change, {}).get(language, [])
    if language == "python" and change.provider_option:  # the package ignores these among the session's
        return lines + _at("providers", "provider_options[{!r}] = {!r}".format(*change.provider_option[1:]))
    lines += _call_lines("session-options", change.session_call, language)
    lines += [_ORDER] if language == "python" and change is NO_FOLDING else []
    return lines + _call_lines("run-options", change.run, language)


def code_at(place: Place, changes: Iterable[Change], language: Language) -> list[str]:
    return [line.code for change in changes for line in lines_of(change, language) if line.place == place]


def to_paste(changes: Sequence[Change], language: Language, places: Iterable[Place] = PLACES) -> list[str]:
    """The settings' lines in a program's order, under comments that say where they go."""
    lines = []
    for place in places:
        if code := code_at(place, changes, language):
            comment = "#" if language in ("python", "ruby") or place == "shell" else "//"
            lines += [f"{comment} {PLACES[place]}", *code]
    return lines


_CREATE = """\
def create_session(session, path_or_bytes, sess_options=None, *args, plain=Session.__init__, **keywords):
    options = sess_options or onnxruntime.SessionOptions()
{before}    plain(session, path_or_bytes, options, *args, **keywords)
{after}Session.__init__ = create_session
"""
_RUN = """\
def run_session(session, output_names, input_feed, run_options=None, *, plain=Session.run):
    try:
        return plain(session, output_names, input_feed, run_options{ours})
{refused}{after}Session.run = run_session
"""
_SHARED = """\
shared_options = onnxruntime.RunOptions()  # a run that is given options of its own needs the entry on those
"""
_REFUSED = """\
    except Exception as error:
        if run_options or "arena based allocator" not in str(error):
            raise
        return plain(session, output_names, input_feed)  # it has no such arena
"""


def patch(changes: Sequence[Change]) -> list[str]:
    """Python that gives the settings to every session, for a program whose sessions a library makes.

    What a patch cannot do follows it as ordinary lines.
    """

    def block(place: Place, depth: int) -> str:
        return indent("".join(f"{code}\n" for code in code_at(place, changes, "python")), "    " * depth)

    shared, text = block("run-options", 0).replace("run_options", "shared_options"), block("start", 0)
    before, after = block("session-options", 1), block("session", 1) + block("idle", 1)
    if before or after:
        text += _CREATE.format(before=before, after=after)
    if shared or block("idle", 2):
        text += shared and _SHARED + shared
        after = block("idle", 2) and f"    finally:\n{block('idle', 2)}"
        text += _RUN.format(ours=shared and " or shared_options", refused=shared and _REFUSED, after=after)
    opening = [
        "# once, before any session is created",
        "import onnxruntime",
        "Session = onnxruntime.InferenceSession",
    ]
    return [
        *to_paste(changes, "python", ["shell"]),
        *(opening if text else []),
        *text.splitlines(),
        *to_paste(changes, "python", ["providers"]),
    ]
