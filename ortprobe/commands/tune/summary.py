"""From a setting's runs to its three numbers."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from ortprobe.commands.tune.digests import agree
from ortprobe.commands.tune.mix import Shape
from ortprobe.commands.tune.process import Outcome
from ortprobe.commands.tune.results import Measurement
from ortprobe.commands.tune.settings import Setting


def summarise(
    setting: Setting, outcomes: Sequence[Outcome], shapes: Sequence[Shape], reference: Outcome
) -> Measurement:
    """`outcomes` has one for each round, and `reference` is one of the default's."""
    first_runs = [reference.steps[shapes.index(shape)] for shape in shapes]

    def agrees(outcome: Outcome) -> bool:
        return all(agree(a.outputs, b.outputs) for a, b in zip(first_runs, outcome.steps, strict=True))

    def best_time(shape: Shape) -> float:
        return min(s.seconds for o in outcomes for s, of in zip(o.steps, shapes, strict=True) if of == shape)

    return Measurement(
        setting,
        peak_rss=max(step.peak for outcome in outcomes for step in outcome.steps),
        # In the mix's second half, every shape has been seen.
        idle_rss=statistics.median_high(s.rss for o in outcomes for s in o.steps[len(shapes) // 2 :]),
        # A plain mean would be little more than the time of the largest shape.
        latency=statistics.geometric_mean(map(best_time, shapes)),
        loaded_rss=max(outcome.loaded.rss for outcome in outcomes if outcome.loaded),
        outputs_agree=all(map(agrees, outcomes)) if agrees(reference) else None,
    )
