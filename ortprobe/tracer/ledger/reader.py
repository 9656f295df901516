"""A ledger's header and counters, whether it is this process's or a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortprobe.model.report import RuntimeInfo
from ortprobe.model.snapshot import Call, Group, Key, Misuse, Site
from ortprobe.tracer.ledger import layout
from ortprobe.tracer.ledger.sites import Log
from ortprobe.tracer.ledger.tables import EXCUSED, RETURNED, SITE_MASK, Tables


class Ledger:
    """`memory` holds the header and the log. Subclasses fetch the tables."""

    def __init__(self, memory: Any) -> None:
        self.header = np.frombuffer(memory, layout.HEADER, 1)[0]
        self.log = Log(memory, self.header["types"])
        self._counted: list[int] = []

    def records(self, table: str) -> Iterator[NDArray[Any]]:
        """A table's records, in one or more parts."""
        raise NotImplementedError

    @property
    def tables(self) -> Tables:
        # Not kept: a reference cycle would hold the files of ended processes open.
        return Tables(self.log, self.records)

    def has(self, status: int) -> bool:
        return bool(self.header["status"] & status)

    @property
    def full(self) -> bool:
        return self.has(layout.STATUS_FULL)

    @property
    def finished(self) -> bool:
        """Whether the process has run its exit handlers."""
        return self.has(layout.STATUS_FINISHED)

    @property
    def used(self) -> bool:
        """Whether any ORT was called, or could not be watched."""
        return bool(self.header["runtimes"][:, 2:].any())

    def runtimes(self) -> list[tuple[RuntimeInfo, bool, str | None]]:
        """Each runtime, whether it was called, and why it is not hooked."""
        text = self.log.text
        return [
            (RuntimeInfo(self.log.module(module).path, text(version) or "unknown"), bool(used), text(refusal))
            for module, version, refusal, used in self.header["runtimes"].tolist()
            if module
        ]

    def totals(self) -> tuple[int, int]:
        """Live handles and heap bytes, without reading the tables."""
        young = self.header["young"]["record"]
        sizes = young["packed"][young["key"] != 0] & np.uint64((1 << layout.BLOCK_SIZE_BITS) - 1)
        handles, older = (int(self.header[table]["weight"].sum()) for table in ("handles", "blocks"))
        return handles, older + int(sizes.sum())

    def call_in_progress(self) -> str | None:
        crashed = self.crashed_in()
        if crashed or (self.header["crash_signal"] and not self.header["threads"]["function"].any()):
            return crashed.outermost.function if crashed else None
        functions = Counter(self.header["threads"]["function"].tolist())
        del functions[0]
        return self.log.text(functions.most_common(1)[0][0]) if functions else None

    def crashed_in(self) -> Call | None:
        return self.log.call(int(self.header["crash_call"])) if self.header["crash_signal"] else None

    def crash_site(self) -> Site:
        """Shaped as a heap block's site is: native code that ran while a call was in progress."""
        frames = self.header["crash_frames"][: self.header["crash_depth"]].tolist()
        return Site("heap", None, call=self.crashed_in(), native=self.log.frames(frames))

    def ticks(self, sites: list[int]) -> list[int]:
        """Each site's count, with what threads have yet to hand in."""
        counts = self.log.column("ticks", np.array(sites, np.int64))
        pending = self.header["threads"]["pending"]
        owed: Counter[int] = Counter()
        for site, ticks in pending[pending[..., 1] != 0].tolist():
            owed[site & ~layout.PENDING_DUE] += ticks
        return [count + owed[site] for site, count in zip(sites, counts.tolist(), strict=True)]

    def calls(self) -> int:
        """How many outermost API calls were made."""
        return self.ticks([int(self.header["any_call"])])[0]

    def counters(self) -> dict[int, int]:
        """How many handles each site has made, and how often each misuse has happened."""
        newer, at = [], int(self.header["last_counted"])
        while at > (self._counted[-1] if self._counted else 0):
            newer.append(at)
            at = min(self.log.state(at).previous, at - 1)
        self._counted = self._counted + newer[::-1]
        counted = self._counted
        return dict(zip(counted, self.ticks(counted), strict=True))

    def activity(self, since: dict[int, int] | None = None) -> tuple[list[tuple[Site, int]], list[Misuse]]:
        """The handles made, by site, and the misuses, since an earlier `counters()`."""
        made, misuses = [], []
        for site, now in self.counters().items():
            count = now - (since or {}).get(site, 0)
            if count > 0 and self.log.identity(site).kind == layout.SITE_HANDLE:
                made.append((self.log.site(site), count))
            elif count > 0 and (misuse := self.log.misuse(site, count)):
                misuses.append(misuse)
        return made, misuses

    def group(self, key: Key) -> Group:
        site, excused = key & SITE_MASK, bool(key & EXCUSED)
        clock = self.log.state(self.log.state(site).clock)
        return Group(
            self.log.site(site),
            bool(key & RETURNED),
            clock.ticks,
            None if excused else self.log.batch(site),
            excused,
            max(clock.tickers, 1),
            clock.active_at,
        )

    def exact_calls(self, keys: list[Key]) -> dict[Key, int]:
        """Each group's clock with the calls that threads have yet to hand in, which date no resource."""
        clocks = [self.log.state(key & SITE_MASK).clock for key in keys]
        return {key: max(calls, 1) for key, calls in zip(keys, self.ticks(clocks), strict=True)}

    def keys_with_batches(self) -> list[Key]:
        """The groups whose late batch was made over several calls, or was one of ever larger ones."""
        return [site for site, s in self.log.states() if s.late_births.bit_count() > 1 or s.late_rises > 0]

    def calls_by_origin(self) -> Counter[int]:
        """How many outermost calls made something, for each function and stack, whatever they worked on."""
        calls: Counter[int] = Counter()
        for site, state in self.log.states():
            if state.clock == site:
                calls[state.origin] += state.ticks
        return calls
