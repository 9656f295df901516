"""Create/destroy pairs in the form that c/vendor.c reads."""

from __future__ import annotations

from collections.abc import Iterable

from ortprobe.contract.types import Location, Pair

_SUCCESS = ("zero", "pointer", "always")


def _line(role: str, symbol: str, pair: Pair, where: Location) -> str:
    numbers = (
        -1 if where.index is None else where.index,
        where.indirect,
        where.bits,
        _SUCCESS.index(pair.success),
        -1 if pair.size is None else pair.size,
        pair.counted,
        not pair.destroy,
    )
    resource, release = " ".join(pair.resource.split()), pair.destroy[0] if pair.destroy else "delete"
    return "\t".join((role, symbol, resource, release, " ".join(str(int(n)) for n in numbers))) + "\n"


def encode(pairs: Iterable[Pair]) -> bytes:
    lines = []
    for pair in pairs:
        lines.append(_line("+", pair.create, pair, pair.handle))
        if pair.destroy_handle:
            lines += [_line("-", symbol, pair, pair.destroy_handle) for symbol in pair.destroy]
    return "".join(lines).encode()
