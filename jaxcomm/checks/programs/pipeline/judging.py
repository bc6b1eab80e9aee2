"""Judges a pipeline's steps after they have all run.

Wrong values spread to all that follows. So only the earliest wrong array is reported: against its
link if it left the sender right, and otherwise against its stage.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxcomm.checks.programs.pipeline.runner import Pipeline, Trace
from jaxcomm.checks.programs.pipeline.schedules import Pass
from jaxcomm.checks.programs.pipeline.stage import Pieces, Stage, tile_owner
from jaxcomm.core.events import Comparison, Method
from jaxcomm.core.task import Devices
from jaxcomm.device import oracles, shards
from jaxcomm.device.shards import HostShard, ShardsByLeaf
from jaxcomm.models import stack
from jaxcomm.models.problem import Array

# A fault that is merely rare could miss one run hop by hop, and pass for one of ordering.
_RUNS_HOP_BY_HOP = 3


@dataclass(frozen=True)
class _Item:
    when: tuple[int, int, int]  # the step, the tick, and the place in that tick
    what: str
    devices: Devices  # that could have made it wrong
    got: ShardsByLeaf
    want: oracles.Expected
    has_hopped: bool = False


@dataclass(frozen=True)
class Verdict:
    """What this process reports, and what all processes agree on."""

    comparisons: list[Comparison]
    is_right: bool
    is_of_a_hop: bool = False


def judged_run(pipeline: Pipeline) -> Verdict:
    """Runs the steps as a job does. A wrong hop is run again with a wait after each."""
    pipeline.context.phase("compute the float64 reference", "host")
    right = stack.train(pipeline.model, pipeline.steps, pipeline.schedule.micro_batches)
    verdict = judge(pipeline, run(pipeline), right)
    if not verdict.is_of_a_hop:
        return verdict
    for _ in range(_RUNS_HOP_BY_HOP):
        if not judge(pipeline, run(pipeline, hop_by_hop=True), right).is_right:
            return verdict
    return replace(verdict, comparisons=[replace(c, unordered=True) for c in verdict.comparisons])


def run(pipeline: Pipeline, hop_by_hop: bool = False) -> list[Trace]:
    """The first step connects the ranks. The others then run without a wait."""
    pipeline.restart()
    pipeline.context.gather("start the pipeline", "")
    traces = [pipeline.step(0, hop_by_hop)]
    pipeline.settle(traces, warms_up=True)
    traces += [pipeline.step(number, hop_by_hop) for number in range(1, pipeline.steps)]
    pipeline.settle(traces)
    return traces


def judge(pipeline: Pipeline, traces: Sequence[Trace], right: Sequence[stack.Step]) -> Verdict:
    context, passed = pipeline.context, dict[object, Comparison]()
    earliest: tuple[_Item, Comparison] | None = None
    for item in _items(pipeline, traces, right):
        comparison = _compared(pipeline, item)
        if comparison.mismatches:
            earliest = (item, comparison)
            break
        key = (item.devices, comparison.method)
        passed[key] = max(passed.get(key, comparison), comparison, key=lambda c: c.error or 0)
    own = [list(earliest[0].when), earliest[0].has_hopped] if earliest else None
    wrong = list(filter(None, map(json.loads, context.gather("judge", json.dumps(own)))))
    if not wrong:
        return Verdict(list(passed.values()), True)
    return Verdict([earliest[1]] if earliest and own == min(wrong) else [], False, min(wrong)[1])


def _compared(pipeline: Pipeline, item: _Item) -> Comparison:
    got, want = item.got, item.want
    if pipeline.model.exact or "ballast" in got:
        method: Method = "bitwise" if item.has_hopped else "exact"
        return Comparison(item.what, method, item.devices, oracles.exact(got, want))
    devices = sum(map(len, pipeline.links.stages))
    bound = oracles.sharded_bound("float32", np.inf, devices)
    error = oracles.relative_error(got, want)
    mismatches = () if error <= bound else oracles.within(got, want, bound)
    finite = error if np.isfinite(error) else None
    return Comparison(item.what, "calibrated", item.devices, mismatches, finite, bound)


def _items(
    pipeline: Pipeline, traces: Sequence[Trace], right: Sequence[stack.Step]
) -> Iterator[_Item]:
    """Yields this process's arrays, in the order in which they came about."""
    context, model = pipeline.context, pipeline.model
    senders = {b: a for tick in pipeline.ticks for hops in tick.hops.values() for a, b in hops}
    everyone = tuple(device for devices in pipeline.links.stages for device in devices)
    for number, sent in pipeline.sent_ballast.items():
        for pieces, payload in zip(sent, pipeline.ballast, strict=True):
            for tile in _ballast(pipeline.stages[number], pieces):
                what, got = f"the ballast on stage {number}, before it is sent", {"ballast": [tile]}
                yield _Item((-1, 0, 0), what, (tile.device,), got, {"ballast": payload})
    for step, (trace, answer) in enumerate(zip(traces, right, strict=True)):
        context.phase(f"read and judge step {step}", "host")
        for number, tick in enumerate(pipeline.ticks):
            own = [work for work in tick.passes if work in trace.made]
            reader = _Reader(pipeline, trace, answer, (step, number))
            for work in own:
                yield from reader.inputs(work, senders.get(work))
            # The gradient of the first layer's input goes nowhere.
            yield from (reader.output(work) for work in own if work.chunk or not work.backward)
        for layer, state in trace.states.items():
            # Sums that cross between stages are judged only by their effect.
            devices = everyone if model.tied or model.clips else pipeline.own[layer].devices
            got, want = shards.read(state, context.positions), answer.states[layer]
            what = f"{pipeline.schedule.name}, step {step}: the update of layer {layer}"
            when = (step, len(pipeline.ticks), layer)
            yield _Item(when, what, devices, got, shards.named_leaves(want))


@dataclass(frozen=True)
class _Reader:
    """Reads the arrays of the passes of one tick."""

    pipeline: Pipeline
    trace: Trace
    answer: stack.Step
    when: tuple[int, int]

    def inputs(self, work: Pass, sender: Pass | None) -> Iterator[_Item]:
        pipeline, layers = self.pipeline, self.pipeline.layers[work.chunk]
        stage, leaf = pipeline.stages[pipeline.home(work)], _leaf(work)
        seen = self._shards(work, stage.tiles(self.trace.seen[work]), inverted=True)
        want = {leaf: self._right(work, layers[-1] + 1 if work.backward else layers[0])}
        if sender is None:
            what = self._name(work, f"on their way to stage {stage.number}")
            yield _Item((*self.when, 0), what, stage.devices, {leaf: seen}, want)
            return
        where = f"from stage {pipeline.home(sender)} to stage {stage.number}"
        what = self._name(work, where)
        for number, tile in enumerate(seen):
            ends = (tile_owner(pipeline.devices(sender), number, pipeline.tiles), tile.device)
            yield _Item((*self.when, 0), what, ends, {leaf: [tile]}, want, True)
        if work in self.trace.ballast:
            what = self._name(work, where, "ballast")
            want = {"ballast": pipeline.ballast[work.micro_batch]}
            for number, tile in enumerate(_ballast(stage, self.trace.ballast[work], True)):
                ends = (tile_owner(pipeline.devices(sender), number, pipeline.tiles), tile.device)
                yield _Item((*self.when, 0), what, ends, {"ballast": [tile]}, want, True)

    def output(self, work: Pass) -> _Item:
        layers, leaf = self.pipeline.layers[work.chunk], _leaf(work)
        stage = self.pipeline.stages[self.pipeline.home(work)]
        got = {leaf: self._shards(work, stage.tiles(self.trace.made[work]))}
        want = {leaf: self._right(work, layers[0] if work.backward else layers[-1] + 1)}
        what = self._name(work, f"as stage {stage.number} computed them")
        return _Item((*self.when, 1), what, stage.devices, got, want)

    def _right(self, work: Pass, cut: int) -> Array:
        values = self.answer.gradients if work.backward else self.answer.activations
        return values[work.micro_batch][cut]

    def _name(self, work: Pass, where: str, leaf: str = "") -> str:
        step = f"{self.pipeline.schedule.name}, step {self.when[0]}"
        return f"{step}: the {leaf or _leaf(work)} of micro-batch {work.micro_batch} {where}"

    def _shards(
        self, work: Pass, tiles: list[jax.Array], inverted: bool = False
    ) -> list[HostShard]:
        read, devices = [], self.pipeline.devices(work)
        for number, bits in enumerate(map(np.asarray, tiles)):
            values = (~bits if inverted else bits).view(self.pipeline.model.hidden.dtype)
            rows = slice(number * len(values), (number + 1) * len(values))
            index = (rows, *[slice(None)] * (values.ndim - 1))
            device = tile_owner(devices, number, len(tiles))
            read.append(HostShard(device, index, values.astype(np.float32)))
        return read


def _ballast(stage: Stage, pieces: Pieces, inverted: bool = False) -> Iterator[HostShard]:
    tiles = stage.tiles(pieces)
    for number, bits in enumerate(map(np.asarray, tiles)):
        device = tile_owner(stage.devices, number, len(tiles))
        yield HostShard(device, np.s_[number : number + 1, :], ~bits if inverted else bits)


def _leaf(work: Pass) -> str:
    return "gradients" if work.backward else "activations"
