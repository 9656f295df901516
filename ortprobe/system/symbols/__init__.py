"""Turns addresses into functions, files and lines, from files on this machine alone.

The best source wins: debug information (lines and inlined frames), then symbol tables (the function),
then nothing but the module and offset. A name is never guessed from the nearest symbol.
"""

from __future__ import annotations

import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ortprobe.system.elf import UNREADABLE, Elf, string_at
from ortprobe.system.executables import readable_path
from ortprobe.system.symbols.demangle import readable
from ortprobe.system.symbols.go_lines import go_lines
from ortprobe.system.symbols.lines import SourceLine, debug_lines
from ortprobe.system.symbols.methods import VirtualMethods

__all__ = ["CodeLocation", "method_name", "symbolize"]

DEBUG_ROOT = "/usr/lib/debug"
_STT_FUNC, _STB_LOCAL = 2, 0


class CodeLocation(NamedTuple):
    """What is known of an address, at one level of inlining. `module` is a file's name."""

    module: str | None = None
    function: str | None = None
    file: str | None = None
    line: int | None = None
    offset: int | None = None


def symbolize(addresses: Iterable[tuple[str, int]]) -> dict[tuple[str, int], tuple[CodeLocation, ...]]:
    """Map each (module path, ELF virtual address) to at least one location, innermost inlined call first.

    Give an address inside the call instruction, not the return address. Ask for all addresses at once:
    each module with debug information costs a child process. Unreadable modules give offsets only.
    """
    by_path: dict[str, set[int]] = defaultdict(set)
    for path, address in addresses:
        by_path[path].add(address)
    named = {}
    for path, wanted in by_path.items():
        known = _known(path, _file_version(path))
        if missing := sorted(wanted - known.keys()):
            known.update(_look_up(path, missing))
        named.update({(path, address): known[address] for address in wanted})
    return named


def method_name(path: str, address: int) -> str | None:
    """Names the virtual method at an address in a stripped ORT or provider, where that can be done.

    The first call for a file reads all its classes.
    """
    try:
        methods = _virtual_methods(path, _file_version(path))
        return methods.name(address) if methods else None
    except (*UNREADABLE, RecursionError):
        return None


@lru_cache(maxsize=8)
def _virtual_methods(path: str, version: tuple[int, ...]) -> VirtualMethods | None:
    elf = Elf(readable_path(path))
    return VirtualMethods(elf) if b"N11onnxruntime" in elf.contents(".rodata") else None


@lru_cache(maxsize=512)
def _known(path: str, version: tuple[int, ...]) -> dict[int, tuple[CodeLocation, ...]]:
    """The answers so far for one file."""
    return {}


def _file_version(path: str) -> tuple[int, ...]:
    """A key for the caches, which keeps a rebuilt file from getting its old answers."""
    try:
        status = os.stat(readable_path(path))
    except (OSError, ValueError):
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _look_up(path: str, addresses: list[int]) -> dict[int, tuple[CodeLocation, ...]]:
    module = os.path.basename(path).removesuffix(" (deleted)") or None
    symbols: dict[int, str] = {}
    lines: dict[int, list[SourceLine]] = {}
    with suppress(*UNREADABLE):  # what was read before the damage still counts
        elf = Elf(readable_path(path))
        in_code = [address for address in addresses if elf.is_code(address)]
        symbols = _functions_at(elf, in_code)
        debug = elf if _has_lines(elf) else _separate_debug_file(elf)
        if debug and debug is not elf:
            symbols |= _functions_at(debug, in_code)
        if in_code:
            lines = (
                debug_lines(debug.path, in_code) if debug and _has_lines(debug) else go_lines(elf, in_code)
            )
    return {at: _locations(module, at, symbols.get(at), lines.get(at, [])) for at in addresses}


def _locations(
    module: str | None, offset: int, symbol: str | None, lines: list[SourceLine]
) -> tuple[CodeLocation, ...]:
    # Without a line, the programs answer with the nearest symbol, whether or not it covers the address.
    if not any(each.line for each in lines):
        lines = [SourceLine(None, None, None)]
    # The symbol of a static C++ function is qualified, and its name in the debug information is not.
    outermost = lines[-1]._replace(function=symbol or lines[-1].function)
    return tuple(
        CodeLocation(
            module=module,
            function=readable(function) if function else None,
            file=os.path.normpath(file) if file else None,
            line=line or None,
            offset=offset,
        )
        for function, file, line in (*lines[:-1], outermost)
    )


def _functions_at(elf: Elf, addresses: list[int]) -> dict[int, str]:
    """The mangled name for each address that lies within a function symbol's size."""
    symbols, names = elf.symbols(".symtab" if ".symtab" in elf.sections else ".dynsym")
    is_function = ((symbols["info"] & 15) == _STT_FUNC) & (symbols["section"] != 0) & (symbols["size"] != 0)
    symbols = symbols[is_function]
    symbols = symbols[np.argsort(symbols["at"])]
    starts = np.ascontiguousarray(symbols["at"])
    ends = np.searchsorted(starts, np.array(addresses, dtype=np.uint64), side="right")
    found = {}
    for address, end in zip(addresses, ends.tolist(), strict=True):
        if end == 0:
            continue
        first = int(np.searchsorted(starts, starts[end - 1]))
        aliases = [
            (info >> 4 == _STB_LOCAL, string_at(names, name))
            for name, info, _, _, start, size in symbols[first:end].tolist()
            if address < start + size
        ]
        if aliases:
            # The name that people call is exported and short: malloc, not __GI___libc_malloc.
            _, best = min(aliases, key=lambda alias: (alias[0], len(alias[1]), alias[1]))
            found[address] = best
    return found


def _has_lines(elf: Elf) -> bool:
    return ".debug_line" in elf.sections or ".zdebug_line" in elf.sections


def _separate_debug_file(elf: Elf) -> Elf | None:
    """Looks where gdb does, by build id and then by debuglink. A file from another build is passed over."""
    build_id, link = _build_id(elf), elf.contents(".gnu_debuglink")
    for path in _debug_paths(elf.path, build_id, string_at(link, 0) if link else ""):
        with suppress(*UNREADABLE):
            debug = Elf(os.path.realpath(path))
            is_same_build = _build_id(debug) == build_id if build_id else _crc(debug.path) == link[-4:]
            if is_same_build and debug.path != elf.path:
                return debug
    return None


def _build_id(elf: Elf) -> str:
    """Hexadecimal, or empty. In its section it follows the note's three words and the name "GNU"."""
    return elf.contents(".note.gnu.build-id")[16:].hex()


def _debug_paths(path: str, build_id: str, link: str) -> Iterator[str]:
    if build_id:
        yield f"{DEBUG_ROOT}/.build-id/{build_id[:2]}/{build_id[2:]}.debug"
    if link:
        folder = os.path.dirname(path)
        yield from (f"{folder}/{link}", f"{folder}/.debug/{link}", f"{DEBUG_ROOT}{folder}/{link}")


def _crc(path: str) -> bytes:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc.to_bytes(4, "little")
