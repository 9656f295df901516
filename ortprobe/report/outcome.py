"""The outcome of a result or a report in words: its verdict, and what grew although nothing failed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ortprobe.report import messages
from ortprobe.report.data import MEASURED_IN_BYTES, Finding, Report, Result, Verdict
from ortprobe.report.memory import DeviceMemory, Memory
from ortprobe.text import number, paragraph, plural, printable

NO_LEAK = "no leak"
# An assertion message is read in a test log; the report object holds the rest.
_MOST_FINDINGS = 10


def round_size(value: float) -> str:
    """Such as "648 MB". Resident memory is never exact, so further digits would be noise."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(value) >= 0.9995 * scale:
            return f"{number(round(value / scale, 2 if unit == 'GB' else 1))} {unit}"
    return f"{value:.0f} B"


def _rises(finding: Finding) -> bool:
    """Whether it grows with the work. A `lost` leak does if it has a rate."""
    repeats = finding.kind == "growth" or (finding.kind == "leak" and finding.per_iteration is not None)
    return not finding.suppressed and (finding.evidence == "rising" or repeats)


def _rising(results: Sequence[Result]) -> list[Finding]:
    return sorted((f for result in results for f in result.findings if _rises(f)), key=messages.importance)


def _grown(results: Sequence[Result]) -> list[Memory]:
    return [result.memory for result in results if result.memory and result.memory.cause]


def _has_leak(results: Sequence[Result]) -> bool:
    return any(finding.kind == "leak" for result in results for finding in result.findings)


def label(verdict: Verdict, results: Sequence[Result]) -> str:
    """The word for a verdict.

    It is never "clean" while something grows, nor "no leak" over a leak or a pile of handles that is excused.
    """
    findings = [finding for result in results for finding in result.findings]
    piles = [finding for finding in findings if finding.is_pile]
    if verdict != "clean" or not (
        piles or any(result.killed for result in results) or _rising(results) or _grown(results)
    ):
        return verdict
    return "passed" if piles or _has_leak(results) else NO_LEAK


def what_grew(results: Sequence[Result], *, with_memory: bool = True) -> str:
    """Such as "OrtValue grew to 300 (315 MB) and memory grew by 320 MB". Empty if nothing did."""
    parts = []
    if rising := _rising(results):
        parts.append(_finding_grew(rising[0]))
    if refusals := sum(result.killed.refusals for result in results if result.killed):
        parts.append(f"{plural(refusals, 'run')} ran out of memory")
    elif with_memory and (grown := _grown(results)):
        memory = max(grown, key=lambda memory: memory.growth)
        if memory.grown_device:
            parts.append(_device_change(memory.grown_device))
        elif memory.start is None or memory.only_peaked or memory.had_grown:
            verb = "peaked at" if memory.only_peaked else "has grown to" if memory.had_grown else "grew to"
            parts.append(f"memory {verb} {round_size(memory.grown_to.rss)}")
        else:
            parts.append(f"memory grew by {round_size(memory.growth)}")
    return " and ".join(parts)


def _device_change(device: DeviceMemory) -> str:
    if 2 * device.end < device.peak:
        return f"GPU memory peaked at {round_size(device.peak)}"
    return f"GPU memory grew to {round_size(device.end)}"


def _finding_grew(finding: Finding) -> str:
    name = printable(finding.resource or "something")
    if finding.resource in MEASURED_IN_BYTES and finding.bytes:
        return f"{name} grew to {round_size(finding.bytes)}"
    return f"{name} grew to {finding.count:,}" + (f" ({round_size(finding.bytes)})" if finding.bytes else "")


def sentence(report: Report, *, with_memory: bool = True) -> str:
    """The verdict alone, or such as "no leak, but memory grew by 478 MB".

    It is not `with_memory` where a headline has said that already.
    """
    if report.inspected:
        return "inspected"
    word = label(report.verdict, report.results)
    grew = what_grew(report.results, with_memory=with_memory)
    return f"{word}, but {grew}" if grew and word != report.verdict else word


def memory_change(memory: Memory) -> str:
    """Such as "memory grew from 170 MB to 648 MB"."""
    peak, end = round_size(memory.peak.rss), round_size(memory.end.rss)
    start = memory.start and round_size(memory.start.rss)
    if memory.cause is None and memory.causes:
        return f"memory hardly grew after loading, and ended at {end}"
    if memory.cause is None:
        return f"memory hardly grew, and ended at {end}"
    if memory.grown_device:
        return f"{_device_change(memory.grown_device)}, and the host's ended at {end}"
    if memory.had_grown:
        return f"memory had already grown to {start}, and ended at {end}"
    if memory.only_peaked:
        rise = f"rose from {start} to a peak of" if start else "peaked at"
        return f"memory {rise} {peak}, then fell back to {end}"
    # A peak within a tenth of the end tells the reader nothing new.
    spike = f", with a peak of {peak}" if memory.peak.rss > 1.1 * memory.end.rss else ""
    return f"memory grew from {start} to {end}{spike}" if start else f"memory grew to {end}{spike}"


# Causes that may be the leak itself, if it is of these handles and the program still points to them.
_KEPT_HANDLES: dict[str | None, str] = {"outputs-kept": "OrtValue", "sessions-kept": "OrtSession"}


def memory_headline(memory: Memory, result: Result, report: Report | None = None) -> str:
    """The first line of the answer about memory. With a `report` that says "no leak", so does it."""
    change = memory_change(memory)
    if result.killed and result.killed.refusals and not result.signal:
        return f"a run was refused memory, in a process of {round_size(memory.peak.rss)}"
    if memory.cause == "leak" and _has_leak([result]):
        return f"{change}; the main cause is a leak"
    leaked = {finding.resource for finding in result.findings if finding.kind == "leak"}
    if _KEPT_HANDLES.get(memory.cause) in leaked - {None}:
        return change
    if memory.cause not in (None, "leak", "unknown") and leaked:
        return f"{change}; the leak is not the main cause"
    if memory.cause and report and label(report.verdict, report.results) == NO_LEAK:
        return f"{NO_LEAK}, but {change}"
    return change


def report_text(report: Report) -> str:
    """What makes a report fail or leaves it in doubt; else its outcome."""
    several = len(report.results) > 1
    failing = [(f, result) for result in report.results for f in result.findings if f.fails]
    failing.sort(key=lambda pair: messages.importance(pair[0]))
    parts = [
        messages.finding_text(finding, result.signal)
        + (f"\n  in {printable(result.name)}" if several else "")
        for finding, result in failing[:_MOST_FINDINGS]
    ]
    if len(failing) > _MOST_FINDINGS:
        parts.append(f"and {len(failing) - _MOST_FINDINGS:,} more: see report.findings")
    for result in report.results:
        if result.memory and result.memory.causes and result.is_over_budget:
            parts += _causes(result.memory)
        why = messages.reason(result)
        if why is not None and (result.error is not None or report.verdict == "inconclusive"):
            label = "skipped: " if result.error is None else "inconclusive: "
            name = f"{printable(result.name)}: " if several else ""
            parts.append(label + name + "\n  ".join(paragraph(why)))
    if (why := messages.doubt(report)) is not None:
        parts.append("inconclusive: " + "\n  ".join(paragraph(why)))
    if report.verdict == "clean":
        parts.append(sentence(report))
    if suppressed := sum(finding.suppressed for finding in report.findings):
        parts.append(f"{plural(suppressed, 'finding')} suppressed")
    parts += ["note: " + "\n  ".join(paragraph(note)) for note in report.notes]
    return "\n".join(parts)


def _causes(memory: Memory) -> Iterator[str]:
    yield memory_change(memory)
    for cause in memory.causes:
        for index, text in enumerate([*cause.explanation, *cause.advice]):
            yield from (("    " if index else "  ") + line for line in paragraph(text))
