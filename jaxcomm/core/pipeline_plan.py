"""The pipeline that was tested over the groups of a mixed box, and how it is put into words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxcomm.core.task import Devices
from jaxcomm.core.text import count, name_devices
from jaxcomm.core.wire import Event

_FULL_SHARE = 0.5  # of the box's memory, that the real model is taken to need
_NOISE = 1.1  # the factor within which two times count as equal


@dataclass(frozen=True)
class PlannedStage:
    devices: Devices
    model: str
    process: int
    layers: int
    layer_seconds: float  # forward and backward, for one micro-batch
    memory_mib: int  # that JAX may use, on all its devices
    transports: tuple[str, ...] = ()  # that work to the next stage; the first was used


@dataclass(frozen=True)
class TimedPass:
    stage: int
    micro_batch: int
    backward: bool
    start: float  # seconds into the step
    end: float


class PipelinePlan(Event):
    """A pipeline that has trained right, with the seconds of a step in three arrangements."""

    stages: tuple[PlannedStage, ...]
    schedule: str
    micro_batches: int
    width: int  # of the model that was timed
    seconds: float
    seconds_if_equal: float  # with as many layers on each stage
    seconds_without_slowest: float
    timeline: tuple[TimedPass, ...] = ()

    def lines(self) -> Iterator[str]:
        layers = sum(stage.layers for stage in self.stages)
        yield f"A plan that has run: {self.schedule} on {count(len(self.stages), 'stage')}"
        for number, stage in enumerate(self.stages):
            yield (
                f"  stage {number}, in process {stage.process}: {stage.layers} of {layers} layers "
                f"on {len(stage.devices)} x {stage.model} ({name_devices(stage.devices)}); "
                f"{_ms(stage.layer_seconds)} a layer, {stage.memory_mib / 1024:.0f} GiB"
            )
            if stage.transports:
                yield f"    to stage {number + 1} by {' or '.join(stage.transports)}"
        yield from (f"  {line}" for line in self.comparisons())

    def comparisons(self) -> Iterator[str]:
        yield f"A step of the test model, of width {self.width:,}, takes {_ms(self.seconds)}."
        if len({stage.layers for stage in self.stages}) == 1:
            yield "The split is an equal one."
        else:
            yield f"That is {self._against(self.seconds_if_equal, 'an equal split')}."
        without = f"leaving out stage {slowest([stage.layer_seconds for stage in self.stages])}"
        yield f"It is {self._against(self.seconds_without_slowest, f'{without}, the slowest')}."

    def _against(self, other: float, name: str) -> str:
        how = "slower than" if self.seconds > _NOISE * other else "about as fast as"
        return f"{'faster than' if other > _NOISE * self.seconds else how} {name} ({_ms(other)})"


def slowest(layer_seconds: Sequence[float]) -> int:
    return max(range(len(layer_seconds)), key=layer_seconds.__getitem__)


def split_layers(layers: int, layer_seconds: Sequence[float], memory: Sequence[int]) -> list[int]:
    """Makes the slowest stage as quick as can be. Each gets a layer, and no more than would fit."""
    most = [max(int(layers * own / (_FULL_SHARE * sum(memory))), 1) for own in memory]
    split = [1] * len(memory)
    for _ in range(layers - len(split)):
        with_room = (stage for stage, own in enumerate(split) if own < most[stage])
        split[min(with_room, key=lambda stage: (split[stage] + 1) * layer_seconds[stage])] += 1
    return split


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"
