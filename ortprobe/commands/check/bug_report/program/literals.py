"""Python values as C source. Text from a model becomes only the inside of a string literal."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ortprobe.inputs.types import KINDS, STRING, RawArray, element_type

_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"} | {
    f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# ortprobe's generated inputs repeat after at most 251 values.
_LONGEST_PATTERN = 256


def string(text: str | bytes) -> str:
    data = text if isinstance(text, bytes) else text.encode("utf-8", "surrogateescape")
    # An octal escape ends after three digits, and a hexadecimal one never. "?" could start a trigraph.
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in data)
    return '"' + "".join(plain) + '"'


def strings(texts: Iterable[str | bytes]) -> str:
    """The inside of an array's initializer, which C does not allow to be empty."""
    return ", ".join(map(string, texts)) or "NULL"


def create_inputs(feeds: Mapping[str, Any]) -> str:
    lines = [line for index, value in enumerate(feeds.values()) for line in _value(f"inputs[{index}]", value)]
    return "\n".join(["static void create_inputs(void) {", *_indented(lines), "}"])


def _indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def _value(target: str, value: Any, depth: int = 0) -> list[str]:
    """A block that assigns a new `OrtValue*` to `target`."""
    if not isinstance(value, list | dict):
        return ["{", *_indented(_tensor(target, value)), "}"]
    kind = "sequence" if isinstance(value, list) else "map"
    parts = value if isinstance(value, list) else [np.array(list(value)), np.array(list(value.values()))]
    name = f"parts{depth or ''}"
    lines = [f"OrtValue* {name}[{len(parts)}];"]
    for index, part in enumerate(parts):
        lines += _value(f"{name}[{index}]", part, depth + 1)
    lines.append(f"{target} = container({KINDS.index(kind)} /* {kind} */, {name}, COUNT({name}));")
    return ["{", *_indented(lines), "}"]


def _tensor(target: str, value: Any) -> Iterator[str]:
    raw = isinstance(value, RawArray)
    kind, shape = element_type(value.element_type if raw else value.dtype), value.shape
    sizes = f"(int64_t[]){{{', '.join(map(str, shape))}}}, {len(shape)}" if shape else "NULL, 0"
    if kind is STRING:
        yield "static const char* const values[] = {"
        yield from _indented(f"{string(text)}," for text in _pattern(value.ravel()).tolist() or [""])
        yield "};"
        yield f"{target} = strings({sizes}, {value.size}, values, COUNT(values));"
        return
    flat = np.frombuffer(value.data, np.uint8) if raw else np.ascontiguousarray(value, kind.dtype).ravel()
    if flat.dtype.name not in _C_TYPES:
        flat = flat.view(np.uint8)
    values = ", ".join(map(_number, _pattern(flat))) or "0"
    yield from textwrap.wrap(
        f"static const {_C_TYPES[flat.dtype.name]} values[] = {{{values}}};",
        100,
        subsequent_indent="    ",
        break_on_hyphens=False,
    )
    arguments = f"{kind.code} /* {kind.name} */, {sizes}, {flat.nbytes}, values, sizeof values"
    yield f"{target} = numbers({arguments});"


def _pattern(flat: Any) -> Any:
    """The shortest start of the array that gives all of it when repeated."""
    for length in range(1, min(len(flat), _LONGEST_PATTERN)):
        if flat[length] == flat[0] and np.array_equal(flat[length:], flat[:-length]):
            return flat[:length]
    return flat


def _number(value: Any) -> str:
    if isinstance(value, np.floating):
        return str(value) if math.isfinite(value) else str(value).upper().replace("INF", "INFINITY")
    whole = int(value)
    return "INT64_MIN" if whole == -(2**63) else f"{whole}u" if whole >= 2**63 else str(whole)
