"""mixed.pipeline: one pipeline over all groups of like cards, with a split that is measured."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from jaxcomm.checks.programs.pipeline import judging, schedules, timing
from jaxcomm.checks.programs.pipeline.checks import STEPS, report, rows_for
from jaxcomm.checks.programs.pipeline.links import Links
from jaxcomm.checks.programs.pipeline.runner import Pipeline
from jaxcomm.core.events import NotTested
from jaxcomm.core.pipeline_plan import PipelinePlan, PlannedStage, slowest, split_layers
from jaxcomm.core.task import Devices
from jaxcomm.core.topology import split_evenly
from jaxcomm.device.context import CheckContext
from jaxcomm.device.room import memory_of
from jaxcomm.device.transport.interface import TransportMissing
from jaxcomm.device.transport.peers import Path
from jaxcomm.models.modular import ModularMlp

_LAYERS_A_STAGE = 4
_NARROWEST, _WIDEST = 64, 4096
# A layer must take this long on the fastest group, or Python's pace would be measured. But the
# model stops growing when the slowest group needs that long.
_LONG_ENOUGH, _TOO_LONG = 0.003, 0.02
_BYTES_PER_ELEMENT = 1024  # of a kernel: all that a device holds of the whole model, with room


@dataclass(frozen=True)
class _Group:
    devices: Devices
    model: str
    process: int
    memory: int  # of each device


def over_all_groups(context: CheckContext) -> None:
    groups = _groups(context)
    with Links(context, tuple(group.devices for group in groups)) as links:
        transports = [_working(links, stage) for stage in range(len(groups) - 1)]
        if not all(transports):
            return
        width, seconds = _layer_seconds(links, min(group.memory for group in groups))
        memory = [group.memory * len(group.devices) for group in groups]
        layers, everyone = _LAYERS_A_STAGE * len(groups), range(len(groups))
        split = split_layers(layers, seconds, memory)
        if not report(context, judging.judged_run(_pipeline(links, everyone, split))):
            return
        rest = [stage for stage in everyone if stage != slowest(seconds)]
        among_the_rest = split_layers(layers, [seconds[n] for n in rest], [memory[n] for n in rest])
        equal = list(map(len, split_evenly(tuple(range(layers)), len(groups))))
        arrangements = ((everyone, split), (everyone, equal), (rest, among_the_rest))
        timed = [_pipeline(links, on, each, width, 2 * len(groups)) for on, each in arrangements]
        (planned, timeline), (if_equal, _), (without, _) = timing.by_turns(timed)
    stages = tuple(
        PlannedStage(g.devices, g.model, g.process, split[n], seconds[n], memory[n] >> 20, working)
        for n, (g, working) in enumerate(zip(groups, [*transports, ()], strict=True))
    )
    schedule = timed[0].schedule
    figures = (width, planned, if_equal, without, timeline)
    context.emit(PipelinePlan(stages, schedule.name, schedule.micro_batches, *figures))


def _groups(context: CheckContext) -> list[_Group]:
    """Returns the cards of each model, process by process."""
    own: dict[str, list[int]] = {}
    for device in next(devices for devices in context.processes if devices[0] in context.own):
        own.setdefault(context.devices[device].device_kind, []).append(device)
    told = [
        (devices, model, min(memory_of(context.devices[d]) for d in devices))
        for model, devices in sorted(own.items(), key=lambda item: -len(item[1]))
    ]
    return [
        _Group(tuple(devices), model, process, memory)
        for process, text in enumerate(context.gather("list the groups", json.dumps(told)))
        for devices, model, memory in json.loads(text)
    ]


def _working(links: Links, stage: int) -> tuple[str, ...]:
    """Trains on this stage and the next over each transport, and keeps the first that is right."""
    ends, right = (stage, stage + 1), list[Path]()
    paths: list[Path] = ["device_put"] * links.share_a_process(ends)
    for path in (*paths, "transport"):
        links.paths[ends] = path
        try:
            if report(links.context, judging.judged_run(_pipeline(links, ends, (1, 1)))):
                right.append(path)
        except TransportMissing as error:
            if not paths:
                raise
            links.context.emit(NotTested(f"NCCL between GPU models in one process: {error}."))
    links.paths[ends] = (*right, *paths, "transport")[0]
    return tuple(links.peers(path).name for path in right)


def _layer_seconds(links: Links, memory: int) -> tuple[int, list[float]]:
    """Widens the model until a layer can be timed. Returns the width, and each group's time."""
    width, layers, micro_batches = _NARROWEST, 2, 2
    while True:
        stages = range(len(links.stages))
        alone = [_pipeline(links, [n], [layers], width, micro_batches) for n in stages]
        seconds = [step / layers / micro_batches for step, _ in timing.by_turns(alone)]
        fits = width < _WIDEST and (2 * width) ** 2 * _BYTES_PER_ELEMENT <= memory
        if min(seconds) >= _LONG_ENOUGH or max(seconds) >= _TOO_LONG or not fits:
            return width, seconds
        width *= 2


def _pipeline(
    links: Links,
    order: Sequence[int],
    split: Sequence[int],
    width: int = _NARROWEST,
    timed_micro_batches: int | None = None,
) -> Pipeline:
    """Builds a pipeline to judge or, with one step's data and no ballast, one to time."""
    rows, seed = rows_for(links.stages, width), links.context.task.seed
    model = ModularMlp(seed, sum(split), rows, width, "bfloat16")
    schedule = schedules.named(schedules.ONE_F_ONE_B, len(order), timed_micro_batches)
    layers = [range(*ends) for ends in pairwise(accumulate(split, initial=0))]
    steps, ballast = (
        (1, 0) if timed_micro_batches else (STEPS, links.context.platform.ballast_bytes)
    )
    return Pipeline(
        links, model, schedule, layers, steps, ballast, order, bool(timed_micro_batches)
    )
