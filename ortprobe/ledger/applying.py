"""Tells the tracers that use a folder which settings to apply, and reads what came of that.

native/apply/plan.c is the other side.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ortprobe import contract
from ortprobe.report.changes import EXACT_GROWTH, NO_MODEL_BYTES, TRIM, Applied, Call, Change
from ortprobe.report.setting_lines import code_at
from ortprobe.system.temporary import needing_room

# The file `outcome` has the counts, and then the figures of each measured process.
MOST_SETTINGS, _MOST_MEASURED, _RING = 16, 64, 128
_COUNTS, _FIGURES = struct.Struct(f"={2 * MOST_SETTINGS}Q8x"), struct.Struct(f"={8 + _RING}Q")


class Figures(NamedTuple):
    """What one process's runs took. `idle` is its RSS between them, in the later half of the pauses."""

    pid: int
    sessions: int
    loaded: int
    peak: int
    seconds_per_run: float
    idle: list[int]


@needing_room()
def apply_settings(
    directory: Path, changes: Sequence[Change], environ: Mapping[str, str], *, measure: bool = False
) -> dict[str, str]:
    """Writes the plan, and returns the environment with the settings' variables.

    With `measure`, the tracer also times the runs, and keeps no ledger of the heap.
    """
    if changes or measure:
        script = Path(__file__).with_name("apply_script.py").read_text(encoding="utf-8")
        rows = [_for_python(number, change) for number, change in enumerate(changes)]
        for name, data, mode in (
            ("settings", "\n".join([*map(_for_c, changes), *"m" * measure]).encode(), 0o644),
            ("settings.py", f"{script}\ninstall(TRACER, {rows!r})\n".encode(), 0o644),
            ("outcome", bytes(_COUNTS.size + _MOST_MEASURED * _FIGURES.size), 0o666),
        ):
            (directory / name).write_bytes(data)
            (directory / name).chmod(mode)  # for workers that give up root
    return {**environ, **dict(change.environment for change in changes if change.environment)}


def read_applied(directory: Path, changes: Sequence[Change]) -> list[Applied]:
    """What was done with each setting, in all processes together."""
    counts = _COUNTS.unpack_from((directory / "outcome").read_bytes()) if changes else ()
    return list(map(Applied, changes, counts[MOST_SETTINGS:], counts))


def read_figures(directory: Path) -> list[Figures]:
    """The figures of each process that has run a session."""
    found = []
    for row in _FIGURES.iter_unpack((directory / "outcome").read_bytes()[_COUNTS.size :]):
        pid, sessions, loaded, peak, _, runs, nanoseconds, pauses, *ring = row
        if runs:
            idle = [ring[index % _RING] for index in range(max(pauses // 2, pauses - _RING), pauses)]
            found.append(Figures(pid, sessions, loaded, peak, nanoseconds / runs / 1e9, idle or [peak]))
    return found


def _for_c(change: Change) -> str:
    """A line of a letter from native/apply/plan.h, a version, a slot, a number, a key and a value."""
    call = change.run or change.session_call
    if not call:
        return "t" if change is TRIM else "-"
    action = "r" if change.run else "a" if change is EXACT_GROWTH else "s"
    arguments = (0, *call.arguments) if _entry(call) else call.arguments
    return "\t".join(map(str, (action, change.since, contract.functions()[call.function].slot, *arguments)))


def _entry(call: Call | None) -> tuple[str | int, ...] | None:
    return call.arguments if call and call.function.endswith("ConfigEntry") else None


def _for_python(number: int, change: Change) -> dict[str, Any]:
    kinds = {TRIM: "trim", NO_MODEL_BYTES: "model-bytes"}
    return {
        "number": number,
        "kind": "run" if change.run else "session" if change.session_call else kinds.get(change),
        "since": change.since,
        "entry": _entry(change.run or change.session),
        "provider_option": change.provider_option and tuple(change.provider_option),
        "start": "\n".join(code_at("start", [change], "python")),
        "assignments": "\n".join(
            code for code in code_at("session-options", [change], "python") if " = " in code
        ),
    }
