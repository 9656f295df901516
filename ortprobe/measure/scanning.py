"""Runs the scan for pointers: on this process, on one that is running, or on one that has ended."""

from __future__ import annotations

import os
import time
from contextlib import closing
from dataclasses import dataclass, field

from ortprobe.analysis.reachability import Reach, analyse
from ortprobe.model.snapshot import Snapshot
from ortprobe.tracer import Ledger
from ortprobe.tracer.ledger import layout
from ortprobe.tracer.memory.keeper import Keeper
from ortprobe.tracer.memory.pause import while_paused
from ortprobe.tracer.memory.process import ProcessMemory
from ortprobe.tracer.memory.scan import ScanError, Threads, scan


@dataclass(frozen=True)
class Scanned:
    """`refusal` says why there was no scan. `paused` is for how many seconds the process stood still."""

    reach: Reach = field(default_factory=Reach)
    refusal: str | None = None
    paused: float | None = None

    @property
    def notes(self) -> list[str]:
        return [
            f"the process's memory was not scanned, so nothing is known to be lost: {self.refusal}"
        ] * bool(self.refusal)


def _could_find_something(ledger: Ledger, live: Snapshot) -> bool:
    """False if all that is left is heap that ORT took once, which is never a finding."""
    traits = ledger.traits(live.keys)
    owners = [ledger.log.module(owner) for owner in set(traits.owners.tolist()) if owner]
    others = traits.is_handle.any() or traits.is_mapping.any() or not all(owner.runtime for owner in owners)
    return bool(others) or ledger.tables.made_repeatedly()


def _obstacle(ledger: Ledger) -> str | None:
    if ledger.has(layout.STATUS_SANITIZER):
        return "that is left to its sanitizer"
    return "recording had stopped" if ledger.has(layout.STATUS_STOPPED) else None


def scan_ended(ledger: Ledger, keeper: Keeper, live: Snapshot) -> Scanned:
    if not _could_find_something(ledger, live):
        return Scanned()
    if obstacle := _obstacle(ledger):
        return Scanned(refusal=obstacle)
    try:
        stack = int(ledger.header["exit_stack"])
        return Scanned(analyse(scan(ledger, keeper.memory(), Threads(stack_pointers=[stack])), ledger))
    except (ScanError, ProcessLookupError) as error:
        return Scanned(refusal=str(error))


def scan_self(ledger: Ledger) -> Scanned:
    """Other threads go on meanwhile, and one that moves the only pointer to a block can hide it."""
    if obstacle := _obstacle(ledger):
        return Scanned(refusal=obstacle)
    try:
        with closing(ProcessMemory(os.getpid())) as memory:
            return Scanned(analyse(scan(ledger, memory, Threads()), ledger))
    except (ScanError, OSError) as error:
        return Scanned(refusal=str(error))


def scan_running(ledger: Ledger, pid: int) -> tuple[Scanned, Snapshot]:
    """Stops the process for the scan. The snapshot is of the same moment."""
    if obstacle := _obstacle(ledger):
        return Scanned(refusal=obstacle), ledger.tables.snapshot()
    try:
        with closing(ProcessMemory(pid)) as memory:
            began = time.monotonic()
            graph, live = while_paused(
                pid, lambda threads: (scan(ledger, memory, threads), ledger.tables.snapshot())
            )
            paused = time.monotonic() - began
        return Scanned(analyse(graph, ledger), paused=paused), live
    except ScanError as error:
        return Scanned(refusal=str(error)), ledger.tables.snapshot()
    except OSError as error:
        return Scanned(refusal=f"it cannot be read ({error.strerror})"), ledger.tables.snapshot()
