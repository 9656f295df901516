"""What each part of a server does, request by request. The C and Python servers play the same steps."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple


class Step(NamedTuple):
    """One action on one item. `size` is in bytes, or for a session the number of its model.

    | Verb | Action |
    |---|---|
    | put | Release what `slot` holds, and make a new item there |
    | free | Release what `slot` holds |
    | fill | Make an item in each of the first `slot` slots that is empty |
    | run | Run the session in `slot` |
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
MODELS = 6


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
    """Each thread fills a few slots of its own when it starts, and releases them when it ends.

    A step applies to the thread that serves its request.
    """
    room, replaced = rng.randint(1, 6), rng.choice([0, 0.5])
    for request in range(requests):
        yield Step(request, "fill", room, sizes[0])
        if rng.random() < replaced:
            yield Step(request, "put", rng.randrange(room), rng.choice(sizes))


def singleton(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """Made on first use, which may come at any time."""
    yield Step(rng.choice([0, rng.randrange(requests)]), "put", 0, sizes[0])


def swinging_queue(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """Its depth swings 4 to 12 times between nearly empty and a peak, and no two peaks are alike."""
    deepest, swings = rng.choice([30, 100, 300]), rng.uniform(4, 12)
    peaks = [deepest * rng.uniform(0.6, 1) for _ in range(math.ceil(swings))]
    phases = (swings * request / requests for request in range(requests))
    depths = [deepest // 20 + round(peaks[int(phase)] * math.sin(math.pi * phase) ** 2) for phase in phases]
    return _first_in_first_out(rng, depths, sizes)


def ramping_queue(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """The requests that an event loop has in flight, under a load that climbs for much of the run."""
    deepest, full_at = rng.randint(16, 64), requests * rng.uniform(0.4, 0.8)
    depths = [round(deepest * min(1, request / full_at)) for request in range(requests)]
    return _first_in_first_out(rng, depths, sizes)


def late_burst(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """One burst near the end. It drains, or the run ends as it arrives: suddenly, or like an earlier one."""
    size, length = rng.randint(20, 200), int(requests * rng.uniform(0.02, 0.08))
    story = rng.choice(["drains", "sudden", "seen before"])
    if story == "drains":
        starts = [requests - 2 * length - rng.randint(1, length)]
    elif story == "sudden":
        size, length = rng.randint(10, 50), rng.randint(1, 10)
        starts = [requests - length]
    else:
        starts = [rng.randrange(requests // 2), requests - rng.randint(length // 2, length)]
    for start in starts:
        for slot in range(size):
            yield Step(start + slot * length // size, "put", slot, rng.choice(sizes))
        for slot in range(size):
            yield Step(start + length + slot * length // size, "free", slot)


def batch(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """Gathers an item from each request, and releases them all when it is full."""
    room = rng.choice([16, 64, 256, requests // 4 + 1])
    for request in range(requests):
        yield Step(request, "put", request % room, rng.choice(sizes))
        if request % room == room - 1:
            yield from (Step(request, "free", slot) for slot in range(room))


def garbage(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """Python wraps these items in reference cycles, so `free` only leaves them to the collector.

    Those that were held for long are in its oldest generation, which it may not visit before the end.
    """
    held = rng.choice([0, 10, 300])
    return _first_in_first_out(rng, [min(request, held) for request in range(requests)], sizes)


def reloads(rng: Random, requests: int, sizes: Sequence[int], keeps_all: bool = False) -> Iterator[Step]:
    """Loads one model, and again 6 to 12 times. The newest session runs. One more may stay in reserve."""
    loads = 1 + rng.randint(6, 12)
    kept = loads if keeps_all else rng.choice([1, 1, 2])
    starts = [0, *(int(requests * (n + rng.uniform(-0.3, 0.3)) / loads) for n in range(1, loads))]
    for slot, (start, end) in enumerate(zip(starts, [*starts[1:], requests], strict=True)):
        yield Step(start, "put", slot)
        if slot >= kept:
            yield Step(start, "free", slot - kept)
        yield from (Step(request, "run", slot) for request in range(start, end, 20))


def several_models(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """Different models, all loaded at the start or each when it is first asked for."""
    latest = rng.choice([1, requests, requests])
    return _sessions(rng, requests, [(rng.randrange(latest), n) for n in range(rng.randint(3, MODELS))])


def session_pool(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """Sessions of one model, all made at the start."""
    return _sessions(rng, requests, [(0, 0)] * rng.randint(4, 16))


def backlog(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """A queue whose consumer is 10% to 50% too slow. Each item has its turn, but ever later."""
    shortfall = rng.uniform(0.1, 0.5)
    return _first_in_first_out(rng, [int(shortfall * request) for request in range(requests)], sizes)


def fault(rng: Random, requests: int, sizes: Sequence[int], due: range, verb: str) -> Iterator[Step]:
    """Does `verb` in the requests that are `due`. In half of the faults, all others release their item."""
    on_every_request = verb != "append" and rng.random() < 0.5
    for request in range(requests):
        if request in due or on_every_request:
            yield Step(request, verb if request in due else "use", 0, rng.choice(sizes))


def _first_in_first_out(rng: Random, depths: Sequence[int], sizes: Sequence[int]) -> Iterator[Step]:
    """A queue that each request adds to, and that is `depths[request]` deep afterwards."""
    room, made, freed = max(depths) + 1, 0, 0
    for request, depth in enumerate(depths):
        for _ in range(max(1, depth - (made - freed))):
            yield Step(request, "put", made % room, rng.choice(sizes))
            made += 1
        while made - freed > depth:
            yield Step(request, "free", freed % room)
            freed += 1


def _sessions(rng: Random, requests: int, loads: Sequence[tuple[int, int]]) -> Iterator[Step]:
    """Makes a session for each pair of a request and a model, and runs it now and then."""
    for slot, (start, model) in enumerate(loads):
        yield Step(start, "put", slot, model)
        yield from (Step(request, "run", slot) for request in range(start, requests, rng.randint(50, 150)))
