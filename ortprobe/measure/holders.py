"""Finds who holds the memory that is no model's own: kept outputs, runs, findings and the program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.judge.causes import Cause
from ortprobe.judge.evidence import Module, Site
from ortprobe.judge.verdict import MOST, Observation
from ortprobe.ledger import layout
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.sites import ORIGIN_MASK
from ortprobe.ledger.tables import SITE_MASK
from ortprobe.measure.accounts import is_providers, role_of
from ortprobe.measure.reading import Reading, SessionBytes
from ortprobe.report.frames import is_installed, package_of
from ortprobe.report.holdings import Holder, HolderKind

# The handles that keep tensors' memory.
HOLD_OUTPUTS = ("OrtValue", "OrtIoBinding", "IOBinding", "output-array", ALLOCATOR_BLOCK)
# A site with up to this many blocks for each live output of its call is theirs. Outputs are counted late.
_BLOCKS_FOR_AN_OUTPUT = 2
_ON_ORTS_HEAP: tuple[HolderKind, ...] = ("outputs", "run-heap", "ort-heap")


class _Row(NamedTuple):
    """A site, with its amount in a reading."""

    site: int
    number: int
    bytes: int
    kind: int
    traits: int
    call: int
    owner: int
    node_count: int
    outside_nodes: int


@dataclass
class Place:
    """A holder in the making. `site` gives its stack, and `in_run` is the call of the runs that took it.

    `is_running`: those runs are still in progress, and have it in use.
    """

    holder: Holder
    site: Site | None
    is_buffers: bool = False
    in_run: int = 0
    is_running: bool = False

    def resize(self, size: int) -> None:
        self.holder = replace(self.holder, bytes=size)


def _is_leak(cause: Cause, seen: Observation) -> bool:
    """Whether most of its group is lost, or is memory that was never freed."""
    head = cause.head
    is_leak = head.evidence == "lost" or (head.kind == "leak" and not head.site.is_handle)
    return is_leak and head.amount.number >= MOST * seen.live.amount(head.key).number


def _library(module: Module) -> str:
    return package_of(module.path) or module.name.partition(".cpython-")[0]


class HolderFinder:
    """`records` are those of the sessions, and `model_key` gives the model of a session's key."""

    def __init__(
        self,
        ledger: Ledger,
        causes: Sequence[Cause],
        seen: Observation,
        records: Mapping[int, Any],
        model_key: Callable[[int], Hashable],
        site_of_call: Callable[[int], Site],
    ) -> None:
        self._ledger, self._seen, self._records = ledger, seen, records
        self._model_key, self._site_of_call = model_key, site_of_call
        self._findings = {
            key & SITE_MASK: cause
            for cause in causes
            if cause.head.kind != "retained" and not cause.head.site.is_session
            for key in (cause.head.key, *cause.parts)
        }
        self._model_bytes: dict[int, list[int]] = defaultdict(list)
        for key, record in records.items():
            self._model_bytes[int(record["bytes_site"])].append(key)

    def find(self, reading: Reading, sessions: dict[int, SessionBytes]) -> list[Place]:
        """Lists the holders, sized to what is resident. It takes their bytes out of `sessions`."""
        places = self._places(reading, sessions)
        places += self._take_runs_in_progress(reading, places)
        places = self._by_line(places)
        _fit(reading.usage.parts, places, list(sessions.values()))
        return places

    def _rows(self, reading: Reading) -> list[_Row]:
        sites = reading.sites
        columns = (self._ledger.column(name, sites.keys) for name in _Row._fields[3:])
        return [
            _Row(*row) for row in np.stack([sites.keys, sites.numbers, sites.sizes, *columns], 1).tolist()
        ]

    def _places(self, reading: Reading, sessions: dict[int, SessionBytes]) -> list[Place]:
        """Gathers the sites by their place. A leak that lies among a session's graph is taken out of that."""
        rows, log = self._rows(reading), self._ledger.log
        outputs: dict[int, tuple[int, str]] = {}
        for row in rows:
            if row.kind == layout.SITE_HANDLE and (resource := log.site(row.site).resource) in HOLD_OUTPUTS:
                outputs[row.call] = row.number, resource
        roles = {call: role_of(self._ledger, call) for call in {row.call for row in rows}}
        places: dict[Hashable, Place] = {}
        for row in rows:
            role, finding = roles[row.call], self._findings.get(row.site)
            # What rises with each load, and is not lost, belongs to the sessions that were loaded.
            if (
                finding
                and role.loads
                and row.kind != layout.SITE_HANDLE
                and not _is_leak(finding, self._seen)
            ):
                finding = None
            is_orts = row.kind in (layout.SITE_HEAP, layout.SITE_ARENA) and (row.call or self._is_owned(row))
            if row.kind in (layout.SITE_APPLICATION, layout.SITE_SHARED):
                place = self._of_sample(row)
            elif row.kind == layout.SITE_HANDLE and row.traits & layout.TRAIT_DEVICE:
                if role.loads and not finding and is_providers(log.site(row.site)):
                    continue
                place = self._of_device_block(row)
            elif row.kind == layout.SITE_HEAP and not is_orts:
                place = self._of_client(row)
            elif not is_orts or (role.loads and not finding and not row.traits & layout.TRAIT_ONCE):
                continue
            else:
                place = self._of_runtime(row, outputs.get(row.call), 0 if role.loads else role.key)
            if finding:
                place = self._of_finding(place, finding)
            if finding and role.loads:
                _take_from(
                    row.bytes, [each for key, each in sessions.items() if key & ORIGIN_MASK == role.key]
                )
            for each in (place,) if finding else self._split_off_model(row, place, sessions):
                known = places.setdefault((each.holder.kind, each.holder.place, each.is_buffers), each)
                if known is not each:
                    known.resize(known.holder.bytes + each.holder.bytes)
        return list(places.values())

    def _split_off_model(self, row: _Row, place: Place, sessions: dict[int, SessionBytes]) -> Iterator[Place]:
        """The line that has read a model into memory may have taken more than that."""
        for key in self._model_bytes.get(row.site, ()):
            copies = max(sessions[key].alive if key in sessions else 0, 1)
            size, model = (
                min(place.holder.bytes, copies * int(self._records[key]["model_size"])),
                self._model_key(key),
            )
            holder = replace(
                place.holder, kind="model-bytes", bytes=size, place=model, model=model, estimated=False
            )
            yield replace(place, holder=holder)
            place.resize(place.holder.bytes - size)
        yield place

    def _is_owned(self, row: _Row) -> bool:
        return not row.owner or self._ledger.log.module(row.owner).owned

    def _of_runtime(self, row: _Row, outputs: tuple[int, str] | None, session: int) -> Place:
        """`outputs` are the number and type of its call's live outputs. That call ran `session`."""
        count, resource = outputs or (0, None)
        model, is_buffers = self._model_key(session) if session else None, row.kind == layout.SITE_ARENA
        site, in_run = self._site_of_call(row.call) if row.call else None, row.call if session else 0
        if is_buffers or 0 < row.number <= _BLOCKS_FOR_AN_OUTPUT * count:
            holder = Holder("outputs", row.bytes, row.call, model=model, count=count, resource=resource)
            return Place(holder, site, is_buffers, in_run)
        owner = self._ledger.log.module(row.owner) if row.owner else None
        library = owner.name if owner and not owner.runtime else None
        in_kernel = bool(row.node_count and not row.outside_nodes)
        profiling = bool(session) and self._is_profiled(row.call)
        kind: HolderKind = "run-heap" if session and not profiling else "ort-heap"
        is_static = not row.call or bool(row.traits & layout.TRAIT_ONCE)
        place = (row.call, library, in_kernel, is_static)
        holder = Holder(
            "ort-heap" if is_static else kind,
            row.bytes,
            place,
            model=model,
            library=library,
            in_kernel=in_kernel,
            once=is_static,
            profiling=profiling,
        )
        return Place(holder, site, in_run=in_run)

    def _is_profiled(self, call: int) -> bool:
        found = self._ledger.call(call)
        return bool(found and (found.outermost.profiling or found.outermost.profiled))

    def _of_client(self, row: _Row) -> Place:
        site = self._ledger.log.site(row.site)
        library = None if not site.owner or site.owner.program else _library(site.owner)
        estimated = row.site in self._seen.live.estimated
        return Place(Holder("application", row.bytes, row.site, library=library, estimated=estimated), site)

    def _of_device_block(self, row: _Row) -> Place:
        site = self._ledger.log.site(row.site)
        library = None if not site.owner or site.owner.program else _library(site.owner)
        kind: HolderKind = "ort-heap" if is_providers(site) else "application"
        # A framework's allocator is reached by many stacks, none of which says why its cache is large.
        place = library if library and site.owner and not site.owner.client else row.site
        return Place(Holder(kind, row.bytes, place, library=library), site)

    def _of_sample(self, row: _Row) -> Place:
        """Python's memory counts by the user's line and the library, whatever its native frames."""
        site = self._ledger.log.application_site(row.site)
        frames = site.call.python if site.call else ()
        modules = [module for module, _ in site.native if not module.system]
        libraries = [_library(module) for module in modules[:1] if not module.program]
        libraries += [package_of(frame.file or "") or "" for frame in frames[:1]]
        if modules and "libpython" in modules[0].name:
            del libraries[0]
        library = next(filter(None, libraries), None)
        users = next((frame for frame in frames if not is_installed(frame)), frames[0] if frames else None)
        holder = Holder(
            "application" if row.kind == layout.SITE_APPLICATION else "shared-memory",
            row.bytes,
            (users, library, site.once) if users else row.site,
            library=library,
            once=site.once,
            by_binding=any(module.runtime for module in modules),
            estimated=True,
        )
        return Place(holder, replace(site, native=()) if frames else site)

    def _of_finding(self, place: Place, finding: Cause) -> Place:
        head, holder = finding.head, place.holder
        if head.site.resource in HOLD_OUTPUTS:
            kind = "outputs" if holder.kind != "application" else holder.kind
            count = holder.count or head.amount.number
            holder = replace(holder, kind=kind, count=count, resource=head.site.resource)
            holder = replace(holder, finalized=head.evidence == "finalized")
        is_leak = _is_leak(finding, self._seen)
        if is_leak:
            holder = replace(holder, count=head.amount.number, resource=head.site.resource)
        elif holder.kind == "run-heap":  # one cache has many sites
            return place
        return replace(
            place,
            holder=replace(holder, place=("finding", head.key), leaked=is_leak, once=False),
            site=head.site,
        )

    def _by_line(self, places: list[Place]) -> list[Place]:
        """Adds up the outputs that one finding has from one line, which a JIT gives several addresses."""
        found: dict[Hashable, Place] = {}
        for index, each in enumerate(places):
            holder = each.holder
            key: Hashable = index
            is_findings = isinstance(holder.place, tuple) and holder.place[0] == "finding"
            if is_findings and holder.kind == "outputs" and each.site and not each.is_running:
                line = self._seen.stacks.source_place(each.site)
                key = (line, holder.resource, holder.model, holder.leaked, each.is_buffers)
            if (known := found.setdefault(key, each)) is not each:
                size, count = known.holder.bytes + holder.bytes, known.holder.count + holder.count
                known.holder = replace(known.holder, bytes=size, count=count)
        return list(found.values())

    def _take_runs_in_progress(self, reading: Reading, places: list[Place]) -> list[Place]:
        """Takes what runs in progress have in use out of the places, and returns that."""
        found = []
        keys, sizes = reading.sites.keys, reading.sites.sizes
        busy = (self._ledger.column("kind", keys) == layout.SITE_CALL) & (sizes > 0)
        for call, left in zip(keys[busy].tolist(), sizes[busy].tolist(), strict=True):
            role = role_of(self._ledger, call)
            own = [each for each in places if each.in_run and role_of(self._ledger, each.in_run) == role]
            own.sort(
                key=lambda p: (
                    not p.is_buffers,
                    p.in_run != call,
                    p.holder.kind == "outputs",
                    -p.holder.bytes,
                )
            )
            for place in own:
                taken = min(left, place.holder.bytes)
                holder = replace(place.holder, bytes=taken)
                found.append(Place(holder, self._site_of_call(call), place.is_buffers, call, is_running=True))
                place.resize(place.holder.bytes - taken)
                left -= taken
        return found


def _take_from(size: int, sessions: Sequence[SessionBytes]) -> None:
    for session in sessions:
        from_graph = min(size, session.graph)
        from_weights = min(size - from_graph, session.weights)
        session.graph, session.weights = session.graph - from_graph, session.weights - from_weights
        size -= from_graph + from_weights


def _fit(parts: Mapping[str, int], places: Sequence[Place], sessions: Sequence[SessionBytes]) -> None:
    """Shrinks what ORT has allocated to what is resident. A block counts only once it has been written to."""
    _shrink([each for each in places if each.is_buffers], parts["arena-used"])
    on_heap = [each for each in places if not each.is_buffers and each.holder.kind in _ON_ORTS_HEAP]
    by_sessions = sum(each.graph + each.pools + each.arena_tables for each in sessions)
    leaked_weights = max(parts["weights"] - sum(each.weights for each in sessions), 0)
    _shrink(on_heap, max(parts["ort-heap"] - by_sessions, 0) + leaked_weights)
    for session in sessions if by_sessions > parts["ort-heap"] else ():
        for name in ("graph", "pools", "arena_tables"):
            setattr(session, name, getattr(session, name) * parts["ort-heap"] // by_sessions)


def _shrink(places: Sequence[Place], room: int) -> None:
    """The runs in progress give way first, since they have yet to fill their latest tensors."""
    for some in ([p for p in places if not p.is_running], [p for p in places if p.is_running]):
        total = sum(place.holder.bytes for place in some)
        for place in some if total > room else ():
            place.resize(place.holder.bytes * room // total)
        room -= min(total, room)
