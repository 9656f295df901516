"""Reads the runs that a process was in: from its ledger, or from the copy that outlives ortprobe.

See native/ort/runs.h and native/ledger/run_file.h.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortprobe.judge.evidence import Site
from ortprobe.ledger import layout, run_folder
from ortprobe.ledger.reader import Ledger
from ortprobe.ledger.sites import DamagedError, Log
from ortprobe.report.frames import Node
from ortprobe.report.killed import RunInProgress


class RecordedRun(NamedTuple):
    """The `run` has no stack yet. `site` is shaped as a handle's, so that its stack starts at the caller."""

    run: RunInProgress
    site: Site


def _text(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])


def shapes_of(field: bytes) -> dict[str, list[int]]:
    """The shapes of a run's inputs, as the tracer spells them."""
    lines = (line.partition("\t") for line in _text(field).split("\n") if "\t" in line)
    return {name: [int(size) for size in sizes.split()] for sizes, _, name in lines}


def _run(record: Any, log: Log, *, failed: bool = False) -> RecordedRun:
    path, op_type = log.text(int(record["model"])), _text(record["op_type"])
    run = RunInProgress(
        path and os.path.basename(path),
        shapes_of(record["inputs"]) or None,
        Node(_text(record["node"]), op_type) if op_type else None,
        path=path,
        bytes=int(record["bytes"]),
        pattern=int(record["pattern"]),
        refused=int(record["refused"]) if failed else None,
    )
    return RecordedRun(run, Site("handle", None, call=log.call(int(record["call"]))))


def runs_in_progress(ledger: Ledger) -> list[RecordedRun]:
    records = ledger.header["runs"]
    return [_run(record, ledger.log) for record in records[records["call"] != 0]]


def refused_run(ledger: Ledger) -> list[RecordedRun]:
    """The latest run that failed for lack of memory, if there is one."""
    record = ledger.header["refused_run"].copy()
    return [_run(record, ledger.log, failed=True)] if record["call"] else []


def _log_of(copy: Any) -> Log:
    """A log that has only the entries of one copy. Those that it had no room for are missing."""
    memory, entries = mmap.mmap(-1, layout.LOG_END, mmap.MAP_PRIVATE), copy["entries"].tobytes()
    for id_ in filter(None, copy["ids"].tolist()):
        head = np.frombuffer(entries, layout.LOG_ENTRY, 1)[0]
        size = head.nbytes + int(head["state_size"]) + int(head["key_size"])
        if size > len(entries):
            raise DamagedError(f"entry {id_} is cut short")
        memory.seek(id_ * layout.LOG_UNIT)
        memory.write(entries[:size])
        entries = entries[size:]
    return Log(memory, ())


def copied_runs(path: Path) -> Iterator[RecordedRun]:
    """The runs in one process's file. Raises OSError or ValueError if it cannot be read."""
    with run_folder.open_file(path) as file:
        if os.fstat(file.fileno()).st_size != layout.MOST_RUNS * layout.RUN_COPY.itemsize:
            raise DamagedError("it has the wrong size")
        copies = np.fromfile(file, layout.RUN_COPY, layout.MOST_RUNS)
    for copy in copies[copies["run"]["call"] != 0]:
        yield _run(copy["run"], _log_of(copy))
