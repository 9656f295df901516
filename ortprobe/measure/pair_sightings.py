"""Which functions of the user's pairs have appeared. A misspelt one would otherwise pass as clean."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from ortprobe.contract.pairs import Pair
from ortprobe.errors import UsageError
from ortprobe.ledger import LedgerFile

_ADVICE = "check the spelling, and that it is called from another library than its own, or through dlsym"


class PairSightings:
    def __init__(self, pairs: Sequence[Pair] = ()) -> None:
        self._pairs = pairs
        self._seen: set[str] | None = None

    def look_in(self, ledger: LedgerFile) -> None:
        if self._pairs:
            with suppress(UsageError), ledger.reading():  # judging reports a damaged ledger
                self._seen = ledger.hooked() | (self._seen or set())

    def notes(self) -> Iterator[str]:
        """For the whole report, since each process may use only some of the pairs."""
        if self._seen is None:
            return
        for pair in self._pairs:
            if pair.create not in self._seen:
                effect = f"so nothing that it makes was followed as {pair.resource}"
                yield f"--pairs: {pair.create} never appeared, {effect}; {_ADVICE}"
            elif pair.destroy and self._seen.isdisjoint(pair.destroy):
                effect = f"so no {pair.resource} was seen to be destroyed"
                yield f"--pairs: {' or '.join(pair.destroy)} never appeared, {effect}; {_ADVICE}"
