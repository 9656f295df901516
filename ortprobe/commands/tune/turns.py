"""Runs jobs side by side, in turns, so that a busy minute on the machine slows them all alike.

Run one after another on a shared machine, equally fast settings were timed up to three times apart.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from ortprobe.commands.tune.jobs import Job
from ortprobe.commands.tune.process import Child, Outcome, start


def run_in_turns(jobs: Sequence[Job], timeout: float, on_turn: Callable[[Job], None]) -> list[Outcome]:
    """The jobs have the same shapes and memory limit, and keep to that limit together.

    One that runs out of memory in company is run again alone.
    """
    children: list[Child] = []

    def turn(child: Child) -> None:
        on_turn(child.job)
        if not child.outcome.failure:
            others = sum(each.rss for each in children if each is not child)
            child.take_turn(child.job.memory_limit - others, timeout)

    with ExitStack() as stack:
        for job in jobs:
            children.append(stack.enter_context(start(job)))
            turn(children[-1])
        for step in range(len(jobs[0].shapes)):
            first = step % len(children)  # no setting always goes first
            for child in children[first:] + children[:first]:
                turn(child)

    outcomes = [child.outcome for child in children]
    for index, outcome in enumerate(outcomes):
        if len(jobs) > 1 and outcome.failure and outcome.failure.kind == "memory":
            (outcomes[index],) = run_in_turns([jobs[index]], timeout, on_turn)
    return outcomes
