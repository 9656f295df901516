"""Chooses the small shapes to record. It never goes to one that the runs so far do not show to be safe."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ortprobe.commands.profile.fitting import Fit, Point, UnpredictableError
from ortprobe.commands.profile.runs import Run
from ortprobe.inputs.dimensions import Dimensions, settable_names
from ortprobe.inputs.types import ValueInfo
from ortprobe.probes.ranges import Range, Sizes, largest

# A multiple of the strides of common networks, so that their sizes are not rounded.
_STRIDE = 32
# The most that the smallest sizes may multiply to while none runs: a large image, or a minute of sound.
_LARGEST_START = 1 << 20
# Three sizes settle a quadratic, and the fourth shows that it is one.
_FEWEST_SIZES = 4
# A small run has at most this share of the target's elements, and these bytes and steps. Each takes time.
_SHARE, _MOST_BYTES, _MOST_STEPS = 1 / 16, 256e6, 20_000
# Kernels change their ways at small sizes, so a fit that misses gets this many larger runs.
_MORE_TRIES = 2
# Memory is taken to grow with this power of a dimension until it has been varied, and then with the power
# seen and a margin, since higher terms gain as sizes grow.
_FIRST_POWER, _POWER_MARGIN = 2, 0.25


@dataclass(frozen=True)
class Sample:
    """A recorded run, and the bytes that its process needs for it."""

    run: Run
    bytes: int


@dataclass(frozen=True)
class Ladder:
    """The sizes to try for one dimension. The last is the target."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]


def ladders(ranges: Sequence[Range], inputs: Sequence[ValueInfo]) -> Iterator[list[Ladder]]:
    """Yields ladders to try until the model runs on some: with longer steps, then with equal sizes tied."""
    ranges = [each for each in ranges if not _follows(each, ranges, inputs)]
    batches = {name for info in inputs for name in settable_names(info.name, info.innermost().shape[:1])}
    tied: dict[int, Range] = {}
    for each in ranges:
        earlier = tied.get(each.sizes[-1])
        tied[each.sizes[-1]] = Range((*earlier.names, *each.names), earlier.sizes) if earlier else each
    seen: list[list[Ladder]] = []
    for batch, power, grouped in itertools.product((1, 2, 8), range(16), (ranges, tied.values())):
        found = []
        for each in grouped:
            is_batch = any(name in batches or "batch" in name.lower() for name in each.names)
            first = min(_STRIDE, 1 << max(each.sizes[-1].bit_length() - 4, 0))
            found.append(_ladder(each, batch if is_batch else first << power))
        if found not in seen and (not seen or math.prod(each.sizes[0] for each in found) <= _LARGEST_START):
            seen.append(found)
            yield found


def _follows(total: Range, ranges: Sequence[Range], inputs: Sequence[ValueInfo]) -> bool:
    """Whether this is a decoder's total length, as generated inputs work it out from the other lengths."""
    others = Dimensions(inputs, largest([each for each in ranges if each is not total]), "")
    return "total" in total.names[0].lower() and total.sizes == range(n := others.past + others.length, n + 1)


def _ladder(given: Range, unit: int) -> Ladder:
    """1, 2, 3, 4, 8, 16 and more units, on the steps of the user's range."""
    step, target = given.sizes.step, given.sizes[-1]
    unit, offset = -(-unit // step) * step, target % step
    multiples = itertools.chain((1, 2, 3), (1 << power for power in itertools.count(2)))
    below = itertools.takewhile(lambda size: size < target, (offset + unit * each for each in multiples))
    return Ladder(given.names, (*below, target))


class Sampler:
    """Records runs, in `samples`. `room` is the memory for one. `record` gives None if that ran out."""

    def __init__(self, ladders: list[Ladder], record: Callable[[Sizes], Sample | None], room: int) -> None:
        self.ladders, self._record, self._room = ladders, record, room
        self.start = tuple(each.sizes[0] for each in ladders)
        self.target = tuple(each.sizes[-1] for each in ladders)
        self.samples: dict[Point, Sample] = {}
        self._powers = [float(_FIRST_POWER)] * len(ladders)

    def shape(self, point: Point) -> Sizes:
        return {name: size for each, size in zip(self.ladders, point, strict=True) for name in each.names}

    def begin(self) -> None:
        """Runs the first sizes of each dimension, which shows whether the model takes these steps."""
        # Twice, since a session's first run also makes what it keeps for good.
        if sample := self._record(self.shape(self.start)) and self._record(self.shape(self.start)):
            self.samples[self.start] = sample
            for index in range(len(self.ladders)):
                self._climb(self.start, [index], self._room, steps=_FEWEST_SIZES - 1)

    def fill(self) -> None:
        """Varies each dimension alone, then all together. The last run is the one to check a fit on."""
        for index in range(len(self.ladders)):
            self._climb(self.start, [index], self._room, share=_SHARE)
        point = self.start
        with suppress(UnpredictableError):  # which is raised again, when there is more to say why
            degrees = self._fit().highest_degrees()
            for corner in itertools.product(
                *(e.sizes[: d + 1] for e, d in zip(self.ladders, degrees, strict=True))
            ):
                point = corner if self._visit(corner, self._room) else point
        varied = [index for index, each in enumerate(self.ladders) if len(each.sizes) > 1]
        if len(varied) > 1:
            point = self._climb(point, varied, self._room, steps=1)
            self._climb(point, varied, self._room, share=_SHARE)

    def checked_fit(self) -> Fit:
        """A fit that has predicted a run that it had not seen. None is needed if the target was run."""
        for tries_left in range(_MORE_TRIES, -1, -1):
            fit, count = self._fit(), len(self.samples)
            if not self._is_enough():
                if self.target in self.samples:
                    break
                raise UnpredictableError("room")
            if not (miss := fit.first_miss()):
                break
            if tries_left:
                self._climb(list(self.samples)[-1], range(len(self.ladders)), self._room, steps=1)
            if len(self.samples) == count:
                raise UnpredictableError("missed", miss.node)
        return fit

    def reach(self, room: int) -> bool:
        """Goes on to the target step by step, for a model whose sizes cannot be predicted."""
        last = max(self.samples, key=math.prod)
        is_hopeless = self.samples[last].bytes > room * self._share(last)
        return last == self.target or (
            not is_hopeless and self._climb(last, range(len(self.ladders)), room) == self.target
        )

    def _fit(self) -> Fit:
        return Fit({point: sample.run for point, sample in self.samples.items()})

    def _is_enough(self) -> bool:
        """Whether each dimension has had the sizes that a fit needs, and a run is left to check it on."""
        seen = list(self.samples)[:-1]
        return bool(seen) and all(
            len({point[index] for point in seen}) >= min(_FEWEST_SIZES - 1, len(each.sizes))
            for index, each in enumerate(self.ladders)
        )

    def _share(self, point: Point) -> float:
        return math.prod(size / target for size, target in zip(point, self.target, strict=True) if target)

    def _climb(
        self, point: Point, dimensions: Sequence[int], room: int, steps: float = math.inf, share: float = 0
    ) -> Point:
        """Raises the dimensions in turn: for some new `steps`, or while the runs are small, or to the end."""
        rising = list(dimensions)
        while rising and steps:
            index = rising.pop(0)
            size = next((size for size in self.ladders[index].sizes if size > point[index]), 0)
            higher = (*point[:index], size, *point[index + 1 :])
            is_new = higher not in self.samples
            if not size or (is_new and share and not self._is_small(point, higher, share)):
                continue
            if self._visit(higher, room):
                growth = max(self.samples[higher].bytes, 1) / max(self.samples[point].bytes, 1)
                power = math.log(growth) / math.log(size / point[index])
                self._powers[index] = max(power, 1) + _POWER_MARGIN
                point, steps = higher, steps - is_new
                rising.append(index)
        return point

    def _is_small(self, before: Point, point: Point, share: float) -> bool:
        return (
            self._share(point) <= share
            and self._at_most(point) <= _MOST_BYTES
            and len(self.samples[before].run.root.steps()) <= _MOST_STEPS
        )

    def _at_most(self, point: Point) -> float:
        def scaled(known: Point) -> float:
            pairs = zip(point, known, self._powers, strict=True)
            return self.samples[known].bytes * math.prod(
                (new / old) ** n for new, old, n in pairs if new > old
            )

        return scaled(
            max((each for each in self.samples if all(map(int.__le__, each, point))), key=math.prod)
        )

    def _visit(self, point: Point, room: int) -> bool:
        is_safe = point not in self.samples and self._at_most(point) <= room
        if is_safe and (sample := self._record(self.shape(point))):
            self.samples[point] = sample
        return point in self.samples
