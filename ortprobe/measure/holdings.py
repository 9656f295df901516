"""Turns a reading of a traced process into the facts of its account: the models, and who holds the rest."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.judge import state
from ortprobe.judge.account import NOTABLE_BYTES
from ortprobe.judge.causes import Cause
from ortprobe.judge.evidence import Module, Namer, Site
from ortprobe.judge.rising import RISES
from ortprobe.judge.stacks import whole_stacks
from ortprobe.judge.verdict import MOST, Observation
from ortprobe.ledger import layout
from ortprobe.ledger.nodes import node_at
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.runs import shapes_of
from ortprobe.ledger.sites import ORIGIN_MASK
from ortprobe.ledger.tables import SITE_MASK
from ortprobe.measure.accounts import is_providers, role_of
from ortprobe.measure.reading import Reading, SessionBytes
from ortprobe.report.frames import Frame, is_installed, package_of
from ortprobe.report.holdings import Holder, HolderKind, Holdings, Load, Model, Runs
from ortprobe.report.memory import SessionMemory
from ortprobe.report.state import Session, by_model

# The handles that keep tensors' memory.
_HOLD_OUTPUTS = ("OrtValue", "OrtIoBinding", "IOBinding", "output-array", ALLOCATOR_BLOCK)
# A site with up to this many blocks for each live output of its call is theirs. Outputs are counted late.
_BLOCKS_FOR_AN_OUTPUT = 2
# Runs in progress are larger than any before, if they have this many times what those needed.
_LARGER = 2
# An arena has a word for every 256 bytes of a region, and up to half of its latest region is untouched.
_BYTES_FOR_A_TABLES_BYTE = 16
_LOAD_FIELDS = ("model_size", "folded", "largest_folded", "mapped", "freed", "left_free")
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
class _Place:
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


def largest_input(record: Any) -> dict[str, list[int]]:
    """The shapes of the inputs of the largest run in a session's record."""
    return shapes_of(record["largest_input"])


def model_path(ledger: Ledger, record: Any) -> str | None:
    return None if record["several_models"] else ledger.log.text(int(record["path"]))


def model_name(ledger: Ledger, record: Any) -> str | None:
    path = model_path(ledger, record)
    return path and os.path.basename(path)


def _is_leak(cause: Cause, seen: Observation) -> bool:
    """Whether most of its group is lost, or is memory that was never freed."""
    head = cause.head
    is_leak = head.evidence == "lost" or (head.kind == "leak" and not head.site.is_handle)
    return is_leak and head.amount.number >= MOST * seen.live.amount(head.key).number


def _library(module: Module) -> str:
    return package_of(module.path) or module.name.partition(".cpython-")[0]


class HoldingsReader:
    """`causes` are the verdict's. Memory that a finding is about gets that finding's place.

    `earlier` are the sessions from before the ledger began, by their keys.
    """

    def __init__(
        self,
        ledger: Ledger,
        causes: Sequence[Cause],
        seen: Observation,
        namer: Namer,
        earlier: Mapping[int, Session],
    ) -> None:
        self._earlier = earlier
        self._ledger, self._seen, self._namer = ledger, seen, namer
        self._records = ledger.session_records()
        self._findings: dict[int, Cause] = {}
        self._verdicts: dict[int, Literal["pile", "lost"]] = {}
        for cause in causes:
            head = cause.head
            if head.kind == "retained":
                continue
            if not head.site.is_session:
                self._findings |= {key & SITE_MASK: cause for key in (head.key, *cause.parts)}
            elif head.site.call and (head.evidence == "lost" or head.shape or head.evidence == "finalized"):
                self._verdicts[head.site.call.origin] = "lost" if head.evidence == "lost" else "pile"
        self._model_bytes: dict[int, list[int]] = defaultdict(list)
        for key, record in self._records.items():
            self._model_bytes[int(record["bytes_site"])].append(key)
        self._calls: dict[int, Site] = {}
        calls = [
            call for key, r in self._records.items() for call in (key & ORIGIN_MASK, int(r["largest_run"]))
        ]
        self._stacks = whole_stacks([self._site_of_call(call) for call in calls if call], namer)

    def _site_of_call(self, id_: int) -> Site:
        """Shaped as a handle's site is, so that its stack starts at the caller."""
        return self._calls.setdefault(id_, Site("handle", None, call=self._ledger.call(id_)))

    def _stack(self, site: Site | None) -> tuple[Frame, ...]:
        if site and site not in self._stacks:
            self._stacks |= whole_stacks([site], self._namer)
        return self._stacks[site] if site else ()

    def _stack_of_call(self, id_: int) -> tuple[Frame, ...]:
        return self._stack(self._site_of_call(id_)) if id_ else ()

    def _model_key(self, key: int) -> Hashable:
        """The sessions of one model count together, wherever they are made."""
        if key in self._earlier:
            return self._earlier[key].model
        record = self._records.get(key)
        is_one_model = record is not None and record["made"] and not record["several_models"]
        return f"model {record['identity']}" if record is not None and is_one_model else key

    def sessions(self, reading: Reading) -> list[SessionMemory]:
        """One for each stack and model, largest first."""
        found = list(self._earlier_sessions(reading))
        for key, record in self._records.items():
            if key in self._earlier:
                continue
            now, runs = reading.sessions.get(key, SessionBytes()), self._runs(record)
            path = model_path(self._ledger, record)
            found.append(
                SessionMemory(
                    model_name(self._ledger, record),
                    self._stack_of_call(key & ORIGIN_MASK),
                    now.alive,
                    now.weights,
                    now.arena_used,
                    now.arena_free,
                    runs.largest_input,
                    runs.stack,
                    runs.distinct_shapes,
                    runs.most_at_once,
                    path,
                    arena_peak=_arena_peak(now, runs),
                    threads=now.threads,
                )
            )
        return sorted(found, key=lambda each: -(each.weights + each.arena_used + each.arena_free))

    def _earlier_sessions(self, reading: Reading) -> Iterator[SessionMemory]:
        """One for each model, since their stacks are not known."""
        for sessions in by_model(list(reading.earlier.sessions.values())):
            keys = [key for key, each in self._earlier.items() if each.model == sessions[0].model]
            now = [reading.sessions[key] for key in keys if key in reading.sessions]
            runs = _merged([self._runs(self._records[key]) for key in keys if key in self._records])
            yield replace(
                state.session_memory(sessions),
                arena_used=sum(each.arena_used for each in now),
                arena_free=sum(each.arena_free for each in now),
                largest_input=runs.largest_input,
                largest_run=runs.stack,
                distinct_shapes=runs.distinct_shapes,
                most_runs=runs.most_at_once,
            )

    def holdings(self, reading: Reading, *, with_stacks: bool = True) -> Holdings:
        """Naming stacks takes time, so only the large holders get one."""
        sessions = {key: replace(each) for key, each in reading.sessions.items()}
        places = self._places(reading, sessions)
        places += self._take_runs_in_progress(reading, places)
        places = self._by_line(places)
        _fit(reading.usage.parts, places, list(sessions.values()))
        holders = []
        for place in (each for each in places if not each.is_running):
            is_shown = with_stacks and place.holder.bytes >= NOTABLE_BYTES // 4
            holders.append(replace(place.holder, stack=self._stack(place.site)) if is_shown else place.holder)
        of_model: dict[Hashable, dict[int, SessionBytes]] = defaultdict(dict)
        for key in (*self._records, *sessions):
            of_model[self._model_key(key)][key] = sessions.get(key, SessionBytes())
        running = [each for each in places if each.is_running]
        models = [
            self._model(model, members, running, reading.on_device)
            for model, members in of_model.items()
            if model
        ]
        parts = reading.usage.parts | {"files": reading.usage.parts["files"] - reading.usage.own}
        return state.with_earlier(Holdings(parts, models, holders), list(reading.earlier.sessions.values()))

    def _model(
        self, model: Hashable, sessions: dict[int, SessionBytes], running: list[_Place], on_device: bool
    ) -> Model:
        def total(name: str) -> int:
            return sum(getattr(session, name) for session in sessions.values())

        def counted(name: str) -> int:
            return sum(int(record[name]) for record in records.values())

        records = {key: self._records[key] for key in sessions if key in self._records}
        own = sorted((each for each in running if each.holder.model == model), key=lambda p: -p.holder.bytes)
        in_runs = sum(each.holder.bytes for each in own)
        runs = _merged([self._runs(record, on_device=on_device) for record in records.values()])
        if in_runs > _LARGER * runs.together:
            runs = Runs(runs.count + 1, 0, in_runs, in_runs, stack=self._stack(own[0].site), unfinished=True)
        # The sessions that one stack makes most often stand for all.
        key = max(sessions, key=lambda key: int(records[key]["made"]) if key in records else 0)
        record, verdict = records.get(key), self._verdicts.get(key & ORIGIN_MASK)
        for_free_space = min(total("arena_tables"), total("arena_free") // _BYTES_FOR_A_TABLES_BYTE)
        past_outputs, past_call = self._past_outputs(sessions, runs)
        if on_device:  # there the room that an arena has taken in advance for kept outputs counts too
            past_outputs += max(total("buffers") - in_runs, 0)
        return Model(
            model,
            None if record is None else model_path(self._ledger, record),
            self._stack_of_call(key & ORIGIN_MASK) if counted("made") else (),
            several=bool(counted("several_models")),
            inherited=not counted("made"),
            alive=total("alive") if counted("made") else 1,
            made=counted("made"),
            most_alive=counted("most_alive"),
            finding=verdict if total("alive") > (verdict == "pile") else None,
            weights=total("weights"),
            mapped_weights=total("mapped_weights"),
            arena_weights=total("arena_weights"),
            graph=total("graph") + (total("arena_tables") - for_free_space) * (total("alive") > 1),
            pools=total("pools"),
            threads=total("threads"),
            arena_free=total("arena_free") + for_free_space,
            left_in_arena=max(total("load_regions") - total("arena_weights"), 0),
            shrinkable=min(total("shrinkable"), total("arena_free")),
            small_regions=total("small_regions"),
            in_runs=in_runs,
            past_outputs=past_outputs,
            past_outputs_stack=self._stack_of_call(past_call),
            load=Load() if record is None else Load(*(int(record[name]) for name in _LOAD_FIELDS)),
            runs=runs,
        )

    def _runs(self, record: Any, *, on_device: bool = False) -> Runs:
        need, largest = int(record["largest_need"]), self._ledger.call(int(record["largest_run"]))
        return Runs(
            count=int(record["runs"]),
            # The tracer counts runs by the power of two that they needed: these are the highest two.
            like_largest=int(record["needs"][max(need.bit_length() - 2, 0) :].sum()),
            need=need,
            together=max(int(record["together"]), need),
            most_at_once=int(record["most_runs"]),
            distinct_shapes=int(record["distinct_shapes"]),
            largest_input=", ".join(f"{name} {size}" for name, size in largest_input(record).items()) or None,
            stack=self._stack_of_call(int(record["largest_run"])),
            node=node_at(self._ledger.log, int(record["node"])),
            node_bytes=int(record["node_bytes"]),
            node_need=int(record["node_need"]),
            pattern=int(record["pattern"]),
            has_patterns=not largest or largest.mem_pattern,
            has_shrunk=bool(
                record["shrank"] & (layout.SHRANK_ON_DEVICE if on_device else layout.SHRANK_ON_HOST)
            ),
        )

    def _past_outputs(self, keys: Collection[int], runs: Runs) -> tuple[int, int]:
        """The most that outputs of these sessions held beyond those that are left, and their call."""
        found = [(0, 0)]
        for call, (more, size) in self._fallen_outputs.items():
            if more > RISES * max(runs.most_at_once, 1) and role_of(self._ledger, call).key in keys:
                found.append((size - runs.together, call))
        return sum(max(size, 0) for size, _ in found), max(found)[1]

    @cached_property
    def _fallen_outputs(self) -> dict[int, tuple[int, int]]:
        """For each call, by how many its outputs have fallen from their peak, and by how much its buffers."""
        ledger, sites = self._ledger, self._ledger.sites()
        kinds, calls = ledger.column("kind", sites), ledger.column("call", sites)
        numbers = ledger.column("peak_count", sites) - ledger.column("live_count", sites)
        sizes = ledger.column("peak_bytes", sites) - ledger.column("live_bytes", sites)
        found = {}
        for row in np.flatnonzero((kinds == layout.SITE_HANDLE) & (numbers > RISES)).tolist():
            if ledger.log.site(int(sites[row])).resource in _HOLD_OUTPUTS:
                buffers = (kinds == layout.SITE_ARENA) & (calls == calls[row]) & (numbers > RISES)
                found[int(calls[row])] = int(numbers[row]), int(sizes[buffers].sum())
        return found

    def _rows(self, reading: Reading) -> list[_Row]:
        sites = reading.sites
        columns = (self._ledger.column(name, sites.keys) for name in _Row._fields[3:])
        return [
            _Row(*row) for row in np.stack([sites.keys, sites.numbers, sites.sizes, *columns], 1).tolist()
        ]

    def _places(self, reading: Reading, sessions: dict[int, SessionBytes]) -> list[_Place]:
        """Gathers the sites by their place. A leak that lies among a session's graph is taken out of that."""
        rows, log = self._rows(reading), self._ledger.log
        outputs: dict[int, tuple[int, str]] = {}
        for row in rows:
            if row.kind == layout.SITE_HANDLE and (resource := log.site(row.site).resource) in _HOLD_OUTPUTS:
                outputs[row.call] = row.number, resource
        roles = {call: role_of(self._ledger, call) for call in {row.call for row in rows}}
        places: dict[Hashable, _Place] = {}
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

    def _split_off_model(
        self, row: _Row, place: _Place, sessions: dict[int, SessionBytes]
    ) -> Iterator[_Place]:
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

    def _of_runtime(self, row: _Row, outputs: tuple[int, str] | None, session: int) -> _Place:
        """`outputs` are the number and type of its call's live outputs. That call ran `session`."""
        count, resource = outputs or (0, None)
        model, is_buffers = self._model_key(session) if session else None, row.kind == layout.SITE_ARENA
        site, in_run = self._site_of_call(row.call) if row.call else None, row.call if session else 0
        if is_buffers or 0 < row.number <= _BLOCKS_FOR_AN_OUTPUT * count:
            holder = Holder("outputs", row.bytes, row.call, model=model, count=count, resource=resource)
            return _Place(holder, site, is_buffers, in_run)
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
        return _Place(holder, site, in_run=in_run)

    def _is_profiled(self, call: int) -> bool:
        found = self._ledger.call(call)
        return bool(found and (found.outermost.profiling or found.outermost.profiled))

    def _of_client(self, row: _Row) -> _Place:
        site = self._ledger.log.site(row.site)
        library = None if not site.owner or site.owner.program else _library(site.owner)
        estimated = row.site in self._seen.live.estimated
        return _Place(Holder("application", row.bytes, row.site, library=library, estimated=estimated), site)

    def _of_device_block(self, row: _Row) -> _Place:
        site = self._ledger.log.site(row.site)
        library = None if not site.owner or site.owner.program else _library(site.owner)
        kind: HolderKind = "ort-heap" if is_providers(site) else "application"
        # A framework's allocator is reached by many stacks, none of which says why its cache is large.
        place = library if library and site.owner and not site.owner.client else row.site
        return _Place(Holder(kind, row.bytes, place, library=library), site)

    def _of_sample(self, row: _Row) -> _Place:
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
        return _Place(holder, replace(site, native=()) if frames else site)

    def _of_finding(self, place: _Place, finding: Cause) -> _Place:
        head, holder = finding.head, place.holder
        if head.site.resource in _HOLD_OUTPUTS:
            kind = "outputs" if holder.kind != "application" else holder.kind
            count = holder.count or head.amount.number
            holder = replace(holder, kind=kind, count=count, resource=head.site.resource)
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

    def _by_line(self, places: list[_Place]) -> list[_Place]:
        """Adds up the outputs that one finding has from one line, which a JIT gives several addresses."""
        found: dict[Hashable, _Place] = {}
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

    def _take_runs_in_progress(self, reading: Reading, places: list[_Place]) -> list[_Place]:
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
                found.append(
                    _Place(holder, self._site_of_call(call), place.is_buffers, call, is_running=True)
                )
                place.resize(place.holder.bytes - taken)
                left -= taken
        return found


def _arena_peak(now: SessionBytes, runs: Runs) -> int | None:
    """None without an arena. The tracer knows the most that runs had at once, and what is in use now."""
    has_arena, alive = now.arena_tables or now.arena_free or now.buffers, max(now.alive, 1)
    return now.arena_weights // alive + max(runs.together, now.buffers // alive) if has_arena else None


def _take_from(size: int, sessions: Sequence[SessionBytes]) -> None:
    for session in sessions:
        from_graph = min(size, session.graph)
        from_weights = min(size - from_graph, session.weights)
        session.graph, session.weights = session.graph - from_graph, session.weights - from_weights
        size -= from_graph + from_weights


def _merged(all_runs: Sequence[Runs]) -> Runs:
    """The runs of one model's sessions, from several stacks. Each session has an arena of its own."""
    largest = max(all_runs, key=lambda runs: (runs.need, runs.count), default=Runs())
    alike = [runs for runs in all_runs if _LARGER * runs.need >= largest.need]
    return replace(
        largest,
        count=sum(runs.count for runs in all_runs),
        like_largest=sum(runs.like_largest for runs in alike),
        distinct_shapes=sum(runs.distinct_shapes for runs in all_runs),
    )


def _fit(parts: Mapping[str, int], places: Sequence[_Place], sessions: Sequence[SessionBytes]) -> None:
    """Shrinks what ORT has allocated to what is resident. A block counts only once it has been written to."""
    _shrink([each for each in places if each.is_buffers], parts["arena-used"])
    on_heap = [each for each in places if not each.is_buffers and each.holder.kind in _ON_ORTS_HEAP]
    by_sessions = sum(each.graph + each.pools + each.arena_tables for each in sessions)
    leaked_weights = max(parts["weights"] - sum(each.weights for each in sessions), 0)
    _shrink(on_heap, max(parts["ort-heap"] - by_sessions, 0) + leaked_weights)
    for session in sessions if by_sessions > parts["ort-heap"] else ():
        for name in ("graph", "pools", "arena_tables"):
            setattr(session, name, getattr(session, name) * parts["ort-heap"] // by_sessions)


def _shrink(places: Sequence[_Place], room: int) -> None:
    """The runs in progress give way first, since they have yet to fill their latest tensors."""
    for some in ([p for p in places if not p.is_running], [p for p in places if p.is_running]):
        total = sum(place.holder.bytes for place in some)
        for place in some if total > room else ():
            place.resize(place.holder.bytes * room // total)
        room -= min(total, room)
