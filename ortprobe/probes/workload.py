"""Runs a model on a list of shapes in children, within a limit on memory, and words any failure.

Each child is a new interpreter that keeps no ledger of the heap, so its memory is that of a plain program.
"""

from __future__ import annotations

import ctypes
import re
import resource
import signal
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ortprobe.api.errors import model_name, plain_message
from ortprobe.api.library import Library, open_library
from ortprobe.api.lifetime import hold_environment
from ortprobe.api.search import preload_libstdcxx
from ortprobe.api.session import Session
from ortprobe.api.values import create_feeds
from ortprobe.errors import InconclusiveError, OrtError, UsageError
from ortprobe.inputs.candidates import with_values
from ortprobe.inputs.types import ValueInfo
from ortprobe.probes.ranges import Sizes
from ortprobe.probes.settings import Settings
from ortprobe.report import changes
from ortprobe.report.changes import Change
from ortprobe.report.data import RuntimeInfo
from ortprobe.system.child import Child, Limits, limit_allocations, receive, tell
from ortprobe.system.fork_server import ForkServer
from ortprobe.system.linux import available_memory, status_field
from ortprobe.text import size

# The rest is for other programs, the files that they have cached, and the time that it takes to stop a child.
_SHARE_OF_MEMORY = 0.75
_OUT_OF_MEMORY = re.compile(
    r"bad_alloc|Failed to allocate|Available memory of|[Ii]nteger overflow|overflowed"
)
_SAME_AS_REQUESTED = 1
# Threads' stacks and heaps are reserved and hardly touched. This is room for those of a few hundred.
_UNTOUCHED = 4 << 30


def memory_limit(max_memory: int | None) -> int:
    """The bytes that a measurement may take now."""
    limit = int(_SHARE_OF_MEMORY * available_memory())
    return min(limit, max_memory or limit)


@dataclass(frozen=True)
class Setting:
    """A combination of changes to the memory settings of ORT and glibc."""

    changes: tuple[Change, ...] = ()

    @property
    def name(self) -> str:
        return "+".join(change.name for change in self.changes) or "default"

    @property
    def environment(self) -> dict[str, str]:
        return dict(change.environment for change in self.changes if change.environment)


@dataclass(frozen=True)
class Workload:
    """A model and how to run it. Each field but the last two comes from the flag of that name.

    `threads` is None for ORT's own choice. `dims` has sizes for the dimensions that a shape leaves out, and
    `values` the inputs that are filled with one value.
    """

    library: Path
    model: Path
    custom_ops: tuple[Path, ...] = ()
    inputs: Path | None = None
    threads: int | None = None
    concurrency: int = 1
    max_memory: int | None = None
    timeout: float = 600
    provider: str | None = None
    provider_library: Path | None = None
    provider_options: dict[str, str] = field(default_factory=dict)
    dims: Sizes = field(default_factory=dict)
    values: dict[str, int] = field(default_factory=dict)

    def settings(self) -> Settings:
        """The same as the probes take it."""
        provider = (self.provider, self.provider_library, self.provider_options)
        return Settings((self.model,), self.custom_ops, *provider, self.inputs)

    def memory_limit(self) -> int:
        """The bytes that its children may take together now."""
        return memory_limit(self.max_memory)

    def fork_server(self) -> ForkServer:
        """Starts a server whose children get a C++ library that suits the runtime and the operators."""
        return ForkServer(partial(preload_libstdcxx, [self.library], self.settings().libraries))


@dataclass(frozen=True)
class RunPlan:
    """What one child does. `digest(library, value)` makes the stand-ins for each output `OrtValue*`."""

    workload: Workload
    setting: Setting
    shapes: Sequence[Sizes]
    memory_limit: int
    digest: Callable[[Library, Any], list[Any]] | None = None


@dataclass(frozen=True)
class Loaded:
    """A child's first message: the session is ready."""

    runtime: RuntimeInfo
    inputs: tuple[ValueInfo, ...]
    rss: int
    peak: int


@dataclass(frozen=True)
class ShapeRun:
    """A child's message for one shape. `rss` is after its outputs are released; `peak` is the highest yet."""

    seconds: float
    rss: int
    peak: int
    outputs: list[Any]


@dataclass(frozen=True)
class Failure:
    """Why a child did not finish. `refused` is bad input, which comes with its own words and remedy."""

    kind: Literal["refused", "memory", "run", "timeout", "crash"]
    problem: str = ""
    remedy: str | None = None


@dataclass
class Outcome:
    """What came of a plan. With a `failure`, the child was loading, or running the next shape."""

    plan: RunPlan
    loaded: Loaded | None = None
    runs: list[ShapeRun] = field(default_factory=list)
    failure: Failure | None = None

    @property
    def rss(self) -> int:
        """What its child takes while it waits for its next turn."""
        latest = self.runs[-1] if self.runs else self.loaded
        return latest.rss if latest and not self.failure else 0

    def describe_failure(self) -> str:
        """What happened, to follow the name of a model or a setting."""
        assert self.failure
        when = "while loading"
        if self.loaded:
            shape = ", ".join(f"{name}={extent}" for name, extent in self.plan.shapes[len(self.runs)].items())
            when = f"at {shape}" if shape else "in a run"
        if self.failure.kind == "memory":
            too_much = f"it needs more than the {size(self.plan.memory_limit)} that it may take"
            return f"does not fit in memory {when}: {self.failure.problem or too_much}"
        return f"failed {when}: {self.failure.problem}"

    def check(self) -> None:
        """Raises the failure, if there is one, with the next step for the user."""
        failure, plan, workload = self.failure, self.plan, self.plan.workload
        if failure is None:
            return
        if failure.kind == "refused":
            raise UsageError(failure.problem, failure.remedy)
        problem = f"{model_name(workload.model)} {self.describe_failure()}"
        if failure.kind == "memory":
            remedies = ["narrow the ranges with --dim"] if self.loaded and plan.shapes[0] else []
            remedies += ["lower --concurrency"] if self.loaded and workload.concurrency > 1 else []
            remedies += [
                "raise --max-memory"
                if plan.memory_limit == workload.max_memory
                else "make more memory available"
            ]
            raise UsageError(problem, ", or ".join(remedies))
        if failure.kind == "run":
            raise UsageError(
                problem,
                "give --dim only sizes that the model takes: NAME=LOW..HIGH:STEP keeps to multiples, and "
                "A,B=LOW..HIGH keeps two equal; if it needs real values, pass them with --inputs",
            )
        if failure.kind == "timeout":
            raise InconclusiveError(f"{problem}\n  narrow the ranges with --dim, or raise --timeout")
        if not self.loaded:
            raise UsageError(problem, f"check the model, or try another build than {workload.library}")
        raise InconclusiveError(f"{problem}\n  to see where, run: ortprobe check {workload.model}")


def run_in_turns(
    plans: Sequence[RunPlan], on_turn: Callable[[RunPlan], None] = lambda plan: None
) -> list[Outcome]:
    """Runs plans side by side, a shape at a time, so that a busy minute on the machine slows them all alike.

    Run one after another on a shared machine, equally fast settings were timed up to three times apart.
    The plans have the same workload, shapes and memory limit, and keep to that limit together. One that runs
    out of memory in company is run again alone.
    """
    outcomes = [Outcome(plan) for plan in plans]
    children: list[Child] = []

    def turn(index: int) -> None:
        on_turn(plans[index])
        if not outcomes[index].failure:
            others = sum(each.rss for each in outcomes) - outcomes[index].rss
            take_turn(children[index], outcomes[index], plans[index].memory_limit - others)

    with plans[0].workload.fork_server() as server, ExitStack() as stack:
        for index, plan in enumerate(plans):
            children.append(
                server.start_fresh(partial(run_plan, plan, LoadedModel), plan.setting.environment)
            )
            stack.callback(children[-1].kill)
            turn(index)
        for step in range(len(plans[0].shapes)):
            for offset in range(len(plans)):
                turn((step + offset) % len(plans))  # no setting always goes first

    for index, outcome in enumerate(outcomes):
        if len(plans) > 1 and outcome.failure and outcome.failure.kind == "memory":
            (outcomes[index],) = run_in_turns([outcome.plan], on_turn)
    return outcomes


def take_turn(child: Child, outcome: Outcome, memory: int) -> None:
    """Has the child load the model in its first turn, and run the next shape in each of the others."""
    plan = outcome.plan
    if outcome.loaded:
        child.send_signal(signal.SIGCONT)
        child.send(plan.shapes[len(outcome.runs)])
    message = child.next_message(Limits(plan.workload.timeout, memory)) or _cause_of_death(child, plan)
    if isinstance(message, Failure) or message.peak > plan.memory_limit:  # that may be between two looks
        outcome.failure = message if isinstance(message, Failure) else Failure("memory")
        child.kill()
        return
    child.send_signal(signal.SIGSTOP)  # ORT's threads spin after a run, and would slow the next child
    if isinstance(message, Loaded):
        outcome.loaded = message
    else:
        outcome.runs.append(message)


def _cause_of_death(child: Child, plan: RunPlan) -> Failure:
    if child.exceeded == "seconds":
        return Failure("timeout", f"took more than {plan.workload.timeout:g} s")
    if child.exceeded == "memory" or "std::bad_alloc" in child.output:
        return Failure("memory")
    if child.returncode == -signal.SIGKILL:
        return Failure("memory", "its process was killed, as happens when the machine runs out")
    return Failure("crash", f"its process {child.ending}{child.last_words}")


def run_plan(plan: RunPlan, load: Callable[[RunPlan], LoadedModel]) -> None:
    """The child's job. It ends when the parent kills it, since releasing a large session takes time."""
    limit_allocations(2 * plan.memory_limit + _UNTOUCHED)  # an arena reserves up to twice what it touches
    try:
        model = load(plan)
        runtime = RuntimeInfo(str(model.library.path), model.library.version)
        tell(Loaded(runtime, model.session.inputs, resident("VmRSS"), resident("VmHWM")))
        while True:
            tell(model.run(receive()))
    except MemoryError:
        tell(Failure("memory"))
    except (UsageError, OrtError) as error:  # a model that does not load raises one that is both
        tell(failure_of(error))


def failure_of(error: UsageError | OrtError) -> Failure:
    if isinstance(error, OrtError) and _OUT_OF_MEMORY.search(error.message):
        return Failure("memory")
    if isinstance(error, UsageError):
        return Failure("refused", error.problem, error.remedy)
    return Failure("run", plain_message(error))


def _make_calls(library: Library, calls: Sequence[changes.Call | None], options: Any) -> None:
    for function, arguments in filter(None, calls):
        getattr(library.api, function)(options, *arguments)


def _create_session(library: Library, plan: RunPlan) -> Session:
    api, chosen = library.api, plan.setting.changes
    if changes.EXACT_GROWTH in chosen:
        cpu = api.CreateCpuMemoryInfo(api.OrtArenaAllocator, api.OrtMemTypeDefault)
        arena = api.CreateArenaCfg(0, _SAME_AS_REQUESTED, -1, -1)
        api.CreateAndRegisterAllocator(hold_environment(library, ExitStack()), cpu, arena)
    return Session(
        library,
        plan.workload.model,
        configure=partial(_make_calls, library, [change.session_call for change in chosen]),
        threads=plan.workload.threads,
        custom_ops=plan.workload.custom_ops,
        provider=plan.workload.provider,
        provider_library=plan.workload.provider_library,
        provider_options=plan.workload.provider_options,
    )


class LoadedModel:
    """The session in a child."""

    def __init__(self, plan: RunPlan) -> None:
        self.library = library = open_library(plan.workload.library)
        self._workload, self._digest = plan.workload, plan.digest
        self.session = _create_session(library, plan)
        self._outputs = [info.name for info in self.session.outputs]
        self._options = library.api.CreateRunOptions()
        _make_calls(library, [change.run for change in plan.setting.changes], self._options)
        self._trim = ctypes.CDLL(None).malloc_trim if changes.TRIM in plan.setting.changes else None
        concurrency = plan.workload.concurrency
        self._map = ThreadPoolExecutor(concurrency).map if concurrency > 1 else map

    def run(self, shape: Sizes) -> ShapeRun:
        """Runs one shape on every calling thread. The time includes releasing the outputs, and trimming."""
        with ExitStack() as stack:
            # The arrays go at once: the runtime has its own copy, and only that is to be measured.
            runs = self.run_together(
                create_feeds(self.library, stack, self.arrays(shape), self.session.inputs)
            )
        digest = self._digest
        outputs = [each for value in runs[0][1] for each in digest(self.library, value)] if digest else []
        start = time.perf_counter()
        self.release(runs)
        seconds = time.perf_counter() - start + statistics.mean(seconds for seconds, _ in runs)
        return ShapeRun(seconds, resident("VmRSS"), resident("VmHWM"), outputs)

    def arrays(self, shape: Sizes) -> dict[str, Any]:
        workload = self._workload
        return with_values(
            self.session.example_inputs(workload.dims | shape, workload.inputs), workload.values
        )

    def run_together(self, feeds: dict[str, Any]) -> list[tuple[float, list[Any]]]:
        """Gives each calling thread's seconds and outputs."""
        return list(self._map(self.run_alone, [feeds] * self._workload.concurrency))

    def run_alone(self, feeds: dict[str, Any]) -> tuple[float, list[Any]]:
        start = time.perf_counter()
        values = self.library.api.Run(
            self.session.handle, self._options, list(feeds), list(feeds.values()), self._outputs
        )
        return time.perf_counter() - start, values

    def release(self, runs: Sequence[tuple[float, list[Any]]]) -> None:
        for _, values in runs:
            for value in filter(None, values):
                self.library.api.ReleaseValue(value)
        if self._trim:
            self._trim(0)


def resident(name: str) -> int:
    """A size from this process's status. getrusage, whose peak can be the parent's, is for sandboxes."""
    return 1024 * int(status_field("self", name) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
