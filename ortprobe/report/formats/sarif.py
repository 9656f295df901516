"""A report as SARIF 2.1.0, with all that GitHub's code scanning requires of it."""

from __future__ import annotations

import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from ortprobe.report import languages, messages
from ortprobe.report.alike import for_showing
from ortprobe.report.command_line import without_arguments
from ortprobe.report.data import Finding, Frame, Report
from ortprobe.report.formats import markdown, summary
from ortprobe.report.formats.checkout import Checkout
from ortprobe.report.formats.comparison import Builds
from ortprobe.report.formats.memory_terminal import memory_blocks
from ortprobe.report.identity import fingerprint, stable_module
from ortprobe.text import paragraph, plural, printable

Json = dict[str, Any]

# GitHub shows no more results of a run, and refuses a file that is larger when it is compressed.
MOST_RESULTS = 5000
MOST_COMPRESSED_BYTES = 9_500_000
_ROOT = "%SRCROOT%"
_FINGERPRINT = "ortprobe/v1"
_STATES = {"new": "new", "worse": "updated", "known": "unchanged"}
# Each rule's title, and its description.
_RULES = {
    "leak": ("Leak", "Something was created and never released."),
    "growth": ("Growth", "Something piles up as the work repeats, or waits for a garbage collector."),
    "retained": ("Still open", "A handle was still open at the end, and was neither lost nor rising."),
    "double-release": ("Released twice", "A handle was released again."),
    "wrong-release": ("Wrong release", "A handle was released with the function for another type."),
    "borrowed-release": ("Release of a borrowed handle", "A handle was released that its owner still has."),
    "use-after-release": ("Use after release", "A handle was used after it had been released."),
    "release-order": ("Released too early", "A handle was released while another still needed it."),
    "mismatched-free": ("Mismatched free", "A block was freed by another allocator than its own."),
    "memory-error": ("Memory error", "valgrind found an invalid use of memory."),
    "crash": ("Crash", "The process died."),
    "over-budget": ("Over budget", "The process took more memory than its budget allows."),
    "inconclusive": ("Not checked", "ortprobe could not finish its check, so there may be further findings."),
}


def render(report: Report) -> str:
    report = without_arguments(replace(report, results=for_showing(report.results)))
    builds, checkout = Builds(report), Checkout()
    # Code scanning opens an alert for each result, and a healthy program has handles open and caches too.
    found = [
        group
        for group in summary.groups(report)
        if not (messages.is_one_time(group.finding) or messages.is_left_open(group.finding))
    ]
    doubts = list(_doubts(report, builds))
    results = [*doubts, *(_result(group, report, builds, checkout) for group in found)]
    _complete(results)
    notes = [_message(paragraph(note)) for note in report.notes]
    about_memory = filter(None, memory_blocks(report, builds, verbose=False))
    notes += [_message([line.plain for line in block]) for block in about_memory]

    count = MOST_RESULTS
    while True:
        text = json.dumps(_log(results, count, notes, checkout), separators=(",", ":")) + "\n"
        if count == 0 or len(zlib.compress(text.encode())) <= MOST_COMPRESSED_BYTES:
            return text
        count = min(count, len(results)) // 2


def _log(results: list[Json], count: int, notes: list[Json], checkout: Checkout) -> Json:
    """The whole file, with the first `count` results."""
    doubts = [result["message"] for result in results if result["ruleId"] == "inconclusive"]
    notifications = [{"level": "error", "message": message} for message in doubts[:count]]
    if len(results) > count:
        left_out = f"and {plural(len(results) - count, 'more finding')}; --json saves all"
        notifications.append({"level": "warning", "message": _message([left_out])})
    notifications += [{"level": "note", "message": message} for message in notes]
    run = {
        "tool": {"driver": {"name": "ortprobe", "version": version("ortprobe"), "rules": list(_rules())}},
        "invocations": [{"executionSuccessful": not doubts, "toolExecutionNotifications": notifications}],
        "originalUriBaseIds": {_ROOT: {"uri": checkout.root.as_uri().removesuffix("/") + "/"}},
        "results": results[:count],
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def _rules() -> Iterator[Json]:
    for name, (title, description) in _RULES.items():
        yield {
            "id": name,
            "shortDescription": {"text": title},
            "fullDescription": {"text": description},
            "help": {"text": description},
        }


def _doubts(report: Report, builds: Builds) -> Iterator[Json]:
    """A result for each thing that was not checked. With none, the run would pass for clean."""
    reasons = [
        (result.name, f"{builds.name(result)}: {messages.reason(result)}")
        for result in report.results
        if result.verdict == "inconclusive"
    ]
    if (doubt := messages.doubt(report)) is not None:
        reasons.append(("ortprobe", doubt))
    for name, reason in reasons:
        subject = stable_module(name.partition(" ")[0]) or "ortprobe"
        yield {
            "ruleId": "inconclusive",
            "level": "error",
            "message": _message(paragraph(f"inconclusive: {reason}")),
            "locations": [{"physicalLocation": _physical(subject, 1)}],
            "partialFingerprints": {_FINGERPRINT: _uri(subject)},
            "suppressions": [],
        }


def _result(group: summary.Group, report: Report, builds: Builds, checkout: Checkout) -> Json:
    finding = group.finding
    lines = [messages.title(finding, group.result.signal) + "."]
    lines += [line.text for line in messages.body(finding)]
    lines += [group.where(builds)] if len(report.results) > 1 else []
    frame = _own_frame(finding.stack, checkout)
    is_excused = finding.suppressed or finding.baseline == "known"
    result: Json = {
        "ruleId": finding.kind,
        "level": "error" if finding.fails else "note" if is_excused else "warning",
        "message": _message(lines),
        "locations": [_location(frame, checkout) if frame else _without_line(group, checkout)],
        "partialFingerprints": {_FINGERPRINT: fingerprint(finding, frame)},
        "suppressions": [_suppression(finding)] if finding.suppressed else [],
        "stacks": [_stack(heading, stack, checkout) for heading, stack in messages.stacks(finding)],
    }
    if finding.baseline:
        result["baselineState"] = _STATES[finding.baseline]
    if other := _own_frame(finding.other_stack, checkout):
        heading, _ = messages.stacks(finding)[-1]
        result["relatedLocations"] = [{**_location(other, checkout), "message": _plain(heading)}]
    # GitHub shows no stacks, but a flow, from its start to its end.
    steps = [_location(each, checkout) for each in reversed(finding.stack) if _is_ours(each, checkout)]
    if len(steps) > 1:
        result["codeFlows"] = [{"threadFlows": [{"locations": [{"location": step} for step in steps]}]}]
    return result


def _complete(results: list[Json]) -> None:
    """Fills in what depends on the other results."""

    def place(result: Json) -> tuple[str, str, int]:
        physical = result["locations"][0]["physicalLocation"]
        return result["ruleId"], physical["artifactLocation"]["uri"], physical["region"]["startLine"]

    at_place = Counter(map(place, results))
    has_baseline = any("baselineState" in result for result in results)
    seen: Counter[str] = Counter()
    # Alike findings are numbered down the file, an order that neither an edit nor their amounts change.
    for result in sorted(results, key=place):
        prints = result["partialFingerprints"]
        seen[prints[_FINGERPRINT]] += 1
        prints[_FINGERPRINT] += f":{seen[prints[_FINGERPRINT]]}"
        # GitHub reads only this key. Its upload action makes it from the line, and warns if it finds another.
        has_line = "uriBaseId" in result["locations"][0]["physicalLocation"]["artifactLocation"]
        if not has_line or at_place[place(result)] > 1:
            prints["primaryLocationLineHash"] = prints[_FINGERPRINT]
        # SARIF wants a state for all results or for none. A baseline does not judge what cannot fail.
        if has_baseline:
            result.setdefault("baselineState", "new" if result["level"] == "error" else "unchanged")


def _suppression(finding: Finding) -> Json:
    reason = {"justification": printable(finding.suppression_reason)} if finding.suppression_reason else {}
    return {"kind": "external", "status": "accepted", **reason}


def _is_ours(frame: Frame, checkout: Checkout) -> bool:
    return messages.is_readable(frame) and checkout.find(frame.file) is not None


def _own_frame(stack: tuple[Frame, ...], checkout: Checkout) -> Frame | None:
    """The innermost line in the checkout, or else the one that the other formats name."""
    lines = list(filter(messages.is_readable, languages.beyond_binding(stack) or stack))
    return next((frame for frame in lines if _is_ours(frame, checkout)), lines[0] if lines else None)


def _without_line(group: summary.Group, checkout: Checkout) -> Json:
    """GitHub refuses a file in which a result has no file. The model or the owner stands in."""
    if model := checkout.find(group.result.model):
        return {"physicalLocation": _physical(model, 1, is_ours=True)}
    return {"physicalLocation": _physical(stable_module(group.finding.owner) or "onnxruntime", 1)}


def _location(frame: Frame, checkout: Checkout) -> Json:
    location: Json = {"message": _plain(str(frame))}
    if frame.file and frame.line and messages.is_readable(frame):
        ours = checkout.find(frame.file)
        location["physicalLocation"] = _physical(ours or frame.file, frame.line, is_ours=ours is not None)
    return location


def _physical(path: str, line: int, *, is_ours: bool = False) -> Json:
    artifact = {"uri": _uri(path), **({"uriBaseId": _ROOT} if is_ours else {})}
    return {"artifactLocation": artifact, "region": {"startLine": line}}


def _uri(path: str) -> str:
    try:
        name = os.fsencode(os.path.normpath(path))
    except UnicodeEncodeError:  # no file has such a name
        name = printable(path).encode()
    return ("file://" if name.startswith(b"/") else "") + quote(name)


def _stack(heading: str, stack: tuple[Frame, ...], checkout: Checkout) -> Json:
    return {"message": _plain(heading), "frames": [{"location": _location(each, checkout)} for each in stack]}


def _message(lines: list[str]) -> Json:
    """The lines as plain text and as Markdown. Some viewers read the first as the second, if it is alone."""
    formatted = "\n\n".join(markdown.inline(line) for line in lines)
    return {**_plain("\n".join(lines)), "markdown": _without_placeholders(formatted)}


def _plain(text: str) -> Json:
    """Brackets make a link only before a parenthesis. Elsewhere, as in a shape, an escape would show."""
    if "](" in text:
        text = re.sub(r"[\\\[\]]", r"\\\g<0>", text)
    return {"text": _without_placeholders(text)}


def _without_placeholders(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
