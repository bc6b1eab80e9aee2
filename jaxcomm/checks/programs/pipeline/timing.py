"""Times steps and their passes. The processes are on one host, and so share a clock."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple

import jax

from jaxcomm.checks.programs.pipeline.runner import Pipeline
from jaxcomm.checks.programs.pipeline.schedules import Pass
from jaxcomm.checks.programs.pipeline.stage import Pieces
from jaxcomm.core.pipeline_plan import TimedPass

_TURNS = 3
Timed = tuple[float, tuple[TimedPass, ...]]


def by_turns(pipelines: Sequence[Pipeline]) -> list[Timed]:
    """Returns each pipeline's quickest step. The first turn is the warm-up."""
    turns = [[_step(pipeline) for pipeline in pipelines] for _ in range(1 + _TURNS)]
    return [min(own, key=lambda timed: timed[0]) for own in zip(*turns[1:], strict=True)]


def _step(pipeline: Pipeline) -> Timed:
    # A thread for each stage notes when its passes end, so that the pipeline waits for nothing.
    clocks = {number: ThreadPoolExecutor(1) for number in pipeline.stages}
    ends: dict[Pass, Future[float]] = {}

    def queued(work: Pass, made: Pieces) -> None:
        ends[work] = clocks[pipeline.home(work)].submit(_when_ready, made)

    pipeline.context.gather("start the clock", "")
    start = time.monotonic()
    pipeline.settle([pipeline.step(0, queued=queued)], warms_up=True)
    own = (start, time.monotonic(), [(astuple(work), end.result()) for work, end in ends.items()])
    for clock in clocks.values():
        clock.shutdown()
    told = [json.loads(text) for text in pipeline.context.gather("read it", json.dumps(own))]
    start = min(began for began, _, passes in told if passes)
    seconds = max(ended for _, ended, passes in told if passes) - start
    ended = {Pass(*work): end - start for *_, passes in told for work, end in passes}
    return round(seconds, 6), _timeline(pipeline, ended)


def _when_ready(made: Pieces) -> float:
    jax.block_until_ready(made)
    return time.monotonic()


def _timeline(pipeline: Pipeline, ended: dict[Pass, float]) -> tuple[TimedPass, ...]:
    """A pass starts when its stage is free and its input has been computed."""
    free: dict[int, float] = {}
    fed: dict[Pass, float] = {}
    timeline = []
    for tick in pipeline.ticks:
        for work in tick.passes:
            stage, end = pipeline.home(work), ended[work]
            start, free[stage] = min(max(free.get(stage, 0), fed.get(work, 0)), end), end
            times = (round(start, 6), round(end, 6))
            timeline.append(TimedPass(stage, work.micro_batch, work.backward, *times))
        fed |= {taker: ended[work] for hops in tick.hops.values() for work, taker in hops}
    return tuple(timeline)
