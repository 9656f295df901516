"""Runs the scan for pointers: on this process, on one that is running, or on one that has ended."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from ortprobe.judge.evidence import Ids, Key, among
from ortprobe.judge.reachability import Graph, Reach, analyse, count_each, reachable_nodes
from ortprobe.judge.verdict import is_lost_once_by_runtime, is_worth_a_scan
from ortprobe.ledger import layout
from ortprobe.ledger.file import LedgerFile
from ortprobe.ledger.keeper import Keeper
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.scan import ScanError, scan
from ortprobe.system import linux
from ortprobe.system.glibc_heap import GlibcHeap, other_malloc
from ortprobe.system.process import ProcessMemory

# A block in a running process counts as missed once this many readings in a row have not reached it. A
# collector that moves young objects can hide one from two or three readings, but not for as long as this.
READINGS = 4


@dataclass(frozen=True)
class Scanned:
    """What a scan found. `refusal` says why there was none, and `unread_threads` whose registers it lacks.

    `doubt` says why it may have missed what is lost.
    """

    reach: Reach = field(default_factory=Reach)
    refusal: str | None = None
    unread_threads: int = 0
    doubt: str | None = None

    @property
    def notes(self) -> list[str]:
        if self.refusal:
            return [f"the process's memory was not scanned, so nothing is known to be lost: {self.refusal}"]
        return []


def _check_can_scan(ledger: Ledger) -> None:
    if ledger.has(layout.STATUS_SANITIZER):
        raise ScanError("that is left to its sanitizer")
    if ledger.has(layout.STATUS_STOPPED):
        raise ScanError("recording had stopped")


def _doubt(memory: ProcessMemory) -> str | None:
    if GlibcHeap(memory).known or other_malloc(memory.mappings()):
        return None
    return (
        "its malloc is not laid out as any that ortprobe knows, so a pointer in freed memory may hide a leak"
    )


def _refusal(error: Exception) -> Scanned:
    return Scanned(
        refusal=f"it cannot be read ({error.strerror or error})" if isinstance(error, OSError) else str(error)
    )


def scan_self(ledger: Ledger) -> Scanned:
    """Scans this process. Its other threads go on meanwhile, and one that moves a pointer can hide it."""
    try:
        _check_can_scan(ledger)
        with closing(ProcessMemory(os.getpid())) as memory:
            return Scanned(doubt=_doubt(memory), reach=analyse(scan(ledger, memory), ledger))
    except (ScanError, OSError) as error:
        return _refusal(error)


class Scanner:
    """Scans another process, as often as it is asked to. It never stops that process."""

    def __init__(self, ledger: LedgerFile, keeper: Keeper) -> None:
        self._ledger, self._keeper = ledger, keeper
        # The handles that Python held as it began to shut down.
        self._held: Ids = np.zeros(0, np.int64)
        # The blocks that the latest reading missed, in ascending order, and how many in a row have.
        self._missed: Ids = np.zeros(0, np.int64)
        self._misses: Ids = np.zeros(0, np.int64)

    def _read(self, *, alive: bool) -> Graph:
        _check_can_scan(self._ledger)
        return scan(self._ledger, self._keeper.memory(alive=alive)).with_roots(self._held)

    def note_held_handles(self) -> None:
        """Remembers the handles that can be reached now, so that no later scan calls them lost."""
        live = self._ledger.tables.snapshot(handles_only=True)
        if not all(self._ledger.group(key).site.is_python_object for key in live):
            with suppress(ScanError, OSError):
                graph = self._read(alive=True)
                self._held = graph.nodes.ids[reachable_nodes(graph) & (graph.nodes.handles != 0)]

    def is_worth_a_scan(self) -> bool:
        """Whether a process that has ended has left anything that a scan could call lost."""
        tables = self._ledger.tables
        return is_worth_a_scan(self._ledger, tables.snapshot(), made_repeatedly=tables.made_repeatedly)

    def at_rest(self, *, alive: bool = False) -> Scanned:
        """Scans a process that has ended, or that is `alive` and has stopped all of its threads."""
        try:
            doubt = _doubt(self._keeper.memory(alive=alive))
            return Scanned(analyse(self._read(alive=alive), self._ledger), doubt=doubt)
        except (ScanError, OSError) as error:
            return _refusal(error)

    def running(self, *, waiting_threads: int = 0) -> Scanned:
        """Scans a process that runs.

        `waiting_threads` of its threads have put their registers on their stacks.
        """
        try:
            clocks = self._ledger.header["threads"]["clock"].copy()
            doubt, reach = _doubt(self._keeper.memory(alive=True)), self._until_sure()
            # A thread saves its registers at each API call, and ORT's own threads hold nothing of the
            # caller's.
            saved = int((self._ledger.header["threads"]["clock"] != clocks).sum()) + waiting_threads
            threads = (
                int(linux.status_field(self._ledger.pid, "Threads") or 1) - self._ledger.tables.pool_threads()
            )
            return Scanned(reach, unread_threads=max(threads - saved, 0), doubt=doubt)
        except (ScanError, OSError) as error:
            return _refusal(error)

    def _until_sure(self) -> Reach:
        """Reads the memory again and again, until each loss has been confirmed or refuted."""
        found_again: Counter[Key] = Counter()
        for reading in range(1, READINGS + 1):
            ran_before = linux.cpu_time(self._ledger.pid)
            graph = self._read(alive=True)
            stood_still = ran_before is not None and linux.cpu_time(self._ledger.pid) == ran_before
            ids, members, missed = graph.nodes.ids, graph.nodes.members, ~reachable_nodes(graph)
            found_again.update(count_each(members[~missed & among(ids, self._missed)]))
            misses = self._count_misses(ids[missed], READINGS if stood_still else 1)
            confirmed = count_each(members[missed][misses >= READINGS])
            suspects = set(members[missed][misses >= reading].tolist()) - confirmed.keys()
            reach = analyse(graph, self._ledger)
            del graph, ids, members
            doubtful = suspects & reach.losses.keys()
            if all(
                is_lost_once_by_runtime(self._ledger.group(key).site, reach.losses[key]) for key in doubtful
            ):
                break
        losses = {
            key: loss._replace(confirmed=confirmed.get(key, 0), found_again=found_again[key])
            for key, loss in reach.losses.items()
        }
        return replace(reach, losses=losses)

    def _count_misses(self, missed: Ids, worth: int) -> Ids:
        """For each of these blocks, how many readings in a row have now missed it."""
        earlier = np.append(self._misses, 0)[self._missed.searchsorted(missed)] * among(missed, self._missed)
        misses, order = earlier + worth, np.argsort(missed)
        self._missed, self._misses = missed[order], misses[order]
        return np.asarray(misses)
