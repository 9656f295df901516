"""What each part of a server does, request by request. The C and Python servers play the same steps."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple


class Step(NamedTuple):
    """One action on one item. `size` is in bytes, for the resources that have one.

    | Verb | Action |
    |---|---|
    | put | Release what `slot` holds, and make a new item there |
    | free | Release what `slot` holds |
    | use | Make an item and release it |
    | drop | Make an item and forget it |
    | link, push | Make an item and keep it, in a linked list or in an array that doubles |
    | append | Add `size` bytes to one buffer that doubles |
    """

    request: int
    verb: str
    slot: int = 0
    size: int = 0


KEEPING = ("link", "push", "append")


def cache(rng: Random, requests: int, sizes: Sequence[int], when: tuple[float, float]) -> Iterator[Step]:
    """An LRU cache that is full at some point between the two fractions of the run in `when`."""
    full_at = rng.uniform(*when)
    universe = rng.choice([40, 300, 2000])
    skew = rng.choice([0, 1])  # Uniform keys, or Zipf's law: its rare keys leave entries of every age.
    keys = rng.choices(range(universe), [rank**-skew for rank in range(1, universe + 1)], k=requests)
    if len(set(keys[: int(requests * full_at)])) > 0.8 * universe:
        # So few keys would fill the cache too soon. Let new ones come into use as the run goes on.
        keys = [rng.randint(0, universe * request // requests) for request in range(requests)]
    capacity = len(set(keys[: int(requests * full_at)]))
    slots: OrderedDict[int, int] = OrderedDict()
    for request, key in enumerate(keys):
        if key in slots:
            slots.move_to_end(key)
            continue
        slots[key] = len(slots) if len(slots) < capacity else slots.popitem(last=False)[1]
        yield Step(request, "put", slots[key], rng.choice(sizes))


def queue(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """Bursts of work arrive at random, and a consumer drains them. The run may end during one."""
    room = rng.choice([8, 32, 100])
    waiting: deque[int] = deque()
    made = to_come = 0
    for request in range(requests):
        if not waiting and not to_come and rng.random() < 0.02:
            to_come = rng.randint(1, room)
        if to_come:
            for _ in range(min(to_come, rng.randint(1, 4))):
                waiting.append(made % room)
                made, to_come = made + 1, to_come - 1
                yield Step(request, "put", waiting[-1], rng.choice(sizes))
        elif waiting:
            yield Step(request, "free", waiting.popleft())


def pool(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """Grows whenever demand reaches a new peak, up to its limit, and never shrinks."""
    peaks = sorted(rng.sample(range(int(requests * rng.uniform(0.05, 0.6))), rng.randint(1, 8)))
    demands = [request for request in peaks for _ in range(rng.randint(1, 6))]
    for slot, request in enumerate(demands):
        yield Step(request, "put", slot, sizes[0])


def thread_cache(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """Each thread has slots of its own. A step applies to the thread that serves its request."""
    room = rng.randint(1, 8)
    for request in range(requests):
        if rng.random() < 0.5:
            yield Step(request, "put", rng.randrange(room), rng.choice(sizes))


def singleton(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """Made on first use, which may come at any time."""
    yield Step(rng.choice([0, rng.randrange(requests)]), "put", 0, sizes[0])


def fault(rng: Random, requests: int, sizes: Sequence[int], kind: str, verb: str) -> Iterator[Step]:
    """Half of the faults are a rare path through code that otherwise releases its item."""
    due = _faulty_requests(rng, requests, kind)
    on_every_request = verb != "append" and rng.random() < 0.5
    for request in range(requests):
        if request in due or on_every_request:
            yield Step(request, verb if request in due else "use", 0, rng.choice(sizes))


def _faulty_requests(rng: Random, requests: int, kind: str) -> range:
    if kind == "late":
        return range(int(requests * rng.uniform(0.75, 0.95)), requests)
    if kind in ("burst", "once"):
        length = rng.randint(10, 100) if kind == "burst" else 1
        start = rng.randint(0, requests - length)
        return range(start, start + length)
    period = {"always": 1, "1-in-50": 50, "1-in-1000": 1000, "kept": rng.choice([1, 1, 10, 50])}[kind]
    return range(rng.randrange(period), requests, period)
