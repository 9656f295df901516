"""The suppressions that would silence a report's failing findings, as TOML to paste into a file."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator

from ortprobe.report import messages
from ortprobe.report.data import Frame, Report
from ortprobe.report.formats import summary
from ortprobe.report.frames import bare_function
from ortprobe.report.suppressions import Suppression

Patterns = tuple[tuple[str, str], ...]

_KEYS = ("kind", "resource", "created_by", "misused_by", "during", "owner")


def render(report: Report) -> str:
    """ASCII only, so that it is the same TOML in any locale."""
    found = [group for group in summary.groups(report) if not messages.is_one_time(group.finding)]
    entries = {}
    for group in found:
        if group.finding.fails:
            patterns = _narrowest(group, [other for other in found if other is not group])
            lines = [f"{key} = {_value(key, pattern)}" for key, pattern in patterns]
            comment = f"# {group.finding.kind}: {messages.headline(group.finding, group.result.signal)}"
            comment = comment.encode("ascii", "backslashreplace").decode("ascii")
            entries[patterns] = "\n".join([comment, "[[suppress]]", *lines, 'reason = "say why here"\n'])
    return "\n".join(entries.values())


def _narrowest(group: summary.Group, others: list[summary.Group]) -> Patterns:
    """The most durable patterns that match this finding and as few of the others as any can."""
    shared = [key for key in _KEYS if len({getattr(finding, key) for finding, _ in group.members}) == 1]
    common = _patterns(**{key: getattr(group.finding, key) for key in shared})
    rivals = [member for other in others for member in other.members]
    candidates = []
    for extra in _extras(group):
        suppression = Suppression(common + extra)
        if all(suppression.matches(finding, result.name) for finding, result in group.members):
            if not any(suppression.matches(finding, result.name) for finding, result in rivals):
                return suppression.patterns
            candidates.append(suppression)
    return min(candidates, key=lambda s: sum(s.matches(f, result.name) for f, result in rivals)).patterns


def _extras(group: summary.Group) -> Iterator[Patterns]:
    """Names before lines and offsets, which an edit or a rebuild moves."""
    stack = group.finding.stack
    subjects = [(), _patterns(detail=group.finding.detail)]
    named = [_names(frame) for frame in stack] or [()]
    exact = [_names(frame) + _position(frame) for frame in stack]
    frames = [*named[:1], *exact[:1], *named[1:], *exact[1:]]
    if stack and not stack[0].line:
        frames = named + exact
    for probe in ((), _patterns(probe=group.result.name)):
        for subject in subjects:
            yield from (subject + frame + probe for frame in frames)


def _names(frame: Frame) -> Patterns:
    function = frame.function and bare_function(frame.function)
    file = frame.file and os.path.basename(frame.file)
    return _patterns(function=function, file=file, module=None if function or file else frame.module)


def _position(frame: Frame) -> Patterns:
    return _patterns(line=frame.line) if frame.line else _patterns(offset=frame.offset)


def _patterns(**values: str | int | None) -> Patterns:
    """Glob characters are escaped. TOML cannot hold a byte that is not UTF-8, so `?` stands for it."""
    texts = {key: str(value) for key, value in values.items() if value is not None}
    return tuple(
        (key, re.sub("[\ud800-\udfff]", "?", glob.escape(t))) for key, t in texts.items() if t.strip()
    )


def _value(key: str, pattern: str) -> str:
    if key in ("line", "offset") and pattern.isdecimal():
        return hex(int(pattern)) if key == "offset" else pattern
    return '"' + re.sub(r'[^ -~]|["\\]', lambda match: _escape(match[0]), pattern) + '"'


def _escape(character: str) -> str:
    if character in '"\\':
        return "\\" + character
    return f"\\u{ord(character):04x}" if ord(character) <= 0xFFFF else f"\\U{ord(character):08x}"
