"""A report as JUnit XML: one test case per result."""

from __future__ import annotations

from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from ortprobe.report import messages, outcome
from ortprobe.report.data import Finding, Report, Result
from ortprobe.report.formats import summary
from ortprobe.report.formats.comparison import Builds
from ortprobe.report.formats.memory import cause_lines, causes, is_news
from ortprobe.text import paragraph, printable

# CI systems refuse large result files.
_MOST_FINDINGS = 50


def render(report: Report) -> str:
    """A failed result is a failure and an inconclusive one an error, so neither shows as passed."""
    builds = Builds(report)
    root = Element("testsuites", name="ortprobe")
    suite = SubElement(root, "testsuite", name="ortprobe")
    runtimes = dict.fromkeys(runtime for result in report.results for runtime in result.runtimes)
    if runtimes:
        properties = SubElement(suite, "properties")
        for runtime in runtimes:
            value = printable(f"{runtime.version} {runtime.path}")
            SubElement(properties, "property", name="onnxruntime", value=value)
    seen: Counter[str] = Counter()
    for result in report.results:
        if result.pid is None:
            _case(suite, result, builds.name(result))
            continue
        # CI follows a test case by its name, and a process id changes with every run.
        name = printable(result.name)
        seen[name] += 1
        _case(suite, result, name if seen[name] == 1 else f"{name} #{seen[name]}")
    if (doubt := messages.doubt(report)) is not None:
        _case(suite, Result("ortprobe", error=doubt), "ortprobe")
    if report.notes:
        SubElement(suite, "system-out").text = "\n".join(_note(note) for note in report.notes)
    totals = {
        "tests": str(len(suite.findall("testcase"))),
        "failures": str(len(suite.findall("testcase/failure"))),
        "errors": str(len(suite.findall("testcase/error"))),
        "time": f"{sum(result.seconds or 0 for result in report.results):.3f}",
    }
    root.attrib |= totals
    suite.attrib |= totals | {"skipped": str(len(suite.findall("testcase/skipped")))}
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _case(suite: Element, result: Result, name: str) -> None:
    case = SubElement(suite, "testcase", classname="ortprobe", name=name, time=f"{result.seconds or 0:.3f}")
    findings = sorted(result.findings, key=messages.importance)
    reason = paragraph(messages.reason(result) or "")
    if result.verdict == "failed":
        failure = SubElement(case, "failure", type=findings[0].kind, message=summary.summary(result))
        failure.text = "\n".join([_findings([f for f in findings if f.fails], result), *reason]).rstrip()
    elif result.verdict == "inconclusive":
        SubElement(case, "error", type="inconclusive", message=reason[0]).text = "\n".join(reason)
    elif result.verdict == "skipped":
        SubElement(case, "skipped", message=" ".join(reason))
    others = [_findings([f for f in findings if not f.fails], result), *map(_note, result.notes)]
    for threads in result.threads:
        frames = (f"  #{index} {frame}" for index, frame in enumerate(threads.stack))
        others.append("\n".join([f"stack of {messages.threads_title(threads)}:", *frames]))
    if result.memory and (result.is_over_budget or is_news(result.memory)):
        sentences = [line.text for lines in cause_lines(causes(result.memory)) for line in lines]
        lines = [line for sentence in sentences for line in paragraph(sentence)]
        others.append("\n  ".join([outcome.memory_change(result.memory), *lines]))
    if any(others):
        SubElement(case, "system-out").text = "\n".join(filter(None, others))


def _note(note: str) -> str:
    return "note: " + "\n  ".join(paragraph(note))


def _findings(findings: list[Finding], result: Result) -> str:
    texts = []
    for finding in findings[:_MOST_FINDINGS]:
        lines = [messages.finding_text(finding, result.signal)]
        for heading, stack in messages.stacks(finding):
            lines += [f"  {heading}:", *(f"    #{index} {frame}" for index, frame in enumerate(stack))]
        texts.append("\n".join(lines))
    if len(findings) > _MOST_FINDINGS:
        texts.append(f"and {len(findings) - _MOST_FINDINGS:,} more")
    return "\n\n".join(texts)
