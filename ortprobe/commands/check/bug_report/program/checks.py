"""How a program with no tracer can see a finding."""

from __future__ import annotations

import math
import mmap
from dataclasses import dataclass

from ortprobe.contract import device_resources
from ortprobe.contract.c_api import ALLOCATOR_BLOCK
from ortprobe.report.data import Finding, Result
from ortprobe.report.messages import OUTSTANDING_KINDS

# glibc's smallest block, with its header.
_SMALLEST_BLOCK = 32
# The least stack that a thread can have.
_SMALLEST_STACK = 16 << 10
# A round must leak this much, to stand clear of the few bytes by which the same work's heap use varies.
_CLEAR_BYTES = 16 << 10
# And it must leak this many times, so that one more or less does not decide.
_CLEAR_COUNT = 8
# The program makes four rounds' worth of steps, and must not take the machine down.
_MOST_BYTES = 256 << 20
_FEWEST_STEPS, _MOST_STEPS = 2, 1000
# A probe that crashes says nothing of how far it came. By itself it makes at most about this many steps.
_STEPS_TO_A_CRASH = 256


@dataclass(frozen=True)
class Check:
    """`main` names a part in verdicts.c.in. For growth, the C function `measure` gains `rate` in a step."""

    main: str
    steps: int
    measure: str = ""
    unit: str = ""
    rate: float = 0
    signal: int = 0


UNJUDGED = Check("main-unjudged", 10)


def checks_for(finding: Finding, result: Result, iterations: int | None) -> list[Check]:
    """Those worth trying, the most direct first. None for misuse, or for what is on a device."""
    if finding.kind == "crash" and result.signal:
        return [Check("main-crash", max(iterations or 0, _STEPS_TO_A_CRASH), signal=result.signal)]
    rate, resource = finding.per_iteration, finding.resource or ""
    if finding.kind not in OUTSTANDING_KINDS or rate is None or resource in device_resources():
        return []
    count, size = rate.count, rate.bytes or 0
    if resource == "fd":
        checks = [_counted("open_descriptors", "open descriptors", count)]
    elif resource == "thread":
        # One that has ended and was never joined leaves only its stack.
        stacks = _bytes("mapped_bytes", "mapped bytes", count * _SMALLEST_STACK, count)
        checks = [_counted("running_threads", "threads", count), stacks]
    elif resource in ("mapping", "library"):
        checks = [_bytes("mapped_bytes", "mapped bytes", max(size, count * mmap.PAGESIZE), count)]
    elif size or resource.startswith("Ort") or resource == ALLOCATOR_BLOCK:
        checks = [_bytes("heap_bytes", "bytes of heap", max(size, count * _SMALLEST_BLOCK), count)]
    else:
        checks = []
    return [check for check in checks if check.rate > 0]


def _counted(measure: str, unit: str, count: float) -> Check:
    return Check("main-growth", _bounded(_CLEAR_COUNT / (count or 1)), measure, unit, count)


def _bytes(measure: str, unit: str, size: float, count: float) -> Check:
    wanted = max(_CLEAR_BYTES / (size or 1), _CLEAR_COUNT / (count or 1))
    return Check("main-growth", _bounded(min(wanted, _MOST_BYTES / (size or 1))), measure, unit, size)


def _bounded(steps: float) -> int:
    return min(max(math.ceil(steps), _FEWEST_STEPS), _MOST_STEPS)
