"""A step whose call only hands back the work runs nothing, and so would look clean."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

from ortprobe.errors import InconclusiveError

Step = Callable[[], object]


def checked(step: Step, name: str) -> Step:
    def call() -> None:
        __tracebackhide__ = True
        made = step()
        if inspect.iscoroutine(made) or inspect.isasyncgen(made):
            if inspect.iscoroutine(made):
                made.close()
            raise InconclusiveError(f"{name} is async; call asyncio.run() from a plain function instead")
        if inspect.isgenerator(made):
            raise InconclusiveError(f"{name} returned a generator without running it; use `yield from`")
        if inspect.isroutine(made) or isinstance(made, functools.partial):
            raise InconclusiveError(
                f"{name} returned a function, which nothing calls; make that the step, "
                "which in a probe script means to `yield` it"
            )

    return call
