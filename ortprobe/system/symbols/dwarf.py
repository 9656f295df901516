"""Reads lines and inlined frames with pyelftools: the slow way, for machines with no symbolizer program."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from ortprobe.system.symbols.source_line import SourceLine

_FUNCTION, _INLINED, _NAMESPACE = "DW_TAG_subprogram", "DW_TAG_inlined_subroutine", "DW_TAG_namespace"
_SCOPES = (_FUNCTION, _INLINED, _NAMESPACE, "DW_TAG_lexical_block", "DW_TAG_try_block", "DW_TAG_catch_block")


def read_places(path: str, addresses: list[int]) -> dict[int, list[SourceLine]] | None:
    """`addresses` must be sorted."""
    from elftools.elf import elffile

    open_elf: Any = elffile.ELFFile
    places: dict[int, list[SourceLine]] = {}
    try:
        with open(path, "rb") as file:
            for unit in _units(open_elf(file).get_dwarf_info(follow_links=False), addresses):
                if inside := unit.covered(unit.top, addresses):
                    places |= unit.places(inside)
    except Exception:  # pyelftools answers damaged input with errors of any type.
        return places or None
    return places


def _units(info: Any, addresses: list[int]) -> Iterator[_Unit]:
    """The units that the address index points to. Clang writes no index; then, all units."""
    index = info.get_aranges()
    offsets = {index.cu_offset_at_addr(address) if index else None for address in addresses}
    units = info.iter_CUs() if None in offsets else map(info.get_CU_at, offsets)
    return map(_Unit, units)


class _Unit:
    """One compilation unit."""

    def __init__(self, unit: Any) -> None:
        self.unit = unit
        self.top = unit.get_top_DIE()

    def places(self, addresses: list[int]) -> dict[int, list[SourceLine]]:
        program = self.unit.dwarfinfo.line_program_for_CU(self.unit)
        files = self._files(program)
        chains: dict[int, list[Any]] = {address: [] for address in addresses}
        self._descend(self.top, addresses, chains)
        places = {}
        for address, (file, line) in _rows(program, addresses).items():
            levels = []
            for function in reversed(chains[address]):
                levels.append(SourceLine(_name(function), files.get(file), line))
                file, line = _value(function, "DW_AT_call_file"), _value(function, "DW_AT_call_line")
            places[address] = levels or [SourceLine(None, files.get(file), line)]
        return places

    def covered(self, entry: Any, addresses: list[int]) -> list[int]:
        return sorted({at for low, high in self._ranges(entry) for at in _between(addresses, low, high)})

    def _descend(self, parent: Any, addresses: list[int], chains: dict[int, list[Any]]) -> None:
        """Append to each address's chain the functions that hold it, outermost first."""
        for entry in parent.iter_children():
            if entry.tag not in _SCOPES:
                continue
            inside = addresses if entry.tag == _NAMESPACE else self.covered(entry, addresses)
            for address in inside:
                if entry.tag == _FUNCTION:  # Replaces an alias that covers the same code.
                    chains[address] = [entry]
                elif entry.tag == _INLINED:
                    chains[address].append(entry)
            if inside:
                self._descend(entry, inside, chains)

    def _ranges(self, entry: Any) -> Iterator[tuple[int, int]]:
        if high := entry.attributes.get("DW_AT_high_pc"):
            low = _value(entry, "DW_AT_low_pc")
            yield low, high.value + (0 if high.form.startswith("DW_FORM_addr") else low)
        elif ranges := entry.attributes.get("DW_AT_ranges"):
            base = _value(self.top, "DW_AT_low_pc") or 0
            for item in self.unit.dwarfinfo.range_lists().get_range_list_at_offset(ranges.value, self.unit):
                if hasattr(item, "base_address"):
                    base = item.base_address
                else:
                    start = 0 if item.is_absolute else base
                    yield start + item.begin_offset, start + item.end_offset

    def _files(self, program: Any) -> dict[int, str]:
        # DWARF 5 counts files and folders from 0. Before it, 0 stood for the unit's own.
        first = 0 if program["version"] >= 5 else 1
        folders = [b""] * first + list(program["include_directory"])
        root = _value(self.top, "DW_AT_comp_dir") or b""
        return {
            number: os.fsdecode(os.path.join(root, folders[file.dir_index], file.name))
            for number, file in enumerate(program["file_entry"], first)
        }


def _rows(program: Any, addresses: list[int]) -> dict[int, tuple[int, int]]:
    """The file number and line of each address."""
    rows = {}
    previous = None
    for state in filter(None, (entry.state for entry in program.get_entries())):
        if previous is not None:
            for address in _between(addresses, previous.address, state.address):
                rows[address] = previous.file, previous.line
        previous = None if state.end_sequence else state
    return rows


def _name(entry: Any) -> str | None:
    """The mangled name if there is one. Names are on the declaration, a few references away."""
    plain = None
    for _ in range(8):
        if mangled := _value(entry, "DW_AT_linkage_name"):
            return os.fsdecode(mangled)
        plain = plain or _value(entry, "DW_AT_name")
        links = [
            name for name in ("DW_AT_abstract_origin", "DW_AT_specification") if name in entry.attributes
        ]
        if not links:
            break
        entry = entry.get_DIE_from_attribute(links[0])
    return os.fsdecode(plain) if plain else None


def _between(addresses: list[int], low: int, high: int) -> list[int]:
    return addresses[bisect_left(addresses, low) : bisect_left(addresses, high)]


def _value(entry: Any, name: str) -> Any:
    attribute = entry.attributes.get(name)
    return None if attribute is None else attribute.value
