"""The pipeline checks: which model runs under which schedules."""

import gc
import time
from collections.abc import Sequence
from itertools import pairwise

import jax

from jaxcomm.checks.programs.pipeline import judging, schedules
from jaxcomm.checks.programs.pipeline.links import Links
from jaxcomm.checks.programs.pipeline.runner import Pipeline, tiles_for
from jaxcomm.checks.programs.pipeline.schedules import GPIPE, NAMES, ONE_F_ONE_B
from jaxcomm.core.events import NotTested
from jaxcomm.core.task import Groups
from jaxcomm.core.text import name_devices
from jaxcomm.core.topology import split_evenly
from jaxcomm.device.context import CheckContext
from jaxcomm.device.proof import MemoryGrows
from jaxcomm.device.room import memory_of
from jaxcomm.models import stack
from jaxcomm.models.modular import ModularMlp
from jaxcomm.models.transformer import Transformer

STEPS = 4  # of which the first is the warm-up
_LARGE_BALLAST = 4  # times the platform's usual
# No hop is read back until the last step, so a device holds the ballast of all of them.
_BALLASTS_HELD = 128
_FEWEST_LAYERS = 5  # which no number of stages up to 4 divides
_ROWS, _SEQUENCES = 32, 4  # of a micro-batch, at least
_LATE_SECONDS = 1.0
_MEASURED_STEPS = 6


def in_one_process(context: CheckContext) -> None:
    _train(context, context.task.groups, NAMES if context.task.level == "full" else [GPIPE])


def one_f_one_b(context: CheckContext) -> None:
    _train(context, context.task.groups, [ONE_F_ONE_B])


def every_schedule(context: CheckContext) -> None:
    _train(context, context.task.groups, NAMES)


def in_bfloat16(context: CheckContext) -> None:
    """Its messages are larger, unless a rank's device is too small for them."""
    ballast = _LARGE_BALLAST
    needed = _BALLASTS_HELD * ballast * context.platform.ballast_bytes
    fits = all(memory_of(context.devices[d]) >= needed for d in context.own)
    if not all(context.gather("agree on the size of messages", "fits" * fits)):
        ballast = 1
        context.emit(NotTested("The larger messages of pipeline.bfloat16: a card is too small."))
    _train(context, context.task.groups, [ONE_F_ONE_B], "bfloat16", ballast)


def across_nodes(context: CheckContext) -> None:
    """The full level also gives each node two stages, as far as it has the devices."""
    near, far = context.task.groups
    if context.task.level == "quick":
        return _train(context, (near, far), [ONE_F_ONE_B])
    for here, there in ((1, 1), (2, 1), (2, 2)):
        if here <= len(near) and there <= len(far):
            _train(context, split_evenly(near, here) + split_evenly(far, there), NAMES)


def transformer(context: CheckContext) -> None:
    with Links(context, context.task.groups) as links:
        schedule = schedules.named(ONE_F_ONE_B, len(links.stages))
        model = Transformer(context.task.seed, _FEWEST_LAYERS, rows_for(links.stages, _SEQUENCES))
        layers = split_evenly(tuple(range(model.depth)), schedule.chunks)
        report(context, judging.judged_run(Pipeline(links, model, schedule, layers, STEPS - 1)))


def late_rank(context: CheckContext) -> None:
    """Each rank in turn stops to compile, while the others' sends and receives are queued."""
    with Links(context, context.task.groups) as links:
        pipeline = mlp_pipeline(links, ONE_F_ONE_B, context.task.seed)
        context.phase("compute the float64 reference", "host")
        right = stack.train(pipeline.model, STEPS, pipeline.schedule.micro_batches)
        context.gather("start the pipeline", "")
        traces = [pipeline.step(0)]
        pipeline.settle(traces, warms_up=True)
        for step in range(1, STEPS):
            if late := pipeline.stages.get(step % len(links.stages)):
                context.phase("compile while the other ranks send", "compile", late.devices)
                until = time.monotonic() + _LATE_SECONDS
                # The new program is also loaded, which may wait for all kernels on the device.
                jax.jit(lambda x: x + 1)(next(iter(traces[0].states.values()))["grads"]["bias"])
                time.sleep(max(until - time.monotonic(), 0))
            traces.append(pipeline.step(step))
        pipeline.settle(traces)
        report(context, judging.judge(pipeline, traces, right))


def steady_memory(context: CheckContext) -> None:
    with Links(context, context.task.groups) as links:
        pipeline = mlp_pipeline(links, ONE_F_ONE_B, context.task.seed)
        report(context, judging.judged_run(pipeline))
        held = []
        for step in range(_MEASURED_STEPS):
            pipeline.settle([pipeline.step(1 + step % (STEPS - 1))])
            gc.collect()
            held.append({device: _bytes_in_use(context, device) for device in context.own})
        # Buffers are freed a little late, so only growth after every step counts.
        if growing := [d for d in held[0] if all(a[d] < b[d] for a, b in pairwise(held))]:
            sizes = ", ".join(f"{each[growing[0]]:,}" for each in held)
            raise MemoryGrows(f"after each step, {name_devices(growing[:1])} held {sizes} bytes")


def _bytes_in_use(context: CheckContext, position: int) -> int:
    device = context.devices[position]
    if stats := device.memory_stats():
        return int(stats["bytes_in_use"])
    return sum(array.nbytes for array in jax.live_arrays() if device in array.devices())


def _train(
    context: CheckContext,
    stages: Groups,
    names: Sequence[str],
    dtype: str = "float32",
    ballast: float = 1,
) -> None:
    with Links(context, stages) as links:
        for name in names:
            pipeline = mlp_pipeline(links, name, context.task.seed, dtype, ballast)
            run = f"{name} on {len(stages)} stages"
            context.note("most passes in flight", {run: pipeline.schedule.in_flight()})
            if not report(context, judging.judged_run(pipeline)):
                break


def mlp_pipeline(
    links: Links, name: str, seed: int, dtype: str = "float32", ballast: float = 1
) -> Pipeline:
    """Its hops carry so many times the platform's usual `ballast`."""
    schedule = schedules.named(name, len(links.stages))
    depth = max(_FEWEST_LAYERS, schedule.chunks + 1)
    model = ModularMlp(seed, depth, rows_for(links.stages, _ROWS), dtype=dtype)
    layers = split_evenly(tuple(range(depth)), schedule.chunks)
    size = int(ballast * links.context.platform.ballast_bytes)
    return Pipeline(links, model, schedule, layers, STEPS, size * links.context.thorough)


def rows_for(stages: Groups, at_least: int) -> int:
    return -(-at_least // tiles_for(stages)) * tiles_for(stages)


def report(context: CheckContext, verdict: judging.Verdict) -> bool:
    for comparison in verdict.comparisons:
        context.emit(comparison)
    return verdict.is_right
