"""Create/destroy pairs in the form that native/hooks/vendor.c reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ortprobe.contract.pairs import SIZE_FORMULAS, Location, Pair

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
    how = (
        _SUCCESS.index(pair.success),
        not pair.destroy,
        pair.in_context,
        formula,
        pair.is_address,
        pair.device,
    )
    yield _line("+", pair.create, pair, pair.handle, _index(pair.size), *how)
    if pair.destroy_handle:
        for symbol in pair.destroy:
            yield _line("-", symbol, pair, pair.destroy_handle, _index(pair.destroy_size))


def encode(pairs: Iterable[Pair]) -> bytes:
    return "".join(dict.fromkeys(line for pair in pairs for line in _lines(pair))).encode()
