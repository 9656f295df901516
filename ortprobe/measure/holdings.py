"""Turns a reading of a traced process into the facts of its account: the models, and who holds the rest."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ortprobe.judge import state
from ortprobe.judge.account import NOTABLE_BYTES
from ortprobe.judge.causes import Cause
from ortprobe.judge.evidence import Namer, Site
from ortprobe.judge.rising import RISES
from ortprobe.judge.stacks import whole_stacks
from ortprobe.judge.verdict import Observation
from ortprobe.ledger import layout
from ortprobe.ledger.nodes import node_at
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.runs import shapes_of
from ortprobe.ledger.sites import ORIGIN_MASK
from ortprobe.measure.accounts import role_of
from ortprobe.measure.holders import HOLD_OUTPUTS, HolderFinder, Place
from ortprobe.measure.reading import Reading, SessionBytes
from ortprobe.report.frames import Frame
from ortprobe.report.holdings import Holdings, Load, Model, Runs
from ortprobe.report.memory import SessionMemory
from ortprobe.report.state import Session, by_model

# Runs in progress are larger than any before, if they have this many times what those needed.
_LARGER = 2
# An arena has a word for every 256 bytes of a region, and up to half of its latest region is untouched.
_BYTES_FOR_A_TABLES_BYTE = 16
_LOAD_FIELDS = ("model_size", "folded", "largest_folded", "mapped", "freed", "left_free")


def largest_input(record: Any) -> dict[str, list[int]]:
    """The shapes of the inputs of the largest run in a session's record."""
    return shapes_of(record["largest_input"])


def model_path(ledger: Ledger, record: Any) -> str | None:
    return None if record["several_models"] else ledger.log.text(int(record["path"]))


def model_name(ledger: Ledger, record: Any) -> str | None:
    path = model_path(ledger, record)
    return path and os.path.basename(path)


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
        self._ledger, self._namer = ledger, namer
        self._records = ledger.session_records()
        self._verdicts: dict[int, Literal["pile", "lost"]] = {}
        for cause in causes:
            head = cause.head
            if head.kind == "retained" or not head.site.is_session:
                continue
            if head.site.call and (head.evidence == "lost" or head.shape or head.evidence == "finalized"):
                self._verdicts[head.site.call.origin] = "lost" if head.evidence == "lost" else "pile"
        self._calls: dict[int, Site] = {}
        self._holders = HolderFinder(ledger, causes, seen, self._records, self._model_key, self._site_of_call)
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
        # The state tells a tensor's model, and not which stack made its session.
        holding = Counter(each.path for each in found if each.tensors)
        holding.update(
            model_path(self._ledger, self._records[key])
            for key, now in reading.sessions.items()
            if now.buffers and key in self._records and key not in self._earlier
        )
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
                    tensors=reading.tensors.get(path, []) if now.buffers and holding[path] == 1 else [],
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
        places = self._holders.find(reading, sessions)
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
        self, model: Hashable, sessions: dict[int, SessionBytes], running: list[Place], on_device: bool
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
            if ledger.log.site(int(sites[row])).resource in HOLD_OUTPUTS:
                buffers = (kinds == layout.SITE_ARENA) & (calls == calls[row]) & (numbers > RISES)
                found[int(calls[row])] = int(numbers[row]), int(sizes[buffers].sum())
        return found


def _arena_peak(now: SessionBytes, runs: Runs) -> int | None:
    """None without an arena. The tracer knows the most that runs had at once, and what is in use now."""
    has_arena, alive = now.arena_tables or now.arena_free or now.buffers, max(now.alive, 1)
    return now.arena_weights // alive + max(runs.together, now.buffers // alive) if has_arena else None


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
