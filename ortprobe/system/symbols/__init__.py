"""Turns addresses into frames, from files on this machine alone.

The best source wins: debug information (lines and inlined frames), then symbol tables (the function),
then nothing but the module and offset. A name is never guessed from the nearest symbol.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from ortprobe.report.data import Frame
from ortprobe.system.symbols import dwarf, go_table, methods, programs
from ortprobe.system.symbols.demangle import readable
from ortprobe.system.symbols.elf import ElfFile, read_elf, separate_debug_file
from ortprobe.system.symbols.source_line import SourceLine

__all__ = ["method_name", "symbolize"]


def symbolize(addresses: Iterable[tuple[str, int]]) -> dict[tuple[str, int], tuple[Frame, ...]]:
    """Map each (module path, ELF virtual address) to at least one frame, innermost inlined call first.

    Give an address inside the call instruction, not the return address. Ask for all addresses at once:
    each module with debug information costs a child process. Unreadable modules give offsets only.
    """
    by_path: dict[str, set[int]] = defaultdict(set)
    for path, address in addresses:
        by_path[path].add(address)
    named = {}
    for path, wanted in by_path.items():
        known = _known(path, _identity(path))
        if missing := sorted(wanted - known.keys()):
            known.update(_look_up(path, missing))
        named.update({(path, address): known[address] for address in wanted})
    return named


def method_name(path: str, address: int) -> str | None:
    """For an address in a stripped ORT or provider. The first call for a file reads all its classes."""
    return methods.method_at(path, _identity(path), address)


@lru_cache(maxsize=512)
def _known(path: str, identity: tuple[int, ...]) -> dict[int, tuple[Frame, ...]]:
    """The answers so far for one file. `identity` keeps a rebuilt file from getting its old ones."""
    return {}


def _identity(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _look_up(path: str, addresses: list[int]) -> dict[int, tuple[Frame, ...]]:
    module = os.path.basename(path).removesuffix(" (deleted)") or None
    symbols: dict[int, str] = {}
    places: dict[int, list[SourceLine]] = {}
    if elf := read_elf(path):
        in_code = [address for address in addresses if elf.is_code(address)]
        debug = elf if elf.has_lines else separate_debug_file(elf)
        symbols = elf.functions_at(in_code)
        if debug and debug is not elf:
            symbols |= debug.functions_at(in_code)
        if debug and debug.has_lines and in_code:
            places = _places(debug, in_code)
        else:
            places = go_table.read_places(elf, in_code)
    return {at: _frames(module, at, symbols.get(at), places.get(at, [])) for at in addresses}


def _places(debug: ElfFile, addresses: list[int]) -> dict[int, list[SourceLine]]:
    for reader in (programs.llvm_symbolizer, programs.addr2line, dwarf.read_places):
        places = reader(debug.path, addresses)
        if places is not None:
            return places
    return {}


def _frames(
    module: str | None, offset: int, symbol: str | None, places: list[SourceLine]
) -> tuple[Frame, ...]:
    # Without a line, the programs answer with the nearest symbol, whether or not it covers the address.
    if not any(place.line for place in places):
        places = [SourceLine(None, None, None)]
    # The symbol of a static C++ function is qualified, and its name in the debug information is not.
    outermost = places[-1]._replace(function=symbol or places[-1].function)
    return tuple(
        Frame(
            module=module,
            function=readable(place.function) if place.function else None,
            file=os.path.normpath(place.file) if place.file else None,
            line=place.line or None,
            offset=offset,
        )
        for place in (*places[:-1], outermost)
    )
