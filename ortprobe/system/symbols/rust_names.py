"""Demangles Rust's two kinds of symbol. Hashes are left out, and in v0 a function's type arguments."""

from __future__ import annotations

import re
import string
from collections.abc import Callable

_LEGACY = re.compile(r"_ZN(.+)17h[0-9a-f]{16}E(\.\d+)*")
_ESCAPES = {"SP": "@", "BP": "*", "RF": "&", "LT": "<", "GT": ">", "LP": "(", "RP": ")", "C": ","}
_BASE_62 = string.digits + string.ascii_lowercase + string.ascii_uppercase
_TYPE_NAMES = "i8 bool char f64 str f32 u8 isize usize i32 u32 i128 u128 _ i16 u16 () ... i64 u64 !"
_BASIC_TYPES = dict(zip("abcdefhijlmnopstuvxyz", _TYPE_NAMES.split(), strict=True))
_POINTERS = {"R": "&", "Q": "&mut ", "P": "*const ", "O": "*mut "}
_NAMESPACES = {"C": "closure", "S": "shim"}
# References to earlier parts can make a short symbol stand for an enormous name.
_MOST_STEPS = 20_000


def demangle(symbol: str) -> str | None:
    """None for a symbol that is not Rust's, or is damaged."""
    try:
        if legacy := _LEGACY.fullmatch(symbol):
            return _legacy(legacy[1])
        return _Parser(symbol[2:]).path() if symbol.startswith("_R") else None
    except (ValueError, LookupError, RecursionError, OverflowError):
        return None


def _legacy(text: str) -> str:
    parser, parts = _Parser(text), []
    while parser.at < len(text):
        parts.append(parser.take(int(parser.match(r"\d+"))))
    name = "::".join(part[1:] if part.startswith("_$") else part for part in parts).replace("..", "::")
    return re.sub(r"\$(\w+)\$", lambda code: _ESCAPES.get(code[1]) or chr(int(code[1][1:], 16)), name)


class _Parser:
    """Each method reads one production of the grammar of "v0" symbols."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._steps = 0
        self.at = 0

    def take(self, count: int = 1) -> str:
        self.at += count
        self._steps += 1
        if self.at > len(self._text) or self._steps > _MOST_STEPS:
            raise ValueError(self._text)
        return self._text[self.at - count : self.at]

    def match(self, pattern: str) -> str:
        found = re.compile(pattern).match(self._text, self.at)
        if not found:
            raise ValueError(self._text)
        return self.take(len(found[0]))

    def _skips(self, letter: str) -> bool:
        return self._text.startswith(letter, self.at) and bool(self.take())

    def _number(self) -> int:
        digits, value = self.match(r"[0-9a-zA-Z]*_")[:-1], 0
        for digit in digits:
            value = 62 * value + _BASE_62.index(digit)
        return value + 1 if digits else 0

    def _optional(self, letter: str) -> int:
        return self._number() + 1 if self._skips(letter) else 0

    def _name(self) -> str:
        is_unicode, length = self._skips("u"), int(self.match(r"0|\d+"))
        self._skips("_")
        name = self.take(length)
        return "-".join(name.rsplit("_", 1)).encode().decode("punycode") if is_unicode else name

    def _earlier(self, read: Callable[[], str]) -> str:
        place = self._number()
        after, self.at = self.at, place
        text = read()
        self.at = after
        return text

    def _list(self, read: Callable[[], str]) -> str:
        items = []
        while not self._skips("E"):
            items.append(read())
        return ", ".join(filter(None, items))

    def path(self, *, of_type: bool = False) -> str:
        tag = self.take()
        if tag == "C":
            self._optional("s")
            return self._name()
        if tag == "N":
            space, outer = self.take(), self.path(of_type=of_type)
            index, name = self._optional("s"), self._name()
            if space.isupper():
                name = f"{{{_NAMESPACES.get(space, space)}{name and ':'}{name}#{index}}}"
            return f"{outer}::{name}" if name else outer
        if tag == "I":
            name, arguments = self.path(of_type=of_type), self._list(self._argument)
            return f"{name}<{arguments}>" if of_type and arguments else name
        if tag == "B":
            return self._earlier(lambda: self.path(of_type=of_type))
        if tag in "MX":  # where the impl block is
            self._optional("s")
            self.path()
        elif tag != "Y":
            raise ValueError(self._text)
        return f"<{self._type()}>" if tag == "M" else f"<{self._type()} as {self.path(of_type=True)}>"

    def _argument(self) -> str:
        if self._optional("L"):
            return ""
        return self._constant() if self._skips("K") else self._type()

    def _constant(self) -> str:
        if self._skips("B"):
            return self._earlier(self._constant)
        if self.take() == "p":
            return "_"
        return "-" * self._skips("n") + str(int("0" + self.match(r"[0-9a-f]*_")[:-1], 16))

    def _type(self) -> str:
        tag = self.take()
        if tag in _BASIC_TYPES:
            return _BASIC_TYPES[tag]
        if tag in _POINTERS:
            self._optional("L")
            return _POINTERS[tag] + self._type()
        if tag in "AS":
            return f"[{self._type()}; {self._constant()}]" if tag == "A" else f"[{self._type()}]"
        if tag == "T":
            return f"({self._list(self._type)})"
        if tag == "F":
            return self._function_type()
        if tag == "D":
            self._optional("G")
            traits = self._list(self._trait)
            self._optional("L")
            return f"dyn {traits}"
        if tag == "B":
            return self._earlier(self._type)
        self.at -= 1
        return self.path(of_type=True)

    def _function_type(self) -> str:
        self._optional("G")
        self._skips("U")
        if self._skips("K") and not self._skips("C"):
            self._name()
        return f"fn({self._list(self._type)}) -> {self._type()}".removesuffix(" -> ()")

    def _trait(self) -> str:
        name = self.path(of_type=True)
        while self._skips("p"):  # its associated types
            self._name()
            self._type()
        return name
