"""What a scenario's steps amount to, and whether any checker could tell from outside."""

from __future__ import annotations

from itertools import accumulate

from .scenario import HANDLES, Part, Scenario

# "Still going up" is about the end of the run. The last quarter is over 400 requests: time for a cache to
# show that it is full, and for a fault of 1 in 50 to strike 8 times.
_END = 0.25
# A few late items may be singletons, or a pool's answer to one peak. This many separate rises are a trend.
_TREND = 8
# What has all been made within this many requests of the stop is work in flight, and no ground to accuse.
_IN_FLIGHT = 10


def dropped(scenario: Scenario) -> int:
    """How many items nothing points to at the end. Everything else is reachable."""
    return sum(step.verb == "drop" for step in scenario.fault.steps) if scenario.fault else 0


def must_fail(scenario: Scenario) -> bool:
    """Whether the fault fails a run by default. Any other fault need only be reported as growth."""
    if not scenario.fault:
        return False
    if dropped(scenario):
        return scenario.fault.resource != "fd"  # A descriptor is a number, which no search can call lost.
    return pile_would_fail(scenario, scenario.fault)


def pile_would_fail(scenario: Scenario, part: Part) -> bool:
    """Whether `part` holds handles that the program does not release before exit handlers or Python do."""
    released = scenario.ending == "clean-up"
    if scenario.ending == "return" and scenario.program != "package":
        released = part is not scenario.fault or part.side == "kernel"  # A kernel's go with its session.
    return part.resource in HANDLES and not released


def passes_for_a_pile(scenario: Scenario, part: Part) -> bool:
    """Whether an innocent part is still growing near the end, and has never shrunk.

    Nothing tells such a cache from a list, or such a queue from a backlog. Other growth shows its reason: the
    sessions are of different models, or each live thread has had the same few items since it started.
    """
    counts = live_counts(part, scenario.requests)
    return (
        part.function != "several_models"
        and counts == sorted(counts)
        and counts[-1] > 1
        and counts[-1 - _IN_FLIGHT] > 0
        and _late_rises(counts) > 0
    )


def undecidable(scenario: Scenario) -> str | None:
    """Why a perfect checker could get this run wrong, if it could.

    A dropped item with an address is always decidable, as a search finds no pointer to it. So is a buffer
    that doubles, even if its last doubling came before the end: it has done nothing but double.
    """
    if must_fail(scenario):
        return None
    if any(passes_for_a_pile(scenario, p) and pile_would_fail(scenario, p) for p in scenario.innocent):
        return "a cache or queue of handles that is still filling near the end cannot be told from a pile"
    fault = scenario.fault
    if fault and dropped(scenario) and _late_rises(live_counts(fault, scenario.requests)) < _TREND:
        return "a descriptor cannot be searched for, and these do not rise to the end"
    return None


def live_counts(part: Part, requests: int) -> list[int]:
    """The items that exist after each request. For a per-thread cache it is as if there were one thread."""
    changes = [0] * requests
    filled: set[int] = set()
    for step in part.steps:
        before = len(filled)
        if step.verb == "put":
            filled.add(step.slot)
        elif step.verb == "free":
            filled.remove(step.slot)
        elif step.verb == "fill":
            filled.update(range(step.slot))
        elif step.verb not in ("use", "run"):
            changes[step.request] += 1
        changes[step.request] += len(filled) - before
    return list(accumulate(changes))


def _late_rises(counts: list[int]) -> int:
    """How many new highs the live count reaches near the end of the run."""
    highs = list(accumulate(counts, max))
    return len(set(highs[int(len(counts) * (1 - _END)) - 1 :])) - 1
