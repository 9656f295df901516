"""From a seed to a server: its language, its innocent parts, at most one fault, and its ending."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from . import behaviour
from .behaviour import Step

# The seed steps through these three. Their lengths (9, 11, 5) share no factor, so a few consecutive seeds
# cover each, and 495 cover every combination.
PROGRAMS = (
    *("c-O0", "ctypes-integers", "c-O2", "cffi-pointers", "package"),
    *("c-O0", "ctypes-pointers", "c-O2", "cffi-integers"),
)
FAULTS = (None, "always", "kept", "1-in-50", None, "1-in-1000", "late", "kept", "burst", None, "once")
ENDINGS = ("clean-up", "return", "_exit", "SIGTERM", "SIGKILL")

# The threads wait for each other after this many requests each, so none can fall far behind.
ROUND = 20
HANDLES = ("tensor", "output", "options", "status")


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
}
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
    """Unless it cleans up, all threads but the first end with a request in flight, waiting at `stall`."""

    seed: int
    program: str
    optimization: str
    threads: int
    requests: int
    stall: str
    ending: str
    innocent: tuple[Part, ...]
    fault_kind: str | None
    fault: Part | None

    @property
    def in_c(self) -> bool:
        return self.program.startswith("c-")

    @property
    def parts(self) -> tuple[Part, ...]:
        return (*self.innocent, self.fault) if self.fault else self.innocent

    def __str__(self) -> str:
        fault = "no fault"
        if self.fault:
            verb = next(step.verb for step in self.fault.steps if step.verb != "use")
            fault = f"{self.fault}: {verb}, {self.fault_kind}"
        return (
            f"{self.program}, {self.requests} requests, threads: {self.threads}, {self.ending}; {fault}; "
            f"innocent: {', '.join(map(str, self.innocent))}"
        )


def draw(seed: int) -> Scenario:
    rng = Random(seed)
    program, kind = PROGRAMS[seed % len(PROGRAMS)], FAULTS[seed % len(FAULTS)]
    threads = rng.randint(1, 4)
    requests = rng.randint(2100, 3200) // (ROUND * threads) * ROUND * threads
    innocent = []
    for function in rng.sample(list(_INNOCENT), rng.randint(1, 4)):
        side, resource = _place(rng, program, dropped=False)
        steps = _INNOCENT[function](rng, requests, _sizes(rng))
        innocent.append(Part(function, side, resource, tuple(steps)))
    return Scenario(
        seed=seed,
        program=program,
        optimization=program[1:] if program.startswith("c-") else rng.choice(["-O0", "-O2"]),
        threads=threads,
        requests=requests,
        stall=rng.choice(["in-run", "after-run"]),
        ending=ENDINGS[seed % len(ENDINGS)],
        innocent=tuple(innocent),
        fault_kind=kind,
        fault=_fault(rng, program, requests, kind) if kind else None,
    )


def _fault(rng: Random, program: str, requests: int, kind: str) -> Part:
    side, resource = _place(rng, program, dropped=kind != "kept")
    verbs = behaviour.KEEPING if resource == "heap" else ("link", "push")
    verb = rng.choice(verbs) if kind == "kept" else "drop"
    return Part(FAULTY, side, resource, tuple(behaviour.fault(rng, requests, _sizes(rng), kind, verb)))


def _place(rng: Random, program: str, dropped: bool) -> tuple[str, str]:
    """A side and a resource. Only the kernel uses heap, since a caller's own heap is not recorded."""
    resource = rng.choices(["handle", "heap", "fd", "mapping"], [5, 3, 1, 1])[0]
    if resource == "handle":
        resource = rng.choice(HANDLES)
    if program == "package":
        # Python releases its own objects, so they can be kept but not dropped.
        callers = ["fd"] if dropped else ["fd", "mapping", "tensor", "output"]
    else:
        callers = [*HANDLES, "fd", *([] if dropped and not program.startswith("c-") else ["mapping"])]
    if resource in callers and (resource == "output" or rng.random() < 0.75):
        return "caller", resource
    return "kernel", "tensor" if resource == "output" else resource


def _sizes(rng: Random) -> list[int]:
    size = rng.choice([24, 200, 1000, 6000])
    return rng.choice([[size], [size, 2 * size, 3 * size]])
