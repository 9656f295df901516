"""What a process has added between two of its reports."""

from __future__ import annotations

from dataclasses import replace

from ortprobe.errors import UsageError
from ortprobe.judge.account import notable
from ortprobe.report.data import Counts, Finding, Report, Result
from ortprobe.report.identity import match
from ortprobe.report.memory import Cause, Memory, MemoryCause, Usage
from ortprobe.report.outcome import round_size
from ortprobe.report.policy import UNFINISHED
from ortprobe.text import plural

_REMEDY = (
    "compare two reports from one watch of one process, as `ortprobe snapshot PID --json FILE` saves them"
)
# Growth in one of these parts has only one cause.
_CAUSE_OF_PART: dict[str, Cause] = {"application": "application", "allocator-free": "freed-not-returned"}


def since(new: Report, old: Report, new_name: str, old_name: str) -> Report:
    """`new`, with each amount replaced by its increase. The names are those of the files, for messages."""
    for report, name in ((new, new_name), (old, old_name)):
        if not any(result.recording for result in report.results):
            raise UsageError(
                f"{name} is not a report on a watched process, or is from an older ortprobe", _REMEDY
            )
        if any(result.since is not None for result in report.results):
            raise UsageError(f"{name} is itself a comparison", _REMEDY)
    earlier = {result.recording: result for result in old.results if result.recording}
    pairs = [(result, earlier.get(result.recording or "")) for result in new.results]
    if not any(before for _, before in pairs):
        same_ids = {result.pid for result in new.results} & {result.pid for result in old.results}
        what = "different processes" + (", or of different watches of one" if same_ids else "")
        raise UsageError(
            f"{new_name} ({_ids(new)}) and {old_name} ({_ids(old)}) are reports of {what}",
            f"{_REMEDY}; --baseline compares different runs",
        )
    if any(before and (before.seconds or 0) > (result.seconds or 0) for result, before in pairs):
        raise UsageError(f"{old_name} is newer than {new_name}", "swap the two files")
    results = [
        _result(result, before)
        if before
        else replace(result, notes=[*result.notes, "it is not in the older report, so all of it is shown"])
        for result, before in pairs
    ]
    gone = len(earlier.keys() - {result.recording for result in new.results})
    left_out = [f"left out: {plural(gone, 'process', 'processes')} in {old_name} alone"] if gone else []
    return replace(new, results=results, error=_error(new.error), notes=[*new.notes, *left_out])


def _error(error: str | None) -> str | None:
    """What was added between two moments is known, whatever came later."""
    return None if error == UNFINISHED else error


def _ids(report: Report) -> str:
    return "pid " + ", ".join(str(result.pid) for result in report.results[:3] if result.pid)


def _result(new: Result, old: Result) -> Result:
    began, ended = old.seconds or 0, new.seconds or 0
    notes = [f"amounts are what was added between {began:,.1f} s and {ended:,.1f} s of the watch"]
    before = {index: old.findings[then] for index, then in match(new.findings, old.findings).items()}
    if any(f.kind in ("leak", "growth") and index not in before for index, f in enumerate(new.findings)):
        notes.append("a finding that the older report does not have is shown with its whole amount")
    increases = (_increase(finding, before.get(index)) for index, finding in enumerate(new.findings))
    counts = {}
    for resource, now in new.counts.items():
        then = old.counts.get(resource, Counts(0, 0))
        counts[resource] = Counts(now.created - then.created, now.released - then.released)
    return replace(
        new,
        since=began,
        error=_error(new.error),
        findings=[finding for finding in increases if finding],
        counts=counts,
        notes=[*notes, *new.notes],
        timeline=[point for point in new.timeline if point.at >= old.timeline[-1].at] if old.timeline else [],
        memory=_memory(new.memory, old.memory) if new.memory and old.memory else None,
    )


def _increase(new: Finding, old: Finding | None) -> Finding | None:
    if old is None:
        return new
    count = new.count - old.count
    size = None if new.bytes is None else max(new.bytes - (old.bytes or 0), 0)
    # A buffer that is regrown adds bytes and no blocks. What a lost handle keeps alive varies by itself.
    regrown = count == 0 and size and new.evidence == "rising"
    return replace(new, count=max(count, 1), bytes=size) if count > 0 or regrown else None


def _memory(new: Memory, old: Memory) -> Memory:
    start, end = old.end, new.end
    timeline = [usage for usage in new.timeline if usage.at >= start.at]
    peak = max([start, end, *timeline, *([new.peak] if new.peak.at > start.at else [])], key=lambda u: u.rss)
    memory = replace(new, start=start, peak=peak, timeline=timeline, had_grown=False)
    added = _added(new.causes, old.causes, has_peaked=memory.only_peaked)
    added = [cause for cause in added or _added_to_parts(start, end) if cause.bytes >= notable(end.rss)]
    return memory.with_causes(sorted(added, key=lambda cause: -cause.bytes))


def _added(new: list[MemoryCause], old: list[MemoryCause], *, has_peaked: bool) -> list[MemoryCause]:
    """By how much each cause has grown. It may have moved to another line, as the largest run can."""
    found, before = [], [cause for cause in old if cause.when != "peak"]
    for cause in sorted(new, key=lambda each: not any(each.stack == other.stack for other in before)):
        if cause.when == "peak":
            found += [cause] * has_peaked
            continue
        alike = [other for other in before if (other.cause, other.when) == (cause.cause, cause.when)]
        same = max(alike, key=lambda other: other.stack == cause.stack, default=None)
        if same is None:
            found.append(replace(cause, when="growth"))
            continue
        before.remove(same)
        first = (
            f"{round_size(cause.bytes - same.bytes)} was added; over the whole watch, {cause.explanation[0]}"
        )
        explanation = [first, *cause.explanation[1:]]
        found.append(replace(cause, when="growth", bytes=cause.bytes - same.bytes, explanation=explanation))
    return found


def _added_to_parts(start: Usage, end: Usage) -> list[MemoryCause]:
    """For a report that has no list of causes."""
    added = {part: size - start.parts.get(part, 0) for part, size in end.parts.items() if part != "files"}
    return [
        MemoryCause(
            _CAUSE_OF_PART.get(part, "unknown"), "growth", size, [f"{round_size(size)} was added to `{part}`"]
        )
        for part, size in added.items()
    ]
