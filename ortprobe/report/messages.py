"""Findings and reports in plain words. Assertion messages use them as they are; renderers dress them up.

Every string that leaves this module is printable: names from the program under test stay text.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import chain, takewhile
from typing import Literal, NamedTuple

from ortprobe.report import languages
from ortprobe.report.data import (
    MEASURED_IN_BYTES,
    OUTSTANDING_KINDS,
    Finding,
    Report,
    Result,
    Threads,
    as_text,
)
from ortprobe.report.frames import Frame, Node, is_installed, is_javascript, is_python, place
from ortprobe.text import number, paragraph, plural, printable, signal_name, size

# A line of a built-in probe is nothing that the reader can change.
_OWN_PROBES = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
# A handle's own few bytes say nothing. From here on it is keeping something alive.
_NOTABLE_BYTES = 1024
# Threads that spin are each in a place of their own. Full stacks have them all.
_MOST_THREAD_PLACES = 5
# The tracer lists no more nodes for one site. A test checks that the two numbers agree.
MOST_NODES = 16
_MOST_NODES_NAMED = 3

_WITH_HELPERS = (".go", ".java", ".kt", ".cs")
_NOUNS = {
    "fd": ("fd", "fds"),
    "library": ("library", "libraries"),
    "mapping": ("mapping", "mappings"),
    "thread": ("thread", "threads"),
}
_CREATED = {
    "heap": "allocated",
    "arena": "allocated",
    "mapping": "mapped",
    "fd": "opened",
    "thread": "started",
    "library": "loaded",
}
_MISUSED = {
    "double-release": "released again",
    "wrong-release": "wrongly released",
    "borrowed-release": "released",
    "use-after-release": "used",
    "release-order": "released",
    "mismatched-free": "freed",
}
_FIXES = {
    "double-release": "release it only once",
    "borrowed-release": "do not release it: it is only borrowed",
    "use-after-release": "release it after its last use",
    "release-order": "release it after the handles that depend on it",
}
_EVIDENCE = {
    "lost": "nothing points to it any more",
    "rising": "still rising as the work repeats",
    "finalized": "a garbage collector released it, because the program had not",
    "outstanding": "never released, and neither lost nor rising",
}
_STANDINGS = {"new": "new", "worse": "worse than in the baseline", "known": "in the baseline"}


class Line(NamedTuple):
    """One line of a finding. `frame` is the place that it names, for showing the source."""

    role: Literal["fact", "fix", "hint"]
    text: str
    frame: Frame | None = None


def is_one_time(finding: Finding) -> bool:
    """Whether it is memory that was made once, such as caches and statics."""
    return finding.kind == "retained" and finding.evidence != "outstanding" and not finding.fails


def is_left_open(finding: Finding) -> bool:
    """Whether it is a handle that was still open at the end, and neither fails nor is excused."""
    judged = finding.fails or finding.suppressed or finding.baseline
    return finding.kind == "retained" and finding.evidence == "outstanding" and not judged


def amount(resource: str | None, count: float, total: float | None) -> str:
    """How much of what, such as "2 OrtValue, 96 B" or "8,192 B of heap in 1 block"."""
    if resource in MEASURED_IN_BYTES:
        blocks = plural(count, "buffer" if resource == "arena" else "block")
        if total is None:
            return f"{blocks} of {resource}"
        return f"{size(total)} of {resource}" + (f" in {blocks}" if count else "")
    name = resource or "unknown"
    text = printable(plural(count, *_NOUNS.get(name, (name, name))))
    return f"{text}, {size(total)}" if total else text


def _rate(finding: Finding) -> str | None:
    rate = finding.per_iteration
    if rate is None:
        return None
    if finding.resource in MEASURED_IN_BYTES and rate.bytes:
        return f"{size(rate.bytes)} per iteration"
    return f"{number(rate.count)} per iteration" + (f", {size(rate.bytes)}" if rate.bytes else "")


def headline(finding: Finding, signal: int | None = None) -> str:
    """The first line, less the kind. `signal` is the result's, which a crash is named by."""
    if finding.kind in OUTSTANDING_KINDS:
        rate = _rate(finding)
        notable = rate or finding.resource in MEASURED_IN_BYTES or (finding.bytes or 0) >= _NOTABLE_BYTES
        text = amount(finding.resource, finding.count, finding.bytes if notable else None)
        if finding.evidence == "finalized" and notable:
            waited = f"of which {size(finding.bytes or 0)} waited at once"
            return f"{amount(finding.resource, finding.count, None)}, {waited}"
        return f"{text} ({rate})" if rate else text
    if finding.kind == "over-budget":
        allowed = f"{size(finding.bytes or 0)}, and {size(finding.budget or 0)} is allowed"
        return printable(f"the {finding.resource} is {allowed}")
    if finding.kind == "crash":
        cause = finding.detail or (signal_name(signal) if signal else "the process died")
        return paragraph(cause)[0] + printable(f" during {finding.during}" if finding.during else "")
    subject = finding.detail if finding.kind == "memory-error" else None
    text = paragraph(subject or finding.resource or "memory")[0]
    return text if finding.count == 1 else f"{text} ({number(finding.count)} times)"


def standing(finding: Finding) -> str | None:
    """Why a finding does not fail, or how it compares with the baseline."""
    if finding.suppressed:
        reason = finding.suppression_reason
        return printable(f"suppressed: {' '.join(reason.split())}") if reason else "suppressed"
    if finding.baseline:
        return _STANDINGS[finding.baseline]
    return None if finding.fails or finding.kind == "retained" else "does not fail"


def title(finding: Finding, signal: int | None = None) -> str:
    """A finding's first line."""
    remark = standing(finding)
    return f"{finding.kind}: {headline(finding, signal)}" + (f" [{remark}]" if remark else "")


def in_node(node: Node) -> str:
    """Such as "in node layer7/Gemm (QGemm)"."""
    return printable(
        f"in node {node.name} ({node.op_type})" if node.name else f"in an unnamed {node.op_type} node"
    )


def _in_any_of(nodes: tuple[Node, ...]) -> str:
    """Names the nodes that ran the code. The ledger does not know which of them left something behind."""
    count = f"{len(nodes)}{' or more' if len(nodes) >= MOST_NODES else ''}"
    names = [f"{node.name or 'unnamed'} ({node.op_type})" for node in nodes[:_MOST_NODES_NAMED]]
    names += ["..."] * (len(nodes) > _MOST_NODES_NAMED)
    return printable(f"in code that {count} nodes share: {', '.join(names)}")


def _is_kernel(frame: Frame) -> bool:
    return re.fullmatch(r"onnxruntime::.*::Compute(Internal)?", frame.function or "") is not None


def _event(verb: str | None, by: str | None, stack: tuple[Frame, ...]) -> Iterator[Line]:
    """What happened and where; below a stripped frame, also the first line that one can open."""
    if not (by or stack):
        return
    words = [verb, by and printable(f"by {by}"), f"at {place(stack[0])}" if stack else None]
    yield Line("fact", " ".join(word for word in words if word), stack[0] if stack else None)
    readable = next((frame for frame in languages.beyond_binding(stack) if frame.file and frame.line), None)
    # A plug-in's line says what to fix, and the Python line which of the user's calls led there.
    python = next((frame for frame in stack if is_python(frame)), None)
    # In these languages a short helper often stands between the binding and the code that keeps the handle.
    helped = stack and (is_javascript(stack[0]) or (stack[0].file or "").endswith(_WITH_HELPERS))
    caller = next((frame for frame in stack[1:2] if helped and readable is stack[0] and frame.line), None)
    # Inside a stripped ORT, the kernel says more than the allocator that it called.
    kernel = next((frame for frame in takewhile(lambda f: not f.line, stack) if _is_kernel(frame)), None)
    users = next(filter(is_users, languages.beyond_binding(stack)), None)
    for frame in dict.fromkeys((kernel, readable, caller, python, users)):
        if frame and frame is not stack[0] and not (frame.file or "").startswith(_OWN_PROBES):
            yield Line("fact", f"called from {place(frame)}", frame)


def _owner_is_plain(finding: Finding) -> bool:
    """Whether the place already names the owner."""
    if not finding.stack:
        return False
    first = finding.stack[0]
    return finding.owner == os.path.basename(first.file or "") or (
        is_python(first) and finding.owner == first.module
    )


def _context(finding: Finding) -> str:
    """Such as "during Run, held until exit, owned by libops.so"."""
    named = finding.misused_by if finding.kind in _MISUSED else finding.created_by
    parts = []
    if finding.during not in (None, named) and finding.kind != "crash":
        parts.append(f"during {finding.during}")
    if finding.held_until:
        parts.append(f"held until {finding.held_until}")
    if finding.owner and not _owner_is_plain(finding) and not _is_bindings_user(finding):
        parts.append(f"owned by {finding.owner}")
    return printable(", ".join(parts))


def _is_bindings_user(finding: Finding) -> bool:
    """Whether the reader mends it through a binding, and so cannot call the C function.

    Users of the C++ header can call that too.
    """
    return finding.diagnosis == "not-released-in-binding" and finding.language != "c++"


def _has_bindings_advice(finding: Finding) -> bool:
    """Whether the hint takes the place of the C function."""
    return _is_bindings_user(finding) or finding.at_fault == "binding"


def _fix(finding: Finding) -> str | None:
    """The call to add or to remove, in terms of the C API."""
    if finding.kind in _FIXES:
        return _FIXES[finding.kind]
    if finding.release_with is None or is_one_time(finding) or _has_bindings_advice(finding):
        return None
    fix = f"{'free' if finding.kind == 'mismatched-free' else 'release'} it with {finding.release_with}"
    if finding.kind == "growth":
        fix += " once it is no longer needed"
    # Where the place is not a line of the owner's, the reader is unlikely to be the one who can fix it.
    at_owners_line = any(frame.line and frame.module in (None, finding.owner) for frame in finding.stack[:1])
    if finding.owner and finding.stack and not at_owners_line and not _owner_is_plain(finding):
        return f"{finding.owner} should {fix}"
    return fix


def _verbs(finding: Finding) -> tuple[str, str]:
    """What happened at `stack`, and at `other_stack`."""
    if finding.kind in OUTSTANDING_KINDS:
        first = _CREATED.get(finding.resource or "", "created")
    else:
        first = _MISUSED.get(finding.kind, "happened")
    return first, printable(finding.other_action or "created")


def stacks(finding: Finding) -> list[tuple[str, tuple[Frame, ...]]]:
    """The stacks that a finding has, each with its heading."""
    pairs = zip(_verbs(finding), (finding.stack, finding.other_stack), strict=True)
    return [
        ("stack" if verb == "happened" else f"stack where it was {verb}", stack)
        for verb, stack in pairs
        if stack
    ]


def body(finding: Finding) -> list[Line]:
    """The lines below the title."""
    verb, other_verb = _verbs(finding)
    outstanding = finding.kind in OUTSTANDING_KINDS
    users = languages.beyond_binding(finding.stack) if _is_bindings_user(finding) else ()
    by = finding.created_by if outstanding else finding.misused_by
    lines = list(_event(verb, by, users or finding.stack))
    if finding.node or finding.nodes:
        lines.append(Line("fact", in_node(finding.node) if finding.node else _in_any_of(finding.nodes)))
    creator = None if outstanding else finding.created_by
    if other_verb in ("created", "allocated", "borrowed"):
        lines += _event(other_verb, creator, finding.other_stack)
    else:
        lines += [*_event(other_verb, None, finding.other_stack), *_event("created", creator, ())]
    if finding.detail and outstanding:
        lines.append(Line("fact", printable(f"path: {finding.detail}")))
    elif finding.detail:
        in_title = finding.kind in ("crash", "memory-error")
        lines += [Line("fact", text) for text in paragraph(finding.detail)[in_title:]]
    if context := _context(finding):
        lines.append(Line("fact", context))
    if finding.evidence:
        lines.append(Line("fact", f"{finding.evidence}: {_EVIDENCE[finding.evidence]}"))
    if finding.waiting:
        lines.append(Line("fact", f"{number(finding.waiting)} more had not been released by the end"))
    if finding.estimated:
        lines.append(
            Line("fact", "the heap's figures are estimates, from a sample of the program's many blocks")
        )
    if fix := _fix(finding):
        lines.append(Line("fix", printable(fix)))
    if finding.hint and finding.hint != fix:
        is_fix = finding.diagnosis == "python-object" or _has_bindings_advice(finding)
        lines += [Line("fix" if is_fix else "hint", text) for text in paragraph(finding.hint)]
    return lines


def is_readable(frame: Frame) -> bool:
    """Whether it has a line that the reader can open."""
    return bool(frame.file and not frame.file.startswith(_OWN_PROBES) and (frame.line or 0) > 0)


def is_users(frame: Frame) -> bool:
    """Whether it has a line of the user's own, and not of an installed package."""
    return is_readable(frame) and not is_installed(frame)


def own_frame(stack: tuple[Frame, ...]) -> Frame | None:
    """The user's first line; or else the first that the reader can open; or else the innermost frame."""
    stack = languages.beyond_binding(stack) or stack
    return next(chain(filter(is_users, stack), filter(is_readable, stack), stack), None)


def brief(finding: Finding) -> str:
    """The count, the type and the place, such as "1 OrtSession at server.c:12 in main"."""
    frame = own_frame(finding.stack)
    return amount(finding.resource, finding.count, None) + (f" at {place(frame)}" if frame else "")


@as_text.register(Finding)
def finding_text(finding: Finding, signal: int | None = None) -> str:
    """The title and the lines below it."""
    return "\n  ".join([title(finding, signal), *(line.text for line in body(finding))])


def importance(finding: Finding) -> tuple[bool, bool, bool, int, int]:
    """A sort key: failing first, faults before amounts, then the largest."""
    return (
        not finding.fails,
        finding.kind == "retained" and not finding.fails,
        finding.kind in OUTSTANDING_KINDS,
        -(finding.bytes or 0),
        -finding.count,
    )


def threads_title(threads: Threads) -> str:
    """Such as "1 thread during Run, in node layer7/Gemm (QGemm)"."""
    where = [f"during {threads.during}"] if threads.during else []
    where += [in_node(threads.node)] if threads.node else []
    return printable(f"{plural(threads.count, 'thread')} {', '.join(where)}".strip())


def _threads_lines(result: Result) -> Iterator[str]:
    for threads in result.threads[:_MOST_THREAD_PLACES]:
        yield threads_title(threads)
        yield from ("  " + line.text for line in _event(None, None, threads.stack))
    if rest := sum(threads.count for threads in result.threads[_MOST_THREAD_PLACES:]):
        yield f"and {plural(rest, 'more thread')}"


def reason(result: Result) -> str | None:
    """Why a result is skipped or cannot be called clean. After a time-out, also where its threads stood."""
    if result.error is not None:
        return "\n".join([result.error, *_threads_lines(result)])
    return "; ".join(result.notes) or "no reason given" if result.skipped else None


def doubt(report: Report) -> str | None:
    """Why a report is inconclusive when none of its results is."""
    if report.error is not None:
        return report.error
    if not report.results:
        return "nothing was checked"
    all_skipped = all(r.verdict == "skipped" for r in report.results)
    return "every probe was skipped" if all_skipped and not report.inspected else None
