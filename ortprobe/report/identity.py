"""When two findings are the same: their identity, their location in one build, and matching across builds."""

from __future__ import annotations

import functools
import heapq
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product, takewhile

from ortprobe.report.data import OUTSTANDING_KINDS, Finding, Frame
from ortprobe.report.frames import bare_function

Identity = tuple[str | None, ...]

# Enough to get out of an allocator and into the code that called it. Further out, a stack changes with the
# graph around the node, and with the probe.
_TELLING_FRAMES = 6
_BUILT_IN_PROBE = re.compile(r"/ortprobe/(probes|commands/sweep)/.*\.py$")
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
    """A frame's function as another build would name it. None if it has only a vtable slot, which moves."""
    return _stable_name(frame.function) if frame.function and "::{virtual#" not in frame.function else None


@functools.lru_cache(maxsize=4096)
def _stable_name(function: str) -> str:
    return bare_function(_CLONE_SUFFIX.sub("", function))


def identity(finding: Finding) -> Identity:
    """What a finding is about, in terms that survive a rebuild: no address, line, folder, version or amount.

    Leaks, growth and what is retained share an identity, as one allocation turns from one into another.
    """
    error = finding.detail if finding.kind == "memory-error" else None
    return (
        "leak" if finding.kind in OUTSTANDING_KINDS else finding.kind,
        finding.resource,
        finding.created_by,
        finding.misused_by,
        finding.during,
        stable_module(finding.owner),
        error and re.sub(r"0x[0-9a-fA-F]+|[\d,]+", "", error.partition("\n")[0]),
    )


def site(finding: Finding) -> tuple[str | None, str | None]:
    """The innermost frame's function and file, as far as they are known.

    A line of a built-in probe counts as unknown, since it moves from one release of ortprobe to the next.
    """
    if not finding.stack or _BUILT_IN_PROBE.search(finding.stack[0].file or ""):
        return None, None
    frame = finding.stack[0]
    return stable_function(frame), frame.file and os.path.basename(frame.file)


def fingerprint(finding: Finding, frame: Frame | None) -> str:
    """A hash of its identity, its site and the `frame` that it is shown at, for tools that follow findings.

    It leaves out `during`, since several probes can reach one leak through different calls.
    """
    import hashlib  # it loads OpenSSL, which `watch` should not wait for

    shown_at = frame and (stable_function(frame), os.path.basename(frame.file or ""))
    parts = (identity(replace(finding, during=None)), site(finding), shown_at)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def location(finding: Finding) -> tuple[Hashable, ...]:
    """Where a finding is in one build: its innermost native frames, or else its innermost line."""
    native = tuple(takewhile(lambda frame: frame.offset is not None, finding.stack[:_TELLING_FRAMES]))
    return _addresses(native or finding.stack[:1])


def _addresses(stack: Sequence[Frame]) -> tuple[Hashable, ...]:
    """The frames without the functions of stripped code, whose names depend on the symbols at hand."""
    return tuple(frame if frame.file else (frame.module, frame.offset) for frame in stack)


@dataclass(eq=False)
class _Entry:
    """A finding to be matched. `below` and `above` are its unmatched neighbours in a row sorted by amount."""

    index: int
    finding: Finding
    present: bool
    names: tuple[str, ...]
    matched: bool = False
    below: _Entry | None = None
    above: _Entry | None = None

    @property
    def known(self) -> tuple[bool, ...]:
        return tuple(part is not None for part in site(self.finding))


def match(
    present: Sequence[Finding],
    earlier: Sequence[Finding],
    is_worse: Callable[[int, int], bool] = lambda present, earlier: False,
) -> dict[int, int]:
    """Pairs findings of the same identity one to one, the most alike first, in n log n time.

    Maps indices in `present` to indices in `earlier`. Pairs for which `is_worse` holds are made last.
    """
    by_identity = defaultdict(list)
    for now, side in ((True, present), (False, earlier)):
        for index, finding in enumerate(side):
            names = tuple(stable_function(frame) or "" for frame in finding.stack)
            by_identity[identity(finding)].append(_Entry(index, finding, now, names))
    groups = (group for entries in by_identity.values() for group in _groups(entries))
    return dict(pair for group in groups for pair in _neighbours(group, is_worse))


def _groups(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    """Entries that can be the same code: with the same stack, then with fewer and fewer callers in common."""
    yield from _split(
        (entry for entry in entries if entry.finding.stack), lambda entry: _addresses(entry.finding.stack)
    )
    same_site = list(_by_site([entry for entry in entries if not entry.matched]))
    for depth in range(max(len(entry.names) for entry in entries), -1, -1):
        for group in same_site:
            deep = (entry for entry in group if len(entry.names) >= depth)
            yield from _split(deep, lambda entry: entry.names[:depth])  # noqa: B023


def _by_site(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    """Groups entries by their innermost function and file, as far as both builds know those."""
    kinds: dict[tuple[bool, tuple[bool, ...]], list[_Entry]] = defaultdict(list)
    for entry in entries:
        kinds[entry.present, entry.known].append(entry)
    for now, then in product(product((True, False), repeat=2), repeat=2):
        both = [a and b for a, b in zip(now, then, strict=True)]
        group = kinds[True, now] + kinds[False, then]
        yield from _split(group, lambda entry: tuple(compress(site(entry.finding), both)))  # noqa: B023


def _split(entries: Iterable[_Entry], key: Callable[[_Entry], Hashable]) -> list[list[_Entry]]:
    """Groups the unmatched entries by `key`, and keeps the groups that have both present and earlier ones."""
    groups = defaultdict(list)
    for entry in entries:
        if not entry.matched:
            groups[key(entry)].append(entry)
    return [group for group in groups.values() if group[0].present and not group[-1].present]


def _neighbours(group: list[_Entry], is_worse: Callable[[int, int], bool]) -> Iterator[tuple[int, int]]:
    """Pairs the entries of a group, closest first.

    Sorted by amount, the closest two are always neighbours.
    """
    offers: list[tuple[tuple[int, ...], int, int, _Entry, _Entry]] = []

    def link(below: _Entry | None, above: _Entry | None) -> None:
        if below:
            below.above = above
        if above:
            above.below = below
        if below and above and below.present != above.present:
            now, then = (below, above) if below.present else (above, below)
            distance = (is_worse(now.index, then.index), *_distance(now.finding, then.finding))
            heapq.heappush(offers, (distance, now.index, then.index, below, above))

    row = sorted(group, key=lambda entry: _position(entry.finding))
    for neighbours in zip([None, *row], [*row, None], strict=True):
        link(*neighbours)
    while offers:
        _, now, then, below, above = heapq.heappop(offers)
        if not (below.matched or above.matched):
            below.matched = above.matched = True
            link(below.below, above.above)
            yield now, then


def _position(finding: Finding) -> tuple[float, float, list[int]]:
    amount = finding.per_iteration or finding
    return amount.bytes or 0, amount.count, [frame.line or frame.offset or 0 for frame in finding.stack]


def _distance(now: Finding, then: Finding) -> tuple[bool, int, int]:
    frames = list(zip(now.stack, then.stack, strict=False))
    return (
        now.per_iteration != then.per_iteration,
        -sum(a.line == b.line and (a.line is not None or a.offset == b.offset) for a, b in frames),
        abs((frames[0][0].line or 0) - (frames[0][1].line or 0)) if frames else 0,
    )
