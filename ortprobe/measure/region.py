"""Judges a region that a watched program marked with ortprobe.h. The tracer runs this file as a program.

The question comes on standard input, as native/region/region.c writes it.
The answer is "0" for a clean region, or "1" and the message.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortprobe.judge.evidence import Misuse
from ortprobe.judge.verdict import Observation
from ortprobe.ledger import LedgerFile, ledger_files
from ortprobe.ledger.tables import Tables
from ortprobe.measure.scope import Scope
from ortprobe.report import messages
from ortprobe.report.data import Finding, Result
from ortprobe.report.policy import make_report
from ortprobe.report.suppressions import load_suppressions, project_suppressions


@dataclass
class Question:
    """`misused` has the counts from before the region. `left` and `static` map a handle's key to its site."""

    pid: int = 0
    epoch: int = 0
    misused: dict[int, int] = field(default_factory=dict)
    left: dict[int, int] = field(default_factory=dict)
    static: dict[int, int] = field(default_factory=dict)


def read_question(text: str) -> Question:
    question = Question()
    for fact, first, second in map(str.split, text.splitlines()):
        if fact == "region":
            question.pid, question.epoch = int(first), int(second)
        else:
            getattr(question, fact)[int(first)] = int(second)
    return question


class _Region(Scope):
    def __init__(self, ledger: LedgerFile, misused: dict[int, int]) -> None:
        super().__init__(ledger)
        self._misused = misused

    def misuses(self) -> list[Misuse]:
        return self.ledger.activity(self._misused)[1]


def _findings(ledger: LedgerFile, question: Question) -> list[Finding]:
    site = ledger.log.site
    # What kernels make while a static session is created goes with that session.
    sessions = {site(id_).call for id_ in question.static.values() if site(id_).is_session}
    leaked = [key for key, id_ in question.left.items() if sessions.isdisjoint(site(id_).chain[1:])]

    def records(table: str) -> Iterator[NDArray[Any]]:
        for part in ledger.records(table):
            yield part[np.isin(part["key"], np.array(leaked, np.uint64))] if table == "handles" else part

    made = Tables(ledger.log, records).snapshot(question.epoch)
    scope = _Region(ledger, question.misused)
    return scope.findings(Observation(ledger, scope.stacks, made, "window"))


def answer(directory: Path, project: Path, suppress: list[str], question: Question) -> str:
    """`project` is where `watch` was started, and `suppress` has the files that it was given."""
    # A process that has called exec has several, and the last is its own.
    ledger = LedgerFile(
        [path for path in ledger_files(directory) if path.stem.endswith(f"-{question.pid}")][-1]
    )
    suppressions = [*load_suppressions(suppress), *project_suppressions(project)]
    report = make_report([Result(ledger.command, _findings(ledger, question))], suppressions=suppressions)
    failing = [messages.finding_text(finding) for finding in report.findings if finding.fails]
    return "1" + "\n".join(failing) if failing else "0"


if __name__ == "__main__":
    folder, started_in, *files = sys.argv[1:]
    text = answer(Path(folder), Path(started_in), files, read_question(sys.stdin.read()))
    sys.stdout.buffer.write(os.fsencode(text))
