"""The memory settings: changes to a program that need no change to its logic.

`tune`, `--apply` and the advice all read this table. setting_lines.py puts it into each language.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ortprobe.text import plural


class Call(NamedTuple):
    """A function of the C API, with its arguments after the options that it changes."""

    function: str
    arguments: tuple[str | int, ...] = ()


class ProviderOption(NamedTuple):
    provider: str
    key: str
    value: str


@dataclass(frozen=True)
class Change:
    """One setting. `session` and `run` are calls on those options, and `environment` is a variable.

    `since` is the first minor version of ORT that it works in. `misfit` says why --apply may skip something.
    """

    name: str
    summary: str
    session: Call | None = None
    run: Call | None = None
    provider_option: ProviderOption | None = None
    environment: tuple[str, str] | None = None
    since: int = 8
    misfit: str = "the program has a value of its own for it, or the model does not load with it"

    @property
    def session_call(self) -> Call | None:
        """What the C API takes on the session's options. A provider reads its own from there too."""
        if not self.provider_option:
            return self.session
        provider, key, value = self.provider_option
        return _entry(f"ep.{provider.lower()}.{key}", value)

    def works_in(self, version: str) -> bool:
        """Whether it works in a version of ORT such as "1.20.1"."""
        minor = version.partition(".")[2].partition(".")[0]
        return not minor.isdecimal() or int(minor) >= self.since


def _entry(key: str, value: str) -> Call:
    return Call("AddSessionConfigEntry", (key, value))


def _shrinkage(name: str, arena: str, devices: str) -> Change:
    return Change(
        name,
        f"the {arena} frees its unused regions after each run",
        run=Call("AddRunConfigEntry", ("memory.enable_memory_arena_shrinkage", devices)),
        misfit=f"the session has no {arena}, or the run asks for shrinkage itself",
    )


NO_PATTERNS = Change(
    "no-patterns", "no block is planned and kept for each input shape", Call("DisableMemPattern")
)
SHRINKAGE = _shrinkage("shrinkage", "CPU arena", "cpu:0")
GPU_SHRINKAGE = _shrinkage("gpu-shrinkage", "GPU arena", "gpu:0")
_BOTH_SHRINKAGES = _shrinkage("shrinkage+gpu-shrinkage", "CPU or GPU arena", "cpu:0;gpu:0")
NO_ARENA = Change("no-arena", "each tensor comes from malloc", Call("DisableCpuMemArena"))
# A session's own CPU arena has no settings, so one is registered with the environment.
EXACT_GROWTH = Change(
    "same-as-requested",
    "the arena grows by what is asked for, and does not double",
    _entry("session.use_env_allocators", "1"),
    misfit="the program has an allocator of its own, or no arena",
)
NO_PREPACKING = Change(
    "no-prepacking",
    "weights are not copied into the layout that kernels prefer",
    _entry("session.disable_prepacking", "1"),
)
NO_FOLDING = Change(
    "no-folding",
    "constants are worked out in each run, and not kept as weights",
    _entry("optimization.disable_specified_optimizers", "ConstantFolding"),
    since=18,
)
ONE_THREAD = Change(
    "one-thread", "a session has no pool, and runs on the calling thread", Call("SetIntraOpNumThreads", (1,))
)
NO_MODEL_BYTES = Change(
    "no-model-bytes",
    "the Python package keeps a model's bytes in a temporary file, and not in memory",
    misfit="the temporary file could not be written",
)
# OpenVINO keeps compiled kernels for each shape in two caches, its own and oneDNN's, of 5,000 and 1,024.
SMALL_CACHES = Change(
    "small-caches",
    "OpenVINO and oneDNN keep 64 compiled kernels each",
    provider_option=ProviderOption(
        "OpenVINOExecutionProvider", "load_config", '{"CPU": {"CPU_RUNTIME_CACHE_CAPACITY": "64"}}'
    ),
    environment=("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64"),
    since=24,
    misfit="the session does not use OpenVINO, or has a load_config of its own",
)
TRIM = Change("trim", "malloc gives its free pages back to the system")
# Setting the threshold at all stops glibc from raising it, up to 32 MB, each time a mapped block is freed.
# Its usual 128 kB would leave the weights of small layers in the heap.
MMAP_THRESHOLD = Change(
    "mmap-threshold",
    "malloc unmaps each block of 32 kB or more when it is freed",
    environment=("MALLOC_MMAP_THRESHOLD_", "32768"),
)
ONE_HEAP = Change("one-heap", "all threads share one heap of malloc", environment=("MALLOC_ARENA_MAX", "1"))

# By the names that --apply takes.
SETTINGS = {
    change.name: change
    for change in (
        NO_PATTERNS,
        SHRINKAGE,
        GPU_SHRINKAGE,
        NO_ARENA,
        EXACT_GROWTH,
        NO_PREPACKING,
        NO_FOLDING,
        ONE_THREAD,
        NO_MODEL_BYTES,
        SMALL_CACHES,
        TRIM,
        MMAP_THRESHOLD,
        ONE_HEAP,
    )
}


def together(changes: Iterable[Change]) -> tuple[Change, ...]:
    """Each setting once. A run has one entry for shrinkage, which lists all the arenas."""
    chosen, both = list(changes), {SHRINKAGE, GPU_SHRINKAGE}
    if both <= set(chosen):
        chosen = [_BOTH_SHRINKAGES if each in both else each for each in chosen]
    return tuple(dict.fromkeys(chosen))


class Applied(NamedTuple):
    """What --apply did with one setting: how many runs or sessions it changed, and how many it skipped."""

    change: Change
    changed: int
    skipped: int


def applied_text(applied: Applied, versions: Iterable[str]) -> str:
    """Says what --apply did. `versions` are those of the program's runtimes."""
    change, changed, skipped = applied
    done = ["set " + "=".join(change.environment)] if change.environment else []
    unit = "run" if change.run else "session"
    if change is TRIM:
        done.append(f"called malloc_trim {plural(changed, 'time')}")
    elif change.session_call or not change.environment:
        done.append(f"changed {plural(changed, unit)}")
    if skipped:
        is_too_old = not all(map(change.works_in, versions))
        why = f"it needs ONNX Runtime 1.{change.since}" if is_too_old else change.misfit
        done.append(f"skipped {plural(skipped, unit)}: {why}")
    return f"--apply {change.name} {', and '.join(done)}"
