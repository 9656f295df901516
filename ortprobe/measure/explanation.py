"""Makes the answer about memory from readings: the account, then its remedies, then its words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ortprobe.judge.account import account, notable
from ortprobe.judge.remedies import remedies
from ortprobe.measure.holdings import HoldingsReader
from ortprobe.measure.reading import Reading, Readings
from ortprobe.report import causes
from ortprobe.report.holdings import Holdings, Load, Reason
from ortprobe.report.languages import language_of
from ortprobe.report.memory import PARTS, DeviceMemory, Memory, MemoryCause

# A built-in probe frees sessions and tensors on purpose, which says nothing about the model or its user.
_OF_FREEING = ("freed-not-returned", "session-per-request")


def worded(reasons: Sequence[Reason], process: causes.Process, *, has_threshold: bool) -> list[MemoryCause]:
    """`has_threshold`: malloc's threshold for mapping a block is set already, or it has none."""
    found = []
    for reason in reasons:
        true_here = remedies(reason, can_lower_threshold=not has_threshold, on_device=process.on_device)
        settings = dict.fromkeys(name for remedy in true_here for name in remedy.settings)
        found.append(causes.worded(reason, process, true_here, list(settings)))
    return found


def _holdings(reading: Reading, readings: Readings, reader: HoldingsReader) -> Holdings:
    """What malloc had free as a forked worker began is no growth of its own, but left over from loading."""
    found = reader.holdings(reading)
    inherited = set() if readings.attached else {each.model for each in readings.earlier_sessions.values()}
    free = readings.start.usage.parts["allocator-free"]
    load = Load(freed=free, left_free=free)
    models = [replace(each, load=load) if each.key in inherited else each for each in found.models]
    return replace(found, models=models)


def explain(readings: Readings, reader: HoldingsReader, *, has_threshold: bool) -> Memory:
    end = _holdings(readings.end, readings, reader)
    highest = readings.working_peak.usage.rss
    has_fallen = highest - readings.end.usage.rss >= notable(highest)
    reasons = account(
        end,
        peak=_holdings(readings.working_peak, readings, reader) if has_fallen else None,
        start=None if readings.attached else reader.holdings(readings.start, with_stacks=False),
        base=readings.base,
    )
    if readings.frees_on_purpose:
        reasons = [reason for reason in reasons if reason.cause not in _OF_FREEING]
    languages = (language_of(stack) for model in end.models for stack in (model.stack, model.runs.stack))
    peak = readings.peak.usage.rss
    process = causes.Process(
        end.models,
        readings.managed or next(filter(None, languages), readings.end.earlier.language),
        is_attached=readings.attached,
        loading_peak=peak if readings.peak.is_loading and peak - highest >= notable(peak) else 0,
        largest_load=next((each for each in reasons if each.when == "load" and each.model), None),
    )
    memory = Memory(
        readings.peak.usage,
        readings.end.usage,
        start=readings.start.usage,
        timeline=readings.timeline,
        notes=readings.notes,
        highest_rss=readings.highest_rss or None,
        device=_device_memory(readings),
    )
    first = next((each for each in reasons if each.when != "load"), None)
    if first and first.when == "growth" and (readings.attached or readings.earlier_sessions):
        memory = replace(memory, had_grown=first.bytes > 2 * memory.growth)
    grown = readings.end if memory.grown_to is readings.end.usage else readings.working_peak
    memory = replace(memory, sessions=reader.sessions(grown))
    found = worded(reasons, process, has_threshold=has_threshold or bool(readings.notes))
    return memory.with_causes([*found, *_device_causes(readings, reader, process)])


def _device_memory(readings: Readings) -> DeviceMemory | None:
    peak, end = readings.device_peak, readings.end.device
    if not peak:
        return None
    if not end:
        return DeviceMemory(peak.usage.rss, 0)
    used = sum(session.arena_weights + session.arena_used for session in end.sessions.values())
    return DeviceMemory(peak.usage.rss, end.usage.rss, used)


def _device_causes(readings: Readings, reader: HoldingsReader, host: causes.Process) -> list[MemoryCause]:
    if not readings.device_peak:
        return []
    start, end = (
        reader.holdings(reading.device) if reading.device else Holdings(dict.fromkeys(PARTS, 0))
        for reading in (readings.start, readings.end)
    )
    peak = reader.holdings(readings.device_peak)
    reasons = account(end, peak=peak, start=start if readings.has_set_up else None, base={})
    reasons = [each for each in reasons if not (readings.frees_on_purpose and each.cause in _OF_FREEING)]
    return worded(reasons, causes.Process(host.models, host.language, on_device=True), has_threshold=True)
