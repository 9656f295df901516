"""Names for the probes of users' scripts, and the choice among them by --only."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from ortprobe.errors import UsageError
from ortprobe.probes.runner.tasks import PREFIX, Probe

if TYPE_CHECKING:
    from ortprobe.probes.settings import Settings


def name_probes(functions: Mapping[Path, Sequence[str]], settings: Settings) -> list[Probe]:
    """`probe_many_runs` is "many-runs", or "script.py:many-runs" if another script has that name too."""
    probes = [
        Probe(_short_name(function), script, function, settings)
        for script, names in functions.items()
        for function in names
    ]
    uses = Counter(probe.name for probe in probes)
    file_names = Counter(script.name for script in functions)

    def label(script: Path) -> str:
        return script.name if file_names[script.name] == 1 else os.path.relpath(script)

    return [
        dataclasses.replace(probe, name=f"{label(Path(probe.source))}:{probe.name}")
        if uses[probe.name] > 1
        else probe
        for probe in probes
    ]


def select(probes: Sequence[Probe], only: Sequence[str]) -> list[Probe]:
    """The probes that any pattern matches, in their own order. A pattern that matches none is an error."""
    for pattern in only:
        if not any(_matches(probe, pattern) for probe in probes):
            names = [probe.name for probe in probes]
            listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
            raise UsageError(f"no probe matches --only {pattern}", f"the probes are: {listed}")
    return [probe for probe in probes if not only or any(_matches(probe, pattern) for pattern in only)]


def _short_name(function: str) -> str:
    return (function.removeprefix(PREFIX) or function).replace("_", "-")


def _matches(probe: Probe, pattern: str) -> bool:
    names = [_short_name(probe.function), probe.function]
    if ":" in pattern:
        names = [probe.name, *(f"{Path(probe.source).name}:{name}" for name in names)]
    names = [name.replace("_", "-") for name in names]
    pattern = pattern.replace("_", "-")
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)
