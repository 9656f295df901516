"""Where each thread stood in a process that ran out of time."""

from __future__ import annotations

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ortprobe.judge.stacks import Stacks
from ortprobe.ledger.file import LedgerFile
from ortprobe.ledger.nodes import StoppedThread, stopped_threads
from ortprobe.ledger.python_frames import is_users
from ortprobe.measure.scope import MethodNames, name_addresses
from ortprobe.report.data import Frame, Threads

_PYTHON_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def _python_stack(path: Path) -> list[Frame]:
    """From faulthandler's text, which escapes all but printable ASCII."""
    text = ""
    with suppress(OSError):
        text = path.read_text(encoding="ascii", errors="replace")
    rows = (
        [_ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), part) for part in row]
        for row in _PYTHON_FRAME.findall(text)
    )
    return [
        Frame(os.path.basename(file), name, file, int(line)) for file, line, name in rows if is_users(file)
    ]


def _stack(thread: StoppedThread, stacks: Stacks, folder: Path) -> tuple[Frame, ...]:
    """Native code, then the Python code that runs inside the call in progress, then the call's own stack."""
    callers = stacks.whole(replace(thread.site, native=())) if thread.site.call else ()
    python = _python_stack(folder / f"python-stack-{thread.id}")
    inside = takewhile(lambda frame: frame not in callers, python)
    return (*stacks.raw(thread.site), *inside, *callers)


def threads_at_time_out(ledger: LedgerFile) -> list[Threads]:
    """Those in a node or a call come first. Threads that stand in the same place are one entry."""
    stopped = stopped_threads(ledger)
    sites = [thread.site for thread in stopped]
    stacks, names = Stacks(name_addresses), MethodNames(sites)
    stacks.prepare(sites)
    places = Counter(
        Threads(
            during=thread.site.outermost.function if thread.site.outermost else None,
            node=thread.node,
            stack=names.stack(_stack(thread, stacks, ledger.path.parent)),
        )
        for thread in stopped
    )
    found = [replace(place, count=count) for place, count in places.items()]
    return sorted(found, key=lambda threads: (not threads.node, not threads.during))
