"""A report as Prometheus's text format. Processes are added up, so that no label grows with time."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import get_args

from ortprobe.errors import UsageError
from ortprobe.report.data import Kind, Report, Result
from ortprobe.report.memory import PARTS
from ortprobe.text import printable

# How often the file is written if --interval does not say, in seconds.
INTERVAL = 60.0


def check_installed() -> None:
    try:
        import prometheus_client  # noqa: F401
    except ImportError:
        raise UsageError(
            "--metrics needs the prometheus-client package", "install it: pip install prometheus-client"
        ) from None


def render(report: Report, current: list[Result], watch: str, limit: int | None) -> str:
    """Findings come from the whole report. Handles and memory are those of the `current` results.

    `watch` labels every line. node_exporter drops a file that has the same series as another.
    `limit` is the cgroup's, for a report that has no service.
    """
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    from ortprobe.report.formats import memory

    registry = CollectorRegistry()

    def single(name: str, meaning: str, value: float) -> None:
        Gauge(f"ortprobe_{name}", meaning, ["watch"], registry=registry).labels(printable(watch)).set(value)

    def labelled(name: str, meaning: str, label: str, keys: Iterable[str], values: Mapping[str, int]) -> None:
        gauge = Gauge(f"ortprobe_{name}", meaning, [label, "watch"], registry=registry)
        for key in keys:
            gauge.labels(printable(key), printable(watch)).set(values.get(key, 0))

    handles, parts, kinds, sizes = (Counter[str]() for _ in range(4))
    for result in current:
        handles.update({resource: counts.outstanding for resource, counts in result.counts.items()})
        parts.update(memory.parts(result.memory.end) if result.memory else {})
    if report.service:
        parts, limit = Counter(report.service.parts), report.service.limit
    for finding in report.findings:
        if not finding.suppressed and finding.baseline != "known":
            kinds[finding.kind] += 1
            sizes[finding.kind] += finding.bytes or 0

    # The ledger has room for 255 types of handle, which bounds this label.
    labelled(
        "outstanding", "Handles that were created and not released.", "resource", sorted(handles), handles
    )
    labelled("memory_bytes", "Memory, by what holds it. A shared page counts once.", "part", PARTS, parts)
    single("memory_limit_bytes", "The cgroup's limit, or 0.", limit or 0)
    starved = sum(r.processes for r in report.results if r.killed and r.killed.out_of_memory)
    single("out_of_memory", "Processes that were killed for lack of memory, or refused some.", starved)
    labelled("findings", "Findings that are not excused.", "kind", get_args(Kind), kinds)
    labelled("finding_bytes", "The bytes of those findings.", "kind", get_args(Kind), sizes)
    single("processes", "Running processes that use ONNX Runtime.", sum(r.running for r in current))
    single("inconclusive", "1 if the verdict is inconclusive.", report.verdict == "inconclusive")
    single("updated_timestamp_seconds", "When this file was written.", round(time.time(), 3))
    return generate_latest(registry).decode()
