"""Compiles C and C++ fixtures, once for each distinct source and command line."""

import hashlib
import os
import shlex
import subprocess
from pathlib import Path

from support import cache

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
CDEFS = ROOT / "cdefs"


def compile_library(source, *, defines=(), flags=(), name=None):
    """A shared library with debug information, named `lib<stem>.so` unless `name` is given.

    `source` is a path, a name in tests/fixtures, or a list of those. `defines` holds "NAME" or "NAME=VALUE".
    `flags` come last on the command line, so they can name libraries and override `-O0`.
    """
    sources = _sources(source)
    return _compile(sources, name or f"lib{sources[0].stem}.so", defines, ["-shared", "-fPIC", *flags])


def compile_program(source, *, defines=(), flags=(), name=None):
    """An executable; the arguments are those of `compile_library`."""
    sources = _sources(source)
    return _compile(sources, name or sources[0].stem, defines, flags)


def line_of(source, marker):
    """The number of the one line of `source` that contains `marker`."""
    lines = _sources(source)[0].read_text().splitlines()
    found = [number for number, line in enumerate(lines, 1) if marker in line]
    assert len(found) == 1, f"{marker!r} is on lines {found} of {source}"
    return found[0]


def _sources(source):
    return [FIXTURES / each for each in (source if isinstance(source, list | tuple) else [source])]


def _compile(sources, name, defines, flags):
    is_cxx = any(source.suffix in {".cc", ".cpp", ".cxx"} for source in sources)
    compiler = os.environ.get("CXX", "c++") if is_cxx else os.environ.get("CC", "cc")
    command = [
        *shlex.split(compiler),
        "-std=gnu++17" if is_cxx else "-std=gnu11",
        *("-g", "-O0", "-Wall", "-Wextra", "-pthread", f"-I{CDEFS}", f"-I{FIXTURES}"),
        *(f"-D{define}" for define in defines),
        *map(str, sources),
        *map(str, flags),
        "-ldl",
    ]
    folders = {CDEFS, FIXTURES, *(source.parent for source in sources)}
    headers = sorted(header for folder in folders for header in folder.glob("*.h"))
    digest = hashlib.sha256(repr((command, name)).encode())
    for path in [*sources, *headers]:
        digest.update(path.read_bytes())

    def fill(folder):
        done = subprocess.run([*command, "-o", str(folder / name)], capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"{shlex.join(command)} failed:\n{done.stderr}")

    return cache.entry(f"built/{digest.hexdigest()[:20]}", fill) / name
