"""Small pieces of text that every format shares: safe names, numbers, signals."""

from __future__ import annotations

import functools
import re
import signal
import unicodedata

# Controls, lone surrogates and line separators break a terminal, an XML file or an encoder.
_UNSAFE_CATEGORIES = frozenset({"Cc", "Cs", "Zl", "Zp"})
# Direction overrides reorder the text around them; the last two are not XML characters.
_UNSAFE_CHARACTERS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\ufffe\uffff")


@functools.singledispatch
def as_text(value: object) -> str:
    """Words a finding, a report or its memory. The words depend on those, so their modules register here."""
    raise TypeError(f"no words are registered for {type(value).__name__}")


@functools.singledispatch
def as_html(value: object) -> str:
    """The same for a notebook."""
    raise TypeError(f"no HTML is registered for {type(value).__name__}")


_UNITS = {"M": 10**6, "G": 10**9, "Mi": 2**20, "Gi": 2**30}


def printable(text: str) -> str:
    """`text` on one line, with whatever is not text written as a backslash escape."""
    return text if text.isprintable() else "".join(map(_shown, text))


def _shown(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # a file name's byte that is not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    if character in _UNSAFE_CHARACTERS or unicodedata.category(character) in _UNSAFE_CATEGORIES:
        return character.encode("unicode_escape").decode("ascii")
    return character


def paragraph(text: str) -> list[str]:
    """The printable lines of a message that may have several, such as an exception's. Never empty."""
    return [printable(line.rstrip("\r")) for line in text.strip("\n").split("\n")]


def number(value: float) -> str:
    """8,192 or 0.2: exact where the value is whole."""
    if value == int(value) or abs(value) >= 100:
        return f"{round(value):,}"
    return f"{value:.3g}"


def size(value: float) -> str:
    """Exact bytes below ten million, where a reader may match them to a struct or a tensor."""
    if abs(value) < 1e7:
        return f"{number(value)} B"
    return f"{value / 1e6:,.1f} MB" if abs(value) < 1e9 else f"{value / 1e9:,.2f} GB"


def read_size(text: str) -> int | None:
    """The bytes in such as "500MB" or "2GiB". None if that is no size above 0."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([MG]i?)B?", text, re.IGNORECASE)
    return (found and int(float(found[1]) * _UNITS[found[2].capitalize()])) or None


def plural(count: float, noun: str, nouns: str | None = None) -> str:
    return f"{number(count)} {noun if count == 1 else nouns or noun + 's'}"


def signal_name(value: int) -> str:
    try:
        return signal.Signals(value).name
    except ValueError:
        return f"signal {value}"
