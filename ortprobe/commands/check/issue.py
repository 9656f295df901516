"""The text of `issue.md`. It names files without their folders, and nothing of the user's first model."""

from __future__ import annotations

import os
import platform
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.metadata import version

from ortprobe.commands.check.program import Program, Verified, preloads
from ortprobe.commands.check.sample import Sample
from ortprobe.probes.runner import version_order
from ortprobe.report import messages
from ortprobe.report.data import Finding, RuntimeInfo
from ortprobe.report.frames import is_python
from ortprobe.text import plural, printable

_MOST_OPERATORS = 8


def text(sample: Sample, program: Program, verified: Verified, answers: Mapping[RuntimeInfo, str]) -> str:
    """The issue, in Markdown. `answers` says for each build whether it has the fault."""
    finding, build = sample.sighting.finding, sample.sighting.build
    single = sample.operators[0] if len(sample.operators) == 1 else None
    operator = finding.node.op_type if finding.node else single
    title = f"# {_subject(finding)}" + (f" with {_code(operator)}" if operator else "")
    title += f" during {_code(finding.during)}" if finding.during else ""
    facts = [f"- **{name}:** {value}" for name, value in _facts(sample, program)]
    sections = [f"{title}, in ONNX Runtime {_code(build.version)}", "\n".join(facts)]
    sections += ["## To reproduce", *_how_to_run(sample, program, verified)]
    sections += ["## Builds", _table(answers, verified)]
    if stack := list(_stack(finding)):
        sections += ["## Stack", _block(stack)]
    sections.append(f"Found with ortprobe {version('ortprobe')}.")
    return "\n\n".join(sections) + "\n"


def operators(sample: Sample) -> str:
    """The model's nodes in words, such as "3 nodes (2 Relu, Add)"."""
    counts = Counter(sample.operators).most_common()
    names = [name if count == 1 else f"{count:,} {name}" for name, count in counts[:_MOST_OPERATORS]]
    more = ", ..." if len(counts) > _MOST_OPERATORS else ""
    return f"{plural(len(sample.operators), 'node')} ({', '.join(names)}{more})"


def _subject(finding: Finding) -> str:
    if finding.kind in ("leak", "growth"):
        return f"{finding.kind.capitalize()} of {_code(finding.resource or 'memory')}"
    return finding.kind.replace("-", " ").capitalize()


def _facts(sample: Sample, program: Program) -> Iterator[tuple[str, str]]:
    finding, build, settings = sample.sighting.finding, sample.sighting.build, program.settings
    rate = finding.per_iteration
    if rate:
        yield "Rate", f"{_code(messages.amount(finding.resource, rate.count, rate.bytes))} in each step"
    else:
        yield "Fault", _code(messages.headline(finding, sample.sighting.result.signal))
    yield "Step", program.work.words + ("" if program.work.arena else ", with the CPU arena off")
    if call := finding.misused_by or finding.created_by:
        yield "Call", _code(call) + (f" in {_code(finding.owner)}" if finding.owner else "")
    if finding.evidence:
        held = f", and held until {_code(finding.held_until)}" if finding.held_until else ""
        yield "Evidence", f"{finding.evidence}{held}"
    if finding.node:
        yield "Node", f"{_code(finding.node.name or 'unnamed')} ({_code(finding.node.op_type)})"
    elif len(sample.operators) == 1:
        yield "Node", f"the model's only one ({_code(sample.operators[0])})"
    yield "Model", _model(sample)
    yield "Build", f"ONNX Runtime {_code(build.version)} ({_code(os.path.basename(build.path))})"
    plugin = settings.provider_library
    provider = _code(program.provider or settings.provider or (plugin.name if plugin else "CPU"))
    options = [_code(f"{k}={'PATH' if '/' in v else v}") for k, v in settings.provider_options.items()]
    yield "Provider", provider + (f", with {', '.join(options)}" if options else "")
    yield "Platform", f"{_system()} on {platform.machine()}, {os.confstr('CS_GNU_LIBC_VERSION')}"


def _model(sample: Sample) -> str:
    if sample.is_ort_format:
        return "`model.onnx`, which is in ORT format"
    if not sample.operators:
        return "none is needed; `model.onnx` is a placeholder"
    values = (
        "some of its values are the original ones"
        if sample.values
        else "its weights and inputs are generated"
    )
    return f"`model.onnx`, with {_code(operators(sample))}; {values}"


def _system() -> str:
    try:
        return printable(platform.freedesktop_os_release()["PRETTY_NAME"])
    except OSError:
        return "Linux"


def _how_to_run(sample: Sample, program: Program, verified: Verified) -> Iterator[str]:
    libraries = [shlex.quote(f"path/to/{path.name}") for path in program.settings.libraries]
    preloaded = [f"LD_PRELOAD=path/to/{path.name}" for path in preloads(program)]
    command = " ".join([*preloaded, "./reproduce path/to/libonnxruntime.so model.onnx", *libraries])
    yield _block(["cc reproduce.c -o reproduce -ldl", command], "sh")
    if program.work.arena and not program.arena:
        yield "The program turns the CPU arena off, so that the arena's buffers show as heap."
    if verified.doubt:
        yield f"**The program is not confirmed to show the fault:** {verified.doubt}."
        return
    yield "The program exits with 1 while the fault is there, and with 0 once it is fixed. It printed:"
    # A library's own output may hold paths.
    own = re.compile(r"ONNX Runtime \S+|\d+ steps: [^/]*|the (leak|process) [^/]*")
    yield _block(
        [line for line in verified.runs[sample.sighting.build].output.splitlines() if own.fullmatch(line)]
    )


def _table(answers: Mapping[RuntimeInfo, str], verified: Verified) -> str:
    rows = ["| Build | Library | Has the fault | The program |", "|---|---|---|---|"]
    for build in sorted(answers, key=version_order):
        ran = verified.runs[build].ending if build in verified.runs else "not confirmed"
        cells = _code(build.version), _code(os.path.basename(build.path)), answers[build], ran
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(rows)


def _stack(finding: Finding) -> Iterator[str]:
    for frame in finding.stack:
        if not is_python(frame):
            file, module = (name and os.path.basename(name) for name in (frame.file, frame.module))
            yield str(replace(frame, file=file, module=module))


def _fence(content: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", content))])


def _code(content: str) -> str:
    """Puts text in a code span, where Markdown and HTML have no effect."""
    content = printable(content)
    fence, gap = _fence(content, 1), " " * ("`" in content)
    return f"{fence}{gap}{content}{gap}{fence}"


def _block(lines: list[str], language: str = "") -> str:
    content = "\n".join(map(printable, lines))
    return f"{_fence(content, 3)}{language}\n{content}\n{_fence(content, 3)}"
