"""Create/destroy pairs in the form that native/hooks/vendor.c reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ortprobe.contract.pairs import MAX_FACTORS
from ortprobe.contract.types import SIZE_FORMULAS, Location, Pair

_SUCCESS = ("zero", "pointer", "always")
_NONE = -1  # in place of an argument's index: the return value for a handle, and otherwise nothing


def _line(role: str, symbol: str, pair: Pair, where: Location, *numbers: int) -> str:
    resource, release = " ".join(pair.resource.split()), pair.destroy[0] if pair.destroy else "delete"
    numbers = (*_place(where), where.bits, pair.counted, *numbers)
    return "\t".join((role, symbol, resource, release, " ".join(str(int(n)) for n in numbers))) + "\n"


def _place(where: Location) -> tuple[int, int]:
    return _NONE if where.index is None else where.index, where.indirect


def _size(size: tuple[Location, ...] | str) -> list[int]:
    """The number of the formula, from 1, and the place of each factor."""
    formula, factors = (SIZE_FORMULAS.index(size) + 1, ()) if isinstance(size, str) else (0, size)
    padded = [*factors, *[Location(None)] * (MAX_FACTORS - len(factors))]
    return [formula, *(number for factor in padded for number in _place(factor))]


def _lines(pair: Pair) -> Iterator[str]:
    how = (_SUCCESS.index(pair.success), not pair.destroy, pair.in_context)
    yield _line("+", pair.create, pair, pair.handle, *how, *_size(pair.size))
    if pair.destroy_handle:
        length = _NONE if pair.destroy_size is None else pair.destroy_size
        yield from (_line("-", symbol, pair, pair.destroy_handle, length) for symbol in pair.destroy)


def encode(pairs: Iterable[Pair]) -> bytes:
    return "".join(dict.fromkeys(line for pair in pairs for line in _lines(pair))).encode()
