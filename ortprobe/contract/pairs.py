"""Reads `[[pair]]` tables: the create and destroy functions of libraries other than ORT."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ortprobe.contract.c_api import ALLOCATOR_BLOCK, cdefs_directory
from ortprobe.errors import UsageError
from ortprobe.system.files import read_toml

# Sizes that no one argument holds, each named after a function with such arguments. In the order of
# native/hooks/vendor_sizes.c.
SIZE_FORMULAS = (
    "cudaMallocPitch",
    "cudaMalloc3D",
    "cudaMallocArray",
    "cudaMalloc3DArray",
    "cudaMallocMipmappedArray",
    "cuArrayCreate",
    "cuArray3DCreate",
)
MAX_ARGUMENT = 13  # the last argument that the tracer forwards

_KEYS = (
    *("resource", "create", "handle", "destroy", "destroy_handle", "destroy_size"),
    *("success", "size", "bits", "counted", "device", "in_context"),
)
_SUCCESS = ("zero", "pointer", "always")
_RESERVED = (ALLOCATOR_BLOCK, "heap", "arena", "mapping", "fd", "thread", "library")
_SYMBOL = re.compile(r"[A-Za-z_][A-Za-z0-9_$.]*")
_ARGUMENT = re.compile(r"(\*?)arg([0-9]{1,2})")
_EXAMPLE = 'write [[pair]] tables with keys such as resource = "foo_t", create = "foo_new", handle = "*arg0"'


@dataclass(frozen=True)
class Location:
    """Where a vendor call has its handle: argument `index` (None for the return value), or behind it."""

    index: int | None
    indirect: bool = False
    bits: int = 64


@dataclass(frozen=True)
class Pair:
    """A create function outside ORT's tables, and the functions that undo it.

    `success` is "zero" (the call returns 0), "pointer" (it returns an address of 4096 or more) or "always".
    With no `destroy`, the object ends when the heap block that contains the handle is freed.
    `counted` handles are references to a shared object. `size` is the index of a byte-count argument,
    or one of `SIZE_FORMULAS`. With `device`, those bytes are on a device and no part of the process's
    resident memory. An `in_context` resource ends with the CUDA context that it was made in. With
    `destroy_size`, the index of a byte count, a destroy ends every handle in that range of addresses.
    """

    resource: str
    create: str
    handle: Location
    destroy: tuple[str, ...]
    destroy_handle: Location | None
    success: Literal["zero", "pointer", "always"] = "zero"
    size: int | str | None = None
    counted: bool = False
    device: bool = False
    in_context: bool = False
    destroy_size: int | None = None

    @property
    def is_address(self) -> bool:
        """Whether it hands out a block, whose address the caller must keep in order to free it."""
        handed_out = self.handle.indirect or self.handle.index is None
        one_by_one = bool(self.destroy) and not self.counted and self.destroy_size is None
        return handed_out and one_by_one and self.size is not None and self.handle.bits == 64


@functools.cache
def vendor_pairs() -> tuple[Pair, ...]:
    """Reads the built-in pairs: those of CUDA, cuBLAS, cuDNN, TensorRT, HIP and the like."""
    # Unchecked against each other, since hipFree ends two resources.
    return tuple(
        pair for entry in read_toml(cdefs_directory() / "vendor-pairs.toml")["pair"] for pair in _pairs(entry)
    )


def device_resources(added: Iterable[Pair] = ()) -> frozenset[str]:
    """Names the resources whose bytes are device memory, among the built-in pairs and those `added`."""
    return frozenset(pair.resource for pair in (*vendor_pairs(), *added) if pair.device)


def read_pairs(path: str | os.PathLike[str]) -> tuple[Pair, ...]:
    """Reads the pairs of one TOML file, in the format that cdefs/vendor-pairs.toml describes."""
    document = read_toml(path)
    try:
        _check_keys(document, ("pair",))
    except UsageError as error:
        raise UsageError(f"{path}: {error.problem}", _EXAMPLE) from None
    entries = document.get("pair")
    if not entries or not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise UsageError(f"{path} has no [[pair]] tables", _EXAMPLE)

    pairs: list[Pair] = []
    first_user: dict[str, Pair] = {}  # of each function
    for number, entry in enumerate(entries, 1):
        try:
            for pair in _pairs(entry):
                for symbol in (pair.create, *pair.destroy):
                    if (earlier := first_user.setdefault(symbol, pair)) is not pair:
                        _check_agreement(earlier, pair)
                pairs.append(pair)
        except UsageError as error:
            raise UsageError(f"{path}: pair {number}: {error.problem}", error.remedy) from None
    return tuple(pairs)


def _pairs(entry: dict[str, Any]) -> Iterator[Pair]:
    """Checks one table, and yields a pair for each of its create functions."""
    _check_keys(entry, _KEYS)
    for key in ("resource", "create", "handle"):
        if key not in entry:
            raise UsageError(f"{key} is missing", "every pair needs resource, create and handle")

    resource = entry["resource"]
    if not isinstance(resource, str) or not resource.strip() or not resource.isprintable():
        raise _bad("resource", resource, 'the name of the type to report, such as "foo_t"')
    if resource in _RESERVED:
        raise _bad("resource", resource, "a name that ortprobe does not use for a resource of its own")
    bits = entry.get("bits", 64)
    if type(bits) is not int or bits not in (32, 64):
        raise _bad("bits", bits, "32 for a handle that is an int, or 64")
    counted, device, in_context = (_flag(entry, key) for key in ("counted", "device", "in_context"))

    creators = _symbols("create", entry["create"])
    if not creators:
        raise _bad("create", [], "at least one function")
    handle = _location("handle", entry["handle"], bits)
    destroy = _destroyers(entry, creators)
    destroy_handle = _location("destroy_handle", entry.get("destroy_handle", "arg0"), bits)
    success, size = _success(entry, handle), entry.get("size")
    if size not in SIZE_FORMULAS:
        size = _byte_count("size", size, handle)
    destroy_size = _byte_count("destroy_size", entry.get("destroy_size"), destroy_handle)
    if (in_context or destroy_size is not None) and (counted or not destroy):
        raise UsageError(
            f"{'in_context' if in_context else 'destroy_size'} does not go with counted or with destroy = []",
            "remove one of the two",
        )
    for create in creators:
        yield Pair(
            resource,
            create,
            handle,
            destroy,
            destroy_handle if destroy else None,
            success,
            size,
            counted,
            device,
            in_context,
            destroy_size,
        )


def _flag(entry: dict[str, Any], key: str) -> bool:
    value = entry.get(key, False)
    if not isinstance(value, bool):
        raise _bad(key, value, "true or false")
    return value


def _check_keys(table: dict[str, Any], known: tuple[str, ...]) -> None:
    for key in table:
        if key not in known:
            import difflib

            guess = "".join(f"did you mean {close}? " for close in difflib.get_close_matches(key, known, 1))
            raise UsageError(f"unknown key {key!r}", f"{guess}the keys are {', '.join(known)}")


def _bad(key: str, value: object, expected: str) -> UsageError:
    return UsageError(f"{key} cannot be {value!r}", f"use {expected}")


def _symbol(key: str, value: object) -> str:
    if isinstance(value, str) and _SYMBOL.fullmatch(value):
        return value
    raise _bad(
        key, value, "the function's name as `nm -D` shows it, mangled if it is C++ and without @version"
    )


def _symbols(key: str, value: object) -> tuple[str, ...]:
    names = value if isinstance(value, list) else [value]
    return tuple(dict.fromkeys(_symbol(key, name) for name in names))


def _argument(value: object, bits: int = 64) -> Location | None:
    found = _ARGUMENT.fullmatch(value) if isinstance(value, str) else None
    return Location(int(found[2]), bool(found[1]), bits) if found and int(found[2]) <= MAX_ARGUMENT else None


def _location(key: str, value: object, bits: int) -> Location:
    if value == "return" and key == "handle":
        return Location(None, bits=bits)
    if argument := _argument(value, bits):
        return argument
    choices = f'"arg0" to "arg{MAX_ARGUMENT}", with * in front where the argument points to the handle'
    raise _bad(key, value, f'"return", or {choices}' if key == "handle" else choices)


def _destroyers(entry: dict[str, Any], creators: tuple[str, ...]) -> tuple[str, ...]:
    if "destroy" not in entry:
        raise UsageError(
            "destroy is missing",
            "name the function that undoes it, or write destroy = [] for an object that ends with `delete`",
        )
    destroy = _symbols("destroy", entry["destroy"])
    for create in creators:
        if create in destroy:
            raise _bad("destroy", create, "a function other than create")
    if not destroy and "destroy_handle" in entry:
        raise UsageError("destroy_handle has no destroy function", "name one, or remove destroy_handle")
    return destroy


def _success(entry: dict[str, Any], handle: Location) -> Any:
    returned = handle.index is None
    if returned and handle.bits == 32 and entry.get("success") != "always":
        raise UsageError("a returned 32-bit handle cannot also tell of failure", 'add success = "always"')
    success = entry.get("success", "pointer" if returned else "zero")
    if success not in _SUCCESS:
        raise _bad("success", success, '"zero" (it returns 0), "pointer" (it returns an address) or "always"')
    if returned and success == "zero":
        raise _bad("success", success, '"pointer" or "always" where the handle is the return value')
    return success


def _byte_count(key: str, value: object, handle: Location) -> int | None:
    if value is None:
        return None
    argument = _argument(value)
    if argument and not argument.indirect and argument.index != handle.index:
        return argument.index
    raise _bad(key, value, f'the argument that holds the byte count, from "arg0" to "arg{MAX_ARGUMENT}"')


def _check_agreement(earlier: Pair, pair: Pair) -> None:
    """Refuses two pairs that give one function two meanings, as a function has only one hook."""
    if pair.create == earlier.create:
        raise UsageError(f"{pair.create} is the create function of an earlier pair", "keep one of the two")
    if pair.create in earlier.destroy or earlier.create in pair.destroy:
        both = pair.create if pair.create in earlier.destroy else earlier.create
        raise UsageError(f"{both} is named both as create and as destroy", "give it one role")
    shared = [name for name in pair.destroy if name in earlier.destroy]
    if shared and (pair.resource, pair.destroy_handle) != (earlier.resource, earlier.destroy_handle):
        raise UsageError(
            f"{shared[0]} also destroys {earlier.resource}, in an earlier pair",
            "give pairs that share a destroy function the same resource, destroy_handle and bits",
        )
