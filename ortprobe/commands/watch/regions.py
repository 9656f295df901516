"""Judges a region that a watched program marked with ortprobe.h.

native/region.c writes the question. The answer is "0" for a clean region, or "1" and the message.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortprobe.judge.evidence import Misuse
from ortprobe.judge.verdict import Observation
from ortprobe.ledger.file import LedgerFile
from ortprobe.ledger.tables import Tables
from ortprobe.measure.scope import Scope
from ortprobe.report import messages
from ortprobe.report.command_line import process_result
from ortprobe.report.data import Finding
from ortprobe.report.policy import make_report
from ortprobe.report.suppressions import Suppression


@dataclass
class _Question:
    """`misused` has the counts from before the region. `left` and `static` map a handle's key to its site."""

    epoch: int = 0
    misused: dict[int, int] = field(default_factory=dict)
    left: dict[int, int] = field(default_factory=dict)
    static: dict[int, int] = field(default_factory=dict)


def _read_question(text: str) -> _Question:
    question = _Question()
    for fact, first, second in map(str.split, text.splitlines()):
        if fact == "epoch":
            question.epoch = int(first)
        else:
            getattr(question, fact)[int(first)] = int(second)
    return question


class _Region(Scope):
    def __init__(self, ledger: LedgerFile, misused: dict[int, int]) -> None:
        super().__init__(ledger)
        self._misused = misused

    def misuses(self) -> list[Misuse]:
        return self.ledger.activity(self._misused)[1]


def _findings(ledger: LedgerFile, question: _Question) -> list[Finding]:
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


def answer(ledger: LedgerFile, suppressions: Sequence[Suppression]) -> str:
    """The answer to the question that is in the ledger."""
    question = _read_question(ledger.log.text(int(ledger.header["question"])) or "")
    result = replace(process_result(ledger.arguments, ledger.pid), findings=_findings(ledger, question))
    report = make_report([result], suppressions=suppressions)
    failing = [messages.finding_text(finding) for finding in report.findings if finding.fails]
    return "1" + "\n".join(failing) if failing else "0"
