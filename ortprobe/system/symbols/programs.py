"""Asks llvm-symbolizer or addr2line for lines. Each reader gives None if its program is missing or fails."""

from __future__ import annotations

import json
import os
import re
import subprocess

from ortprobe.system.symbols.source_line import SourceLine

# addr2line needs about a minute for the gigabytes of debug information in a debug build of ORT.
_TIMEOUT_SECONDS = 180
# These would let the programs download debug files, change their output, or put them under the tracer.
_HIDDEN_VARIABLES = ("DEBUGINFOD_URLS", "LLVM_SYMBOLIZER_OPTS", "LD_PRELOAD")

_ADDRESS_LINE = re.compile(r"^0x([0-9a-f]{16})\n", re.MULTILINE)
# A file name may hold line breaks, so a place ends only at a line number.
_PLACE_LINES = re.compile(r"([^\n]*)\n(.*?):(\d+|\?)(?: \(discriminator \d+\))?\n", re.DOTALL)


def llvm_symbolizer(path: str, addresses: list[int]) -> dict[int, list[SourceLine]] | None:
    command = ["llvm-symbolizer", "--output-style=JSON", "--inlines", "--no-demangle", f"--obj={path}"]
    answer = _ask(command, addresses)
    if answer is None:
        return None
    output, complained = answer
    places = {}
    try:
        for line in output.splitlines():
            record = json.loads(line)
            places[int(record["Address"], 16)] = [
                SourceLine(level["FunctionName"], level["FileName"], level["Line"])
                for level in record["Symbol"]
            ]
    except (ValueError, KeyError, TypeError):
        return None
    return _unless_failed(places, complained)


def addr2line(path: str, addresses: list[int]) -> dict[int, list[SourceLine]] | None:
    answer = _ask(["addr2line", "--addresses", "--functions", "--inlines", f"--exe={path}"], addresses)
    if answer is None:
        return None
    output, complained = answer
    parts = _ADDRESS_LINE.split(os.fsdecode(output))
    places = {
        int(address, 16): [
            SourceLine(_unless_unknown(function), _unless_unknown(file), None if line == "?" else int(line))
            for function, file, line in _PLACE_LINES.findall(text)
        ]
        for address, text in zip(parts[1::2], parts[2::2], strict=True)
    }
    return _unless_failed(places, complained)


def _unless_unknown(text: str) -> str | None:
    return None if text == "??" else text


def _unless_failed(
    places: dict[int, list[SourceLine]], complained: bool
) -> dict[int, list[SourceLine]] | None:
    """A program too old for the file's format warns, answers "unknown" throughout and exits with 0."""
    has_line = any(place.line for levels in places.values() for place in levels)
    return places if has_line or (places and not complained) else None


def _ask(command: list[str], addresses: list[int]) -> tuple[bytes, bool] | None:
    """The program's output, and whether it wrote to standard error."""
    try:
        done = subprocess.run(
            command,
            input="".join(f"{address:#x}\n" for address in addresses).encode(),
            capture_output=True,
            env={name: value for name, value in os.environ.items() if name not in _HIDDEN_VARIABLES},
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout, bool(done.stderr)
