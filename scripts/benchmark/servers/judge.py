"""Compares what a checker reported with a scenario's truth."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import truth
from .scenario import FAULTY, FUNCTIONS, Part, Scenario

Finding = Mapping[str, Any]

_REPORTED_AS = {
    "tensor": "OrtValue",
    "output": "OrtValue",
    "options": "OrtRunOptions",
    "status": "OrtStatus",
    "session": "OrtSession",
    "heap": "heap",
    "fd": "fd",
    "mapping": "mapping",
}
# The package's objects are no handles of the C API. A tensor may also show as the memory behind it.
_IN_THE_PACKAGE = {
    "OrtValue": ["OrtValue", "output-array", "heap", "arena"],
    "OrtSession": ["InferenceSession"],
}


@dataclass(frozen=True)
class Score:
    """Each text describes one finding, or a wrong exit status.

    `false_growth` is an innocent part's items that are said to rise, but do not fail. The run is still right.
    """

    missed: bool
    false_alarms: tuple[str, ...]
    falsely_lost: tuple[str, ...] = ()
    false_growth: tuple[str, ...] = ()

    @property
    def right(self) -> bool:
        return not self.missed and not self.false_alarms

    @property
    def mistakes(self) -> list[str]:
        return [
            *(["missed the fault"] if self.missed else []),
            *(f"false alarm: {text}" for text in self.false_alarms),
            *(f"reachable, but called lost: {text}" for text in self.falsely_lost),
            *(f"does not fail, but is said to grow: {text}" for text in self.false_growth),
        ]


def ortprobe(scenario: Scenario, status: int, report: Mapping[str, Any]) -> Score:
    """Scores the exit status of a plain `ortprobe watch`, and the findings in its JSON that explain it."""
    findings = [finding for result in report["results"] for finding in result["findings"]]
    on_target = [each for each in findings if _is_the_fault(scenario, each)]
    if truth.must_fail(scenario):
        found = status == 1 and any(each["fails"] for each in on_target)
    else:
        found = any(each["fails"] or _accuses(each) for each in on_target)

    doubtful = [part for part in scenario.innocent if truth.passes_for_a_pile(scenario, part)]
    may_fail = {part.function for part in doubtful if truth.pile_would_fail(scenario, part)}
    level = [part for part in scenario.innocent if part not in doubtful and part.function != "garbage"]
    level_items = {(part.function, resource) for part in level for resource in _resources(scenario, part)}
    others = [each for each in findings if each not in on_target]
    alarms = [_describe(each) for each in others if each["fails"] and _function(each) not in may_fail]
    # SIGKILL is the one ending that is documented as inconclusive.
    passing = (0, 3) if scenario.ending == "SIGKILL" else (0,)
    if status not in ((1,) if any(each["fails"] for each in findings) else passing):
        alarms.append(f"exit status {status}")
    lost = [each for each in findings if each.get("evidence") == "lost"]
    rising = [each for each in others if _accuses(each) and not each["fails"]]
    return Score(
        missed=scenario.fault is not None and not found,
        false_alarms=tuple(alarms),
        falsely_lost=tuple(_describe(each) for each in lost if not _was_dropped(scenario, each)),
        false_growth=tuple(
            _describe(each) for each in rising if (_function(each), each["resource"]) in level_items
        ),
    )


def lsan_can_run(scenario: Scenario) -> bool:
    """LeakSanitizer checks in an exit handler, and cannot see a pointer inside a Python integer."""
    return scenario.in_c and scenario.ending in ("clean-up", "return", "exit-handler")


def lsan_can_see(scenario: Scenario) -> bool:
    """Whether the fault loses heap blocks, which every handle is."""
    fault = scenario.fault
    return fault is not None and fault.resource not in ("fd", "mapping") and truth.dropped(scenario) > 0


def lsan(scenario: Scenario, records: Sequence[str]) -> Score:
    """Scores LeakSanitizer's records. An indirect leak hangs from a direct one, so it adds nothing."""
    direct = [record for record in records if record.startswith("Direct")]
    others = tuple(record.splitlines()[0] for record in direct if not re.search(rf" in {FAULTY}\b", record))
    return Score(
        missed=scenario.fault is not None and len(others) == len(direct),
        false_alarms=others,
        falsely_lost=others if lsan_can_see(scenario) else tuple(each.splitlines()[0] for each in direct),
    )


def _accuses(finding: Finding) -> bool:
    """A release from before `evidence` existed has no such key, and accuses by `kind` alone."""
    return finding["kind"] in ("leak", "growth") and finding.get("evidence", "lost") in ("lost", "rising")


def _is_the_fault(scenario: Scenario, finding: Finding) -> bool:
    fault = scenario.fault
    # No server misuses the API or crashes.
    if fault is None or finding["kind"] not in ("leak", "growth", "retained"):
        return False
    if function := _function(finding):
        return function == FAULTY
    # Without Python's frames, all of a Python caller's parts share a stack. The resource must then do.
    in_python = not scenario.in_c and fault.side == "caller"
    has_python_frames = any((frame.get("file") or "").endswith(".py") for frame in finding["stack"])
    return in_python and not has_python_frames and finding["resource"] in _resources(scenario, fault)


def _was_dropped(scenario: Scenario, finding: Finding) -> bool:
    dropped = truth.dropped(scenario)
    if not (scenario.fault and dropped and _is_the_fault(scenario, finding)):
        return False
    # Reachable items can share the fault's stack. They would show as too high a count.
    return finding["resource"] not in _resources(scenario, scenario.fault) or finding["count"] <= dropped


def _resources(scenario: Scenario, part: Part) -> Sequence[str]:
    reported = _REPORTED_AS[part.resource]
    from_package = scenario.program == "package" and part.side == "caller"
    return _IN_THE_PACKAGE.get(reported, [reported]) if from_package else [reported]


def _function(finding: Finding) -> str | None:
    """The innermost part on the stack. A Python frame may be named `Class.method`."""
    names = ((frame.get("function") or "").rpartition(".")[2] for frame in finding["stack"])
    return next((name for name in names if name in FUNCTIONS), None)


def _describe(finding: Finding) -> str:
    call = finding.get("created_by") or finding.get("during")
    place = f" in {function}" if (function := _function(finding)) else f" from {call}" if call else ""
    evidence = f", {finding['evidence']}" if finding.get("evidence") else ""
    return f"{finding['count']} {finding['resource']}{place} ({finding['kind']}{evidence})"
