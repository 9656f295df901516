"""The search that `check` makes, for a model that does not run on the sizes that `tune` guessed."""

from __future__ import annotations

from collections.abc import Sequence

from ortprobe.commands.tune import mix
from ortprobe.commands.tune.jobs import Workload
from ortprobe.commands.tune.results import Range
from ortprobe.inputs.candidates import Choice
from ortprobe.probes import Settings


def find(workload: Workload, given: Sequence[Range], timeout: float) -> Choice | None:
    """What else to change so that the model runs at the top of the user's ranges, if anything helps."""
    from ortprobe.probes.runner.pool import pool
    from ortprobe.probes.runner.searching import find_inputs

    settings = Settings(
        (workload.model,), workload.custom_ops, inputs=workload.inputs, dims=mix.largest(given)
    )
    with pool() as children:
        search = find_inputs(children, [settings], workload.library, 1, timeout).get(workload.model)
    return search.choice if search and search.choice != Choice() else None


def note(found: Choice) -> str:
    changes = [f"{name}={size}" for name, size in found.dims.items()]
    changes += [f"{name} filled with {value}" for name, value in found.values.items()]
    return f"the model does not run on the first guess at its inputs, so all runs had {', '.join(changes)}"
