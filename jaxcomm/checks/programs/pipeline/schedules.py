"""Pipeline schedules as data, and the planner that lays them out in ticks. All of it is pure.

The layers are cut into chunks, and chunk n runs on stage n modulo the number of stages. In a
tick each stage runs at most one pass. Then the results hop, one boundary after another, and both
directions of a boundary form one group.

Every stage takes the groups in that one order, and only after the passes whose results they hold.
So the earliest unfinished group always has both its ends, and a timetable cannot deadlock, even
where a send does not end before its receive has begun.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from jaxcomm.core.task import Link, link

GPIPE, ONE_F_ONE_B, INTERLEAVED = NAMES = ("GPipe", "1F1B", "interleaved 1F1B")
_INTERLEAVED_CHUNKS = 2  # of each stage


class Deadlock(Exception):
    """Each stage waits for a pass that another has yet to run."""


@dataclass(frozen=True)
class Pass:
    """One chunk's forward or backward work on one micro-batch."""

    chunk: int
    micro_batch: int
    backward: bool = False


@dataclass(frozen=True)
class Schedule:
    name: str
    orders: tuple[tuple[Pass, ...], ...]  # the passes of each stage

    @property
    def stages(self) -> int:
        return len(self.orders)

    @property
    def chunks(self) -> int:
        return 1 + max(each.chunk for each in self.orders[-1])

    @property
    def micro_batches(self) -> int:
        return 1 + max(each.micro_batch for each in self.orders[0])

    def stage_of(self, work: Pass) -> int:
        return work.chunk % self.stages

    def in_flight(self) -> list[int]:
        """Returns for each stage the most forward passes whose activations it holds at once."""
        return [max(accumulate(-1 if p.backward else 1 for p in order)) for order in self.orders]


@dataclass(frozen=True)
class Tick:
    passes: tuple[Pass, ...]
    # By pair of stages: the passes whose results cross there, each with the pass that takes it.
    hops: dict[Link, list[tuple[Pass, Pass]]]


def named(name: str, stages: int, micro_batches: int | None = None) -> Schedule:
    """Builds a schedule. Interleaving needs the micro-batches to be a multiple of the stages."""
    # With fewer, 1F1B would hardly reach the state in which both directions are busy.
    count = micro_batches or 2 * stages
    rounds = _INTERLEAVED_CHUNKS if name == INTERLEAVED else 1
    units = [
        (turn, micro_batch)
        for first in range(0, count, stages)
        for turn in range(rounds)
        for micro_batch in range(first, min(first + stages, count))
    ]

    def order(stage: int) -> tuple[Pass, ...]:
        later = stages - 1 - stage
        ahead = {GPIPE: count, ONE_F_ONE_B: later, INTERLEAVED: 2 * later + (rounds - 1) * stages}
        forwards = [Pass(turn * stages + stage, m) for turn, m in units]
        backwards = [Pass((rounds - 1 - turn) * stages + stage, m, True) for turn, m in units]
        steady = list(zip(forwards[ahead[name] :], backwards, strict=False))
        by_turns = (work for pair in steady for work in pair)
        return (*forwards[: ahead[name]], *by_turns, *backwards[len(steady) :])

    return Schedule(name, tuple(map(order, range(stages))))


def timetable(schedule: Schedule) -> list[Tick]:
    """Gives each pass the first tick at which its input is there. Raises Deadlock if none has."""
    waiting, last, ticks = [deque(order) for order in schedule.orders], schedule.chunks - 1, []
    fed = {Pass(0, micro_batch) for micro_batch in range(schedule.micro_batches)}
    while any(waiting):
        passes = tuple(queue.popleft() for queue in waiting if queue and queue[0] in fed)
        if not passes:
            raise Deadlock(f"{schedule.name} stops before {[q[0] for q in waiting if q]}")
        hops: dict[Link, list[tuple[Pass, Pass]]] = {}
        for work in passes:
            if taker := _next(work, last):
                fed.add(taker)
                if taker.chunk != work.chunk:
                    ends = link(schedule.stage_of(work), schedule.stage_of(taker))
                    hops.setdefault(ends, []).append((work, taker))
        ticks.append(Tick(passes, dict(sorted(hops.items()))))
    return ticks


def boundaries(ticks: Sequence[Tick]) -> list[Link]:
    return sorted({ends for tick in ticks for ends in tick.hops})


def _next(work: Pass, last_chunk: int) -> Pass | None:
    if work.backward:
        return replace(work, chunk=work.chunk - 1) if work.chunk else None
    if work.chunk == last_chunk:
        return replace(work, backward=True)
    return replace(work, chunk=work.chunk + 1)
