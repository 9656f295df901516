"""Compiles the program and runs it on each build. Nothing is said to reproduce that was not seen to."""

from __future__ import annotations

import os
import shlex
import shutil
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ortprobe.commands.check.bug_report.children import Children, Ended
from ortprobe.commands.check.bug_report.program.checks import UNJUDGED, Check
from ortprobe.commands.check.bug_report.program.source import Program, source
from ortprobe.report.data import RuntimeInfo
from ortprobe.system.elf import Elf
from ortprobe.system.library_check import exports


@dataclass(frozen=True)
class Verified:
    """`doubt` says why the program is not known to show the finding. `detail` adds to it, with paths."""

    text: str
    runs: dict[RuntimeInfo, Ended]
    doubt: str | None = None
    detail: str = ""


def preloads(program: Program) -> list[Path]:
    """Python's library, if the user's libraries expect to be loaded into Python, as those in wheels do."""
    if not any(map(_calls_python, program.libraries)):
        return []
    return [Path(sysconfig.get_config_var("LIBDIR"), sysconfig.get_config_var("INSTSONAME"))]


def _calls_python(library: Path) -> bool:
    symbols, names = Elf(library).symbols(".dynsym")
    return any(names.startswith(b"Py", name) for name in symbols["name"][symbols["section"] == 0])


def verify(
    children: Children, program: Program, checks: Sequence[Check], model: Path, builds: Sequence[RuntimeInfo]
) -> Verified:
    """The program with the first check that shows the finding on the first build."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not compiler or not shutil.which(compiler[0]):
        text = source(program, next(iter(checks), UNJUDGED))
        return Verified(text, {}, "it was not run, since no C compiler was found", "install cc, or set CC")

    if not exports(builds[0].path, "OrtGetApiBase"):
        text = source(program, next(iter(checks), UNJUDGED))
        return Verified(text, {}, "it was not run, since this build is a Python module that C cannot call")

    preloaded = " ".join(map(str, [os.environ.get("LD_PRELOAD", ""), *preloads(program)]))
    folder = children.new_folder()
    file, binary = folder / "reproduce.c", folder / "reproduce"

    def run(build: RuntimeInfo) -> Ended:
        libraries = (path.absolute() for path in program.libraries)
        return children.command(
            [binary, Path(build.path).absolute(), model, *libraries], LD_PRELOAD=preloaded
        )

    # A program that misses the fault would exit with 0, and so call every build fixed. The last never does.
    for check in [*checks, UNJUDGED]:
        text = source(program, check)
        file.write_text(text)
        compiled = children.command([*compiler, file, "-o", binary, "-ldl"])
        if compiled.status != 0:
            return Verified(text, {}, "it did not compile", compiled.output)
        ended = run(builds[0])
        if ended.status == 1:
            return Verified(text, {builds[0]: ended} | {build: run(build) for build in builds[1:]})
        if ended.status not in (0, 3):
            return Verified(text, {}, f"it {ended.how}", ended.output)
    return Verified(text, {}, "it does the same work, but cannot see the fault by itself")
