"""The verdict on each group of resources. Every mode comes here, and every rule that decides one is here.

`Observation` has the evidence, `Case` the facts about one group, and `RULES` what follows from them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from ortprobe.judge.evidence import Ages, Amount, Group, Groups, Key, Module, Series, Site, Snapshot
from ortprobe.judge.reachability import Loss, Reach
from ortprobe.judge.rising import RISES, Shape
from ortprobe.judge.stacks import Stacks
from ortprobe.report.data import MEASURED_IN_BYTES, Evidence

Kind = Literal["leak", "growth", "retained"]

# A healthy caller keeps kilobytes of results on its own heap, and of wrappers that await a garbage collector.
SMALL_BACKLOG = 1_000_000
# Most of a group: what holds for more than this share of it is taken to hold for the group.
MOST = 1 / 2


@dataclass(frozen=True)
class Observation:
    """What is known of one window, probe or watched process.

    A `window` is one pass, and has no series. A probe's series count iterations. Those of a `watch` count API
    calls, and have `ages` beside them; its set-up ended at `first_run`.
    `end` is how the process stands: `stopped` without its exit handlers, or `exited` after them.
    `asked_to_stop`: it got a signal to stop, so its last clean-up was a shutdown.
    `collected_last`: its interpreter collected its garbage once more, as it began to shut down.
    `out_of_time`: a clock ended the probe while more iterations could have changed the answer.
    `unread_threads`: how many threads had registers that the scan could not see.
    `paths` are those of files that are no longer open.
    """

    groups: Groups
    stacks: Stacks
    live: Snapshot
    mode: Literal["window", "probe", "watch"]
    end: Literal["running", "stopped", "exited"] = "running"
    series: Mapping[Key, Series] = field(default_factory=dict)
    ages: Mapping[Key, Ages] = field(default_factory=dict)
    reach: Reach = field(default_factory=Reach)
    paths: Mapping[Key, str] = field(default_factory=dict)
    first_run: int = 0
    unread_threads: int = 0
    asked_to_stop: bool = False
    collected_last: bool = False
    out_of_time: bool = False

    @property
    def measures_own_work(self) -> bool:
        """Whether `live` has only what some work added to this process, and that work is over."""
        return self.mode != "watch" and self.end == "running"

    @cached_property
    def python_survived(self) -> bool:
        """Whether Python has exited without destroying one of the package's objects, as it may."""
        handles = self.live.keys[self.groups.traits(self.live.keys).is_handle].tolist()
        return self.end == "exited" and any(self.groups.group(key).site.is_python_object for key in handles)

    @cached_property
    def finalized(self) -> dict[Key, int]:
        """How many handles a finalizer has released, of each group whose binding asks its users to."""
        found = self.groups.finalized() if self.mode == "watch" else {}
        self.stacks.prepare(self.groups.group(key).site for key in found)
        return {key: count for key, count in found.items() if _was_left_to_finalizer(key, count, self)}

    @cached_property
    def losses(self) -> dict[Key, Loss]:
        """The losses that the scan found, as far as they can be believed."""
        return {key: loss for key, loss in self.reach.losses.items() if _is_believed(key, loss, self)}


def _is_believed(key: Key, loss: Loss, seen: Observation) -> bool:
    """Whether a loss is the work's own, and no accident of the scan."""
    if seen.mode == "window":
        return key in seen.live and seen.groups.group(key).site.is_handle  # one pass may have filled a cache
    if seen.measures_own_work:
        # Older losses are not the step's. And another thread may hide a pointer from the scan, but hardly
        # two.
        return loss.repeated and seen.live.amount(key).number > 1
    # A collector may move pointers past reading after reading, and a waiting thread may have one in a
    # register.
    return loss.confirmed is None or loss.confirmed > max(loss.found_again, seen.unread_threads)


def _was_left_to_finalizer(key: Key, count: int, seen: Observation) -> bool:
    group = seen.groups.group(key)
    site, binding = group.site, seen.stacks.binding(group.site)
    if not binding or binding.only_collected or site.resource not in binding.releases:
        return False
    # .NET's exit handlers run on the finalizers' thread, and without frames nothing tells the two apart. But
    # all that those release or leave was live at once, give or take the last few that no sample saw.
    too_many_for_exit = count + seen.live.amount(key).number > group.peak.number + RISES
    return bool(seen.stacks.raw(site) or too_many_for_exit) and not seen.stacks.is_bindings_own(site)


class Case(NamedTuple):
    """The facts that decide the verdict on a group, or on the part of it that has been given back."""

    resource: Literal["handle", "python-object", "heap", "arena", "system"] = "handle"
    # A finalizer has released some from its line, where the binding asks the program to.
    finalized: bool = False
    lost: bool = False
    shape: Shape | None = None
    # Every handle should have been released by now; and the exit handlers have run as well.
    due: bool = False
    exited: bool = False
    # It piled up, and a watched program has freed it itself, before it shut down.
    tidied_up: bool = False
    # It was lost in one call alone, inside ORT or a vendor's library.
    lost_once_by_runtime: bool = False
    # It is a caller's own heap; and less than SMALL_BACKLOG of it.
    clients_own: bool = False
    small: bool = False
    # It is the only one from its line, and its binding leaves what is in use open at exit.
    left_open_by_binding: bool = False
    # Its binding made it for itself, so no call of the program's can release it; and in place of one
    # that the program could have passed.
    bindings_own: bool = False
    bindings_default: bool = False
    # Only the collector can release it, and the program is not known to have kept it from that.
    awaits_collector: bool = False
    # A garbage collector releases most of those that are released, and has not had its last turn.
    may_be_garbage: bool = False
    made_by_static: bool = False
    # It is a vendor's handle, which another library in the process made for itself.
    another_frameworks: bool = False
    # It is a vendor's memory, which such a library has taken for its own allocator.
    in_frameworks_cache: bool = False
    out_of_time: bool = False

    @property
    def is_memory(self) -> bool:
        return self.resource in ("heap", "arena")


class Rule(NamedTuple):
    """What a case is, if no earlier rule applies. With no evidence it is no finding of its own.

    Unless it `blames` somebody, the finding has nobody `at_fault`.
    """

    name: str
    applies: Callable[[Case], object]
    kind: Kind
    evidence: Evidence | None
    blames: bool = True


RULES = (
    # Those that are still live were forgotten in the same way, and the collector has not come to them yet.
    Rule("finalized", lambda c: c.finalized, "growth", "finalized"),
    # A program that loads its models once is healthy, even if its binding loses the options of each.
    Rule("bindings-default", lambda c: c.bindings_default and not c.shape, "retained", None),
    # Such a binding drops its pointers at exit, so the one session that was in use to the end looks lost.
    Rule(
        "left-open", lambda c: c.left_open_by_binding and c.exited and not c.shape, "retained", "outstanding"
    ),
    # Nobody can mend the few blocks that ORT loses as it starts. Python's objects have no pointer to lose.
    Rule(
        "lost",
        lambda c: c.lost and not c.lost_once_by_runtime and c.resource != "python-object",
        "leak",
        "lost",
    ),
    # PyTorch and its like keep what they have taken for their next tensors, up to the end.
    Rule("frameworks-cache", lambda c: c.in_frameworks_cache, "retained", None),
    Rule("awaits-collector", lambda c: c.awaits_collector and c.shape, "retained", None),
    # Such as a binding's singletons. The program can do nothing about them, and they do not add up.
    Rule("bindings-own", lambda c: c.bindings_own and not c.shape, "retained", None),
    Rule("small-backlog", lambda c: c.clients_own and c.small, "retained", None),
    # It may be a cache that would have filled.
    Rule("undecided", lambda c: c.out_of_time and c.is_memory, "retained", None),
    # Python programs gather their results in lists, and drop those when they are done.
    Rule("gathered", lambda c: c.resource == "python-object" and c.tidied_up, "retained", None),
    Rule("handles-never-released", lambda c: c.shape and c.due and c.resource == "handle", "leak", "rising"),
    Rule(
        "memory-never-freed",
        lambda c: (
            c.shape in ("stranded", "more")
            and c.due
            and c.exited
            and c.resource in ("heap", "system")
            and not c.clients_own
        ),
        "leak",
        "rising",
    ),
    Rule("may-be-garbage", lambda c: c.shape and c.may_be_garbage, "growth", "rising", blames=False),
    Rule("rising", lambda c: c.shape, "growth", "rising"),
    Rule("not-a-handle", lambda c: c.resource != "handle", "retained", None),
    Rule("static", lambda c: c.made_by_static, "retained", "outstanding"),
    Rule("another-frameworks", lambda c: c.another_frameworks, "retained", "outstanding"),
    Rule("unreleased", lambda c: c.due, "leak", "outstanding"),
    Rule("still-open", lambda c: True, "retained", "outstanding"),
)


def decide(case: Case) -> Rule:
    """The first rule that applies."""
    return next(rule for rule in RULES if rule.applies(case))


@dataclass(frozen=True, eq=False)
class SiteVerdict:
    """The verdict on a group. With `given_back`, on the part of it that piled up and has been freed since."""

    key: Key
    group: Group
    kind: Kind
    evidence: Evidence | None
    amount: Amount
    shape: Shape | None = None
    given_back: bool = False
    held_until: str | None = None
    blames: bool = True

    @property
    def site(self) -> Site:
        return self.group.site

    @property
    def owner(self) -> Module | None:
        """The code that should have released it."""
        if self.group.returned:
            return next((call.runtime for call in self.site.chain if call.runtime), None)
        return self.site.owner


def _is_runtimes_or_vendors(owner: Module | None) -> bool:
    """Whether it is ORT, a provider or a vendor's library, as opposed to code that users write."""
    if not owner or owner.runtime:
        return True
    return not owner.program and (owner.vendor or (owner.owned and not owner.operators))


def _is_another_frameworks(site: Site) -> bool:
    """Whether it is a vendor's handle that a library unrelated to ORT made for itself."""
    owner = site.owner
    outside = bool(site.call and not site.call.runtime and not site.call.outer)
    return outside and bool(owner and not (owner.owned or owner.program or owner.python))


def _is_in_frameworks_cache(site: Site) -> bool:
    """Whether it is a vendor's memory, taken by a library that is not ORT's and does not call ORT."""
    owner, frames = site.owner, site.call.native if site.call else ()
    if not (site.is_block or site.on_device) or not owner or not frames or frames[0][0].calls_for_python:
        return False
    return not (owner.owned or owner.runtime or owner.program or owner.client)


def _is_due(site: Site, seen: Observation) -> bool:
    """Whether it should have been released by now. An object that Python has kept may still be holding it."""
    if seen.python_survived and (site.outermost.is_method if site.outermost else site.by_runtime):
        return False
    return seen.measures_own_work or seen.end == "exited"


def is_lost_once_by_runtime(site: Site, loss: Loss) -> bool:
    """Whether it is memory that ORT or a vendor's library lost in one call alone."""
    return site.resource in MEASURED_IN_BYTES and not loss.repeated and _is_runtimes_or_vendors(site.owner)


def _case(
    key: Key, shape: Shape | None, amount: Amount, seen: Observation, *, tidied_up: bool = False
) -> Case:
    """The facts about what a group still has."""
    group, loss = seen.groups.group(key), seen.losses.get(key)
    site = group.site
    is_memory = site.resource in MEASURED_IN_BYTES
    case = Case(
        "heap" if site.resource == "heap" else "arena" if is_memory else "system",
        lost=loss is not None,
        shape=shape,
        due=_is_due(site, seen),
        exited=seen.end == "exited",
        tidied_up=tidied_up,
        lost_once_by_runtime=bool(loss and is_lost_once_by_runtime(site, loss)),
        clients_own=site.is_clients_own,
        small=amount.bytes < SMALL_BACKLOG,
        may_be_garbage=seen.mode == "watch" and not seen.collected_last and group.collected > MOST,
        out_of_time=seen.out_of_time,
    )
    if site.is_python_object:
        return case._replace(resource="python-object")
    if not site.is_handle:
        return case
    binding, own = seen.stacks.binding(site), seen.stacks.is_bindings_own(site)
    return case._replace(
        resource="handle",
        left_open_by_binding=bool(binding and binding.open_at_exit and amount.number == 1),
        bindings_own=own,
        bindings_default=bool(binding and own and site.resource in binding.releases),
        awaits_collector=bool(
            binding and binding.collected and (own or (binding.only_collected and tidied_up))
        ),
        may_be_garbage=not seen.collected_last if binding and binding.only_collected else case.may_be_garbage,
        made_by_static=seen.stacks.is_in_static_initialiser(site),
        another_frameworks=seen.mode == "watch" and _is_another_frameworks(site),
        in_frameworks_cache=_is_in_frameworks_cache(site),
    )


def _leaked(group: Group, live: Amount, loss: Loss, *, due: bool) -> Amount:
    """Estimates how much has leaked.

    Stale pointers make the scan undercount, so this starts from the ledger.
    """
    same_fate = loss.held <= MOST * loss.live and (due or not group.frees)
    if same_fate or (due and group.site.is_handle):
        return live
    number = max(round(live.number * (1 - loss.held / loss.live)), 1)
    return Amount(number, live.bytes * number // live.number)


def _given_back(key: Key, shape: Shape, live: Amount, seen: Observation) -> tuple[Amount, str] | None:
    """How much of a pile has been freed and what held it until then, if that is most of the pile."""
    group = seen.groups.group(key)
    freed_by = group.freed_by or "teardown"
    if key in seen.ages and group.site.is_handle:
        items = seen.ages[key].items
        at_shutdown = Amount(int(items.at_shutdown.sum()), int(items.sizes[items.at_shutdown].sum()))
        if at_shutdown.number > MOST * (len(items.born) if shape == "stranded" else group.peak.number):
            return at_shutdown, "exit"
        # `freed_by` is that of the last to go, which may be all that was left for the shutdown.
        freed_by = "exit" if seen.asked_to_stop else "teardown" if at_shutdown.number else freed_by
    # A buffer that is regrown is there twice for a moment. The peak sees that, and the samples do not.
    series = seen.series[key]
    peak = Amount(int(series.numbers.max()), int(series.sizes.max())) if shape == "larger" else group.peak
    if shape == "stranded" or seen.measures_own_work or sum(live) >= MOST * sum(peak):
        return None
    return Amount(max(peak.number - live.number, 1), max(peak.bytes - live.bytes, 0)), freed_by


def judge(
    key: Key, shape: Shape | None, seen: Observation, *, finalized: bool = False
) -> Iterator[SiteVerdict]:
    """The verdict on what a group has given back late, and on what it still has.

    `finalized`: a finalizer has released handles of this group, or of another from its line.
    """
    group, live = seen.groups.group(key), seen.live.amount(key)
    if key in seen.finalized:
        amount = Amount(seen.finalized[key], max(group.peak.bytes - live.bytes, 0))
        rule = decide(Case(finalized=True))
        yield SiteVerdict(key, group, rule.kind, rule.evidence, amount, shape, given_back=True)
    elif shape and not finalized and key in seen.series and (gone := _given_back(key, shape, live, seen)):
        amount, until = gone
        tidied_up = seen.mode == "watch" and until != "exit"
        rule = decide(_case(key, shape, amount, seen, tidied_up=tidied_up)._replace(lost=False, due=False))
        yield SiteVerdict(key, group, rule.kind, rule.evidence, amount, shape, True, until)
        shape = None
    if not live.number:
        return
    case = _case(key, shape, live, seen)._replace(finalized=finalized)
    rule = decide(case)
    verdict = SiteVerdict(key, group, rule.kind, rule.evidence, live, shape, blames=rule.blames)
    if rule.evidence == "lost":
        yield replace(verdict, amount=_leaked(group, live, seen.losses[key], due=case.due))
    else:
        yield replace(
            verdict, held_until="exit" if case.exited and rule.kind == "growth" and not finalized else None
        )


def is_worth_a_scan(groups: Groups, live: Snapshot, *, made_repeatedly: Callable[[], bool]) -> bool:
    """False if all that is left is heap that ORT took once, which the rule `lost` would let pass anyway."""
    traits = groups.traits(live.keys)
    examples = dict(zip(traits.owners.tolist(), live.keys.tolist(), strict=True))
    only_runtimes = all(groups.group(key).site.by_runtime for owner, key in examples.items() if owner)
    return bool(traits.is_handle.any() or traits.is_mapping.any()) or not only_runtimes or made_repeatedly()
