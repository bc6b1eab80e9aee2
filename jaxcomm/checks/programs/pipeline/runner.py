"""Runs any schedule on any stages. It only queues work, and keeps what is to be judged."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any

import jax
import numpy as np

from jaxcomm.checks.programs.pipeline import schedules
from jaxcomm.checks.programs.pipeline.links import Links
from jaxcomm.checks.programs.pipeline.schedules import Pass, Schedule
from jaxcomm.checks.programs.pipeline.stage import Pieces, Stage, bits_of, tile_owner
from jaxcomm.checks.programs.pipeline.updates import Updates
from jaxcomm.core.task import Devices, Groups, Link
from jaxcomm.device import payloads
from jaxcomm.device.transport.interface import Message
from jaxcomm.models.problem import Array, Tree
from jaxcomm.models.stack import Stack


def tiles_for(stages: Groups) -> int:
    return math.lcm(*map(len, stages))


@dataclass
class Trace:
    """What one step left on this process's devices."""

    seen: dict[Pass, Pieces] = field(default_factory=dict)  # by its first kernel, inverted
    made: dict[Pass, Pieces] = field(default_factory=dict)
    ballast: dict[Pass, Pieces] = field(default_factory=dict)  # of its input; seen likewise
    states: dict[int, Tree] = field(default_factory=dict)  # by layer


class Pipeline:
    """The part of a pipeline that this process drives, with its data on the devices."""

    def __init__(
        self,
        links: Links,
        model: Stack,
        schedule: Schedule,
        layers: Sequence[Sequence[int]],
        steps: int,
        ballast_bytes: int = 0,
        order: Sequence[int] = (),
        replicated: bool = False,
    ) -> None:
        """`layers` has those of each chunk, and `order` which of the links' stages take part.

        With each hop, every device of the smallest mesh sends `ballast_bytes` more. With
        `replicated`, no stage shards its weights, so that all do the same work.
        """
        self.context, self.links, self.model = links.context, links, model
        self.schedule, self.layers, self.steps = schedule, layers, steps
        self.ticks, self.tiles = schedules.timetable(schedule), tiles_for(links.stages)
        self._order = order or range(schedule.stages)
        self._words = ballast_bytes * min(map(len, links.stages)) // self.tiles // 4
        self.stages = {
            number: Stage(self.context, model, number, links.stages[number], self.tiles)
            for number in self._order
            if links.stages[number][0] in self.context.own
        }
        homes = {n: self.home(Pass(c, 0)) for c, own in enumerate(layers) for n in own}
        self.own = {n: self.stages[home] for n, home in homes.items() if home in self.stages}
        self._updates = Updates(links, model, homes, self.stages)
        self._upload(replicated)
        self._compile()
        boundaries = map(self._ends, schedules.boundaries(self.ticks))
        links.connect(sorted({*boundaries, *self._updates.boundaries}))
        self.restart()

    def home(self, work: Pass) -> int:
        """Returns which of the links' stages runs the pass."""
        return self._order[self.schedule.stage_of(work)]

    def devices(self, work: Pass) -> Devices:
        return self.links.stages[self.home(work)]

    @functools.cached_property
    def ballast(self) -> list[Array]:
        """Returns the payload of each micro-batch, with a row for each tile."""
        seed, shape = self.context.task.seed, (self.tiles, self._words)
        count = self.schedule.micro_batches if self._words else 0
        return [payloads.bits(seed, 0, n, math.prod(shape)).reshape(shape) for n in range(count)]

    def restart(self) -> None:
        self._params = self._first_params

    def step(
        self,
        number: int,
        hop_by_hop: bool = False,
        queued: Callable[[Pass, Pieces], object] = lambda work, made: None,
    ) -> Trace:
        """Queues a step. Only `hop_by_hop` waits for each transfer and reads it to the host."""
        trace, sums, saved = Trace(), dict(self._zeros), dict[tuple[int, int], Pieces]()
        inputs = dict(self._batches[number])
        for tick in self.ticks:
            self.announce(f"run step {number} of {self.schedule.name}", warms_up=number == 0)
            for work in (each for each in tick.passes if self.home(each) in self.stages):
                ran = self._run(number, work, inputs.pop(work), saved, sums)
                trace.made[work], trace.seen[work] = ran
                queued(work, trace.made[work])
            for ends, hops in tick.hops.items():
                self._hop(self._ends(ends), hops, trace, inputs, hop_by_hop)
            if hop_by_hop:
                self.context.gather("finish the hop", "")
        trace.states = self._updates.apply(self._params, sums)
        self._params = {layer: state["params"] for layer, state in trace.states.items()}
        return trace

    def settle(self, traces: Sequence[Trace], warms_up: bool = False) -> None:
        self.announce(f"wait for the steps of {self.schedule.name}", warms_up)
        self.links.settle(_arrays(traces))

    def announce(self, name: str, warms_up: bool) -> None:
        """A queued pipeline may block anywhere for any stage, so a phase names all devices."""
        connects = warms_up and self.context.platform.uses_nccl
        everyone = tuple(device for number in self._order for device in self.links.stages[number])
        self.context.phase(name, "connect" if connects else "run", everyone)

    def _ends(self, ends: Link) -> Link:
        return self._order[ends[0]], self._order[ends[1]]

    def _run(
        self,
        step: int,
        work: Pass,
        x: Pieces,
        saved: dict[tuple[int, int], Pieces],
        sums: dict[int, Tree],
    ) -> tuple[Pieces, Pieces]:
        stage, layers, seen = self.stages[self.home(work)], self.layers[work.chunk], []
        for number in reversed(layers) if work.backward else layers:
            layer, params, place = self.model.layers[number], self._params[number], work.micro_batch
            seeds = self._seeds[number][step][place]
            if work.backward:
                kept, total = saved.pop((number, place)), sums[number]
                (x, sums[number]), read = stage.backward(layer, params, kept, x, total, seeds)()
            else:
                x, read = stage.forward(layer, params, x, seeds)()
                saved[number, place] = read
            seen.append(read)
        return x, seen[0]

    def _hop(
        self,
        ends: Link,
        hops: list[tuple[Pass, Pass]],
        trace: Trace,
        inputs: dict[Pass, Pieces],
        wait: bool,
    ) -> None:
        if not any(end in self.stages for end in ends):
            return
        groups = [list(self._messages(work, taker, trace)) for work, taker in hops]
        arrived = iter(self.links.post(ends, [m for own in groups for m in own], wait))
        for (_, taker), messages in zip(hops, groups, strict=True):
            if tiles := [tile for tile in islice(arrived, len(messages)) if tile is not None]:
                stage = self.stages[self.home(taker)]
                inputs[taker] = stage.pieces(tiles[-self.tiles :])
                if ballast := tiles[: -self.tiles]:
                    trace.ballast[taker] = stage.read("ballast", stage.pieces(ballast))()[1]

    def _messages(self, work: Pass, taker: Pass, trace: Trace) -> Iterator[Message]:
        """Yields the ballast first, so that the activations queue behind it."""
        hidden, stage = self.model.hidden, self.stages.get(self.home(work))
        shape = (hidden.shape[0] // self.tiles, *hidden.shape[1:])
        loads = [(shape, bits_of(hidden.dtype).name, trace.made.get(work))]
        if self._words:
            ballast = self.sent_ballast[stage.number][work.micro_batch] if stage else None
            loads.insert(0, ((1, self._words), "uint32", ballast))
        for shape, dtype, pieces in loads:
            tiles = stage.tiles(pieces) if stage and pieces else [None] * self.tiles
            for number, tile in enumerate(tiles):
                a, b = (tile_owner(self.devices(w), number, self.tiles) for w in (work, taker))
                yield Message(a, b, shape, dtype, tile)

    def _upload(self, replicated: bool) -> None:
        model, micro_batches = self.model, range(self.schedule.micro_batches)
        self.context.phase("make the training data", "host")
        self._first_params, self._zeros, self._seeds = {}, {}, {}
        for number, stage in self.own.items():
            params = model.params(number)
            zeros = jax.tree.map(np.zeros_like, params)
            self._first_params[number] = stage.place_params(number, params, replicated)
            self._zeros[number] = stage.place_params(number, zeros, replicated)
            seeds = [[model.seeds(s, m, number) for m in micro_batches] for s in range(self.steps)]
            self._seeds[number] = self.context.place("seeds", seeds, stage.whole)
        self._batches: list[dict[Pass, Pieces]] = [{} for _ in range(self.steps)]
        for step, backward in product(range(self.steps), (False, True)):
            chunk = self.schedule.chunks - 1 if backward else 0
            passes = [Pass(chunk, m, backward) for m in micro_batches]
            if end := self.stages.get(self.home(passes[0])):
                data = [model.batch(step, m)[backward] for m in micro_batches]
                self._batches[step].update(zip(passes, end.place("a batch", data), strict=True))
        self.sent_ballast = {n: x.place("ballast", self.ballast) for n, x in self.stages.items()}

    def _compile(self) -> None:
        """Compiles ahead, so that the processes do it side by side."""
        last, hidden = len(self.model.layers) - 1, self.model.hidden
        blank = [np.zeros(hidden.shape, hidden.dtype)]
        between = {n: stage.place("zeros", blank)[0] for n, stage in self.stages.items()}
        for number, ballast in self.sent_ballast.items() if self._words else ():
            self.stages[number].read("ballast", ballast[0])
        for number, stage in self.own.items():
            layer, params = self.model.layers[number], self._first_params[number]
            x = grad = between[stage.number]
            if number == 0:
                x = self._batches[0][Pass(0, 0)]
            if number == last:
                grad = self._batches[0][Pass(self.schedule.chunks - 1, 0, True)]
            seeds = self._seeds[number][0][0]
            stage.forward(layer, params, x, seeds)
            stage.backward(layer, params, x, grad, params, seeds)


def _arrays(traces: Sequence[Trace]) -> list[Any]:
    return [list(part.values()) for trace in traces for part in vars(trace).values()]
