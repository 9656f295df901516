"""From a seed to a server: its language, its innocent parts, at most one fault, and its ending."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from . import behaviour
from .behaviour import Step
from .traffic import SHAPES, Round

# The seed steps through these three. Their lengths (10, 23, 7) share no factor, so a few consecutive seeds
# cover each, and 1,610 cover every combination.
PROGRAMS = (
    *("c-O0", "ctypes-integers", "c-O2", "cffi-pointers", "package"),
    *("c-O0", "ctypes-pointers", "c-O2", "cffi-integers", "package"),
)
FAULTS = (
    *(None, "always", "pile", "1-in-50", None, "1-in-1000", "late", None, "burst", "once", None, "pile"),
    *("late-pile", None, "thin-pile", "reloads", None, "swinging-pile", "backlog", None, "one-per-thread"),
    *("thin-pile", None),
)
# | Ending | The program |
# |---|---|
# | clean-up | Releases all that it has, its pile too, and returns |
# | exit-handler | Does the same from an exit handler |
# | return | Releases all but the caller's pile, and returns. With the package, it leaves all to Python |
# | The others | Releases nothing |
ENDINGS = ("clean-up", "return", "SIGTERM", "_exit", "exit-handler", "SIGKILL", "SIGTERM")

# These faults drop their items. The others keep them within reach.
DROPPING = ("always", "1-in-50", "1-in-1000", "late", "burst", "once")
HANDLES = ("tensor", "output", "options", "status", "session")


def _late_cache(rng: Random, requests: int, sizes: Sequence[int]) -> Iterator[Step]:
    """One in five is still filling near the end. It may pass for a list, but must not be called lost."""
    return behaviour.cache(rng, requests, sizes, (0.6, 0.75) if rng.random() < 0.8 else (0.75, 1))


_INNOCENT: dict[str, Callable[[Random, int, Sequence[int]], Iterator[Step]]] = {
    "early_cache": partial(behaviour.cache, when=(0.01, 0.15)),
    "midway_cache": partial(behaviour.cache, when=(0.35, 0.55)),
    "late_cache": _late_cache,
    "bursty_queue": behaviour.queue,
    "item_pool": behaviour.pool,
    "thread_cache": behaviour.thread_cache,
    "singleton": behaviour.singleton,
    "swinging_queue": behaviour.swinging_queue,
    "ramping_queue": behaviour.ramping_queue,
    "late_burst": behaviour.late_burst,
    "batch": behaviour.batch,
    "garbage": behaviour.garbage,
    "reloader": behaviour.reloads,
    "several_models": behaviour.several_models,
    "session_pool": behaviour.session_pool,
}
_OF_SESSIONS = ("reloader", "several_models", "session_pool")
FAULTY = "faulty"
FUNCTIONS = (*_INNOCENT, FAULTY)


@dataclass(frozen=True)
class Part:
    """`function` makes the items. `side` is `caller`, or `kernel` for a custom operator's C library."""

    function: str
    side: str
    resource: str
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return f"{self.function} ({self.resource}, {self.side})"


@dataclass(frozen=True)
class Scenario:
    """`workers` is what becomes of the last round's threads, other than the main one.

    They have `ended`, or each waits with a request in flight: `in-run` or `after-run`.
    """

    seed: int
    program: str
    optimization: str
    traffic: str
    rounds: tuple[Round, ...]
    workers: str
    ending: str
    innocent: tuple[Part, ...] = ()
    fault_kind: str | None = None
    fault: Part | None = None

    @property
    def in_c(self) -> bool:
        return self.program.startswith("c-")

    @property
    def requests(self) -> int:
        return sum(each.threads * each.each for each in self.rounds)

    @property
    def threads(self) -> int:
        """How many ever serve a request."""
        return self.rounds[-1].first + self.rounds[-1].threads - self.rounds[0].first

    @property
    def parts(self) -> tuple[Part, ...]:
        return (*self.innocent, self.fault) if self.fault else self.innocent

    def __str__(self) -> str:
        fault = "no fault"
        if self.fault:
            verbs = sorted({step.verb for step in self.fault.steps})
            fault = f"{self.fault}: {self.fault_kind} by {'+'.join(verbs)}"
        return (
            f"{self.program}, {self.requests} requests, threads: {self.threads} ({self.traffic}, "
            f"{self.workers}), {self.ending}; {fault}; innocent: {', '.join(map(str, self.innocent))}"
        )


def fault_kind(seed: int) -> str | None:
    return FAULTS[seed % len(FAULTS)]


def draw(seed: int) -> Scenario:
    rng = Random(seed)
    program, kind, ending = PROGRAMS[seed % len(PROGRAMS)], fault_kind(seed), ENDINGS[seed % len(ENDINGS)]
    traffic = _traffic(rng, kind)
    releases = ending in ("clean-up", "exit-handler") or (ending == "return" and program != "package")
    server = Scenario(
        seed=seed,
        program=program,
        optimization=program[1:] if program.startswith("c-") else rng.choice(["-O0", "-O2"]),
        traffic=traffic,
        rounds=tuple(SHAPES[traffic](rng, rng.randint(1800, 2400))),
        workers="ended" if releases else rng.choice(["in-run", "after-run", "ended"]),
        ending=ending,
    )
    innocent = tuple(_innocent(rng, server, function) for function in _functions(rng, server))
    fault = _fault(rng, server, kind) if kind else None
    return replace(server, innocent=innocent, fault_kind=kind, fault=fault)


def _traffic(rng: Random, kind: str | None) -> str:
    if kind == "thin-pile":
        return rng.choice(["many", "many", "short-lived"])
    if kind == "one-per-thread":
        return "per-request"
    return rng.choices(["few", "many", "ramp", "short-lived", "per-request"], [10, 3, 4, 2, 1])[0]


def _functions(rng: Random, server: Scenario) -> list[str]:
    """The innocent parts. A thread's own items matter most where there are many threads."""
    possible = [name for name in _INNOCENT if name != "garbage" or not server.in_c]
    chosen = rng.sample(possible, rng.randint(1, 4))
    if server.traffic in ("many", "ramp") and "thread_cache" not in chosen and rng.random() < 0.5:
        chosen.append("thread_cache")
    return chosen


def _innocent(rng: Random, server: Scenario, function: str) -> Part:
    if function in _OF_SESSIONS:
        side, resource = "caller", "session"
    elif function == "garbage":
        side, resource = "caller", rng.choice(["tensor", "output"])
    else:
        side, resource = _place(rng, server, dropped=False)
    steps = _INNOCENT[function](rng, server.requests, _sizes(rng))
    return _part(server, function, side, resource, steps)


def _fault(rng: Random, server: Scenario, kind: str) -> Part:
    requests, sizes = server.requests, _sizes(rng)
    if kind == "reloads":
        return _part(server, FAULTY, "caller", "session", behaviour.reloads(rng, requests, sizes, True))
    side, resource = _place(rng, server, dropped=kind in DROPPING)
    if kind == "backlog":
        return _part(server, FAULTY, side, resource, behaviour.backlog(rng, requests, sizes))
    keeping = behaviour.KEEPING if resource == "heap" and kind == "pile" else ("link", "push")
    verb = "drop" if kind in DROPPING else rng.choice(keeping)
    steps = list(behaviour.fault(rng, requests, sizes, _faulty_requests(rng, server, kind), verb))
    if kind == "swinging-pile":
        steps = [step for step in steps if step.verb != "use"]
        steps += behaviour.swinging_queue(rng, requests, sizes)
    return _part(server, FAULTY, side, resource, steps)


def _faulty_requests(rng: Random, server: Scenario, kind: str) -> range:
    requests = server.requests
    if kind in ("late", "late-pile"):
        return range(int(requests * rng.uniform(0.75, 0.96)), requests)
    if kind in ("burst", "once"):
        length = rng.randint(10, 100) if kind == "burst" else 1
        start = rng.randint(0, requests - length)
        return range(start, start + length)
    period = {
        "always": 1,
        "1-in-50": 50,
        "1-in-1000": 1000,
        "pile": rng.choice([1, 1, 10, 50]),
        "thin-pile": requests // (server.threads * rng.randint(3, 6)),
        "swinging-pile": rng.choice([3, 10, 30]),
        "one-per-thread": 1,
    }[kind]
    return range(rng.randrange(period), requests, period)


def _part(server: Scenario, function: str, side: str, resource: str, steps: Iterable[Step]) -> Part:
    """Puts the steps in order, and leaves out those that the run does not last for."""
    ordered, requests = sorted(steps, key=lambda step: step.request), server.requests
    return Part(function, side, resource, tuple(step for step in ordered if step.request < requests))


def _place(rng: Random, server: Scenario, dropped: bool) -> tuple[str, str]:
    """A side and a resource. Only the kernel uses heap, since a caller's own heap is not recorded."""
    handles = ["tensor", "output", "options", "status"]
    if server.program == "package":
        # Python releases its own objects, so they can be kept but not dropped.
        callers = ["fd"] if dropped else ["fd", "mapping", "tensor", "output"]
        handles += ["tensor", "output"]
    else:
        callers = [*handles, "fd", *([] if dropped and not server.in_c else ["mapping"])]
    resource = rng.choices([rng.choice(handles), "heap", "fd", "mapping"], [8, 3, 1, 1])[0]
    if resource in callers and (resource == "output" or rng.random() < 0.75):
        return "caller", resource
    return "kernel", "tensor" if resource == "output" else resource


def _sizes(rng: Random) -> list[int]:
    size = rng.choice([24, 200, 1000, 6000])
    return rng.choice([[size], [size, 2 * size, 3 * size]])
