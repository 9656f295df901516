"""What makes two findings the same cause, from one run or build to the next."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from ortprobe.report.data import Finding, Frame
from ortprobe.report.messages import bare_function

Identity = tuple[str | None, ...]

_LIBRARY_SUFFIX = re.compile(r"(\.cpython-[^.]*|\.abi3)?\.so(\.[^/]*)?$")
# A version, or the hash that wheel builders add to a bundled library's name.
_BUILD_SUFFIX = re.compile(r"([-_.]?v?\d+(\.\d+)+|[-_](?=[a-f]*\d)[0-9a-f]{8,})+$")
# Copies of a function that an optimiser made: `f.isra.0`, or demangled, `f() [clone .cold]`.
_CLONE_SUFFIX = re.compile(
    r"( \[clone [^\]]*\]| \(\.[\w.]+\)|\.(isra|constprop|part|cold|lto_priv|llvm)[\w.]*)+$"
)


def stable_module(name: str | None) -> str | None:
    """A library's or program's name without its folder, version and ABI tag."""
    if name is None:
        return None
    return _BUILD_SUFFIX.sub("", _LIBRARY_SUFFIX.sub("", os.path.basename(name)))


def stable_function(frame: Frame) -> str | None:
    """None for a method that is known by its slot alone, which moves from build to build."""
    return _stable_name(frame.function) if frame.function and "::{virtual#" not in frame.function else None


def _is_method_name(frame: Frame) -> bool:
    return not frame.file and (frame.function or "").startswith("onnxruntime::")


def _unnamed(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return tuple(replace(frame, function=None) if _is_method_name(frame) else frame for frame in stack)


def without_method_names(findings: list[Finding]) -> list[Finding]:
    return [replace(f, stack=_unnamed(f.stack), other_stack=_unnamed(f.other_stack)) for f in findings]


def named_like(findings: list[Finding], earlier: list[Finding]) -> list[Finding]:
    """Without the names of ORT's methods if `earlier` has none, as in reports from before they were found."""
    has_names = any(_is_method_name(frame) for finding in earlier for frame in finding.stack)
    return findings if has_names else without_method_names(findings)


@functools.lru_cache(maxsize=4096)
def _stable_name(function: str) -> str:
    return bare_function(_CLONE_SUFFIX.sub("", function))


def shared_length(sequences: Sequence[Sequence[object]]) -> int:
    """How many leading items all the sequences have in common."""
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))))


def identity(finding: Finding) -> Identity:
    """What a rebuild leaves alone: no address, line, folder, version or amount.

    A leak and growth share an identity, as the same allocation turns from one into the other.
    """
    error = finding.detail if finding.kind == "memory-error" else None
    return (
        "leak" if finding.kind == "growth" else finding.kind,
        finding.resource,
        finding.created_by,
        finding.misused_by,
        finding.during,
        stable_module(finding.owner),
        error and re.sub(r"0x[0-9a-fA-F]+|[\d,]+", "", error.partition("\n")[0]),
    )


def site(finding: Finding) -> tuple[str | None, str | None]:
    """The innermost frame's function and file, as far as they are known."""
    if not finding.stack:
        return None, None
    frame = finding.stack[0]
    return stable_function(frame), frame.file and os.path.basename(frame.file)
