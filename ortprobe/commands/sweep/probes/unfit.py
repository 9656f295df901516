"""Runs of the user's model or plug-in on inputs that do not fit it. A run may fail, but not leak or crash."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ortprobe.errors import OrtError, UnsupportedError
from ortprobe.probes.fixture import Steps, subject
from ortprobe.probes.settings import Settings

if TYPE_CHECKING:
    from ortprobe.runtime import Runtime

Array = NDArray[Any]


def _resized(array: Array, size: Callable[[int], int]) -> list[Array]:
    """Once for each axis."""
    shape = array.shape
    return [np.resize(array, (*shape[:axis], size(n), *shape[axis + 1 :])) for axis, n in enumerate(shape)]


def _of_bytes(array: Array, cut: Callable[[Any], Any]) -> list[Array]:
    """Strings hold data of their own, such as a document for an operator to parse."""
    if array.dtype.kind not in "OUS":
        return []
    return [np.array([cut(text) for text in array.flat], object).reshape(array.shape)]


def _empty(array: Array) -> list[Array]:
    return _resized(array, lambda size: 0) + _of_bytes(array, lambda text: text[:0])


def _cut_short(array: Array) -> list[Array]:
    return _resized(array, lambda size: size // 2) + _of_bytes(array, lambda text: text[: len(text) // 2])


def _wrong_shape(array: Array) -> list[Array]:
    return [*_resized(array, lambda size: size + 1), array[np.newaxis], np.resize(array, ())]


def _wrong_type(array: Array) -> list[Array]:
    return [np.zeros(array.shape, np.int32 if array.dtype == np.float32 else np.float32)]


def _probe(spoil: Callable[[Array], list[Array]], ort: Runtime, settings: Settings) -> Steps:
    """Spoils each input alone, and then all in the same way, as inputs often must agree with each other."""
    with subject(ort, settings) as model, model.session(arena=False) as session:
        feeds = model.feeds(session)
        model.run(session, feeds)
        spoilt = {name: spoil(value) for name, value in feeds.items() if isinstance(value, np.ndarray)}
        changes = [{name: value} for name, values in spoilt.items() for value in values]
        if len(spoilt) > 1:
            changes += [
                dict(zip(spoilt, values, strict=True)) for values in zip(*spoilt.values(), strict=False)
            ]
        if not changes:
            raise UnsupportedError("the model has no tensor input that can be changed in this way")

        def step() -> None:
            for change in changes:
                with suppress(OrtError):
                    session.run(feeds | change)

        yield step


PROBES: dict[str, Callable[..., object]] = {
    "input-empty": functools.partial(_probe, _empty),
    "input-cut-short": functools.partial(_probe, _cut_short),
    "input-wrong-shape": functools.partial(_probe, _wrong_shape),
    "input-wrong-type": functools.partial(_probe, _wrong_type),
}
