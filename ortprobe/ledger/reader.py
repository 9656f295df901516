"""A ledger's header and counters, whether it is this process's or a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortprobe.contract import functions
from ortprobe.judge.evidence import Amount, Call, Group, Key, Misuse, Module, SessionUse, Site, Traits
from ortprobe.ledger import layout
from ortprobe.ledger.sites import ORIGIN_MASK, Log
from ortprobe.ledger.tables import EXCUSED, RETURNED, SITE_MASK, Tables
from ortprobe.report.data import RuntimeInfo


class Ledger:
    """`memory` holds the header and the log. Subclasses fetch the tables."""

    def __init__(self, memory: Any) -> None:
        self.header = np.frombuffer(memory, layout.LEDGER_HEADER, 1)[0]
        self.address: int = np.frombuffer(memory, np.uint8, 1).ctypes.data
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
        runtimes = self.header["runtimes"]
        return bool(runtimes["used"].any() or runtimes["refusal"].any() or self.has(layout.STATUS_OWN_CRASH))

    def runtimes(self) -> list[tuple[RuntimeInfo, bool, str | None]]:
        """Each runtime, whether it was called, and why it is not hooked."""
        text = self.log.text
        return [
            (RuntimeInfo(self.log.module(module).path, text(version) or "unknown"), bool(used), text(refusal))
            for module, version, refusal, used in self.header["runtimes"].tolist()
            if module
        ]

    def called(self) -> frozenset[str]:
        """The functions of the C API that have been called, by anyone."""
        flags = self.header["called"].tolist()
        return frozenset(name for name, flag in zip(functions(), flags, strict=False) if flag)

    def modules(self) -> list[Module]:
        return list(self.log.modules(int(self.header["log_used"])))

    def hooked(self) -> set[str]:
        """The functions of pairs that some library has imported or looked up."""
        return set(self.log.hooked(int(self.header["log_used"])))

    def totals(self) -> tuple[int, int]:
        """Live handles and heap bytes, without reading the tables."""
        young = self.header["young"]["record"]
        sizes = young["packed"][young["key"] != 0] & np.uint64(layout.BLOCK_LARGEST)
        handles, older = (int(self.header[table]["weight"].sum()) for table in ("handles", "blocks"))
        return handles, older + int(sizes.sum())

    def call_in_progress(self) -> str | None:
        """After a crash that was seen, the call of the thread that crashed. Otherwise any thread's."""
        if self.header["crash_signal"]:
            crashed = self.crashed_in()
            return crashed.outermost.function if crashed else None
        calls = Counter(self.header["threads"]["function"].tolist())
        del calls[0]
        return self.log.text(calls.most_common(1)[0][0]) if calls else None

    def crashed_in(self) -> Call | None:
        return self.log.call(int(self.header["crash_call"])) if self.header["crash_signal"] else None

    def crash_site(self) -> Site:
        """Shaped as a heap block's site is: native code that ran while a call was in progress."""
        frames = self.header["crash_frames"][: self.header["crash_depth"]].tolist()
        return Site("heap", None, call=self.crashed_in(), native=self.log.frames(frames))

    def ticks(self, sites: list[int]) -> list[int]:
        """Each site's count, with what threads have yet to flush."""
        counts = self.log.column("ticks", np.array(sites, np.int64))
        pending = self.header["threads"]["pending"]
        unflushed: Counter[int] = Counter()
        for site, ticks in pending[pending["ticks"] != 0].tolist():
            unflushed[site] += ticks
        return [count + unflushed[site] for site, count in zip(sites, counts.tolist(), strict=True)]

    def calls(self) -> int:
        """How many outermost API calls were made."""
        return sum(self.ticks([int(self.header["any_call"]), int(self.header["any_release"])]))

    def counters(self) -> dict[int, int]:
        """How many handles each site has made, and how often each misuse has happened."""
        newer, at = [], int(self.header["last_counted"])
        while at > (self._counted[-1] if self._counted else 0):
            newer.append(at)
            at = min(int(self.log.state(at)["previous"]), at - 1)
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
        id_ = key & SITE_MASK
        site, state = self.log.site(id_), self.log.state(id_)
        clock, freed_by = self.log.state(int(state["clock"])), int(state["freed_by"])
        live, peak = int(state["live_count"]), Amount(int(state["peak_count"]), int(state["peak_bytes"]))
        return Group(
            site,
            returned=bool(key & RETURNED),
            excused=bool(key & EXCUSED),
            calls=int(clock["ticks"]),
            threads=max(int(clock["tickers"]), 1),
            fibers=int(clock["fibers"]),
            peak=peak,
            freed_by="exit" if freed_by == layout.FREED_AT_EXIT else self.log.text(freed_by),
            freed_with=int(state["freed_with"]) or None,
            frees=bool(freed_by) or live < max(peak.number, int(state["ticks"])),
            collected=int(state["collected"]) / max(int(state["freed"]), 1),
        )

    def finalized(self) -> dict[Key, int]:
        """How many handles a garbage collector has released, for each site that has had any."""
        sites = np.array(list(self.counters()), np.int64)
        counts = self.log.column("finalized", sites)
        return dict(zip(sites[counts > 0].tolist(), counts[counts > 0].tolist(), strict=True))

    def exact_calls(self, key: Key) -> int:
        """How often the group's outermost call was made, with the calls that threads have yet to flush."""
        return self.ticks([int(self.log.state(key & SITE_MASK)["clock"])])[0]

    def column(self, field: str, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        """One member of the sites of many groups."""
        return self.log.column(field, keys & SITE_MASK)

    def traits(self, keys: NDArray[np.int64]) -> Traits:
        kinds, traits, *rest = (
            self.column(name, keys)
            for name in ("kind", "traits", "call", "owner", "freed_with", "peak_bytes")
        )
        return Traits(
            kinds == layout.SITE_HANDLE,
            kinds == layout.SITE_HEAP,
            kinds == layout.SITE_ARENA,
            kinds == layout.SITE_MAPPING,
            traits & layout.TRAIT_ONCE != 0,
            traits & layout.TRAIT_ARENA != 0,
            traits & layout.TRAIT_DEVICE != 0,
            *rest,
        )

    def call(self, id_: int) -> Call | None:
        return self.log.call(id_)

    def sites(self) -> NDArray[np.int64]:
        return self.log.site_ids(int(self.header["log_used"]))

    def session_records(self) -> dict[int, Any]:
        """Copies of the tracer's `session_record`s, by their keys."""
        return {int(~record["key"]): record for part in self.records("sessions") for record in part}

    def sessions(self) -> dict[int, SessionUse]:
        """By the origin of the call that made them."""
        shapes: Counter[int] = Counter()
        for key, record in self.session_records().items():
            shapes[key & ORIGIN_MASK] += int(record["distinct_shapes"])
        return {origin: SessionUse(count) for origin, count in shapes.items()}
