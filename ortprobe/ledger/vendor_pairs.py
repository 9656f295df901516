"""Create/destroy pairs: the form that native/hooks/vendor.c reads, and which of them a run has seen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from ortprobe.contract.pairs import SIZE_FORMULAS, Location, Pair
from ortprobe.errors import UsageError
from ortprobe.ledger.file import LedgerFile

_SUCCESS = ("zero", "pointer", "always")
_NONE = -1  # in place of an argument's index: the return value for a handle, and otherwise nothing


def _line(role: str, symbol: str, pair: Pair, where: Location, *numbers: int) -> str:
    resource, release = " ".join(pair.resource.split()), pair.destroy[0] if pair.destroy else "delete"
    numbers = (_index(where.index), where.indirect, where.bits, pair.counted, *numbers)
    return "\t".join((role, symbol, resource, release, " ".join(str(int(n)) for n in numbers))) + "\n"


def _index(argument: int | str | None) -> int:
    return argument if isinstance(argument, int) else _NONE


def _lines(pair: Pair) -> Iterator[str]:
    formula = SIZE_FORMULAS.index(pair.size) + 1 if isinstance(pair.size, str) else 0
    how = (_SUCCESS.index(pair.success), not pair.destroy, pair.in_context, formula)
    yield _line("+", pair.create, pair, pair.handle, _index(pair.size), *how)
    if pair.destroy_handle:
        for symbol in pair.destroy:
            yield _line("-", symbol, pair, pair.destroy_handle, _index(pair.destroy_size))


def encode(pairs: Iterable[Pair]) -> bytes:
    return "".join(dict.fromkeys(line for pair in pairs for line in _lines(pair))).encode()


_ADVICE = "check the spelling, and that it is called from another library than its own, or through dlsym"


class PairSightings:
    """Which functions of the user's pairs have appeared. A misspelt one would otherwise pass as clean."""

    def __init__(self, pairs: Sequence[Pair] = ()) -> None:
        self._pairs = pairs
        self._seen: set[str] | None = None

    def look_in(self, ledger: LedgerFile) -> None:
        if self._pairs:
            with suppress(UsageError), ledger.reading():  # judging reports a damaged ledger
                self._seen = ledger.hooked() | (self._seen or set())

    def notes(self) -> Iterator[str]:
        """A note on each function that no process has used."""
        if self._seen is None:
            return
        for pair in self._pairs:
            if pair.create not in self._seen:
                effect = f"so nothing that it makes was followed as {pair.resource}"
                yield f"--pairs: {pair.create} never appeared, {effect}; {_ADVICE}"
            elif pair.destroy and self._seen.isdisjoint(pair.destroy):
                effect = f"so no {pair.resource} was seen to be destroyed"
                yield f"--pairs: {' or '.join(pair.destroy)} never appeared, {effect}; {_ADVICE}"
