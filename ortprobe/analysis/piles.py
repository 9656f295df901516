"""What a watched program piled up and gave back, judged beside the other stacks of the same call."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping

from ortprobe.analysis.causes import releases
from ortprobe.analysis.holdings import Holding
from ortprobe.analysis.stacks import Stacks
from ortprobe.analysis.watched import LONG_LIFE, PILE, is_runtimes_memory
from ortprobe.model.snapshot import Call, Group, Namer


def _cycles(group: Group) -> bool:
    """Whether the program keeps many of these handles for a while, and lets go of them again and again."""
    batch = group.batch
    return bool(
        group.site.is_handle and batch and batch.number_before > max(batch.amount.number, group.calls / 4)
    )


def superseded(groups: Iterable[Group]) -> set[Call]:
    """The calls whose session made way for others, the outputs of which go through a bounded container.

    Such a container fills during the first session, and may hold outputs from the whole of its life.
    """
    by_call = [(group.site.call.outermost, group) for group in groups if group.site.call]
    successors = [(call, group) for call, group in by_call if _cycles(group)]
    return {
        call
        for later_call, later in successors
        for call, group in by_call
        if call.origin == later_call.origin
        and group.calls < later.calls
        and group.active_at < 0.6 * later.active_at
    }


def without_warm_ups(
    found: list[Holding], calls_by_origin: Mapping[int, int], replaced: Collection[Call]
) -> list[Holding]:
    """Drops the piles, given back since, that show no growth. `replaced` is from `superseded`."""
    clocks: dict[tuple[int, str], dict[Call, int]] = defaultdict(dict)
    for holding in found:
        if holding.outermost and holding.rate and holding.calls:
            clocks[holding.outermost.origin, holding.site.resource][holding.outermost] = holding.calls

    def is_warm_up(holding: Holding) -> bool:
        call = holding.outermost
        if not (call and holding.given_back):
            return False
        # An arena lists what is released into it.
        if releases(call.function) and is_runtimes_memory(holding.site):
            return True
        if call in replaced and not (holding.steady and holding.held_until == "ReleaseSession"):
            return True
        # A session that soon made way for another was still filling its caches. The others tell if that ends.
        calls = sum(clocks[call.origin, holding.site.resource].values())
        return calls < min(LONG_LIFE, calls_by_origin[call.origin] / 4)

    return [holding for holding in found if not is_warm_up(holding)]


def without_outgrown_ones(found: list[Holding]) -> list[Holding]:
    """A buffer that two functions regrow in turn is one buffer, and counts where it was largest."""
    buffers = {
        h: h.outermost.function
        for h in found
        if h.kind == "growth" and h.site.resource == "heap" and h.outermost and not h.steady
    }

    def replaces(larger: Holding, smaller: Holding) -> bool:
        in_turn = buffers[larger] == smaller.held_until != buffers[smaller]
        same_place = larger.site.native[:1] == smaller.site.native[:1]
        return in_turn and same_place and larger.amount.bytes > smaller.amount.bytes

    outgrown = {smaller for smaller in buffers if any(replaces(larger, smaller) for larger in buffers)}
    return [holding for holding in found if holding not in outgrown]


def without_slight_ones(found: list[Holding], namer: Namer) -> list[Holding]:
    """One line can have several stacks, as `emplace_back` has when its vector grows. Their handles add up."""
    piles = [h for h in found if h.given_back and h.site.is_handle]
    by_type: Counter[str] = Counter()
    for pile in piles:
        by_type[pile.site.resource] += pile.amount.number
    # Naming addresses takes time, and most programs have nothing to add up.
    doubtful = {h.site.resource for h in piles if h.slight and by_type[h.site.resource] >= PILE}
    piles = [pile for pile in piles if pile.site.resource in doubtful]
    stacks = Stacks((pile.site for pile in piles), namer)
    by_line: dict[Hashable, list[Holding]] = defaultdict(list)
    for pile in piles:
        by_line[pile.site.resource, pile.held_until, stacks.identity(pile.site)].append(pile)
    large = [
        same for same in by_line.values() if len(same) > 1 and sum(h.amount.number for h in same) >= PILE
    ]
    counted = {pile.site.call for same in large for pile in same}
    return [holding for holding in found if not holding.slight or holding.site.call in counted]
