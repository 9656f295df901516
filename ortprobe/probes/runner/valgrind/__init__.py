"""Runs a probe's child under memcheck, and turns the errors of the code under test into findings."""

from __future__ import annotations

import shutil
from pathlib import Path

from ortprobe.errors import UsageError
from ortprobe.report.data import Finding

__all__ = ["findings", "require", "wrap"]

_OPTIONS = (
    "--tool=memcheck",
    "--xml=yes",
    "--track-origins=yes",
    "--num-callers=40",
    "--error-limit=no",
    "--error-exitcode=0",
    # Leaks and mismatched frees are ortprobe's own findings.
    "--show-leak-kinds=none",
    "--show-mismatched-frees=no",
    # ortprobe names the frames, as it does for every other finding. Only --trace-redir logs where each
    # library was loaded without also logging every allocation.
    "--trace-redir=yes",
    "--read-inline-info=no",
    "--demangle=no",
    "--keep-debuginfo=yes",
    # Or a spinning pool thread starves the thread that it waits for.
    "--fair-sched=try",
    # A killed child would leave the debugger's pipes behind.
    "--vgdb=no",
    "--child-silent-after-fork=yes",
)


def require() -> None:
    if shutil.which("valgrind") is None:
        raise UsageError(
            "--valgrind needs valgrind, which is not on PATH",
            "install it: conda install -c conda-forge valgrind (or apt install valgrind, which may be older)",
        )


def wrap(command: list[str], directory: Path) -> tuple[list[str], dict[str, str]]:
    """The command that runs `command` under memcheck, and what to add to its environment."""
    stem = str(directory).replace("%", "%%") + "/valgrind-%p"
    # The first makes the tracer announce API calls. The second keeps valgrind from downloading debug files.
    environment = {"ORTPROBE_VALGRIND": "1", "DEBUGINFOD_URLS": ""}
    return ["valgrind", *_OPTIONS, f"--xml-file={stem}.xml", f"--log-file={stem}.log", *command], environment


def findings(directory: Path, pid: int) -> list[Finding]:
    """The `memory-error` findings of a wrapped process that has ended, in whatever way."""
    from ortprobe.probes.runner.valgrind import blame, output

    stem = directory / f"valgrind-{pid}"
    errors = output.read_errors(stem.with_suffix(".xml"))
    return blame.to_findings(errors, output.read_load_biases(stem.with_suffix(".log")))
