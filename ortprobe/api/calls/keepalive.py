"""Keeps Python's buffers and callbacks alive for as long as an ORT object points to them.

Only Python's side is dropped here; no ORT object is ever released. Handles are told apart by type and
address, so one registry serves every runtime of the process and outlives them all.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from ortprobe.api.ffi import compiled_ffi


class Holdings(dict[int, dict[Hashable, tuple[Any, ...]]]):
    """What the handles of one type keep, by address. Each step is one dict operation, so it needs no lock."""

    def keep(self, holder: Any, objects: Iterable[Any], slot: Hashable = None) -> None:
        """Add to what `holder` keeps. With a `slot`, replace what was last kept under it."""
        plain = type(compiled_ffi().NULL)  # a pointer of this class owns no memory
        owners = [each for each in objects if type(each) is not plain]
        if slot is None:
            for each in owners:
                self.setdefault(_address(holder), {})[id(each)] = (each,)
        elif owners:
            self.setdefault(_address(holder), {})[slot] = tuple(owners)
        elif self:
            self.get(_address(holder), {}).pop(slot, None)

    def kept_by(self, *holders: Any) -> list[Any]:
        if not self:
            return []
        slots = [objects for holder in holders for objects in self.slots(holder).values()]
        return [each for objects in slots for each in objects]

    def slots(self, holder: Any) -> dict[Hashable, tuple[Any, ...]]:
        return self.get(_address(holder), {}).copy()

    def forget(self, holder: Any) -> object:
        """Returns what was kept, for the caller to hold until ORT has finished releasing `holder`."""
        return self.pop(_address(holder), None)


_by_resource: dict[str, Holdings] = {}


def holdings(resource: str) -> Holdings:
    return _by_resource.setdefault(resource, Holdings())


def _address(pointer: Any) -> int:
    return int(compiled_ffi().cast("uintptr_t", pointer))
