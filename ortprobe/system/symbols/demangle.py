"""Makes a symbol readable: qualified, with no return type, parameters or compiler suffixes."""

from __future__ import annotations

import ctypes
import re
from functools import lru_cache

# Longer template arguments are elided: those of the standard containers run to thousands of characters.
_LONGEST_TEMPLATE_ARGUMENTS = 24

_CLONE_OR_VERSION = re.compile(
    r"(\.(cold|part|isra|constprop|lto_priv|localalias|llvm|__uniq)(\.\d+)*)*(@@?[\w.]+)?$"
)
# Rust's legacy symbols look like those of C++, and end in a hash. Its "v0" symbols start with _R.
_RUST = re.compile(r"(_ZN[\w$.]+17h[0-9a-f]{16}E|_R\w+)(\.\d+)*", re.ASCII)
_DECORATION = re.compile(r"\[abi:\w+\]| \[clone [^\]]*\]")
_TOKEN = re.compile(
    r"""\(anonymous\ namespace\)
      | (?<![\w$])operator(?:\(\)|\[\]|""\ ?\w+|\ (?:new|delete)\b(?:\[\])?
          |<=>|->\*?|<<=?|>>=?|\+\+|--|&&|\|\||[-+*/%^&|<>=!]=?|[~,])(?:\ (?=<))?
      | (?<![\w$])operator\ [^()<>]+
      | ->|\w+|.""",
    re.VERBOSE | re.DOTALL,
)
_CLOSERS = {"(": ")", "<": ">", "{": "}", "[": "]"}
_QUALIFIERS = re.compile(r"\)(?: const| volatile| &&| &)+(?=::|$)")

_library = lru_cache(ctypes.CDLL)


@lru_cache(maxsize=4096)
def readable(symbol: str) -> str:
    """The name of a C, C++ or Rust function. A symbol that cannot be demangled stays as it is."""
    plain = _CLONE_OR_VERSION.sub("", symbol, count=1) or symbol
    if rust := _RUST.fullmatch(plain):
        import pydemumble

        name = re.sub(r"::h[0-9a-f]{16}$", "", pydemumble.demangle(rust[1]))  # newer releases keep the hash
        return _shorten_rust(name) or plain
    if not plain.startswith("_Z"):
        # gcc gives no mangled name to templates over local types, but does spell out their arguments.
        return _shorten(plain) if "<" in plain else plain
    demangled = _demangle(plain)
    return _shorten(demangled) if demangled else plain


def _shorten(signature: str) -> str:
    """`void ns::Box<int>::put<char>(char const*) const` becomes `ns::Box<int>::put<char>`."""
    text = _QUALIFIERS.sub(")", _DECORATION.sub("", signature))
    name = group = ""
    expected: list[str] = []
    for token in _TOKEN.findall(text):
        # Between parentheses, < and > may be comparisons.
        if token in _CLOSERS and not (token == "<" and expected[-1:] == [")"]):
            expected.append(_CLOSERS[token])
        if not expected:
            # What stands before a space is a return type, or "non-virtual thunk to".
            name = "" if token == " " else name + token
            continue
        group += token
        if token == expected[-1]:
            expected.pop()
            if not expected:
                name += _shorten_group(group)
                group = ""
    return name if name and not expected and _has_plain_result(text) else text


def _shorten_rust(name: str) -> str:
    """Drops a function's type arguments and elides a type's long ones. `<Type as Trait>` stays."""
    short, starts = "", []
    for token in re.findall(r"->|.", name):
        short += token
        if token == "<":
            starts.append(len(short) - 1)
        elif token == ">" and starts:
            start = starts.pop()
            if short[start - 1 : start].isalnum():
                short = short[:start] + _shorten_group(short[start:])
            elif short[:start].endswith("::") and not short.startswith("<impl ", start):
                short = short[: start - 2]
    return short


def _has_plain_result(signature: str) -> bool:
    """A function that returns a function pointer has its name inside its return type."""
    return re.match(r"[^(<]* \([*&]", signature) is None


def _shorten_group(group: str) -> str:
    if group.startswith("("):
        return ""
    if group.startswith("{lambda"):
        return "{lambda" + group[group.rfind("#") :]
    if group.startswith("<") and len(group) > _LONGEST_TEMPLATE_ARGUMENTS + 2:
        return "<...>"
    return group


def _demangle(symbol: str) -> str | None:
    """Asks libstdc++, whose spelling of lambdas and templates is the one in stored reports."""
    try:
        demangle, libc = _library("libstdc++.so.6")["__cxa_demangle"], _library(None)
    except OSError:
        return None
    demangle.restype = libc.malloc.restype = ctypes.c_void_p
    # With a buffer of ours, whatever libstdc++ allocates it also frees, in sight of the tracer's hooks.
    size = ctypes.c_size_t(1 << 16)
    buffer = libc.malloc(size)
    result = demangle(symbol.encode(errors="replace"), ctypes.c_void_p(buffer), ctypes.byref(size), None)
    try:
        return ctypes.string_at(result).decode(errors="replace") if result else None
    finally:
        libc.free(ctypes.c_void_p(result or buffer))
