"""Arrays of integers as sets. numpy's own functions import `numpy.ma`, which slows every short run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def distinct(*parts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each value once, in ascending order."""
    values = np.sort(np.concatenate(parts))
    first = np.ones(len(values), bool)
    first[1:] = values[1:] != values[:-1]
    return values[first]


def among(values: NDArray[np.int64], wanted: Sequence[int] | NDArray[np.int64]) -> NDArray[np.bool_]:
    """Whether each of `values` is one of `wanted`."""
    ordered = np.sort(np.asarray(wanted, np.int64))
    return np.asarray(ordered.searchsorted(values, "left") < ordered.searchsorted(values, "right"))
