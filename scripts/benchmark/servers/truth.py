"""What a scenario's steps amount to, and whether any checker could tell from outside."""

from __future__ import annotations

from itertools import accumulate

from .scenario import Part, Scenario

# "Still going up" is about the end of the run. The last quarter is over 500 requests: time for a cache to
# show that it is full, and for a fault of 1 in 50 to strike 10 times.
_END = 0.25
# A few late items may be singletons, or a pool's answer to one peak. This many separate rises are a trend.
_TREND = 8


def dropped(scenario: Scenario) -> int:
    """How many items nothing points to at the end. Everything else is reachable."""
    return sum(step.verb == "drop" for step in scenario.fault.steps) if scenario.fault else 0


def undecidable(scenario: Scenario) -> str | None:
    """Why a perfect checker could get this run wrong, if it could.

    A dropped item with an address is always decidable, as a search finds no pointer to it. So is a buffer
    that doubles, even if its last doubling came before the end: it has done nothing but double.
    """
    for part in scenario.innocent:
        end, rises = _end_of(part, scenario.requests)
        # A list never empties, and one item is no pile.
        if rises and min(end) > 0 and max(end) > 1:
            return "a cache that is still filling near the end cannot be told from a list"
    fault = scenario.fault
    if fault and fault.resource == "fd" and _end_of(fault, scenario.requests)[1] < _TREND:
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
        elif step.verb != "use":
            changes[step.request] += 1
        changes[step.request] += len(filled) - before
    return list(accumulate(changes))


def _end_of(part: Part, requests: int) -> tuple[list[int], int]:
    """The live counts at the end of the run, and how many of them are new highs."""
    counts = live_counts(part, requests)
    start = int(requests * (1 - _END))
    highs = list(accumulate(counts, max))
    return counts[start:], len(set(highs[start - 1 :])) - 1
