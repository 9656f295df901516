"""Runs the scan for pointers: on this process, on one that is running, or on one that has ended."""

from __future__ import annotations

import os
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ortprobe.judge.evidence import Snapshot
from ortprobe.judge.reachability import Graph, Reach, analyse
from ortprobe.judge.verdict import is_worth_a_scan
from ortprobe.ledger import Ledger, LedgerFile, layout
from ortprobe.ledger.frozen import FrozenLedger
from ortprobe.ledger.keeper import Keeper
from ortprobe.ledger.pause import while_paused
from ortprobe.ledger.scan import ScanError, Threads, scan
from ortprobe.system.process import ProcessMemory


@dataclass(frozen=True)
class Scanned:
    """`refusal` says why there was no scan. `paused` is for how many seconds the process stood still.

    `in_place`: there was no room for a copy of its memory, so it stood still for the whole search.
    """

    reach: Reach = field(default_factory=Reach)
    refusal: str | None = None
    paused: float | None = None
    in_place: bool = False

    @property
    def notes(self) -> list[str]:
        if self.refusal:
            return [f"the process's memory was not scanned, so nothing is known to be lost: {self.refusal}"]
        why = ", because there was no room for a copy of its memory" if self.in_place else ""
        return (
            [] if self.paused is None else [f"the process was paused for {self.paused * 1000:,.0f} ms{why}"]
        )


def _obstacle(ledger: Ledger) -> str | None:
    if ledger.has(layout.STATUS_SANITIZER):
        return "that is left to its sanitizer"
    return "recording had stopped" if ledger.has(layout.STATUS_STOPPED) else None


def scan_ended(ledger: Ledger, keeper: Keeper, live: Snapshot) -> Scanned:
    if not is_worth_a_scan(ledger, live, made_repeatedly=ledger.tables.made_repeatedly):
        return Scanned()
    if obstacle := _obstacle(ledger):
        return Scanned(refusal=obstacle)
    try:
        threads = Threads(stack_pointers=[int(ledger.header["exit_stack"])])
        graph = scan(ledger, keeper.memory(), threads)
        if np.any(graph.nodes.handles[~graph.roots]):
            with suppress(ScanError, ProcessLookupError), closing(keeper.before_shutdown()) as earlier:
                graph = graph.with_handles_held_in(scan(ledger, earlier.memory(), threads))
        return Scanned(analyse(graph, ledger))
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


def _is_mapped(ledger: LedgerFile) -> bool:
    """After an exec, all that the ledger holds would look lost."""
    return os.fsencode(ledger.path.name) in Path(f"/proc/{ledger.pid}/maps").read_bytes()


def scan_running(ledger: LedgerFile) -> tuple[Scanned, LedgerFile]:
    """Stops the process while its memory is copied. Also gives its ledger as of that same moment."""
    from ortprobe.ledger.memory_copy import MemoryCopy

    if obstacle := _obstacle(ledger):
        return Scanned(refusal=obstacle), ledger

    def capture(threads: Threads) -> tuple[LedgerFile, Threads, Graph | None]:
        if not _is_mapped(ledger):
            raise ScanError("it has replaced its program")
        frozen = FrozenLedger(ledger)
        return frozen, threads, None if memory.take() else scan(frozen, memory, threads)

    try:
        with closing(MemoryCopy(ledger.pid)) as memory:
            memory.make_room()
            began = time.monotonic()
            frozen, threads, in_place = while_paused(ledger.pid, capture)
            paused = time.monotonic() - began
            graph = in_place or scan(frozen, memory, threads)
        return Scanned(analyse(graph, frozen), paused=paused, in_place=in_place is not None), frozen
    except ScanError as error:
        return Scanned(refusal=str(error)), ledger
    except OSError as error:
        return Scanned(refusal=f"it cannot be read ({error.strerror})"), ledger
