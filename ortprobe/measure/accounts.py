"""Splits a process's resident memory into the named parts, and ORT's share among the sessions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ortprobe import contract
from ortprobe.judge.evidence import Ids, Site, Snapshot, among
from ortprobe.judge.rising import RISES
from ortprobe.ledger import layout
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.sites import ORIGIN_MASK
from ortprobe.measure.earlier import EarlierReader
from ortprobe.measure.reading import Earlier, Reading, SessionBytes
from ortprobe.measure.residency import Residency, ResidencyReader
from ortprobe.report.memory import PARTS, Usage
from ortprobe.state import balanced
from ortprobe.system.process import ProcessMemory

# malloc's header, and its rounding on average.
_OVERHEAD = 16
# An arena hands out no less than this.
_SMALLEST_BUFFER = 256
# A pool has a queue of about half this for each thread. What a load takes beyond that is something else.
_MOST_FOR_A_THREAD = 128 << 10


class Role(NamedTuple):
    """What a call does for the sessions with this `key`. The key of a load has no model's number."""

    key: int = 0
    loads: bool = False


class _Sums(NamedTuple):
    """What the calls with one role have."""

    heap: int
    buffers: int
    regions: int
    tables: int
    mapped: int
    shrinkable: int
    small_regions: int


def role_of(ledger: Ledger, call_id: int) -> Role:
    while call_id and (outer := ledger.log.identity(call_id).call):
        call_id = outer
    if not (call := ledger.call(call_id)):
        return Role()
    if call.is_run or call.function.endswith("initialize_session"):
        subject = ledger.log.identity(call_id).subject
        return Role(subject, not call.is_run)
    loads = call.function == "InferenceSession.__init__" or call.function in contract.session_makers()
    return Role(call.origin, True) if loads else Role()


def is_providers(site: Site) -> bool:
    """Whether ORT or one of its libraries took this block of a device."""
    return bool((owner := site.owner) and owner.owned and not owner.program)


class Accounts:
    def __init__(self, ledger: Ledger, memory: ProcessMemory) -> None:
        self._ledger = ledger
        self.residency = ResidencyReader(ledger, memory)
        self.earlier = EarlierReader(ledger, memory)
        self._role_of = cache(lambda call: role_of(ledger, call))
        self.latest: Residency | None = None
        # Kept, because a noted moment is split when the memory may be closed.
        self._latest_earlier = Earlier()

    def read(self, at: float, *, has_ended: bool = False) -> Reading:
        """Raises OSError if the memory has gone. Once the process `has_ended`, its keeper has the memory."""
        ledger, sites = self._ledger, self._ledger.sites()
        numbers, sizes, kinds = (ledger.column(name, sites) for name in ("live_count", "live_bytes", "kind"))
        records, is_loading = ledger.session_records(), bool(ledger.header["loads"])
        busy = sites[(kinds == layout.SITE_CALL) & (sizes > 0)]
        residency = self.latest = self.residency.read(busy, has_ended=has_ended)
        sizes = np.where(_is_measured(ledger, sites), _column(sites, residency.sites), sizes)
        alive = {key: int(record["alive"]) for key, record in records.items()}
        self._latest_earlier = self.earlier.read(records)
        reading = self._split(Snapshot(sites, numbers, sizes), records, alive, residency, at)
        return replace(reading, is_loading=is_loading and not _loading_is_work(records))

    def noted(self, moment: int, at: float, near: Residency) -> Reading | None:
        """A moment that the tracer has noted. What it cannot measure is taken from a `near` reading."""
        ledger, sites = self._ledger, self._ledger.sites()
        rss, files, ledger_bytes, free, loads = ledger.header["moments"][moment].item()
        if not rss:
            return None
        numbers, sizes = ledger.log.noted(moment, sites)
        kinds, records = ledger.column("kind", sites), ledger.session_records()
        sizes[kinds == layout.SITE_MAPPING] = 0
        shared = min(int(sizes[kinds == layout.SITE_SHARED].sum()), files)
        # What was free at another time may have been in use at this one.
        in_use = sizes[among(kinds, (layout.SITE_HEAP, layout.SITE_APPLICATION))].sum()
        room = max(rss - files - int(in_use) - (self.base() or {}).get("application", 0), 0)
        free = free if moment == layout.MOMENT_READY else min(near.malloc_free or 0, room)
        residency = Residency(
            rss,
            files,
            ledger_bytes,
            None if near.malloc_free is None else free,
            near.scratch,
            near.stack,
            shared,
            near.managed,
            min(near.shared_managed, files - shared),
        )
        alive = {key: int(record["noted_alive"][moment]) for key, record in records.items()}
        reading = self._split(Snapshot(sites, numbers, sizes), records, alive, residency, at)
        return replace(reading, is_loading=bool(loads) and not _loading_is_work(records))

    def base(self) -> dict[str, int] | None:
        """The parts as ORT was loaded."""
        rss, files, ledger_bytes, *_ = self._ledger.header["beginning"].item()
        return {"application": rss - files, "files": max(files - ledger_bytes, 0)} if rss else None

    def _split(
        self,
        live: Snapshot,
        records: Mapping[int, Any],
        alive: Mapping[int, int],
        residency: Residency,
        at: float,
    ) -> Reading:
        """The sizes of the measured sites in `live` are resident ones."""
        ledger, rows = self._ledger, (live.numbers > 0) | (live.sizes > 0)
        device = self._device(
            Snapshot(live.keys[rows], live.numbers[rows], live.sizes[rows]), alive, residency
        )
        rows &= ledger.column("traits", live.keys) & layout.TRAIT_DEVICE == 0
        keys, numbers, sizes = live.keys[rows], live.numbers[rows], live.sizes[rows]
        traits = ledger.traits(keys)
        is_region = ledger.column("traits", keys) & layout.TRAIT_REGION != 0
        own = [owner for owner in set(traits.owners.tolist()) if owner and not ledger.log.module(owner).owned]
        is_heap = traits.is_heap & ~is_region
        is_orts = is_heap & ~((traits.calls == 0) & among(traits.owners, own))
        sizes = sizes + _OVERHEAD * numbers * is_heap
        sizes = np.maximum(sizes, _SMALLEST_BUFFER * numbers * traits.is_buffer)
        columns = (
            sizes * (is_orts & ~traits.once & ~traits.of_arena),
            sizes * traits.is_buffer,
            sizes * is_region,
            sizes * (is_orts & traits.of_arena),
            sizes * traits.is_mapping,
            _column(keys, residency.shrinkable),
            _column(keys, residency.small_regions),
        )
        sums = self._by_role(traits.calls, columns)
        sessions = _sessions(sums, records, alive, residency.stack)
        earlier = self._latest_earlier
        earlier_heap = earlier.add_to(sessions)
        _fit_into_arenas(sessions)

        def total(name: str) -> int:
            return sum(getattr(session, name) for session in sessions.values())

        heap_weights = total("weights") - total("mapped_weights") - total("arena_weights")
        files = residency.files - total("mapped_weights") - residency.shared_memory - residency.shared_managed
        # A block that was never written to is not resident, so each part gets no more than is left.
        known = {
            "files": max(files, 0) + residency.scratch,
            "shared-memory": residency.shared_memory,
            "weights": total("weights"),
            "arena-used": total("arena_used"),
            "arena-free": total("arena_free"),
            "managed-heap": residency.managed,
            "allocator-free": residency.malloc_free or 0,
            "ort-heap": int(sizes[is_orts].sum())
            + earlier_heap
            - heap_weights
            + residency.stack * total("threads"),
        }
        is_placed = residency.malloc_free is not None and not earlier.notes
        parts = balanced(residency.rss, known, "application" if is_placed else "other")
        ours = min(residency.ledger + residency.scratch, parts["files"])
        kept = ~is_region & ~traits.is_mapping & ~(is_heap & traits.of_arena)
        sites = Snapshot(keys[kept], numbers[kept], sizes[kept])
        usage = Usage(residency.rss, parts, at, ours)
        return Reading(usage, sessions, sites, device=device, earlier=earlier)

    def _device(self, live: Snapshot, alive: Mapping[int, int], residency: Residency) -> Reading | None:
        """Splits the memory on GPUs in the same way. All that has been taken there counts."""
        ledger, keys = self._ledger, live.keys
        traits, kinds = ledger.traits(keys), ledger.column("kind", keys)
        on_device = traits.on_device & (kinds != layout.SITE_CALL)
        sizes = live.sizes * on_device
        if not (taken := int(sizes[traits.is_handle].sum())):
            return None
        is_region, is_block = traits.of_arena & on_device, traits.is_handle & ~traits.of_arena & on_device
        is_orts = np.zeros(len(keys), bool)
        is_orts[is_block] = [is_providers(ledger.log.site(key)) for key in keys[is_block].tolist()]
        nothing, shrinkable = 0 * sizes, _column(keys, residency.shrinkable) * on_device
        columns = (sizes * is_orts, sizes * traits.is_buffer, sizes * is_region, nothing, nothing)
        sessions = _device_sessions(self._by_role(traits.calls, (*columns, shrinkable, nothing)), alive)
        _fit_into_arenas(sessions)
        parts = dict.fromkeys(PARTS, 0) | {
            part: sum(getattr(session, part.replace("-", "_")) for session in sessions.values())
            for part in ("weights", "arena-used", "arena-free")
        }
        parts["application"] = int(sizes[is_block & ~is_orts].sum())
        parts["ort-heap"] = max(taken - sum(parts.values()), 0)
        # The handles count the outputs, and the calls have what their runs in progress have in use.
        is_call = kinds == layout.SITE_CALL
        kept = (on_device | traits.is_handle | is_call) & ~traits.of_arena
        sites = Snapshot(keys[kept], live.numbers[kept], np.where(is_call, live.sizes, sizes)[kept])
        return Reading(Usage(taken, parts), sessions, sites, on_device=True)

    def _by_role(self, calls: Ids, columns: tuple[Ids, ...]) -> dict[Role, _Sums]:
        distinct, index = np.unique(calls, return_inverse=True)
        rows = np.stack([np.bincount(index, column, len(distinct)) for column in columns], axis=1)
        sums: dict[Role, Any] = defaultdict(int)
        for call, row in zip(distinct.tolist(), rows.astype(np.int64), strict=True):
            sums[self._role_of(call)] += row
        return {role: _Sums(*row.tolist()) for role, row in sums.items()}


def _loading_is_work(records: Mapping[int, Any]) -> bool:
    """Whether sessions come and go. A peak during a load is then one of the work, and not of starting up."""
    return any(int(record["made"]) - int(record["most_alive"]) >= RISES for record in records.values())


def _is_measured(ledger: Ledger, sites: Ids) -> Any:
    kinds = (layout.SITE_MAPPING, layout.SITE_APPLICATION, layout.SITE_SHARED)
    return among(ledger.column("kind", sites), kinds) | (
        ledger.column("traits", sites) & layout.TRAIT_REGION != 0
    )


def _column(sites: Ids, by_site: Mapping[int, int]) -> Ids:
    column, known = np.zeros(len(sites), np.int64), among(sites, list(by_site))
    column[known] = [by_site[site] for site in sites[known].tolist()]
    return column


def _sessions(
    sums: Mapping[Role, _Sums], records: Mapping[int, Any], alive: Mapping[int, int], stack: int
) -> dict[int, SessionBytes]:
    """Each `arena_free` is at first all of the regions."""
    sessions: dict[int, SessionBytes] = defaultdict(SessionBytes)
    by_origin: dict[int, list[int]] = defaultdict(list)
    for key in records:
        sessions[key].alive = alive[key]
        by_origin[key & ORIGIN_MASK].append(key)
    for role, amounts in sums.items():
        if role.loads:
            keys = by_origin[role.key]
            shares = _share_load(amounts, {key: (sessions[key], records[key]) for key in keys}, stack)
        else:
            sessions[role.key].buffers += amounts.buffers
            shares = {role.key: 1.0}
        for key, share in shares.items():
            session = sessions[key]
            session.arena_free += int(share * amounts.regions)
            session.load_regions += int(share * amounts.regions) * role.loads
            session.arena_tables += int(share * amounts.tables)
            session.shrinkable += int(share * amounts.shrinkable)
            session.small_regions += int(share * amounts.small_regions)
    return dict(sessions)


def _device_sessions(sums: Mapping[Role, _Sums], alive: Mapping[int, int]) -> dict[int, SessionBytes]:
    """Each `arena_free` is at first all of the regions. What loading has left on a device is weights."""
    sessions = defaultdict(SessionBytes, {key: SessionBytes(alive=count) for key, count in alive.items()})
    # A binding's calls name no session, so they count with the one that has most there.
    runs = {role.key: amounts.regions + amounts.buffers for role, amounts in sums.items() if not role.loads}
    busiest = max(alive, key=lambda key: runs.get(key, 0), default=0)
    for role, amounts in sums.items():
        keys = [key for key in alive if role.loads and key & ORIGIN_MASK == role.key] or [role.key or busiest]
        counts = [alive.get(key, 0) + 1e-9 for key in keys]  # equal shares, if none is alive
        for key, count in zip(keys, counts, strict=True):
            session, share = sessions[key], count / sum(counts)
            session.arena_free += round(share * amounts.regions)
            session.shrinkable += round(share * amounts.shrinkable)
            if role.loads:
                session.arena_weights += round(share * amounts.buffers)
                session.weights += round(share * (amounts.buffers + amounts.heap))
            else:
                session.buffers += amounts.buffers
    return dict(sessions)


def _share_load(
    amounts: _Sums, models: Mapping[int, tuple[SessionBytes, Any]], stack: int
) -> dict[int, float]:
    """Divides what one stack's loads have among its models, by what each took. Returns their shares.

    The tracer has told weights and pools from the graph, by the sizes of the blocks as they were made.
    """
    taken, pools, mapped = {}, {}, {}
    for key, (session, record) in models.items():
        live = session.alive / max(int(record["made"]), 1)
        session.threads = round(live * record["threads"])
        pools[key] = min(live * record["pools"], _MOST_FOR_A_THREAD * session.threads)
        # One byte for each session gives a model with no weights its share too.
        taken[key] = max(live * int(record["taken"].astype(np.int64)), pools[key]) + session.alive
        mapped[key] = session.alive * int(record["mapped"])
    whole, present = sum(taken.values()), amounts.heap + amounts.buffers
    scale = min(present / max(whole, 1), 1)
    shares = {key: size / whole if whole else 1 / len(taken) for key, size in taken.items()}
    for key, (session, _) in models.items():
        session.arena_weights = int(shares[key] * amounts.buffers)
        session.mapped_weights = amounts.mapped * mapped[key] // max(sum(mapped.values()), 1)
        private = max(int(scale * (taken[key] - pools[key] - session.alive)), session.arena_weights)
        session.weights = private + session.mapped_weights
        session.graph = max(int(shares[key] * present - scale * pools[key]) - private, 0)
        session.pools = int(scale * pools[key]) + stack * session.threads
    return shares


def _fit_into_arenas(sessions: Mapping[int, SessionBytes]) -> None:
    """Takes the buffers out of the regions. Only resident pages count, and a buffer may be untouched.

    Sessions may share an arena, so what exceeds a session's own regions is taken from the others'.
    """
    room = sum(session.arena_free for session in sessions.values())
    for session in sessions.values():
        wanted = session.arena_weights + session.buffers
        taken = min(wanted, room)
        session.weights -= max(session.arena_weights - taken, 0)
        session.arena_weights = min(session.arena_weights, taken)
        session.arena_used = taken - session.arena_weights
        session.arena_free = max(session.arena_free - taken, 0)
        room -= taken
    for session in sessions.values():
        session.arena_free = min(session.arena_free, room)
        room -= session.arena_free
