"""Which threads serve a server's requests, round by round."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import NamedTuple


class Round(NamedTuple):
    """Some `threads`, numbered from `first`, serve `each` requests apiece and then wait for each other.

    They wait with their last request still in flight, so their number is the load. A thread starts with its
    first round, and ends once `first` has passed it. Thread 0 is the main thread.
    """

    first: int
    threads: int
    each: int


def _few(rng: Random, requests: int) -> list[Round]:
    return _steady(rng.randint(1, 4), 20, requests)


def _many(rng: Random, requests: int) -> list[Round]:
    return _steady(rng.randint(16, 64), 2, requests)


def _ramp(rng: Random, requests: int) -> list[Round]:
    """Workers start one after another, until halfway at the earliest and the very end at the latest."""
    most, full_at = rng.randint(12, 48), requests * min(1, rng.uniform(0.5, 1.25))
    rounds, served = [], 0
    while served < requests:
        threads = 1 + round((most - 1) * min(1, served / full_at))
        rounds.append(Round(0, threads, 2))
        served += 2 * threads
    return rounds


def _short_lived(rng: Random, requests: int) -> list[Round]:
    """16 to 64 threads in all, as for connections. Each serves its share and ends."""
    at_once = rng.choice([1, 2, 4])
    return _waves(at_once, requests // (at_once * rng.randint(16 // at_once, 64 // at_once)), requests)


def _per_request(rng: Random, requests: int) -> list[Round]:
    return _waves(rng.randint(1, 8), 1, requests)


def _steady(threads: int, each: int, requests: int) -> list[Round]:
    return [Round(0, threads, each)] * (requests // (threads * each))


def _waves(at_once: int, each: int, requests: int) -> list[Round]:
    return [Round(1 + wave * at_once, at_once, each) for wave in range(requests // (at_once * each))]


# Each serves about as many requests as it is asked to.
SHAPES: dict[str, Callable[[Random, int], list[Round]]] = {
    "few": _few,
    "many": _many,
    "ramp": _ramp,
    "short-lived": _short_lived,
    "per-request": _per_request,
}
