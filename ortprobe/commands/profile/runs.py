"""One run of a model as a tree of nodes and buffers, and the bytes that are in use as it goes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ortprobe.report.frames import Node

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Pool:
    """Where buffers come from: one of ORT's arenas, or malloc. `device` is None for the host's memory."""

    name: str
    device: str | None = None


HEAP = Pool("malloc")


@dataclass(frozen=True, eq=False)
class Buffer:
    """A block of memory. Among a step's events, it stands for its allocation."""

    pool: Pool


@dataclass(frozen=True)
class Free:
    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Tensor:
    """A node's output. Its buffer may be that of an earlier tensor, which ORT has kept for it."""

    buffer: Buffer
    element_type: str


@dataclass(frozen=True, eq=False)
class Step:
    """One execution of a node, or with no `node` a whole run. A subgraph's steps are among its `events`."""

    node: Node | None
    events: list[Buffer | Free | Step] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)

    def walk(self) -> Iterator[Buffer | Free | Step]:
        """Itself and all that happens in it, in order."""
        yield self
        for event in self.events:
            yield from event.walk() if isinstance(event, Step) else [event]

    def steps(self) -> list[Step]:
        return [event for event in self.walk() if isinstance(event, Step)]


@dataclass(frozen=True)
class Run:
    """What happened, and how large each thing was. A prediction is a recorded `root` with other sizes."""

    root: Step
    sizes: dict[Buffer, int]
    shapes: dict[Tensor, Shape]
    input_bytes: int = 0

    @cached_property
    def timelines(self) -> list[Timeline]:
        """The host's, then each device's."""
        devices = {buffer.pool.device for buffer in self.sizes if buffer.pool.device}
        return [Timeline(self, device) for device in (None, *sorted(devices))]

    def busiest(self) -> Timeline:
        return max(self.timelines, key=lambda each: each.peak.most)


@dataclass(eq=False)
class Live:
    """A tensor, or with no `element_type` a kernel's scratch. It lives from moment `start` until `end`."""

    node: Node | None
    buffer: Buffer
    bytes: int
    element_type: str | None
    shape: Shape | None
    start: int
    end: int | None = None

    def is_alive(self, moment: int) -> bool:
        return self.start <= moment and (self.end is None or moment < self.end)


@dataclass(frozen=True)
class NodeUse:
    """The bytes in use during a step: the `most`, which was at `moment`, and those `after` its kernel.

    `own` is the part of the most that the node itself made.
    """

    node: Node | None
    most: int
    moment: int
    after: int
    own: int


class Timeline:
    """The memory of one device, or of the host, through a run. `nodes` are in the order that they end."""

    def __init__(self, run: Run, device: str | None) -> None:
        self.lives: list[Live] = []
        self.nodes: list[NodeUse] = []
        self.device, self._run = device, run
        self._alive: dict[Buffer, Live] = {}
        self._in_use = self._moment = 0
        self._most = (-1, 0)
        self._follow(run.root)
        self.peak = max(self.nodes, key=lambda each: each.most)
        if self.peak is not self.nodes[-1]:
            del self.nodes[-1]  # the run itself

    def at_peak(self) -> list[Live]:
        """What is alive at the peak, largest first."""
        return sorted(
            (each for each in self.lives if each.is_alive(self.peak.moment)), key=lambda e: -e.bytes
        )

    def _follow(self, step: Step) -> None:
        outputs = {tensor.buffer: tensor for tensor in step.outputs}
        own = []
        for buffer in outputs:
            if buffer in self._alive:
                self._end(buffer)
                own.append(self._start(step, buffer, outputs[buffer]))
        self._look()
        for event in step.events:
            if isinstance(event, Step):
                self._follow(event)
            elif isinstance(event, Free):
                self._end(event.buffer)
            elif event.pool.device == self.device and self._run.sizes[event]:
                own.append(self._start(step, event, outputs.get(event)))
                self._look()
        self._look()
        most, moment = self._most
        made = sum(each.bytes for each in own if each.is_alive(moment))
        self.nodes.append(NodeUse(step.node, most, moment, self._in_use, made))
        self._most = (-1, 0)

    def _look(self) -> None:
        self._moment += 1
        if self._in_use > self._most[0]:
            self._most = (self._in_use, self._moment)

    def _start(self, step: Step, buffer: Buffer, tensor: Tensor | None) -> Live:
        kind, shape = (tensor.element_type, self._run.shapes.get(tensor)) if tensor else (None, None)
        live = Live(step.node, buffer, self._run.sizes[buffer], kind, shape, self._moment + 1)
        self._alive[buffer] = live
        self._in_use += live.bytes
        self.lives.append(live)
        return live

    def _end(self, buffer: Buffer) -> None:
        if live := self._alive.pop(buffer, None):
            live.end = self._moment + 1
            self._in_use -= live.bytes
