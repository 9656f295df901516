"""One group of resources with the verdict on it, before groups are folded into causes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ortprobe.model.report import Rate
from ortprobe.model.snapshot import Amount, Call, Module, Site

_RUNS = ("Run", "RunWithBinding", "RunAsync")


@dataclass(frozen=True, eq=False)
class Holding:
    """`kind` is None for memory that is no finding by itself, though a leaked handle may be what keeps it.

    `rate` is set if the group keeps growing, and `steady` if it does so evenly. `given_back`: it is gone by
    now, so no leaked handle can have kept it. `lost`: nothing points to it, not even a leaked handle.
    `calls`: in a watched program, how often the outermost call was made. The rate is for one of those.
    `often`: it kept being added to, in more of them than a program needs to set itself up.
    `piled`: it is also more than the program's threads may have in hand.
    `slight`: a pile that is too small to count, unless other stacks of the same line add to it.
    """

    site: Site
    kind: Literal["leak", "growth"] | None
    amount: Amount
    rate: Rate | None = None
    steady: bool = False
    held_until: str | None = None
    given_back: bool = False
    returned: bool = False
    detail: str | None = None
    lost: bool = False
    excused: bool = False
    calls: int | None = None
    often: bool = False
    piled: bool = False
    slight: bool = False

    @property
    def outermost(self) -> Call | None:
        return self.site.call.outermost if self.site.call else None

    @property
    def chain(self) -> list[Call]:
        return self.site.call.chain if self.site.call else []

    @property
    def in_run(self) -> bool:
        """Whether it was made during `Run`, one of its kin, or their Python counterparts."""
        function = self.outermost.function if self.outermost else ""
        return function in _RUNS or function.startswith("InferenceSession.run")

    @property
    def owner(self) -> Module | None:
        if self.returned:
            return next((call.runtime for call in self.chain if call.runtime), None)
        return owner_of(self.site)


def owner_of(site: Site) -> Module | None:
    """The innermost code that is not a C or C++ runtime. For Python code, its file."""
    for module, _ in site.native:
        if not module.system:
            return module
    for call in site.call.chain if site.call else []:
        if call.runtime and not (site.is_handle and call is site.call):
            return call.runtime
        for module, _ in call.native:
            if not (module.system or module.calls_for_python):
                return module
        if call.python and call.python[0].file:
            return Module(call.python[0].file, python=True)
    return None
