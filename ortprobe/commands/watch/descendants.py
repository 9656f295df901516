"""Finds the processes of a watched command that have ONNX Runtime loaded and write no ledger."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from ortprobe.report.command_line import process_result
from ortprobe.report.data import Result
from ortprobe.system import linux
from ortprobe.system.tracer_library import KEEPER

_RUNTIME = re.compile(r".*/[^/]*onnxruntime[^/]*\.so[^/]*")
_TRACER = re.compile(r".*/libortprobe\.so")
# After each look, wait this many times as long as it took.
_WAIT = 20
_UNSEEN = (
    "it had ONNX Runtime loaded and was not watched, as it was started without ortprobe's environment\n"
    "pass LD_PRELOAD and ORTPROBE_WATCH on to it, or put `ortprobe watch` right before its command"
)


class Descendants:
    """The processes below `root`. `unseen` has a result for each program that ran ORT without the tracer."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._due = 0.0
        self._untraced: set[int] = set()
        self.unseen: dict[str, Result] = {}

    def look_if_due(self, recorded: Collection[int]) -> bool:
        """Looks as often as costs little. Returns whether a process without the tracer has appeared."""
        if time.monotonic() < self._due:
            return False
        began, known = time.process_time(), self._untraced
        self.look(recorded)
        self._due = time.monotonic() + _WAIT * (time.process_time() - began)
        return not self._untraced <= known

    def look(self, recorded: Collection[int]) -> bool:
        """Looks at those that are not `recorded`. Returns whether one is a fork that has yet to call ORT."""
        self._untraced, has_idle_fork = set(), False
        for pid in linux.descendants(self._root, without=os.getpid()):
            if pid in recorded or linux.name_of(pid) == KEEPER:
                continue
            with suppress(OSError):
                has_runtime, has_tracer = _libraries(pid)
                has_idle_fork |= has_runtime and has_tracer
                if not has_tracer:
                    self._untraced.add(pid)
                # A program that is being loaded may have one library before the other.
                if has_runtime and not has_tracer and not _is_preloaded(pid):
                    result = process_result(_arguments(pid) or ["?"], pid)
                    self.unseen.setdefault(result.name, replace(result, error=_UNSEEN))
        return has_idle_fork


def _libraries(pid: int) -> tuple[bool, bool]:
    """Whether a process has ONNX Runtime, and whether it has the tracer."""
    files = linux.mapped_files(pid)
    return any(map(_RUNTIME.fullmatch, files)), any(map(_TRACER.fullmatch, files))


def _arguments(pid: int) -> list[str]:
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).cmdline()
    return []


def _is_preloaded(pid: int) -> bool:
    return "libortprobe.so" in linux.initial_environment(pid).get("LD_PRELOAD", "")
