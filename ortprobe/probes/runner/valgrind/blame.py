"""Makes one finding for each place at which memcheck saw an error."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

from ortprobe.measure.scope import name_addresses
from ortprobe.probes.runner.valgrind.noise import is_noise, native_part, role
from ortprobe.probes.runner.valgrind.output import Error, RawFrame
from ortprobe.report.data import Finding, Frame
from ortprobe.system.symbols import method_name
from ortprobe.system.symbols.demangle import readable

# How memcheck's remark ends, and what the stack after it shows.
_ACTIONS = (("free'd", "freed"), ("alloc'd", "allocated"), ("allocation", "allocated"))


def to_findings(errors: list[Error], biases: Mapping[str, int]) -> list[Finding]:
    errors = [error for error in errors if not is_noise(error)]
    stacks = [stack for error in errors for stack in (error.stack, _other(error)[1])]
    named = _name({frame for stack in stacks for frame in _shown(stack)}, biases)
    merged: dict[object, Finding] = {}
    for error in errors:
        finding = _finding(error, named)
        # One bad value may fail many tests in a row, and a loop may be unrolled into many instructions.
        family = "Uninit" if error.kind.startswith("Uninit") else error.kind
        key = family, error.during, _place(finding.stack), _place(finding.other_stack)
        first = merged.get(key)
        merged[key] = replace(first, count=first.count + error.count) if first else finding
    return list(merged.values())


def _finding(error: Error, named: Mapping[RawFrame, tuple[Frame, ...]]) -> Finding:
    action, other = _other(error)
    stack, other_stack = (
        tuple(frame for raw in _shown(frames) for frame in named[raw]) for frames in (error.stack, other)
    )
    return Finding(
        kind="memory-error",
        resource=None,
        count=error.count,
        during=error.during,
        owner=stack[0].module if stack else None,
        detail=_detail(error),
        stack=stack,
        other_action=action if other_stack else None,
        other_stack=other_stack,
    )


def _other(error: Error) -> tuple[str | None, list[RawFrame]]:
    for remark, stack in error.related:
        for ending, action in _ACTIONS:
            if stack and remark.endswith(ending):
                return action, stack
    return None, []


def _detail(error: Error) -> str:
    """Memcheck's words, less the addresses, which differ from run to run."""
    what = error.what
    system = list(takewhile(lambda frame: role(frame) == "system", error.stack))
    if system and system[-1].function and error.kind.startswith(("Uninit", "InvalidRead", "InvalidWrite")):
        what += f" in {readable(system[-1].function)}"
    remarks = [remark for remark, _ in error.related if not remark.endswith(" at")]
    return re.sub(r"(?<=Address) 0x\w+|\(0x.*\)", "", "\n".join([what, *remarks]))


def _shown(stack: list[RawFrame]) -> list[RawFrame]:
    """From the caller of the C library to the call from Python, without the tracer."""
    frames = [frame for frame in native_part(stack) if role(frame) not in ("tracer", "ffi")]
    own = [index for index, frame in enumerate(frames) if role(frame) != "system"]
    return frames[own[0] : own[-1] + 1] if own else []


def _name(frames: set[RawFrame], biases: Mapping[str, int]) -> dict[RawFrame, tuple[Frame, ...]]:
    located = {raw: (raw.path, raw.address - biases[raw.path]) for raw in frames if raw.path in biases}
    symbols = name_addresses(located.values())
    named = {}
    for raw in frames:
        found = symbols[located[raw]] if raw in located else (Frame(os.path.basename(raw.path) or None),)
        if raw.function and not found[-1].function:  # The file has gone since, or was loaded twice.
            found = (replace(found[-1], function=readable(raw.function), file=raw.file, line=raw.line),)
        if raw in located and not found[-1].function:
            found = (replace(found[-1], function=method_name(*located[raw])),)
        named[raw] = found
    return named


def _place(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """The frames in the innermost module, by line where they have one."""
    own = takewhile(lambda frame: frame.module == stack[0].module, stack)
    return tuple(replace(frame, offset=None) if frame.line else frame for frame in own)
