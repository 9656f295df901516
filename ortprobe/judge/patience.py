"""When a probe has been repeated often enough."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ortprobe.judge import rising
from ortprobe.judge.causes import Cause
from ortprobe.judge.evidence import Key, Series
from ortprobe.report.data import MEASURED_IN_BYTES

# Flat for this many samples is clean. With a sample after each iteration, it still shows a leak on every
# eighth.
QUIET = 8
# A container that doubles is flat for as long as it has been growing. This leaves it room for a late start.
WAIT = 1.5


def _records(series: Series) -> list[int]:
    """The times at which it rose for good to a level never reached before."""
    values = series.numbers + series.sizes
    steps = rising.rises(values)
    times: list[int] = series.times[
        steps[rising.floor(values)[steps] > np.maximum.accumulate(values)[steps - 1]]
    ].tolist()
    return times


def unsettled(series: Mapping[Key, Series], warm_up: int, stride: int = 1) -> dict[Key, int]:
    """The groups that have not been flat for long enough, and how often each has risen.

    `stride` is the number of iterations from one sample to the next.
    """
    found = {}
    for key, values in series.items():
        if records := _records(values):
            wait = max(QUIET * stride, WAIT * (records[-1] + warm_up) if len(records) > 1 else 0)
            if values.times[-1] - records[-1] < wait:
                found[key] = len(records)
    return found


def doubtful(unsettled: Mapping[Key, int], causes: list[Cause]) -> bool:
    """Whether more iterations could change the verdict. Memory that rises may be a cache that will fill."""
    certain = [
        cause
        for cause in causes
        if unsettled.get(cause.head.key, 0) > 1
        and (
            cause.head.evidence == "lost"
            or (cause.head.shape and cause.head.site.resource not in MEASURED_IN_BYTES)
        )
    ]
    explained = {key for cause in certain for key in (cause.head.key, *cause.parts)}
    # Beside a certain leak, a single step elsewhere is not worth waiting for.
    return any(key not in explained and (rises > 1 or not certain) for key, rises in unsettled.items())


def too_short(series: Mapping[Key, Series], iterations: int) -> bool:
    """Whether something grew in every iteration, and there were too few to judge it."""
    return iterations < rising.RISES - 1 and any(
        len(_records(values)) == iterations for values in series.values()
    )
