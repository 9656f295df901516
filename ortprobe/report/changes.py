"""Changes to a program that move its memory, each with its lines in every language that has them.

`advice` and `tune` both print these lines, and the tests paste them into bare programs. The C++ lines use
onnxruntime_cxx_api.h, and the JavaScript ones onnxruntime-node, which has no run configuration, no shared
arenas and no way to call `malloc_trim`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from ortprobe.report.memory import Language

# Where a line goes, in the order that a program gets there.
Place = Literal[
    "shell",
    "start",
    "session-options",
    "run-options",
    "before-run",
    "run",
    "after-run",
    "idle",
    "output",
    "session",
]

SHRINKAGE_ENTRY = ("memory.enable_memory_arena_shrinkage", "cpu:0")
NO_PREPACKING_ENTRY = ("session.disable_prepacking", "1")
SHARED_ARENA_ENTRY = ("session.use_env_allocators", "1")


@dataclass(frozen=True)
class Line:
    place: Place
    code: str


@dataclass(frozen=True)
class Change:
    """`environment` is the variable that it sets, if that is all that it does."""

    name: str
    summary: str
    lines: Mapping[Language, tuple[Line, ...]] = field(compare=False)
    environment: tuple[str, str] | None = None


def _one_line(
    name: str, summary: str, place: Place, *, python: str, c: str, cxx: str, javascript: str = ""
) -> Change:
    codes: dict[Language, str] = {"python": python, "c": c, "c++": cxx, "javascript": javascript}
    return Change(name, summary, {language: (Line(place, code),) for language, code in codes.items() if code})


def _variable(name: str, summary: str, variable: str, value: int) -> Change:
    lines = (Line("shell", f"export {variable}={value}"),)
    return Change(name, summary, dict.fromkeys(get_args(Language), lines), (variable, str(value)))


def _arguments(entry: tuple[str, str]) -> str:
    return ", ".join(f'"{word}"' for word in entry)


SHRINKAGE = _one_line(
    "shrinkage",
    "the arena frees its unused regions after each run",
    "run-options",
    python=f"run_options.add_run_config_entry({_arguments(SHRINKAGE_ENTRY)})",
    c=f"status = api->AddRunConfigEntry(run_options, {_arguments(SHRINKAGE_ENTRY)});",
    cxx=f"run_options.AddConfigEntry({_arguments(SHRINKAGE_ENTRY)});",
)
NO_ARENA = _one_line(
    "no-arena",
    "each tensor comes from malloc",
    "session-options",
    python="options.enable_cpu_mem_arena = False",
    c="status = api->DisableCpuMemArena(options);",
    cxx="options.DisableCpuMemArena();",
    javascript="options.enableCpuMemArena = false;",
)
NO_PATTERNS = _one_line(
    "no-patterns",
    "no block is planned and kept for each input shape",
    "session-options",
    python="options.enable_mem_pattern = False",
    c="status = api->DisableMemPattern(options);",
    cxx="options.DisableMemPattern();",
    javascript="options.enableMemPattern = false;",
)
NO_PREPACKING = _one_line(
    "no-prepacking",
    "weights are not copied into the layout that kernels prefer",
    "session-options",
    python=f"options.add_session_config_entry({_arguments(NO_PREPACKING_ENTRY)})",
    c=f"status = api->AddSessionConfigEntry(options, {_arguments(NO_PREPACKING_ENTRY)});",
    cxx=f"options.AddConfigEntry({_arguments(NO_PREPACKING_ENTRY)});",
    javascript="options.extra = { ...options.extra, session: { ...options.extra?.session, "
    "disable_prepacking: '1' } };",
)
# A session's own CPU arena has no settings, so this registers one with the environment.
EXACT_GROWTH = Change(
    "same-as-requested",
    "the arena grows by what is asked for, and does not double",
    {
        "python": (
            Line(
                "start",
                'cpu = onnxruntime.OrtMemoryInfo("Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, '
                "onnxruntime.OrtMemType.DEFAULT)",
            ),
            Line(
                "start",
                "onnxruntime.create_and_register_allocator(cpu, onnxruntime.OrtArenaCfg(0, 1, -1, -1))",
            ),
            Line("session-options", f"options.add_session_config_entry({_arguments(SHARED_ARENA_ENTRY)})"),
        ),
        "c": (
            Line("start", "OrtMemoryInfo *cpu = NULL;"),
            Line("start", "OrtArenaCfg *arena = NULL;"),
            Line("start", "status = api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &cpu);"),
            Line("start", "if (!status) status = api->CreateArenaCfg(0, 1, -1, -1, &arena);"),
            Line("start", "if (!status) status = api->CreateAndRegisterAllocator(env, cpu, arena);"),
            Line("start", "api->ReleaseArenaCfg(arena);"),
            Line("start", "api->ReleaseMemoryInfo(cpu);"),
            Line(
                "session-options",
                f"status = api->AddSessionConfigEntry(options, {_arguments(SHARED_ARENA_ENTRY)});",
            ),
        ),
        "c++": (
            Line("start", "auto cpu = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);"),
            Line("start", "env.CreateAndRegisterAllocator(cpu, Ort::ArenaCfg(0, 1, -1, -1));"),
            Line("session-options", f"options.AddConfigEntry({_arguments(SHARED_ARENA_ENTRY)});"),
        ),
    },
)
TRIM = _one_line(
    "trim",
    "malloc gives its free pages back to the system",
    "idle",
    python="import ctypes; ctypes.CDLL(None).malloc_trim(0)",
    c="malloc_trim(0);",
    cxx="malloc_trim(0);",
)
# Setting the threshold at all stops glibc from raising it, up to 32 MB, each time a mapped block is freed.
# Its usual 128 kB would leave the weights of small layers in the heap.
MMAP_THRESHOLD = _variable(
    "mmap-threshold",
    "malloc unmaps each block of 32 kB or more when it is freed",
    "MALLOC_MMAP_THRESHOLD_",
    32768,
)
ONE_HEAP = _variable("one-heap", "all threads share one heap of malloc", "MALLOC_ARENA_MAX", 1)

# The changes that ortprobe can make to a session by itself, by the names that --apply takes.
SETTINGS = {
    change.name: change
    for change in (
        NO_PATTERNS,
        EXACT_GROWTH,
        NO_PREPACKING,
        SHRINKAGE,
        NO_ARENA,
        TRIM,
        MMAP_THRESHOLD,
        ONE_HEAP,
    )
}

TAKE_TURNS = Change(
    "take-turns",
    "one run at a time",
    {
        "python": (Line("run", "with run_lock: outputs = session.run(None, feeds, run_options)"),),
        "c": (
            Line("before-run", "pthread_mutex_lock(&run_lock);"),
            Line("after-run", "pthread_mutex_unlock(&run_lock);"),
        ),
        "c++": (Line("before-run", "std::lock_guard<std::mutex> turn(run_lock);"),),
    },
)
RELEASE_OUTPUT = _one_line(
    "release-output",
    "an output goes when it has been used",
    "output",
    python="output = output[0].copy()",
    c="api->ReleaseValue(output);",
    cxx="output = Ort::Value(nullptr);",
    javascript="output.dispose();",
)
RELEASE_SESSION = _one_line(
    "release-session",
    "a session goes when it has been used",
    "session",
    python="session = None",
    c="api->ReleaseSession(session);",
    cxx="session = Ort::Session(nullptr);",
    javascript="await session.release();",
)
