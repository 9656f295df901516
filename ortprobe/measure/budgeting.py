"""Measures what one call adds to this process's memory, and holds that against a budget."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable
from contextlib import closing

from ortprobe.judge.evidence import Snapshot
from ortprobe.judge.verdict import Observation
from ortprobe.ledger.in_process import attach
from ortprobe.measure.memory_log import MemoryLog
from ortprobe.measure.scope import Scope
from ortprobe.report.budget import Budget
from ortprobe.report.data import Result
from ortprobe.system import linux
from ortprobe.system.process import ProcessMemory


def within_budget(call: Callable[[], None], budget: Budget, name: str) -> Result:
    """Both limits count from the memory before the call. Only a result that is over has the causes."""
    __tracebackhide__ = True
    tracer = attach()
    with closing(ProcessMemory(os.getpid())) as memory:
        log, scope = MemoryLog(tracer, memory), Scope(tracer, from_start=True)
        gc.collect()
        tracer.refresh()
        linux.reset_peak()
        log.read(0, is_start=True)
        linux.reset_peak()  # the reading itself takes memory
        tracer.restart_peak()
        before, began = _resident("VmRSS"), time.monotonic()
        call()
        peak = _resident("VmHWM")
        gc.collect()
        after = _resident("VmRSS")
        if not budget.findings(peak - before, after - before):
            return Result(name)
        tracer.refresh()
        log.read(time.monotonic() - began)
        seen = Observation(tracer, scope.stacks, Snapshot(), "window")
        fields = scope.memory(log.readings(), seen)
    if (found := fields["memory"]) and found.start:
        before += found.end.own - found.start.own
    return Result(name, budget.findings(peak - before, after - before, found), **fields)


def _resident(field: str) -> int:
    return 1024 * int(linux.status_field("self", field) or 0)
