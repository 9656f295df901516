"""Decodes the ledger's log: texts, modules, calls and sites."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortprobe.judge.evidence import Call, Misuse, Module, Site
from ortprobe.ledger import layout
from ortprobe.ledger.places import read_place
from ortprobe.report.data import Kind

# A run's subject is the key of a session's record, which has its model's number above this.
ORIGIN_MASK = (1 << layout.MODEL_SHIFT) - 1

_MEMORY = {
    layout.SITE_HEAP: "heap",
    layout.SITE_FREE: "heap",
    layout.SITE_ARENA: "arena",
    layout.SITE_MAPPING: "mapping",
    layout.SITE_FD: "fd",
    layout.SITE_THREAD: "thread",
    layout.SITE_LIBRARY: "library",
}
_MISUSES: dict[int, Kind] = {
    layout.SITE_DOUBLE_RELEASE: "double-release",
    layout.SITE_WRONG_RELEASE: "wrong-release",
    layout.SITE_BORROWED_RELEASE: "borrowed-release",
    layout.SITE_USE_AFTER_RELEASE: "use-after-release",
    layout.SITE_RELEASE_ORDER: "release-order",
    layout.SITE_MISMATCHED_FREE: "mismatched-free",
}
_UNDONE_BY = {
    "new": "delete",
    "new[]": "delete[]",
    "fopen": "fclose",
    "tmpfile": "fclose",
    "opendir": "closedir",
    "thrd_create": "thrd_join",
}
_USUALLY_UNDONE_BY = {
    "heap": "free",
    "mapping": "munmap",
    "fd": "close",
    "thread": "pthread_join",
    "library": "dlclose",
}
_PYTHON = layout.MODULE_INTERPRETER | layout.MODULE_FFI | layout.MODULE_EXTENSION


class DamagedError(ValueError):
    """The ledger contradicts itself."""


# A site's entry with its key, so that one record has all but the frames.
_FIELDS = [(layout.SITE, 0), (layout.SITE_KEY, layout.SITE.itemsize)]
_SITE = np.dtype(
    {
        "names": [name for part, _ in _FIELDS for name in part.names or ()],
        "formats": [field[0] for part, _ in _FIELDS for field in (part.fields or {}).values()],
        "offsets": [start + field[1] for part, start in _FIELDS for field in (part.fields or {}).values()],
        "itemsize": layout.SITE.itemsize + layout.SITE_KEY.itemsize,
    }
)
_ENTRY = struct.Struct("<HHI")  # layout.LOG_ENTRY, which is read too often to go through numpy


class _Identity(NamedTuple):
    """The members of `site_key`, in their order."""

    kind: int
    depth: int
    traits: int
    function: int
    type: int
    runtime: int
    call: int
    subject: int
    place: int
    owner: int


class Log:
    """Entries never change their identity, so each is decoded once. `types` is the header's table."""

    def __init__(self, memory: Any, types: Any) -> None:
        self._memory = memory
        self._types = types
        # Records that overlap, so that a site's id is its index.
        units = (len(memory) - _SITE.itemsize) // layout.LOG_UNIT + 1
        self._columns: NDArray[Any] = np.ndarray(units, _SITE, memory, 0, (layout.LOG_UNIT,))
        self._listed = np.zeros(0, np.int64)
        self._listed_to = layout.LEDGER_HEADER.itemsize // layout.LOG_UNIT
        self._modules: dict[int, Module] = {}
        self._calls: dict[int, Call] = {}
        self._sites: dict[int, Site] = {}
        self._keys: NDArray[Any] = np.ndarray(
            units, layout.SITE_KEY, memory, layout.SITE.itemsize, (layout.LOG_UNIT,)
        )

    def _entry(self, id_: int, wanted: int) -> tuple[int, int, int]:
        """Where an entry's state starts, where its key starts, and where it ends."""
        start = int(id_) * layout.LOG_UNIT + _ENTRY.size
        if layout.LEDGER_HEADER.itemsize < start <= len(self._memory):
            kind, state_size, key_size = _ENTRY.unpack_from(self._memory, start - _ENTRY.size)
            if kind == wanted and start + state_size + key_size <= len(self._memory):
                return start, start + state_size, start + state_size + key_size
        raise DamagedError(f"entry {id_} is missing")

    def text(self, id_: int) -> str | None:
        if not id_:
            return None
        _, start, end = self._entry(id_, layout.ENTRY_TEXT)
        return os.fsdecode(bytes(self._memory[start:end]))

    def record(self, id_: int, kind: int, shape: np.dtype[Any]) -> Any:
        """An entry that is one struct."""
        _, start, end = self._entry(id_, kind)
        if end - start != shape.itemsize:
            raise DamagedError(f"entry {id_} has the wrong size")
        return np.frombuffer(bytes(self._memory[start:end]), shape)[0]

    def module(self, id_: int) -> Module:
        state, start, end = self._entry(id_, layout.ENTRY_MODULE)
        (flags,) = struct.unpack_from("<I", self._memory, state)
        client = bool(flags & layout.MODULE_CLIENT)
        # A module may become a client after it was first decoded.
        if id_ not in self._modules or self._modules[id_].client != client:
            self._modules[id_] = Module(
                os.fsdecode(bytes(self._memory[start:end])),
                system=bool(flags & layout.MODULE_SYSTEM),
                runtime=bool(flags & layout.MODULE_RUNTIME),
                owned=bool(flags & layout.MODULE_OWNED),
                operators=bool(flags & layout.MODULE_OPERATORS),
                vendor=bool(flags & layout.MODULE_VENDOR),
                client=client,
                program=bool(flags & layout.MODULE_PROGRAM),
                calls_for_python=bool(flags & layout.MODULE_FFI),
                python=bool(flags & _PYTHON and not flags & layout.MODULE_OWNED),
            )
        return self._modules[id_]

    def frames(self, packed: Iterable[int]) -> tuple[tuple[Module, int], ...]:
        pairs = (divmod(frame, 1 << layout.OFFSET_BITS) for frame in packed)
        return tuple((self.module(module), offset) for module, offset in pairs if module)

    def state(self, id_: int) -> Any:
        """The site's record, whose counters may be changing."""
        self._entry(id_, layout.ENTRY_SITE)
        return self._columns[id_]

    def column(self, field: str, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """One member of a site or of its key, for many sites."""
        return np.asarray(self._columns[field][ids], np.int64)

    def identity(self, id_: int) -> _Identity:
        self._entry(id_, layout.ENTRY_SITE)
        found = _Identity(*self._keys[id_].item())
        if found.call >= id_:
            raise DamagedError(f"site {id_} refers to a later one")
        return found

    def _native(self, id_: int, depth: int) -> tuple[tuple[Module, int], ...]:
        start = self._entry(id_, layout.ENTRY_SITE)[1] + layout.SITE_KEY.itemsize
        return self.frames(struct.unpack_from(f"<{depth}Q", self._memory, start))

    def call(self, id_: int) -> Call | None:
        if id_ and id_ not in self._calls:
            key = self.identity(id_)
            function, place = self.text(key.function) or "", read_place(self.text(key.place) or "")
            self._calls[id_] = Call(
                function,
                int(self.state(id_)["origin"]),
                self._native(id_, key.depth),
                place.frames,
                self.module(key.runtime) if key.runtime else None,
                self.call(key.call),
                key.subject & ORIGIN_MASK or None,
                mutates=bool(key.traits & layout.TRAIT_MUTATES),
                by_helper=bool(key.traits & layout.TRAIT_HELPER),
                profiling=key.traits & (layout.TRAIT_PROFILING | layout.TRAIT_PROFILED)
                == layout.TRAIT_PROFILING,
                mem_pattern=not key.traits & layout.TRAIT_NO_MEM_PATTERN,
                profiled=bool(key.traits & layout.TRAIT_PROFILED),
                is_method=bool(key.traits & layout.TRAIT_PYTHON),
                once=bool(key.traits & layout.TRAIT_ONCE),
                language=place.language,
            )
        return self._calls.get(id_)

    def _type(self, index: int) -> tuple[str, str | None]:
        resource, release = self._types[index]
        return self.text(resource) or "handle", self.text(release)

    def site(self, id_: int) -> Site:
        """A call, too, can be taken as a site: that of whatever it makes or releases."""
        if id_ not in self._sites:
            key = self.identity(id_)
            if key.kind in _MEMORY:
                resource, function = _MEMORY[key.kind], self.text(key.function)
                undo = _UNDONE_BY.get(function or "") or _USUALLY_UNDONE_BY.get(resource)
                native, once = self._native(id_, key.depth), bool(key.traits & layout.TRAIT_ONCE)
                self._sites[id_] = Site(
                    resource,
                    function,
                    undo,
                    self.call(key.call),
                    native,
                    once,
                    bool(key.traits & layout.TRAIT_ARENA),
                    pool=key.subject or None,
                )
            else:
                call = self.call(id_ if key.kind == layout.SITE_CALL else key.call)
                resource, undo = self._type(key.type)
                undo = None if call and call.is_method else undo
                self._sites[id_] = Site(
                    resource,
                    call.function if call else None,
                    undo,
                    call,
                    of_arena=bool(key.traits & layout.TRAIT_ARENA),
                    is_block=bool(key.traits & layout.TRAIT_ADDRESS),
                    on_device=bool(key.traits & layout.TRAIT_DEVICE),
                )
        return self._sites[id_]

    def application_site(self, id_: int) -> Site:
        """A site of the application's sample. Its Python frames are those of a call with no function."""
        key = self.identity(id_)
        frames = read_place(self.text(key.place) or "").frames
        call = Call("", 0, python=frames) if frames else None
        native, is_import = self._native(id_, key.depth), bool(key.traits & layout.TRAIT_ONCE)
        return Site("heap", None, call=call, native=native, once=is_import)

    def noted(self, moment: int, ids: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The numbers and the bytes that many sites had at a moment: see native/ledger/moments.h."""
        amounts = self._columns["noted"][ids, moment]
        return amounts["count"].astype(np.int64), amounts["kilobytes"].astype(np.int64) << 10

    def misuse(self, id_: int, count: int) -> Misuse | None:
        """None for a site that is no misuse, or whose offender a full ledger had no room for."""
        key = self.identity(id_)
        if key.kind not in _MISUSES or not key.call:
            return None
        other = self.site(key.subject) if key.subject else None
        if key.kind == layout.SITE_MISMATCHED_FREE and other:
            resource, created_by, release_with = other.resource, other.created_by, other.release_with
        else:
            (resource, release_with), created_by = self._type(key.type), self.text(key.function)
        harmless = bool(key.traits & layout.TRAIT_HARMLESS)
        borrowed = bool(key.traits & layout.TRAIT_LENT) or key.kind == layout.SITE_BORROWED_RELEASE
        kind, offender = _MISUSES[key.kind], self.site(key.call)
        return Misuse(
            kind, resource, count, offender, other, created_by, release_with, harmless, borrowed, key.call
        )

    def samples(self, newest: int) -> Iterator[tuple[int, int, NDArray[Any]]]:
        """Each part of a sample, newest first: the number of calls, the epoch that it began, and its rows."""
        while newest:
            _, start, end = self._entry(newest, layout.ENTRY_SAMPLE)
            data = bytes(self._memory[start:end])
            calls, previous, epoch = np.frombuffer(data, layout.SAMPLE_HEAD, 1)[0].item()
            yield calls, epoch, np.frombuffer(data, layout.SAMPLE_ROW, offset=layout.SAMPLE_HEAD.itemsize)
            if previous >= newest:
                raise DamagedError(f"sample {newest} refers to a later one")
            newest = previous

    def modules(self, end: int) -> Iterator[Module]:
        """Every library that was recorded before the entry `end`."""
        return map(self.module, self._ids(layout.ENTRY_MODULE, end))

    def hooked(self, end: int) -> Iterator[str]:
        for id_ in self._ids(layout.ENTRY_HOOKED, end):
            _, start, stop = self._entry(id_, layout.ENTRY_HOOKED)
            yield os.fsdecode(bytes(self._memory[start:stop]))

    def _ids(self, wanted: int, end: int) -> Iterator[int]:
        at = layout.LEDGER_HEADER.itemsize // layout.LOG_UNIT
        while at < end:
            kind, state_size, key_size = _ENTRY.unpack_from(self._memory, at * layout.LOG_UNIT)
            if kind == wanted:
                yield at
            at += -(-(_ENTRY.size + state_size + key_size) // layout.LOG_UNIT)

    def site_ids(self, end: int) -> NDArray[np.int64]:
        """Every site before the entry `end`. Reads only what the log has gained since last time."""
        found = []
        while self._listed_to < end:
            kind, state_size, key_size = _ENTRY.unpack_from(self._memory, self._listed_to * layout.LOG_UNIT)
            if kind == layout.ENTRY_SITE:
                found.append(self._listed_to)
            self._listed_to += -(-(_ENTRY.size + state_size + key_size) // layout.LOG_UNIT)
        self._listed = np.concatenate([self._listed, np.array(found, np.int64)])
        return self._listed
