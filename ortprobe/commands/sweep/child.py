"""Runs one of the sweep's probes in its child process, under limits that end a hang."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass

from ortprobe.commands.sweep import callbacks, model_probes
from ortprobe.commands.sweep.calls import probe_calls
from ortprobe.probes import catalog
from ortprobe.probes.child import as_step
from ortprobe.probes.fixture import Steps
from ortprobe.probes.settings import Settings
from ortprobe.runtime import Runtime
from ortprobe.system.child import change_limits, tell

# The sweep's own calls take milliseconds and wait for nothing outside the process.
_OWN_ASLEEP, _OWN_BUSY = 5, 10
# A user's provider may wait for a device, and a user's model may compute for as long as it likes.
_USERS_ASLEEP = 30

_PROBES = {**model_probes.AFTER_FEATURES, **model_probes.UNFIT_INPUTS, **callbacks.PROBES}


@dataclass(frozen=True)
class SweepSettings(Settings):
    """Also says what to run: a batch of `cases`, or else the sweep's or `check`'s probe of that `name`."""

    name: str = ""
    cases: tuple[str, ...] = ()
    under_valgrind: bool = False


def probe(ort: Runtime, settings: SweepSettings) -> Steps:
    is_own = not (settings.models or settings.provider or settings.libraries)
    if is_own:  # a user's paths may be relative
        os.chdir(tempfile.gettempdir())
    busy = _OWN_BUSY if is_own and not settings.under_valgrind else None
    change_limits(asleep=_OWN_ASLEEP if is_own else _USERS_ASLEEP, busy=busy)
    try:
        if settings.cases:
            yield from probe_calls(ort, settings.cases)
            return
        function = _PROBES.get(settings.name) or catalog.probe_function(settings.name)
        with as_step(function, settings.name, ort, settings) as step:

            def told_step() -> None:
                tell(("step",))
                step()

            yield told_step
    finally:
        change_limits(asleep=None, busy=None)
