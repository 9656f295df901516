"""Finds the file, the line and the inlined calls of addresses in DWARF."""

from __future__ import annotations

import os
import re
import subprocess
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

# The faster first. Both answer in addr2line's format.
_PROGRAMS = (("llvm-symbolizer", "--output-style=GNU", "--no-demangle"), ("addr2line",))
# llvm-symbolizer takes over 60 MB for any file. What addr2line takes follows the file's size.
_SMALL_FILE_BYTES = 8_000_000
_is_sparing = ContextVar("is_sparing", default=False)
# addr2line needs about a minute for the gigabytes of debug information in a debug build of ORT.
_TIMEOUT_SECONDS = 180
# These would let the programs download debug files, change their output, or put them under the tracer.
_HIDDEN_VARIABLES = ("DEBUGINFOD_URLS", "LLVM_SYMBOLIZER_OPTS", "LD_PRELOAD")
_ADDRESS_LINE = re.compile(r"^0x([0-9a-f]{1,16})\n", re.MULTILINE)
# A file name may hold line breaks, so a place ends only at a line number.
_PLACE_LINES = re.compile(r"([^\n]*)\n(.*?):(\d+|\?)(?: \(discriminator \d+\))?\n", re.DOTALL)

_FUNCTION, _INLINED, _NAMESPACE = "DW_TAG_subprogram", "DW_TAG_inlined_subroutine", "DW_TAG_namespace"
_SCOPES = (_FUNCTION, _INLINED, _NAMESPACE, "DW_TAG_lexical_block", "DW_TAG_try_block", "DW_TAG_catch_block")


class SourceLine(NamedTuple):
    """One level of inlining. `function` is mangled where the debug information has a mangled name."""

    function: str | None
    file: str | None
    line: int | None


@contextmanager
def sparing_memory() -> Iterator[None]:
    """Prefers the smaller program to the faster one, for use beside a process that is still running."""
    token = _is_sparing.set(True)
    try:
        yield
    finally:
        _is_sparing.reset(token)


def debug_lines(path: str, addresses: list[int]) -> dict[int, list[SourceLine]]:
    """The lines of sorted `addresses` from a file's DWARF, innermost inlined call first.

    pyelftools is far slower than the programs, but a production container seldom has either of those.
    """
    is_small = _is_sparing.get() and os.path.getsize(path) <= _SMALL_FILE_BYTES
    for program in reversed(_PROGRAMS) if is_small else _PROGRAMS:
        if lines := _ask_program(program, path, addresses):
            return lines
    return _read_dwarf(path, addresses)


def _ask_program(program: tuple[str, ...], path: str, addresses: list[int]) -> dict[int, list[SourceLine]]:
    """Asks a symbolizer program for the lines. Empty if it is missing or fails."""
    try:
        done = subprocess.run(
            [*program, "--addresses", "--functions", "--inlines", f"--exe={path}"],
            input="".join(f"{address:#x}\n" for address in addresses).encode(),
            capture_output=True,
            env={name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES},
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    parts = _ADDRESS_LINE.split(os.fsdecode(done.stdout))
    lines = {
        int(address, 16): [
            SourceLine(_unless_unknown(function), _unless_unknown(file), None if line == "?" else int(line))
            for function, file, line in _PLACE_LINES.findall(text)
        ]
        for address, text in zip(parts[1::2], parts[2::2], strict=True)
    }
    # A program too old for the file's format warns, answers "unknown" throughout and exits with 0.
    has_line = any(each.line for levels in lines.values() for each in levels)
    return lines if has_line or not done.stderr else {}


def _unless_unknown(text: str) -> str | None:
    return None if text == "??" else text


def _read_dwarf(path: str, addresses: list[int]) -> dict[int, list[SourceLine]]:
    from elftools.elf import elffile

    open_elf: Any = elffile.ELFFile
    lines: dict[int, list[SourceLine]] = {}
    # pyelftools answers damaged input with errors of any type.
    with suppress(Exception), open(path, "rb") as file:
        info = open_elf(file).get_dwarf_info(follow_links=False)
        index = info.get_aranges()
        offsets = {index.cu_offset_at_addr(address) if index else None for address in addresses}
        # Clang writes no index of addresses, and then every unit is read.
        for unit in map(_Unit, info.iter_CUs() if None in offsets else map(info.get_CU_at, offsets)):
            if inside := unit.covered(unit.top, addresses):
                lines |= unit.lines(inside)
    return lines


class _Unit:
    """One compilation unit of DWARF, as pyelftools reads it."""

    def __init__(self, unit: Any) -> None:
        self.unit = unit
        self.top = unit.get_top_DIE()

    def lines(self, addresses: list[int]) -> dict[int, list[SourceLine]]:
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
        """Those of `addresses` that lie in the code of a unit, a function or a block."""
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
